"""A real checkpoint whose weights are set by hand, so that it recites a script at any temperature.

    save_scripted_model(folder, {"": "Hello.", "weather": "<tool_call>…", "Sunny": "It is sunny."})

The answer is that of the script's last trigger that is anywhere in the prompt, and "" is in all of
them. Each trigger becomes one token, so choose words that the answers do not hold. The answers are
in the ordinary tokens of SmolLM2's vocabulary.

It is a Qwen2 of two layers, and every number in its residual stream is written in bits of ±1:
1. In a sliding window, each head copies the token at one offset before the current one.
2. One head finds the last trigger. The MLP has a neuron for each place in each answer, which fires
   on that trigger and those tokens, and writes the token that comes next.
"""

import itertools
import math
from collections import Counter

import tokenizers
import torch
import transformers

from tests.support.models import REAL_MODEL

# ChatML that keeps reasoning. It knows no tools, so they get the generic format.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BITS = 16  # of a token's id, and the size of a head
# The residual stream's fields. The tokens at each offset follow, from offset 0.
CONSTANT, RANK, RANK_BITS, TRIGGER, NEXT, HISTORY = 0, 1, BITS, 2 * BITS, 3 * BITS, 4 * BITS
LARGE = 1000.0  # the constant, which so outweighs the rest that RMSNorm changes nothing
SHARP = 25.0  # the logits by which a right choice wins
MAX_OFFSET = 128  # RoPE's first two frequencies tell no more positions apart
GENERATION_PROMPT = 6  # the last tokens of a prompt, which are the template's
ROPE_THETA = 1e12  # a head's first pair turns by a radian at each token, and its last not at all


def save_scripted_model(folder, script, template=TEMPLATE, tags=(), context=65536):
    """`script` maps a trigger to its answer. `tags`, such as `<think>`, become single tokens."""
    script = {"": ""} | script
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    triggers = list(script)[1:]
    tokenizer.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in (*tags, *triggers)])
    tokenizer.chat_template, tokenizer.model_max_length = template, context
    tokenizer.save_pretrained(folder)
    # transformers chooses how to split text by the model's type.
    transformers.Qwen2Config().save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    end = tokenizer.eos_token_id
    answers = [[*tokenizer.encode(text, add_special_tokens=False), end] for text in script.values()]
    turn = [{"role": "user", "content": "?"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    offsets = _telling_offsets(answers, prompt[-GENERATION_PROMPT:])
    config = transformers.Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=HISTORY + BITS * len(offsets),
        intermediate_size=sum(map(len, answers)),
        num_hidden_layers=2,
        num_attention_heads=len(offsets) - 1,
        num_key_value_heads=1,
        head_dim=BITS,
        use_sliding_window=True,
        sliding_window=offsets[-1] + 1,
        layer_types=["sliding_attention", "full_attention"],
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
        eos_token_id=end,
    )
    model = transformers.Qwen2ForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_(LARGE / math.sqrt(config.hidden_size) if "norm" in name else 0.0)
    first, second = model.model.layers
    _embed(model, tokenizer.convert_tokens_to_ids(triggers))
    _copy_history(first.self_attn, offsets)
    _find_trigger(second.self_attn)
    _recite(second.mlp, answers, offsets)
    model.save_pretrained(folder)
    return folder


def _telling_offsets(answers, generation_prompt):
    """A few offsets back from the current token that tell every two places in an answer apart."""

    def differences(answer, early, late):
        early_past = (generation_prompt + answer[:early])[::-1]
        late_past = answer[:late][::-1][:MAX_OFFSET]
        return {k for k, token in enumerate(late_past) if [token] != early_past[k : k + 1]}

    pairs = [
        differences(answer, early, late)
        for answer in answers
        for early, late in itertools.combinations(range(len(answer)), 2)
    ]
    assert all(pairs), "an answer repeats itself at length, or begins as the prompt ends"
    offsets = {0, 1}
    while pairs := [pair for pair in pairs if not pair & offsets]:
        counts = Counter(itertools.chain(*pairs))
        offsets.add(max(sorted(counts), key=counts.get))
    return sorted(offsets)


def _bits(numbers):
    return (torch.as_tensor(numbers)[..., None] >> torch.arange(BITS) & 1) * 2.0 - 1.0


def _field(start, index=0):
    return slice(start + BITS * index, start + BITS * (index + 1))


def _embed(model, triggers):
    embeddings = model.model.embed_tokens.weight
    tokens = torch.arange(len(embeddings))
    ranks = torch.zeros_like(tokens)
    ranks[triggers] = torch.arange(1, len(triggers) + 1)
    embeddings[:, CONSTANT] = LARGE
    embeddings[:, RANK] = ranks / LARGE
    embeddings[:, _field(RANK_BITS)] = _bits(ranks)
    embeddings[:, _field(HISTORY)] = _bits(tokens)
    model.lm_head.weight[:, _field(NEXT)] = SHARP * _bits(tokens)


def _copy_history(attention, offsets):
    """Keys are constant, and each query is turned so that RoPE aligns the two at its offset."""
    half = BITS // 2
    frequencies = ROPE_THETA ** -(torch.arange(2) / half)
    attention.k_proj.bias[:2] = 1.0
    attention.v_proj.weight[:, _field(HISTORY)] = torch.eye(BITS)
    for head, offset in enumerate(offsets[1:]):
        query = attention.q_proj.bias[_field(0, head)]
        query[:2] = 100 * SHARP * torch.cos(offset * frequencies)
        query[half : half + 2] = -100 * SHARP * torch.sin(offset * frequencies)
        attention.o_proj.weight[_field(HISTORY, head + 1), _field(0, head)] = torch.eye(BITS)


def _find_trigger(attention):
    attention.q_proj.bias[BITS - 1] = SHARP * math.sqrt(BITS)
    attention.k_proj.weight[BITS - 1, RANK] = LARGE
    attention.v_proj.weight[:, _field(RANK_BITS)] = torch.eye(BITS)
    attention.o_proj.weight[_field(TRIGGER), _field(0)] = torch.eye(BITS)


def _recite(mlp, answers, offsets):
    places = ((rank, place) for rank, answer in enumerate(answers) for place in range(len(answer)))
    for neuron, (rank, place) in enumerate(places):
        past = [answers[rank][place - 1 - offset] for offset in offsets if offset < place]
        gate = mlp.gate_proj.weight[neuron]
        gate[_field(TRIGGER)] = SHARP * _bits(rank)
        for index, token in enumerate(past):
            gate[_field(HISTORY, index)] = SHARP * _bits(token)
        # One wrong bit takes the gate from SHARP to -SHARP.
        gate[CONSTANT] = SHARP * (1 - BITS * (1 + len(past))) / LARGE
        # An answer's first places know little of the past, and fire later too. The longest wins.
        mlp.up_proj.weight[neuron, CONSTANT] = 3.0 ** len(past) / SHARP / LARGE
        mlp.down_proj.weight[_field(NEXT), neuron] = _bits(answers[rank][place])
