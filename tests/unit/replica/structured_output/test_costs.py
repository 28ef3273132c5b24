"""Costly schemas take nothing from other requests, in the gateway or in the worker."""

import asyncio
import threading

import pytest

from replica.errors import RequestError
from replica.executor import grammar_cache
from replica.executor.channel import EngineEnd, WorkerEnd
from replica.structured_output import checker
from replica.structured_output.checker import SlowGrammarError, only_quick_grammars
from replica.structured_output.compiler import GrammarCompiler
from replica.text.chat import ChatRenderer
from replica.text.messages import Chat
from replica.text.tokenizer import Tokenizer
from replica.worker.sample import mask_budget
from tests.support.constrained import as_format, constrained, run
from tests.support.engines import spec_of
from tests.support.schemas import SMALL, WEATHER, record
from tests.unit.replica.executor.test_worker_process import request

# llguidance compares each pair of these, which takes it minutes.
ENDLESS = {"type": "object", "patternProperties": {f"^k{n}_": SMALL for n in range(3000)}}


@pytest.fixture(scope="module")
def spec(tiny_model):
    return spec_of(tiny_model)


@pytest.fixture(scope="module")
def renderer(spec):
    return ChatRenderer(spec, Tokenizer(spec.files()))


def test_a_compilation_is_ended_at_its_limit(renderer, monkeypatch):
    with pytest.raises(SlowGrammarError), only_quick_grammars():
        renderer.grammar(as_format(ENDLESS))
    monkeypatch.setattr(checker, "MAX_COMPILE_S", 0.2)
    with pytest.raises(RequestError, match=r"compiling may take 0\.2 s"):
        renderer.grammar(as_format(ENDLESS))


def test_a_costly_tool_that_is_not_strict_keeps_its_structure(renderer, spec, monkeypatch):
    monkeypatch.setattr(checker, "MAX_COMPILE_S", 0.3)
    costly = {"function": {"name": "f", "parameters": record(a=ENDLESS)}}
    messages = [{"role": "user", "content": "a"}]
    roomy = {"tools": [costly, WEATHER], "tool_choice": "required"}
    monkeypatch.setattr(
        renderer.template, "encode_prompt", lambda *_, **__: [5]
    )  # it would not fit
    grammar = renderer.render(Chat(messages=messages, **roomy)).grammar
    assert ("Zürich" in grammar, '"a"' in grammar, "^k" in grammar) == (True, True, False)
    GrammarCompiler(spec).compile(grammar)


def test_the_checking_process_is_replaced_if_it_dies(renderer):
    renderer.compiler.prepare()
    renderer.compiler._process.kill()
    assert "120" in renderer.grammar(as_format(SMALL))


def test_workers_compile_side_by_side_and_skip_what_nobody_waits_for():
    compiled, slow_may_end = [], threading.Event()

    def precompile(grammar):
        compiled.append(grammar)
        if grammar == "slow":
            slow_may_end.wait(30)

    def evict(grammar):
        if grammar == "stop":
            raise SystemExit

    async def main():
        channel = EngineEnd()
        await channel.open()
        cache, worker = grammar_cache.GrammarCache([channel]), WorkerEnd(channel.theirs.fileno())
        serving = asyncio.create_task(asyncio.to_thread(serve, worker))

        async def use(grammar):
            async with cache.compiled(grammar):
                pass

        slow, left = (asyncio.create_task(use(grammar)) for grammar in ("slow", "left"))
        await asyncio.sleep(0)
        left.cancel()
        for _ in range(2):
            await use("small")
        cache.invalidate("small")
        await use("small")
        assert not slow.done()
        slow_may_end.set()
        await slow
        channel.write(b"- stop")
        await serving
        for end in channel, channel.theirs, worker.socket:
            end.close()

    def serve(worker):
        with pytest.raises(SystemExit):
            grammar_cache.serve(worker, precompile, evict)

    asyncio.run(main())
    assert compiled == ["slow", "small", "small"]


def test_a_grammar_past_its_budget_loses_sequences_and_others_do_not(spec, monkeypatch):
    costly, other = constrained(spec, record(), n=4), constrained(spec, SMALL, "b")
    assert set(run(spec, costly).finished.values()) == {"stop"}
    # Every mask is now too costly.
    monkeypatch.setattr(mask_budget, "_ORDINARY_S_PER_TOKEN", -1)
    monkeypatch.setattr(mask_budget, "_MIN_ORDINARY_S", -1)
    finished = run(spec, costly, other, request(spec, "free", max_tokens=4)).finished
    assert sorted(finished["a", choice] for choice in range(4)) == [*["grammar_error"] * 3, "stop"]
    assert (finished["b", 0], finished["free", 0]) == ("stop", "length")
