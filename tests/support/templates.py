"""TRL's chat templates, each with a small tokenizer that has its model family's added tokens.

The tokens and their flags were written from knowledge of the families, whose tokenizers cannot be
downloaded here. For the newest families they are inferred from the templates.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from tests.conftest import absent


class Family(NamedTuple):
    """Each field is tokens with spaces between them."""

    ends: str  # in generation_config.json. The first is the tokenizer's `eos_token`.
    special: str = ""  # beside those, and the BOS
    plain: str = ""  # added tokens that are not flagged as special
    bos: str = ""


def _pairs(*names):
    return " ".join(f"<{name}> </{name}>" for name in names)


def _bars(names):
    return " ".join(f"<|{name}|>" for name in names.split())


def _brackets(names):
    return " ".join(f"[{name}] [/{name}]" for name in names.split())


_CHATML = Family(_bars("im_end endoftext"), "<|im_start|>")
_THINKER = _CHATML._replace(plain=_pairs("tool_call", "tool_response", "think"))
_KEYS = _pairs("think", "tool_call", "tool_response", "arg_key", "arg_value")
_DEEPSEEK = Family(
    "<｜end▁of▁sentence｜>",
    plain="<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁sep｜> "
    + " ".join(
        f"<｜tool▁{part}▁{edge}｜>"
        for part in ("calls", "call", "outputs", "output")
        for edge in ("begin", "end")
    ),
    bos="<｜begin▁of▁sentence｜>",
)
_LFM2 = _CHATML._replace(
    plain=_bars(
        " ".join(f"tool_{p}_{e}" for p in ("list", "call", "response") for e in ("start", "end"))
    ),
    bos="<|startoftext|>",
)
# By a pattern for the start of a template's name. The first match counts.
FAMILIES = {
    "cohere": Family(
        "<|END_OF_TURN_TOKEN|>",
        plain=_bars(
            "START_OF_TURN_TOKEN USER_TOKEN CHATBOT_TOKEN SYSTEM_TOKEN START_RESPONSE END_RESPONSE"
        ),
        bos="<BOS_TOKEN>",
    ),
    "deepseek_r1_distill": _DEEPSEEK._replace(
        plain="<｜User｜> <｜Assistant｜> " + _pairs("think", "tool_call")
    ),
    "deepseekv3": _DEEPSEEK,
    "deepseekv4": _DEEPSEEK._replace(plain=f"{_DEEPSEEK.plain} <｜System｜> ｜DSML｜"),
    "gemma4|diffusion_gemma": Family(
        "<eos> <turn|> <|tool_response>",
        '<|turn> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|think|> '
        "<|channel> <channel|>",
        bos="<bos>",
    ),
    "gemma": Family("<eos> <end_of_turn>", "<start_of_turn>", bos="<bos>"),
    "glm": Family(
        _bars("endoftext user observation"), "[gMASK] <sop> <|system|> <|assistant|>", _KEYS
    ),
    "gptoss": Family(_bars("return endoftext"), _bars("start end message channel constrain call")),
    "granite": Family("<|end_of_text|>", _bars("start_of_role end_of_role tool_call")),
    "idefics|smolvlm": Family("<end_of_utterance>", "<|im_start|>"),
    "inkling": Family(
        "<|content_model_end_sampling|>",
        _bars(
            "end_message message_model message_system message_tool message_user content_text "
            "content_thinking content_xml content_invoke_tool_json"
        ),
    ),
    "laguna": Family(
        "〈|EOS|〉 </assistant>",
        plain="<assistant> " + _pairs("think", "tool_call"),
        bos="〈|EOS|〉",
    ),
    "lfm2_2_5": _LFM2._replace(plain=f"{_LFM2.plain} <think> </think>"),
    "lfm2": _LFM2,
    "llama3": Family(
        _bars("eot_id eom_id end_of_text"),
        _bars("start_header_id end_header_id python_tag"),
        bos="<|begin_of_text|>",
    ),
    "mistral_[lm]": Family(
        "</s>",
        "[TOOL_CALLS] [ARGS] [CALL_ID] "
        + _brackets("INST AVAILABLE_TOOLS TOOL_RESULTS SYSTEM_PROMPT THINK MODEL_SETTINGS"),
        bos="<s>",
    ),
    "mistral|llava": Family("</s>", bos="<s>"),
    "muse": Family("<|eot|>", _bars("start message eom"), bos="<|begin_of_text|>"),
    "olmo3_instruct": _CHATML._replace(
        ends=_bars("endoftext im_end"), plain=_pairs("functions", "function_calls")
    ),
    "olmo3_think": _CHATML._replace(ends=_bars("endoftext im_end")),
    "phi3": Family(_bars("endoftext end"), _bars("system user assistant"), bos="<s>"),
    "phi4_mini": Family(
        _bars("endoftext end"),
        _bars("system user assistant"),
        _bars("tool /tool tool_call /tool_call tool_response"),
    ),
    "phi4": _CHATML._replace(special=_bars("im_start im_sep")),
    "qwen2_5": _CHATML._replace(plain=_pairs("tool_call")),
    "qwen2|smollm2": _CHATML,
    "qwen3|nemotron": _THINKER,
    "seed": Family("<seed:eos>", "<seed:bos>", _pairs("seed:think", "seed:tool_call")),
}
# Tokens that reach across the edges of tags, as a real vocabulary's do.
_MERGES = [
    "> Ċ",
    "< /",
    "Ċ Ċ",
    '" :',
    '{ "',
    '" ,',
    '" }',
    "} }",
    "t h",
    "th e",
    "i n",
    "e r",
    "o n",
]
_FOLDER = os.environ.get("CHAT_TEMPLATES")
# Every template but the copies for training. Without TRL's package, one, whose tests skip.
NAMES = sorted(
    path.stem
    for path in Path(_FOLDER or os.devnull).glob("*.jinja")
    if "_training" not in path.stem
) or ["qwen3"]
# These take a message's content only as a list of parts, and show nothing of a string.
PARTS_ONLY = frozenset(["idefics2", "idefics3", "llava_next", "smolvlm"])
TEXT_NAMES = [name for name in NAMES if name not in PARTS_ONLY]


def published(name):
    """From the `chat_templates` folder of TRL's package."""
    return Path(_FOLDER or absent("TRL's templates"), f"{name}.jinja")


def family_of(name):
    return next(family for start, family in FAMILIES.items() if re.match(start, name))


def save_family(folder, name, template=None):
    """Save a tokenizer with TRL's template `name`, and a config.json with no weights.

    That is enough for `resolve`, and for `load_format="dummy"`. With a `template` of the caller's,
    `name` only chooses the family.
    """
    family, folder = family_of(name), Path(folder)
    merges = [tuple(merge.split()) for merge in _MERGES]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges)
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    ends = family.ends.split()
    backend.add_special_tokens([*ends, *family.bos.split(), *family.special.split()])
    backend.add_tokens([AddedToken(text, normalized=False) for text in family.plain.split()])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": family.bos or None,
            "eos_token": ends[0],
            "chat_template": template or published(name).read_text(),
        },
        "config.json": {
            "model_type": "llama",
            "vocab_size": backend.get_vocab_size(),
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "max_position_embeddings": 1 << 17,
            "eos_token_id": [*map(backend.token_to_id, ends)],
        },
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder
