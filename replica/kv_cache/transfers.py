"""The copies of blocks that the worker has yet to hear of.

The worker behaves as if it made them in order, before its next step. So a block's place can be
given away as soon as its copy is asked for.
"""

from collections.abc import Sequence

from replica.protocol.steps import BlockTransfer

_MAX_TOKENS = 2048  # in one transfer, so that a step which needs the first need not wait for all


class TransferQueue:
    def __init__(self, device_blocks: int, block_size: int) -> None:
        self.num_queued = self.num_done = 0  # counts of transfers
        self._device_blocks, self._max_moves = device_blocks, max(1, _MAX_TOKENS // block_size)
        self._unsent: list[BlockTransfer] = []
        # The last transfer, while it may grow. A worker makes its moves in any order, so they are
        # kept by target, where a later one replaces an earlier.
        self._moves: dict[int, int] = {}
        self._way = False, False

    def __bool__(self) -> bool:
        return bool(self._unsent or self._moves)

    def move(self, source: int, target: int) -> int:
        """Return the count of transfers at which it is done."""
        way = source < self._device_blocks, target < self._device_blocks
        if way != self._way or len(self._moves) == self._max_moves:
            self._close()
        self.num_queued += not self._moves
        self._moves[target], self._way = source, way
        return self.num_queued

    def read(self, blocks: Sequence[int]) -> None:
        """All from one tier."""
        self._add(BlockTransfer(blocks, ()))

    def write(self, blocks: Sequence[int], data: bytes) -> None:
        self._add(BlockTransfer((), blocks, data))

    def take(self) -> list[BlockTransfer]:
        self._close()
        unsent, self._unsent = self._unsent, []
        return unsent

    def _add(self, transfer: BlockTransfer) -> None:
        self._close()
        self._unsent.append(transfer)
        self.num_queued += 1

    def _close(self) -> None:
        if self._moves:
            self._unsent.append(BlockTransfer([*self._moves.values()], [*self._moves]))
            self._moves = {}
