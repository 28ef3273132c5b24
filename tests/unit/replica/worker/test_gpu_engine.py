"""The engine at production sizes on the meta device, where each launch is compiled and not run."""

import gc
import math
from contextlib import contextmanager
from random import Random

import numpy as np
import pytest
import torch

from benchmarks.gpu.adapters import save_adapters
from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.scale import FULL
from benchmarks.gpu.shapes import FORMATS, LLAMA_3_8B, MODELS, with_one_layer_of_each_kind
from benchmarks.gpu.speed.roofline import bytes_read, weight_bytes
from replica.errors import SetupError
from replica.worker.device import create_kernels
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.registry import load_model

triton = pytest.importorskip("triton", reason="Triton is for Linux only")

from tests.support.gpu.fake_cuda import (  # noqa: E402
    DeviceMistake,
    fake_cuda,
)
from tests.support.gpu.triton_checks import (  # noqa: E402
    check_resources,
    compile_only,
    on_cards,
)

# Layers are alike, so one makes every launch.
LLAMA = LLAMA_3_8B | {"num_hidden_layers": 1}
EVERYTHING = {"temperature": 0.7, "top_k": 5, "logit_bias": {3: 1}, "logprobs": 2, "n": 2}
EVERYTHING |= {"repetition_penalty": 1.1, "presence_penalty": 1, "min_tokens": 2}


@contextmanager
def card_with(config, arch=90, gib=None, **settings):
    spec = dummy_spec(config, **settings)
    with fake_cuda("meta", arch, gib) as card, compile_only(arch) as compiled:
        yield card, compiled, Driver(spec)


