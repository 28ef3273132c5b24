"""Replays a trace once on a simulated fleet, under one routing policy."""

import hashlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np

from benchmarks.simulate import baselines
from benchmarks.simulate.cluster.autoscaler import Autoscaler
from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.gateway import REPORT_S, Gateway
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.cluster.store import Store
from benchmarks.simulate.traces import BLOCK, Arrival
from replica.errors import RequestError
from replica.kv_cache.connector import PeerCopy
from replica.model_config.architecture import Architecture
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineOutput
from replica.protocol.requests import GenerationRequest
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.token_ids import token_ids
from replica.settings import Settings
from router.admission import HOLD_POLL_S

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
        self._spec, self._names = spec_of(setup), count()
        self._followers = defaultdict[int | None, list[int]](list)
        for index, arrival in enumerate(trace):
            self._followers[arrival.after].append(index)
        self._due: list[float] = []  # a heap of the times of the arrivals that are scheduled
        self._sent_at: dict[int, float] = {}
        self._ttft_s: dict[int, float] = {}
        self._served_by: dict[
            int, tuple[GenerationRequest, Replica]
        ] = {}  # the requests that are under way
        self._cached = self._met = self._missed = self._rejected = 0
        self._gateway = Gateway(self._events, self._spec.settings)
        self._baseline = None if setup.policy == OURS else baselines.policy(setup.policy)
        block_gb = BLOCK * setup.hardware.token_bytes / 1e9
        self._store = Store(int(self._spec.settings.kv_store_gb / block_gb))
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
        events, total, self._progress = self._events, len(self._trace), progress
        if not self._baseline:
            self._gateway.view.update({r.name: r.engine.stats() for r in self._fleet})
        for index in self._followers[None]:
            self._send_later(
                self._trace[index].time / self._setup.speed, partial(self._arrive, index)
            )
        last_start, tick = max(self._due), 0
        mean_replicas = float(len(self._fleet))
        while self._due or self._served_by:
            events.run_until(tick * REPORT_S)
            if self._setup.autoscale and tick % 2:
                self._gateway.report_held(self._fleet)
                self._scaler.decide()
                if events.now <= last_start:  # a few sessions go on for hours after that
                    mean_replicas = self._scaler.mean_replicas()
            if self._due and not self._baseline:
                self._gateway.report(self._fleet, self._due[0])
            if stop_early and (best := (total - self._missed) / total) < TARGET_ATTAINMENT:
                return {"slo_attainment": best}
            tick += 1
            if self._due and not (self._served_by or self._setup.autoscale):
                tick = max(tick, int(self._due[0] / REPORT_S) - 4)
        events.run_until(math.inf)
        assert self._met + self._missed == total, "a request was lost"
        ttft_s = [*self._ttft_s.values()] or [0.0]
        result = {
            "hit_rate": self._cached / sum(arrival.prompt_tokens for arrival in self._trace),
            "ttft_mean_s": float(np.mean(ttft_s)),
            "ttft_p99_s": float(np.quantile(ttft_s, 0.99)),
            "slo_attainment": self._met / total,
            "mean_replicas": mean_replicas,
            "refused": self._rejected,
        }
        if self._setup.hardware.state_bytes:
            replicas = self._replicas_by_name.values()
            result["snapshot_share"] = max(replica.peak_snapshot_share for replica in replicas)
        return result

    def _new_replica(self) -> Replica:
        name = f"{next(self._names):04}"
        self._replicas_by_name[name] = Replica(
            name,
            self._spec,
            self._setup.hardware,
            self._events,
            self._on_output,
            self._store,
        )
        return self._replicas_by_name[name]

    def _send_later(self, seconds: float, send: Callable[[], None]) -> None:
        heapq.heappush(self._due, self._events.now + seconds)
        self._events.after(seconds, partial(heapq.heappop, self._due))
        self._events.after(seconds, send)

    def _arrive(self, index: int) -> None:
        self._sent_at[index] = self._events.now
        self._progress()
        self._admit(request_of(index, self._trace[index]))

    def _admit(self, request: GenerationRequest) -> None:
        waited_s = self._events.now - self._sent_at[int(request.id)]
        if not self._baseline and self._gateway.holds(request, self._fleet, waited_s):
            self._send_later(HOLD_POLL_S, partial(self._admit, request))
        else:
            self._send(request)

    def _send(self, request: GenerationRequest, prefer: str | None = None) -> None:
        if self._baseline:
            replica = self._baseline(request, self._fleet)
        else:
            self._gateway.observe_streams(self._fleet)
            request, replica = self._gateway.route(request, self._fleet, prefer)
            self._gateway.accepted(request, replica)
            self._gateway.watch_queue(request, replica, self._send)
        self._served_by[index := int(request.id)] = request, replica
        try:
            if isinstance(copy := replica.engine.add_request(request), PeerCopy):
                replica.start_copy(copy, self._replicas_by_name[copy.replica])
            elif copy and replica.store_link:
                replica.store_link.start_read(copy)
        except RequestError:  # it does not fit in a replica's KV cache
            self._rejected += 1
            self._end(index, met=False)
        replica.changed()

    def _on_output(self, output: EngineOutput) -> None:
        if not output.finish and int(output.request_id) in self._ttft_s:
            return
        arrival = self._trace[index := int(output.request_id)]
        elapsed_s = (
            self._events.now - self._sent_at[index] + self._setup.hardware.request_overhead_s
        )
        ttft_s = self._ttft_s.setdefault(index, elapsed_s)
        if output.finish:
            sizes = arrival.prompt_tokens, arrival.output_tokens
            self._cached += output.cached_tokens
            self._end(index, self._setup.hardware.meets_slo(*sizes, ttft_s, elapsed_s - ttft_s))

    def _end(self, index: int, met: bool) -> None:
        request, replica = self._served_by.pop(index)
        # A baseline's view is empty, so its engines hear of a turn's end, but of no move.
        self._gateway.finished(
            request, replica, self._trace[index].calls_tool, self._replicas_by_name
        )
        self._met, self._missed = self._met + met, self._missed + (not met)
        for follower in self._followers[index]:
            self._send_later(self._trace[follower].time, partial(self._arrive, follower))


def request_of(index: int, arrival: Arrival) -> GenerationRequest:
    hashes, parent = [], b""
    for block in arrival.blocks[: arrival.prompt_tokens // BLOCK]:
        parent = hashlib.blake2b(parent + b"%d" % block, digest_size=16).digest()
        hashes.append(parent)
    return GenerationRequest(
        id=str(index),
        tokenizer_fingerprint="",
        fingerprint="",
        prompt=token_ids(bytes(4 * arrival.prompt_tokens)),
        sampling=SamplingParams(max_tokens=arrival.output_tokens, seed=index + 1),
        hashes=hashes,
        session=b"" if arrival.session is None else arrival.session.to_bytes(8),
        is_agent_turn=arrival.has_tool_results,
        branch_points=(arrival.system_blocks * BLOCK,),
        ends_with_tool_result=arrival.follows_call,
    )


def spec_of(setup: Setup) -> ModelSpec:
    hardware, copies = setup.hardware, setup.settings.get("enable_peer_copies", True)
    chosen: dict[str, Any] = {"speculative_tokens": 64}  # room for TimedWorker's rounds
    chosen |= setup.settings | {"enable_peer_copies": copies and setup.policy == OURS}
    settings = Settings(
        model="simulated",
        block_size=BLOCK,
        max_num_batched_tokens=hardware.step_tokens,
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
