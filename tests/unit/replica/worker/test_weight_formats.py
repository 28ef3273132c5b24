"""Checkpoints that each format's makers quantized, against the weights that they read back."""

import json
import os
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.micro import checkpoints
from benchmarks.micro.checkpoints import (
    PROJECTIONS,
    Method,
    awq,
    compressed_tensors,
    fp8,
    save_like,
    save_quantized,
)
from benchmarks.micro.quantization import packed_weights
from replica import LLM
from replica.errors import SetupError
from replica.model_config.files import ModelFiles
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.registry import load_model
from replica.worker.weights import checkpoint
from tests.conftest import absent
from tests.support.engines import logits_through_engine, prompt_of, reference_kernels, spec_of
from tests.support.families import FULL, LINEAR, save_family
from tests.support.models import REAL_MODEL, edit_json, reference_logits
from warmroute_kernels.interface import Heads
from warmroute_kernels.reference import ReferenceKernels
from warmroute_kernels.weights import QuantizedWeight

# Two ranks cut the MLP's groups of 64, and blocks of 128 do not divide it.
SHAPE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 1}
SOURCES = {
    "dense": ("qwen2", {"vocab_size": 320, "dtype": "float32"}),
    "experts": ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 64}),
    "mixtral": ("mixtral", {"num_local_experts": 2, "intermediate_size": 64}),
    "stacked": ("granitemoe", {"num_local_experts": 3, "intermediate_size": 64}),
    "gpt_oss": ("gpt_oss", {"intermediate_size": 128, "num_hidden_layers": 2}),
}


def gptq(**config):
    package = Path(os.environ.get("AUTOGPTQ_SOURCE") or absent("AutoGPTQ's source"))
    seed = config.pop("seed", lambda name: 0)

    def inputs_of(name, width):
        return torch.randn(256, width, generator=torch.Generator().manual_seed(seed(name)))

    return checkpoints.gptq(package, inputs_of, **{"group_size": 64} | config)


def altered(method, change=lambda tensors: tensors, **config):
    """As another program, or another version, writes it."""

    def quantize(name, weight):
        tensors, meant = method.quantize(name, weight)
        return change(tensors), meant

    return Method(method.config | config, quantize)


def by_name(config, methods):
    def quantize(name, weight):
        return next(m for key, m in methods.items() if key in name).quantize(name, weight)

    return Method(config, quantize)


def auto_fp8():
    def change(tensors):
        static = {"input_scale": torch.tensor(0.1), "output_scale": torch.tensor(0.2)}
        return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale_inv"]} | static

    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    return altered(fp8(None), change)._replace(config=config)


def ministral_fp8():
    static = {"activation_scale": torch.tensor(0.1)}
    return altered(fp8(None), lambda t: t | copies(static), activation_scheme="static")


