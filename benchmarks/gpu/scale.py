"""Problem sizes for the checks: FULL for a GPU, and TINY for Triton's interpreter."""

from dataclasses import dataclass
from typing import Any

from benchmarks.gpu.shapes import FORMATS, LLAMA_3_8B, MODELS, Config, with_one_layer_of_each_kind
from warmroute_kernels.state_layout import DeltaHeads

_TOY = LLAMA_3_8B | {
    "model_type": "qwen3",
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_TOY_HYBRID = with_one_layer_of_each_kind(MODELS["Qwen3.5-9B"]) | _TOY
_TOY_HYBRID |= {"model_type": "qwen3_5_text", "num_hidden_layers": 2}
_TOY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TOY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_CHECKED_SETTINGS = {"kv_cache_tokens": 1024, "max_step_ms": 1e6}


@dataclass(frozen=True)
class Scale:
    # Query heads, KV heads, head size, type and window.
    attention_cases: tuple[tuple[int, int, int, str, int], ...]
    delta_cases: tuple[tuple[DeltaHeads, str], ...]  # each with a type. The first is timed.
    checked_model: dict[str, Any]  # the config.json for correctness checks
    checked_tokens: int  # that each of their requests generates
    model: dict[str, Any]  # the config.json for speed
    settings: dict[str, Any]
    variants: dict[str, tuple[Config, dict[str, Any]]]  # other models, each with its settings
    variant_batches: tuple[int, ...]
    matmul_formats: tuple[str, ...]
    timed_formats: tuple[str, ...]  # which take different tiles
    # A format; experts, top k, hidden size and width; and whether it has biases and the like.
    mixtures: tuple[tuple[str, tuple[int, int, int, int], bool], ...]
    token_counts: tuple[int, ...]  # for the checks of those two
    awq_group: int
    copy_bytes: int
    repeats: int
    decodes: tuple[tuple[int, int], ...]  # sequences and their length, for attention alone
    prefill: int
    cascade: tuple[int, int, int]  # sequences, shared tokens, own tokens
    batches: tuple[int, ...]  # sequences in a decode step
    context: int  # the prompt length of each
    timed_steps: int
    chat: tuple[int, int, int, int]  # requests; mean tokens of system prompt, question, output
    long_prompt: int
    # Of the KV formats, the delta rule's inputs, and a tile's other shapes.
    max_cases: int | None

    @property
    def checked_settings(self) -> dict[str, Any]:
        return self.settings | _CHECKED_SETTINGS

    @property
    def awq_model(self) -> dict[str, Any]:
        quantization = {"quant_method": "awq", "group_size": self.awq_group}
        return self.model | {"dtype": "float16", "quantization_config": quantization}


FULL = Scale(
    attention_cases=(
        (32, 8, 128, "bfloat16", 0),
        (32, 8, 128, "float16", 300),
        (9, 3, 64, "bfloat16", 0),
        (4, 4, 96, "float16", 20),
        (8, 1, 256, "bfloat16", 0),
        (16, 2, 512, "bfloat16", 0),
        (4, 2, 24, "float32", 77),
    ),
    delta_cases=(
        (DeltaHeads(16, 32, 128, 128, conv_width=4), "bfloat16"),
        (DeltaHeads(4, 12, 128, 128, conv_width=4), "float16"),
        (DeltaHeads(2, 2, 24, 40, conv_width=3), "float32"),
    ),
    checked_model=LLAMA_3_8B
    | {"model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 1024, "vocab_size": 9000},
    checked_tokens=10,
    model=LLAMA_3_8B,
    settings={},
    variants={name: (config, {}) for name, config in MODELS.items()}
    | {
        f"Llama-3-8B in {name}": (LLAMA_3_8B | {"quantization_config": config}, {})
        for name, config in FORMATS.items()
    }
    | {"Llama-3-8B with FP8 KV": (LLAMA_3_8B, {"kv_cache_dtype": "fp8"})},
    variant_batches=(1, 8, 64),
    matmul_formats=(
        *("AWQ", "int4 with activation order", "int8 with zeros", "int8 by channel", "W8A8"),
        *("MXFP4", "FP8 by channel", "FP8 by block", "widened FP8"),
    ),
    timed_formats=("AWQ", "FP8 by block", "unquantized"),
    mixtures=(
        ("unquantized", (128, 8, 2048, 768), False),
        ("FP8 by block", (128, 8, 2048, 768), False),
        ("AWQ", (128, 8, 2048, 768), False),
        ("unquantized", (8, 2, 4096, 14336), False),
        ("MXFP4", (32, 4, 2880, 2880), True),
        ("W8A8", (32, 8, 1024, 512), False),
        ("unquantized", (300, 10, 200, 50), True),
    ),
    token_counts=(1, 16, 100, 1500),
    awq_group=128,
    copy_bytes=1 << 30,
    repeats=8,
    decodes=((64, 4096), (256, 1024), (4, 32768)),
    prefill=4096,
    cascade=(64, 8000, 128),
    batches=(1, 64, 256),
    context=1024,
    timed_steps=64,
    chat=(1000, 500, 160, 340),
    long_prompt=30_000,
    max_cases=None,
)
TINY = Scale(
    attention_cases=((2, 1, 16, "bfloat16", 0),),
    delta_cases=((DeltaHeads(1, 1, 16, 32, conv_width=4), "bfloat16"),),
    checked_model=_TOY,  # the same model and settings, so that one worker process serves for both
    checked_tokens=4,
    model=_TOY,
    settings=_CHECKED_SETTINGS | {"max_num_batched_tokens": 64, "max_num_seqs": 4},
    variants={"toy hybrid": (_TOY_HYBRID, {})},
    variant_batches=(2,),
    matmul_formats=("AWQ",),
    timed_formats=("AWQ",),
    mixtures=(("MXFP4", (3, 2, 32, 32), True),),
    token_counts=(2,),
    awq_group=32,
    copy_bytes=1 << 20,
    repeats=1,
    decodes=((2, 300),),
    prefill=100,
    cascade=(4, 320, 16),
    batches=(2,),
    context=20,
    timed_steps=3,
    chat=(5, 32, 8, 4),
    long_prompt=100,
    max_cases=1,
)
