"""Several ranks on gloo, against transformers and against one rank."""

import asyncio
import gc
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from replica import LLM
from replica.errors import SetupError, WorkerError
from replica.settings import Settings
from replica.worker.device import create_kernels
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.model_runner import ModelRunner
from replica.worker.models.registry import load_model
from serve_app.app import _engine_resources
from tests.support.children import ROOT
from tests.support.engines import Harness, prompt_of, spec_of
from tests.support.families import HYBRID, NEWER, save_family
from tests.support.models import REAL_MODEL, reference_logits, save_model
from tests.support.serving.servers import eventually, is_alive
from tests.unit.replica.executor.test_worker_process import request, serving

UNEVEN = {"vocab_size": 301, "intermediate_size": 101}


def check_against_transformers(folder, **settings):
    before = set(psutil.Process().children())
    llm = LLM(folder, tensor_parallel_size=2, kv_cache_tokens=512, max_step_ms=1e6, **settings)
    prompt = [*prompt_of(40), 300, 7, 7, 7]
    options = {"max_tokens": 12, "logprobs": 0, "logit_bias": {7: 20, 8: 18}, "seed": 2}
    for cached in 0, 32:
        (answer,) = llm.generate(prompt, progress=False, ignore_eos=True, **options)
        tokens = prompt + answer.choices[0].token_ids
        expected = reference_logits(folder, tokens).log_softmax(-1)[range(55), tokens[1:]]
        got = [entry.logprob for entry in answer.choices[0].logprobs]
        assert (answer.cached_tokens, got) == (cached, pytest.approx(expected[43:], abs=1e-3))
    ranks = set(psutil.Process().children()) - before
    assert len(ranks) == 2
    del llm
    gc.collect()
    eventually(lambda: not any(map(is_alive, ranks)))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    ],
    ids=["biases", "a repeated KV head"],
)
def test_two_ranks_match_transformers(tmp_path, family, config):
    check_against_transformers(save_model(tmp_path, family, **config | UNEVEN), device="cpu")


@pytest.mark.slow
def test_two_ranks_of_each_newer_family_match_transformers(tmp_path):
    """One pair of processes runs them all, since starting a pair takes longer than its test."""
    names = enumerate(NEWER | HYBRID)
    folders = [save_family(tmp_path / str(n), name, vocab_size=301) for n, name in names]
    program = "from tests.unit.replica.executor.test_tensor_parallel import run_rank; run_rank()"
    command = [sys.executable, "-c", program, tmp_path / "rendezvous", *folders]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT) for rank in range(2)]
    try:
        assert [rank.wait(250) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for folder in folders:
        tokens, got = json.loads((folder / "answer.json").read_text())
        expected = reference_logits(folder, tokens).log_softmax(-1)[range(len(got)), tokens[1:]]
        assert got == pytest.approx(expected.tolist(), abs=1e-3), folder


def run_rank():
    rendezvous, *folders, rank = sys.argv[1:]
    shard = Shard(int(rank), 2).join(rendezvous, torch.device("cpu"))
    for folder in folders:
        # Each rank has an engine of its own here, so no step may depend on how long the last took.
        spec = spec_of(folder, tensor_parallel_size=2, max_step_ms=1e9, max_num_batched_tokens=30)
        harness, prompt = Harness(spec, ModelRunner(spec, shard=shard)), prompt_of(70)
        name = harness.add(prompt, max_tokens=12, logprobs=0, prompt_logprobs=0)
        harness.drain()
        outputs = harness.outputs[name, 0]
        entries = [*outputs[0].prompt_logprobs, *(e for out in outputs for e in out.logprobs)]
        answer = prompt + harness.tokens(name), [entry.logprob for entry in entries]
        if shard.rank == 0:
            Path(folder, "answer.json").write_text(json.dumps(answer))


@pytest.mark.slow
def test_two_ranks_with_triton_graphs_and_overlapped_steps(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.syspath_prepend(ROOT / "tests/support/gpu_workers")
    folder = save_model(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=3, **UNEVEN)
    check_against_transformers(folder, device="cuda", max_num_batched_tokens=16, max_num_seqs=2)


def test_a_rank_holds_only_its_shard(tiny_model):
    def packed_values(shard):
        spec, sizes = spec_of(tiny_model, tensor_parallel_size=shard.world_size), []
        kernels = create_kernels(spec, shard)
        kernels.pack = lambda weight, bias=None: sizes.append(weight.numel())
        load_model(spec, kernels, shard)
        return sum(sizes), kernels.page_bytes

    assert packed_values(Shard()) == tuple(2 * size for size in packed_values(Shard(1, 2)))


@pytest.mark.slow
def test_the_death_of_any_rank_fails_the_replica_and_ends_the_others(tiny_model):
    spec, before = spec_of(tiny_model, tensor_parallel_size=2), set(psutil.Process().children())

    async def main():
        async with serving(spec) as (service, worker):
            updates = service.generate(request(spec, "a", max_tokens=9))
            _ = [update async for update in updates]
            ranks = set(psutil.Process().children()) - before
            (second,) = (rank for rank in ranks if rank.pid != worker.pid)
            second.kill()  # while they are idle, so that no collective notices
            with pytest.raises(WorkerError, match=str(second.pid)):
                await asyncio.wait_for(asyncio.shield(service.running), 30)
            assert not any(map(is_alive, ranks))

    asyncio.run(main())


def test_a_size_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(SetupError, match="9 attention heads and 3 KV heads: use one of 1, 3, 9"):
        spec_of(REAL_MODEL, tensor_parallel_size=2)


def test_ray_reserves_a_gpu_for_each_rank():
    settings = Settings(model="m", tensor_parallel_size=2, min_replicas=4).on_gpus(5)
    assert (settings.effective_max_replicas, _engine_resources(settings)["num_gpus"]) == (2, 2)
    with pytest.raises(SetupError, match="only 1 GPU"):
        settings.on_gpus(1)
