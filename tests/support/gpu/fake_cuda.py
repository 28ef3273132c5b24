"""Stands in for `torch.cuda`, so that the whole GPU path runs where there is no GPU.

On the `cpu` device, with Triton's interpreter, values are real, a graph is a tape of operations,
and a race between streams raises. On the `meta` device there are no values, but sizes are real, and
whatever would mix devices or make the host wait raises.

It imports no pytest, because `python -m benchmarks gpu --tiny` uses it.
"""

import gc
import sys
import time
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from tests.support.gpu import cuda_streams
from tests.support.gpu.cuda_streams import Clock, DeviceMistake, RaceDetector
from tests.support.gpu.triton_checks import checked_interpreter
from warmroute_kernels.reference import ReferenceKernels

CARDS = {80: (108, 164, 40), 89: (142, 100, 48), 90: (132, 228, 80)}  # SMs, KiB in each, GiB
_COPIES = "to", "_to_copy", "copy_"
_HOST_READS = "item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"
_POLLS = 20  # an event that nothing waits for completes after this many queries


class Card:
    """The fake GPU: its properties, its memory in use, and a log of what the host asked of it."""

    def __init__(self, device, arch, gib, processors):
        self.device, (sms, shared, memory) = torch.device(device), CARDS[arch]
        self.properties = SimpleNamespace(
            major=arch // 10,
            minor=arch % 10,
            multi_processor_count=processors or sms,
            shared_memory_per_multiprocessor=shared << 10,
            total_memory=int((gib or memory) * 2**30),
        )
        self.log = []  # of downloads, waits and replays
        self.strict = False  # if set, a blocking copy raises. Set it once the model has loaded.
        self.tape = None  # the operations of the CUDA graph that is being captured
        self.allocated = self.reserved = 0
        self.races = RaceDetector()
        self._storages, self._capture_stream = set(), None

    def track_allocation(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_meta and self.device.type == "meta" and id(storage) not in self._storages:
            if self.allocated + storage.nbytes() > self.properties.total_memory:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self._storages.add(id(storage))
            self.allocated += storage.nbytes()
            self.reserved = max(self.reserved, self.allocated)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def pin(self, tensor):
        self.races.buffer(tensor).pinned = True
        return tensor

    def check_copy(self, name, tensors, flags):
        """Check an operation on both host and device tensors: it must be an asynchronous copy."""
        host = next(tensor for tensor in tensors if not tensor.is_meta)
        # torch copies an index from the host, and waits for that.
        if name not in _COPIES and not (name == "index" and tensors[0].is_meta):
            raise DeviceMistake(f"{name} mixes devices")
        if self.strict and not (True in flags and self.races.is_pinned(host)):
            raise DeviceMistake(f"{name} makes the host wait")

    def record(self, operation, args, kwargs, results):
        """Add to the graph that is being captured."""
        if self.races.current is not self._capture_stream:
            raise DeviceMistake("work on another stream during graph capture")
        self.tape.append((operation, args, kwargs, results))

    def _free(self, key, size):
        self._storages.discard(key)
        self.allocated -= size

    def _wait(self, clock):
        if self.tape is not None:
            raise DeviceMistake("a wait during graph capture")
        self.log.append("wait")
        self.races.host.clock.join(clock)

    def _has_completed(self, clock):
        """On `cpu`, other streams lag as far as they may, to expose races. On `meta`, none does."""
        known = self.races.host.clock
        if self.device.type == "meta":
            return max(clock.values(), default=0) <= max(known.values(), default=0)
        return all(tick <= known[stream] for stream, tick in clock.items())

    def functions(card):
        """The replacements for `torch.cuda`'s attributes, by name."""
        races = card.races

        class Event:
            def __init__(self, enable_timing=False):
                self._timed, self._num_queries, self.clock = enable_timing, 0, Clock()

            def record(self, stream=None):
                self.clock, self._num_queries = races.enqueue(stream or races.current), 0
                self._time = time.perf_counter()

            def query(self):
                self._num_queries += 1
                if happened := self._num_queries > _POLLS or card._has_completed(self.clock):
                    races.host.clock.join(self.clock)
                return happened

            def synchronize(self):
                card._wait(self.clock)

            def elapsed_time(self, end):
                if not (self._timed and end._timed and end.query()):
                    raise DeviceMistake("an event was read before it was known to have happened")
                return 1e3 * (end._time - self._time)

        class Stream(cuda_streams.Stream):
            def __init__(self):
                super().__init__(f"the stream of {sys._getframe(1).f_code.co_qualname}")

            def wait_stream(self, other):
                self.clock.join(other.clock)

            def wait_event(self, event):
                card.log.append("device waits")
                self.clock.join(event.clock)

            def synchronize(self):
                card._wait(self.clock)

        class Graph:
            def replay(self):
                card.log.append("replay")
                for operation, args, kwargs, results in self.tape:
                    fresh = tree_leaves(operation(*args, **kwargs))
                    for work in (leaf for leaf in fresh if isinstance(leaf, torch.ScriptObject)):
                        torch.distributed.Work.unbox(work).wait()  # for a collective
                    for old, new in zip(tree_leaves(results), fresh, strict=True):
                        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                            old.copy_(new)

        @contextmanager
        def use_stream(stream):
            previous, races.current = races.current, stream or races.current
            try:
                yield
            finally:
                races.current = previous

        def synchronize():
            card._wait(races.all_work())

        @contextmanager
        def capture(graph, pool=None, stream=None, **_):
            synchronize()  # as `torch.cuda.graph` does
            card._capture_stream = stream or Stream()
            graph.tape = card.tape = []
            try:
                with use_stream(card._capture_stream):
                    yield
            finally:
                card.tape = None

        def host_register(address, size, flags):
            races.host_register(address)
            return 0

        def empty_cache():
            card.reserved = card.allocated

        total, races.current = card.properties.total_memory, Stream()
        races.current.name = "the default stream"
        calls = {
            "current_stream": lambda: races.current,
            "stream": use_stream,
            "graph_pool_handle": lambda: (0, 1),
            "synchronize": synchronize,
            "empty_cache": empty_cache,
            "mem_get_info": lambda: (total - card.reserved, total),
            "cudart": lambda: SimpleNamespace(
                cudaHostRegister=host_register, cudaHostUnregister=id
            ),
            "get_device_name": lambda: "no GPU",
            "get_device_properties": lambda _: card.properties,
        }
        # With autospec, a call that torch's own function would refuse fails here too.
        checked = {
            name: create_autospec(getattr(torch.cuda, name), side_effect=call)
            for name, call in (calls | {"graph": capture}).items()
        }
        return checked | {"Event": Event, "CUDAGraph": Graph, "Stream": Stream}


class _Operations(TorchDispatchMode):
    """Passes each torch operation to the memory count, graph capture and race detector."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and importing Dynamo takes seconds

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        card, kwargs, name = self.card, kwargs or {}, operation.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()]
        if name == "copy_" and args[1].is_meta and not args[0].is_meta:
            card.log.append("download")
            results = args[0].zero_()
        else:
            results = operation(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        if card.device.type == "meta" and len({t.is_meta for t in tensors + made}) > 1:
            card.check_copy(name, tensors + made, [flag for flag in leaves if flag is True])
        for tensor in made:
            card.track_allocation(tensor)
        if card.tape is not None and card.device.type == "cpu":
            card.record(operation, args, kwargs, results)
        elif card.device.type == "cpu":
            card.races.torch_operation(operation, args, kwargs, results)
        return results


class _Calls(TorchFunctionMode):
    """Checks the calls that never reach the dispatcher, such as `pin_memory` and `tolist`."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, _, args=(), kwargs=None):
        card, kwargs, name = self.card, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            with _disable_current_modes():  # it is the host's work, and on no stream
                made = args[0].clone() if name == "pin_memory" else function(*args, **kwargs)
            return card.pin(made)
        if name == "to" and card.device.type == "cpu" and card.races.is_pinned(args[0]):
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device:  # an upload, for which torch would return the pinned tensor itself
                return torch.empty_like(args[0], dtype=dtype).copy_(args[0], non_blocking)
        on_card = bool(args) and getattr(args[0], "is_meta", False)
        if name in _HOST_READS and (on_card or card.tape is not None):
            raise DeviceMistake(f"{name} makes the host wait")
        if name in _HOST_READS and card.device.type == "cpu":
            card.races.host_read(name, args[0])
        result = function(*args, **kwargs)
        listed = name in ("__getitem__", "__setitem__") and on_card and _has_list(args[1])
        built = name in ("tensor", "as_tensor", "new_tensor") and result.is_meta
        if card.strict and (listed or (built and result is not args[0])):
            raise DeviceMistake(f"{name} copies from pageable memory, which makes the host wait")
        return result


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


@contextmanager
def _unwatched():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _has_list(index):
    return any(isinstance(i, list) for i in (index if isinstance(index, tuple) else [index]))


@contextmanager
def fake_cuda(device, arch=90, gib=None, processors=None):
    card, run = Card(device, arch, gib, processors), InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        if card.tape is not None:  # as on a GPU, a launch that is captured does not run
            return card.record(launch, (kernel, *args), kwargs, None)
        with _unwatched():
            run(kernel, *args, **kwargs)
            card.races.triton_launch(kernel.fn.__name__, (args, kwargs))
        return None

    def record_stream(tensor, stream):
        card.races.buffer(tensor).recorded.add(stream)

    with ExitStack() as stack:
        gc.freeze()  # a worker's start-up collects several times, and would scan all of torch
        stack.callback(gc.unfreeze)
        for context in (
            patch.multiple(torch.cuda, **card.functions()),
            patch.object(torch.cuda.nvtx, "range", lambda _: nullcontext()),
            patch.object(torch.Tensor, "record_stream", record_stream),
            patch("triton.testing.get_dram_gbps", lambda: 3352),
            patch.object(InterpretedFunction, "run", launch),
            patch("replica.worker.device.init_gpu", lambda _: card.device),
            patch.object(torch, "Generator", _HostGenerator) if device == "meta" else None,
            _Calls(card),
            _Operations(card),
        ):
            stack.enter_context(context or nullcontext())
        yield card


@contextmanager
def interpreted_gpu(processors=2):
    """A small card with real values. Yield the bytes loaded, as `checked_interpreter` does.

    Programs run in turn, so it has few of them, and few graphs. A worker does not time its steps,
    and the reference's slowest operations are not watched for races.
    """
    slowest = "attend", "rope_write", "mixture", "short_conv", "delta_rule"
    reference = {name: _unwatched()(getattr(ReferenceKernels, name)) for name in slowest}
    with (
        patch("replica.worker.warmup.measure_speed", lambda *_: (1e-3, 100.0)),
        patch.multiple(ReferenceKernels, **reference),
        patch("warmroute_kernels.gpu.kernels._MERGE_PROGRAMS", 3),
        patch("warmroute_kernels.gpu.linear_attention.tasks._GRAPH_PROGRAMS", (2, 1, 2)),
        patch("warmroute_kernels.gpu.graphs._CAPTURE_SIZES", (4, 32, 64)),
        fake_cuda("cpu", processors=processors) as card,
        checked_interpreter(card.races.triton_access) as loaded,
    ):
        yield loaded
