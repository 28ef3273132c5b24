"""Parses generated text, as it streams, into reasoning, content and tool calls.

Whatever turns out not to be a tool call is content, so no text is lost.
"""

from itertools import groupby

from replica.text.formats.parsers.buffer import Kind, Parse, Piece, TextBuffer, words
from replica.text.formats.parsers.calls import ToolCallParser
from replica.text.formats.parsers.channels import ChannelParser
from replica.text.formats.parsers.config import ParserConfig
from replica.text.formats.reasoning import ANALYSIS

__all__ = ["Kind", "OutputParser", "ParserConfig", "Piece"]

_SLICE = 512  # characters to parse at once. Each step copies those that are left.


class OutputParser:
    """Parses one choice: first its reasoning, then its content and tool calls."""

    def __init__(self, config: ParserConfig) -> None:
        self._buffer = buffer = TextBuffer()
        self.reasoning: ReasoningParser | ChannelParser
        self.tool_calls: ToolCallParser | ChannelParser
        form = config.tool_format
        if form.channels if form else config.reasoning_format == ANALYSIS:
            self.reasoning = self.tool_calls = ChannelParser(buffer, config)
        else:
            self.reasoning = ReasoningParser(buffer, config)
            self.tool_calls = ToolCallParser(buffer, config)
        self._parsing = self._parse()

    def add(self, text: str, last: bool = False) -> list[Piece]:
        """Take more text, and return the pieces that are now certain."""
        buffer = self._buffer
        for start in range(0, len(text) or 1, _SLICE):
            buffer.text += text[start : start + _SLICE]
            buffer.ended = last and start + _SLICE >= len(text)
            next(self._parsing, None)
        pieces: list[Piece] = []
        for kind, run in groupby(buffer.pieces, lambda piece: piece.kind):
            texts = [piece.text for piece in run]
            pieces += (Piece(kind, t) for t in (texts if kind == "call" else ["".join(texts)]))
        buffer.pieces.clear()
        return pieces

    def _parse(self) -> Parse[None]:
        if self.reasoning is not self.tool_calls:
            yield from self.reasoning.parse()
        yield from self.tool_calls.parse()
        if not self.tool_calls.done:
            yield from self._buffer.emit_rest("content")


class ReasoningParser:
    """Parses the reasoning section with which an output may begin."""

    def __init__(self, buffer: TextBuffer, config: ParserConfig) -> None:
        self._buffer, self._mode, self._format = buffer, config.reasoning, config.reasoning_format
        self._calls = config.tool_format
        self.active = False  # the text so far ends inside the section

    def parse(self) -> Parse[None]:
        buffer = self._buffer
        if self._mode == "off":
            return
        if self._mode == "started" or (yield from buffer.consume(self._format.start)):
            self.active = True
            yield from buffer.skip_newlines()
            yield from self._parse_section()
            self.active = False
            yield from buffer.skip_newlines()
        yield from buffer.consume(self._format.answer)

    def _parse_section(self) -> Parse[None]:
        """Qwen3.5 may end its turn with calls, and never close the section. Those calls count."""
        buffer, end, calls = self._buffer, self._format.end, self._calls
        if not (calls and calls.bot_token):
            yield from buffer.emit_until((end,), "reasoning")
            return
        space, tag = yield from buffer.emit_until((end, calls.bot_token), "reasoning")
        if tag != calls.bot_token:
            return
        held = [space, tag]
        closed = yield from buffer.read_until((end,), held.append)
        text = "".join(held)
        ending = words(calls.call_end + calls.list_end)[-1:] or ("}",)
        if not closed and text.rstrip().endswith(ending):
            buffer.put_back(text)
        else:
            buffer.emit("reasoning", text.rstrip() if closed else text)
