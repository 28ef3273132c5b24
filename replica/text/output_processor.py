"""Gathers a request's outputs into choices, with their text and their stop strings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from replica.protocol.outputs import EngineOutput, FinishReason, Logprobs
from replica.protocol.requests import GenerationRequest
from replica.text.detokenizer import Detokenizer
from replica.text.output_parser import OutputParser, ParserConfig, Piece

if TYPE_CHECKING:
    from replica.text.tokenizer import Tokenizer


class ToolCall(NamedTuple):
    name: str
    arguments: str


@dataclass
class Choice:
    pieces: list[Piece] = field(default_factory=list, repr=False)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where each token's text begins
    finish_reason: FinishReason | Literal["tool_calls"] | None = None

    @property
    def text(self) -> str:
        return "".join(text for kind, text in self.pieces if kind == "content")

    @property
    def reasoning_content(self) -> str:
        return "".join(text for kind, text in self.pieces if kind == "reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls: list[list[str]] = []
        for kind, text in self.pieces:
            if kind == "call":
                calls.append([text])
            elif kind == "arguments":
                calls[-1].append(text)
        return [ToolCall(name, "".join(arguments)) for name, *arguments in calls]


class OutputProcessor:
    def __init__(
        self,
        request: GenerationRequest,
        tokenizer: "Tokenizer | None",
        *,
        opens_text: bool = False,
        parser_config: ParserConfig | None = None,
    ) -> None:
        """`opens_text`: the answer is a text of its own, as in chat, and not a continuation."""
        self.request = request
        self.choices = [Choice() for _ in request.outputs]
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.reasoning_tokens = 0
        self._cached_tokens: dict[int, int] = {}
        shown = parser_config.shown if parser_config else ()
        stops = request.sampling.stop
        self._texts = [
            tokenizer and Detokenizer(tokenizer, stops, opens_text=opens_text, shown=shown)
            for _ in self.choices
        ]
        self._readers = [parser_config and OutputParser(parser_config) for _ in self.choices]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        """What other requests left in the cache. Choices that reuse each other do not count."""
        return min(self._cached_tokens.values(), default=0)

    def add(self, output: EngineOutput) -> bool:
        """Take an output. Return whether its text has ended a choice that the engine continues."""
        index = output.choice
        choice, text, reader = self.choices[index], self._texts[index], self._readers[index]
        if choice.finish_reason:
            return False
        self._cached_tokens.setdefault(index, output.cached_tokens)
        self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        sampling, finish = self.request.sampling, output.finish
        for at, token in enumerate(output.tokens):
            choice.token_ids.append(token)
            choice.logprobs += output.logprobs[at : at + 1]
            choice.text_offsets.append(text.length if text else 0)
            if text and token not in sampling.stop_token_ids:
                self._write(index, text.add(token, len(choice.token_ids) > sampling.min_tokens))
                self.reasoning_tokens += bool(reader and reader.thinking)
                if text.stopped or (reader and reader.done):
                    finish = "stop"
                    break
        if text and finish:
            self._write(index, text.finish(), last=True)
        called = finish == "stop" and reader and not reader.cut_short and choice.tool_calls
        choice.finish_reason = "tool_calls" if called else finish
        return finish is not None and output.finish is None

    def remainder(self, request_id: str) -> GenerationRequest:
        """The request that carries on from here, on any replica."""
        unfinished = {
            index: list(choice.token_ids)
            for index, choice in enumerate(self.choices)
            if not choice.finish_reason
        }
        sampling = self.request.sampling._replace(stop=())  # an engine sees no text
        return replace(self.request, id=request_id, outputs=unfinished, sampling=sampling)

    def _write(self, index: int, text: str, last: bool = False) -> None:
        if reader := self._readers[index]:
            self.choices[index].pieces += reader.add(text, last)
        elif text:
            self.choices[index].pieces.append(Piece("content", text))
