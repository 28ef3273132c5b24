"""One request's outputs that are yet to be sent."""

import asyncio
import time

from replica.protocol.outputs import EngineOutput, Logprobs
from replica.protocol.requests import GenerationRequest

# A message ends once it has this many tokens and logprobs. Each takes 14 bytes at most, and by
# default gRPC refuses a message over 4 MB.
MESSAGE_ENTRIES = 100_000
_OUTPUT_TOKENS = 1000  # merged into one output, which a message never splits
_OUTPUT_ENTRIES = 10  # what an output takes beside its tokens


class OutputBuffer:
    def __init__(self, request: GenerationRequest) -> None:
        self.request, self.parent = request, request.parent_id or request.id
        self.outputs: list[EngineOutput] = []
        self.started = False
        self.on_feed = False  # its updates have left the request's own call for the feed
        self.ready = asyncio.Event()  # wakes its own call
        self.sent_at = time.monotonic()  # its last update
        self._unfinished, self._unbegun = set(request.outputs), True
        self._growing: dict[int, tuple[list[int], list[Logprobs]]] = {}  # by choice
        logprobs = request.sampling.logprobs
        self._token_entries = 1 if logprobs is None else 4 + logprobs

    @property
    def is_done(self) -> bool:
        return not (self._unfinished or self.outputs)

    @property
    def may_share(self) -> bool:
        """False if its own call must see its outputs, or one of them may be too large to share."""
        request, sampling = self.request, self.request.sampling
        large = sampling.prompt_logprobs is not None or sampling.use_beam_search
        return not (large or request.suspect)

    def add(self, output: EngineOutput) -> bool:
        """Merge an output into its choice's last one. Return True if it must leave at once.

        An object for each step would cost the garbage collector, and Ray, far more.
        """
        if not self._unfinished:  # abandoned, and about to be aborted
            return False
        if output.finish:
            self._unfinished.discard(output.choice)
            self.outputs.append(output)
            return True
        growing = self._growing.get(output.choice)
        if growing and len(growing[0]) < _OUTPUT_TOKENS:
            growing[0].extend(output.tokens)
            growing[1].extend(output.logprobs)
            return False
        tokens, logprobs = self._growing[output.choice] = [*output.tokens], [*output.logprobs]
        self.outputs.append(output._replace(tokens=tokens, logprobs=logprobs))
        is_first, self._unbegun = self._unbegun, False
        return is_first

    def take(self, room: int) -> tuple[list[EngineOutput], int]:
        """Remove the oldest outputs, until they fill `room` entries. Return the room left too."""
        count = 0
        while count < len(self.outputs) and room > 0:
            room -= _OUTPUT_ENTRIES + len(self.outputs[count].tokens) * self._token_entries
            count += 1
        taken, self.outputs, self._growing = self.outputs[:count], self.outputs[count:], {}
        self.sent_at = time.monotonic()
        return taken, room

    def abandon(self) -> None:
        """End it with its choices unfinished."""
        self._unfinished.clear()
        self.outputs, self._growing = [], {}
        self.ready.set()
