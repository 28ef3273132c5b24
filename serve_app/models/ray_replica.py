"""An extra model's replica on Ray, whose failure to start Serve never sees."""

import asyncio
from contextlib import suppress

from ray import serve

from replica.model_config.spec import ModelSpec
from serve_app.deployments import EngineDeployment
from serve_app.models.start_failure import log_failure, reason_of

_REPORT_S = 1.0
_RETRY_S = 60  # it is removed long before, unless another replica of its model runs


class ExtraEngineDeployment(EngineDeployment):
    """Three constructors that raised would fail the whole application, so this one keeps trying.

    Serve routes nothing to it meanwhile, and it tells the gateways how it fares.
    """

    async def __init__(self, spec: ModelSpec) -> None:  # type: ignore[misc]
        self._start_error: str | None = None
        reporting = asyncio.create_task(self._keep_reporting(spec.name))
        try:
            while True:
                try:
                    await super().__init__(spec, None)
                    break
                except Exception as error:
                    self._start_error = reason_of(error)
                    log_failure(spec.name, self._start_error)
                await asyncio.sleep(_RETRY_S)
                self._start_error = None
        finally:
            reporting.cancel()

    async def _keep_reporting(self, model: str) -> None:
        application = serve.get_replica_context().app_name
        gateways = None
        while True:
            with suppress(Exception):  # as when no gateway runs
                gateways = gateways or serve.get_deployment_handle("Gateway", application)
                calls = gateways.broadcast("report_start", model, self._start_error)
                await calls.results_async(timeout_s=_REPORT_S, return_exceptions=True)
            await asyncio.sleep(_REPORT_S)
