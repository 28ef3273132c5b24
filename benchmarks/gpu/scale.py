"""The sizes of the checks and the measurements: the real ones, and toys for the interpreter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

Jobs: TypeAlias = Iterator[tuple[str, Callable[[], str | None]]]  # each returns its figures

LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 500000.0,
    "max_position_embeddings": 32768,
}
_TOY = LLAMA_3_8B | {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


@dataclass(frozen=True)
class Scale:
    # Query heads, KV heads, head size, type and window.
    attention_cases: tuple[tuple[int, int, int, str, int], ...]
    checked_model: dict[str, Any]
    model: dict[str, Any]
    settings: dict[str, Any]
    copy_bytes: int
    repeats: int
    decodes: tuple[tuple[int, int], ...]  # sequences and their length, for attention alone
    prefill: int
    cascade: tuple[int, int, int]  # sequences, shared tokens, own tokens
    steps: tuple[tuple[int, int], ...]  # sequences and their length
    chat: tuple[int, int, int, int]  # requests, then the mean system prompt, question and answer
    long_prompt: int


FULL = Scale(
    attention_cases=(
        (32, 8, 128, "bfloat16", 0),
        (32, 8, 128, "float16", 300),
        (9, 3, 64, "bfloat16", 0),
        (4, 4, 96, "float16", 20),
        (8, 1, 256, "bfloat16", 0),
        (4, 2, 24, "float32", 77),
    ),
    checked_model=LLAMA_3_8B
    | {"model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 1024, "vocab_size": 9000},
    model=LLAMA_3_8B,
    settings={},
    copy_bytes=1 << 30,
    repeats=8,
    decodes=((64, 4096), (256, 1024), (4, 32768)),
    prefill=4096,
    cascade=(64, 8000, 128),
    steps=((1, 1024), (64, 1024)),
    chat=(1000, 500, 160, 340),
    long_prompt=30_000,
)
TINY = Scale(
    attention_cases=((2, 1, 16, "bfloat16", 0),),
    checked_model=_TOY | {"model_type": "qwen3", "num_hidden_layers": 2},
    model=_TOY,
    settings={"max_num_batched_tokens": 128, "max_num_seqs": 4, "kv_cache_tokens": 1024},
    copy_bytes=1 << 20,
    repeats=1,
    decodes=((2, 300),),
    prefill=100,
    cascade=(4, 320, 16),
    steps=((2, 20),),
    chat=(5, 32, 8, 4),
    long_prompt=200,
)
