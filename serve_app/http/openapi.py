"""The OpenAPI description, made from the models that check the requests."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from serve_app import version
from serve_app.api.messages.request import CountTokensBody
from serve_app.api.registry import GENERATION_APIS
from serve_app.api.tokenize import DetokenizeBody, TokenizeBody
from serve_app.http.errors import is_anthropic_route

_GENERATIONS: dict[str, type[BaseModel]] = {api.path: api.body for api in GENERATION_APIS}
_BODIES: dict[str, list[type[BaseModel]]] = {
    **{path: [body] for path, body in _GENERATIONS.items()},
    "/v1/messages/count_tokens": [CountTokensBody],
    "/v1/cache/explain": [*_GENERATIONS.values()],
    "/tokenize": [TokenizeBody],
    "/detokenize": [DetokenizeBody],
}
_NOT_JSON = {"/metrics": "text/plain", "/dashboard": "text/html"}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


class AnthropicProblem(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicProblem


def describe(routes: Iterable[Route], names: Iterable[str]) -> dict[str, Any]:
    models: list[type[BaseModel]] = [
        Error,
        AnthropicError,
        *{body: None for bodies in _BODIES.values() for body in bodies},
    ]
    _, made = models_json_schema(
        [(m, "validation") for m in models], ref_template="#/components/schemas/{model}"
    )
    for schema in made["$defs"].values():
        if "model" in schema["properties"]:
            schema["properties"]["model"] = {"enum": [*names, None]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "warmroute", "version": version()},
        "paths": {route.path_format: _operation(route) for route in routes},
        "components": {
            "schemas": made["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
        "security": [{"key": []}, {"x-api-key": []}, {}],
    }


def _operation(route: Route) -> dict[str, Any]:
    def json_of(*models: type[BaseModel]) -> dict[str, Any]:
        references = [{"$ref": f"#/components/schemas/{model.__name__}"} for model in models]
        return {
            "application/json": {"schema": {"anyOf": references} if models[1:] else references[0]}
        }

    content: dict[str, Any] = {_NOT_JSON.get(route.path, "application/json"): {}}
    if route.path in _GENERATIONS:
        content["text/event-stream"] = {}
    error = AnthropicError if is_anthropic_route(route.path) else Error
    operation: dict[str, Any] = {
        "summary": route.name,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {
            "200": {"description": route.name, "content": content},
            "default": {"description": "An error", "content": json_of(error)},
        },
    }
    if route.path not in _BODIES:
        return {"get": operation}
    return {
        "post": operation
        | {"requestBody": {"required": True, "content": json_of(*_BODIES[route.path])}}
    }
