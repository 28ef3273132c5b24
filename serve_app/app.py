"""Builds the Serve application: gateways in front of engine replicas."""

from dataclasses import replace
from typing import Any

import ray
from ray import serve

from replica.errors import SetupError
from replica.hardware import has_nvidia_gpu
from replica.model.spec import ModelSpec, resolve
from replica.settings import Settings
from router import PrefixRouter
from serve_app.config import parse_settings
from serve_app.deployments import Engine, Gateway

_STATS_PERIOD_S = 0.25
_DRAIN_S = 600  # streams that are still open this long after a removal are cut


def build_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config. `args` holds the settings."""
    return bind(resolve(fit_to_cluster(parse_settings(args))))


def fit_to_cluster(settings: Settings) -> Settings:
    """With `device: auto`, use the cluster's GPUs if it has any, a replica on each at most."""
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


def bind(spec: ModelSpec) -> serve.Application:
    settings = spec.settings
    # These stand here and not in YAML, where a partial section would silently replace the whole.
    engine = serve.deployment(
        Engine,
        num_replicas=settings.min_replicas,
        ray_actor_options=_engine_resources(settings),
        max_ongoing_requests=2 * settings.max_num_seqs + 64,
        request_router_config={
            "request_router_class": PrefixRouter,
            "request_router_kwargs": {"policy": settings.routing_policy},
            "request_routing_stats_period_s": _STATS_PERIOD_S,
        },
        graceful_shutdown_timeout_s=_DRAIN_S,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=10_000,  # above what the engines take, so that they set the limit
        graceful_shutdown_timeout_s=_DRAIN_S,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},
    )
    application: serve.Application = gateway.bind(spec, engine.bind(spec))
    return application


def _engine_resources(settings: Settings) -> dict[str, float]:
    if settings.device == "cuda":
        return {"num_cpus": 1, "num_gpus": 1}
    wanted = settings.cpu_threads or 1
    cpus = ray.cluster_resources().get("CPU", 0) if ray.is_initialized() else 0
    # Ask for less where that lets every replica start. Ray takes fractions only below 1.
    share = min(wanted, cpus / settings.most_replicas) if cpus else wanted
    return {"num_cpus": int(share) or int(100 * share) / 100}
