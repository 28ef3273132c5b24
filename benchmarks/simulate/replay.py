"""Replays a trace once on a simulated fleet, under one routing policy."""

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
TARGET_ATTAINMENT = 0.9  # the fraction of requests that must meet their SLO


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
        self._ttft_s: dict[int, float] = {}
        self._cached = self._met = self._missed = self._rejected = 0
        self._gateway = Gateway(self._events, self._spec.settings.enable_peer_copies)
        self._baseline = None if setup.policy == OURS else baselines.policy(setup.policy)
        self._replicas_by_name: dict[str, Replica] = {}
        self._fleet = [self._new_replica() for _ in range(setup.replicas)]
        self._scaler = Autoscaler(
            self._spec, setup.hardware, self._events, self._fleet, self._new_replica
        )

    def run(self, progress: Callable[[], object], stop_early: bool = False) -> dict[str, float]:
        """Return the hit rate, latencies and SLO attainment.

        With `stop_early`, stop once TARGET_ATTAINMENT is out of reach, and return only the best
        attainment that was still possible.
        """
        events, ticks, total = self._events, count(), len(self._trace)
        self._gateway.view.update({r.name: r.engine.stats() for r in self._fleet})
        tick = next(ticks)
        for index, arrival in enumerate(self._trace):
            due = arrival.time / self._setup.speed
            while tick * REPORT_S <= due:
                events.run_until(tick * REPORT_S)
                if self._setup.autoscale and tick % 2:
                    self._scaler.decide()
                if not self._baseline:
                    self._gateway.report(self._fleet, due)
                tick = next(ticks)
            events.run_until(due)
            self._arrive(index, arrival)
            progress()
            if stop_early and (best := (total - self._missed) / total) < TARGET_ATTAINMENT:
                return {"slo_attainment": best}
        mean_replicas = self._scaler.mean_replicas()
        events.run_until(math.inf)
        assert self._met + self._missed == total, "a request was lost"
        ttft_s = [*self._ttft_s.values()] or [0.0]
        return {
            "hit_rate": self._cached / sum(arrival.prompt_tokens for arrival in self._trace),
            "ttft_mean_s": float(np.mean(ttft_s)),
            "ttft_p99_s": float(np.quantile(ttft_s, 0.99)),
            "slo_attainment": self._met / total,
            "mean_replicas": mean_replicas,
            "refused": self._rejected,
        }

    def _new_replica(self) -> Replica:
        name = f"{next(self._names):04}"
        self._replicas_by_name[name] = Replica(
            name,
            self._spec,
            self._setup.hardware,
            self._events,
            self._on_output,
            track_load=not self._baseline,
        )
        return self._replicas_by_name[name]

    def _arrive(self, index: int, arrival: Arrival) -> None:
        hashes, parent = [], b""
        for block in arrival.blocks[: arrival.prompt_tokens // BLOCK]:
            parent = hashlib.blake2b(parent + b"%d" % block, digest_size=16).digest()
            hashes.append(parent)
        sampling = SamplingParams(max_tokens=arrival.output_tokens, seed=index + 1)
        request = GenerationRequest(
            id=str(index),
            tokenizer_fingerprint="",
            fingerprint="",
            prompt=[0] * arrival.prompt_tokens,
            sampling=sampling,
            hashes=hashes,
        )
        if self._baseline:
            replica = self._baseline(request, self._fleet)
        else:
            self._gateway.observe_streams(self._fleet)
            request, replica = self._gateway.route(request, self._fleet)
            self._gateway.accepted(request, replica)
        try:
            if copy := replica.engine.add_request(request):
                replica.start_copy(copy, self._replicas_by_name[copy.replica])
        except RequestError:  # it does not fit in a replica's KV cache
            self._missed, self._rejected = self._missed + 1, self._rejected + 1
        replica.changed()

    def _on_output(self, output: EngineOutput) -> None:
        if not output.finish and int(output.request_id) in self._ttft_s:
            return
        arrival = self._trace[index := int(output.request_id)]
        elapsed_s = self._events.now - arrival.time / self._setup.speed
        ttft_s = self._ttft_s.setdefault(index, elapsed_s)
        if output.finish:
            sizes = arrival.prompt_tokens, arrival.output_tokens
            met = self._setup.hardware.meets_slo(*sizes, ttft_s, elapsed_s - ttft_s)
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
        speculative_tokens=64,  # room for TimedWorker's rounds
        max_replicas=setup.replicas,
        **chosen,
    )
    architecture = _Architecture(attention_crossover=hardware.token_s / hardware.pair_s)
    return ModelSpec(
        settings=settings,
        name="",
        architecture=cast(Architecture, architecture),
        dtype="",
        kv_dtype="",
        max_length=1 << 25,
        end_tokens=(),
        defaults={},
        fingerprint="",
        tokenizer_fingerprint="",
    )


class _Architecture(NamedTuple):
    """The only fields of `Architecture` that the engine reads."""

    attention_crossover: float
    vocab_size: int = 1 << 31
    embedding_size: int = 1
