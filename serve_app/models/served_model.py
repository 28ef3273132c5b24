"""A gateway's parts for one model. Models share none of these."""

from collections.abc import Coroutine
from typing import Any, NamedTuple

from serve_app.api.explain import Explainer
from serve_app.api.registry import GENERATION_APIS
from serve_app.api.renderer import Renderer
from serve_app.client.dispatcher import Dispatcher
from serve_app.client.engine_client import EngineClient
from serve_app.client.replica_monitor import ReplicaMonitor
from serve_app.http.admission import AdmissionController
from serve_app.observability.aggregator_client import AggregatorClient
from serve_app.observability.meters import Meters
from serve_app.observability.metrics import FleetMetrics
from serve_app.observability.misses.classifier import MissClassifier
from serve_app.observability.request_observer import RequestObserver


class ModelBackend(NamedTuple):
    """What differs between a fleet and a standalone server."""

    renderer: Renderer
    client: EngineClient
    aggregator: AggregatorClient


class ServedModel:
    def __init__(self, gateway: str, backend: ModelBackend) -> None:
        self.renderer, self.client, self.aggregator = renderer, client, aggregator = backend
        self.spec, settings, view = renderer.spec, renderer.spec.settings, client.view
        self._monitor = ReplicaMonitor(gateway, client)
        self.dispatcher = Dispatcher(self.spec, client, self._monitor)
        self.admission = AdmissionController(settings, view)
        self.meters = meters = Meters([api.path for api in GENERATION_APIS])
        meters.queued.set_function(lambda: self.admission.num_queued)
        self.metrics = FleetMetrics(gateway, settings, meters, view, aggregator)
        self._classifier = MissClassifier(settings, aggregator, meters)
        self.explainer = Explainer(settings, client, self._classifier)

    @property
    def is_idle(self) -> bool:
        return not self.admission.num_queued and self.dispatcher.is_idle

    def background_work(self) -> list[Coroutine[Any, Any, None]]:
        """Call it on the gateway's event loop."""
        self.renderer.replayer.memory.share(self.aggregator)
        return [self.client.run(), self._monitor.run(), self.metrics.keep_reporting()]

    def new_observer(self, tenant: str) -> RequestObserver:
        return RequestObserver(self.meters, self._classifier, self.client.view, tenant)
