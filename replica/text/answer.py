"""Gathers a request's outputs into choices, with their text and their stop strings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from replica.protocol import Finish, Logprobs, Output, Request
from replica.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from replica.text.tokenizer import Tokenizer


@dataclass
class Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where each token's text begins
    finish_reason: Finish | None = None


class Answer:
    def __init__(
        self,
        request: Request,
        tokenizer: "Tokenizer | None",
        stops: Sequence[str] = (),
        *,
        opens_text: bool = False,
    ) -> None:
        """`opens_text`: the answer is a text of its own, as in chat, and not a continuation."""
        self.request = request
        self.choices = [Choice() for _ in request.outputs]
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self._cached_tokens: dict[int, int] = {}
        self._texts = [
            tokenizer and Detokenizer(tokenizer, stops, opens_text=opens_text) for _ in self.choices
        ]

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

    def add(self, output: Output) -> bool:
        """Take an output. Return whether a stop string ended a choice that the engine continues."""
        choice, text = self.choices[output.choice], self._texts[output.choice]
        if choice.finish_reason:
            return False
        self._cached_tokens.setdefault(output.choice, output.cached_tokens)
        self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        sampling = self.request.sampling
        for index, token in enumerate(output.tokens):
            choice.token_ids.append(token)
            choice.logprobs += output.logprobs[index : index + 1]
            choice.text_offsets.append(text.length if text else 0)
            if text and token not in sampling.stop_token_ids:
                choice.text += text.add(token, len(choice.token_ids) > sampling.min_tokens)
                if text.stopped:
                    choice.finish_reason = "stop"
                    return output.finish is None
        choice.finish_reason = output.finish
        if text and output.finish:
            choice.text += text.finish()
        return False

    def remainder(self, request_id: str) -> Request:
        """The request that carries on from here, on any replica."""
        unfinished = {
            index: list(choice.token_ids)
            for index, choice in enumerate(self.choices)
            if not choice.finish_reason
        }
        return replace(self.request, id=request_id, outputs=unfinished)
