"""On a CPU a request gets the same tokens and logprobs, to the bit, whatever happens around it."""

from dataclasses import replace

import pytest

from replica.input_processor import make_request
from replica.worker.model_runner import ModelRunner
from tests.support.engines import Harness, prompt_of, spec_of
from tests.support.models import REAL_MODEL
from warmroute_kernels.cpu.arithmetic import OVERRIDE

SHARED = prompt_of(48)
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
REQUESTS = [
    (prompt, options | {"max_tokens": 36, "logprobs": 2})
    for prompt, options in [
        (SHARED, {}),
        (SHARED + prompt_of(5, 1), {"temperature": 0.9, "seed": 1, "n": 2}),
        (SHARED + prompt_of(20, 2), {"temperature": 1.2, "seed": 2, "top_p": 0.9, **PENALTIES}),
        (prompt_of(35, 3), {"temperature": 1, "seed": 3, "top_k": 20, "prompt_logprobs": 1}),
    ]
]


def flat(outputs):
    """Speculation changes how tokens are grouped."""
    fields = "tokens", "logprobs", "prompt_logprobs"
    return [[item for output in outputs for item in getattr(output, name)] for name in fields]


def answers(harness, together):
    names = []
    for prompt, options in REQUESTS:
        names.append(harness.add(prompt, **options))
        if not together:
            harness.drain()
    harness.drain()
    return [
        flat(harness.outputs[name, choice])
        for name, (_, options) in zip(names, REQUESTS, strict=True)
        for choice in range(options.get("n", 1))
    ]


@pytest.mark.parametrize(
    "kind", ["tiny", "int8", "bfloat16", pytest.param("real", marks=pytest.mark.slow)]
)
def test_cold_cached_chunked_batched_and_preempted_agree(tiny_model, monkeypatch, kind):
    real, quantization = kind == "real", "int8" if kind == "int8" else None
    monkeypatch.setenv(OVERRIDE, "tdpbf16ps")

    def start(**settings):
        settings["quantization"] = quantization
        settings["cpu_compute_dtype"] = kind if kind == "bfloat16" else "float32"
        return Harness(spec_of(REAL_MODEL if real else tiny_model, **settings))

    cold = answers(
        start(enable_prefix_caching=False, cpu_threads=1, speculative_tokens=0), together=False
    )
    assert cold[1] != cold[2], "a request's choices should differ"

    batched = start(cpu_threads=2)
    assert answers(batched, together=True) == cold
    assert answers(batched, together=True) == cold
    assert batched.cached("4") == len(SHARED) - 1

    assert answers(start(max_num_batched_tokens=7), together=True) == cold

    tight = start(kv_cache_tokens=10 * 16)
    assert answers(tight, together=True) == cold
    assert tight.engine.scheduler.preemptions


def test_a_resumed_request_goes_on_as_it_would_have(tiny_model):
    spec = spec_of(tiny_model)
    worker, (prompt, options) = ModelRunner(spec), REQUESTS[2]
    whole, resumed = Harness(spec, worker), Harness(spec, ModelRunner(spec))
    name = whole.add(prompt, **options)
    whole.drain()
    request = make_request(spec, name, prompt, dict(ignore_eos=True, **options))
    resumed.engine.add_request(replace(request, outputs={0: whole.tokens(name)[:20]}))
    resumed.drain()
    assert resumed.tokens(name) == whole.tokens(name)[20:]
