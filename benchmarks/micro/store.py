"""The KV store on a folder: a restart, what writing costs, and reading beside the disk's speed."""

import argparse
import asyncio
import json
import os
import random
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from benchmarks.servers import serving, warmroute
from replica.async_engine import AsyncEngine
from replica.executor.process import WorkerProcess
from replica.input_processor import make_request
from replica.kv_store.backends import aligned_buffer, ask_for_direct_io
from replica.model_config.spec import ModelSpec, resolve
from replica.protocol.requests import GenerationRequest
from replica.settings import Settings

_PARTS = "restart", "write", "read"
_WORDS = ["time", "year", "way", "day", "thing", "world", "life", "hand", "part", "place"]
_ANSWER_TOKENS = 16
_SESSIONS, _TURN_TOKENS = 4, 1000  # in each round of `write`
_WARM_UP_READS = 3  # until the cache's memory is in use


class _Answer(NamedTuple):
    first_token_s: float
    reused: float  # of the prompt
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", help="On the disk to measure. A temporary one is made in it.")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=_PARTS, action="append")


def run(arguments: argparse.Namespace) -> None:
    parts = arguments.only or _PARTS
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        if "restart" in parts:
            _restart(arguments, Path(scratch, "restart"))
        if "write" in parts or "read" in parts:
            asyncio.run(_in_process(arguments, Path(scratch, "engine"), parts))


def _restart(arguments: argparse.Namespace, folder: Path) -> None:
    """Three servers in turn. Each prompt is asked once, so only the first one's stop saves it."""
    prompts = [
        " ".join(random.choices(_WORDS, k=arguments.tokens)) for _ in range(arguments.repeats)
    ]
    room = 2 * arguments.repeats * (arguments.tokens + 100)  # a warm-up fills half
    flags = "--standalone", "--kv-store", str(folder), "--kv-cache-tokens", str(room)
    starts = {"cold": [], "warmed at start-up": [], "read on demand": ["--handover-timeout-s", "0"]}
    cold: list[_Answer] = []
    print(f"{'':20}{'reused':>8}{'same tokens':>13}{'first token, ms':>17}{'sooner':>8}")
    for name, more in starts.items():
        _drop_from_page_cache(_objects(folder))
        with (
            serving(warmroute(arguments.model, *flags, *more)) as server,
            httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
        ):
            answers = [_ask(client, prompt) for prompt in prompts]
        pairs = [*zip(cold := cold or answers, answers, strict=True)]
        same = f"{sum(first.text == again.text for first, again in pairs)} of {len(pairs)}"
        sooner = median(first.first_token_s / again.first_token_s for first, again in pairs)
        milliseconds = 1000 * median(answer.first_token_s for answer in answers)
        reused = min(answer.reused for answer in answers)
        print(f"{name:20}{reused:8.1%}{same:>13}{milliseconds:17.0f}{sooner:8.0f}", flush=True)


