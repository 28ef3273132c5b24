"""A real engine in front of a timed worker, with two steps in flight."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.worker import TimedWorker
from benchmarks.simulate.traces import BLOCK
from replica.engine.core import Engine
from replica.kv_cache.connector import PeerCopy
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import CachedPrefix
from replica.protocol.outputs import EngineOutput
from replica.protocol.stats import EngineLoad
from replica.protocol.steps import SchedulerOutput


class Replica:
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        hardware: Hardware,
        events: Events,
        deliver: Callable[[EngineOutput], None],
        streams: bool,
    ) -> None:
        """With `streams`, it notes the load that its streams would carry."""
        self.name, self._events, self._deliver = name, events, deliver
        self._worker = TimedWorker(hardware, spec.settings.host_cache_gb)
        self.engine = Engine(spec, self._worker.info, events.clock)
        self._block_s = BLOCK * hardware.token_bytes / hardware.peer_bytes_per_s
        self._link_free_at, self._streams = 0.0, streams
        if spec.settings.enable_peer_copies:
            self.engine.kv_connector.assume_copy_speed(self._block_s / BLOCK)
        self.streamed: EngineLoad | None = None  # with the last tokens
        self._steps: deque[tuple[SchedulerOutput, int]] = (
            deque()
        )  # each with the changes that it has seen
        self._changes = self._turn = 0
        self._began = self._round_s = 0.0
        self._rounds = 0  # of the step that runs

    def changed(self) -> None:
        """Something has happened that the next step may differ by, so a jump ends early."""
        self._changes += 1
        if self._rounds > 1:
            self._end_after(max(1, math.ceil((self._events.now - self._began) / self._round_s)))
        self._advance()

    def copy_from(
        self, peer: "Replica", prefix: CachedPrefix, then: Callable[[int], object]
    ) -> None:
        """Copy what is missing, a tier at a time. `then` is given the blocks that came."""
        exchange, first = self.engine.kv_connector, self.engine.block_pool.match(prefix.hashes)

        def ask(start: int) -> None:
            peer.engine.kv_connector.read(prefix.hashes[start:], partial(send, start))
            peer.changed()

        def send(start: int, data: bytes) -> None:
            now = self._events.now
            self._link_free_at = max(now, self._link_free_at) + len(data) * self._block_s
            self._events.after(self._link_free_at - now, partial(store, start, data))

        def store(start: int, data: bytes) -> None:
            have = exchange.write(prefix, start, data)
            if start < have < len(prefix.hashes):
                ask(have)
            else:
                then(max(0, have - first))
            self.changed()

        ask(first)

    def make(self, copy: PeerCopy, peer: "Replica") -> None:
        began = self._events.now

        def end(blocks: int) -> None:
            self.engine.kv_connector.finish_copy(copy, blocks, self._events.now - began)

        self.copy_from(peer, CachedPrefix(copy.hashes, 0), end)

    def _advance(self) -> None:
        while step := self.engine.schedule():
            self._steps.append((step, self._changes))
        if self._steps and not self._rounds:
            (step, seen), self._began = self._steps[0], self._events.now
            self._round_s, rounds = self._worker.begin(step, self._began)
            self._end_after(rounds if seen == self._changes else 1)

    def _end_after(self, rounds: int) -> None:
        self._rounds, self._turn = min(rounds, self._rounds or rounds), self._turn + 1
        left_s = self._began + self._rounds * self._round_s - self._events.now
        self._events.after(max(0.0, left_s), partial(self._end, self._turn))

    def _end(self, turn: int) -> None:
        if turn != self._turn:  # it was cut short
            return
        (step, _), rounds, self._rounds = self._steps.popleft(), self._rounds, 0
        result = self._worker.end(step, rounds, rounds * self._round_s, self._events.now)
        outputs = self.engine.update_from_output(result)
        for output in outputs:
            self._deliver(output)
            self._changes += bool(output.finish)
        self._advance()
        if outputs and self._streams:
            self.streamed = self.engine.load()
