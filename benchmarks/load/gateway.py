"""One gateway's throughput and the gaps in its streams, with a worker that computes nothing."""

import argparse
import asyncio
import gc
import time
from contextlib import suppress
from itertools import pairwise
from random import Random

import numpy as np
import psutil

from benchmarks.idle_worker import STEP_S
from benchmarks.load.client import drive
from benchmarks.load.idle_fleet import idle_fleet
from benchmarks.load.report import summarize
from benchmarks.load.workloads import Chat, Turn, Workload
from benchmarks.servers import free_port
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec, resolve
from replica.protocol.outputs import EngineOutput
from replica.settings import Settings
from replica.text.output_processor import OutputProcessor
from replica.text.tokenizer import Tokenizer

_TITLES = {"engine": ":Engine", "gateway": ":Gateway", "Serve's proxy": "ProxyActor"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--tokens", type=int, default=2000, help="In each stream.")


def run(arguments: argparse.Namespace) -> None:
    spec = resolve(
        Settings(model=arguments.model, device="cpu", max_num_seqs=max(arguments.streams))
    )
    with idle_fleet(spec, port := free_port()):
        gc.freeze()  # a full collection here would show as a gap in every stream
        for streams in arguments.streams:
            _measure(spec, f"http://127.0.0.1:{port}", streams, arguments.tokens)


def _measure(spec: ModelSpec, url: str, streams: int, length: int) -> None:
    chats = [Chat("", [Turn(f"Stream {n}", length)]) for n in range(streams)]
    workload = Workload(chats, streams, warmup=[Chat("", [Turn("Hello", 20)])])
    before = _processor_s()
    replies, seconds = asyncio.run(drive(url, workload, None))
    used_s = {name: after - before[name] for name, after in _processor_s().items()}
    figures, tokens = summarize(replies, seconds), streams * length
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.chunk_times)]
    p50, p99 = 1000 * np.percentile(gaps or [0], [50, 99])
    print(f"{streams} streams, {sum(figures['failed'].values())} failed")
    print(f"  {figures['tokens_per_s']:.0f} tokens/s, of at most {streams / STEP_S:.0f} on offer")
    print(f"  gap between a stream's chunks: p50 {p50:.0f} ms, p99 {p99:.0f} ms")
    print(f"  first token: p50 {figures['first_token_p50_ms']:.0f} ms")
    print(f"  cores used: {', '.join(f'{name} {s / seconds:.2f}' for name, s in used_s.items())}")
    gateway_s = used_s["gateway"]
    print(f"  {tokens / gateway_s:.0f} tokens for each second of the gateway's processor time")
    print(f"  detokenizing: {_detokenizing_s(spec, tokens) / gateway_s:.0%} of that time")


def _processor_s() -> dict[str, float]:
    """The time so far of each process that a token passes through."""
    seconds: dict[str, float] = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            seconds |= {
                name: sum(process.cpu_times()[:2]) for name in _TITLES if _TITLES[name] in title
            }
    return {name: seconds[name] for name in _TITLES} | {"load generator": time.process_time()}


def _detokenizing_s(spec: ModelSpec, count: int) -> float:
    """The CPU time to detokenize `count` tokens, measured outside the gateway."""
    processor = OutputProcessor(make_request(spec, "", [0], {}), Tokenizer(spec.files()))
    tokens = Random(0).choices(range(spec.architecture.vocab_size), k=count)
    started = time.process_time()
    for first in range(0, count, 1000):
        output = EngineOutput(
            request_id="",
            choice=0,
            tokens=tokens[first : first + 1000],
            logprobs=(),
            prompt_logprobs=(),
            cached_tokens=0,
            finish=None,
        )
        processor.add(output)
    return time.process_time() - started
