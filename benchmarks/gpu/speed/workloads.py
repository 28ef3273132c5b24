"""The engine's measurements, with its worker in this process or in another."""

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
from benchmarks.gpu.trace import idle_share
from replica.model_config.architecture import Architecture
from replica.protocol.stats import EngineCounters

AnyDriver: TypeAlias = Driver | ProcessDriver

GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
_TENANTS = 8
_chance = Random(0)  # no prompt comes twice, so none is found in the cache by accident


def start_up(driver: AnyDriver) -> list[Figure]:
    tokens = driver.worker.info.blocks * driver.spec.settings.block_size
    return [Figure("kv_cache_tokens", tokens, "{} tokens of KV")]


def decode_step(
    driver: AnyDriver,
    scale: Scale,
    batch: int,
    options: dict[str, Any],
    bandwidth: float,
    target: float | None = None,
) -> list[Figure]:
    """`bandwidth` gives the floor: the time to read the step's weights, keys and values."""
    with _decoding(driver, scale, batch, options) as names:
        context = sum(scale.context + len(driver.tokens(name)) for name in names)
        took, added = _run_steps(driver, scale.timed_steps)
    step_s, tokens = took / added.steps, batch * added.steps + added.accepted_draft_tokens
    floor_s = _bytes_read(driver.spec.architecture, context + tokens / 2) / bandwidth
    return [
        Figure("step_ms", 1e3 * step_s, "{:.2f} ms"),
        Figure("floor_ratio", step_s / floor_s, "{:.2f} times its memory floor", max=target),
        Figure("sample_ms", 1e3 * added.sample_s / added.steps, "{:.2f} ms in the sampler"),
        Figure("tokens_per_step", tokens / added.steps, "{:.1f} tokens a step"),
    ]


def decode_idle(driver: AnyDriver, scale: Scale, batch: int) -> list[Figure]:
    with _decoding(driver, scale, batch, SAMPLED):
        return _idle(driver, scale.timed_steps)


def chat(driver: AnyDriver, scale: Scale) -> list[Figure]:
    names, began = _add_chats(driver, *scale.chat), time.perf_counter()
    driver.drain()
    took, tokens = time.perf_counter() - began, sum(len(driver.tokens(name)) for name in names)
    return [
        Figure("requests_per_s", len(names) / took, "{:.1f} requests/s"),
        Figure("output_tokens_per_s", tokens / took, "{:.0f} output tokens/s"),
    ]


def chat_idle(driver: AnyDriver, scale: Scale) -> list[Figure]:
    """Only some steps are traced, once prefills and decodes mix. All would take a gigabyte."""
    names = _add_chats(driver, *scale.chat)
    driver.run_until(lambda: driver.outputs[names[len(names) // 3]])
    figures = _idle(driver, scale.timed_steps)
    driver.cancel(names)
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


@contextmanager
def _decoding(
    driver: AnyDriver, scale: Scale, batch: int, options: dict[str, Any]
) -> Iterator[list[str]]:
    """Every step within it decodes the whole batch, and prefills nothing."""
    settings = driver.spec.settings
    room = driver.worker.info.blocks * settings.block_size
    # The first sequences decode while the others are prefilled, and then all are timed.
    if (needed := batch * (scale.context + 4 * scale.timed_steps)) > room:
        raise Skipped(f"it needs {needed} tokens of KV, and this card has {room}")
    gc.collect()  # a full collection among the timed steps would outweigh many of them
    preemptions = driver.engine.counters().preemptions
    names = [driver.add(_prompt(driver, scale.context), **options) for _ in range(batch)]
    driver.run_until(lambda: all(driver.outputs[name] for name in names))
    _run_steps(driver, 2)  # those that were in flight
    yield names
    assert driver.engine.load().running == batch, "a sequence ended while it was timed"
    assert driver.engine.counters().preemptions == preemptions, "the KV cache ran out"
    driver.cancel(names)


def _run_steps(driver: AnyDriver, steps: int) -> tuple[float, EngineCounters]:
    """Return the time from one result to a later one, and what the totals have gained."""
    before, began = driver.engine.counters(), time.perf_counter()
    driver.run_until(lambda: driver.engine.counters().steps >= before.steps + steps)
    gains = (
        now - then
        for now, then in zip(astuple(driver.engine.counters()), astuple(before), strict=True)
    )
    return time.perf_counter() - began, EngineCounters(*gains)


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
    driver: AnyDriver, requests: int, system: int, question: int, answer: int
) -> list[str]:
    """The lengths are the same every time."""
    systems, lengths, names = [_prompt(driver, system) for _ in range(_TENANTS)], Random(0), []
    for _ in range(requests):
        own, wanted = (2 + int(lengths.expovariate(1 / mean)) for mean in (question, answer))
        prompt = lengths.choice(systems) + _prompt(driver, own)
        names.append(driver.add(prompt, max_tokens=wanted, **SAMPLED))
    return names


def _prompt(driver: AnyDriver, length: int) -> list[int]:
    return _chance.choices(range(driver.spec.architecture.vocab_size), k=length)


def _bytes_read(shape: Architecture, context: float) -> float:
    """Every weight but the embeddings, and the keys and values of `context` tokens."""
    queries, keys = shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    weights = shape.hidden_size * (2 * queries + 2 * keys + 3 * shape.mlp_size)
    weight_bytes = 0.5 + 3 / shape.awq_group if shape.awq_group else 2  # with zeros and scales
    layer = weight_bytes * weights + 2 * 2 * keys * context
    return len(shape.windows) * layer + 2 * shape.vocab_size * shape.hidden_size
