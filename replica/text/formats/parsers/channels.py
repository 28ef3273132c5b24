"""Parses gpt-oss's turns: messages whose headers say if they are reasoning, content or a call."""

import re
from functools import partial

from replica.text.formats.parsers.buffer import MAX_HEADER_LENGTH, Kind, Parse, TextBuffer
from replica.text.formats.parsers.config import ParserConfig

_START, _MESSAGE, _END = "<|start|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")


class ChannelParser:
    def __init__(self, buffer: TextBuffer, config: ParserConfig) -> None:
        self._buffer, self._config = buffer, config
        self.active = False  # the text so far ends inside reasoning
        self.truncated = False  # the output ended inside a call's arguments
        self.done = False  # never: a token ends the turn after its one call

    def parse(self) -> Parse[None]:
        buffer, config = self._buffer, self._config
        header = "" if config.reasoning == "off" else (yield from self._read_header())
        while True:
            if (recipient := _RECIPIENT.search(header)) and config.tool_format:
                yield from self._parse_call(recipient[1])
            kind: Kind = "reasoning" if "analysis" in header and not recipient else "content"
            if kind == "content" and config.json_content:  # its strings may spell a tag
                return
            self.active = kind == "reasoning"
            tag = yield from buffer.read_until((_END,), partial(buffer.emit, kind))
            self.active = False
            if not tag:
                return
            header = yield from self._read_header()

    def _read_header(self) -> Parse[str]:
        """Take a message's header. Without one, the text is content."""
        buffer = self._buffer
        space = yield from buffer.skip_space()
        if (yield from buffer.peek(_START, "<|channel|>", "to=")):
            while _MESSAGE not in (text := buffer.text[:MAX_HEADER_LENGTH]):
                if len(text) == MAX_HEADER_LENGTH or buffer.ended:
                    break
                yield
            if _MESSAGE in text:
                return buffer.take(text.index(_MESSAGE) + len(_MESSAGE))
            if len(text) < MAX_HEADER_LENGTH and "<|" in text:  # `max_tokens` cut the header
                buffer.take(len(text))
                return ""
        buffer.put_back(space)
        return ""

    def _parse_call(self, name: str) -> Parse[None]:
        buffer = self._buffer
        buffer.emit("call", name)
        yield from buffer.skip_space()
        write = partial(buffer.emit, "arguments")
        if buffer.text.startswith("{"):
            self.truncated = not (yield from buffer.read_object(write))
        elif (yield from buffer.read_until((_END,), write)):  # as for its built-in tools
            buffer.put_back(_END)
