"""The handler of every API that generates: parse, render, generate, format."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from pydantic_core import to_json
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from serve_app.api.bodies import GenerationBody, read_json
from serve_app.api.formatter import Formatter
from serve_app.api.registry import GenerationApi
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.client.dispatcher import Dispatcher
from serve_app.client.events import Finished
from serve_app.client.request_state import RequestState
from serve_app.http.admission import AdmissionController
from serve_app.http.errors import as_api_error
from serve_app.http.limits import read_body
from serve_app.observability.request_log import REQUEST_STATE
from serve_app.observability.request_observer import RequestObserver

_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


@dataclass(frozen=True)
class GenerationEndpoint:
    """An ASGI app rather than a Starlette handler, so that it can see its client leave.

    Until the status is sent it just raises its errors, and the RequestLog middleware replies.
    """

    api: GenerationApi
    renderer: Renderer
    admission: AdmissionController
    dispatcher: Dispatcher
    new_observer: Callable[[], RequestObserver]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.admission.check()
        raw = await read_body(Request(scope, receive))
        handling = asyncio.create_task(self._handle(raw, scope, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([handling, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            handling.cancel()
            disconnect.cancel()
        if handling.done():
            handling.result()

    async def _handle(self, raw: bytes, scope: Scope, send: Send) -> None:
        observer = self.new_observer()
        with ExitStack() as generating:
            with self.admission.queued():
                # Off the event loop, which carries the other requests' streams.
                body, prompts = await asyncio.to_thread(self._parse_and_render, raw)
                observer.on_rendered([prompt.origin for prompt in prompts])
                processors = [self.renderer.output_processor(prompt) for prompt in prompts]
                state = scope[REQUEST_STATE] = RequestState(processors, observer)
                generating.enter_context(self.dispatcher.dispatch(state))
                await state.wait_until_started()
            formatter = self.api.formatter(body, prompts, self.renderer)
            await (_send_stream if body.stream else _send_json)(state, formatter, send)

    def _parse_and_render(self, raw: bytes) -> tuple[GenerationBody, list[RenderedPrompt]]:
        body = self.api.body.parse(read_json(raw), self.renderer.spec)
        return body, body.render(self.renderer)


async def _send_json(state: RequestState, formatter: Formatter, send: Send) -> None:
    content = to_json(formatter.reply(await state.result()))
    headers = {"content-type": "application/json", "content-length": str(len(content))}
    await _send_headers(state, headers, send)
    await send({"type": "http.response.body", "body": content})


async def _send_stream(state: RequestState, formatter: Formatter, send: Send) -> None:
    await _send_headers(state, _STREAM_HEADERS, send)
    try:
        async for event in state.events():
            if content := formatter.encode(event):
                more = not isinstance(event, Finished)
                await send({"type": "http.response.body", "body": content, "more_body": more})
    except Exception as error:  # the status has been sent, so the error must be an event
        state.fail(error)
        content = formatter.encode_error(as_api_error(error))
        await send({"type": "http.response.body", "body": content})


async def _send_headers(state: RequestState, headers: dict[str, str], send: Send) -> None:
    headers = headers | {"x-warmroute-replica": ", ".join(state.replica_names())}
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})
