"""Builds the Serve application: gateways in front of engine replicas."""

import logging
from dataclasses import replace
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
from serve_app.config import parse_settings
from serve_app.deployments import EngineDeployment, GatewayDeployment
from serve_app.http.auth import KEY_VARIABLE, METRICS_KEY_VARIABLE, KeyDigests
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
    keys, is_logged = (
        KeyDigests.of(settings),
        ray.is_initialized() and logger.isEnabledFor(logging.INFO),
    )
    for key, variable in (
        (settings.api_key, KEY_VARIABLE),
        (settings.metrics_key, METRICS_KEY_VARIABLE),
    ):
        if key and is_logged:
            logger.warning(f"Serve logs a config's args at the INFO level: prefer {variable}.")
    check_tenants_file(settings)
    return bind(resolve(fit_to_cluster(settings)), keys)


def fit_to_cluster(settings: Settings) -> Settings:
    """With `device: auto`, use the cluster's GPUs if it has any, for as many replicas as fit."""
    if settings.device != "auto" or not ray.is_initialized():
        return settings
    if gpus := int(ray.cluster_resources().get("GPU", 0)):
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
) -> serve.Application:
    """Benchmarks give another class as `replica`."""
    spec, settings = with_warm_prompts(spec), spec.settings
    # These stand here and not in YAML, where a partial section would silently replace the whole.
    engine = serve.deployment(
        replica,
        name="Engine",
        **_engine_count(settings),
        ray_actor_options=_engine_resources(settings),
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
    # On the head, where it keeps no idle worker node alive.
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    aggregator: Any = ray.remote(ModelAggregators)
    gateway = serve.deployment(
        serve.ingress()(GatewayDeployment),
        name="Gateway",
        **_gateway_count(settings),
        ray_actor_options={"num_cpus": 0},
        # Above what the engines and the queue take, so that they set the limit.
        max_ongoing_requests=settings.effective_max_queued_requests
        + settings.effective_max_replicas * settings.max_num_seqs
        + 1000,
        max_queued_requests=settings.effective_max_queued_requests
        + 1000,  # in Serve's proxy, while none is up
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        deployment_actors=[
            DeploymentActorConfig(name=ACTOR_NAME, actor_class=aggregator, actor_options=on_head)
        ],
        max_surge_percent=100,  # in an update, new gateways start before old ones stop
        graceful_shutdown_timeout_s=GATEWAY_DRAIN_S,
        health_check_timeout_s=15,
        **_COMMON,
    )
    application: serve.Application = gateway.bind(spec, engine.bind(spec, preloaded), keys)
    return application


def _engine_count(settings: Settings) -> dict[str, Any]:
    low, high = settings.min_replicas, settings.effective_max_replicas
    if low == high:
        return {"num_replicas": low}
    target_s = settings.target_ttft_ms / 1000
    rules = ScalingConfig(
        min_replicas=low,
        max_replicas=high,
        target_ttft_s=target_s,
        max_num_seqs=settings.max_num_seqs,
        down_delay_s=settings.scale_down_delay_s,
    )
    scaling = {
        "min_replicas": low,
        "max_replicas": high,
        "policy": {"policy_function": ScalingPolicy, "policy_kwargs": rules._asdict()},
        "metrics_interval_s": 0.5,
        "look_back_period_s": 1.5,
        "upscale_delay_s": 0,  # the policy has delays of its own
        "downscale_delay_s": 0,
    }
    return {"autoscaling_config": scaling}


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


def _engine_resources(settings: Settings) -> dict[str, float]:
    ranks = settings.tensor_parallel_size
    if settings.device == "cuda":
        return {"num_cpus": ranks, "num_gpus": ranks}
    wanted = ranks * (settings.cpu_threads or 1)
    cpus = ray.cluster_resources().get("CPU", 0) if ray.is_initialized() else 0
    # Ask for less where that lets every replica start. Ray takes fractions only below 1.
    share = min(wanted, cpus / settings.effective_max_replicas) if cpus else wanted
    return {"num_cpus": int(share) or int(100 * share) / 100}
