"""Other routers' published rules. They see every replica's load, and its cache, with no delay."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from random import Random

from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.traces import BLOCK
from replica.protocol.block_hashes import BlockHash, summary_keys
from replica.protocol.requests import GenerationRequest
from replica.protocol.stats import EngineLoad


class Rivals:
    """Each rule is a method. Ties go to a random replica."""

    def __init__(self) -> None:
        self._chance, self._turns = Random(0), count()
        # For the rules that guess: what was sent where, with no word of evictions.
        self._sent: dict[Replica, set[BlockHash]] = {}

    def round_robin(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        return fleet[next(self._turns) % len(fleet)]

    def power_of_two(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        return self._lowest(self._chance.sample(fleet, min(2, len(fleet))), _requests)

    def ray_prefix(
        self, request: GenerationRequest, fleet: Sequence[Replica], imbalance: float = float("inf")
    ) -> Replica:
        guesses, queues = self._guesses(request, fleet), [*map(_requests, fleet)]
        if max(queues) - min(queues) > imbalance:
            return self._remember(request, self.power_of_two(request, fleet))
        if (longest := max(guesses.values())) >= 0.1:
            among = [replica for replica in fleet if guesses[replica] == longest]
        else:
            least = min(len(self._sent[replica]) for replica in fleet)
            among = [replica for replica in fleet if len(self._sent[replica]) == least]
        return self._remember(request, self._lowest(among, _requests))

    def sglang(self, request: GenerationRequest, fleet: Sequence[Replica]) -> Replica:
        guesses, queues = self._guesses(request, fleet), [*map(_requests, fleet)]
        uneven = max(queues) - min(queues) > 64 and max(queues) > 1.5 * min(queues)
        if uneven or max(guesses.values()) <= 0.3:
            return self._remember(request, self._lowest(fleet, _requests))
        return self._remember(request, self._lowest(fleet, lambda replica: -guesses[replica]))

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
            return (uncached + replica.engine.load().pending_prefill_tokens) * (
                _requests(replica) + 1
            )

        return self._lowest(fleet, product)

    def _lowest(self, fleet: Sequence[Replica], measure: Callable[[Replica], float]) -> Replica:
        return min(fleet, key=lambda replica: (measure(replica), self._chance.random()))

    def _guesses(
        self, request: GenerationRequest, fleet: Sequence[Replica]
    ) -> dict[Replica, float]:
        sent = {replica: self._sent.setdefault(replica, set()) for replica in fleet}
        share = BLOCK / len(request.prompt)
        return {
            replica: share * len(sent[replica].intersection(request.hashes)) for replica in fleet
        }

    def _remember(self, request: GenerationRequest, replica: Replica) -> Replica:
        self._sent[replica].update(request.hashes)
        return replica


NAMES = "round_robin", "power_of_two", "ray_prefix", "sglang", "dynamo", "llm_d", "lmetric"
VARIANTS = ("ray_prefix_10",)  # with its fallback at a difference of 10 requests


def rule(name: str) -> Callable[[GenerationRequest, Sequence[Replica]], Replica]:
    if name == "ray_prefix_10":
        return partial(Rivals().ray_prefix, imbalance=10)
    found: Callable[[GenerationRequest, Sequence[Replica]], Replica] = getattr(Rivals(), name)
    return found


def _requests(replica: Replica) -> int:
    return len(replica.engine.scheduler.running) + len(replica.engine.scheduler.waiting)


def _cached(request: GenerationRequest, replica: Replica) -> tuple[int, int]:
    """Blocks on the device, with those that accepted requests will compute, and on the host."""
    cache = replica.engine.block_pool
    stored = request.hashes[: cache.match(request.hashes)]
    promised = (
        depth for key, depth in summary_keys(request.hashes).items() if key in cache.summary
    )
    on_device = max([sum(cache.tree[h].id < cache.total for h in stored), *promised])
    return on_device, max(0, len(stored) - on_device)
