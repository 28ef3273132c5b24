"""The HTTP routes. Parsing and tokenizing run off the event loop, which carries the streams."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from replica.errors import RequestError
from replica.model.spec import ModelSpec
from replica.options import Options, make_request
from replica.protocol import check_tokens
from replica.text.answer import Answer
from replica.text.tokenizer import Tokenizer
from serve_app import schemas
from serve_app.errors import ApiError, error_response
from serve_app.fleet import Fleet
from serve_app.formats import ChatFormat, CompletionFormat
from serve_app.replies import Reply

AnyBody = TypeVar("AnyBody", bound=schemas.Body)


def create_app(spec: ModelSpec, engines: DeploymentHandle[Any]) -> Starlette:
    fleet = Fleet(engines, spec.settings.queue_timeout_s)
    api = _Api(spec, fleet)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        priming = asyncio.create_task(fleet.prime())
        yield
        priming.cancel()

    routes = [
        api.post("/v1/chat/completions", schemas.ChatBody, api.chat),
        api.post("/v1/completions", schemas.CompletionBody, api.complete),
        api.post("/tokenize", schemas.TokenizeBody, api.tokenize),
        api.post("/detokenize", schemas.DetokenizeBody, api.detokenize),
        Route("/v1/models", api.models),
        Route("/v1/models/{model:path}", api.model),
        Route("/health", api.health),
        Route("/fleet", api.fleet),
    ]
    handled = ApiError, RequestError, HTTPException, Exception
    return Starlette(
        routes=routes, lifespan=lifespan, exception_handlers=dict.fromkeys(handled, error_response)
    )


class _Api:
    def __init__(self, spec: ModelSpec, fleet: Fleet) -> None:
        self._spec, self._fleet, self._tokenizer = spec, fleet, Tokenizer(spec.files())
        self._card = {
            "id": spec.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "warmroute",
            "max_model_len": spec.max_length,
        }

    def post(self, path: str, kind: type[AnyBody], handle: Callable[[AnyBody], Response]) -> Route:
        def prepare(raw: bytes) -> Response:
            body = kind.parse(raw)
            self._check_model(body.model)
            return handle(body)

        async def endpoint(request: Request) -> Response:
            return await asyncio.to_thread(prepare, await request.body())

        return Route(path, endpoint, methods=["POST"])

    def chat(self, body: schemas.ChatBody) -> Response:
        options = body.options()
        prompt = self._tokenizer.encode_chat(schemas.template_messages(body.messages))
        answers = [self._answer(prompt, options, opens_text=True)]
        return Reply(self._fleet, answers, body, ChatFormat(self._tokenizer, body), self._spec.name)

    def complete(self, body: schemas.CompletionBody) -> Response:
        options, prompts, tokenizer = body.options(), body.prompts(), self._tokenizer
        encoded = (
            tokenizer.encode(p, body.add_special_tokens) if isinstance(p, str) else p
            for p in prompts
        )
        answers = [self._answer(prompt, options, opens_text=False) for prompt in encoded]
        texts = []
        if body.echo or body.logprobs is not None:
            texts = [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts]
        form = CompletionFormat(tokenizer, body, answers, texts)
        return Reply(self._fleet, answers, body, form, self._spec.name)

    def tokenize(self, body: schemas.TokenizeBody) -> Response:
        if body.prompt is not None and body.messages is None:
            tokens = self._tokenizer.encode(body.prompt, body.add_special_tokens)
        elif body.messages is not None and body.prompt is None:
            messages = schemas.template_messages(body.messages)
            tokens = self._tokenizer.encode_chat(messages, body.add_generation_prompt)
        else:
            raise RequestError("Give either prompt or messages.", "prompt")
        limit = self._spec.max_length
        return JSONResponse({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    def detokenize(self, body: schemas.DetokenizeBody) -> Response:
        check_tokens("tokens", body.tokens, self._spec.architecture.vocab_size)
        return JSONResponse({"prompt": self._tokenizer.decode(body.tokens)})

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["model"])
        return JSONResponse(self._card)

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def fleet(self, _: Request) -> Response:
        replicas = [
            {
                "id": name,
                "pid": stats.pid,
                "running": stats.load.running,
                "waiting": stats.load.waiting,
                "blocks": {
                    "total": stats.load.total_blocks,
                    "in_use": stats.load.used_blocks,
                    "cached": stats.load.cached_blocks,
                },
            }
            for name, stats in self._fleet.view.snapshot().items()
        ]
        return JSONResponse({"replicas": replicas})

    def _answer(self, prompt: list[int], options: Options, opens_text: bool) -> Answer:
        request = make_request(self._spec, self._tokenizer.end_token, "", prompt, options)
        return Answer(request, self._tokenizer, options.stops, opens_text=opens_text)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._spec.name):
            message = (
                f"The model {name!r:.200} does not exist. This server has {self._spec.name!r}."
            )
            raise ApiError(404, message, param="model", code="model_not_found")
