"""Each newer family with the engine's features, against transformers."""

import json
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from replica.errors import RequestError, SetupError
from replica.model_config.families import FAMILIES
from replica.model_config.files import ModelFiles
from replica.text.tokenizer import Tokenizer
from replica.worker.models.registry import MODELS
from tests.support.engines import Harness, prompt_of, spec_of
from tests.support.families import FAMILIES as TESTED
from tests.support.families import NEWER, save_family
from tests.support.models import SHAPE, edit_json, randomize, reference_model, save_tokenizer
from tests.unit.replica.engine.test_beam_search import expected_beams, search
from tests.unit.replica.test_determinism import answers
from tests.unit.replica.worker.test_parity import check, default

EXACT = {"cpu_compute_dtype": "float32", "kv_cache_dtype": "float32"}


@pytest.fixture(scope="module", params=NEWER)
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family"), request.param)


def test_every_family_has_a_model_and_a_test():
    tested = {name.partition(",")[0] for name in TESTED}
    assert FAMILIES.keys() == MODELS.keys() == tested


def test_cold_and_cached_with_drafts_and_beams_past_the_window(folder):
    harness, model = Harness(spec_of(folder, **EXACT)), reference_model(folder)
    harness.worker._fixed_cost = 1e4  # so that every draft is worth trying
    prompt = [*prompt_of(66), 7, 7, 7, 7]
    for cached in 0, 64:
        name = harness.add(
            prompt, max_tokens=30, logprobs=0, logit_bias={7: 60, 8: 59}, temperature=1, seed=1
        )
        harness.drain()
        tokens = prompt + harness.tokens(name)
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(99), tokens[1:]]
        got = [entry.logprob for output in harness.outputs[name, 0] for entry in output.logprobs]
        assert (harness.cached(name), got) == (
            cached,
            pytest.approx(expected[69:].tolist(), abs=1e-3),
        )
    assert harness.engine.counters().accepted_draft_tokens

    case = prompt, 3, 14, 1.0, [2]
    name = search(harness, *case)
    harness.drain()
    assert [harness.tokens(name, n) for n in range(3)] == expected_beams(folder, *case)


def test_the_bits_depend_on_neither_batch_nor_chunks_nor_cache(folder):
    def start(**settings):
        return Harness(spec_of(folder, dtype="bfloat16", **settings))

    alone = start(enable_prefix_caching=False, cpu_threads=1, speculative_tokens=0)
    tight = start(kv_cache_tokens=128, max_num_batched_tokens=23, cpu_threads=2)
    assert answers(tight, together=True) == answers(alone, together=False)


@pytest.mark.parametrize("name", ["granite", "gemma2"])
def test_embeddings_are_scaled_as_transformers_scales_them(tmp_path, name):
    harness, model = (
        Harness(spec_of(save_family(tmp_path, name), **EXACT)),
        reference_model(tmp_path),
    )
    vectors = torch.randn(9, 48)
    request = harness.add(vectors.numpy().tobytes(), max_tokens=1, logprobs=0)
    harness.drain()
    expected = model(inputs_embeds=vectors[None]).logits[0, -1].log_softmax(-1).max().item()
    assert harness.outputs[request, 0][0].logprobs[0].logprob == pytest.approx(expected, abs=1e-3)


def test_embeddings_are_refused_where_layers_need_token_ids(tmp_path):
    harness = Harness(spec_of(save_family(tmp_path, "gemma4_text, like E2B")))
    with pytest.raises(RequestError, match="needs token ids"):
        harness.add(bytes(4 * 48))


def test_suppressed_tokens_are_never_generated(tmp_path):
    folder, prompt = save_family(tmp_path, "gemma4_unified_text"), prompt_of(9)

    def greedy():
        harness = Harness(spec_of(folder, **EXACT))
        name = harness.add(prompt, max_tokens=6)
        harness.drain()
        return harness.tokens(name)

    edit_json(folder / "generation_config.json", suppress_tokens=greedy())
    expected = reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=6)
    assert greedy() == expected[0, 9:].tolist()


VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
IMAGES = VISION | {"image_size": 28, "patch_size": 14}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": IMAGES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text, like E2B",
        {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 8}},
    ),
    "mistral3": ("ministral3", {"vision_config": IMAGES, "image_token_index": 3}),
}


@pytest.mark.parametrize(
    ("model_type", "variant"),
    [*product(MULTIMODAL, ["as published", "with transformers' names"]), ("gemma3", "with ReLU")],
)
def test_a_multimodal_checkpoint_serves_its_language_model(tmp_path, model_type, variant):
    name, others = MULTIMODAL[model_type]
    text = SHAPE | NEWER[name] | {"model_type": name.partition(",")[0]}
    if model_type == "gemma3":  # as published. transformers' multimodal class would ignore it.
        text["final_logit_softcapping"] = None
    if is_foreign := variant == "with ReLU":
        text["hidden_activation"] = "relu"
    config = transformers.AutoConfig.for_model(model_type, text_config=dict(text), **others)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format="names" not in variant)
    edit_json(tmp_path / "config.json", text_config=text)  # as short as the published ones
    assert any("vision" in name for name in load_file(tmp_path / "model.safetensors"))
    assert bool(spec_of(tmp_path).architecture.transformers_backend) == is_foreign
    check(tmp_path, default, prompt_of(70), max_num_batched_tokens=30)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3_moe"])
def test_experts_that_transformers_saved_under_its_own_names(tmp_path, name):
    model = reference_model(save_family(tmp_path / "published", name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(
        key.endswith("experts.down_proj") for key in load_file(tmp_path / "model.safetensors")
    )
    check(tmp_path, default, prompt_of(20))


def test_gemma_3_never_has_float16_activations(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "dtype": "float16"}')
    assert spec_of(tmp_path, device="cuda").dtype == "bfloat16"
    assert spec_of(tmp_path).dtype == "float16"
    with pytest.raises(SetupError, match="gemma3_text overflows"):
        spec_of(tmp_path, device="cuda", dtype="float16")


def test_mistrals_tokenizer_files(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3", "text_config": {}}')
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(SetupError, match=r"tekken\.json is not supported"):
        Tokenizer(ModelFiles(str(tmp_path)))
    (tmp_path / "tekken.json").unlink()
    save_tokenizer(tmp_path, template=None)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "the"}')
    tokenizer = Tokenizer(ModelFiles(str(tmp_path))).hf_tokenizer
    assert tokenizer.apply_chat_template([{"role": "user"}], tokenize=False) == "the"


def test_gemma_4_may_have_keys_for_the_layers_that_share_them(tmp_path):
    path = save_family(tmp_path, "gemma4_text, like E2B") / "model.safetensors"
    unused = {"model.layers.4.self_attn.k_proj.weight": torch.ones(64, 48)}
    save_file(load_file(path) | unused, path)
    check(tmp_path, default, prompt_of(20))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 29}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}, "per_layer_input"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"head_dim": 64}}},
            "different heads",
        ),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"intermediate_size": 8}}},
            "per_layer_config.intermediate_size",
        ),
        ({"model_type": "gpt_oss", "num_experts_per_tok": 999}, "999 of 128 experts"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        ({"model_type": "gemma4"}, "no text_config"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_without_its_weights(tmp_path, config, said):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=said):
        spec_of(tmp_path)
