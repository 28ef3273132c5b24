"""/v1/models, and the check of a request's `model`."""

import time
from collections.abc import Mapping
from typing import Any

from replica.model_config.spec import ModelSpec
from serve_app.http.errors import ApiError

_CREATED = int(time.time())


def model_list(spec: ModelSpec, query: Mapping[str, str]) -> dict[str, Any]:
    return {"object": "list", "data": [_card(spec)]}


def find_model(spec: ModelSpec, name: str) -> dict[str, Any]:
    check_model(spec, name if name == spec.name else name.rstrip("/"))
    return _card(spec)


def _card(spec: ModelSpec) -> dict[str, Any]:
    return {
        "id": spec.name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "warmroute",
        "max_model_len": spec.max_length,
    }


def check_model(spec: ModelSpec, name: str | None) -> None:
    if name not in (None, spec.name):
        message = f"The model {name!r:.200} does not exist. This server has {spec.name!r}."
        raise ApiError(404, message, param="model", code="model_not_found")
