"""Fits several models to one server: its gateways, its CPUs' memory and its GPUs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeGuard

from replica.model_config.spec import ModelSpec
from replica.settings import Settings, SharingSettings
from serve_app.config import check_distinct, names_of
from serve_app.models.start_failure import reason_of
from serve_app.models.unavailable import UnavailableModel

ExtraModel: TypeAlias = ModelSpec | UnavailableModel


def or_unavailable(settings: Settings, read: Callable[[], ModelSpec]) -> ExtraModel:
    try:
        return read()
    except Exception as error:
        return UnavailableModel(names_of(settings), reason_of(error))


def all_names(model: ExtraModel) -> tuple[str, ...]:
    """Its own, and its adapters'."""
    adapters = model.adapters if isinstance(model, ModelSpec) else ()
    return *model.names, *(adapter.name for adapter in adapters)


def share_server(
    main: ModelSpec, extras: Sequence[ExtraModel], max_gateways: int | None = None
) -> tuple[ModelSpec, list[ExtraModel]]:
    """Tell each model of the gateways and tenants that all have, and of the others' workers."""
    if not extras:
        return main, []
    check_distinct(map(all_names, [main, *extras]))
    server = main.settings
    everyone = [model.settings for model in (main, *extras) if isinstance(model, ModelSpec)]
    replicas = sum(own.effective_max_replicas for own in everyone)
    cpu_workers = sum(own.max_workers for own in everyone if own.device == "cpu")
    common: dict[str, Any] = {
        "tenants_file": server.tenants_file,
        "min_gateways": server.min_gateways,
        "max_gateways": max_gateways or server.max_gateways or max(server.min_gateways, replicas),
    }

    def sharing(spec: ModelSpec) -> ModelSpec:
        own = spec.settings
        others = cpu_workers - own.max_workers if own.device == "cpu" else 0
        return replace(spec, settings=SharingSettings(**vars(own) | common, other_workers=others))

    return sharing(main), [sharing(e) if isinstance(e, ModelSpec) else e for e in extras]


def share_gpus(
    main: ModelSpec, extras: Sequence[ExtraModel], gpus: int, fitted: Collection[str] | None = None
) -> tuple[ModelSpec, list[ExtraModel]]:
    """Give each model its `min_replicas`, in order. All may scale into the GPUs that are left.

    Only the counts of the models named in `fitted` are lowered, if that is given.
    """
    users = [model for model in (main, *extras) if _is_on_gpu(model)]
    least, free, kept = {}, gpus, 0
    for spec in users:
        count, ranks = spec.settings.min_replicas, spec.settings.tensor_parallel_size
        if fitted is None or spec.name in fitted:
            least[spec.name] = count = min(count, max(0, free - kept) // ranks)
        if spec is main and not count:
            kept = ranks  # to wake it, which no replica that stays for good may take
        free = max(0, free - count * ranks)

    def fit(spec: ModelSpec) -> ModelSpec | None:
        if (count := least.get(spec.name)) is None:
            return spec
        own = spec.settings
        most = min(own.effective_max_replicas, count + free // own.tensor_parallel_size)
        if not (count if own.min_replicas else most):
            return None
        return replace(spec, settings=replace(own, min_replicas=count, max_replicas=most))

    reason = (
        f"the other models leave it too few of the {gpus} GPU{'s' * (gpus != 1)}: lower their "
        "min_replicas, set its device to cpu, or share one GPU with --standalone"
    )
    return fit(main) or main, [
        fit(e) or UnavailableModel(all_names(e), reason) if isinstance(e, ModelSpec) else e
        for e in extras
    ]


def share_gpu_memory(main: ModelSpec, extras: Sequence[ExtraModel]) -> list[ExtraModel]:
    """With `--standalone` all use the same GPUs, each up to its `gpu_memory_utilization`."""
    left = 1.0 - (main.settings.gpu_memory_utilization if _is_on_gpu(main) else 0)
    models = []
    for model in extras:
        if _is_on_gpu(model):
            if (share := model.settings.gpu_memory_utilization) > left + 1e-9:
                reason = (
                    f"its gpu_memory_utilization is {share:g}, and the other models leave "
                    f"{max(0, left):.2f}: give each a share, so that they sum to 1 at most"
                )
                model = UnavailableModel(all_names(model), reason)
            else:
                left -= share
        models.append(model)
    return models


def _is_on_gpu(model: ExtraModel) -> TypeGuard[ModelSpec]:
    return isinstance(model, ModelSpec) and model.settings.device == "cuda"
