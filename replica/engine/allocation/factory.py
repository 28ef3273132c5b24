"""Chooses the block pool and its manager for a model's kinds of cache."""

from collections.abc import Callable

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.allocation.state_manager import StateManager
from replica.engine.allocation.window_manager import WindowManager
from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.eviction import LeastRecentlyUsed, ReturnTimeEviction
from replica.kv_cache.windows.hashes import WindowShape
from replica.kv_cache.windows.pool import WindowPool
from replica.kv_cache.windows.snapshot_pool import SnapshotPool
from replica.model_config.spec import ModelSpec
from replica.protocol.steps import WorkerInfo


def make_kv_cache_manager(
    spec: ModelSpec, worker: WorkerInfo, clock: Callable[[], float]
) -> KVCacheManager:
    settings, size, eviction = spec.settings, spec.settings.block_size, LeastRecentlyUsed()
    if settings.eviction_policy == "reuse":
        eviction = ReturnTimeEviction(size, clock)
    common = worker.blocks, eviction, worker.host_blocks, size, clock
    manager: KVCacheManager
    if worker.state_blocks:
        crossover = spec.architecture.attention_crossover
        manager = StateManager(settings, SnapshotPool(*common, worker.state_blocks, crossover))
    elif worker.window_groups:
        shape = WindowShape(worker.window_groups, -(-worker.window // size))
        manager = WindowManager(settings, WindowPool(*common, shape))
    else:
        manager = KVCacheManager(settings, BlockPool(*common))
    if settings.tenants_file:
        manager.pool.share_between_tenants(clock)
    return manager
