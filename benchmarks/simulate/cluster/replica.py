"""A simulated replica: the real engine in front of a `TimedWorker`, with two steps in flight."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.store import Store, StoreLink
from benchmarks.simulate.cluster.worker import TimedWorker
from benchmarks.simulate.traces import BLOCK
from replica.engine.core import Engine
from replica.kv_cache.connector import PeerCopy
from replica.kv_cache.windows.snapshot_pool import SnapshotPool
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
        on_output: Callable[[EngineOutput], None],
        store: Store,
        turnaround_s: float = 0.0,
        load_age_s: float = 0.0,
    ) -> None:
        """`turnaround_s` is added to a step that is not yet sent when the last one ends.

        `load` may be `load_age_s` old, which saves time where queues are long.
        """
        self._turnaround_s, self._load_age_s = turnaround_s, load_age_s
        self.name, self._events, self._on_output = name, events, on_output
        self._worker = TimedWorker(hardware, spec.settings.host_cache_gb)
        self.engine = Engine(spec, self._worker.info, events.clock)
        self._block_s = BLOCK * hardware.token_bytes / hardware.peer_bytes_per_s
        self._link_free_at = 0.0
        if spec.settings.enable_peer_copies:
            self.engine.kv_connector.assume_copy_speed(self._block_s / BLOCK)
        self.store_link = None
        if spec.settings.kv_store:
            link = spec.settings, hardware, events, self.changed
            self.store_link = StoreLink(store, self.engine, *link)
        self.peak_snapshot_share = 0.0  # of the device's blocks
        self.has_streamed = False  # in its last step, so a gateway has had its load
        # The steps in flight, each with the value of `_changes` when it was scheduled.
        self._steps: deque[tuple[SchedulerOutput, int]] = deque()
        self._changes = 0
        self._timer_id = 0  # identifies the latest `_end` event, so that earlier ones are ignored
        self._began = self._round_s = 0.0
        self._rounds = 0  # of the running step, or 0 if there is none
        self._load, self._load_at = self.engine.load(), -math.inf

    def load(self) -> EngineLoad:
        if self._events.now - self._load_at >= self._load_age_s:
            self._load, self._load_at = self.engine.load(), self._events.now
        return self._load

    def changed(self) -> None:
        """Note an event that may alter the next step. A multi-round step ends after this round."""
        self._changes += 1
        if self._rounds > 1:
            self._end_after(max(1, math.ceil((self._events.now - self._began) / self._round_s)))
        self._advance()

    def copy_from(
        self, peer: "Replica", prefix: CachedPrefix, on_done: Callable[[int], object]
    ) -> None:
        """Copy a prefix's missing blocks, a cache tier at a time. `on_done` gets their number."""
        connector, pool = self.engine.kv_connector, self.engine.block_pool
        if pool.shape.groups:
            end = peer.engine.block_pool.resumable(prefix.hashes)
            prefix = prefix._replace(hashes=pool.shape.chain(prefix.hashes[:end]))
        first = pool.match_chain(prefix.hashes)

        def read(start: int) -> None:
            peer.engine.kv_connector.read(prefix.hashes[start:], partial(send, start))
            peer.changed()

        def send(start: int, data: bytes) -> None:
            now = self._events.now
            self._link_free_at = max(now, self._link_free_at) + len(data) * self._block_s
            self._events.after(self._link_free_at - now, partial(store, start, data))

        def store(start: int, data: bytes) -> None:
            num_cached = connector.write_from_peer(prefix, start, data)
            if start < num_cached < len(prefix.hashes):
                read(num_cached)
            else:
                on_done(max(0, num_cached - first))
            self.changed()

        read(first)

    def start_copy(self, copy: PeerCopy, peer: "Replica") -> None:
        """Carry out a peer copy that the engine has asked for."""
        began = self._events.now

        def end(blocks: int) -> None:
            self.engine.kv_connector.finish_copy(copy, blocks, self._events.now - began)

        self.copy_from(peer, CachedPrefix(copy.hashes, uses=0), end)

    def _advance(self, delay_s: float = 0.0) -> None:
        """Schedule what can be scheduled, and start the oldest step if the worker is idle."""
        while step := self.engine.schedule():
            self._steps.append((step, self._changes))
        if self._steps and not self._rounds:
            (step, changes_seen), self._began = self._steps[0], self._events.now
            self._round_s, rounds = self._worker.begin(step, self._began)
            self._round_s += delay_s / rounds
            self._end_after(rounds if changes_seen == self._changes else 1)

    def _end_after(self, rounds: int) -> None:
        """Set the running step to end after `rounds` rounds. It can only be shortened."""
        self._rounds, self._timer_id = min(rounds, self._rounds or rounds), self._timer_id + 1
        left_s = self._began + self._rounds * self._round_s - self._events.now
        self._events.after(max(0.0, left_s), partial(self._end, self._timer_id))

    def _end(self, timer_id: int) -> None:
        if timer_id != self._timer_id:  # the step was cut short, and has a newer event
            return
        (step, _), rounds, self._rounds = self._steps.popleft(), self._rounds, 0
        result = self._worker.end(step, rounds, rounds * self._round_s, self._events.now)
        outputs = self.engine.update_from_output(result)
        for output in outputs:
            self._on_output(output)
            self._changes += bool(output.finish)
        # Not EngineLoop.step, which would schedule before `_changes` is updated.
        self._advance(0.0 if self._steps else self._turnaround_s)
        self.has_streamed = bool(outputs)
        if isinstance(pool := self.engine.block_pool, SnapshotPool):
            tables = (
                s.allocation and s.allocation.state_table for s in self.engine.scheduler.running
            )
            held = {s for table in tables if table for s in (table.origin, table.held) if s}
            own = self.engine.kv_cache_manager.num_allocations
            states = pool.num_device_states + len(held) - own
            share = states * pool.shape.groups / pool.total
            self.peak_snapshot_share = max(self.peak_snapshot_share, share)
