"""Decides what to read from the KV store, and what to write to it. It does no I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from replica.engine.step_cost import StepCostModel
from replica.kv_cache.connector import KVConnector
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import BlockHash
from replica.protocol.requests import GenerationRequest
from replica.protocol.store_stats import StoreStats


@dataclass(frozen=True, eq=False)
class StoreRead:
    """A planned read of as much of a prefix as the store has."""

    hashes: Sequence[BlockHash]  # from the first block on
    start: int  # the first block that is missing here


class StorePlanner:
    def __init__(
        self,
        connector: KVConnector,
        pending_blocks: dict[BlockHash, object],
        spec: ModelSpec,
        clock: Callable[[], float],
    ) -> None:
        self._connector = connector

    def plan_read(
        self, hashes: Sequence[BlockHash], local_blocks: int, cost: StepCostModel
    ) -> StoreRead | None:
        return None

    def on_finish(
        self, request: GenerationRequest, hashes: Sequence[BlockHash], hit_tokens: int
    ) -> None:
        """A sequence has ended. `hashes` are its cached blocks, and it reused `hit_tokens`."""

    def stats(self, max_summary_bytes: int) -> StoreStats:
        return StoreStats(b"", math.inf, 0.0)
