"""A real Dispatcher and real engines, over a transport that loses cancels and can freeze."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import Mock

from replica.async_engine import AsyncEngine
from replica.errors import WorkerError
from replica.input_processor import make_request
from replica.protocol import steps
from replica.text.output_processor import OutputProcessor
from router.view import FleetView
from serve_app.client.dispatcher import Dispatcher
from serve_app.client.engine_client import EngineLostError
from serve_app.client.feeds import Feeds
from serve_app.client.replica_monitor import ReplicaMonitor
from serve_app.client.request_state import RequestState
from tests.support.engines import FakeWorker


class Worker:
    """It ends no step until `running` is set, or `step` is called."""

    pid = _allowed = 0

    def __init__(self, spec):
        self._worker, self._steps, self.running = FakeWorker(spec), asyncio.Queue(), asyncio.Event()
        self.info, self.send, self.close = self._worker.info, self._steps.put_nowait, lambda: None

    async def receive(self):
        await asyncio.sleep(0)
        await until(lambda: self.running.is_set() or self._allowed)
        step = await self._steps.get()
        self._allowed = max(0, self._allowed - 1)
        return self._worker.execute(steps.decode_step(steps.encode(step)))

    async def step(self, count=1):
        """End this many steps, and let each one's messages arrive before the next."""
        for _ in range(count):
            self._allowed = 1
            await until(lambda: not self._allowed)
            for _ in range(20):
                await asyncio.sleep(0)


class LossyClient:
    """No cancel ever reaches an engine, and nothing passes to or from one that is `frozen`."""

    def __init__(self, spec, names):
        self.workers = {name: Worker(spec) for name in names}
        self.engines = {name: AsyncEngine(name, spec, self.workers[name]) for name in names}
        self.view, self.frozen, self.streams = FleetView(), set(), []
        self.view.update({name: engine.core.stats() for name, engine in self.engines.items()})
        self.feeds, self.feed_calls, self.messages = Feeds(self._feed, self.view), [], []
        self.calls = {}  # the replica's side of each, by its generator
        self.full = False  # then no feed gets through

    def generate(self, request, load, prefer):
        name = self.view.choose(request, {*self.engines}, "prefix")[0]
        self.streams.append(stream := self.engines[name].generate(request, load))
        return self.feeds.updates(request, self._carry(name, stream))

    async def _feed(self, name, gateway, feed_id):
        await until(lambda: not self.full)
        self.feed_calls.append(stream := self.engines[name].feed(gateway, feed_id))
        async for batch in self._carry(name, stream):
            yield batch

    async def _carry(self, name, stream):
        """Like gRPC, it reads ahead of its caller."""
        arrived = asyncio.Queue()

        async def read():
            try:
                async for message in stream:
                    self.messages.append(message)
                    arrived.put_nowait(message)
            except WorkerError:
                arrived.put_nowait(EngineLostError())
            finally:
                arrived.put_nowait(None)

        self.calls[stream] = asyncio.create_task(read())
        while message := await arrived.get():
            await until(lambda: name not in self.frozen)
            if isinstance(message, Exception):
                raise message
            yield message

    async def renew_leases(self, replica, renewal, load):
        await until(lambda: replica not in self.frozen)
        self.engines[replica].renew_leases(renewal, load)

    def open_calls(self):
        """As Serve counts them at the replicas, for a drain."""
        return sum(not call.done() for call in self.calls.values())

    def sequences(self, name):
        load = self.engines[name].core.load()
        return load.running + load.waiting


async def until(check):
    while not check():
        await asyncio.sleep(0.002)


@asynccontextmanager
async def gateway(spec, names="a"):
    client = LossyClient(spec, names)
    monitor = ReplicaMonitor("gateway", client)
    watching = asyncio.create_task(monitor.run())
    yield Dispatcher(spec, client, monitor), client
    watching.cancel()
    for engine in client.engines.values():
        await engine.close()


def new_state(spec, *prompts, **options):
    options = {"max_tokens": 20, "ignore_eos": True} | options
    processors = [OutputProcessor(make_request(spec, "", p, options), None) for p in prompts]
    return RequestState(processors, Mock(arrived_at=asyncio.get_running_loop().time()))


async def answer(state):
    await until(lambda: all(processor.finished for processor in state.processors))
    return [processor.choices[0].token_ids for processor in state.processors]
