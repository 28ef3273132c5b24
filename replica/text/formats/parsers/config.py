"""What a parser is told about a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from replica.text.formats.reasoning import THINK, ReasoningFormat, ReasoningMode
from replica.text.formats.syntax import ToolCallFormat
from replica.text.formats.value_types import ParameterTypes


@dataclass(frozen=True)
class ParserConfig:
    """What a request's output may contain besides content."""

    reasoning: ReasoningMode = "off"
    tool_format: ToolCallFormat | None = None  # None: tool calls are not parsed
    tool_names: frozenset[str] = frozenset()
    parallel_tool_calls: bool = True
    # The content is JSON, whose strings may spell a bot_token. So calls count only at the start.
    json_content: bool = False
    kept_special_tokens: frozenset[int] = frozenset()  # tags that the detokenizer must not skip
    reasoning_format: ReasoningFormat = THINK
    constrained: bool = False  # a grammar holds, so no closing tag is missing
    parameter_types: Mapping[str, ParameterTypes] = field(default_factory=dict)  # by tool
