"""A stream that is silent, in the queue or after it, gets keep-alives and then its answer."""

import asyncio
import json
from contextlib import contextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from replica.model_config.spec import resolve
from replica.protocol.outputs import EngineOutput, EngineUpdate
from replica.settings import Settings
from router.view import FleetView
from serve_app.api.registry import CHAT, MESSAGES, RESPONSES
from serve_app.api.renderer import Renderer
from serve_app.http import generation
from serve_app.http.body_threads import BodyThreads
from serve_app.models.catalog import Catalog
from serve_app.models.served_model import ModelBackend, ServedModel
from serve_app.observability.aggregator_client import InProcessAggregator
from serve_app.tenants.limiter import TenantLimiter

BODY = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5, "stream": True}


@pytest.fixture(scope="module")
def renderer(tiny_model):
    return Renderer(resolve(Settings(model=str(tiny_model))))


class SilentEngines:
    """A Dispatcher that leaves each request's updates to the test."""

    @contextmanager
    def dispatch(self, state):
        self.state = state
        yield

    def update(self, *outputs):
        self.state.add(0, EngineUpdate("replica", True, list(outputs), None), 0.0)


@pytest.mark.parametrize(
    ("api", "body", "sign", "end"),
    [
        (CHAT, BODY, b": keep-alive\n\n", b"[DONE]"),
        (MESSAGES, BODY, b'event: ping\ndata: {"type":"ping"}\n\n', b"message_stop"),
        (RESPONSES, {"input": "a", "stream": True}, b"event: response.in_progress", b"completed"),
    ],
    ids=["chat", "messages", "responses"],
)
def test_keep_alives(monkeypatch, renderer, api, body, sign, end):
    monkeypatch.setattr(generation, "_KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(generation, "_MAX_STATUS_WAIT_S", 0.01)
    aggregator = InProcessAggregator()
    model = ServedModel("gateway", ModelBackend(renderer, Mock(view=FleetView()), aggregator))
    model.dispatcher = engines = SilentEngines()
    model.new_observer = lambda _: Mock(miss_reason=AsyncMock(return_value={}))
    admission, limiter = model.admission, TenantLimiter("gateway", aggregator)
    endpoint = generation.GenerationEndpoint(api, Catalog([model]), BodyThreads(), limiter)

    async def converse():
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "headers": []}
        handling = asyncio.create_task(endpoint(scope, received.get, sent.put))

        async def expect(start):
            while start not in (await sent.get()).get("body", b"")[: len(start)]:
                pass

        assert (await sent.get())["status"] == 200
        await expect(sign)
        await expect(sign)
        assert admission.num_queued == 1
        engines.update()
        await expect(sign)
        assert admission.num_queued == 0
        engines.update(EngineOutput("", 0, [270], (), (), 0, "stop"))
        await handling
        *_, last = (sent.get_nowait() for _ in range(sent.qsize()))
        assert end in last["body"]
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    async def bounded():
        async with asyncio.timeout(30):
            await converse()

    asyncio.run(bounded())
