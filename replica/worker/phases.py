"""Times the phases of a step."""

import time
from itertools import pairwise
from typing import Any

import torch


class PhaseClock:
    """A GPU runs behind the host, whose clock would bill the forward pass to the sampler."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def microseconds(self) -> list[int]:
        if not self._on_gpu:
            return [int(1e6 * (end - start)) for start, end in pairwise(self._marks)]
        self._marks[-1].synchronize()
        return [int(1e3 * start.elapsed_time(end)) for start, end in pairwise(self._marks)]
