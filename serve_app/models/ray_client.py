"""The EngineClient for an extra model on Ray. It decides when the first replica starts."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate, GatewayLoad
from replica.protocol.requests import GenerationRequest
from router.adapter import view_of
from serve_app.client.ray_serve import RayServeClient
from serve_app.models.start_failure import log_failure, refusal, retry_delay_s

_POLL_S = 0.1
_STATUS_PERIOD_S = 2.0
_MIN_PLACEMENT_S = 10.0  # a replica's process takes some seconds to send its first report
_REMOVAL_S = 3.0  # from the end of a call until Serve has removed the replica that it started
_NOT_PLACED = "Ray has not placed its replica: no node may have the CPUs or GPUs that it needs"
_CRASHED = "its replicas end as they start. `serve status` and their logs may say why"


class MainModel:
    """Whether the main model still waits for CPUs or GPUs, which an extra one must not take."""

    def __init__(self, engines: DeploymentHandle[Any], min_replicas: int) -> None:
        self._view, self._id, self._min = view_of(engines), engines.deployment_id, min_replicas
        self._asked_at, self._is_settled = float("-inf"), False

    async def is_starting(self) -> bool:
        if len(self._view.loads()) >= self._min:
            self._is_settled = False
            return False
        # A Serve config may have lowered its count, or Serve may have given it up.
        if time.monotonic() - self._asked_at > _STATUS_PERIOD_S:
            self._asked_at = time.monotonic()
            with suppress(Exception):  # as while the head is away
                applications = (await asyncio.to_thread(serve.status)).applications
                status = applications[self._id.app_name].deployments[self._id.name].status
                self._is_settled = status in ("HEALTHY", "DEPLOY_FAILED")
        return not self._is_settled


class ExtraRayServeClient(RayServeClient):
    """While the model has no replica, its requests wait here and one call waits in Serve.

    That call keeps a replica starting: see `ExtraScalingPolicy`. It is withdrawn for a while when
    the replica has failed, and whenever the main model lacks one, which frees the CPUs or GPUs.
    """

    def __init__(self, spec: ModelSpec, engines: DeploymentHandle[Any], main: MainModel) -> None:
        super().__init__(engines)
        self._name, self._settings, self._main = spec.name, spec.settings, main
        self._is_requested = False  # since it last had a replica
        self._failures, self._retry_at, self._heard_at = 0, 0.0, 0.0

    async def generate(
        self, request: GenerationRequest, load: GatewayLoad, prefer: str | None
    ) -> AsyncGenerator[EngineUpdate]:
        while not self.view.loads():
            self._is_requested = True
            if self.start_error:
                raise refusal(self._name)
            await asyncio.sleep(_POLL_S)
        async with aclosing(super().generate(request, load, prefer)) as updates:
            async for update in updates:
                yield update

    def on_report(self, error: str | None) -> None:
        """From a replica that is loading, or that has failed to."""
        self._heard_at = time.monotonic()
        if error and not self.view.loads():
            self._failures += self._heard_at >= self._retry_at  # it repeats its report
            self._retry_at = self._heard_at + _REMOVAL_S + retry_delay_s(self._failures)
            self.start_error = error
        elif self.start_error == _NOT_PLACED:
            self.start_error = None

    async def run(self) -> None:
        await super().run()
        while True:
            if self.view.loads():
                self.start_error, self._is_requested = None, False
                self._failures, self._retry_at = 0, 0.0
            elif await self._should_start():
                await self._call_for_replica()
                if self.view.loads():
                    continue
            await asyncio.sleep(_POLL_S)

    async def _should_start(self) -> bool:
        is_wanted = self._is_requested or self._settings.min_replicas or self.start_error
        if not is_wanted or self.view.loads() or time.monotonic() < self._retry_at:
            return False
        return not await self._main.is_starting()

    async def _call_for_replica(self) -> None:
        """One that is not placed is still called for, since the cluster may be adding a node."""
        patience_s = max(_MIN_PLACEMENT_S, self._settings.queue_timeout_s / 4)
        call, self._heard_at = asyncio.create_task(self._ping()), time.monotonic()
        try:
            while not call.done() and await self._should_start():
                is_late = time.monotonic() - self._heard_at > patience_s
                if is_late and self.start_error != _NOT_PLACED:
                    self.start_error = _NOT_PLACED
                    log_failure(self._name, _NOT_PLACED)
                await asyncio.wait([call], timeout=_POLL_S)
        finally:
            call.cancel()

    async def _ping(self) -> None:
        response: Any = None
        try:
            await (response := self._engines.ping.remote())
        except DeploymentUnavailableError:
            log_failure(self._name, _CRASHED)
            self.on_report(_CRASHED)
        except Exception:  # it went to a replica that had died, and is made again
            await asyncio.sleep(1)
        finally:
            if response is not None:
                response.cancel()
