"""The handler of every API that generates: parse, render, generate, format."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from serve_app.api.bodies import GenerationBody
from serve_app.api.cache_hints import with_session
from serve_app.api.formatter import Formatter
from serve_app.api.registry import GenerationApi
from serve_app.api.renderer import RenderedPrompt
from serve_app.client.events import Finished
from serve_app.client.request_state import RequestState
from serve_app.http.auth import tenant_of
from serve_app.http.body_threads import BodyThreads, while_connected
from serve_app.http.errors import as_api_error
from serve_app.http.limits import read_body
from serve_app.http.reply_writer import ReplyWriter
from serve_app.models.catalog import Catalog
from serve_app.observability.request_log import METERS, REQUEST_STATE
from serve_app.tenants.limiter import TenantLimiter
from serve_app.tenants.tenant import ANYONE, Tenant

_JSON_HEADERS = {"content-type": "application/json"}
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
_KEEP_ALIVE_S = 10.0
# A stream that is still queued then gets its status, so that keep-alives can follow. Agents give up
# after five minutes. It is above the default `queue_timeout_s`, whose 503 is a better answer.
_MAX_STATUS_WAIT_S = 150.0


@dataclass(frozen=True)
class GenerationEndpoint:
    """An ASGI app rather than a Starlette handler, so that it can see its client leave.

    Until the status is sent it just raises its errors, and the RequestLog middleware replies.
    """

    api: GenerationApi
    catalog: Catalog
    threads: BodyThreads
    limiter: TenantLimiter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.limiter.check(tenant := tenant_of(scope))
        self.catalog.check_admission(tenant)
        raw = await read_body(Request(scope, receive))
        await while_connected(receive, self._handle(tenant, raw, scope, send))

    async def _handle(self, tenant: Tenant, raw: bytes, scope: Scope, send: Send) -> None:
        model = await self.catalog.model_of(tenant, raw, self.threads)
        scope[METERS], observer = model.meters, model.new_observer(tenant.name)
        async with AsyncExitStack() as generating:
            queued = generating.enter_context(ExitStack())
            queued.enter_context(model.admission.queued(tenant.share))
            work = partial(self._parse_and_render, tenant, Headers(scope=scope))
            name, body, prompts, formatter = await self.threads.run(work, raw)
            choices = sum(prompt.request.sampling.n for prompt in prompts)
            generating.enter_context(model.admission.choices(choices, tenant.share))
            observer.on_rendered([prompt.origin for prompt in prompts], name)
            processors = [model.renderer.output_processor(prompt) for prompt in prompts]

            async def before_finish() -> None:
                await model.renderer.remember(prompts[0], processors[0])
                await self.limiter.finish(tenant, state)

            state: RequestState = RequestState(processors, observer, before_finish)
            admitted = self.limiter.admitted(tenant, state, model.client.view)
            headers = await generating.enter_async_context(admitted)
            scope[REQUEST_STATE] = state
            generating.enter_context(model.dispatcher.dispatch(state))
            if body.stream:
                await _send_stream(state, formatter, headers, send, on_started=queued.close)
            else:
                await state.wait_until_started()
                queued.close()
                await _send_json(state, formatter, headers, send)

    def _parse_and_render(
        self, tenant: Tenant, headers: Headers, content: dict[str, Any]
    ) -> tuple[str, GenerationBody, list[RenderedPrompt], Formatter]:
        """The first is the name of the model or the adapter."""
        body, renderer = self.api.body.parse(content), self.catalog.renderer(tenant, content)
        priority, prompts = body.checked_priority(has_tenants=tenant is not ANYONE), []
        for prompt in body.render(renderer):
            request = replace(prompt.request, tenant=tenant.share, priority=priority)
            prompts.append(replace(prompt, request=with_session(request, headers, content)))
        return renderer.name, body, prompts, self.api.formatter(body, prompts, renderer)


async def _send_json(
    state: RequestState, formatter: Formatter, headers: dict[str, str], send: Send
) -> None:
    finished = await state.result()
    writer = _writer(state, _JSON_HEADERS | headers, send)
    await writer.write(formatter.reply(finished))
    await writer.flush(last=True)


async def _send_stream(
    state: RequestState,
    formatter: Formatter,
    headers: dict[str, str],
    send: Send,
    on_started: Callable[[], None],
) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_MAX_STATUS_WAIT_S):
            await state.wait_until_started()
    writer = _writer(state, _STREAM_HEADERS | headers, send)
    await writer.flush()
    waking, is_queued = asyncio.create_task(_wake_when_silent(state, writer)), True
    try:
        async for event in state.events():
            if is_queued and state.has_started:
                is_queued = False
                on_started()
            await writer.write(formatter.encode(event))
            await writer.flush(last=isinstance(event, Finished))
            if writer.silent_s >= _KEEP_ALIVE_S and not isinstance(event, Finished):
                await writer.write([formatter.keep_alive()])
                await writer.flush()
    except Exception as error:  # the status has been sent, so the error must be an event
        state.fail(error)
        await writer.write([formatter.encode_error(as_api_error(error))])
        await writer.flush(last=True)
    finally:
        waking.cancel()


async def _wake_when_silent(state: RequestState, writer: ReplyWriter) -> None:
    """One timer for each period, however many tokens there are in it."""
    while True:
        if (left_s := _KEEP_ALIVE_S - writer.silent_s) <= 0:
            state.wake()
            left_s = _KEEP_ALIVE_S
        await asyncio.sleep(left_s)


def _writer(state: RequestState, headers: dict[str, str], send: Send) -> ReplyWriter:
    return ReplyWriter(send, headers | {"x-warmroute-replica": ", ".join(state.replica_names())})
