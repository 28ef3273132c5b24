"""Tiny random checkpoints and tokenizers, made and saved by transformers."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 300
BOS, EOS, TURN = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | config)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype).save_pretrained(
        folder, max_shard_size=shard
    )
    return folder


def randomize(model):
    # Left as they start, biases are 0 and norms 1, and a test could not tell if they were skipped.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name or name.endswith("scale") else 0.0, 0.2)
        if name.endswith("dt_bias"):  # so that heads remember from 3 to 150 tokens
            parameter.data += torch.linspace(-5, -1, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def save_tokenizer(folder, template=TEMPLATE, normalizer=None):
    """Like Llama 2's: ▁ for a space, one more before the text, bytes as a fallback, and a BOS."""
    pieces = ["<unk>", "<s>", "</s>", "<|turn|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the", "▁a"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_tokens(["<|turn|>"])  # a turn marker that is not flagged as special
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_model(folder, dtype=torch.float32):
    """With the eager code, which alone takes soft caps, sinks, and experts of any width."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    auto = transformers.AutoModelForCausalLM
    if model_type == "mistral3":
        auto = transformers.AutoModelForImageTextToText
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_pretrained(folder, dtype=dtype, **eager)


def reference_logits(folder, tokens, dtype=torch.float32):
    model = reference_model(folder, dtype)
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0]
