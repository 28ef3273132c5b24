"""What int8 weights cost in perplexity."""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from replica import LLM
from replica.model.files import ModelFiles
from replica.text.tokenizer import Tokenizer

_WINDOW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="Default: Python's language reference.")
    parser.add_argument("--windows", type=int, default=16, help=f"Of {_WINDOW} tokens each.")


def run(arguments: argparse.Namespace) -> None:
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = Tokenizer(ModelFiles(arguments.model)).encode(text)
    if (stride := len(tokens) // arguments.windows) < _WINDOW:
        sys.exit(f"the text has only {len(tokens)} tokens")
    windows = [tokens[n * stride : n * stride + _WINDOW] for n in range(arguments.windows)]
    plain, int8 = (_perplexity(arguments.model, windows, kind) for kind in (None, "int8"))
    print(f"{arguments.model}, {len(windows)} windows of {_WINDOW} tokens")
    print(f"perplexity {plain:.3f} as stored, {int8:.3f} with int8: {int8 / plain - 1:+.2%}")


def _perplexity(model: str, windows: list[list[int]], quantization: str | None) -> float:
    llm = LLM(model, device="cpu", quantization=quantization)
    scored = llm.generate(windows, max_tokens=0, prompt_logprobs=0, progress=False)
    return math.exp(-fmean(entry.logprob for one in scored for entry in one.prompt_logprobs))
