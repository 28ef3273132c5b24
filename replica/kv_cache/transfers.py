"""Block copies that are queued for the worker's next step.

The worker behaves as if it made them in order, before that step. So a block's id can be reused as
soon as its copy is queued.
"""

from collections.abc import Sequence

from replica.protocol.steps import BlockTransfer

_MAX_TOKENS = 2048  # in one transfer, so that a step which needs the first need not wait for all


class TransferQueue:
    def __init__(self, device_blocks: int, block_size: int) -> None:
        self.num_queued = self.num_done = 0  # counts of transfers
        self._device_blocks, self._max_moves = device_blocks, max(1, _MAX_TOKENS // block_size)
        self._unsent: list[BlockTransfer] = []
        # The open transfer, as target: source. A worker makes a transfer's moves in any order, so
        # a later move to a target must replace an earlier one, and no block may be on both sides.
        self._moves: dict[int, int] = {}
        self._sources: set[int] = set()
        self._direction = False, False  # whether its sources, and its targets, are on the device

    def __bool__(self) -> bool:
        return bool(self._unsent or self._moves)

    def move(self, source: int, target: int) -> int:
        """Queue a copy. It is complete once `num_done` reaches the number returned."""
        direction = source < self._device_blocks, target < self._device_blocks
        depends = source in self._moves or target in self._sources
        if depends or direction != self._direction or len(self._moves) == self._max_moves:
            self._flush_moves()
        self._sources.add(source)
        self.num_queued += not self._moves
        self._moves[target], self._direction = source, direction
        return self.num_queued

    def read(self, blocks: Sequence[int]) -> None:
        """Queue a read of blocks, which must all be in one tier."""
        self._add(BlockTransfer(blocks, ()))

    def write(self, blocks: Sequence[int], data: bytes | memoryview) -> None:
        self._add(BlockTransfer((), blocks, data))

    def take(self) -> list[BlockTransfer]:
        self._flush_moves()
        unsent, self._unsent = self._unsent, []
        return unsent

    def _add(self, transfer: BlockTransfer) -> None:
        self._flush_moves()
        self._unsent.append(transfer)
        self.num_queued += 1

    def _flush_moves(self) -> None:
        if self._moves:
            self._unsent.append(BlockTransfer([*self._moves.values()], [*self._moves]))
            self._moves, self._sources = {}, set()
