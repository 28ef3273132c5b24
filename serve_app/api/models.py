"""/v1/models, and the check of a request's `model`."""

import time
from typing import Any

from replica.model_config.spec import ModelSpec
from serve_app.http.errors import ApiError


def model_card(spec: ModelSpec) -> dict[str, Any]:
    return {
        "id": spec.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmroute",
        "max_model_len": spec.max_length,
    }


def check_model(spec: ModelSpec, name: str | None) -> None:
    if name not in (None, spec.name):
        message = f"The model {name!r:.200} does not exist. This server has {spec.name!r}."
        raise ApiError(404, message, param="model", code="model_not_found")
