"""Builds the Serve application: gateways in front of engine replicas."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from replica.errors import SetupError
from replica.hardware import has_nvidia_gpu
from replica.logger import logger
from replica.model_config.spec import ModelSpec, resolve
from replica.settings import Settings
from replica.text.warm_prompts import with_warm_prompts
from router.adapter import PrefixRouter, ScalingPolicy
from router.scaling import ScalingConfig
from serve_app.config import parse_settings, settings_by_model
from serve_app.deployments import EngineDeployment, GatewayDeployment
from serve_app.http.auth import KEY_VARIABLE, METRICS_KEY_VARIABLE, KeyDigests
from serve_app.models.ray_replica import ExtraEngineDeployment
from serve_app.models.ray_scaling import ExtraScalingPolicy
from serve_app.models.sharing import ExtraModel, or_unavailable, share_gpus, share_server
from serve_app.observability.aggregator import ModelAggregators
from serve_app.observability.aggregator_actor import ACTOR_NAME
from serve_app.tenants.entries import check_tenants_file

_STATS_PERIOD_S = 0.25
ENGINE_DRAIN_S = 60  # answers that a removed replica has not ended by then go on at another
GATEWAY_DRAIN_S = 600  # a removed gateway's connections are cut after this
_GATEWAY_STREAMS = 256  # more than this at each gateway adds one
_COMMON: dict[str, Any] = {
    "health_check_period_s": 1,  # a dead replica is replaced only once a check has found it
    "logging_config": {"enable_access_log": False},
}


def build_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. `args` holds the settings."""
    settings = parse_settings(args)
    keys = KeyDigests.of(settings)
    if ray.is_initialized() and logger.isEnabledFor(logging.INFO):
        given = {KEY_VARIABLE: settings.api_key, METRICS_KEY_VARIABLE: settings.metrics_key}
        for variable in filter(given.get, given):
            logger.warning(f"Serve logs a config's args at the INFO level: prefer {variable}.")
    check_tenants_file(settings)
    main, *others = everyone = settings_by_model(settings)
    spec = _read(main)
    extras = [or_unavailable(own, partial(_read, own)) for own in others]
    if gpus := _cluster_total("GPU"):
        fitted = {own.served_model_names[0] for own in everyone if own.device == "auto"}
        spec, extras = share_gpus(spec, extras, int(gpus), fitted)
    spec, extras = share_server(spec, extras)
    return bind(spec, keys, extras=extras)


def _read(settings: Settings) -> ModelSpec:
    return with_warm_prompts(resolve(fit_to_cluster(settings)))


def _cluster_total(resource: str) -> float:
    return ray.cluster_resources().get(resource, 0) if ray.is_initialized() else 0


def fit_to_cluster(settings: Settings) -> Settings:
    """With `device: auto`, use the cluster's GPUs if it has any, for as many replicas as fit."""
    if settings.device != "auto" or not ray.is_initialized():
        return settings
    if gpus := int(_cluster_total("GPU")):
        return settings.on_gpus(gpus)
    if has_nvidia_gpu():
        raise SetupError(
            "this machine has an NVIDIA GPU that Ray cannot use: "
            "install the NVIDIA driver, or set device to cpu"
        )
    return replace(settings, device="cpu")


def bind(
    spec: ModelSpec,
    keys: KeyDigests,
    replica: type = EngineDeployment,
    preloaded: str | None = None,
    extras: Sequence[ExtraModel] = (),
) -> serve.Application:
    """The models have been through `share_server`. Benchmarks give another class as `replica`."""
    spec, settings = with_warm_prompts(spec), spec.settings
    everyone = [model.settings for model in (spec, *extras) if isinstance(model, ModelSpec)]
    engine = _engine(replica, "Engine", settings, everyone, _engine_count(settings))
    extra_engines = [(model, _bind_extra(model, everyone)) for model in extras]
    queued = sum(own.effective_max_queued_requests for own in everyone)
    running = sum(own.effective_max_replicas * own.max_num_seqs for own in everyone)
    # On the head, where it keeps no idle worker node alive.
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    aggregator: Any = ray.remote(ModelAggregators)
    gateway = serve.deployment(
        serve.ingress()(GatewayDeployment),
        name="Gateway",
        **_gateway_count(settings),
        ray_actor_options={"num_cpus": 0},
        # Above what the engines and the queue take, so that they set the limit.
        max_ongoing_requests=queued * (2 if settings.tenants_file else 1) + running + 1000,
        max_queued_requests=queued + 1000,  # in Serve's proxy, while none is up
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        deployment_actors=[
            DeploymentActorConfig(name=ACTOR_NAME, actor_class=aggregator, actor_options=on_head)
        ],
        max_surge_percent=100,  # in an update, new gateways start before old ones stop
        graceful_shutdown_timeout_s=GATEWAY_DRAIN_S,
        health_check_timeout_s=15,
        **_COMMON,
    )
    application: serve.Application = gateway.bind(
        spec, engine.bind(spec, preloaded), keys, extra_engines
    )
    return application


