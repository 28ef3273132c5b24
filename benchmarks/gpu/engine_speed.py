"""The whole engine. Drafts are off, because dummy weights repeat themselves as no model does."""

from functools import cache, partial
from random import Random

import torch

from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.scale import Jobs, Scale
from benchmarks.gpu.timing import copy_bandwidth, seconds
from replica.model.architecture import Architecture

_TENANTS = 8


def jobs(scale: Scale, device: torch.device) -> Jobs:
    chance = Random(0)

    @cache
    def started() -> Driver:
        return Driver(dummy_spec(scale.model, speculative_tokens=0, **scale.settings))

    def prompt(length: int) -> list[int]:
        return chance.choices(range(scale.model["vocab_size"]), k=length)

    def decode_step(sequences: int, length: int) -> str:
        driver, steps = started(), 4 * scale.repeats
        names = [driver.add(prompt(length), temperature=0) for _ in range(sequences)]
        while not all(driver.outputs[name] for name in names):
            driver.step()
        driver.step()
        context = sum(length + len(driver.tokens(name)) + steps / 2 for name in names)
        # The timer waits for the step in flight at either end, so whole steps are counted.
        step_s = seconds(lambda: [driver.step() for _ in range(steps)]) / steps
        for name in names:
            driver.engine.cancel(name)
        driver.drain()
        floor_s = _bytes_read(driver.spec.architecture, context) / bandwidth
        return f"{1e3 * step_s:.2f} ms, {step_s / floor_s:.2f} times its memory floor (target 1.3)"

    def chat(requests: int, system: int, question: int, answer: int) -> str:
        driver, systems = started(), [prompt(system) for _ in range(_TENANTS)]
        for _ in range(requests):
            own, wanted = (2 + int(chance.expovariate(1 / mean)) for mean in (question, answer))
            text = chance.choice(systems) + prompt(own)
            driver.add(text, max_tokens=wanted, temperature=0.7, top_p=0.9)
        before = _busy_s(driver)
        took = seconds(driver.drain)
        idle = 1 - (_busy_s(driver) - before) / took
        return f"{requests / took:.1f} requests/s, device idle {idle:.1%} (target under 10%)"

    def repeat() -> str:
        driver, text = started(), prompt(scale.long_prompt)

        def answer() -> None:
            driver.add(text, max_tokens=1)
            driver.drain()

        first, again = seconds(answer), seconds(answer)
        return f"{first:.3f} s, then {again:.3f} s: {first / again:.1f} times (target 17.6)"

    bandwidth = copy_bandwidth(scale.copy_bytes, scale.repeats, device)  # while memory is free
    yield "start-up", lambda: f"{started().worker.info.blocks} blocks of KV"
    for shape in scale.steps:
        yield "decode step, {} sequences of {}".format(*shape), partial(decode_step, *shape)
    yield f"{scale.chat[0]} chat requests", partial(chat, *scale.chat)
    yield f"a prompt of {scale.long_prompt} tokens", repeat


def _busy_s(driver: Driver) -> float:
    totals = driver.engine.totals()
    return totals.forward_s + totals.logits_s + totals.sample_s


def _bytes_read(shape: Architecture, context: float) -> float:
    """Every weight but the embeddings, and the keys and values of `context` tokens, in 16 bits."""
    queries, keys = shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    layer = shape.hidden_size * (2 * queries + 2 * keys + 3 * shape.mlp_size) + 2 * keys * context
    return 2 * (len(shape.windows) * layer + shape.vocab_size * shape.hidden_size)
