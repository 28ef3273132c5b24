"""/v1/models, and the check of a request's `model`."""

import time
from collections.abc import Mapping
from typing import Any

from replica.model_config.spec import ModelSpec
from serve_app.api.responses.codex_catalog import catalog
from serve_app.http.errors import ApiError

_CREATED = int(time.time())


def model_list(spec: ModelSpec, query: Mapping[str, str]) -> dict[str, Any]:
    """One list for OpenAI's and Anthropic's clients. Only Codex sends a `client_version`."""
    listed = {
        "object": "list",
        "data": [_card(spec, name) for name in spec.names],
        "has_more": False,
        "first_id": spec.names[0],
        "last_id": spec.names[-1],
    }
    return listed | {"models": catalog(spec)} if "client_version" in query else listed


def find_model(spec: ModelSpec, name: str) -> dict[str, Any]:
    name = name if name in spec.names else name.rstrip("/")
    check_model(spec, name)
    return _card(spec, name)


def _card(spec: ModelSpec, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "warmroute",
        "max_model_len": spec.max_length,
        # Anthropic's
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_CREATED)),
        "lifecycle": "active",
        "max_input_tokens": spec.max_length,
        "max_tokens": spec.max_length,
    }


def check_model(spec: ModelSpec, name: str | None) -> None:
    if name is not None and name not in spec.names:
        served = ", ".join(map(repr, spec.names))
        message = f"The model {name!r:.200} does not exist. This server has {served}."
        raise ApiError(404, message, param="model", code="model_not_found")
