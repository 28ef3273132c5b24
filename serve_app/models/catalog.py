"""Finds what a request's `model` names, among the models and adapters that its tenant may use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from replica.model_config.adapters import AdapterSpec
from serve_app.api.models import ModelCard
from serve_app.api.renderer import Renderer
from serve_app.http.body_threads import BodyThreads
from serve_app.http.errors import ApiError
from serve_app.models.served_model import ServedModel
from serve_app.models.unavailable import UnavailableModel
from serve_app.tenants.tenant import Tenant

_MAX_NAMES_SHOWN = 20


class _Entry(NamedTuple):
    names: tuple[str, ...]  # a tenant that may use one may use all
    model: ServedModel | None  # None: it is unavailable
    adapter: AdapterSpec | None = None

    def is_open_to(self, tenant: Tenant) -> bool:
        return tenant.models is None or not tenant.models.isdisjoint(self.names)


class Catalog:
    def __init__(
        self, models: Sequence[ServedModel], unavailable: Sequence[UnavailableModel] = ()
    ) -> None:
        """The first is the main model."""
        self.models, self.unavailable = models, unavailable
        entries = []
        for model in models:
            entries.append(_Entry(model.spec.names, model))
            entries += (_Entry((a.name,), model, a) for a in model.spec.adapters)
        entries += (_Entry(failed.names, None) for failed in unavailable)
        self._entries = {name: entry for entry in entries for name in entry.names}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def cards(self, tenant: Tenant) -> list[ModelCard]:
        return [
            ModelCard(name, model.spec.max_length, model.spec.name if entry.adapter else None)
            for name, entry in self._entries.items()
            if (model := entry.model) and entry.is_open_to(tenant)
        ]

    def card(self, tenant: Tenant, name: str) -> ModelCard:
        name = name if name in self else name.rstrip("/")
        self.find(tenant, name)
        return next(card for card in self.cards(tenant) if card.name == name)

    def check_admission(self, tenant: Tenant) -> None:
        """Refuse a request before its body is read, where it can only be for one model."""
        if len(self.models) == 1:
            self.models[0].admission.check(tenant.share)

    async def model_of(self, tenant: Tenant, raw: bytes, threads: BodyThreads) -> ServedModel:
        """The model that a body is for. It is parsed for that only if there are several."""
        if len(self.models) == 1:
            return self.models[0]
        return await threads.run(lambda content: self.find(tenant, content.get("model"))[0], raw)

    def renderer(self, tenant: Tenant, content: dict[str, Any]) -> Renderer:
        """For a parsed body."""
        model, adapter = self.find(tenant, content.get("model"))
        return model.renderer.for_caller(tenant.group, adapter)

    def find(self, tenant: Tenant, name: Any) -> tuple[ServedModel, AdapterSpec | None]:
        """With no name, the first that the tenant may use. To it, no other exists."""
        if isinstance(name, str):
            entry = self._entries.get(name)
        else:  # if it is not None either, the body's own checks refuse it
            entry = next((e for e in self._entries.values() if e.is_open_to(tenant)), None)
        if entry is None or not entry.is_open_to(tenant):
            raise self._not_found(tenant, name)
        if entry.model is None:
            reason = f"The model {entry.names[0]!r} could not start. The server's log says why."
            raise ApiError(503, reason, param="model", code="model_unavailable")
        return entry.model, entry.adapter

    def _not_found(self, tenant: Tenant, name: Any) -> ApiError:
        names = [repr(card.name) for card in self.cards(tenant)]
        if len(names) > _MAX_NAMES_SHOWN:
            names[_MAX_NAMES_SHOWN:] = ["and more: see /v1/models"]
        owner = "server" if tenant.models is None else "key"
        message = f"This {owner} has {', '.join(names) or 'no model'}."
        if name is not None:
            message = f"The model {name!r:.200} does not exist. {message}"
        return ApiError(404, message, param="model", code="model_not_found")
