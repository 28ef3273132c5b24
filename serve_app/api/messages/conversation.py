"""Turns a Messages request's system prompt and turns into a Chat's messages."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, WithJsonSchema

from replica.text.messages import Message
from serve_app.api.cache_hints import CacheMark
from serve_app.api.messages.blocks import (
    Block,
    arguments_of,
    read_blocks,
    reasoning_of,
    refusal,
    text_of,
)
from serve_app.api.messages.tools import Toolbox
from serve_app.http import limits

# Claude Code writes this line for Anthropic's servers, and it differs in every session.
_BILLING_HEADER = "x-anthropic-billing-header:"

Content = Annotated[Any, WithJsonSchema({"type": ["string", "array", "null"]})]


class Effort(BaseModel, strict=True):
    effort: str | None = Field(default=None, max_length=32)


class Turn(BaseModel, strict=True):
    role: Literal["user", "assistant", "system"]
    content: Content = None
    # Only for a system message:
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Effort | None = None


@dataclass(slots=True)
class _Draft:
    """A Chat's message, while its blocks are read."""

    role: str
    source: int | None  # the index of its turn in the request. None: `system`
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None
    cache_seconds: float = 0
    marked: list[int] = field(default_factory=list)  # the index in `texts` of each marked block

    @property
    def is_empty(self) -> bool:
        return not (any(self.texts) or any(self.reasoning) or self.calls)

    def mark(self, block: Block) -> None:
        if "cache_control" in block.fields:
            self.cache_seconds = max(self.cache_seconds, block.cache_seconds())
            self.marked.append(len(self.texts))

    def inner_marks(self) -> list[int]:
        """Where marked blocks end in its content, if more text follows."""
        ends = [*accumulate(map(len, self.texts))]
        return [ends[n] for n in self.marked if n < len(ends) and ends[n] < ends[-1]]

    def message(self) -> Message:
        message: Message = {"role": self.role, "content": "".join(self.texts)}
        if reasoning := "".join(self.reasoning):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message


class Conversation:
    def __init__(self, system: Any, turns: list[Turn], tools: Toolbox) -> None:
        self._tools = tools
        self._drafts: list[_Draft] = []
        self._counts = Counter[str]()  # of the calls and of the results
        self._after_results = False  # a tool has answered since the assistant last spoke
        self._add_system(read_blocks(system, "system"), None)
        last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            path = f"messages[{index}].content"
            if turn.content is None and turn.role == "user":
                raise refusal(path, "is required")
            blocks = read_blocks(turn.content, path)
            if turn.role == "user":
                self._add_user(blocks, index)
            elif turn.role == "assistant":
                self._add_assistant(blocks, index)
            elif turn.clear_at != "next_user_message" or index > last_user:
                self._add_system(blocks, index)
        drafts = self._drafts
        if drafts and drafts[-1].role == "assistant" and drafts[-1].is_empty:
            drafts.pop()
        if not drafts:
            raise refusal("messages", "has no content")
        self.messages = [draft.message() for draft in drafts]
        self.sources = [draft.source for draft in drafts]
        self.marks = [
            CacheMark(i, d.cache_seconds) for i, d in enumerate(drafts) if d.cache_seconds
        ]
        self.inner_marks = [
            (index, end)
            for index, draft in enumerate(drafts)
            if draft.marked and draft.role in ("system", "user")
            for end in draft.inner_marks()
        ]
        self.is_prefilled = drafts[-1].role == "assistant"

    def _count(self, kind: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] > limits.MESSAGES:
            raise refusal("messages", f"may have {limits.MESSAGES} {kind} blocks at most")

    def _add_system(self, blocks: Iterable[Block], source: int | None) -> None:
        draft = _Draft("system", source)
        for block in blocks:
            draft.mark(block)
            if block.kind == "text":
                text = block.get("text", str)
                if text.startswith(_BILLING_HEADER):
                    text = text.partition("\n")[2].lstrip("\r\n")
                draft.texts.append(text)
            elif block.kind in ("tool_addition", "tool_removal"):
                draft.texts.append("\n" + self._tools.change(block))
            else:
                raise block.unsupported("in a system prompt")
        if not draft.is_empty:
            self._drafts.append(draft)

    def _add_user(self, blocks: Iterable[Block], source: int) -> None:
        """The turn's tool results come first, each as a message, and then the rest of it."""
        draft, others, before = _Draft("user", source), [], len(self._drafts)
        for block in blocks:
            if block.kind == "tool_result":
                self._add_result(block, source)
            else:
                others.append(block)
        for block in others:
            draft.mark(block)
            # A client may send the file that a tool has read after its result, and not in it.
            draft.texts.append(text_of(block, from_tool=self._after_results))
        if not draft.is_empty or len(self._drafts) == before:
            self._drafts.append(draft)

    def _add_result(self, result: Block, source: int) -> None:
        self._count("tool_result")
        draft = _Draft("tool", source, call_id=result.get("tool_use_id", str))
        draft.mark(result)
        if result.get("is_error", bool, False) or result.get("status", str, "") == "failed":
            draft.texts.append("Error: ")
        previous = ""
        for block in result.content():
            draft.mark(block)
            if block.kind == "tool_reference":
                text = self._tools.load(block.get("tool_name", str))
            else:
                text = text_of(block, from_tool=True)
            # MCP's tools give a list as a block for each item.
            runs_together = previous[-1:].strip() and text[:1].strip()
            draft.texts.append(f"\n{text}" if runs_together else text)
            previous = text or previous
        self._drafts.append(draft)
        self._after_results = True

    def _add_assistant(self, blocks: Iterable[Block], source: int) -> None:
        """Consecutive turns of the assistant are one."""
        self._after_results = False
        if not self._drafts or self._drafts[-1].role != "assistant":
            self._drafts.append(_Draft("assistant", source))
        draft = self._drafts[-1]
        for block in blocks:
            draft.mark(block)
            if (kind := block.kind) == "text":
                draft.texts.append(block.get("text", str))
            elif kind == "thinking":
                draft.reasoning.append(reasoning_of(block))
            elif kind == "tool_use":
                self._count(kind)
                function = {"name": block.get("name", str), "arguments": arguments_of(block)}
                draft.calls.append({"id": block.get("id", str), "function": function})
            elif kind != "redacted_thinking":  # which only its maker can read
                raise block.unsupported("in an assistant's message")
