"""Stands in for `torch.cuda`, so that the whole GPU path runs where there is no GPU.

On the `cpu` device, with Triton's interpreter, values are real and a graph is a tape of operations.
On the `meta` device there are no values, but sizes are real, and whatever would mix devices or make
the host wait raises. It imports no pytest, because `python -m benchmarks gpu --tiny` uses it.
"""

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

from tests.support.triton_checks import checked_interpreter

CARDS = {80: (108, 164, 40), 89: (142, 100, 48), 90: (132, 228, 80)}  # SMs, KiB in each, GiB
_COPIES = "to", "_to_copy", "copy_"
_HOST_READS = "item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"


class DeviceMistake(AssertionError):
    pass


class Card:
    def __init__(self, device, arch, gib, processors):
        self.device, (sms, shared, memory) = torch.device(device), CARDS[arch]
        self.properties = SimpleNamespace(
            major=arch // 10,
            multi_processor_count=processors or sms,
            shared_memory_per_multiprocessor=shared << 10,
            total_memory=int((gib or memory) * 2**30),
        )
        self.log = []  # of downloads, waits and replays
        self.strict = False  # turned on once the model has loaded
        self.tape = None
        self.allocated = self.reserved = 0
        self._recorded = self._waited_for = 0  # events
        self._storages, self._pinned = set(), set()

    def note(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_meta and self.device.type == "meta" and id(storage) not in self._storages:
            if self.allocated + storage.nbytes() > self.properties.total_memory:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self._storages.add(id(storage))
            self.allocated += storage.nbytes()
            self.reserved = max(self.reserved, self.allocated)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def pin(self, tensor):
        self._pinned.add(key := id(tensor.untyped_storage()))
        weakref.finalize(tensor.untyped_storage(), self._pinned.discard, key)
        return tensor

    def check_copy(self, name, tensors, flags):
        """For an operation that has both host and device tensors."""
        host = next(tensor for tensor in tensors if not tensor.is_meta)
        if name not in _COPIES:
            raise DeviceMistake(f"{name} mixes devices")
        if self.strict and not (True in flags and id(host.untyped_storage()) in self._pinned):
            raise DeviceMistake(f"{name} makes the host wait")

    def _free(self, key, size):
        self._storages.discard(key)
        self.allocated -= size

    def _wait(self, event=None):
        if self.tape is not None:
            raise DeviceMistake("a wait inside a recording")
        self.log.append("wait")
        self._waited_for = max(self._waited_for, event or self._recorded)

    def functions(card):
        class Event:
            def __init__(self, enable_timing=False):
                self._timed, self._asked = enable_timing, 0

            def record(self):
                card._recorded += 1
                self._number, self._time = card._recorded, time.perf_counter()

            def query(self):
                self._asked += 1
                if self._asked > 20:  # it comes in the end to one who keeps asking
                    card._waited_for = max(card._waited_for, self._number)
                return self._number <= card._waited_for

            def synchronize(self):
                card._wait(self._number)

            def elapsed_time(self, end):
                if not (self._timed and end._timed and end.query()):
                    raise DeviceMistake("an event was read before it was known to have happened")
                return 1e3 * (end._time - self._time)

        class Stream:
            def wait_stream(self, other):
                assert isinstance(other, Stream)

            def wait_event(self, event):
                card.log.append("device waits")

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
        def record(graph, *_, **__):
            card._wait()
            graph.tape = card.tape = []
            yield
            card.tape = None

        def empty_cache():
            card.reserved = card.allocated

        total, stream = card.properties.total_memory, Stream()
        calls = {
            "current_stream": lambda: stream,
            "stream": lambda _: nullcontext(),
            "graph_pool_handle": lambda: (0, 1),
            "synchronize": card._wait,
            "empty_cache": empty_cache,
            "mem_get_info": lambda: (total - card.reserved, total),
            "cudart": lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=id),
            "get_device_name": lambda: "no GPU",
            "get_device_properties": lambda _: card.properties,
        }
        # With autospec, a call that torch's own function would refuse fails here too.
        checked = {
            name: create_autospec(getattr(torch.cuda, name), side_effect=call)
            for name, call in (calls | {"graph": record}).items()
        }
        return checked | {"Event": Event, "CUDAGraph": Graph, "Stream": Stream}


class _Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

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
            card.note(tensor)
        if card.tape is not None and card.device.type == "cpu":
            card.tape.append((operation, args, kwargs, results))
        return results


class _Calls(TorchFunctionMode):
    """Catches what never reaches the dispatcher."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, _, args=(), kwargs=None):
        card, kwargs, name = self.card, dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "pin_memory":
            return card.pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return card.pin(function(*args, **kwargs))
        on_card = bool(args) and getattr(args[0], "is_meta", False)
        if name in _HOST_READS and (on_card or card.tape is not None):
            raise DeviceMistake(f"{name} makes the host wait")
        result = function(*args, **kwargs)
        listed = name in ("__getitem__", "__setitem__") and on_card and _has_list(args[1])
        built = name in ("tensor", "as_tensor", "new_tensor") and result.is_meta
        if card.strict and (listed or (built and result is not args[0])):
            raise DeviceMistake(f"{name} copies from pageable memory, which makes the host wait")
        return result


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def _has_list(index):
    return any(isinstance(i, list) for i in (index if isinstance(index, tuple) else [index]))


@contextmanager
def fake_cuda(device, arch=90, gib=None, processors=None):
    card, run = Card(device, arch, gib, processors), InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        if card.tape is not None:  # as on a GPU, a launch that is recorded does not run
            return card.tape.append((launch, (kernel, *args), kwargs, None))
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            run(kernel, *args, **kwargs)
        return None

    with ExitStack() as stack:
        for context in (
            patch.multiple(torch.cuda, **card.functions()),
            patch.object(torch.cuda.nvtx, "range", lambda _: nullcontext()),
            patch.object(torch.Tensor, "record_stream", lambda *_: None),
            patch("triton.testing.get_dram_gbps", lambda: 3352),
            patch.object(InterpretedFunction, "run", launch),
            patch("replica.worker.device.take_gpu", lambda _: card.device),
            patch.object(torch, "Generator", _HostGenerator) if device == "meta" else None,
            _Calls(card),
            _Operations(card),
        ):
            stack.enter_context(context or nullcontext())
        yield card


@contextmanager
def interpreted_gpu():
    """A small card with real values. Yield the bytes loaded, as `checked_interpreter` does."""
    with fake_cuda("cpu", processors=8), checked_interpreter() as loaded:
        yield loaded
