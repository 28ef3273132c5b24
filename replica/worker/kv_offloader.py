"""Makes a step's transfers: between the device and the host, and to and from bytes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replica.protocol.steps import BlockTransfer
from replica.worker.layers.tensor_parallel import Shard
from warmroute_kernels.interface import Batch, Download, Kernels


class _Lane:
    """A GPU's stream for moves between tiers. A step waits only for the moves of its own pages."""

    def __init__(self, pool: Tensor, pages: int) -> None:
        self._stream = torch.cuda.Stream()
        pool.record_stream(self._stream)  # a worker may be dropped while a move still runs
        self._moved_by = np.zeros(pages, np.int64)  # the last transfer to touch each page
        self._pending: deque[tuple[int, torch.cuda.Event]] = deque()

    def first_unfinished(self) -> int | None:
        while self._pending and self._pending[0][1].query():
            self._pending.popleft()
        return self._pending[0][0] if self._pending else None

    @contextmanager
    def moving(self, number: int, pages: NDArray[np.int64]) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())  # for the steps that use the pages
        with torch.cuda.stream(self._stream):
            yield
            self._pending.append((number, torch.cuda.Event()))
            self._pending[-1][1].record()
        self._moved_by[pages] = number

    def wait_for(self, pages: NDArray[np.integer]) -> None:
        """It is the device that waits, and not the host."""
        last = self._moved_by[pages].max(initial=0)
        for number, event in self._pending:
            if number == last:
                torch.cuda.current_stream().wait_event(event)


class KVOffloader:
    """Pages are numbered as blocks are: the device's, then the host's."""

    def __init__(
        self, kernels: Kernels, shard: Shard, device: Tensor, host_blocks: int, block_pages: int
    ) -> None:
        self._kernels, self._shard, self._block_pages = kernels, shard, np.arange(block_pages)
        runs, self._device_pages, words = device.shape
        host = kernels.new_host_pool((runs, host_blocks * block_pages, words))
        self._pools, self._count = (device, host), 0
        self.block_bytes = shard.ranks * runs * block_pages * words * device.itemsize
        self._lane = _Lane(device, device.shape[1] + host.shape[1]) if kernels.overlaps else None

    def make(self, transfers: Sequence[BlockTransfer]) -> tuple[list[Download], Callable[[], int]]:
        """Return the contents that are read, and a count of the transfers so far that still run."""
        downloads = []
        for sources, targets, data in transfers:
            self._count += 1
            if not targets:
                downloads.append(self._read(self._pages(sources)))
            elif not sources:
                self._write(self._pages(targets), data)
            else:
                self._move(self._pages(sources), self._pages(targets))
        return downloads, partial(self._unfinished, self._count)

    def prepare_for(self, batch: Batch) -> None:
        if self._lane and self._lane.first_unfinished():
            self._lane.wait_for(batch.pages)

    def _unfinished(self, count: int) -> int:
        first = self._lane and self._lane.first_unfinished()
        return max(0, count + 1 - first) if first else 0

    def _pages(self, blocks: Sequence[int]) -> NDArray[np.int64]:
        firsts = np.array(blocks, np.int64) * len(self._block_pages)
        return np.ravel(np.add.outer(firsts, self._block_pages))

    def _locate(self, pages: NDArray[np.int64]) -> tuple[Tensor, NDArray[np.int64]]:
        on_host = int(pages[0] >= self._device_pages)
        return self._pools[on_host], pages - on_host * self._device_pages

    def _move(self, sources: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        pages = np.concatenate([sources, targets])
        with self._lane.moving(self._count, pages) if self._lane else nullcontext():
            self._kernels.copy_pages(*self._locate(sources), *self._locate(targets))

    def _read(self, pages: NDArray[np.int64]) -> Download:
        """The bytes go page by page, each with all ranks' parts, so they can be cut by block."""
        if self._lane:
            self._lane.wait_for(pages)
        runs, _, words = self._pools[0].shape
        own = self._pools[0].new_empty(runs, len(pages), words)
        self._kernels.copy_pages(*self._locate(pages), own, np.arange(len(pages)))
        parts = [part.transpose(0, 1) for part in self._shard.parts(own)]
        return self._kernels.download([torch.stack(parts, 1)])

    def _write(self, pages: NDArray[np.int64], data: bytes) -> None:
        if self._lane:
            self._lane.wait_for(pages)
        runs, _, words = self._pools[0].shape
        contents = np.frombuffer(data, np.int32).reshape(len(pages), -1, runs, words)
        own = self._kernels.upload(contents[:, self._shard.rank].transpose(1, 0, 2).copy())
        self._kernels.copy_pages(own, np.arange(len(pages)), *self._locate(pages))
