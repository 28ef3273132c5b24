"""The workloads that time an engine, whether its worker is in this process or in another."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from random import Random
from typing import Any, TypeAlias

from benchmarks.gpu.driver import Driver
from benchmarks.gpu.process_driver import ProcessDriver
from benchmarks.gpu.profiling import recorded_work
from benchmarks.gpu.results import Figure, Skipped
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed.roofline import bytes_read
from benchmarks.gpu.trace import idle_share
from replica.protocol.stats import EngineCounters

AnyDriver: TypeAlias = Driver | ProcessDriver

GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
_TENANTS = 8
_rng = Random(0)  # no prompt comes twice, so none is found in the cache by accident


def start_up(driver: AnyDriver) -> list[Figure]:
    return [Figure("kv_cache_tokens", _capacity(driver), "{} tokens of KV")]


def decode_step(
    driver: AnyDriver,
    scale: Scale,
    batch: int,
    options: dict[str, Any],
    bandwidth: float,
    target: float | None = None,
) -> list[Figure]:
    """Time a decode step against its floor: the time to read its weights and KV at `bandwidth`."""
    with _decoding(driver, scale, batch, options) as request_ids:
        context = sum(scale.context + len(driver.tokens(request_id)) for request_id in request_ids)
        elapsed, delta = _run_steps(driver, scale.timed_steps)
    step_s, tokens = elapsed / delta.steps, batch * delta.steps + delta.accepted_draft_tokens
    mean_context = (context + tokens / 2) / batch
    floor_s = bytes_read(driver.spec, batch, mean_context, tokens / delta.steps) / bandwidth
    return [
        Figure("step_ms", 1e3 * step_s, "{:.2f} ms"),
        Figure("floor_ratio", step_s / floor_s, "{:.2f} times its memory floor", max=target),
        Figure("sample_ms", 1e3 * delta.sample_s / delta.steps, "{:.2f} ms in the sampler"),
        Figure("tokens_per_step", tokens / delta.steps, "{:.1f} tokens a step"),
    ]


def decode_idle(driver: AnyDriver, scale: Scale, batch: int) -> list[Figure]:
    with _decoding(driver, scale, batch, SAMPLED):
        return _idle(driver, scale.timed_steps)


def chat(driver: AnyDriver, scale: Scale) -> list[Figure]:
    request_ids, began = _add_chats(driver, *scale.chat), time.perf_counter()
    driver.drain()
    elapsed, tokens = (
        time.perf_counter() - began,
        sum(len(driver.tokens(request_id)) for request_id in request_ids),
    )
    return [
        Figure("requests_per_s", len(request_ids) / elapsed, "{:.1f} requests/s"),
        Figure("output_tokens_per_s", tokens / elapsed, "{:.0f} output tokens/s"),
    ]


def chat_idle(driver: AnyDriver, scale: Scale) -> list[Figure]:
    """The device's idle time in the chat workload, once prefills and decodes mix.

    Only some steps are traced, since all of them would take a gigabyte.
    """
    request_ids = _add_chats(driver, *scale.chat)
    driver.run_until(lambda: driver.outputs[request_ids[len(request_ids) // 3]])
    figures = _idle(driver, scale.timed_steps)
    driver.cancel(request_ids)
    return figures


def repeated_prompt(driver: AnyDriver, length: int) -> list[Figure]:
    prompt, times = _prompt(driver, length), []
    for _ in range(2):
        began = time.perf_counter()
        driver.add(prompt, max_tokens=1)
        driver.drain()
        times.append(time.perf_counter() - began)
    return [
        Figure("first_s", times[0], "{:.3f} s"),
        Figure("repeated_s", times[1], "then {:.3f} s"),
        Figure("speedup", times[0] / times[1], "{:.1f} times sooner", min=17.6),
    ]


def prefill(driver: AnyDriver, length: int) -> list[Figure]:
    prompt, began = _prompt(driver, length), time.perf_counter()
    driver.add(prompt, max_tokens=1)
    driver.drain()
    return [Figure("tokens_per_s", length / (time.perf_counter() - began), "{:.0f} tokens/s")]


def _capacity(driver: AnyDriver) -> int:
    """The tokens that can have a block in every KV group."""
    return driver.worker.info.blocks // len(driver.spec.kv_groups) * driver.spec.settings.block_size


@contextmanager
def _decoding(
    driver: AnyDriver, scale: Scale, batch: int, options: dict[str, Any]
) -> Iterator[list[str]]:
    """Prefill `batch` requests and yield their ids. Each step inside then decodes all of them."""
    capacity = _capacity(driver)
    # The first sequences decode while the others are prefilled, and then all are timed.
    state = driver.worker.info.state_blocks * driver.spec.settings.block_size
    if (needed := batch * (scale.context + 4 * scale.timed_steps + state)) > capacity:
        raise Skipped(f"it needs {needed} tokens of KV, and this card has {capacity}")
    gc.collect()  # a full collection among the timed steps would outweigh many of them
    preemptions = driver.engine.counters().preemptions
    request_ids = [driver.add(_prompt(driver, scale.context), **options) for _ in range(batch)]
    driver.run_until(lambda: all(driver.outputs[request_id] for request_id in request_ids))
    _run_steps(driver, 2)  # those that were in flight
    yield request_ids
    assert driver.engine.load().running == batch, "a sequence ended while it was timed"
    assert driver.engine.counters().preemptions == preemptions, "the KV cache ran out"
    driver.cancel(request_ids)


def _run_steps(driver: AnyDriver, steps: int) -> tuple[float, EngineCounters]:
    """Run `steps` more steps. Return the elapsed time, and how much each counter grew."""
    before, began = driver.engine.counters(), time.perf_counter()
    driver.run_until(lambda: driver.engine.counters().steps >= before.steps + steps)
    pairs = zip(astuple(driver.engine.counters()), astuple(before), strict=True)
    return time.perf_counter() - began, EngineCounters(*(now - then for now, then in pairs))


def _idle(driver: AnyDriver, steps: int) -> list[Figure]:
    with driver.profiled():
        _run_steps(driver, steps)
    if not (work := recorded_work()):
        return [Figure("idle_share", None, "no device events, so no idle time", max=0.1)]
    return [
        Figure("idle_share", idle_share(work), "device idle {:.1%}", max=0.1),
        # The profiler slows launches, and this shows by how much.
        Figure("traced_step_ms", (work[-1][1] - work[0][0]) / steps / 1e3, "{:.2f} ms a step"),
    ]


def _add_chats(
    driver: AnyDriver, requests: int, system: int, question: int, output: int
) -> list[str]:
    """Add chat requests, with the same lengths on every call. Return their ids."""
    systems, lengths, request_ids = (
        [_prompt(driver, system) for _ in range(_TENANTS)],
        Random(0),
        [],
    )
    for _ in range(requests):
        own, max_tokens = (2 + int(lengths.expovariate(1 / mean)) for mean in (question, output))
        prompt = lengths.choice(systems) + _prompt(driver, own)
        request_ids.append(driver.add(prompt, max_tokens=max_tokens, **SAMPLED))
    return request_ids


def _prompt(driver: AnyDriver, length: int) -> list[int]:
    return _rng.choices(range(driver.spec.architecture.vocab_size), k=length)
