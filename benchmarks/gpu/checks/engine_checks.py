"""Checks the whole engine: the reference kernels must give its tokens the same logprobs."""

import gc
from functools import cache, partial
from random import Random
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.checks import lora_checks
from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.process_driver import ProcessDriver
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.shapes import Config, with_one_layer_of_each_kind
from replica.protocol.block_hashes import CachedPrefix, hash_blocks, root_hash
from replica.protocol.outputs import EngineOutput
from replica.worker.device import create_kernels
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.sample.grammar_masks import unpack_bitmask
from warmroute_kernels.reference import ReferenceKernels

_TOLERANCE = 0.1  # in a logprob, between bfloat16 and float32
# For other models, as a share of the spread of a random prompt's logprobs. A quarter of the tokens
# may exceed it, since a rounding can change a token's experts.
_RELATIVE_TOLERANCE, _RELATIVE_8_BIT_TOLERANCE = 0.05, 0.2
_SHARED, _REQUESTS = 320, 4


def checks(scale: Scale, device: torch.device) -> Checks:
    settings = scale.checked_settings
    reference = cache(partial(reference_driver, scale.checked_model, settings, device))

    def check(**overrides: Any) -> list[Figure]:
        driver = Driver(dummy_spec(scale.checked_model, **settings | overrides))
        return check_logprobs(driver, reference(), scale.checked_tokens)

    yield "engine with graphs, cold and cached", check
    yield "engine without graphs, cold and cached", partial(check, enforce_eager=True)
    yield "host tier and peer copies", lambda: _check_kv_transfers(scale, settings)
    yield "grammar masks", lambda: _check_masks(scale, settings)
    yield from lora_checks.checks(scale, device)
    for name, (config, own) in scale.variants.items():
        yield f"{name}, cold and cached", partial(_check_variant, scale, config, own, device)


def reference_driver(config: Config, settings: dict[str, Any], device: torch.device) -> Driver:
    spec = dummy_spec(config, device="cpu", **settings | {"max_num_batched_tokens": 2 * _SHARED})
    heads = [Shard().heads(spec.architecture, group[0]) for group in spec.kv_groups]
    return Driver(spec, ReferenceKernels(heads[0], torch.float32, torch.float32, device, heads[-1]))


