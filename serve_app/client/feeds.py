"""A feed is one call that brings the updates of all of this gateway's streams at a replica.

Ray's cost is for each message, whatever it holds. The replica's side is `replica.streams.outbox`.
"""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import Context
from dataclasses import dataclass, field
from typing import TypeAlias

from replica.protocol.outputs import EngineUpdate, UpdateBatch
from replica.protocol.requests import GenerationRequest
from router.view import FleetView

_MIN_STREAMS = 2  # at a replica, for a feed to save anything
_UNUSED_S = 2.0  # a replica ends a feed itself, unless it is silent or never got the call

# None, or an error, is the end of the stream's feed.
_Inbox: TypeAlias = asyncio.Queue[EngineUpdate | Exception | None]


@dataclass
class _Feed:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    inboxes: set[_Inbox] = field(default_factory=set)  # of the streams that have moved to it
    timeout: asyncio.Timeout | None = None


class Feeds:
    def __init__(
        self, call: Callable[[str, str, str], AsyncGenerator[UpdateBatch]], view: FleetView
    ) -> None:
        """`call` opens a feed, given the ids of the replica, the gateway and the feed."""
        self._call, self._view = call, view
        self._feeds: dict[str, _Feed] = {}  # by replica
        self._readers = set[asyncio.Task[None]]()
        self._num_streams = Counter[str]()  # by replica
        self._inboxes: dict[str, _Inbox] = {}  # by request

    async def updates(
        self, request: GenerationRequest, own_call: AsyncGenerator[EngineUpdate]
    ) -> AsyncGenerator[EngineUpdate]:
        """A request's updates in order: those of its own call, and then those of the feed."""
        inbox = self._inboxes[request.id] = asyncio.Queue()  # a feed may overtake the own call
        replica, feed = "", None
        try:
            async with aclosing(own_call):
                async for update in own_call:
                    if not replica:
                        self._count_stream(replica := update.replica, 1)
                    self._cancel_if_unused(replica)
                    if update.feed:
                        break
                    goes_on = update.outputs and not update.last
                    if goes_on and self._num_streams[replica] >= _MIN_STREAMS:
                        self._open(replica, request)
                    yield update
                else:
                    return
                if (feed := self._feeds.get(replica)) and feed.id == update.feed:
                    feed.inboxes.add(inbox)
                    self._cancel_if_unused(replica)
                else:  # it has ended, and if the replica has not heard so, a new one tells it
                    inbox.put_nowait(None)
                    self._open(replica, request)
                yield update
                while not update.last and (arrived := await inbox.get()):
                    if isinstance(arrived, Exception):
                        raise arrived
                    yield (update := arrived)
        finally:
            del self._inboxes[request.id]
            if feed:
                feed.inboxes.discard(inbox)
            if replica:
                self._count_stream(replica, -1)

    def _open(self, replica: str, request: GenerationRequest) -> None:
        if replica not in self._feeds and request.lease and replica in self._view.names():
            feed = self._feeds[replica] = _Feed()
            # In an empty context, Serve does not cancel the call along with one client's request.
            reading = self._read(replica, request.lease.gateway, feed)
            self._readers.add(reader := asyncio.create_task(reading, context=Context()))
            reader.add_done_callback(self._readers.discard)

    async def _read(self, replica: str, gateway: str, feed: _Feed) -> None:
        """It never waits for a stream's reader, so none holds up another."""
        failure = None
        try:
            batches = self._call(replica, gateway, feed.id)
            async with aclosing(batches), asyncio.timeout(None) as feed.timeout:
                self._cancel_if_unused(replica)
                async for batch in batches:
                    for request_id, update in batch.items():
                        if inbox := self._inboxes.get(request_id):
                            inbox.put_nowait(update)
        except TimeoutError:
            pass
        except Exception as error:
            failure = error
        finally:
            del self._feeds[replica]
            for inbox in feed.inboxes:
                inbox.put_nowait(failure)

    def _count_stream(self, replica: str, change: int) -> None:
        self._num_streams[replica] += change
        if not self._num_streams[replica]:
            del self._num_streams[replica]
        self._cancel_if_unused(replica)

    def _cancel_if_unused(self, replica: str) -> None:
        """A call that waits for a replica that has left holds one of Serve's routing tasks."""
        feed = self._feeds.get(replica)
        if not (feed and feed.timeout) or feed.timeout.expired():
            return
        if feed.inboxes or (replica in self._num_streams and replica in self._view.names()):
            feed.timeout.reschedule(None)
        elif feed.timeout.when() is None:
            feed.timeout.reschedule(asyncio.get_running_loop().time() + _UNUSED_S)
