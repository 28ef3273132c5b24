"""Runs a model that has no native implementation: transformers' code, with our paged attention.

The model sees a step as one packed sequence with explicit position ids. That is correct as long as
only attention mixes tokens, and a check at start-up refuses any model in which something else does.
"""

import math
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from replica.errors import SetupError, one_line
from replica.model_config.peft_format import text_only_name
from replica.model_config.spec import ModelSpec
from replica.model_config.transformers_backend import (
    VISION_MODULES,
    check_attention_backend,
    check_attention_call,
    check_attention_calls,
    pretrained_kwargs,
    unsupported,
)
from replica.worker.inputs import ModelInputs
from replica.worker.layers.linear import LoraTarget
from replica.worker.layers.tensor_parallel import Shard
from warmroute_kernels.interface import (
    PAGE_SIZE,
    AdapterSlots,
    Array,
    Batch,
    Kernels,
    LayerCache,
    Plan,
    Pool,
)
from warmroute_kernels.reference import ReferenceKernels

_ATTENTION_NAME = "warmroute"
# How the attention function finds its decoder: not every model passes keyword arguments down to it.
_current_decoder: ContextVar["TransformersDecoder"] = ContextVar("current_decoder")


class _Chunk(NamedTuple):
    """Positions `start` to `end` of the start-up check's prompt, cached in one page."""

    page: int
    start: int
    end: int


