"""How often a gateway's streams get their tokens. A chunk costs the same whatever it holds."""

import math

from replica.hardware import usable_cores
from replica.protocol.outputs import GatewayLoad

_MIN_INTERVAL_S = 0.025
_MAX_INTERVAL_S = 1.0
# Of a gateway's time, for chunks. Serve's proxy spends more than that again, often on its cores.
_GATEWAY_SHARE = 0.2
_MESSAGE_CHUNKS = 2  # the replica's message costs about as much as this many chunks
# On a CPU, shorter gaps cost the model speed. The sum of the two is least where the gap is the
# square root of this weight, times the time that a round of chunks takes from each core.
_MODEL_WEIGHT_S = 20.0
_SMOOTHING = 0.1


class Pace:
    def __init__(self, device: str) -> None:
        self._on_cpu, self._cores = device == "cpu", usable_cores()
        self._busy = 0.0  # the share of recent time in which the model used the processor
        self._stepped_at = -math.inf

    def observe_step(self, compute_s: float, now: float) -> None:
        if self._on_cpu and compute_s:
            busy = compute_s / max(now - self._stepped_at, compute_s)
            self._busy += _SMOOTHING * (busy - self._busy)
        self._stepped_at = now

    def interval_s(self, load: GatewayLoad, prompts: int = 1) -> float:
        """Between a stream's updates. The `prompts` of one client's request share its turns."""
        round_s = (load.requests + _MESSAGE_CHUNKS) * load.chunk_s
        for_gateway = max(round_s, prompts * load.requests * load.chunk_s) / _GATEWAY_SHARE
        for_model = self._busy * math.sqrt(_MODEL_WEIGHT_S * round_s / self._cores)
        return min(max(_MIN_INTERVAL_S, for_gateway, for_model), _MAX_INTERVAL_S)
