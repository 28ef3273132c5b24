"""Drafts change how many steps an answer takes, and nothing else."""

import random

import pytest
import torch

from replica.worker.layers.tensor_parallel import Shard
from replica.worker.model_runner import ModelRunner
from replica.worker.spec_decode.ngram_proposer import NgramProposer, NgramTable
from tests.support.engines import Harness, prompt_of, spec_of
from tests.unit.replica.test_determinism import PENALTIES, flat
from warmroute_kernels.reference import ReferenceKernels

# Few tokens are likely, so answers repeat themselves in part: only some drafts are accepted.
FEW = {"logit_bias": dict.fromkeys((7, 8, 9), 9.0), "max_tokens": 150, "logprobs": 2}


def always_drafting(spec, kernels=None):
    """A harness whose worker drafts as if drafts were free, whatever speed it measured."""
    worker = ModelRunner(spec, kernels)
    worker._fixed_cost = 1e4
    return Harness(spec, worker)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1, "seed": 5, "n": 3, "top_k": 3},
        {"temperature": 0.7, "seed": 6, **PENALTIES, "frequency_penalty": 0.03},
        {"temperature": 1, "seed": 7, "min_tokens": 90, "stop_token_ids": [8]},
    ],
    ids=["greedy", "seeded", "penalties", "stop"],
)
def test_the_tokens_and_the_cache_are_those_of_plain_decoding(tiny_model, options):
    def converse(harness):
        first = harness.add(prompt_of(30), **FEW | options)
        harness.drain()
        second = harness.add(prompt_of(30) + harness.tokens(first), **FEW | options)
        harness.drain()
        outputs = {key: flat(outputs) for key, outputs in harness.outputs.items()}
        return outputs, harness.cached(second)

    plain, drafting = (
        Harness(spec_of(tiny_model, speculative_tokens=0)),
        always_drafting(spec_of(tiny_model)),
    )
    assert converse(drafting) == converse(plain)
    assert drafting.engine.counters().accepted_draft_tokens > 20
    assert plain.engine.counters().accepted_draft_tokens == 0
    assert len(drafting.sent) < len(plain.sent)


def test_a_draft_never_runs_past_the_context_or_the_cache(tiny_model):
    for limit in {"max_model_len": 70}, {"kv_cache_tokens": 64}:
        harness = always_drafting(spec_of(tiny_model, **limit))
        name = harness.add([7] * 10, logit_bias={7: 100})
        harness.drain()
        assert harness.tokens(name) == [7] * (next(iter(limit.values())) - 10)


def test_on_the_reference_kernels(tiny_model):
    spec = spec_of(tiny_model, dtype="float32", kv_cache_tokens=512)
    harness = always_drafting(
        spec, ReferenceKernels(Shard().heads(spec.architecture), torch.float32, torch.float32)
    )
    plain = Harness(spec_of(tiny_model, dtype="float32", speculative_tokens=0))
    for side in harness, plain:
        side.add(prompt_of(30), **FEW)
        side.drain()
    assert harness.tokens("0") == plain.tokens("0")
    assert harness.engine.counters().accepted_draft_tokens > 20


def draft(tokens, fixed_cost=8, num_tokens=1, ngrams=None):
    return NgramProposer(fixed_cost, num_tokens).propose(ngrams or NgramTable(), tokens, 7)


def test_it_follows_the_longest_match_and_then_the_latest():
    assert draft([1, 2, 3, 40, 41, 9, 3, 50, 1, 2, 3], 1e4)[:2] == [40, 41]
    assert draft([2, 3, 40, 2, 3, 50, 9, 2, 3], 1e4)[:2] == [50, 9]
    assert draft([150_000, 0xD800] * 8, 1e4) == [150_000, 0xD800] * 3 + [150_000]
    assert draft([1, 2, 3], 1e4) == []


@pytest.mark.parametrize("chunk", [1, 7, 100, 5000])
def test_a_repeat_is_found_however_its_tokens_arrived(chunk):
    """One by one and many at once, and while the table grows."""
    tokens, ngrams = random.Random(0).sample(range(200_000), 5000), NgramTable()
    for end in range(chunk, len(tokens), chunk):
        ngrams.update(tokens[:end])
    found = 0
    for start in range(0, 4900, 49):
        tokens += tokens[start : start + 6]
        ngrams.update(tokens)
        found += [token for token, _ in ngrams.predict(2)] == tokens[start + 6 : start + 8]
    assert found >= 95


def test_a_new_token_reads_few_of_the_earlier_ones():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    tokens, ngrams = Counting(prompt_of(30_000)), NgramTable()
    ngrams.update(tokens)
    tokens.reads = 0
    for token in prompt_of(100, seed=1):
        tokens.append(token)
        draft(tokens, 1e4, ngrams=ngrams)
    assert 0 < tokens.reads < 100 * 50


def test_it_backs_off_when_the_batch_is_compute_bound():
    tokens = prompt_of(40) + prompt_of(40)[:20]
    lengths = [len(draft(tokens, num_tokens=num_tokens)) for num_tokens in (1, 4, 32)]
    assert lengths[0] > lengths[1] > lengths[2] == 0


def test_it_backs_off_when_drafts_are_rejected():
    ngrams, tokens, drafted = NgramTable(), [], []
    for other in range(100, 130):  # 1, 2, 3 is never followed by the same token
        for token in 1, 2, 3, other:
            drafted += [bool(draft(tokens, ngrams=ngrams))] if token == other else []
            tokens.append(token)
    assert drafted[1]
    assert not any(drafted[10:])
