"""One replay of a trace."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np

from benchmarks.simulate import baselines
from benchmarks.simulate.cluster.autoscaler import Autoscaler
from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.gateway import REPORT_S, Gateway
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.traces import BLOCK, Arrival
from replica.errors import RequestError
from replica.model_config.architecture import Architecture
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineOutput
from replica.protocol.requests import GenerationRequest
from replica.protocol.sampling_params import SamplingParams
from replica.settings import Settings

OURS = "prefix"
OBJECTIVE = 0.9  # the share of requests that must meet theirs


@dataclass(frozen=True)
class Setup:
    policy: str = OURS
    replicas: int = 8
    speed: float = 1.0
    hardware: Hardware = field(default_factory=Hardware)
    settings: dict[str, Any] = field(default_factory=dict)  # the server's
    autoscale: bool = False


class Replay:
    def __init__(self, trace: Sequence[Arrival], setup: Setup) -> None:
        self._trace, self._setup, self._events = trace, setup, Events()
        self._spec, self._names = _spec(setup), count()
        self._first_s: dict[int, float] = {}
        self._cached = self._met = self._missed = self._refused = 0
        self._gateway = Gateway(self._events, self._spec.settings.enable_peer_copies)
        self._rule = None if setup.policy == OURS else baselines.rule(setup.policy)
        self._all: dict[str, Replica] = {}
        self._fleet = [self._new_replica() for _ in range(setup.replicas)]
        self._scaler = Autoscaler(
            self._spec, setup.hardware, self._events, self._fleet, self._new_replica
        )

    def run(self, progress: Callable[[], object], give_up: bool = False) -> dict[str, float]:
        """With `give_up`, it ends once too many requests have missed their objective."""
        events, ticks, total = self._events, count(), len(self._trace)
        self._gateway.view.update({r.name: r.engine.stats() for r in self._fleet})
        tick = next(ticks)
        for index, arrival in enumerate(self._trace):
            due = arrival.time / self._setup.speed
            while tick * REPORT_S <= due:
                events.run_until(tick * REPORT_S)
                if self._setup.autoscale and tick % 2:
                    self._scaler.decide()
                if not self._rule:
                    self._gateway.report(self._fleet, due)
                tick = next(ticks)
            events.run_until(due)
            self._arrive(index, arrival)
            progress()
            if give_up and (best := (total - self._missed) / total) < OBJECTIVE:
                return {"slo_attainment": best}
        mean_replicas = self._scaler.mean_replicas()
        events.run_until(math.inf)
        assert self._met + self._missed == total, "a request was lost"
        first_s = [*self._first_s.values()] or [0.0]
        return {
            "hit_rate": self._cached / sum(arrival.prompt_tokens for arrival in self._trace),
            "ttft_mean_s": float(np.mean(first_s)),
            "ttft_p99_s": float(np.quantile(first_s, 0.99)),
            "slo_attainment": self._met / total,
            "mean_replicas": mean_replicas,
            "refused": self._refused,
        }

    def _new_replica(self) -> Replica:
        name = f"{next(self._names):04}"
        self._all[name] = Replica(
            name, self._spec, self._setup.hardware, self._events, self._take, not self._rule
        )
        return self._all[name]

    def _arrive(self, index: int, arrival: Arrival) -> None:
        hashes, parent = [], b""
        for block in arrival.blocks[: arrival.prompt_tokens // BLOCK]:
            parent = hashlib.blake2b(parent + b"%d" % block, digest_size=16).digest()
            hashes.append(parent)
        sampling = SamplingParams(max_tokens=arrival.output_tokens, seed=index + 1)
        request = GenerationRequest(
            str(index), "", "", [0] * arrival.prompt_tokens, sampling, hashes=hashes
        )
        if self._rule:
            replica = self._rule(request, self._fleet)
        else:
            self._gateway.hear_streams(self._fleet)
            request, replica = self._gateway.route(request, self._fleet)
            self._gateway.accepted(request, replica)
        try:
            if copy := replica.engine.add_request(request):
                replica.make(copy, self._all[copy.replica])
        except RequestError:  # it is longer than a replica's memory
            self._missed, self._refused = self._missed + 1, self._refused + 1
        replica.changed()

    def _take(self, output: EngineOutput) -> None:
        if not output.finish and int(output.request_id) in self._first_s:
            return
        arrival = self._trace[index := int(output.request_id)]
        took_s = self._events.now - arrival.time / self._setup.speed
        first_s = self._first_s.setdefault(index, took_s)
        if output.finish:
            sizes = arrival.prompt_tokens, arrival.output_tokens
            met = self._setup.hardware.meets_objective(*sizes, first_s, took_s - first_s)
            self._met, self._missed = self._met + met, self._missed + (not met)
            self._cached += output.cached_tokens


def _spec(setup: Setup) -> ModelSpec:
    hardware, copies = setup.hardware, setup.settings.get("enable_peer_copies", True)
    chosen: dict[str, Any] = setup.settings | {
        "enable_peer_copies": copies and setup.policy == OURS
    }
    settings = Settings(
        model="simulated",
        block_size=BLOCK,
        max_num_batched_tokens=hardware.step_tokens,
        speculative_tokens=64,
        max_replicas=setup.replicas,
        **chosen,
    )
    shape = _Shape(hardware.token_s / hardware.pair_s)
    return ModelSpec(settings, "", cast(Architecture, shape), "", "", 1 << 25, (), {}, "", "")


class _Shape(NamedTuple):
    """All that an engine asks of an architecture."""

    attention_crossover: float
    vocab_size: int = 1 << 31
    embedding_size: int = 1
