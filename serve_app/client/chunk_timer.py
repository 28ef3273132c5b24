"""Measures the processor time that a chunk costs this gateway, by which replicas pace streams."""

import asyncio
import time
from collections import deque

# From an update to its chunk's write, the work passes through this many turns of the event loop,
# most of them in Serve.
_TURNS = 8
_PERIOD_S = 0.05  # between samples
_MIN_CHUNKS = 8  # in a sample, or it would be mostly the cost of waking up
_SAMPLES = 64
_FIRST_GUESS_S = 1.2e-4


class ChunkTimer:
    """It times the whole event loop while a round of chunks goes out.

    Other work only adds to a sample, so the estimate is their lower quartile. A burst of arrivals
    then leaves the pace alone, and a load that lasts slows it.
    """

    def __init__(self) -> None:
        self.chunk_s = _FIRST_GUESS_S
        self._samples = deque([_FIRST_GUESS_S] * _SAMPLES, _SAMPLES)
        # A gateway that is behind merges a stream's updates. Counting each would make them look
        # cheap, and so bring yet more.
        self._streams: set[str] | None = None  # of the sample under way
        self._next_sample_at = 0.0

    def count(self, stream: str) -> None:
        """Call it for each update, once its tokens are text: they cost the same at any pace."""
        if self._streams:
            self._streams.add(stream)
        elif time.monotonic() >= self._next_sample_at:
            self._streams = {stream}
            asyncio.get_running_loop().call_soon(self._begin)

    def _begin(self) -> None:
        self._wait(time.thread_time(), _TURNS)

    def _wait(self, began: float, turns: int) -> None:
        if turns:
            asyncio.get_running_loop().call_soon(self._wait, began, turns - 1)
            return
        self._next_sample_at = time.monotonic() + _PERIOD_S
        chunks, self._streams = len(self._streams or ()), None
        if chunks >= _MIN_CHUNKS:
            self._samples.append((time.thread_time() - began) / chunks)
            self.chunk_s = sorted(self._samples)[_SAMPLES // 4]
