"""A model outside our families: transformers' own code, with our paged attention plugged in.

The model sees a step as one long sequence with odd positions. Only attention mixes tokens, and that
is ours. A check at start-up refuses any model for which this is not so.
"""

import math
from contextvars import ContextVar
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from replica.errors import SetupError, one_line
from replica.model_config.spec import ModelSpec
from replica.model_config.transformers_backend import check_attention_backend, pretrained_kwargs
from replica.worker.inputs import Inputs
from replica.worker.layers.tensor_parallel import Shard
from warmroute_kernels.interface import PAGE, Array, Batch, Kernels, LayerCache, Plan, Pool
from warmroute_kernels.reference import ReferenceKernels

_NAME = "warmroute"
_VARIANTS = {"softcap": "soft-capped attention", "s_aux": "attention sinks", "alibi": "ALiBi"}
# Not every model hands its keywords down to attention.
_running: ContextVar["TransformersDecoder"] = ContextVar("running")


class TransformersDecoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._shape = spec.architecture
        self._model = _load(spec, kernels.device).requires_grad_(False)
        self._body = self._model.get_decoder()
        self.caches: list[LayerCache] = []
        exact = self._model.dtype == torch.float32
        checks = [(kernels, 0.02 if exact and spec.kv_dtype in ("float16", "float32") else 0.2)]
        if spec.kv_dtype == "int4":  # whose own error would hide any other
            heads, types = Shard().heads(self._shape), (torch.float32, torch.float32)
            plain = ReferenceKernels(heads, *types, kernels.device)
            checks = [(plain, 0.02 if exact else 0.2), (kernels, math.inf)]
        half = spec.max_length, self._shape.head_size // 2
        for tried, margin in checks:
            self._kernels: Kernels = tried
            # The model has applied its own positions, so ours turn by nothing.
            still = torch.cat([torch.ones(half), torch.zeros(half)], 1)
            self._rotations = self._kernels.from_torch(still)
            try:
                self._check(min(PAGE, spec.max_length), margin)
            except (AttributeError, TypeError) as error:
                raise self._refusal(f"code that cannot be driven step by step ({error})") from error

    def allocate_cache(self, pages: int) -> Pool:
        caches = self._kernels.new_cache(pages, len(self._shape.windows))
        self.caches = list(caches)
        return self._kernels.as_pool(caches)

    def forward(self, inputs: Inputs, plan: Plan) -> Tensor:
        tokens, batch, _ = inputs
        positions = self._kernels.upload(batch.positions.astype(np.int64))
        if batch.shifts is not None:
            positions += batch.shifts
        self._plan, self._layers_run = plan, 0
        running = _running.set(self)
        try:
            self._output = self._body(
                inputs_embeds=inputs.with_given(self._model.get_input_embeddings()(tokens))[None],
                position_ids=positions[None],
                use_cache=False,
            )
        finally:
            _running.reset(running)
        if self._layers_run != len(self.caches):
            raise self._refusal(f"{self._layers_run} attention layers of {len(self.caches)}")
        hidden: Tensor = self._output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """By the model's own head, with any scale or cap, behind a body that returns `hidden`."""
        output = copy(self._output)
        output.last_hidden_state = hidden[None]
        self._body.forward = lambda *_, **__: output
        try:
            logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.float().contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """Each is [1, heads, tokens, size]. Return [1, tokens, heads, size]."""
        shape, layer = self._shape, self._layers_run
        for key, variant in _VARIANTS.items():
            if options.get(key) is not None:
                raise self._refusal(variant)
        if options["is_causal"] is False:
            raise self._refusal("attention that is not causal")
        heads = [(x.shape[1], x.shape[3]) for x in (q, k, v)]
        expected = [
            (n, shape.head_size) for n in (shape.query_heads, shape.kv_heads, shape.kv_heads)
        ]
        if heads != expected or layer == len(self.caches):
            raise self._refusal("attention of other shapes than its config.json gives")
        if options.get("sliding_window", shape.windows[layer]) not in (shape.windows[layer], None):
            raise self._refusal("windows other than its config.json gives")
        if (scale := (options.get("scaling") or shape.head_size**-0.5) * shape.head_size**0.5) != 1:
            q = q * scale
        qkv = torch.cat([x[0].transpose(0, 1).flatten(1) for x in (q, k, v)], 1)
        self._layers_run += 1
        out = self._attend(self._kernels.from_torch(qkv), self._plan, layer)
        return torch.as_tensor(out).to(q.dtype).view(1, len(qkv), shape.query_heads, -1)

    def _attend(self, qkv: Array, plan: Plan, layer: int) -> Array:
        self._kernels.rope_write(qkv, self._rotations, self.caches[layer], plan)
        return self._kernels.attend(qkv, self.caches[layer], plan, self._shape.windows[layer])

    @torch.inference_mode()
    def _check(self, length: int, margin: float) -> None:
        """A prompt's last logits must be the model's own, whatever shares their step."""
        kernels, shape = self._kernels, self._shape
        prompt = torch.arange(1, length + 1, device=kernels.device) * 7 % shape.vocab_size
        self._model.set_attn_implementation("eager")
        expected = self._model(prompt[None], use_cache=False).logits[0, -1].float()
        self._model.set_attn_implementation(_NAME)
        self.allocate_cache(2)

        def last_logits(*runs: tuple[int, int, int]) -> Tensor:
            """Each run is a page, and a span of the prompt."""
            spans = [np.arange(first, end, dtype=np.int32) for _, first, end in runs]
            pages = np.array([page for page, _, _ in runs], np.int32)
            slots = np.concatenate([page * PAGE + s for page, s in zip(pages, spans, strict=True)])
            starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
            one_each = np.arange(len(runs) + 1, dtype=np.int32)
            batch = Batch(starts, np.concatenate(spans), slots, one_each, pages)
            plan, tokens = kernels.plan(batch), prompt[kernels.upload(batch.positions)]
            if kernels.overlaps:  # which compiles every kernel that a step may launch
                width = (shape.query_heads + 2 * shape.kv_heads) * shape.head_size
                for layer in map(shape.windows.index, set(shape.windows)):
                    qkv = kernels.from_torch(torch.zeros(len(tokens), width))
                    kernels.capture(partial(self._attend, layer=layer))(qkv, plan)
            return self.logits(self.forward(Inputs(tokens, batch, None), plan)[-1:])[0]

        last_logits((0, 0, length - 1))
        alone, joined = (
            last_logits((0, length - 1, length)),
            last_logits((1, 0, min(3, length)), (0, length - 1, length)),
        )
        spread = float((expected - expected.mean()).norm())
        near = 1e-3 if self._model.dtype == torch.float32 else 0.1
        if (alone - joined).norm() > near * spread or (alone - expected).norm() > margin * spread:
            raise self._refusal("layers that mix tokens in a way that paged attention does not")

    def _refusal(self, what: str) -> SetupError:
        return SetupError(
            f"model_type = {self._shape.transformers_backend!r} has {what}, which is not supported"
        )


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
    options = {"is_causal": getattr(module, "is_causal", None)} | options
    return _running.get().attend(q, k, v, options), None


def _load(spec: ModelSpec, device: torch.device) -> Any:
    transformers.AttentionInterface.register(_NAME, _attention)
    files, auto = spec.files(), transformers.AutoModelForCausalLM
    source = pretrained_kwargs(files, spec.settings.trust_remote_code)
    dtype = getattr(torch, spec.dtype) if spec.settings.device == "cuda" else torch.float32
    if spec.settings.load_format == "dummy":
        config = transformers.AutoConfig.from_pretrained(**source)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = auto.from_config(
                config, dtype=dtype, trust_remote_code=source["trust_remote_code"]
            )
    else:
        files.weights()
        try:
            model, report = auto.from_pretrained(
                **source, dtype=dtype, use_safetensors=True, output_loading_info=True
            )
        except Exception as error:
            raise SetupError(f"the model does not load: {one_line(error)}") from error
        if missing := sorted(report["missing_keys"]):
            raise SetupError(f"the checkpoint has no tensor {missing[0]}")
    check_attention_backend(model, spec.architecture.transformers_backend)
    return model.eval().to(device)
