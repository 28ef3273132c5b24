"""LoRA adapters through the engine, against PEFT."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from replica import LLM
from replica.errors import RequestError, SetupError
from replica.input_processor import make_request
from replica.protocol.namespace import CacheNamespace
from replica.worker.model_runner import ModelRunner
from tests.support.adapters import make_adapter, peft_logprobs
from tests.support.awq import save_awq
from tests.support.engines import Harness, prompt_of, reference_kernels, spec_of
from tests.support.families import HYBRID, NEWER, save_family
from tests.support.models import SHAPE, randomize, reference_model, save_model, save_tokenizer
from tests.unit.replica.test_determinism import flat
from tests.unit.replica.worker.test_families import EXACT, MULTIMODAL

WEIGHTS = "adapter_model.safetensors"
KINDS = {
    "all": {},
    "qv": {"r": 8, "target_modules": ["q_proj", "v_proj"], "dtype": torch.bfloat16},
    "patterns": {
        "r": 3,
        "use_rslora": True,
        "rank_pattern": {"k_proj": 37, "layers.1.mlp.up_proj": 1},
        "alpha_pattern": {r"^model\.layers\.0\..*": 3.5, "o_proj": 20},
        "dtype": torch.float16,
    },
    "regex": {"r": 16, "target_modules": r".*\.0\.(mlp\.up_proj|self_attn\.k_proj)"},
    "layer": {"target_modules": ["down_proj", "o_proj"], "layers_to_transform": [1]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("base"), attention_bias=True))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return {
        name: make_adapter(base, tmp_path_factory.mktemp(name), seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }


def modules_of(adapters):
    return [f"{name}={folder}" for name, folder in adapters.items()]


def add(harness, model, prompt, **options):
    digest = {adapter.name: adapter.digest for adapter in harness.spec.adapters}.get(model, "")
    options = {"ignore_eos": True, "temperature": 0, "logprobs": 0} | options
    name, namespace = str(next(harness.names)), CacheNamespace(adapter=digest)
    harness.engine.add_request(
        make_request(harness.spec, name, prompt, options, namespace=namespace)
    )
    return name


def check_mixed_batch(harness, base, adapters, tolerance=1e-3):
    """Every adapter and the base model, with one prompt. The bias makes drafts hold."""
    harness.worker._fixed_cost, prompt = 1e4, [*prompt_of(40), 7, 7, 7]
    options = {"max_tokens": 8, "prompt_logprobs": 0, "logit_bias": {7: 60}}
    names = {model: add(harness, model, prompt, **options) for model in (*adapters, None)}
    harness.drain()
    got = {}
    for model, name in names.items():
        tokens, generated, scored = flat(harness.outputs[name, 0])
        got[model] = [entry.logprob for entry in scored + generated]
        expected = peft_logprobs(base, adapters.get(model), prompt + tokens)
        assert got[model] == pytest.approx(expected, abs=tolerance), model
    for model in adapters:
        assert got[model] != pytest.approx(got[None], abs=10 * tolerance), model


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_mixed_batch_with_more_adapters_than_slots_matches_peft(base, adapters, kernels):
    settings = {"max_loras": 3, "max_num_batched_tokens": 50}
    spec = spec_of(base, lora_modules=modules_of(adapters), **settings, **EXACT)
    worker = ModelRunner(spec, reference_kernels(spec) if kernels == "reference" else None)
    check_mixed_batch(harness := Harness(spec, worker), base, adapters)
    assert harness.engine.counters().accepted_draft_tokens


# PEFT's "all-linear" takes in the experts, so mixtures have their other layers by name.
_BESIDE_EXPERTS = r".*(_attn\.\w*proj\w*|shared_expert_gate|router\.proj)"
_QUICK = "gemma4_text, like E2B", "qwen3_next"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in _QUICK else pytest.mark.slow)
        for name in NEWER | HYBRID
    ],
)
def test_each_family_matches_peft(tmp_path, name):
    base = save_family(tmp_path / "base", name)
    targets = _BESIDE_EXPERTS if spec_of(base).architecture.experts else "all-linear"
    adapters = {"a": make_adapter(base, tmp_path / "a", 0, target_modules=targets)}
    spec = spec_of(base, lora_modules=modules_of(adapters), max_num_batched_tokens=30, **EXACT)
    check_mixed_batch(Harness(spec), base, adapters)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["phi3", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_the_transformers_backend_with_fused_projections_matches_peft(tmp_path, family):
    shape = {"pad_token_id": 0, "head_dim": 12, "num_key_value_heads": 4}
    base = save_model(tmp_path / "base", family, **shape)
    adapters = {"a": make_adapter(base, tmp_path / "a", 0)}
    spec = spec_of(base, lora_modules=modules_of(adapters), **EXACT)
    assert spec.architecture.transformers_backend
    check_mixed_batch(Harness(spec), base, adapters)


@pytest.mark.slow
def test_a_quantized_base_matches_peft_on_the_same_weights_in_floats(tmp_path):
    source = save_model(tmp_path / "source", hidden_size=64, intermediate_size=192, head_dim=32)
    awq, plain = save_awq(source, tmp_path, 32)
    adapters = {"a": make_adapter(plain, tmp_path / "a", 0, dtype=torch.float16)}
    spec = spec_of(awq, lora_modules=modules_of(adapters), **EXACT)
    check_mixed_batch(Harness(spec), plain, adapters)


def test_an_adapter_of_a_multimodal_model_changes_its_language_model(tmp_path, caplog):
    text = SHAPE | NEWER["gemma3_text"] | {"final_logit_softcapping": None}
    config = transformers.Gemma3Config(text_config=text, **MULTIMODAL["gemma3"][1])
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(
        tmp_path
    )
    adapters = {"a": make_adapter(tmp_path, tmp_path / "a", 0)}
    spec = spec_of(tmp_path, lora_modules=modules_of(adapters), **EXACT)
    assert "image or audio encoders" in caplog.text
    check_mixed_batch(Harness(spec), tmp_path, adapters)


def test_beams_keep_their_adapter(base, adapters):
    harness = Harness(spec_of(base, lora_modules=modules_of(adapters), **EXACT))
    add(harness, "qv", prompt_of(9), max_tokens=3)  # whose row of the table a beam then takes
    search = {"use_beam_search": True, "n": 3, "max_tokens": 9, "logprobs": None}
    name = add(harness, "all", prompt := prompt_of(20), **search)
    harness.drain()
    model = peft.PeftModel.from_pretrained(reference_model(base), adapters["all"])
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 9, "eos_token_id": None}
    expected = model.generate(input_ids=torch.tensor([prompt]), do_sample=False, **search)
    assert [harness.tokens(name, n) for n in range(3)] == expected[:, 20:].tolist()


def test_the_bits_depend_on_neither_batch_nor_threads_nor_the_other_adapters(base, adapters):
    requests = [(model, prompt_of(9 + 7 * n, n)) for n, model in enumerate([None, *KINDS] * 2)]

    def answers(requests, listed, together, **settings):
        modules = modules_of({name: adapters[name] for name in listed})
        harness, names = (
            Harness(spec_of(base, dtype="bfloat16", lora_modules=modules, **settings)),
            [],
        )
        for model, prompt in requests:
            names.append(add(harness, model, prompt, max_tokens=12, logprobs=2))
            if not together:
                harness.drain()
        harness.drain()
        return [flat(harness.outputs[name, 0]) for name in names]

    plain = {"cpu_threads": 1, "speculative_tokens": 0, "enable_prefix_caching": False}
    alone = answers(requests, KINDS, False, **plain)
    assert answers(requests, KINDS, True, cpu_threads=2) == alone
    tight = {"max_loras": 2, "max_num_batched_tokens": 13, "kv_cache_tokens": 160}
    assert answers(requests, KINDS, True, **tight) == alone
    assert answers(requests[:1], [], False) == alone[:1]
    assert answers(requests[2:3], ["qv"], False) == alone[2:3]


def test_llm_chooses_by_name_and_survives_a_file_that_changes(base, adapters, tmp_path):
    own = shutil.copytree(adapters["all"], tmp_path / "own")
    modules = modules_of({"own": own, "qv": adapters["qv"], "same": adapters["qv"]})
    llm = LLM(base, lora_modules=modules, max_loras=1, kv_cache_tokens=1024, **EXACT)
    options = {"max_tokens": 3, "temperature": 0, "logprobs": 0, "progress": False}

    def cached_tokens(model, folder):
        messages = [{"role": "user", "content": "the cat sat on the mat"}]
        (answer,) = llm.chat(messages, model=model, **options)
        choice, prompt = answer.choices[0], answer.prompt_token_ids
        expected = peft_logprobs(base, folder, prompt + choice.token_ids)[len(prompt) - 1 :]
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)
        return answer.cached_tokens

    assert not cached_tokens("qv", adapters["qv"])
    assert not cached_tokens(str(base), None)
    shutil.copy(adapters["regex"] / WEIGHTS, own)
    with pytest.raises(RequestError, match="changed since the server started"):
        llm.generate("the", model="own", **options)
    (own / WEIGHTS).unlink()
    with pytest.raises(RequestError, match="can no longer be read"):
        llm.generate("the", model="own", **options)
    with pytest.raises(RequestError, match="'other' does not exist"):
        llm.generate("the", model="other", **options)
    shutil.copy(adapters["all"] / WEIGHTS, own)
    assert not cached_tokens("own", own)
    assert cached_tokens("same", adapters["qv"])


def test_weights_that_are_not_finite_fail_their_requests(base, adapters, tmp_path):
    path = shutil.copytree(adapters["all"], tmp_path / "a") / WEIGHTS
    save_file({name: 1e6 * tensor for name, tensor in load_file(path).items()}, path)
    spec = spec_of(base, dtype="float16", lora_modules=[str(path.parent)])
    with pytest.raises(RequestError, match="not finite in float16"):
        ModelRunner(spec).stage_adapter(spec.adapters[0].digest)


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ({"intermediate_size": 64}, r"another base model: its .*down_proj is \[48, 100\]"),
        ({"num_hidden_layers": 1}, r"changes model\.layers\.1\..*, which is not a linear layer"),
    ],
)
def test_an_adapter_of_another_base_model_is_refused(adapters, tmp_path, shape, said):
    spec = spec_of(save_model(tmp_path, **shape), lora_modules=modules_of(adapters)[:1])
    with pytest.raises(SetupError, match=said):
        ModelRunner(spec)


def test_a_worker_starts_without_an_adapters_files_and_reads_an_equal_one(base, adapters, tmp_path):
    copy = shutil.copytree(adapters["qv"], tmp_path / "copy")
    spec = spec_of(base, lora_modules=modules_of({"gone": copy, "qv": adapters["qv"]}))
    shutil.rmtree(copy)
    ModelRunner(spec).stage_adapter(digest := spec.adapters[0].digest)
    with pytest.raises(RequestError, match="can no longer be read"):
        ModelRunner(replace(spec, adapters=spec.adapters[:1])).stage_adapter(digest)
