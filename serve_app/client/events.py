"""A request's events, which are the same for every API. Each API's formatter translates them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from replica.protocol.outputs import Logprobs
from replica.text.output_processor import Choice
from serve_app.observability.misses.reasons import MissReason


class ChoiceDelta(NamedTuple):
    """What a choice has gained since the last event."""

    choice_index: int  # among the choices of all of the request's prompts
    prompt_index: int
    first: bool  # nothing of this choice has come before
    new: Choice  # with a `finish_reason` in its last delta
    prompt_logprobs: Sequence[Logprobs]
    cached_tokens: int = 0  # of its prompt


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Progress:
    deltas: list[ChoiceDelta]


@dataclass(frozen=True)
class Finished:
    """The last event. If the reply is not streamed it is the only one, with whole choices."""

    deltas: list[ChoiceDelta]
    usage: Usage
    cache: MissReason
