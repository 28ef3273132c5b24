"""The engine with its worker in a child process."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import mean

import psutil
import pytest

from replica.async_engine import AsyncEngine
from replica.errors import SetupError, WorkerError
from replica.executor.channel import FRAME
from replica.executor.preload import preloading, take_over
from replica.executor.process import WorkerProcess
from replica.input_processor import make_request
from tests.support.engines import Harness, prompt_of, spec_of
from tests.support.models import save_model
from tests.unit.replica.test_determinism import flat


@asynccontextmanager
async def serving(spec):
    worker = await WorkerProcess.start(spec)
    service = AsyncEngine("replica", spec, worker)
    try:
        yield service, worker
    finally:
        await service.close()
    assert not psutil.pid_exists(worker.pid)


def request(spec, name, **options):
    options = dict(seed=1, ignore_eos=True, logprobs=1, **options)
    return make_request(spec, name, prompt_of(50), options)


def test_streams_overlap_cancel_and_see_the_workers_death(tiny_model):
    spec = spec_of(tiny_model, speculative_tokens=0)
    local = Harness(spec)
    local.engine.add_request(request(spec, "a", max_tokens=30))
    local.drain()

    async def main():
        async with serving(spec) as (service, worker):
            updates = service.generate(request(spec, "a", max_tokens=30))
            assert (await anext(updates)).outputs == []
            assert service.core.steps_in_flight == 2
            while service.core.steps_in_flight:  # nobody reads the stream meanwhile
                await asyncio.sleep(0.01)
            outputs = [output async for update in updates for output in update.outputs]
            assert flat(outputs) == flat(local.outputs["a", 0])
            assert len(outputs) == 2, "tokens that wait together travel in one output"
            assert [output.finish for output in outputs if output.finish] == ["length"]

            updates = service.generate(request(spec, "b", max_tokens=900))
            await anext(updates), await anext(updates)
            await updates.aclose()
            assert service.core.load().used_blocks == 0

            updates = service.generate(request(spec, "c", max_tokens=900))
            await anext(updates)
            psutil.Process(worker.pid).kill()
            with pytest.raises(WorkerError):
                _ = [update async for update in updates]

    asyncio.run(main())


def test_a_preloaded_worker_goes_to_one_replica_and_says_why_it_cannot_start(tmp_path):
    (save_model(tmp_path) / "model.safetensors").write_bytes(b"half a download")
    spec, before = spec_of(tmp_path), psutil.Process().children()
    with preloading(spec) as address:
        with pytest.raises(SetupError, match=r"model\.safetensors is damaged"):
            asyncio.run(take_over(spec, address))
        assert asyncio.run(take_over(spec, address)) is None
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    "change", [{"device": "cuda"}, {"min_replicas": 0}, {"tensor_parallel_size": 2}]
)
def test_no_worker_is_preloaded_that_a_replica_might_not_take(tiny_model, change):
    spec = spec_of(tiny_model)
    with preloading(replace(spec, settings=replace(spec.settings, **change))) as address:
        assert address is None


@pytest.mark.parametrize("length", [20, 400])
def test_decoding_four_sequences_takes_at_most_64_bytes_a_step(tmp_path, length):
    model = save_model(tmp_path, vocab_size=49_152, max_position_embeddings=8192)  # SmolLM2's
    harness = Harness(spec_of(model))
    names = [harness.add(prompt_of(length, n), max_tokens=999, temperature=1) for n in range(4)]
    while not all(map(harness.tokens, names)):
        harness.step()
    first = len(harness.sent)
    for _ in range(64):
        harness.step()
    sizes = [
        mean(FRAME.size + len(m) for m in way[first:]) for way in (harness.sent, harness.received)
    ]
    print(f"bytes a step at {length} tokens: {sizes[0]:.1f} in, {sizes[1]:.1f} out")
    assert not harness.finished
    assert max(sizes) <= 64


def test_the_engine_process_loads_no_torch():
    imports = "import sys, replica.async_engine, router.view; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", imports]).returncode == 0
