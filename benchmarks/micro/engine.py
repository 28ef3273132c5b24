"""The engine's decode and prefill throughput, against transformers in float32 on the same cores."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from replica.hardware import usable_cores

# Generates exactly this many greedy tokens for each of the prompts.
Generate: TypeAlias = Callable[[list[list[int]], int], object]

_CONTEXT, _DECODED, _PREFILL = 128, 64, 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=5)


def run(arguments: argparse.Namespace) -> None:
    engines = (
        load_warmroute(arguments.model, arguments.threads),
        _load_transformers(arguments.model),
    )
    measures: dict[str, Callable[[Generate], float]] = {
        "decode, batch 1": partial(decode_speed, batch=1),
        "decode, batch 8": partial(decode_speed, batch=8),
        f"prefill, {_PREFILL} tokens": prefill_speed,
    }
    print(f"{arguments.model}, {arguments.threads} threads, median of {arguments.repeats}")
    print(f"{'tokens/s':22}{'warmroute':>10}{'transformers':>14}{'ratio':>7}  (lowest to highest)")
    for name, measure in measures.items():
        # The two engines alternate, and the first round only warms them up.
        rounds = [[measure(engine) for engine in engines] for _ in range(arguments.repeats + 1)][1:]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = [a / b for a, b in rounds]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:22}{ours:10.0f}{theirs:14.0f}{statistics.median(ratios):7.2f}  {spread}")


def decode_speed(generate: Generate, batch: int) -> float:
    """Decode tokens per second. The prefill is timed separately and subtracted."""
    first = _seconds(generate, batch, _CONTEXT, 1)
    return batch * _DECODED / (_seconds(generate, batch, _CONTEXT, 1 + _DECODED) - first)


def prefill_speed(generate: Generate) -> float:
    """Prompt tokens per second."""
    return _PREFILL / _seconds(generate, 1, _PREFILL, 1)


def _seconds(generate: Generate, batch: int, length: int, tokens: int) -> float:
    prompts = [random.choices(range(20, 250), k=length) for _ in range(batch)]  # never cached
    started = time.perf_counter()
    generate(prompts, tokens)
    return time.perf_counter() - started


def load_warmroute(model: str, threads: int, quantization: str | None = None) -> Generate:
    from replica import LLM

    # This sets torch's threads too. Speculation is off, since random prompts' outputs repeat.
    llm = LLM(
        model, device="cpu", cpu_threads=threads, quantization=quantization, speculative_tokens=0
    )
    return lambda prompts, tokens: llm.generate(
        prompts, max_tokens=tokens, temperature=0, ignore_eos=True, progress=False
    )


def _load_transformers(model: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    from replica.model_config.files import ModelFiles

    hf_model = AutoModelForCausalLM.from_pretrained(ModelFiles(model).folder, dtype=torch.float32)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], tokens: int) -> None:
        """A bare decode loop with a KV cache, which is faster than transformers' `generate`."""
        ids, cache = torch.tensor(prompts), None
        for _ in range(tokens):
            out = hf_model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.cache

    return generate