def _ask(client: httpx.Client, prompt: str) -> _Answer:
    body = {"prompt": prompt, "max_tokens": _ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, first_token_s, chunks = time.perf_counter(), 0.0, []
    with client.stream("POST", "/v1/completions", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                first_token_s = first_token_s or time.perf_counter() - began
                chunks.append(json.loads(line.removeprefix("data: ")))
    usage = chunks[-1]["usage"]
    reused = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    return _Answer(first_token_s, reused, text)


async def _in_process(arguments: argparse.Namespace, folder: Path, parts: Sequence[str]) -> None:
    room = 2 * max(arguments.tokens, _SESSIONS * _TURN_TOKENS)
    spec = resolve(Settings(model=arguments.model, kv_store=str(folder), kv_cache_tokens=room))
    engine = AsyncEngine("store", spec, await WorkerProcess.start(spec))
    try:
        if "write" in parts:
            await _write(engine, spec, folder, arguments.repeats)
            shutil.rmtree(folder)
        if "read" in parts:
            await _read(engine, spec, folder, arguments.tokens, arguments.repeats)
    finally:
        await engine.close()


async def _write(engine: AsyncEngine, spec: ModelSpec, folder: Path, repeats: int) -> None:
    """Every block of a session is written, and none of a prompt that comes once. So rounds of
    each alternate on one engine. A round lasts until its last write has ended."""

    processor_s: dict[bool, list[float]] = {True: [], False: []}  # of this process, by `sessions`

    async def round_s(sessions: bool) -> float:
        requests = [_request(spec, _TURN_TOKENS, sessions) for _ in range(_SESSIONS)]
        began, before_s = time.perf_counter(), time.process_time()
        await _answer(engine, requests)
        processor_s[sessions].append(time.process_time() - before_s)
        return time.perf_counter() - began

    for sessions in True, False:  # until the cache's memory is in use
        await round_s(sessions)
    costs = []
    for _ in range(repeats):
        plain, *writing, plain_again = [await round_s(on) for on in (False, True, True, False)]
        costs.append(1 - (plain + plain_again) / sum(writing))
    spread = f"from {min(costs):.1%} to {max(costs):.1%}"
    print(f"\nWriting every block costs {median(costs):.1%} of throughput ({spread})")
    added_ms = 1000 * (median(processor_s[True]) - median(processor_s[False]))
    print(f"It takes the engine {added_ms:.0f} ms of processor time in a round of {plain:.1f} s")
    blocks = _TURN_TOKENS // spec.settings.block_size
    size, before_s = _SESSIONS * blocks * engine.core.kv_connector.block_bytes, time.process_time()
    (folder / "plain").write_bytes(bytes(size))
    plain_ms = 1000 * (time.process_time() - before_s)
    print(f"A plain write of a round's {size / 1e6:.0f} MB takes {plain_ms:.0f} ms")


async def _read(
    engine: AsyncEngine, spec: ModelSpec, folder: Path, tokens: int, repeats: int
) -> None:
    """From the lookup until the last block is in the worker's cache."""
    await _answer(engine, [request := _request(spec, tokens, session=True)])
    core, files, disk_s, ours_s = engine.core, _objects(folder), [], []
    pool, size = core.block_pool, sum(file.stat().st_size for file in files)
    assert engine.store
    assert core.store_planner
    for _ in range(_WARM_UP_READS + repeats):
        disk_s.append(min(_read_files_s(files, *way) for way in product((1, 4), (False, True))))
        while pool.cached:
            pool.evict()
        _drop_from_page_cache(files)
        began = time.perf_counter()
        if read := core.store_planner.plan_read(request.hashes, 0, core.step_cost):
            await engine.store.fetch(read)
        while core.steps_in_flight:
            await asyncio.sleep(0.001)
        ours_s.append(time.perf_counter() - began)
        if pool.match(request.hashes) < len(request.hashes):
            raise SystemExit("The engine chose not to read the whole prompt, or could not.")
    del disk_s[:_WARM_UP_READS], ours_s[:_WARM_UP_READS]
    share = median(disk / ours for disk, ours in zip(disk_s, ours_s, strict=True))
    ours, disk = (size / 1e6 / median(times) for times in (ours_s, disk_s))
    print(
        f"\nReading {size / 1e6:.0f} MB: {ours:.0f} MB/s, {share:.0%} of the disk's {disk:.0f} MB/s"
    )


def _request(spec: ModelSpec, tokens: int, session: bool) -> GenerationRequest:
    prompt = random.choices(range(10, spec.architecture.vocab_size), k=tokens)
    options = {"max_tokens": _ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    request = make_request(spec, os.urandom(8).hex(), prompt, options)
    return replace(request, session=os.urandom(8) if session else b"")


async def _answer(engine: AsyncEngine, requests: Sequence[GenerationRequest]) -> None:
    """One at a time, so that each runs beside the last one's writes. Then wait for its own."""
    for request in requests:
        async for _ in engine.generate(request):
            pass
    while engine.core.store_planner and engine.core.store_planner.is_writing:
        await asyncio.sleep(0.002)


def _read_files_s(files: Sequence[Path], threads: int, direct: bool) -> float:
    """Plain reads into buffers that are used again, and nothing else."""
    largest = max(file.stat().st_size for file in files)
    buffers = [aligned_buffer(largest) for _ in range(threads)]
    for buffer in buffers:
        buffer[:] = bytes(len(buffer))  # which faults its pages in

    def read_share(thread: int) -> None:
        for file in files[thread::threads]:
            with file.open("rb", buffering=0) as opened:
                if direct:
                    ask_for_direct_io(opened)
                opened.readinto(buffers[thread])

    _drop_from_page_cache(files)
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))
    return time.perf_counter() - began


def _objects(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.kv"), key=lambda file: int(file.name.partition("-")[0]))


def _drop_from_page_cache(files: Sequence[Path]) -> None:
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
