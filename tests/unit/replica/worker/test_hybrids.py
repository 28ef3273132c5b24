"""Qwen3.5 and Qwen3-Next with the engine's features, against transformers."""

from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from replica.worker.layers.tensor_parallel import Shard
from replica.worker.model_runner import ModelRunner
from replica.worker.models.registry import load_model
from tests.support.engines import (
    Harness,
    logits_through_engine,
    prompt_of,
    reference_kernels,
    spec_of,
)
from tests.support.families import HYBRID, MROPE, save_family
from tests.support.models import SHAPE, edit_json, randomize, reference_model
from tests.unit.replica.engine.test_beam_search import expected_beams, search
from tests.unit.replica.test_determinism import answers
from tests.unit.replica.worker.test_families import EXACT, VISION
from tests.unit.replica.worker.test_parity import check, default


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_family(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize(
    ("name", "kernels_for"), [("qwen3_5_text", reference_kernels), ("qwen3_next", default)]
)
def test_choices_and_next_turns_resume_from_snapshots(saved, name, kernels_for):
    spec, model = spec_of(saved(name), **EXACT), reference_model(saved(name))
    harness = Harness(spec, ModelRunner(spec, kernels_for(spec)))

    def ask(prompt, cached):
        request = harness.add(prompt, max_tokens=14, logprobs=0, n=2, temperature=1, seed=cached)
        harness.drain()
        assert harness.cached(request) == cached
        assert harness.tokens(request, 0) != harness.tokens(request, 1)
        for choice in range(2):
            answer, outputs = harness.tokens(request, choice), harness.outputs[request, choice]
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1)[range(14), answer].tolist()
            got = [entry.logprob for output in outputs for entry in output.logprobs]
            assert got == pytest.approx(expected, abs=1e-3)
        return prompt + answer

    conversation = ask(prompt_of(40), cached=0)
    ask(prompt_of(35) + prompt_of(9, 1), cached=32)  # a snapshot within a prefill
    ask(conversation + prompt_of(9, 2), cached=48)  # and one that a decode left


def test_beams(saved):
    harness = Harness(spec_of(folder := saved("qwen3_5_text"), **EXACT))
    case = prompt_of(28), 3, 10, 1.0, [2]
    name = search(harness, *case)
    harness.drain()
    assert [harness.tokens(name, n) for n in range(3)] == expected_beams(folder, *case)


@pytest.mark.parametrize(
    ("name", "quantization"), [("qwen3_5_moe_text", None), ("qwen3_5_text", "int8")]
)
def test_the_bits_depend_on_neither_batch_nor_chunks_nor_cache(tmp_path, name, quantization):
    """States are small, so that the room kept for them does not prevent all preemption."""
    folder = save_family(tmp_path, name, linear_key_head_dim=8, linear_value_head_dim=4)

    def start(**settings):
        return Harness(spec_of(folder, dtype="bfloat16", quantization=quantization, **settings))

    cold = answers(start(enable_prefix_caching=False, cpu_threads=1), together=False)
    batched = start(cpu_threads=2)
    assert answers(batched, together=True) == answers(batched, together=True) == cold
    assert batched.cached("5") == 48
    tight = start(kv_cache_tokens=144, max_num_batched_tokens=23, cpu_threads=2)
    assert answers(tight, together=True) == cold
    assert tight.engine.scheduler.preemptions


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_a_checkpoint_as_published_and_its_language_model_saved_alone(tmp_path, model_type):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | MROPE}
    text = SHAPE | HYBRID[f"{model_type}_text"] | rope | {"model_type": f"{model_type}_text"}
    vision = VISION | {"depth": 1, "out_hidden_size": 48, "num_position_embeddings": 4}
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=dict(text), vision_config=vision, **tied
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=False)  # which stacks the experts
    tensors = load_file(path := tmp_path / "model.safetensors")
    assert {"model.visual.pos_embed.weight", "model.language_model.norm.weight"} < tensors.keys()
    save_file(tensors | {"mtp.fc.weight": torch.ones(48, 96)}, path)
    edit_json(tmp_path / "config.json", text_config=text)
    check(tmp_path, default, prompt_of(20))

    config.text_config.save_pretrained(tmp_path)
    assert not spec_of(tmp_path).architecture.is_multimodal
    check(tmp_path, default, prompt_of(20))


def test_float32_tensors_in_a_bfloat16_checkpoint_are_not_rounded(saved):
    spec, constants = spec_of(saved("qwen3_5_text"), dtype="bfloat16"), []
    kernels, tensors = reference_kernels(spec), load_file(spec.files().weights()[0])
    kernels.constant = constants.append
    load_model(spec, kernels, Shard())
    log_rates, biases, norm = (
        next(tensor for name, tensor in tensors.items() if name.endswith(f"0.linear_attn.{key}"))
        for key in ("A_log", "dt_bias", "norm.weight")
    )
    for expected in torch.stack([log_rates.exp(), biases]), norm.expand(4, -1):
        assert any(map(expected.equal, constants))


def test_dummy_weights_keep_activations_near_one(saved):
    spec = spec_of(saved("qwen3_next"), load_format="dummy", kv_cache_tokens=256)
    _, logits = logits_through_engine(spec, None, prompt_of(100), 1)
    assert logits.std() == pytest.approx(1, abs=0.25)
