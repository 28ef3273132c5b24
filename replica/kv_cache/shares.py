"""Shares a cache between tenants by weighted max-min fairness, so that none can flush another's.

Any may fill what the others leave. Once it is full, the one that holds most for its weight evicts.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from replica.kv_cache.blocks import Block, CacheAccount, EvictionQueue
from replica.protocol.requests import GenerationRequest, TenantShare

WARM_PROMPTS = TenantShare("warm_prompts\n")  # a name that no tenant can have
_ACTIVE_S = 3600.0  # after its last request, for which an account has a share
_MAX_RESERVED_SHARE = 0.5  # of the device, that running sequences leave to others' cached blocks
_NEARLY = 0.9
_BATCH_SHARE = 1 / 256  # of the device, that is evicted before accounts are compared again


class CacheShares:
    """There is an account for each cache group. Blocks count in either tier, with their windows."""

    def __init__(self, device_blocks: int, host_blocks: int, clock: Callable[[], float]) -> None:
        self._device_blocks, self._host_blocks, self._clock = device_blocks, host_blocks, clock
        self._accounts: dict[str, CacheAccount] = {}
        # Has what came from a peer or the store, until a request uses it.
        self._unclaimed = CacheAccount(weight=1.0)
        self._pinned = CacheAccount(weight=1.0)  # which counts against nobody's share
        self._max_load, self._max_load_uses = 0.0, 0
        self.batch = math.ceil(_BATCH_SHARE * device_blocks)

    def on_arrival(self, request: GenerationRequest) -> None:
        """A group has the weights of all its tenants that are active."""
        now, account = self._clock(), self.account_of(request)
        account.tenants[request.tenant.name] = request.tenant.weight, now
        account.tenants = {n: t for n, t in account.tenants.items() if now - t[1] < _ACTIVE_S}
        account.weight = sum(weight for weight, _ in account.tenants.values())
        account.active_at = now

    def account_of(self, request: GenerationRequest) -> CacheAccount:
        if request.tenant == WARM_PROMPTS:
            return self._pinned
        if (group := request.namespace.group) not in self._accounts:
            self._accounts[group] = CacheAccount(request.tenant.weight)
        return self._accounts[group]

    def for_copy(self) -> CacheAccount:
        weights = [a.weight for a in self._accounts.values() if self.is_active(a)]
        self._unclaimed.weight, self._unclaimed.active_at = fmean(weights or [1]), self._clock()
        return self._unclaimed

    def claim(self, blocks: Iterable[Block], account: CacheAccount) -> None:
        """Give an account those of these referenced blocks that have come as copies."""
        for block in blocks if self._unclaimed.held else ():
            if block.account is self._unclaimed:
                block.charge(-block.size)
                block.account = account
                block.charge(block.size)

    def is_active(self, account: CacheAccount) -> bool:
        return self._clock() - account.active_at < _ACTIVE_S

    def is_largest(self, account: CacheAccount | None) -> bool:
        """Whether it holds about the most for its weight, and so should be the first to evict."""
        if account is None or not self.is_active(account):
            return True
        if not self._max_load_uses:  # with many accounts, it is found less often
            self._max_load = max(other.load for other in self._all())
            self._max_load_uses = 1 + len(self._accounts) // 2
        self._max_load_uses -= 1
        return account.load >= _NEARLY * self._max_load

    def reserved_from(self, account: CacheAccount) -> int:
        """The available blocks that are other accounts' cached ones, within their shares."""
        others = [a for a in self._all() if a is not account and a.held and self.is_active(a)]
        left: float = self._device_blocks + self._host_blocks - self._pinned.held
        weights, reserved = account.weight + sum(other.weight for other in others), 0.0
        for other in sorted(others, key=lambda other: other.load):
            kept = min(other.held, left * other.weight / weights)
            left, weights = left - kept, weights - other.weight
            reserved += max(0, kept - other.in_use)
        on_device = max(0, reserved - self._host_blocks)
        return int(min(on_device, _MAX_RESERVED_SHARE * self._device_blocks))

    def check(self, blocks: Iterable[Block]) -> None:
        """Assert that the accounts count just these blocks."""
        held, in_use = Counter[object](), Counter[object]()
        for block in blocks:
            held[block.account] += block.size
            in_use[block.account] += block.size * bool(block.ref_count)
        assert None not in held
        assert all((a.held, a.in_use) == (held[a], in_use[a]) for a in (self._pinned, *self._all()))

    def _all(self) -> list[CacheAccount]:
        return [self._unclaimed, *self._accounts.values()]


class SharedEvictionQueue(EvictionQueue):
    """A queue for each account. The eviction policy orders each, and the shares choose one."""

    def __init__(self, shares: CacheShares) -> None:
        super().__init__()
        self._shares = shares
        self._queues = defaultdict[CacheAccount | None, EvictionQueue](EvictionQueue)
        self._chosen, self._turns_left = EvictionQueue(), 0
        self._chosen_for_retained = False

    def add(self, block: Block, rank: float) -> None:
        self.ranks[block] = rank
        self._queues[block.account].add(block, rank)

    def discard(self, block: Block) -> None:
        if self.ranks.pop(block, None) is not None:
            self._queues[block.account].discard(block)

    def pop_lowest(self, spare_retained: bool) -> Block:
        self.discard(block := self.lowest(spare_retained))
        if (queue := self._queues[block.account]) is not self._chosen or not self._turns_left:
            self._chosen, self._turns_left = queue, self._shares.batch
            self._chosen_for_retained = bool(block.retained_s)
        self._turns_left -= 1
        return block

    def lowest(self, spare_retained: bool) -> Block:
        if self._turns_left and self._chosen.ranks:
            block = self._chosen.lowest(spare_retained)
            if self.ranks[block] < math.inf and (self._chosen_for_retained or not block.retained_s):
                return block
        leaves = (queue.lowest(spare_retained) for queue in self._queues.values() if queue.ranks)
        return max(leaves, key=self._urgency)

    def _urgency(self, leaf: Block) -> tuple[bool, bool, float]:
        """Pinned blocks go last, and what inactive accounts have not asked to retain goes first."""
        assert leaf.account
        is_stale = not (leaf.retained_s or self._shares.is_active(leaf.account))
        return self.ranks[leaf] < math.inf, is_stale, leaf.account.load