class _HookedLinear:
    """Adds LoRA adapters to the output of one of transformers' linear layers."""

    def __init__(self, kernels: Kernels, name: str, module: torch.nn.Module) -> None:
        outputs, inputs = module.get_parameter("weight").shape
        shape = (inputs, outputs) if isinstance(module, Conv1D) else (outputs, inputs)
        self._kernels, self._name = kernels, name
        self.targets: tuple[LoraTarget, ...] = (LoraTarget(name, shape),)
        self.lora: tuple[AdapterSlots, int] | None = None
        module.register_forward_hook(self._add)

    def _add(self, _: object, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self.lora:
            return output
        x, out = (
            self._kernels.from_torch(t.reshape(-1, t.shape[-1])) for t in (*arguments, output)
        )
        if len(x) != _current_decoder.get().num_tokens:
            raise SetupError(f"LoRA is not supported on {self._name}, which has no row per token")
        self._kernels.add_lora(out, x, *self.lora)
        return torch.as_tensor(out).to(output.dtype).view(output.shape)


class TransformersDecoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._config = spec.architecture
        self._model = _load(spec, kernels.device).requires_grad_(False)
        self._body = self._model.get_decoder()
        self.caches: list[LayerCache] = []
        is_float32 = self._model.dtype == torch.float32
        is_precise = is_float32 and spec.kv_dtype in ("float16", "float32")
        checks = [(kernels, 0.02 if is_precise else 0.2)]  # each with its tolerance
        if spec.kv_dtype == "int4":
            # Its quantization error would hide any other, so parity is checked on a float32 cache.
            heads, types = Shard().heads(self._config), (torch.float32, torch.float32)
            reference = ReferenceKernels(heads, *types, kernels.device)
            checks = [(reference, 0.02 if is_float32 else 0.2), (kernels, math.inf)]
        half = spec.max_length, self._config.head_size // 2
        for checked_kernels, tolerance in checks:
            self._kernels: Kernels = checked_kernels
            # The model applies its own position encoding, so our RoPE is the identity.
            identity = torch.cat([torch.ones(half), torch.zeros(half)], 1)
            self._cos_sin_cache = self._kernels.from_torch(identity)
            try:
                self._check_parity(min(PAGE_SIZE, spec.max_length), tolerance)
            except (AttributeError, TypeError) as error:
                what = f"code that cannot be driven step by step ({error})"
                raise unsupported(self._config, what) from error
        body = {*self._body.modules()} if spec.adapters else ()
        self.linears = [
            _HookedLinear(kernels, text_only_name(name), module)
            for name, module in self._model.named_modules()
            if module in body and isinstance(module, torch.nn.Linear | Conv1D)
        ]

    def allocate_cache(self, num_pages: int) -> Pool:
        caches = self._kernels.new_cache(num_pages, len(self._config.windows))
        self.caches = list(caches)
        return self._kernels.as_pool(caches)

    def forward(self, inputs: ModelInputs, plan: Plan) -> Tensor:
        batch = inputs.batch
        positions = self._kernels.upload(batch.positions.astype(np.int64))
        if batch.position_offsets is not None:
            positions += batch.position_offsets
        self._plan, self._num_layers_run, self.num_tokens = plan, 0, len(positions)
        reset_token = _current_decoder.set(self)
        try:
            embeddings = self._model.get_input_embeddings()(inputs.tokens)
            self._output = self._body(
                inputs_embeds=inputs.merge_prompt_embeds(embeddings)[None],
                position_ids=positions[None],
                use_cache=False,
            )
        finally:
            _current_decoder.reset(reset_token)
        check_attention_calls(self._config, self._num_layers_run)
        hidden: Tensor = self._output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the model's own LM head, with any scaling or soft cap that it has.

        Those are in the model's `forward`, so that is called with its body stubbed out.
        """
        output = copy(self._output)
        output.last_hidden_state = hidden[None]
        self._body.forward = lambda *_, **__: output
        try:
            logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.float().contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """The next layer's attention, from [1, heads, tokens, size] to [1, tokens, heads, size]."""
        config, layer = self._config, self._num_layers_run
        check_attention_call(config, layer, (q, k, v), options)
        # The kernels scale by 1 / sqrt(head size), so any other factor goes into the queries.
        scale = (options.get("scaling") or config.head_size**-0.5) * config.head_size**0.5
        if scale != 1:
            q = q * scale
        qkv = torch.cat([x[0].transpose(0, 1).flatten(1) for x in (q, k, v)], 1)
        self._num_layers_run += 1
        out = self._attend(self._kernels.from_torch(qkv), self._plan, layer)
        return torch.as_tensor(out).to(q.dtype).view(1, len(qkv), config.query_heads, -1)

    def _attend(self, qkv: Array, plan: Plan, layer: int) -> Array:
        self._kernels.rope_write(qkv, self._cos_sin_cache, self.caches[layer], plan)
        return self._kernels.attend(qkv, self.caches[layer], plan, self._config.windows[layer])

    @torch.inference_mode()
    def _check_parity(self, length: int, tolerance: float) -> None:
        """Check that a prompt's last logits match eager attention's, alone and in a batch."""
        kernels, config = self._kernels, self._config
        prompt = torch.arange(1, length + 1, device=kernels.device) * 7 % config.vocab_size
        self._model.set_attn_implementation("eager")
        expected = self._model(prompt[None], use_cache=False).logits[0, -1].float()
        self._model.set_attn_implementation(_ATTENTION_NAME)
        self.allocate_cache(2)

        def last_logits(*chunks: _Chunk) -> Tensor:
            """Run a step with a sequence for each chunk, and return its last token's logits."""
            positions = [np.arange(chunk.start, chunk.end, dtype=np.int32) for chunk in chunks]
            pages = np.array([chunk.page for chunk in chunks], np.int32)
            slots = [page * PAGE_SIZE + span for page, span in zip(pages, positions, strict=True)]
            batch = Batch(
                starts=np.cumsum([0, *map(len, positions)], dtype=np.int32),
                positions=np.concatenate(positions),
                slot_mapping=np.concatenate(slots),
                table_starts=np.arange(len(chunks) + 1, dtype=np.int32),
                pages=pages,
            )
            plan, tokens = kernels.plan(batch), prompt[kernels.upload(batch.positions)]
            if kernels.is_async:  # compile every kernel that a step may launch
                width = (config.query_heads + 2 * config.kv_heads) * config.head_size
                for layer in map(config.windows.index, set(config.windows)):
                    qkv = kernels.from_torch(torch.zeros(len(tokens), width))
                    kernels.capture(partial(self._attend, layer=layer))(qkv, plan)
            return self.logits(self.forward(ModelInputs(tokens, batch), plan)[-1:])[0]

        last_logits(_Chunk(page=0, start=0, end=length - 1))  # the prefill
        decode = _Chunk(page=0, start=length - 1, end=length)
        alone = last_logits(decode)
        batched = last_logits(_Chunk(page=1, start=0, end=min(3, length)), decode)
        spread = float((expected - expected.mean()).norm())
        batch_tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        depends_on_batch = (alone - batched).norm() > batch_tolerance * spread
        if depends_on_batch or (alone - expected).norm() > tolerance * spread:
            raise unsupported(
                self._config, "layers that mix tokens in a way that paged attention does not"
            )


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
    options = {"is_causal": getattr(module, "is_causal", None)} | options
    return _current_decoder.get().attend(q, k, v, options), None


def _load(spec: ModelSpec, device: torch.device) -> Any:
    transformers.AttentionInterface.register(_ATTENTION_NAME, _attention)
    spec.check_files()  # which also fetches the model's own code
    files, auto = spec.files(), transformers.AutoModelForCausalLM
    source = pretrained_kwargs(files, spec.settings.trust_remote_code)
    dtype = getattr(torch, spec.dtype) if spec.settings.device == "cuda" else torch.float32
    unused = VISION_MODULES.get(spec.architecture.transformers_backend, ())
    if spec.settings.load_format == "dummy":
        config = transformers.AutoConfig.from_pretrained(**source)
        config.name_or_path = str(files.folder)  # or `from_config` fetches the hub's newest code
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = auto.from_config(
                config, dtype=dtype, trust_remote_code=source["trust_remote_code"]
            )
    else:
        files.weights()
        # Where peft is installed, transformers would otherwise ask the hub for an adapter.
        source["adapter_kwargs"] = {"local_files_only": True}
        try:
            model, report = auto.from_pretrained(
                **source, dtype=dtype, use_safetensors=True, output_loading_info=True
            )
        except Exception as error:
            raise SetupError(f"the model does not load: {one_line(error)}") from error
        for name in sorted(report["missing_keys"]):
            if set(name.split(".")).isdisjoint(unused):
                raise SetupError(f"the checkpoint has no tensor {name}")
    for module in unused:
        setattr(model.base_model, module, None)
        model.config.vision_config = None  # or transformers warns that it has no module
    check_attention_backend(model, spec.architecture.transformers_backend)
    return model.eval().to(device)
