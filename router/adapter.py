"""Adapts routing and autoscaling to Ray Serve. All use of its alpha router API is here."""

import logging
import time
from typing import Any

from ray.serve.config import AutoscalingContext
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from router.scaling import History, Pressure, ScalingConfig, decide
from router.view import FleetView, deployment_view

logger = logging.getLogger("ray.serve")


def view_of(handle: DeploymentHandle[Any]) -> FleetView:
    """The view that the PrefixRouter of this handle's deployment keeps up to date."""
    return deployment_view(handle.deployment_id)


class PrefixRouter(RequestRouter):
    """Sends a call to the replica where its `request` keyword costs least, or to `prefer`.

    Replicas report `{"stats": EngineStats}` from `record_routing_stats`.
    """

    # Serve's default of 0.1 s would send a tenant elsewhere whenever its replica is briefly busy.
    queue_len_response_deadline_s = 1.0
    _policy = "prefix"

    def initialize_state(self, **kwargs: Any) -> None:
        self._policy = kwargs.get("policy", self._policy)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        deployment_view(self._deployment_id).update(
            {r.replica_id.unique_id: r.routing_stats.get("stats") for r in replicas}
        )
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # Without this, Serve retries without sleeping while no replica can take the request.
        pending_request.routing_context.should_backoff = True
        if peer := pending_request.kwargs.get("peer"):  # a call from one replica to another
            return [[r] for r in candidate_replicas if r.replica_id.unique_id == peer]
        if (request := pending_request.kwargs.get("request")) is None:
            return [candidate_replicas]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        prefer = pending_request.kwargs.get("prefer")
        ranked = deployment_view(self._deployment_id).choose(
            request, {*by_name}, self._policy, prefer
        )
        # One replica in each rank: within a rank, Serve would take the shortest queue.
        return [[by_name[name]] for name in ranked]


class ScalingPolicy:
    """A Serve autoscaling policy.

    Replicas report the fields of `Pressure` from `record_autoscaling_stats`.
    """

    def __init__(self, **rules: Any) -> None:
        self._rules = ScalingConfig(**rules)

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        reported = context.aggregated_metrics or {}
        sums = {name: sum(reported.get(name, {}).values()) for name in Pressure._fields}
        pressure = Pressure(**sums)._replace(queued=context.total_queued_requests or 0.0)
        running, target = context.current_num_replicas, context.target_num_replicas
        history = context.policy_state.get("history") or History()
        desired = decide(self._rules, history, time.monotonic(), running, target, pressure)
        if desired != target:
            figures = " ".join(f"{name}={value:.2f}" for name, value in pressure._asdict().items())
            logger.info(f"Scaling from {target} to {desired} replicas: {figures}")
        return desired, {"history": history}
