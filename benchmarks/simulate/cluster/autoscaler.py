"""Applies the real scaling rule to replicas that take time to start, warm up and drain."""

from collections.abc import Callable
from functools import partial
from itertools import chain, cycle, zip_longest

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.replica import Replica
from replica.kv_cache.connector import HANDOVER_SHARE
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import CachedPrefix
from router.scaling import History, Pressure, ScalingConfig, decide, pressure_of


class Autoscaler:
    def __init__(
        self,
        spec: ModelSpec,
        hardware: Hardware,
        events: Events,
        fleet: list[Replica],
        new_replica: Callable[[], Replica],
    ) -> None:
        """`fleet` starts at its maximum size, and is changed in place."""
        self._settings = settings = spec.settings
        self._start_s, self._events = hardware.start_s, events
        self._fleet, self._new_replica = fleet, new_replica
        self._rules = ScalingConfig(
            min_replicas=1,
            max_replicas=len(fleet),
            target_ttft_s=settings.target_ttft_ms / 1000,
            max_num_seqs=settings.max_num_seqs,
            down_delay_s=settings.scale_down_delay_s,
        )
        self._history = History()
        self._starting: list[Replica] = []
        self._work_s: dict[Replica, float] = {}
        self._decided_at = self._replica_s = 0.0

    def mean_replicas(self) -> float:
        return self._replica_s / self._decided_at if self._decided_at else len(self._fleet)

    def decide(self) -> None:
        now, fleet, pressures = self._events.now, self._fleet, []
        elapsed, self._decided_at = now - self._decided_at, now
        target = len(fleet) + len(self._starting)
        self._replica_s += elapsed * target
        for replica in fleet:
            work_s = replica.engine.counters().work_s
            utilization = (work_s - self._work_s.get(replica, 0.0)) / elapsed
            self._work_s[replica] = work_s
            pressures.append(pressure_of(replica.engine.load(), utilization))
        pressure = Pressure(*map(sum, zip(*pressures, strict=True)))
        wanted = decide(self._rules, self._history, now, len(fleet), target, pressure)
        for _ in range(target, wanted):
            self._starting.append(replica := self._new_replica())
            self._events.after(self._start_s, partial(self._warm_up, replica))
        for _ in range(wanted, target):  # Serve removes the newest
            if self._starting:
                self._starting.pop()
            else:
                self._hand_over(fleet.pop())

    def _warm_up(self, replica: Replica) -> None:
        """Copy the peers' hot prefixes to a new replica, and then add it to the fleet."""
        max_blocks = int(HANDOVER_SHARE * replica.engine.block_pool.total / len(self._fleet))
        offers = (
            [(replica, peer, p) for p in self._hot_prefixes(peer, max_blocks)]
            for peer in self._fleet
        )
        copies = [offer for offer in chain(*zip_longest(*offers)) if offer]
        self._copy(copies, partial(self._join, replica))

    def _join(self, replica: Replica) -> None:
        if replica in self._starting:
            self._starting.remove(replica)
            self._fleet.append(replica)

    def _hand_over(self, leaving: Replica) -> None:
        """Copy the hot prefixes that only `leaving` has to the other replicas, round robin."""
        if planner := leaving.engine.store_planner:
            planner.start_drain()
        max_blocks = int(HANDOVER_SHARE * leaving.engine.block_pool.total * len(self._fleet))
        pools = [replica.engine.block_pool for replica in self._fleet]
        unique = [
            prefix
            for prefix in self._hot_prefixes(leaving, max_blocks)
            if all(pool.resumable(prefix.hashes) < len(prefix.hashes) for pool in pools)
        ]
        copies = [(peer, leaving, prefix) for peer, prefix in zip(cycle(self._fleet), unique)]
        self._copy(copies, lambda: None)

    def _hot_prefixes(self, replica: Replica, max_blocks: int) -> list[CachedPrefix]:
        return (
            replica.engine.kv_connector.hot_prefixes(max_blocks)
            if self._settings.hands_over
            else []
        )

    def _copy(
        self, copies: list[tuple[Replica, Replica, CachedPrefix]], on_done: Callable[[], None]
    ) -> None:
        """Run (target, source, prefix) copies one at a time, until the handover timeout."""
        deadline, remaining = self._events.now + self._settings.handover_timeout_s, iter(copies)

        def copy_next(_: int = 0) -> None:
            if self._events.now < deadline and (copy := next(remaining, None)):
                target, source, prefix = copy
                target.copy_from(source, prefix, copy_next)
            else:
                on_done()

        copy_next()
