"""The ranking as a Ray Serve request router. All use of that alpha API is in this file."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from router.view import gateway_view


class PrefixRouter(RequestRouter):
    """Sends a call to the replica where its `request` keyword costs least.

    Replicas report `{"stats": Stats}` from `record_routing_stats`.
    """

    # Serve's default of 0.1 s would send a tenant elsewhere whenever its replica is briefly busy.
    queue_len_response_deadline_s = 1.0
    _policy = "prefix"

    def initialize_state(self, **kwargs: Any) -> None:
        self._policy = kwargs.get("policy", self._policy)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        reports = {r.replica_id.unique_id: r.routing_stats.get("stats") for r in replicas}
        gateway_view().update({name: stats for name, stats in reports.items() if stats})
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
        if (request := pending_request.kwargs.get("request")) is None:
            return [candidate_replicas]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        # One replica in each rank: within a rank, Serve would take the shortest queue.
        return [
            [by_name[name]] for name in gateway_view().choose(request, {*by_name}, self._policy)
        ]
