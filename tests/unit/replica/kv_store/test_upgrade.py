"""Today's engine answers from the KV that the first release with a store saved."""

import asyncio
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from replica.worker.model_runner import ModelRunner
from tests.support.engines import spec_of
from tests.support.kv_store import answer, replica

pytestmark = pytest.mark.slow
PROMPT = [7 * position % 32 for position in range(50)]
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}
WINDOWED = {"model_type": "mistral", "architectures": None, "sliding_window": 20}
WINDOWED |= {"num_key_value_heads": 2}
HYBRID = {
    "model_type": "qwen3_5_text",
    "architectures": None,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
}
STORES = {
    "saved_by_v1": CONFIG,
    "saved_with_windows": CONFIG | WINDOWED,
    "saved_with_snapshots": CONFIG | HYBRID,
}
HYBRID_SHAPES = {
    "layers.0.linear_attn.in_proj_qkv": (160, 32),
    "layers.0.linear_attn.in_proj_z": (128, 32),
    "layers.0.linear_attn.in_proj_b": (2, 32),
    "layers.0.linear_attn.in_proj_a": (2, 32),
    "layers.0.linear_attn.conv1d": (160, 1, 4),
    "layers.0.linear_attn.A_log": (2,),
    "layers.0.linear_attn.dt_bias": (2,),
    "layers.0.linear_attn.norm": (64,),
    "layers.0.linear_attn.out_proj": (32, 128),
    "layers.1.self_attn.q_proj": (64, 32),
    "layers.1.self_attn.q_norm": (16,),
    "layers.1.self_attn.k_norm": (16,),
}


def spec_on(folder, store, config):
    """Of a model that no library has written, so that its files are the same for ever."""
    matrices = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    matrices += [f"mlp.{word}_proj" for word in ("gate", "up", "down")]
    layer = dict.fromkeys(matrices, (32, 32))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (32,))
    shapes = {f"layers.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    if "layer_types" in config:
        shapes = {k: v for k, v in shapes.items() if ".0.self_attn" not in k} | HYBRID_SHAPES
    header, data = {}, b""
    for name, shape in (shapes | {"embed_tokens": (32, 32), "norm": (32,)}).items():
        numbers = len(data) + np.arange(np.prod(shape))
        values = ((numbers**2 % 251 - 125) / 256 + (len(shape) == 1)).astype("<f4").tobytes()
        key = f"model.{name}" + ".weight" * (not name.endswith(("A_log", "dt_bias")))
        if name.endswith("A_log"):  # a slow decay, so that the answer depends on the whole state
            values = np.full(shape, -4, "<f4").tobytes()
        offsets = [len(data), len(data := data + values)]
        header[key] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode().ljust(4096)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return spec_of(folder, kv_store=str(store), kv_cache_dtype="float16")


@pytest.mark.parametrize("name", STORES)
def test_an_upgrade_reuses_what_was_saved_and_it_means_the_same(tmp_path, name):
    """If nothing is reused, the fingerprint has changed, and every user's store would go cold.
    If the logprobs differ, a cached page has: raise PAGE_FORMAT, and save this store anew."""
    spec = spec_on(
        tmp_path, shutil.copytree(Path(__file__).with_name(name), tmp_path / "kv"), STORES[name]
    )

    async def main():
        async with replica(spec, ModelRunner(spec)) as engine:
            await engine.warm_up_from_store(30)
            options = {"max_tokens": 1, "temperature": 0, "logprobs": 5}
            return [(await answer(engine, PROMPT, cache_salt=s, **options))[0] for s in ("", "new")]

    stored, computed = asyncio.run(main())
    assert (stored.cached_tokens, computed.cached_tokens) == (48, 0)
    expected = computed.logprobs[0].top_logprobs
    assert stored.logprobs[0].top_logprobs == pytest.approx(expected, abs=0.01)