def serve_a_bit_of_everything(driver):
    rng = Random(0)
    system = rng.choices(range(1000), k=5000)
    for length in 1, 17, 6000:  # one at a time, for the smallest steps and the largest
        driver.add(rng.choices(range(1000), k=length), max_tokens=3, prompt_logprobs=1)
        driver.drain()
    for n in range(40):
        options = EVERYTHING | {"stop_token_ids": [9]} if n % 3 else {"temperature": 0}
        driver.add([*system, *[0] * n], max_tokens=3 + n // 4, **options)
    driver.drain()


def test_launches_fit_the_card_and_steps_neither_compile_nor_wait():
    with card_with(LLAMA, max_step_ms=1e6) as (card, compiled, driver):
        at_ready, card.strict, driver.worker._fixed_cost = set(compiled), True, 200
        card.log.clear()
        serve_a_bit_of_everything(driver)
    steps = driver.engine.counters().steps
    assert driver.engine.counters().accepted_draft_tokens
    assert set(compiled) == at_ready
    assert card.log.count("download") == card.log.count("wait") == steps
    assert card.log.count("replay") >= steps - 6
    assert card.reserved <= 0.901 * card.properties.total_memory
    names = {"add_norm", "rope_write", "attend", "merge", "act_mul", "edit", "draw", "_copy"}
    assert {kernel.name for kernel in compiled.values()} == names
    for kernel in compiled.values():
        check_resources(kernel, 90)


# Each quantized matrix takes three more compilations, and each expert some time to load.
PARTLY_FP8 = FORMATS["FP8 by block"] | {
    "modules_to_not_convert": ["mlp.gate", "self_attn", "shared_expert"]
}
VARIANTS = FULL.variants | {
    "Llama-3-8B": (LLAMA, {}),
    "Llama-3-8B in float16 AWQ, with int4 KV": (
        FULL.awq_model,
        {"kv_cache_dtype": "int4"},
    ),
    "Qwen3.5-35B-A3B, cut down, in FP8 with int8 KV": (
        MODELS["Qwen3.5-35B-A3B"] | {"quantization_config": PARTLY_FP8, "num_experts": 32},
        {"kv_cache_dtype": "int8"},
    ),
    "Gemma-4-31B with FP8 KV": (MODELS["Gemma-4-31B"], {"kv_cache_dtype": "fp8"}),
    "Gemma-2-9B with FP8 KV": (MODELS["Gemma-2-9B"], {"kv_cache_dtype": "fp8"}),
    "Qwen3.5-9B in float16": (MODELS["Qwen3.5-9B"] | {"dtype": "float16"}, {}),
    "Qwen3.5-9B with FP8 KV": (MODELS["Qwen3.5-9B"], {"kv_cache_dtype": "fp8"}),
}
# Between them, these have every kernel and most of their branches.
USUAL_CARDS = {
    "Llama-3-8B in float16 AWQ, with int4 KV": 80,
    "Qwen3.5-9B with FP8 KV": 80,
    "Gemma-4-26B-A4B": 89,
    "Qwen3.5-35B-A3B, cut down, in FP8 with int8 KV": 90,
    "gpt-oss-20b": 90,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch"), on_cards(*(([name], USUAL_CARDS.get(name)) for name in VARIANTS))
)
def test_published_shapes_fit_the_card_and_compile_early(name, arch, monkeypatch):
    """Steps have every size of tile. On one card they have no graphs, which compile the most."""
    monkeypatch.setattr("warmroute_kernels.gpu.graphs._CAPTURE_SIZES", (1, 32))
    config, settings = VARIANTS[name]
    settings = settings | {"enforce_eager": arch == 89, "kv_cache_tokens": 4096, "max_step_ms": 1e6}
    with card_with(with_one_layer_of_each_kind(config), arch, **settings) as (
        card,
        compiled,
        driver,
    ):
        at_ready, card.strict, model = set(compiled), True, driver.spec.architecture
        for length in 7, 30, 300, 3000:
            driver.add([length] * length, max_tokens=2, **EVERYTHING)
            driver.drain()
        prompt = bytes(4 * model.hidden_size * 100) if model.takes_embeddings else [1] * 100
        driver.add(prompt, max_tokens=4, use_beam_search=True, n=3)
        driver.drain()
    assert set(compiled) == at_ready
    names = {kernel.name for kernel in compiled.values()}
    assert ("multiply" in names) == bool(model.experts or model.quantization)
    assert ({"short_conv", "recur", "solve", "scan"} <= names) == bool(model.linear_attention)
    for kernel in compiled.values():
        check_resources(kernel, arch, load_bits=64 if "kv_cache_dtype" in settings else 128)


@pytest.mark.parametrize(
    "name",
    ["gpt-oss-20b", "Llama-3-8B in AWQ", "Llama-3-8B in FP8 by block", "Gemma-4-E2B", "Qwen3.5-9B"],
)
def test_the_roofline_counts_the_weights_that_a_card_holds(name):
    config = with_one_layer_of_each_kind(VARIANTS[name][0])
    config |= {"vocab_size": 16, "vocab_size_per_layer_input": 16}
    config |= {"num_local_experts": 4} if "num_local_experts" in config else {}
    spec = dummy_spec(config, max_model_len=16)
    with fake_cuda("meta") as card:
        model = load_model(spec, create_kernels(spec, Shard()), Shard())
        gc.collect()
        assert card.allocated == pytest.approx(weight_bytes(spec.architecture, math.inf), rel=0.02)
    del model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "arch"), on_cards((["bfloat16"], 90), (["float16"], None), (["float32"], None))
)
def test_lora_shapes_compile_early_and_loads_make_nothing_wait(tmp_path, dtype, arch, monkeypatch):
    monkeypatch.setattr("warmroute_kernels.gpu.graphs._CAPTURE_SIZES", (1, 32))
    modules = save_adapters(tmp_path, dummy_spec(LLAMA).architecture, (8, 16, 64))
    settings = {"lora_modules": modules, "max_loras": 2, "dtype": dtype, "max_step_ms": 1e6}
    with card_with(LLAMA, arch, kv_cache_tokens=4096, **settings) as (card, compiled, driver):
        at_ready, card.strict = set(compiled), True
        card.log.clear()
        for model, length in ("0", 1), (None, 7), ("1", 3000), ("2", 20):
            driver.add([length] * length, model, max_tokens=3)
        driver.drain()
    assert set(compiled) == at_ready
    assert card.log.count("wait") == driver.engine.counters().steps
    kernels = [kernel for kernel in compiled.values() if kernel.name in ("shrink", "expand")]
    assert len(kernels) == 2
    for kernel in kernels:
        check_resources(kernel, arch, tuned=dtype != "float32")