def copies(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def static_fp8_with_kv_scales():
    def change(tensors):
        extra = {name: torch.ones(1) for name in ("input_scale", "k_scale", "v_scale")}
        return tensors | extra | {"weight_zero_point": torch.zeros(1).to(torch.float8_e4m3fn)}

    kv = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    return altered(compressed_tensors("FP8"), change, kv_cache_scheme=kv)


def actorder_by_group():
    """The package no longer writes it: groups were of reordered inputs, stored in their places."""
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32

    method = compressed_tensors("W4A16", group_size=32)
    method.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def quantize(name, weight):
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        (tensors, meant), places = method.quantize(name, weight[:, order]), order.argsort()
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, places]
        changes = {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": places.int() // 32}
        return tensors | changes, meant[:, places]

    return method._replace(quantize=quantize)


def mixed_precision():
    """Its targets are names that the checkpoint does not have, and fused projections differ."""
    methods = {
        "self_attn": compressed_tensors("FP8_DYNAMIC"),
        "gate_proj": compressed_tensors("W4A16_ASYM", group_size=32),
        "": compressed_tensors("W8A16", strategy="group", group_size=64),
    }
    groups = {
        f"group_{n}": method.config["config_groups"]["group_0"] | {"targets": [f"re:other{n}"]}
        for n, method in enumerate(methods.values())
    }
    config = methods[""].config | {"format": "mixed-precision", "config_groups": groups}
    return by_name(config, methods)


def gptq_v2():
    """GPTQModel adds one to each of a word's zeros."""
    return altered(
        gptq(sym=False), lambda t: t | {"qzeros": t["qzeros"] + 0x11111111}, format="gptq_v2"
    )


def gptq_v2_that_claims_v1():
    return altered(gptq(), lambda t: t | {"qzeros": t["qzeros"] + 0x11111111})


def gptq_dynamic():
    dynamic = {r"+:.*(k_proj|\.1\.down_proj)": {"bits": 8, "group_size": 32}, "-:.*lm_head": {}}
    wide, general = gptq(bits=8, group_size=32), gptq()
    methods = {"k_proj": wide, ".1.down_proj": wide, "": general}
    return by_name(general.config | {"dynamic": dynamic}, methods)


METHODS = {
    "fp8, AutoFP8's": auto_fp8,
    "fp8, Ministral's": ministral_fp8,
    "fp8, blocks": partial(fp8, (32, 64)),
    "fbgemm_fp8": lambda: compressed_tensors("FP8_DYNAMIC")._replace(
        config={"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    ),
    "FP8, static": static_fp8_with_kv_scales,
    "FP8_DYNAMIC": partial(compressed_tensors, "FP8_DYNAMIC"),
    "FP8_BLOCK": partial(compressed_tensors, "FP8_BLOCK"),
    "W8A8": partial(compressed_tensors, "W8A8"),
    "W8A8, zeros": partial(compressed_tensors, "W8A8", symmetric=False),
    "W8A16, channel": partial(compressed_tensors, "W8A16", strategy="channel", group_size=None),
    "W8A16, zeros": partial(
        compressed_tensors, "W8A16", strategy="group", group_size=64, symmetric=False
    ),
    "W4A16": partial(compressed_tensors, "W4A16", group_size=64, actorder="weight"),
    "W4A16, zeros": partial(compressed_tensors, "W4A16_ASYM", group_size=64),
    "W4A16, channel": partial(compressed_tensors, "W4A16", strategy="channel", group_size=None),
    "W4A16, actorder": actorder_by_group,
    "mixed precision": mixed_precision,
    "awq": partial(awq, 64),
    "gptq": gptq,
    "gptq, 8 bits, zeros": partial(gptq, bits=8, sym=False),
    "gptq, one group": partial(gptq, group_size=-1, sym=False, desc_act=True),
    "gptq, a short last group, desc_act": partial(gptq, group_size=128, desc_act=True),
    "gptq, static groups": partial(gptq, desc_act=True, static_groups=True),
    "gptq_v2": gptq_v2,
    "gptq_v2, symmetric and mislabelled": gptq_v2_that_claims_v1,
    "gptq, dynamic": gptq_dynamic,
}
REORDERED = "W4A16, actorder", "gptq, a short last group, desc_act"
IN_EXPERTS = "fp8, blocks", "W8A8", "W4A16, zeros", "mixed precision", "awq", "gptq, dynamic"
CASES = [("dense", name) for name in METHODS] + [("experts", name) for name in IN_EXPERTS]
CASES += [("mixtral", "fp8, AutoFP8's")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def save(kind):
        family, changes = SOURCES[kind]
        return save_family(tmp_path_factory.mktemp(kind), family, **SHAPE | changes)

    return save


@pytest.fixture(scope="module")
def models(source, tmp_path_factory):
    return cache(
        lambda kind, name: save_both(source(kind), tmp_path_factory.mktemp(kind), METHODS[name]())
    )


def save_both(source, folder, method, modules=PROJECTIONS):
    """Return the quantized model, and one with the float32 weights that it stands for."""
    weights = save_quantized(source, folder / "quantized", method, modules)
    floats = {name: tensor.float() for name, tensor in weights.items()}
    return folder / "quantized", save_like(source, folder / "plain", floats, dtype="float32")


def edit_tensors(folder, change):
    tensors = copies(load_file(folder / "model.safetensors"))
    save_file(change(tensors), folder / "model.safetensors")


def check_logits(quantized, plain, atol=1e-3):
    exact = {"cpu_compute_dtype": "float32", "kv_cache_dtype": "float32"}
    spec = spec_of(quantized, kv_cache_tokens=256, **exact)
    tokens, logits = logits_through_engine(spec, None, prompt_of(30), 2)
    assert_close(logits, reference_logits(plain, tokens), atol=atol, rtol=0)


def matrices(folder, rank=0, ranks=1, device="cpu", **settings):
    """Every matrix that a rank hands to the kernels."""
    spec, seen = spec_of(folder, tensor_parallel_size=ranks, **settings), []
    kernels = ReferenceKernels(Heads(1, 1, 32), torch.float32, torch.float32, device)
    kernels.pack = lambda matrix, bias=None: seen.append(matrix)
    load_model(spec, kernels, Shard(rank, ranks))
    return seen


def check_parts(quantized, plain, ranks=2):
    """Return how many matrices of the last rank are quantized."""
    for rank in range(ranks):
        got = matrices(quantized, rank, ranks)
        for ours, theirs in zip(got, matrices(plain, rank, ranks), strict=True):
            if isinstance(ours, QuantizedWeight):
                assert ours.group % 32 == 0 or ours.group == ours.shape[1]
                ours = ours.dequantize()
            assert_close(ours, theirs, atol=1e-6, rtol=0)
    return sum(isinstance(matrix, QuantizedWeight) for matrix in got)


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_logits_and_each_ranks_part(models, kind, name):
    quantized, plain = models(kind, name)
    check_logits(quantized, plain)
    count = check_parts(quantized, plain, ranks=1 if name in REORDERED else 2)
    assert count == {"dense": 4, "experts": 2 + 2 * 3, "mixtral": 2 + 2 * 2}[kind]


def test_transformers_loads_the_same_compressed_checkpoint(models):
    quantized, _ = models("dense", "W4A16, zeros")
    check_logits(quantized, quantized)


@pytest.mark.parametrize(
    ("name", "bits"), [("W4A16", 4 + 32 / 64), ("gptq", 4 + 16 / 64), ("fp8, blocks", 8 + 32 / 64)]
)
def test_weights_stay_packed(models, name, bits):
    quantized, plain = models("dense", name)
    tensors = load_file(plain / "model.safetensors")
    count = sum(tensor.numel() for key, tensor in tensors.items() if key.endswith("_proj.weight"))
    packed = packed_weights(LLM(quantized, device="cpu", kv_cache_tokens=64))
    assert 8 * sum(weight.panels.nbytes for weight in packed) / count == bits


@pytest.mark.parametrize(("name", "expected"), [("W8A8", True), ("W8A16, channel", False)])
def test_only_a_checkpoint_for_8_bit_activations_allows_them(models, name, expected):
    _, *layer = matrices(models("dense", name)[0])
    assert {matrix.quantize_inputs for matrix in layer} == {expected}


def test_a_quantized_head_and_router_and_an_ignored_layer(tmp_path):
    """Two ranks have unequal shares of this vocabulary."""
    folder = save_family(tmp_path / "odd", "mixtral", **SHAPE | {"vocab_size": 301})
    modules = r"lm_head|.*(\.gate|[qkv]_proj|\.w[123])$"
    both = save_both(folder, tmp_path, METHODS["W4A16, zeros"](), modules)
    check_logits(*both)
    assert check_parts(*both) == 1 + 1 + 2 * 4


@pytest.mark.parametrize(
    ("method", "modules"),
    [
        (partial(fp8, None), ".*q_proj"),
        (partial(gptq, group_size=32, desc_act=True, seed=lambda name: ord(name[-6])), ".*attn"),
    ],
    ids=["some are floats", "their orders differ"],
)
def test_projections_that_cannot_be_fused_are_kept_as_floats(source, tmp_path, method, modules):
    both = save_both(source("dense"), tmp_path, method(), modules)
    check_parts(*both, ranks=1)
    assert isinstance(matrices(both[0])[1], torch.Tensor)


@pytest.mark.parametrize("name", ["fp8, blocks", "W4A16, zeros", "FP8, static"])
def test_stacked_experts(source, tmp_path, name):
    method = METHODS[name]()

    def quantize(module, weights):
        tensors, meant = zip(*(method.quantize(module, w) for w in weights), strict=True)
        return {k: torch.stack([t[k] for t in tensors]) for k in tensors[0]}, torch.stack(meant)

    both = save_both(source("stacked"), tmp_path, method._replace(quantize=quantize), ".*_linear")
    if name != "FP8, static":  # as transformers names them

        def rename(key):
            key = key.replace("input_linear.weight", "experts.gate_up_proj")
            return key.replace("output_linear.weight", "experts.down_proj")

        edit_tensors(both[0], lambda tensors: {rename(k): t for k, t in tensors.items()})
    assert check_parts(*both) == 2 * 3


@pytest.mark.parametrize(
    ("family", "name", "modules", "count"),
    [
        ("qwen3_5_moe_text", "fp8, blocks", r".*_proj(_qkv|_z)?$", 5 + 2 * (2 + 2 * 4)),
        ("qwen3_5_moe_text", "gptq", r".*\.experts\.", 2 * 2 * 4),
        ("qwen3_next", "W4A16, zeros", r".*(_proj|_qkvz|_ba|gate)$", 5 + 2 + 2 * 4 + 2),
        ("qwen3_next", "awq", r".*(_proj|_qkvz)$", 5 + 2 + 2 * 4 + 2),
        ("qwen3_5_text", REORDERED[1], r".*_proj(_qkv|_z)?$", 5 + 2 * 2),
    ],
    ids=["Qwen's FP8", "Qwen's GPTQ", "every matrix", "awq", "desc_act"],
)
def test_hybrids(tmp_path, family, name, modules, count):
    """Gates' projections become floats, and no matrix does for being fused with them."""
    shape = SHAPE | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
    if family != "qwen3_5_text":
        shape |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    both = save_both(
        save_family(tmp_path / "a", family, **shape), tmp_path, METHODS[name](), modules
    )
    check_logits(*both)
    assert check_parts(*both, ranks=1 if name in REORDERED else 2) == count


def test_a_copy_of_tied_embeddings_is_not_kept(tmp_path):
    folder = save_family(tmp_path, "qwen2", **SHAPE | {"tie_word_embeddings": True})
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    kernels, seen = ReferenceKernels(Heads(1, 1, 32), torch.float32, torch.float32), []
    kernels.pack = lambda matrix, bias=None: seen.append(matrix)
    model = load_model(spec_of(folder), kernels, Shard())
    assert seen[0] is model._vocabulary.embed.table


def test_mxfp4(source, tmp_path):
    stored, plain = (load_file(source("gpt_oss") / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = transformers.Mxfp4Config(modules_to_not_convert=["model.layers.*.self_attn"]).to_dict()
    both = (
        save_like(source("gpt_oss"), tmp_path / "mxfp4", stored, quantization_config=config),
        save_like(source("gpt_oss"), tmp_path / "plain", plain),
    )
    check_logits(*both)
    assert check_parts(*both) == 2 * 2 * 4


def test_ministral_3_in_fp8_with_its_vision_tower(tmp_path):
    text = json.loads((save_family(tmp_path, "ministral3", **SHAPE) / "config.json").read_text())
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision, image_token_index=3
    )
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path / "whole")
    both = save_both(tmp_path / "whole", tmp_path, ministral_fp8(), ".*language_model.*_proj")
    check_logits(*both, atol=1e-5)
    assert check_parts(*both) == 4


def test_an_old_gptq_checkpoint(models, tmp_path):
    """Its config is in another file, and it has no g_idx, but a bias of zeros in every layer."""
    quantized, plain = models("dense", "gptq")
    tensors = load_file(quantized / "model.safetensors")
    for name in [name for name in tensors if name.endswith("g_idx")]:
        outputs = tensors[name.replace("g_idx", "scales")].shape[1]
        tensors.setdefault(name.replace("g_idx", "bias"), torch.zeros(outputs))
        del tensors[name]
    folder = save_like(plain, tmp_path / "old", tensors)
    (side := folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    assert check_parts(folder, plain) == 4

    fingerprint = spec_of(folder).fingerprint
    edit_json(side, checkpoint_format="gptq_v2")
    assert spec_of(folder).fingerprint != fingerprint

    edit_tensors(folder, lambda t: t | {"model.layers.0.mlp.up_proj.bias": torch.ones(192)})
    with pytest.raises(SetupError, match=r"up_proj\.bias, which is not supported"):
        matrices(folder)


@pytest.mark.parametrize(
    ("name", "change", "ranks", "said"),
    [
        ("gptq", {"bits": 8}, 1, r"qweight is torch.int32 \[8, 128\], but .* int32 of \[16, 128\]"),
        ("gptq", {"group_size": 32}, 1, r"scales is torch.float16 \[1, 128\], but"),
        ("fp8, blocks", {"weight_block_size": None}, 1, r"weight_scale_inv is .* \[4, 1\], but"),
        ("gptq", {"quant_method": "fp8"}, 1, r"no tensor .*q_proj\.weight_scale"),
        (REORDERED[1], {"desc_act": False}, 2, "down_proj has activation order"),
    ],
)
def test_tensors_that_belie_the_config(models, tmp_path, name, change, ranks, said):
    quantized, _ = models("dense", name)
    config = json.loads((quantized / "config.json").read_text())["quantization_config"]
    tensors = load_file(quantized / "model.safetensors")
    folder = save_like(quantized, tmp_path / "model", tensors, quantization_config=config | change)
    with pytest.raises(SetupError, match=said):
        matrices(folder, 0, ranks)


def test_a_file_is_opened_again_only_for_a_large_tensor(models, monkeypatch):
    both, opened, safe_open = models("experts", "awq"), [], checkpoint.safe_open
    monkeypatch.setattr(
        checkpoint, "safe_open", lambda *a, **k: opened.append(a) or safe_open(*a, **k)
    )
    monkeypatch.setattr(checkpoint, "_MIN_MAPPED_VALUES", 300 * 64)
    matrices(both[0])
    assert len(opened) == 3  # and for the embeddings and the head
    monkeypatch.setattr(checkpoint, "_MIN_MAPPED_VALUES", 0)
    check_parts(*both)


@pytest.mark.parametrize(
    "name", ["fp8, blocks", "W8A8", "W4A16, zeros", "W4A16, actorder", "gptq, dynamic"]
)
def test_dummy_weights_have_the_real_ones_form(models, name):
    folder, _ = models("dense" if name in REORDERED else "experts", name)

    def form(matrix):
        if isinstance(matrix, torch.Tensor):
            return matrix.shape
        optional = matrix.zeros is None, matrix.input_order is None
        return matrix.shape, matrix.code_type, matrix.group, matrix.quantize_inputs, optional

    real = [*map(form, matrices(folder))]
    for device in "cpu", "meta":
        assert [*map(form, matrices(folder, device=device, load_format="dummy"))] == real
    spec = spec_of(folder, load_format="dummy", kv_cache_tokens=64)
    _, logits = logits_through_engine(spec, reference_kernels(spec), prompt_of(8), 1)
    assert 0.5 < logits.std() < 2
    for matrix in matrices(folder, load_format="dummy"):
        if isinstance(matrix, QuantizedWeight):
            assert matrix.dequantize().std() * matrix.shape[1] ** 0.5 == pytest.approx(1, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FP8_BLOCK", "W4A16"])
def test_the_real_model(tmp_path, name):
    (files := ModelFiles(REAL_MODEL)).weights()
    check_logits(*save_both(files.folder, tmp_path, METHODS[name]()), atol=2e-3)


@pytest.mark.slow
def test_two_ranks_run_quantized_experts(models):
    quantized, plain = models("experts", "mixed precision")
    llm = LLM(quantized, device="cpu", tensor_parallel_size=2, kv_cache_dtype="float32")
    (answer,) = llm.generate(prompt := prompt_of(40), max_tokens=1, prompt_logprobs=0)
    expected = reference_logits(plain, prompt).log_softmax(-1)[range(39), prompt[1:]]
    assert [entry.logprob for entry in answer.prompt_logprobs] == pytest.approx(expected, abs=2e-3)
