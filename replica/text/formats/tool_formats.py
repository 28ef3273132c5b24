"""Each model family's tool-call format."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

from dataclasses import replace
from typing import Any

from replica.text.formats.syntax import Literals, Parameters, ToolCallFormat


def _with_variant(tool_format: ToolCallFormat, **changes: Any) -> ToolCallFormat:
    return replace(tool_format, variant=replace(tool_format, **changes))


# Arguments in JSON.

HERMES = ToolCallFormat(
    name="Hermes",
    bot_token="<tool_call>",
    name_prefix='\n{"name": "',
    call_end="}\n</tool_call>",
    separator="\n<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
)
# For templates with no known format: a system prompt describes the tools and asks for this one.
GENERIC = replace(HERMES, name="generic")
LLAMA3 = ToolCallFormat(name="Llama 3", bot_token="", arguments_prefix='", "parameters": ')
_LIST = ToolCallFormat(name="", bot_token="", list_start="[", separator=", ", list_end="]")
MISTRAL_LIST = replace(
    _LIST, name="Mistral", bot_token="[TOOL_CALLS]", tags=("[TOOL_CALLS]",), short_ids=True
)
MISTRAL_ARGS = ToolCallFormat(
    name="Mistral",
    bot_token="[TOOL_CALLS]",
    name_prefix="",
    arguments_prefix="[ARGS]",
    call_end="",
    separator="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
GRANITE = _with_variant(
    replace(_LIST, name="Granite", bot_token="<|tool_call|>", tags=("<|tool_call|>",)),
    bot_token="<tool_call>",  # Granite 3.1 spells this out, whatever its prompt asks for
)
PHI4_MINI = _with_variant(
    replace(
        _LIST,
        name="Phi-4-mini",
        bot_token="<|tool_call|>",
        list_end="]<|/tool_call|>",
        tags=("<|tool_call|>", "<|/tool_call|>"),
    ),
    list_start="",
    call_end="}<|/tool_call|>",
    separator="<|tool_call|>",
    list_end="",
)
_CALLS, _END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _END_CALL, _SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
DEEPSEEK_V3_1 = ToolCallFormat(
    name="DeepSeek V3.1",
    bot_token=_CALLS,
    name_prefix=_CALL,
    arguments_prefix=_SEP,
    call_end=_END_CALL,
    separator="",
    list_end=_END_CALLS,
    tags=(_CALLS, _END_CALLS, _CALL, _END_CALL, _SEP),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="DeepSeek V3",
    name_prefix=f"{_CALL}function{_SEP}",
    arguments_prefix="\n```json\n",
    call_end=f"\n```{_END_CALL}",
    separator="\n",
)
GPT_OSS = _with_variant(
    ToolCallFormat(
        name="gpt-oss",
        bot_token=" to=functions.",
        name_prefix="",
        arguments_prefix="<|channel|>commentary json<|message|>",
        call_end="",
        turn_end="<|call|>",
        tags=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        channels=True,
    ),
    bot_token="<|channel|>commentary to=functions.",
    arguments_prefix=" <|constrain|>json<|message|>",
)

# Arguments as keys and values between tags.


def _xml(name: str, tag: str, padding: str) -> ToolCallFormat:
    tool_format = ToolCallFormat(
        name=name,
        bot_token=f"<{tag}>",
        name_prefix="\n<function=",
        arguments_prefix=">\n",
        syntax=Parameters(
            key_start="<parameter=", key_end=">", padding=padding, value_end="</parameter>"
        ),
        call_end=f"</function>\n</{tag}>",
        separator=f"\n<{tag}>",
        tags=(f"<{tag}>", f"</{tag}>"),
    )
    # Qwen3-Coder often leaves out the opening tag.
    separator = f"\n<{tag}>\n<function="
    return _with_variant(tool_format, bot_token="<function=", name_prefix="", separator=separator)


def _glm(space: str) -> ToolCallFormat:
    return ToolCallFormat(
        name="GLM",
        bot_token="<tool_call>",
        name_prefix="",
        arguments_prefix=space,
        syntax=Parameters(
            key_start="<arg_key>",
            key_end=f"</arg_key>{space}<arg_value>",
            value_end="</arg_value>",
            after=space,
        ),
        call_end="</tool_call>",
        separator=f"{space}<tool_call>",
        tags=(*HERMES.tags, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        turn_end="<|observation|>",
    )


def _dsml(mark: str, calls: str) -> ToolCallFormat:
    return ToolCallFormat(
        name="DeepSeek DSML",
        bot_token=f"<{mark}{calls}>",
        name_prefix=f'\n<{mark}invoke name="',
        arguments_prefix='">\n',
        syntax=Parameters(
            key_start=f'<{mark}parameter name="',
            key_end='" string="true">',
            json_key_end='" string="false">',
            value_end=f"</{mark}parameter>",
        ),
        call_end=f"</{mark}invoke>",
        separator="",
        list_end=f"\n</{mark}{calls}>",
        tags=(mark.strip(),),
    )


QWEN3_CODER = _xml("Qwen3-Coder", "tool_call", "\n")
SEED_OSS = _xml("Seed-OSS", "seed:tool_call", "")
GLM_4_5, GLM_4_7 = _glm("\n"), _glm("")
DEEPSEEK_V3_2 = _dsml("｜DSML｜", "function_calls")
DEEPSEEK_V4, DEEPSEEK_V4_1 = _dsml("｜DSML｜", "tool_calls"), _dsml("｜DSML｜ ", "calls")

# Arguments as literals.

GEMMA4 = ToolCallFormat(
    name="Gemma 4",
    bot_token="<|tool_call>",
    name_prefix="call:",
    arguments_prefix="",
    syntax=Literals(start="{", assign=":", comma=",", end="}", quote='<|"|>'),
    call_end="<tool_call|>",
    separator="<|tool_call>",
    tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
    turn_end="<|tool_response>",
)
OLMO3 = ToolCallFormat(
    name="OLMo 3",
    bot_token="<function_calls>",
    name_prefix="",
    arguments_prefix="",
    syntax=Literals(start="(", assign="=", comma=", ", end=")"),
    call_end="",
    separator="\n",
    list_end="</function_calls>",
    tags=("<function_calls>", "</function_calls>"),
)
LFM2 = replace(
    OLMO3,
    name="LFM2",
    bot_token="<|tool_call_start|>",
    list_start="[",
    separator=", ",
    list_end="]<|tool_call_end|>",
    tags=("<|tool_call_start|>", "<|tool_call_end|>"),
)

# The first whose header a template writes is that template's.
TOOL_FORMATS = (
    *(HERMES, MISTRAL_LIST, replace(MISTRAL_LIST, list_start=" ["), MISTRAL_ARGS, LLAMA3),
    *(PHI4_MINI, GRANITE, DEEPSEEK_V3, DEEPSEEK_V3_1, GPT_OSS, QWEN3_CODER, SEED_OSS),
    *(GLM_4_5, GLM_4_7, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1, GEMMA4, OLMO3, LFM2),
)
# These families have templates that ignore `tool_calls`. Their tags give them away.
KNOWN_BY_TAGS = PHI4_MINI, GRANITE, DEEPSEEK_V3, OLMO3, LFM2
