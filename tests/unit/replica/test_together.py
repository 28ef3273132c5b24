"""With any two features at once, a warm cache gives what no cache gives, to the bit."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest

from replica.executor.blocking import BlockingWorker
from replica.worker.model_runner import ModelRunner
from tests.support.awq import save_awq
from tests.support.engines import Harness, prompt_of, spec_of
from tests.support.models import save_model
from tests.unit.replica.test_determinism import flat
from tests.unit.replica.worker.test_awq import WIDE

WORKER = "awq", "int8", "int4", "two ranks"
ENGINE = "speculation", "beams", "embeddings", "host tier", "preemption"
EXCLUDED = [("int8", "int4"), ("speculation", "beams")]
CASES = [pair for pair in combinations(WORKER + ENGINE, 2) if pair not in EXCLUDED]
CASES += [("awq", "int4", "two ranks")]
BLOCKS = 24


class Ranks(BlockingWorker):
    def execute(self, step):
        self.send(step)
        return self.receive()


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Cases share workers, and tell their engines of a host tier or not."""
    folder = tmp_path_factory.mktemp("together")
    packed, plain = save_awq(save_model(folder / "source", **WIDE), folder, 32)

    def spec_for(features, **settings):
        kv = next((kind for kind in ("int8", "int4") if kind in features), "auto")
        ranks = 1 + ("two ranks" in features)
        model = packed if "awq" in features else plain
        return spec_of(model, kv_cache_dtype=kv, tensor_parallel_size=ranks, **settings)

    @cache
    def worker_for(features):
        spec = spec_for(features, kv_cache_tokens=16 * BLOCKS, host_cache_gb=0.002, cpu_threads=1)
        worker = Ranks(spec) if "two ranks" in features else ModelRunner(spec)
        return worker, worker.info

    def harness(features, caching):
        worker, info = worker_for(tuple(name for name in features if name in WORKER))
        host_blocks = info.host_blocks * (caching and "host tier" in features)
        worker.info, drafts = (
            info._replace(host_blocks=host_blocks),
            7 * ("speculation" in features),
        )
        settings = {"enable_prefix_caching": caching, "speculative_tokens": drafts}
        # What `reuse` evicts would depend on how long the steps take.
        return Harness(spec_for(features, **settings, eviction_policy="lru"), worker)

    yield harness
    worker_for.cache_clear()


def converse(harness, features):
    """Return the answers to prompts that were seen before, and the least that one reused."""

    def ask(seeds, most):
        options = {"max_tokens": most, "logprobs": 1}
        if "beams" in features:
            options |= {"use_beam_search": True, "n": 2}
        else:
            options |= {"logit_bias": {7: 30, 8: 26}, "temperature": 1, "seed": 1}
        names = []
        for seed in seeds:
            vectors = np.random.default_rng(seed).normal(size=(70, 64)).astype(np.float32)
            prompt = vectors.tobytes() if "embeddings" in features else prompt_of(70, seed)
            names.append(harness.add(prompt, **options))
        harness.drain()
        return names

    ask(range(3), 2)
    if "host tier" in features:
        ask(range(10, 18), 2)
    names = ask(range(3), 90 if "preemption" in features else 24)
    answers = [
        flat(outputs) for (name, _), outputs in sorted(harness.outputs.items()) if name in names
    ]
    return answers, min(map(harness.cached, names))


@pytest.mark.parametrize(
    "features",
    [pytest.param(case, marks=[pytest.mark.slow] * ("two ranks" in case)) for case in CASES],
    ids=", ".join,
)
def test_a_warm_cache_changes_nothing(start, features):
    expected, reused = converse(start(features, caching=False), features)
    assert reused == 0
    warm = start(features, caching=True)
    assert converse(warm, features) == (expected, 64)
    totals = warm.engine.counters()
    events = {
        "speculation": totals.accepted_draft_tokens,
        "host tier": totals.restored_blocks,
        "preemption": totals.preemptions,
    }
    assert all(count for name, count in events.items() if name in features)
