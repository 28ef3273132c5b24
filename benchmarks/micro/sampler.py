"""Times the batched sampler against two per-sequence loops: its own, and transformers'."""

import argparse
import time
from random import Random
from statistics import median

import numpy as np
import torch
import transformers

from replica.hardware import usable_cores
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.steps import NewRequestData
from replica.worker.inputs import NO_DRAFT_TOKEN, SampleRows
from replica.worker.sample.sampler import sample
from replica.worker.sequence_table import SequenceTable
from warmroute_kernels.cpu.kernels import CpuKernels
from warmroute_kernels.interface import Heads

_MIX = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.8),
    SamplingParams(temperature=0.7, top_p=0.9),
    SamplingParams(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--vocab", type=int, default=49152)
    parser.add_argument("--repeats", type=int, default=21)


@torch.inference_mode()
def run(arguments: argparse.Namespace) -> None:
    kernels, rng = CpuKernels(Heads(1, 1, 2), torch.float32, usable_cores()), Random(0)
    prompts = [rng.choices(range(arguments.vocab), k=300) for _ in range(arguments.requests)]
    sequences = [
        NewRequestData(
            slot=n,
            tokens=tokens,
            prompt_length=200,
            num_computed_tokens=300,
            num_shared_tokens=0,
            choice=0,
            sampling=_MIX[n % len(_MIX)]._replace(seed=n),
        )
        for n, tokens in enumerate(prompts)
    ]
    table = SequenceTable(len(sequences), 300, 16, arguments.vocab)
    for sequence in sequences:
        table.add_request(sequence)
    rows = np.array([(n, n, 0, NO_DRAFT_TOKEN) for n in range(len(sequences))])
    batched, singles = SampleRows(*rows.T), [SampleRows(*line[:, None]) for line in rows]
    samplers = {
        "batched": lambda logits: sample(kernels, logits, table, batched),
        "ours, in a loop": lambda logits: [
            sample(kernels, row[None], table, single)
            for row, single in zip(logits, singles, strict=True)
        ],
        "transformers, in a loop": lambda logits: list(map(_sample_one, logits, sequences)),
    }
    times: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(arguments.repeats):
        for name, sampler in samplers.items():
            logits = 3 * torch.randn(arguments.requests, arguments.vocab)
            started = time.perf_counter()
            sampler(logits)
            times[name].append(time.perf_counter() - started)
    for name, seconds in times.items():
        ratio = median(seconds) / median(times["batched"])
        print(f"{name:25}{1000 * median(seconds):7.1f} ms  x{ratio:.2f}")


def _sample_one(row: torch.Tensor, sequence: NewRequestData) -> int:
    """Sample one sequence's token with transformers' logits processors."""
    params, processors = sequence.sampling, transformers.LogitsProcessorList()
    if not params.temperature:
        return int(row.argmax())
    if params.repetition_penalty != 1:
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    processors.append(transformers.TemperatureLogitsWarper(params.temperature))
    if params.top_k:
        processors.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(params.top_p))
    return int(
        torch.multinomial(processors(torch.tensor([sequence.tokens]), row[None]).softmax(-1), 1)
    )
