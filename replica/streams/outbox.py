"""One gateway's streams at a replica, and the calls that carry their updates."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from replica.protocol.outputs import EngineUpdate, GatewayLoad, UpdateBatch
from replica.protocol.stats import EngineLoad
from replica.streams.buffer import MESSAGE_ENTRIES, OutputBuffer
from replica.streams.pace import Pace


@dataclass
class _Feed:
    id: str
    due: dict[str, OutputBuffer] = field(default_factory=dict)  # by request, in order
    ready: asyncio.Event = field(default_factory=asyncio.Event)


class Outbox:
    """A stream starts on its request's own call, and moves to the gateway's feed if there is one.

    The feed is one more call, whose every message has the updates of many streams. A full or
    draining replica takes no new call, so nothing depends on it. A request's own call stays open
    to the end, for Serve to count, and for the gateway to cancel.
    """

    def __init__(self, replica: str, engine_load: Callable[[], EngineLoad]) -> None:
        """`engine_load` raises once the engine has stopped, which ends the calls."""
        self.buffers: dict[str, OutputBuffer] = {}
        self.gateway_load = GatewayLoad()
        self.unrenewed_s = 0.0
        self._replica, self._engine_load = replica, engine_load
        self._prompts = Counter[str]()  # by parent
        self._feed: _Feed | None = None
        self._round_at = time.monotonic()

    def add(self, buffer: OutputBuffer) -> None:
        self.buffers[buffer.request.id] = buffer
        self._prompts[buffer.parent] += 1
        self.unrenewed_s = 0  # a new request shows as well that the gateway is there

    def remove(self, buffer: OutputBuffer) -> None:
        del self.buffers[buffer.request.id]
        self._prompts[buffer.parent] -= 1
        if not self._prompts[buffer.parent]:
            del self._prompts[buffer.parent]
        if not buffer.is_done:
            self.abandon(buffer)
        if self._feed and not self.buffers:
            self._feed.ready.set()

    def abandon(self, buffer: OutputBuffer) -> None:
        """End a stream with its choices unfinished. A gateway that listens sends them again."""
        buffer.abandon()
        self.send(buffer)

    def send(self, buffer: OutputBuffer) -> None:
        """Have a stream's update leave now, though it may be empty."""
        if self._feed and buffer.on_feed:
            self._feed.due[buffer.request.id] = buffer
            self._feed.ready.set()
        else:
            buffer.ready.set()

    def send_round_if_due(self, pace: Pace, now: float) -> None:
        """All streams go together, so that the pace sets the number of the feed's messages."""
        if now - self._round_at < pace.interval_s(self.gateway_load):
            return
        self._round_at = now
        for buffer in self.buffers.values():
            prompts = self._prompts[buffer.parent]
            if buffer.outputs and (
                prompts == 1 or now - buffer.sent_at >= pace.interval_s(self.gateway_load, prompts)
            ):
                self.send(buffer)

    def send_heartbeat(self) -> None:
        """An update on the stream that has had none for longest."""
        self.send(min(self.buffers.values(), key=lambda buffer: buffer.sent_at))

    def wake_calls(self) -> None:
        for buffer in self.buffers.values():
            self.send(buffer)
            buffer.ready.set()

    async def own_updates(self, buffer: OutputBuffer) -> AsyncGenerator[EngineUpdate]:
        """The messages of a request's own call. It ends when its stream does, on either call."""
        while not buffer.is_done:
            await buffer.ready.wait()
            buffer.ready.clear()
            load = self._engine_load()
            if buffer.on_feed:
                continue
            outputs, _ = buffer.take(MESSAGE_ENTRIES)
            feed = self._feed.id if self._feed and buffer.may_share and not buffer.is_done else ""
            buffer.on_feed = bool(feed)
            if buffer.outputs:
                self.send(buffer)
            yield EngineUpdate(self._replica, buffer.started, outputs, load, buffer.is_done, feed)

    async def feed_updates(self, feed_id: str) -> AsyncGenerator[UpdateBatch]:
        """The messages of a feed. It ends with the gateway's last stream, so no drain waits."""
        self._close_feed()
        feed = self._feed = _Feed(feed_id)
        try:
            while self._feed is feed and self.buffers:
                await feed.ready.wait()
                feed.ready.clear()
                while feed.due:
                    yield self._take_batch(feed.due)
        finally:
            if self._feed is feed:
                self._close_feed()

    def _take_batch(self, due: dict[str, OutputBuffer]) -> UpdateBatch:
        batch, room, load = {}, MESSAGE_ENTRIES, self._engine_load()
        for request_id, buffer in [*due.items()]:
            outputs, room = due.pop(request_id).take(room)
            last = buffer.is_done
            batch[request_id] = EngineUpdate(self._replica, buffer.started, outputs, load, last)
            if last:
                buffer.ready.set()
            elif buffer.outputs:  # behind the others
                due[request_id] = buffer
            if room <= 0:
                break
        return batch

    def _close_feed(self) -> None:
        """Its streams end with it, since nobody knows which of its messages have arrived."""
        if feed := self._feed:
            self._feed = None
            feed.ready.set()
            for buffer in self.buffers.values():
                if buffer.on_feed:
                    buffer.abandon()
