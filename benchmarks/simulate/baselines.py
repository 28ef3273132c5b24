"""Other routers' published policies. They see every replica's load and cache with no delay."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from random import Random

from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.traces import BLOCK
from replica.protocol.block_hashes import BlockHash, summary_keys
from replica.protocol.requests import GenerationRequest
from replica.protocol.stats import EngineLoad


class Baselines:
    """One method for each routing policy. Ties go to a random replica."""

    def __init__(self) -> None:
        self._rng, self._turns = Random(0), count()
        # For policies with an approximate index: the blocks sent to each replica, never evicted.
        self._sent: dict[Replica, set[BlockHash]] = {}

    def round_robin(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        return fleet[next(self._turns) % len(fleet)]

    def power_of_two(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        return self._lowest(self._rng.sample(fleet, min(2, len(fleet))), _queue_length)

    def ray_prefix(
        self, request: GenerationRequest, fleet: Sequence[Replica], imbalance: float = float("inf")
    ) -> Replica:
        hits, queues = self._estimate_hits(request, fleet), [*map(_queue_length, fleet)]
        if max(queues) - min(queues) > imbalance:
            return self._record(request, self.power_of_two(request, fleet))
        if (longest := max(hits.values())) >= 0.1:
            candidates = [replica for replica in fleet if hits[replica] == longest]
        else:
            fewest = min(len(self._sent[replica]) for replica in fleet)
            candidates = [replica for replica in fleet if len(self._sent[replica]) == fewest]
        return self._record(request, self._lowest(candidates, _queue_length))

    def sglang(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        hits, queues = self._estimate_hits(request, fleet), [*map(_queue_length, fleet)]
        uneven = max(queues) - min(queues) > 64 and max(queues) > 1.5 * min(queues)
        if uneven or max(hits.values()) <= 0.3:
            return self._record(request, self._lowest(fleet, _queue_length))
        return self._record(request, self._lowest(fleet, lambda replica: -hits[replica]))

    def dynamo(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        def blocks(replica: Replica) -> float:
            load, (on_device, on_host) = replica.engine.load(), _cached(request, replica)
            prefill = (load.pending_prefill_tokens + len(request.prompt)) / BLOCK
            return prefill - on_device - 0.75 * on_host + load.used_blocks + load.waiting_blocks

        return self._lowest(fleet, blocks)

    def llm_d(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        loads: dict[Replica, EngineLoad] = {replica: replica.engine.load() for replica in fleet}
        queues = [load.waiting for load in loads.values()]

        def score(replica: Replica) -> float:
            load = loads[replica]
            matched = sum(_cached(request, replica)) * BLOCK / len(request.prompt)
            queue = 1 - (load.waiting - min(queues)) / (max(queues) - min(queues) or 1)
            return 3 * matched + 2 * queue + 2 * (1 - load.used_blocks / load.total_blocks)

        return self._lowest(fleet, lambda replica: -score(replica))

    def lmetric(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        def product(replica: Replica) -> float:
            uncached = len(request.prompt) - sum(_cached(request, replica)) * BLOCK
            prefill_tokens = uncached + replica.engine.load().pending_prefill_tokens
            return prefill_tokens * (_queue_length(replica) + 1)

        return self._lowest(fleet, product)

    def _lowest(self, fleet: Sequence[Replica], key: Callable[[Replica], float]) -> Replica:
        return min(fleet, key=lambda replica: (key(replica), self._rng.random()))

    def _estimate_hits(
        self, request: GenerationRequest, fleet: Sequence[Replica]
    ) -> dict[Replica, float]:
        """The fraction of the prompt that has been sent to each replica before."""
        sent = {replica: self._sent.setdefault(replica, set()) for replica in fleet}
        share = BLOCK / len(request.prompt)
        return {
            replica: share * len(sent[replica].intersection(request.hashes)) for replica in fleet
        }

    def _record(self, request: GenerationRequest, replica: Replica) -> Replica:
        self._sent[replica].update(request.hashes)
        return replica


NAMES = "round_robin", "power_of_two", "ray_prefix", "sglang", "dynamo", "llm_d", "lmetric"
VARIANTS = ("ray_prefix_10",)  # with its fallback at a difference of 10 requests


def policy(name: str) -> Callable[[GenerationRequest, Sequence[Replica]], Replica]:
    if name == "ray_prefix_10":
        return partial(Baselines().ray_prefix, imbalance=10)
    method: Callable[[GenerationRequest, Sequence[Replica]], Replica] = getattr(Baselines(), name)
    return method


def _queue_length(replica: Replica) -> int:
    return len(replica.engine.scheduler.running) + len(replica.engine.scheduler.waiting)


def _cached(request: GenerationRequest, replica: Replica) -> tuple[int, int]:
    """The prompt's cached blocks on the device and on the host.

    Those that accepted requests will compute count as on the device.
    """
    pool = replica.engine.block_pool
    stored = request.hashes[: pool.resumable(request.hashes)]
    pending = (depth for key, depth in summary_keys(request.hashes).items() if key in pool.summary)
    on_device = max([sum(pool.tree[h].id < pool.total for h in stored), *pending])
    return on_device, max(0, len(stored) - on_device)
