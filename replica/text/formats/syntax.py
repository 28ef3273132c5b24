"""Describes how a model writes tool calls. Parsers and grammars are made from the same fields."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Arguments as keys and values between tags. A string is bare, and any other value is JSON.

    Each is `key_start KEY key_end padding VALUE padding value_end after`.
    """

    key_start: str
    key_end: str
    value_end: str
    padding: str = ""
    after: str = "\n"
    json_key_end: str = ""  # before a value that is no string. Empty: only the schema tells.


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments as in a programming language: `start KEY assign VALUE (comma ...)* end`."""

    start: str
    assign: str
    comma: str
    end: str
    # Around a string, which then has no escapes. Nested objects are written like the arguments,
    # with sorted keys. Empty: values are JSON's or Python's.
    quote: str = ""


Syntax: TypeAlias = Parameters | Literals | None  # None: a JSON object
JSON_NAME_PREFIX = '{"name": "'


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The literal text with which a model family writes tool calls.

    A turn's calls are `bot_token list_start CALL (separator CALL)* list_end`, and each CALL is
    `name_prefix NAME arguments_prefix ARGUMENTS call_end`.
    """

    name: str
    bot_token: str  # "beginning of tool calls"; empty if the format has none
    list_start: str = ""
    name_prefix: str = JSON_NAME_PREFIX
    arguments_prefix: str = '", "arguments": '
    syntax: Syntax = None  # of ARGUMENTS
    call_end: str = "}"
    separator: str | None = None  # None: a turn has only one call
    list_end: str = ""
    tags: tuple[str, ...] = ()  # the parts that a vocabulary may have as single tokens
    turn_end: str = ""  # a token after the calls, which a checkpoint may not list as an end token
    variant: "ToolCallFormat | None" = None  # what models write that their template does not
    short_ids: bool = False  # the template requires call ids of nine letters or digits
    channels: bool = False  # a turn is several messages, each with a header

    @property
    def parallel(self) -> bool:
        return self.separator is not None

    @property
    def is_json(self) -> bool:
        """Whether a call is one JSON object, with its name inside."""
        return self.name_prefix.endswith(JSON_NAME_PREFIX)

    @property
    def spellings(self) -> tuple["ToolCallFormat", ...]:
        return (self, self.variant) if self.variant else (self,)

    def header(self, name: str) -> str:
        """The text before the arguments of a turn's first call."""
        return self.bot_token + self.list_start + self.name_prefix + name + self.arguments_prefix
