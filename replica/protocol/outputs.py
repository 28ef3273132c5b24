"""What an engine gives back for a request."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from replica.protocol.stats import EngineLoad

FinishReason: TypeAlias = Literal["stop", "length", "error", "grammar_error"]


class Logprobs(NamedTuple):
    """The model's own distribution at one position, before temperature, bias and penalties."""

    logprob: float
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class EngineOutput(NamedTuple):
    """What one step, or several, added to one choice of a request."""

    request_id: str
    choice: int
    tokens: Sequence[int]
    logprobs: Sequence[Logprobs]
    prompt_logprobs: Sequence[Logprobs]  # from the second prompt token on; in the first output only
    cached_tokens: int
    finish: FinishReason | None
    no_snapshot_tokens: int = 0  # cached after those, but with no recurrent state to resume from


class EngineUpdate(NamedTuple):
    """One message of a request's stream from a replica. The first means that it is accepted."""

    replica: str
    started: bool  # False while the request waits in the replica's queue
    outputs: list[EngineOutput]
    load: EngineLoad  # sent along, so that routers learn of it before the next stats
    last: bool = False  # the stream ends here, even if it has choices unfinished
    feed: str = ""  # the id of the gateway's feed, if the stream's later updates come on that


UpdateBatch: TypeAlias = dict[str, EngineUpdate]  # one message of a feed, by request id


class GatewayLoad(NamedTuple):
    """What a gateway tells the replicas, which pace its streams by it."""

    requests: int = 0  # of its clients, at all replicas
    chunk_s: float = 0.0  # its measured processor time to pass one update on to a client
