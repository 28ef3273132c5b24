"""Copies KV blocks: within the device, between it and host memory, and to and from bytes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replica.protocol.steps import BlockTransfer
from replica.worker.layers.tensor_parallel import Shard
from warmroute_kernels.interface import Batch, Download, Kernels, Pages


class StartedTransfers(NamedTuple):
    """One step's transfers."""

    reads: list[Download]  # the contents of the blocks to return in the step's output
    count_unfinished: Callable[[], int]  # among the transfers of this step and earlier ones


class _PendingTransfer(NamedTuple):
    number: int  # transfers are numbered from 1
    done: torch.cuda.Event


class _CopyStream:
    """A CUDA stream for block copies. A step waits only for the copies that touch its pages."""

    def __init__(self, pool: Tensor, num_pages: int) -> None:
        self._stream = torch.cuda.Stream()
        pool.record_stream(self._stream)  # a worker may be dropped while a copy still runs
        self._last_transfer = np.zeros(num_pages, np.int64)  # by page: the last one to touch it
        self._pending: deque[_PendingTransfer] = deque()

    def first_unfinished(self) -> int | None:
        """The number of the oldest transfer that is still running."""
        while self._pending and self._pending[0].done.query():
            self._pending.popleft()
        return self._pending[0].number if self._pending else None

    @contextmanager
    def transfer(self, number: int, pages: Pages) -> Iterator[None]:
        """Run the body on this stream, as the transfer `number`, which touches `pages`."""
        self._stream.wait_stream(torch.cuda.current_stream())  # for the steps that use the pages
        with torch.cuda.stream(self._stream):
            yield
            done = torch.cuda.Event()
            self._pending.append(_PendingTransfer(number, done))
            done.record()
        self._last_transfer[pages] = number

    def wait_for_pages(self, pages: NDArray[np.integer]) -> None:
        """Make the current stream wait for the transfers of `pages`. The host does not wait."""
        last = self._last_transfer[pages].max(initial=0)
        for number, done in self._pending:
            if number == last:
                torch.cuda.current_stream().wait_event(done)


class KVOffloader:
    """Executes BlockTransfers. Pages are numbered like blocks: the device's, then the host's."""

    def __init__(
        self,
        kernels: Kernels,
        shard: Shard,
        device_pool: Tensor,
        num_host_blocks: int,
        pages_per_block: int,
    ) -> None:
        self._kernels, self._shard = kernels, shard
        self._page_offsets = np.arange(pages_per_block)
        planes, self._num_device_pages, words = device_pool.shape
        num_host_pages = num_host_blocks * pages_per_block
        self._device_pool = device_pool
        self._host_pool = kernels.new_host_pool((planes, num_host_pages, words))
        self._num_transfers = 0
        self.block_bytes = (
            shard.world_size * planes * pages_per_block * words * device_pool.itemsize
        )
        num_pages = self._num_device_pages + num_host_pages
        self._stream = _CopyStream(device_pool, num_pages) if kernels.is_async else None

    def start_transfers(self, transfers: Sequence[BlockTransfer]) -> StartedTransfers:
        reads = []
        for sources, targets, data in transfers:
            self._num_transfers += 1
            if not targets:
                reads.append(self._read(self._pages_of(sources)))
            elif not sources:
                self._write(self._pages_of(targets), data)
            else:
                self._copy(self._pages_of(sources), self._pages_of(targets))
        return StartedTransfers(reads, partial(self._count_unfinished, self._num_transfers))

    def wait_for_transfers(self, batch: Batch) -> None:
        """Make the next forward pass wait for the transfers that touch its pages."""
        if self._stream and self._stream.first_unfinished():
            pages = [batch.pages, *(batch.window_tables.pages if batch.window_tables else ())]
            if states := batch.state_tables:
                pages += states.pages.ravel(), states.snapshot_pages.ravel()
            self._stream.wait_for_pages(np.concatenate(pages))

    def _count_unfinished(self, last: int) -> int:
        """How many of the transfers up to the number `last` are still running."""
        first = self._stream and self._stream.first_unfinished()
        return max(0, last + 1 - first) if first else 0

    def _pages_of(self, block_ids: Sequence[int]) -> Pages:
        first_pages = np.array(block_ids, np.int64) * len(self._page_offsets)
        return np.ravel(np.add.outer(first_pages, self._page_offsets))

    def _locate(self, pages: Pages) -> tuple[Tensor, Pages]:
        """Return the pool that holds all of `pages`, and their indices in it."""
        if pages[0] < self._num_device_pages:
            return self._device_pool, pages
        return self._host_pool, pages - self._num_device_pages

    def _copy(self, sources: Pages, targets: Pages) -> None:
        pages = np.concatenate([sources, targets])
        with self._stream.transfer(self._num_transfers, pages) if self._stream else nullcontext():
            self._kernels.copy_pages(*self._locate(sources), *self._locate(targets))

    def _read(self, pages: Pages) -> Download:
        """Download [pages, ranks, planes, words]. In that order, the bytes can be cut by block."""
        if self._stream:
            self._stream.wait_for_pages(pages)
        planes, _, words = self._device_pool.shape
        if not self._stream and self._shard.world_size == 1:  # straight into that order
            by_page = self._device_pool.new_empty(len(pages), planes, words)
            target = by_page.transpose(0, 1), np.arange(len(pages))
            self._kernels.copy_pages(*self._locate(pages), *target)
            return self._kernels.download([by_page])
        staging = self._device_pool.new_empty(planes, len(pages), words)
        self._kernels.copy_pages(*self._locate(pages), staging, np.arange(len(pages)))
        by_rank = [part.transpose(0, 1) for part in self._shard.all_gather(staging)]
        return self._kernels.download([torch.stack(by_rank, 1)])

    def _write(self, pages: Pages, data: bytes | memoryview) -> None:
        """Store this rank's part of bytes that `_read` made."""
        if self._stream:
            self._stream.wait_for_pages(pages)
        planes, _, words = self._device_pool.shape
        contents = np.frombuffer(data, np.int32).reshape(len(pages), -1, planes, words)
        own = contents[:, self._shard.rank].transpose(1, 0, 2)
        # A GPU's kernel takes only a contiguous pool, and torch only a writable array.
        staging = self._kernels.upload(
            own.copy() if self._stream or not own.flags.writeable else own
        )
        self._kernels.copy_pages(staging, np.arange(len(pages)), *self._locate(pages))