def test_the_roofline_counts_only_chosen_experts_and_a_windows_tokens():
    mixtral, gemma = (dummy_spec(MODELS[name]) for name in ("Mixtral-8x7B", "Gemma-3-27B"))
    # Mistral gives 12.9B active parameters, with the embeddings, and 46.7B in all.
    assert weight_bytes(mixtral.architecture, 1) == pytest.approx(2 * 12.9e9, rel=0.02)
    assert weight_bytes(mixtral.architecture, 100) == pytest.approx(2 * 46.7e9, rel=0.01)
    kv = bytes_read(gemma, 1, 5000, 1) - weight_bytes(gemma.architecture, 1)
    assert kv == (10 * 5000 + 52 * 1024) * 2 * 16 * 128 * 2


def test_the_roofline_counts_a_recurrent_state_twice():
    qwen = dummy_spec(MODELS["Qwen3.5-9B"])
    state, kv = 24 * 4 * (32 * 128 * 128 + 3 * 8192), 8 * 100 * 2 * 4 * 256 * 2
    assert bytes_read(qwen, 1, 100, 1) - weight_bytes(qwen.architecture, 1) == 2 * state + kv


def test_a_step_is_launched_before_the_previous_one_is_waited_for():
    with card_with(LLAMA, max_num_batched_tokens=16) as (card, _, driver):
        driver.worker._fixed_cost = 0  # no drafts
        driver.add([1, 2, 3], max_tokens=8)
        driver.step()
        card.log.clear()
        driver.drain()
    assert card.log == ["replay", "wait", "download"] * 6 + ["wait"]


def test_offload_transfers_block_neither_the_host_nor_other_sequences():
    settings = {"kv_cache_tokens": 4096, "host_cache_gb": 0.1, "max_num_batched_tokens": 512}
    with card_with(LLAMA, speculative_tokens=0, **settings) as (card, compiled, driver):
        at_ready, card.strict = set(compiled), True
        for token in 1, 2, 3:
            driver.add([token] * 3000, max_tokens=1)
            driver.drain()
        stream = driver.add([9], max_tokens=200)
        for _ in range(70):
            driver.step()
        card.log.clear()
        returning = driver.add([1] * 3000, max_tokens=1)
        while not driver.outputs[returning]:
            driver.step()
    assert driver.outputs[returning][0].cached_tokens == 2992
    assert card.log.count("wait") == card.log.count("replay") > 2
    assert "device waits" not in card.log
    assert len(driver.tokens(stream)) > 70
    assert set(compiled) == at_ready


def test_the_cache_takes_what_the_weights_and_the_largest_step_leave():
    settings = {"enforce_eager": True, "gpu_memory_utilization": 0.8}
    with card_with(LLAMA_3_8B, **settings) as (card, _, driver):
        cache, weights = driver.worker.info.blocks * 16 * 131072, 8.03e9 * 2
        assert 0.4 * 2**30 < 0.8 * card.properties.total_memory - weights - cache < 2 * 2**30


@pytest.mark.parametrize(
    ("gib", "settings", "advice"),
    [
        (2, {}, "the weights: raise tensor_parallel_size"),
        (8, {"max_num_batched_tokens": 200_000}, "lower max_num_batched_tokens"),
        (8, {"gpu_memory_utilization": 0.3}, "raise gpu_memory_utilization"),
        (8, {"kv_cache_tokens": 2**21}, "kv_cache_tokens = 2097152 needs 8.0 GiB"),
    ],
)
def test_too_little_memory_names_the_setting(gib, settings, advice):
    with (
        pytest.raises(SetupError, match=advice),
        card_with(LLAMA, 90, gib, enforce_eager=True, **settings),
    ):
        pass


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[torch.tensor([1])],
        lambda x: x[[0, 1]],
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.from_numpy(np.ones(2)).to(x.device, non_blocking=True),
        lambda x: torch.ones(2).pin_memory().to(x.device),
    ],
)
def test_fake_cuda_catches_mistakes(mistake):
    with fake_cuda("meta") as card, torch.inference_mode():
        x, card.strict = torch.ones(4, device="meta"), True
        with pytest.raises(DeviceMistake):
            mistake(x)
