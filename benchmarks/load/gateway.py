"""One gateway's throughput in tokens, in front of a worker that computes nothing."""

import argparse
import asyncio
import logging
import time
from random import Random

import psutil

from benchmarks.idle_worker import STEP_S, IdleWorker
from benchmarks.load.client import drive
from benchmarks.load.report import summarize
from benchmarks.load.workloads import Chat, Turn, Workload
from benchmarks.servers import free_port
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec, resolve
from replica.protocol.outputs import EngineOutput
from replica.settings import Settings
from replica.text.output_processor import OutputProcessor
from replica.text.tokenizer import Tokenizer
from serve_app.cli.ray_cluster import cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=2000, help="In each stream.")


def run(arguments: argparse.Namespace) -> None:
    streams, port = arguments.streams, free_port()
    spec = resolve(Settings(model=arguments.model, device="cpu", max_num_seqs=streams))
    chats = [Chat("", [Turn(f"Stream {n}", arguments.tokens)]) for n in range(streams)]
    with cluster():
        _deploy(spec, port)
        processes = psutil.Process().children(recursive=True)
        (gateway,) = (p for p in processes if ":Gateway" in " ".join(p.cmdline()))
        before = sum(gateway.cpu_times()[:2])
        replies = asyncio.run(drive(f"http://127.0.0.1:{port}", Workload(chats, streams), None))
        gateway_s = sum(gateway.cpu_times()[:2]) - before
    figures, tokens = summarize(*replies), streams * arguments.tokens
    print(f"{streams} streams, {sum(figures['failed'].values())} failed")
    print(f"{figures['tokens_per_s']:.0f} tokens/s, of at most {streams / STEP_S:.0f} on offer")
    print(f"{tokens / gateway_s:.0f} tokens for each second of the gateway's processor time")
    print(f"detokenizing: {_detokenizing_s(spec, tokens) / gateway_s:.0%} of that time")


def _deploy(spec: ModelSpec, port: int) -> None:
    from ray import serve

    from serve_app.app import bind
    from serve_app.deployments import EngineDeployment

    class IdleEngine(EngineDeployment):
        start_worker = IdleWorker.start  # type: ignore[assignment]

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(bind(spec, None, IdleEngine))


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
