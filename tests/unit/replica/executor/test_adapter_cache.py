"""LoRA adapters in a worker's process, where a side thread reads them."""

import asyncio
import os
import shutil
import socket
import threading
import time

import pytest

from replica import LLM
from replica.errors import RequestError
from replica.executor.adapter_cache import AdapterCache
from replica.executor.channel import EngineEnd
from replica.input_processor import make_request
from replica.protocol.namespace import CacheNamespace
from replica.worker.model_runner import ModelRunner
from tests.support.adapters import make_adapter, peft_logprobs
from tests.support.engines import prompt_of, spec_of
from tests.support.families import save_family
from tests.support.models import save_model
from tests.unit.replica.executor.test_worker_process import serving
from tests.unit.replica.test_determinism import flat
from tests.unit.replica.worker.test_families import EXACT
from tests.unit.replica.worker.test_lora import WEIGHTS, modules_of

PROMPT = prompt_of(20)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return {str(n): make_adapter(base, tmp_path_factory.mktemp("a"), n, r=1 + n) for n in range(4)}


@pytest.mark.slow
def test_a_slow_or_changed_file_holds_up_and_fails_only_its_own_requests(base, adapters, tmp_path):
    own = shutil.copytree(adapters["3"], tmp_path / "own")
    folders = adapters | {"3": own}
    spec = spec_of(base, lora_modules=modules_of(folders), max_loras=1, **EXACT)
    digests = {adapter.name: adapter.digest for adapter in spec.adapters}

    async def main():
        async with serving(spec) as (service, worker):
            worker.adapters.capacity = 2

            async def check(model, name=""):
                namespace = CacheNamespace(adapter=digests.get(model, ""))
                options = {"max_tokens": 5, "logprobs": 0, "ignore_eos": True}
                request = make_request(spec, model + name, PROMPT, options, namespace=namespace)
                updates = service.generate(request)
                tokens, got, _ = flat([out async for update in updates for out in update.outputs])
                expected = peft_logprobs(base, adapters.get(model), PROMPT + tokens)[-5:]
                assert [entry.logprob for entry in got] == pytest.approx(expected, abs=1e-3)

            await asyncio.gather(*(check(model, str(n)) for n, model in enumerate("012012")))
            await check("0")
            (own / WEIGHTS).unlink()
            os.mkfifo(own / WEIGHTS)  # reading it takes until it has been written
            waiting = asyncio.create_task(check("3"))
            await asyncio.gather(check("base"), check("0"))
            assert not waiting.done()
            (own / WEIGHTS).write_bytes((adapters["2"] / WEIGHTS).read_bytes())
            with pytest.raises(RequestError, match="changed since the server started"):
                await waiting
            (own / WEIGHTS).unlink()
            shutil.copy(adapters["3"] / WEIGHTS, own)
            await check("3")

    asyncio.run(main())


def test_the_cache_is_bounded_and_a_busy_adapter_gives_way():
    async def main():
        channel, events = EngineEnd(), []
        await channel.open()
        theirs = EngineEnd(socket.socket(fileno=channel.theirs.detach()))
        await theirs.open()
        cache = AdapterCache([channel])

        async def answer():
            while True:
                events.append((await theirs.read()).decode())
                theirs.write(b"")

        async def use(digest, until):
            async with cache.staged(digest):
                events.append(digest)
                await until.wait()

        worker, ended = asyncio.create_task(answer()), asyncio.Event()
        users = [asyncio.create_task(use(digest, ended)) for digest in "aacba"]
        while events.count("a") < 2:
            await asyncio.sleep(0)
        users.pop(2).cancel()
        cache.num_loads = 7
        ended.set()
        await asyncio.gather(*users)
        worker.cancel(), channel.close(), theirs.close()
        return events

    reads = '["a", ["a"], 0]', '["b", ["b"], 7]', '["a", ["a"], 7]'
    assert asyncio.run(main()) == [reads[0], "a", "a", reads[1], "b", reads[2], "a"]


def test_an_eviction_waits_for_the_steps_that_were_sent_before_it(base, adapters, tmp_path):
    own = shutil.copytree(adapters["0"], tmp_path / "own")
    spec = spec_of(base, lora_modules=[str(own), str(adapters["1"])])
    worker, (first, second) = ModelRunner(spec).adapters, (a.digest for a in spec.adapters)
    worker.stage(first)
    shutil.rmtree(own)
    (side := threading.Thread(target=worker.stage, args=(second, [], 1), daemon=True)).start()
    time.sleep(0.05)
    worker.load(0, first)
    side.join()
    with pytest.raises(RequestError, match="can no longer be read"):
        worker.load(0, first)


@pytest.mark.slow
def test_two_ranks_match_peft(tmp_path):
    """The hybrid has gated queries and indexed outputs, and here a KV head that both ranks hold."""
    base = save_family(tmp_path, "qwen3_5_text", num_key_value_heads=1, intermediate_size=101)
    adapters = {str(n): make_adapter(base, tmp_path / str(n), n, r=3 + n) for n in range(2)}
    settings = {"lora_modules": modules_of(adapters), "max_loras": 1, "kv_cache_tokens": 2048}
    llm = LLM(base, tensor_parallel_size=2, device="cpu", **settings, **EXACT)
    for model in "0", None, "1":
        options = {"max_tokens": 5, "logprobs": 0, "ignore_eos": True, "progress": False}
        choice = llm.generate(PROMPT, model=model, **options)[0].choices[0]
        expected = peft_logprobs(base, adapters.get(model), PROMPT + choice.token_ids)[-5:]
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)
