"""Collects a request's engine outputs into choices: detokenized, parsed and cut at stops."""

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
    """One of a request's `n` completions."""

    pieces: list[Piece] = field(default_factory=list, repr=False)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where each token's text begins
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_string: str = field(default="", repr=False)  # if one ended it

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
    """The state of one request's output. Without a tokenizer, choices have only token ids."""

    def __init__(
        self,
        request: GenerationRequest,
        tokenizer: "Tokenizer | None",
        *,
        opens_text: bool = False,
        parser_config: ParserConfig | None = None,
    ) -> None:
        """`opens_text`: the output is a new text, as in chat, and does not continue the prompt."""
        self.request = request
        self.choices = [Choice() for _ in request.outputs]
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.reasoning_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # by choice
        kept = parser_config.kept_special_tokens if parser_config else ()
        stops = request.sampling.stop
        self._detokenizers = [
            tokenizer
            and Detokenizer(tokenizer, stops, opens_text=opens_text, kept_special_tokens=kept)
            for _ in self.choices
        ]
        self._parsers = [parser_config and OutputParser(parser_config) for _ in self.choices]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def awaits_prompt_logprobs(self) -> bool:
        """They come with choice 0, which the others may overtake if their prompt is cached."""
        first = self.choices[0]
        wanted = self.request.sampling.prompt_logprobs is not None
        return wanted and not (first.token_ids or first.finish_reason)

    @property
    def num_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens found in the prefix cache, not counting reuse between its own choices."""
        return min(self._cached_tokens.values(), default=0)

    def add(self, output: EngineOutput) -> bool:
        """Process an output. Return True if the text has ended a choice that the engine runs.

        That happens at a stop string or after the only tool call
        allowed. The engine sees no text, so it would go on generating.
        """
        index = output.choice
        choice = self.choices[index]
        detokenizer, parser = self._detokenizers[index], self._parsers[index]
        if choice.finish_reason:
            return False
        self._cached_tokens.setdefault(index, output.cached_tokens)
        self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        sampling = self.request.sampling
        finish = "error" if output.finish == "grammar_error" else output.finish
        before, texts = len(choice.token_ids), []
        for token in output.tokens:
            choice.token_ids.append(token)
            choice.text_offsets.append(detokenizer.length if detokenizer else 0)
            if detokenizer and token not in sampling.stop_token_ids:
                may_stop = len(choice.token_ids) > sampling.min_tokens
                text = detokenizer.add(token, may_stop)
                if parser:
                    choice.pieces += parser.add(text)
                    self.reasoning_tokens += parser.reasoning.active
                else:
                    texts.append(text)
                if detokenizer.stopped_by or (parser and parser.tool_calls.done):
                    finish, choice.stop_string = "stop", detokenizer.stopped_by
                    break
        choice.logprobs += output.logprobs[: len(choice.token_ids) - before]
        if text := "".join(texts):
            self._append_text(index, text)
        if detokenizer and finish:
            self._append_text(index, detokenizer.finish(), last=True)
        calls_complete = parser and not parser.tool_calls.truncated
        called = finish == "stop" and calls_complete and choice.tool_calls
        choice.finish_reason = "tool_calls" if called else finish
        return finish is not None and output.finish is None

    def remaining_request(self, request_id: str) -> GenerationRequest:
        """What to send an engine: the whole request at first, and later its unfinished choices."""
        unfinished = {
            index: list(choice.token_ids)
            for index, choice in enumerate(self.choices)
            if not choice.finish_reason
        }
        sampling = self.request.sampling._replace(stop=())  # an engine sees no text
        return replace(self.request, id=request_id, outputs=unfinished, sampling=sampling)

    def _append_text(self, index: int, text: str, last: bool = False) -> None:
        if parser := self._parsers[index]:
            self.choices[index].pieces += parser.add(text, last)
        elif text:
            self.choices[index].pieces.append(Piece("content", text))