def deployment_name(model: str) -> str:
    """Of an extra model's engines. Serve puts it in the names of actors and of log files."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", model)[-60:]
    digest = hashlib.sha256(model.encode(errors="replace")).hexdigest()[:8]
    return f"Engine-{plain}" if plain == model else f"Engine-{plain.strip('-')}-{digest}"


def _bind_extra(model: ExtraModel, everyone: Sequence[Settings]) -> serve.Application:
    """One that is unavailable has a deployment too, since a Serve config may name it.

    No gateway calls that, so it never has a replica.
    """
    name = model.names[0]
    settings = model.settings if isinstance(model, ModelSpec) else Settings(model=name)
    count = {"autoscaling_config": _autoscaling(settings, ExtraScalingPolicy) | {"min_replicas": 0}}
    engine = _engine(ExtraEngineDeployment, deployment_name(name), settings, everyone, count)
    bound: serve.Application = engine.bind(model)
    return bound


def _engine(
    replica: type,
    name: str,
    settings: Settings,
    everyone: Sequence[Settings],
    count: dict[str, Any],
) -> Any:
    # These stand here and not in YAML, where a partial section would silently replace the whole.
    return serve.deployment(
        replica,
        name=name,
        **count,
        ray_actor_options=_engine_resources(settings, everyone),
        max_ongoing_requests=settings.max_replica_calls,
        request_router_config={
            "request_router_class": PrefixRouter,
            "request_router_kwargs": {"policy": settings.routing_policy},
            "request_routing_stats_period_s": _STATS_PERIOD_S,
        },
        graceful_shutdown_timeout_s=ENGINE_DRAIN_S,
        health_check_timeout_s=5,  # three in a row must fail
        **_COMMON,
    )


def _engine_count(settings: Settings) -> dict[str, Any]:
    if settings.min_replicas == settings.effective_max_replicas:
        return {"num_replicas": settings.min_replicas}
    return {"autoscaling_config": _autoscaling(settings)}


def _autoscaling(settings: Settings, policy: type = ScalingPolicy) -> dict[str, Any]:
    low, high = settings.min_replicas, settings.effective_max_replicas
    target_s = settings.target_ttft_ms / 1000
    rules = ScalingConfig(
        min_replicas=low,
        max_replicas=high,
        target_ttft_s=target_s,
        max_num_seqs=settings.max_num_seqs,
        down_delay_s=settings.scale_down_delay_s,
    )
    return {
        "min_replicas": low,
        "max_replicas": high,
        "policy": {"policy_function": policy, "policy_kwargs": rules._asdict()},
        "metrics_interval_s": 0.5,
        "look_back_period_s": 1.5,
        "upscale_delay_s": 0,  # the policy has delays of its own
        "downscale_delay_s": 0,
    }


def _gateway_count(settings: Settings) -> dict[str, Any]:
    low, high = settings.min_gateways, settings.effective_max_gateways
    if low == high:
        return {"num_replicas": low}
    scaling = {
        "min_replicas": low,
        "max_replicas": high,
        "target_ongoing_requests": _GATEWAY_STREAMS,
        "metrics_interval_s": 2,
        "look_back_period_s": 6,
        "upscale_delay_s": 4,
        "downscale_delay_s": settings.scale_down_delay_s,
    }
    return {"autoscaling_config": scaling}


def _engine_resources(settings: Settings, everyone: Sequence[Settings] = ()) -> dict[str, float]:
    """`everyone` has the settings of all of the server's models."""
    ranks = settings.tensor_parallel_size
    if settings.device == "cuda":
        return {"num_cpus": ranks, "num_gpus": ranks}
    demand = {"cpu": 0, "cuda": 0}
    for own in everyone or [settings]:
        threads = 1 if own.device == "cuda" else own.cpu_threads or 1
        kind = "cuda" if own.device == "cuda" else "cpu"
        demand[kind] += own.effective_max_replicas * own.tensor_parallel_size * threads
    wanted, cpus = ranks * (settings.cpu_threads or 1), _cluster_total("CPU")
    # Ask for less where that lets every replica start. Ray takes fractions only below 1.
    left = max(0, cpus - demand["cuda"])
    share = min(wanted, left * wanted / demand["cpu"]) if cpus else wanted
    return {"num_cpus": int(share) or int(100 * share) / 100}
