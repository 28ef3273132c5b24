"""Random LoRA adapters in PEFT's format, and the speed of a batch that uses them."""

import json
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.gpu.driver import Driver
from replica.model_config.architecture import Architecture
from replica.model_config.peft_format import CONFIG, WEIGHTS

ALL_LINEAR = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
PREFILL_TOKENS = 64  # in each prompt


def save_adapters(
    folder: str,
    model: Architecture,
    ranks: Sequence[int],
    targets: Sequence[str] = ALL_LINEAR,
    strength: float = 0.1,
) -> tuple[str, ...]:
    """Save one for each rank, for a model like Llama. Return `lora_modules`, named "0", "1" and on.

    Each changes a layer's outputs by about `strength` times the size of its inputs.
    """
    hidden, mlp = model.hidden_size, model.mlp_size
    queries, keys = model.query_heads * model.head_size, model.kv_heads * model.head_size
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    for number, rank in enumerate(ranks):
        generator, tensors = torch.Generator().manual_seed(number), {}
        for layer in range(len(model.windows)):
            for module, (outputs, inputs) in shapes.items():
                if module.partition(".")[2] in targets:
                    name = f"base_model.model.model.layers.{layer}.{module}"
                    for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                        values = torch.randn(shape, generator=generator) * shape[1] ** -0.5
                        tensors[f"{name}.lora_{factor}.weight"] = values
        config = {"r": rank, "lora_alpha": strength * rank, "target_modules": [*targets]}
        (path := Path(folder, str(number))).mkdir()
        (path / CONFIG).write_text(json.dumps({"peft_type": "LORA"} | config))
        save_file(tensors, path / WEIGHTS)
    return tuple(f"{number}={Path(folder, str(number))}" for number in range(len(ranks)))


def decode_speeds(driver: Driver, models: Sequence[str | None], steps: int) -> Iterator[float]:
    """Yield each step's tokens per second, with a sequence for each of `models` and no drafts."""
    names = _add_prompts(driver, models, 16, max_tokens=steps + 100)
    driver.run_until(lambda: all(len(driver.tokens(name)) > 2 for name in names))
    for _ in range(steps):
        started = time.perf_counter()
        driver.step()
        yield len(models) / (time.perf_counter() - started)
    driver.cancel(names)


def prefill_speeds(driver: Driver, models: Sequence[str | None], steps: int) -> Iterator[float]:
    """Yield each step's prompt tokens per second, with a new prompt for each of `models`."""
    for _ in range(steps):
        _add_prompts(driver, models, PREFILL_TOKENS, max_tokens=1)
        started = time.perf_counter()
        driver.drain()
        yield len(models) * PREFILL_TOKENS / (time.perf_counter() - started)


def _add_prompts(
    driver: Driver, models: Sequence[str | None], length: int, max_tokens: int
) -> list[str]:
    vocabulary, options = range(driver.spec.architecture.vocab_size), {"temperature": 0}
    return [
        driver.add(random.choices(vocabulary, k=length), model, max_tokens=max_tokens, **options)
        for model in models
    ]
