"""Perplexity, KV cache capacity and decode speed, with quantization and bfloat16 products."""

import argparse
import math
import os
import random
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import Any

from replica import LLM
from replica.model_config.files import ModelFiles
from replica.text.tokenizer import Tokenizer
from warmroute_kernels.cpu.arithmetic import INSTRUCTIONS, OVERRIDE, has_instruction

_WINDOW, _CONTEXT, _DECODED = 512, 1024, 32
_VARIANTS: dict[str, dict[str, Any]] = {
    "as stored": {},
    "bfloat16": {"cpu_compute_dtype": "bfloat16", "dtype": "bfloat16"},
    "int8 weights": {"quantization": "int8"},
    "int8 KV": {"kv_cache_dtype": "int8"},
    "int4 KV": {"kv_cache_dtype": "int4"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--awq", metavar="MODEL", help="The same model as an AWQ checkpoint.")
    parser.add_argument("--text", type=Path, help="Default: Python's language reference.")
    parser.add_argument("--windows", type=int, default=16, help=f"Of {_WINDOW} tokens each.")
    parser.add_argument("--repeats", type=int, default=5, help="With 0, nothing is timed.")
    parser.add_argument("--only", choices=_VARIANTS, help="One row beside the model as stored.")
    parser.add_argument(
        "--instruction",
        choices=INSTRUCTIONS,
        default=next(filter(has_instruction, INSTRUCTIONS), "vdpbf16ps"),
        help="For bfloat16. One that this processor lacks is emulated, and not timed.",
    )


def run(arguments: argparse.Namespace) -> None:
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = Tokenizer(ModelFiles(arguments.model)).encode(text)
    if (stride := len(tokens) // arguments.windows) < _WINDOW:
        sys.exit(f"the text has only {len(tokens)} tokens")
    windows = [tokens[n * stride : n * stride + _WINDOW] for n in range(arguments.windows)]
    variants = _VARIANTS | ({"AWQ": {"model": arguments.awq}} if arguments.awq else {})
    common = {"model": arguments.model, "device": "cpu", "cpu_compute_dtype": "float32"}
    os.environ[OVERRIDE] = arguments.instruction
    llms = {
        name: LLM(**common | overrides, kv_cache_tokens=32768, speculative_tokens=0)
        for name, overrides in variants.items()
        if name == "as stored" or arguments.only in (None, name)
    }
    timed = {
        name: llm
        for name, llm in llms.items()
        if arguments.repeats and (name != "bfloat16" or has_instruction(arguments.instruction))
    }
    prompts = [random.choices(range(20, 250), k=_CONTEXT) for _ in range(4)]
    # The variants alternate. The first round fills the prefix cache, and is not counted.
    rounds = [
        {name: [_decode_s(llm, prompts[:n]) for n in (1, 4)] for name, llm in timed.items()}
        for _ in range(1 + arguments.repeats)
    ][1:]
    perplexities = {name: _perplexity(llm, windows) for name, llm in llms.items()}
    print(f"{arguments.model}: {len(windows)} windows of {_WINDOW}, and decodes at {_CONTEXT}")
    print(f"{'':14}{'perplexity':>18}{'KV tokens':>11}{'batch 1':>9}{'batch 4':>9}")
    for name, llm in llms.items():
        change = perplexities[name] / perplexities["as stored"] - 1
        capacity = llms["as stored"]._worker.info.block_bytes / llm._worker.info.block_bytes
        batches = range(2 if name in timed else 0)
        speeds = [median(r["as stored"][n] / r[name][n] for r in rounds) for n in batches]
        ratios = f"{capacity:10.2f}x" + "".join(f"{speed:8.2f}x" for speed in speeds)
        note = f"  {llm._worker.info.arithmetic}".rstrip()
        print(f"{name:14}{perplexities[name]:9.3f}{change:+9.2%}{ratios}{note}")


def _decode_s(llm: LLM, prompts: list[list[int]]) -> float:
    began = time.perf_counter()
    llm.generate(prompts, max_tokens=_DECODED, temperature=0, ignore_eos=True, progress=False)
    return time.perf_counter() - began


def _perplexity(llm: LLM, windows: list[list[int]]) -> float:
    scored = llm.generate(windows, max_tokens=0, prompt_logprobs=0, progress=False)
    return math.exp(-fmean(entry.logprob for one in scored for entry in one.prompt_logprobs))
