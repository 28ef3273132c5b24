"""Reading `lora_modules`: names, digests, and what is refused."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from replica.errors import SetupError
from replica.input_processor import make_request
from replica.protocol.namespace import CacheNamespace
from tests.support.adapters import make_adapter
from tests.support.engines import prompt_of, spec_of
from tests.support.models import edit_json, save_model
from tests.unit.replica.model_config.test_hub import hub, published  # noqa: F401

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUFFIXES = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("adapter"), 0)


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def test_every_form_names_an_adapter_and_equal_contents_share_a_digest(
    base, original, adapter, monkeypatch
):
    monkeypatch.chdir(adapter.parent)
    edit_json(adapter / CONFIG, lora_dropout=0.3, base_model_name_or_path="other", future_key=None)
    as_json = json.dumps({"name": "b=c", "path": "adapter", "base_model_name": "x"})
    spec = spec_of(base, lora_modules=[f"a={original}", "adapter", as_json])
    places = [(adapter.name, adapter.source) for adapter in spec.adapters]
    assert places == [("a", str(original)), ("adapter", str(adapter)), ("b=c", str(adapter))]
    assert len({adapter.digest for adapter in spec.adapters}) == 1
    plain = spec_of(base)
    assert spec.fingerprint == plain.fingerprint
    assert spec.tokenizer_fingerprint == plain.tokenizer_fingerprint


def test_a_retrained_or_rescaled_adapter_shares_no_block_hash(base, adapter):
    def hashes():
        spec = spec_of(base, lora_modules=[f"a={adapter}"])
        namespace = CacheNamespace(adapter=spec.adapters[0].digest)
        return make_request(spec, "", prompt_of(32), {}, namespace=namespace).hashes

    seen = make_request(spec_of(base), "", prompt_of(32), {}).hashes + hashes()
    make_adapter(base, adapter, seed=1)
    for change in {}, {"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"up_proj": 1}}:
        edit_json(adapter / CONFIG, **change)
        seen += hashes()
    assert len(set(seen)) == len(seen) == 12


def test_a_hub_adapter_is_pinned_to_its_commit(base, original, hub):  # noqa: F811
    hub.repos["org/lora"], commit = original, hub.commit
    bare, named, local = spec_of(
        base, lora_modules=["org/lora", "a=org/lora", str(original)]
    ).adapters
    assert (bare.name, bare.source, bare.revision) == ("org/lora", "org/lora", commit)
    assert bare.digest == named.digest == local.digest
    shutil.rmtree(hub.cache)  # as on another node
    assert bare.weights().parent.name == commit
    assert bare.weights().read_bytes() == (original / WEIGHTS).read_bytes()


def test_adapters_are_read_without_torch(base, adapter):
    save_file({k: t.bfloat16() for k, t in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS)
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from replica.model_config.adapters import resolve_adapters\n"
        "print(resolve_adapters(sys.argv[1:], [])[0].digest, end='')"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, adapter], text=True)
    assert printed == spec_of(base, lora_modules=[str(adapter)]).adapters[0].digest


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        (["a=@", "a=@"], "'a' is also the name of another adapter"),
        (["alias=@"], "'alias' is also the name of the model"),
        (["=@"], "must be NAME=PATH"),
        (["a="], "must be NAME=PATH"),
        (['{"name": "a"}'], "must be NAME=PATH"),
        (['{"name": "a",'], "not valid JSON"),
        (["a=@/missing"], "neither a folder nor a hub name"),
        (["a=@/.."], "has no adapter_config.json"),
    ],
)
def test_a_bad_entry_is_refused(base, adapter, entries, said):
    entries = [entry.replace("@", str(adapter)) for entry in entries]
    with pytest.raises(SetupError, match=said):
        spec_of(base, served_model_name=["model", "alias"], lora_modules=entries)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"target_parameters": ["experts.down_proj"]}, "experts"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_a_future_variant": True}, "use_a_future_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model's weights"),
        ({"r": 8}, "rank 4, but adapter_config.json gives it r = 8"),
        ({"lora_alpha": "8"}, "not a number"),
        ({"rank_pattern": {"(": 1}}, "not valid"),
        ({"target_modules": ["q_proj"]}, "down_proj has weights, but .* does not target it"),
        ({"exclude_modules": ".*k_proj"}, "k_proj has weights"),
        ({"target_modules": SUFFIXES, "layers_to_transform": 0}, r"layers\.1\..* has weights"),
    ],
    ids=str,
)
def test_a_config_that_would_not_be_applied_exactly_is_refused(base, adapter, change, said):
    edit_json(adapter / CONFIG, **change)
    with pytest.raises(SetupError, match=f"the adapter 'a': .*{said}"):
        spec_of(base, lora_modules=[f"a={adapter}"])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embeddings"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"bias": "all"}, "trained bias"),
    ],
    ids=str,
)
def test_what_peft_saves_beside_lora_is_refused(tmp_path, config, said):
    make_adapter(save_model(tmp_path, mlp_bias=True), tmp_path / "a", 0, **config)
    with pytest.raises(SetupError, match=said):
        spec_of(tmp_path, lora_modules=[str(tmp_path / "a")])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, "only one of"),
        ({f"{Q_PROJ}.lora_B.weight": torch.ones(96, 4, dtype=torch.int8)}, "is I8"),
        ({f"{Q_PROJ}.base_layer.weight": torch.ones(1)}, "neither a lora_A nor"),
        ({"model.layers.0.mlp.experts.0.up_proj.lora_A.weight": torch.ones(4, 48)}, "on experts"),
    ],
)
def test_a_tensor_that_is_missing_or_left_over_is_refused(base, adapter, change, said):
    tensors = load_file(adapter / WEIGHTS) | change
    save_file({name: t for name, t in tensors.items() if t is not None}, adapter / WEIGHTS)
    with pytest.raises(SetupError, match=said):
        spec_of(base, lora_modules=[str(adapter)])


def test_half_a_file_and_a_pickle_are_refused(base, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(SetupError, match="is damaged"):
        spec_of(base, lora_modules=[str(adapter)])
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(SetupError, match="is a pickle"):
        spec_of(base, lora_modules=[str(adapter)])
