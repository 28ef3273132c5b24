"""LoRA adapters in the worker: read from their files on a side thread, then copied into slots."""

import json
import threading
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from replica.errors import RequestError, SetupError, one_line
from replica.logger import logger
from replica.model_config.adapters import AdapterSpec
from replica.model_config.fingerprint import contents_digest
from replica.model_config.peft_format import DTYPES, factor_of
from replica.model_config.spec import ModelSpec
from replica.worker.layers.linear import LoraTarget
from warmroute_kernels.interface import AdapterSlots, Kernels
from warmroute_kernels.lora import LoraConfig, LoraFactors, LoraLayer


class AdaptableLayer(Protocol):
    targets: tuple[LoraTarget, ...]
    lora: tuple[AdapterSlots, int] | None


class Adapters:
    """Allocates the slots, and attaches them to the layers that any listed adapter changes.

    With tensor parallelism a rank takes its outputs of B, or else its inputs of A. In that case
    the layer's own all-reduce sums the ranks' changes, so LoRA adds no collective.
    """

    def __init__(self, spec: ModelSpec, kernels: Kernels, layers: Sequence[AdaptableLayer]) -> None:
        self._specs, self._dtype = spec.adapters, getattr(torch, spec.dtype)
        kinds = {adapter.modules: adapter for adapter in reversed(spec.adapters)}
        for adapter in kinds.values():
            _check_fit(adapter, spec, layers)
        ranks = [{module.name: module.rank for module in modules} for modules in kinds]
        names = {name for by_name in ranks for name in by_name}
        layers = [layer for layer in layers if any(t.name in names for t in layer.targets)]
        self._targets = [layer.targets for layer in layers]
        config = LoraConfig(
            layers=[*map(_shape_of, self._targets)],
            ranks=[[[r.get(t.name, 0) for t in parts] for parts in self._targets] for r in ranks],
            num_slots=min(spec.settings.max_loras, len({a.digest for a in spec.adapters})),
            max_tokens=spec.settings.max_num_batched_tokens,
            dtype=self._dtype,
        )
        self.slots = kernels.new_adapter_slots(config)
        for index, layer in enumerate(layers):
            layer.lora = self.slots, index
        self._staged: dict[str, Any] = {}  # packed adapters in host memory, by digest
        self._num_loads, self._loaded = 0, threading.Condition()

    def stage(self, digest: str, keep: Collection[str] = (), after_loads: int = 0) -> None:
        """Read an adapter into host memory, or raise RequestError. Steps may run meanwhile.

        It first drops the others but for `keep`, once steps have made `after_loads` loads in all.
        """
        with self._loaded:
            self._loaded.wait_for(lambda: self._num_loads >= after_loads)
        self._staged = {d: packed for d, packed in self._staged.items() if d in (digest, *keep)}
        if digest not in self._staged:
            self._staged[digest] = self._read(digest)

    def load(self, slot: int, digest: str) -> None:
        """A caller that has not staged the adapter waits here for its file."""
        self.slots.load(slot, self._staged.get(digest) or self._read(digest))
        with self._loaded:
            self._num_loads += 1
            self._loaded.notify()

    def _read(self, digest: str) -> Any:
        """From the first of its names whose file is still as it was."""
        reason = "it is not in lora_modules"
        for adapter in (adapter for adapter in self._specs if adapter.digest == digest):
            try:
                return self._pack(adapter, _read_factors(adapter))
            except _UnusableError as error:
                reason = detail = str(error)
            except (OSError, SetupError) as error:
                reason, detail = "its weights can no longer be read", one_line(error)
            logger.error(f"The adapter {adapter.name!r} in {adapter.source} failed: {detail}")
        raise RequestError(f"The adapter cannot be loaded: {reason}.", "model")

    def _pack(self, adapter: AdapterSpec, tensors: dict[Any, torch.Tensor]) -> Any:
        scales = {module.name: module.scale for module in adapter.modules}

        def factors(target: LoraTarget) -> LoraFactors | None:
            if target.name not in scales:
                return None
            a, b = (tensors[target.name, letter].to(self._dtype) for letter in "AB")
            if not (a.isfinite().all() and b.isfinite().all()):
                dtype = str(self._dtype).removeprefix("torch.")
                raise _UnusableError(f"the weights of {target.name} are not finite in {dtype}")
            return LoraFactors(a[:, target.inputs], b[target.outputs], scales[target.name])

        return self.slots.pack([[*map(factors, parts)] for parts in self._targets])


class _UnusableError(Exception):
    """Its message names no path, so a client may see it."""


def _read_factors(adapter: AdapterSpec) -> dict[Any, torch.Tensor]:
    """The bytes that are checked are the bytes that are used, whatever happens to the file."""
    data = adapter.weights().read_bytes()
    if contents_digest(data) != adapter.weights_digest:
        raise _UnusableError("its weights have changed since the server started, so restart that")
    # safetensors' own `load` would hold the GIL, and so the steps, while it copies all of them.
    header_end, tensors = 8 + int.from_bytes(data[:8], "little"), {}
    for name, entry in json.loads(data[8:header_end]).items():
        if factor := factor_of(name):
            begin, end = entry["data_offsets"]
            values = bytearray(memoryview(data)[header_end + begin : header_end + end])
            dtype = getattr(torch, DTYPES[entry["dtype"]])
            tensors[factor] = torch.frombuffer(values, dtype=dtype).view(entry["shape"])
    return tensors


def _check_fit(adapter: AdapterSpec, spec: ModelSpec, layers: Sequence[AdaptableLayer]) -> None:
    shapes = {target.name: target.shape for layer in layers for target in layer.targets}
    config, what = spec.architecture, f"lora_modules: the adapter {adapter.name!r}"
    # Layers that read another's KV may have these in a checkpoint, and never use them.
    sharing = range(config.num_kv_layers, len(config.windows))
    unused = {f"model.layers.{n}.self_attn.{key}_proj" for n in sharing for key in "kv"}
    if not (modules := [module for module in adapter.modules if module.name not in unused]):
        raise SetupError(f"{what} changes no layer that the model uses")
    for name, _, inputs, outputs, _ in modules:
        if name not in shapes:
            raise SetupError(
                f"{what} changes {name}, which is not a linear layer of {spec.name!r}: "
                "was it trained on another base model?"
            )
        if shapes[name] != (outputs, inputs):
            raise SetupError(
                f"{what} is for another base model: its {name} is {[outputs, inputs]}, "
                f"and that of {spec.name!r} is {list(shapes[name])}"
            )


def _shape_of(targets: Sequence[LoraTarget]) -> LoraLayer:
    def count(part: slice | torch.Tensor, size: int) -> int:
        return len(range(size)[part] if isinstance(part, slice) else part)

    outputs = tuple(count(target.outputs, target.shape[0]) for target in targets)
    return LoraLayer(count(targets[0].inputs, targets[0].shape[1]), outputs)
