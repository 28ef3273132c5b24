"""A race detector for the fake `torch.cuda`, which runs all work at once and in program order.

Each stream, each event and the host has a vector clock: the last work on every stream that is known
to come before it. Two accesses race if they share a byte, one is a write, and no chain of waits
orders them. That depends on the waits alone, so a missing one fails on every run.
"""

import itertools
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


class DeviceMistake(AssertionError):
    """Code that would fail on a real GPU, or make the host wait for it."""


class Race(DeviceMistake):
    """Two accesses to the same memory, one of them a write, with no wait between them."""


class Clock(dict):
    """A vector clock: a tick for each stream."""

    def __missing__(self, stream):
        return 0

    def join(self, other):
        for stream, tick in other.items():
            self[stream] = max(self[stream], tick)


class Stream:
    def __init__(self, name):
        self.name, self.clock = name, Clock()


class Ranges(NamedTuple):
    """Byte ranges in a storage. Two streams may use the KV pool at once, on different pages."""

    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of_tensor(cls, tensor):
        starts, length = np.array([tensor.storage_offset()]), 1
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride == length:
                length *= size
            elif stride and size > 1:
                starts = np.add.outer(np.arange(size) * stride, starts).ravel()
        return cls(starts * tensor.itemsize, (starts + length) * tensor.itemsize)

    @classmethod
    def of_offsets(cls, offsets, width):
        gaps = np.flatnonzero(np.diff(offsets) != width)
        return cls(offsets[np.append(0, gaps + 1)], offsets[np.append(gaps, -1)] + width)

    def overlaps(self, other):
        order = self.starts.argsort()
        furthest = np.append(0, np.maximum.accumulate(self.ends[order]))
        return (furthest[self.starts[order].searchsorted(other.ends)] > other.starts).any()


class Access(NamedTuple):
    operation: str
    stream: Stream
    tick: int
    writes: bool
    ranges: Ranges

    def __str__(self):
        return f"a {'write' if self.writes else 'read'} by {self.operation} on {self.stream.name}"


@dataclass
class Buffer:
    """One tensor storage: how it was allocated, and its accesses that may still be running."""

    address: int
    pinned: bool = False
    allocated_on: Stream | None = None  # None if it is not the caching allocator's
    recorded: set = field(default_factory=set)  # the streams given to `record_stream`
    accesses: dict = field(default_factory=lambda: defaultdict(deque))  # by stream, oldest first

    def unordered(self, clock):
        """The accesses that are not known to come before `clock`."""
        for stream, accesses in self.accesses.items():
            for access in reversed(accesses):
                if access.tick <= clock[stream]:
                    break
                yield access


class RaceDetector:
    def __init__(self):
        self.host = Stream("the host")  # its clock holds the work that it knows has finished
        self.current = None
        self._ticks, self._latest = itertools.count(1), Clock()
        self._buffers = {}  # by the id of the storage
        self._freed = defaultdict(list)  # for each stream, others' accesses to its free blocks
        self._touched = defaultdict(list)  # by the Triton kernel that is running

    def enqueue(self, stream):
        """Add work to a stream. Return the clock at its end, which is what an event holds."""
        stream.clock.join(self.host.clock)
        stream.clock[stream] = self._latest[stream] = next(self._ticks)
        return Clock(stream.clock)

    def all_work(self):
        return Clock(self._latest)

    def buffer(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._buffers:
            self._buffers[id(storage)] = Buffer(storage.data_ptr())
            weakref.finalize(storage, self._free, id(storage))
        return self._buffers[id(storage)]

    def is_pinned(self, tensor):
        buffer = self._buffers.get(id(tensor.untyped_storage()))
        return buffer is not None and buffer.pinned

    def host_register(self, address):
        for key, buffer in list(self._buffers.items()):
            if buffer.address == address:
                self._buffers[key] = Buffer(address, pinned=True)

    def torch_operation(self, operation, args, kwargs, results):
        name = operation.overloadpacket.__name__
        inputs, written = _tensors((args, kwargs)), _written(operation, args, kwargs)
        known = {id(self.buffer(tensor)) for tensor in inputs}
        fresh = [tensor for tensor in _tensors(results) if id(self.buffer(tensor)) not in known]
        if inputs and _tensors(results) and not (written or fresh):
            return  # a view
        if name.startswith("new_") or name.endswith("_like"):
            inputs = []  # it takes only their type and shape
        pinned = [self.is_pinned(tensor) for tensor in inputs]
        stream = self.host if pinned and all(pinned) else self.current
        if stream is not self.host:
            self.enqueue(stream)
            for tensor in fresh:
                self._allocate(name, tensor)
        # Even `empty` counts as a write: earlier work on its stream may still use the block.
        for tensors, writes in (inputs, False), (written + fresh, True):
            for tensor in tensors:
                self._access(name, stream, tensor, writes, Ranges.of_tensor(tensor))
        if name == "copy_" and any(pinned) and not (any(args[2:]) or kwargs.get("non_blocking")):
            self.host.clock.join(stream.clock)

    def host_read(self, name, tensor):
        """For `item`, `numpy` and the like. NumPy's view can also write, unseen from here."""
        if tensor.numel() and self.is_pinned(tensor):
            self._access(name, self.host, tensor, name == "numpy", Ranges.of_tensor(tensor))
        elif tensor.numel():
            self.enqueue(self.current)
            self._access(name, self.current, tensor, False, Ranges.of_tensor(tensor))

    def triton_access(self, base, offsets, width, writes):
        """Note a load or a store, for `triton_launch` to check with the rest."""
        if offsets.size:
            self._touched[base, width, writes].append(offsets)

    def triton_launch(self, name, arguments):
        touched, self._touched = self._touched, defaultdict(list)
        tensors = {tensor.data_ptr(): tensor for tensor in _tensors(arguments)}
        self.enqueue(self.current)
        for (base, width, writes), parts in touched.items():
            offsets = np.concatenate(parts) + (base - tensors[base].untyped_storage().data_ptr())
            ranges = Ranges.of_offsets(offsets, width)
            self._access(name, self.current, tensors[base], writes, ranges)

    def _access(self, operation, stream, tensor, writes, ranges):
        buffer = self.buffer(tensor)
        access = Access(operation, stream, stream.clock[stream], writes, ranges)
        for earlier in buffer.unordered(stream.clock):
            if (writes or earlier.writes) and ranges.overlaps(earlier.ranges):
                raise Race(f"{access} does not wait for {earlier}")
        if stream is not self.host:  # the host's accesses end before any later launch
            own = buffer.accesses[stream]
            while own and own[0].tick <= self.host.clock[stream]:
                own.popleft()
            own.append(access)

    def _free(self, key):
        buffer = self._buffers.pop(key)
        if owner := buffer.allocated_on:
            running = buffer.unordered(owner.clock)
            self._freed[owner] += [use for use in running if use.stream not in buffer.recorded]

    def _allocate(self, operation, tensor):
        """The caching allocator reuses a freed block at once, on the stream that allocated it."""
        stream = self.buffer(tensor).allocated_on = self.current
        for use in self._freed.pop(stream, []):
            if use.tick > stream.clock[use.stream]:
                raise Race(
                    f"{operation} on {stream.name} may reuse memory that was freed without "
                    f"record_stream, and does not wait for {use}"
                )


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]


def _written(operation, args, kwargs):
    """The tensors that an operation changes in place."""
    parameters = operation._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return _tensors(
        [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    )