def _check_variant(
    scale: Scale, config: Config, own_settings: dict[str, Any], device: torch.device
) -> list[Figure]:
    """One layer of each kind at its published widths, with a window that the prompts pass."""
    gc.collect()  # the model before
    config = with_one_layer_of_each_kind(config)
    smaller = {"vocab_size": 9000, "sliding_window": _SHARED // 3}
    config |= {key: min(config[key], value) for key, value in smaller.items() if key in config}
    settings = scale.checked_settings | {"kv_cache_tokens": 16384}  # with room for snapshots
    driver = Driver(dummy_spec(config, **settings | own_settings))
    reference = reference_driver(config, settings, device)
    errors, spread = _logprob_errors(driver, reference, 2, scale.checked_tokens)
    quantization = driver.spec.architecture.quantization
    rounds_inputs = quantization and any(scheme.quantize_inputs for scheme in quantization.schemes)
    has_8_bits = rounds_inputs or driver.spec.kv_dtype != driver.spec.dtype
    error = float(np.quantile(errors, 0.75)) / spread  # NaN if any is
    limit = _RELATIVE_8_BIT_TOLERANCE if has_8_bits else _RELATIVE_TOLERANCE
    assert error < limit, f"a quarter of the logprobs are off by {error:.0%} of their spread"
    return [Figure("relative_error", error, "most logprobs within {:.1%} of their spread")]


def _check_masks(scale: Scale, settings: dict[str, Any]) -> None:
    kernels = create_kernels(dummy_spec(scale.checked_model, **settings), Shard())
    allowed = np.random.default_rng(0).integers(256, size=(5, 128), dtype=np.uint8)
    expected = np.unpackbits(allowed, axis=1, count=1001, bitorder="little") == 0
    assert unpack_bitmask(kernels, allowed, 1001).tolist() == expected.tolist()


def _check_kv_transfers(scale: Scale, settings: dict[str, Any]) -> None:
    """KV blocks must stay bit-identical when offloaded, restored, and copied to a peer."""
    small = settings | {"kv_cache_tokens": 128, "host_cache_gb": 0.01, "enforce_eager": True}
    spec = dummy_spec(scale.checked_model, **small)
    source, peer = Driver(spec), Driver(spec)
    prompt, other = (Random(seed).choices(range(99), k=100) for seed in range(2))
    hashes = hash_blocks(root_hash(spec.fingerprint, ""), prompt, spec.settings.block_size)

    def generate(driver: Driver, tokens: list[int]) -> list[EngineOutput]:
        request_id = driver.add(tokens, max_tokens=2, temperature=0, logprobs=1)
        driver.drain()
        return [output._replace(request_id="") for output in driver.outputs[request_id]]

    def read_blocks(driver: Driver) -> bytes:
        read: list[bytes] = []
        driver.engine.kv_connector.read(hashes, read.append)
        driver.drain()
        return read[0]

    generate(source, prompt)
    expected, stored = generate(source, prompt), read_blocks(source)
    generate(source, other)
    assert generate(source, prompt) == expected
    assert source.engine.counters().restored_blocks
    assert peer.engine.kv_connector.write(CachedPrefix(hashes, uses=0), 0, stored) == len(hashes)
    assert generate(peer, prompt) == expected
    while source.engine.block_pool.cached:
        source.engine.block_pool.evict()
    assert read_blocks(source) == read_blocks(peer) == stored


def check_logprobs(driver: Driver | ProcessDriver, reference: Driver, tokens: int) -> list[Figure]:
    errors, _ = _logprob_errors(driver, reference, _REQUESTS, tokens)
    worst = float(np.max(errors))  # Python's max would pass over a NaN
    assert worst < _TOLERANCE, f"a logprob is off by {worst}"
    accepted = driver.engine.counters().accepted_draft_tokens
    return [
        Figure("logprob_error", worst, "logprobs within {:.3f}"),
        Figure("accepted_draft_tokens", accepted, "{} drafted tokens held"),
    ]


def _logprob_errors(
    driver: Driver | ProcessDriver, reference: Driver, requests: int, tokens: int
) -> tuple[list[float], float]:
    """Generate with a cold cache and then a warm one, and compare logprobs with the reference.

    The shared prefix is long enough for cascade attention. A logit bias makes the output
    repetitive, so that some draft tokens are accepted and some rejected. It also returns the
    standard deviation of the prefix's logprobs.
    """
    rng, vocab = Random(0), driver.spec.architecture.vocab_size
    shared = rng.choices(range(vocab), k=_SHARED)
    prompts = [shared + rng.choices((7, 8), k=12 + n) for n in range(requests)]
    options: dict[str, Any] = {"max_tokens": tokens, "logprobs": 0, "seed": 1}
    options["logit_bias"] = {7: 30, 8: 27}
    errors = list[float]()
    for min_cached in 0, _SHARED:
        request_ids = [
            driver.add(p, temperature=n % 2 * 2, **options) for n, p in enumerate(prompts)
        ]
        driver.drain()
        for request_id, prompt in zip(request_ids, prompts, strict=True):
            outputs = driver.outputs[request_id]
            assert outputs[0].cached_tokens >= min_cached
            scoring_id = reference.add(
                prompt + driver.tokens(request_id), max_tokens=1, prompt_logprobs=0
            )
            reference.drain()
            scored = reference.outputs[scoring_id][0].prompt_logprobs
            expected = scored[len(prompt) - 1 :]
            got = [entry for output in outputs for entry in output.logprobs]
            errors += (abs(a.logprob - b.logprob) for a, b in zip(got, expected, strict=True))
    driver.engine.check()
    return errors, float(np.std([entry.logprob for entry in scored[: _SHARED - 1]]))
