"""A gateway and a replica on a local Ray cluster, with a worker that computes nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.idle_worker import IdleWorker
from replica.model_config.spec import ModelSpec
from serve_app.cli.ray_cluster import cluster


@contextmanager
def idle_fleet(spec: ModelSpec, port: int, worker: type[IdleWorker] = IdleWorker) -> Iterator[None]:
    with cluster():
        from ray import serve

        from serve_app.app import bind
        from serve_app.deployments import EngineDeployment
        from serve_app.http.auth import KeyDigests

        class IdleEngine(EngineDeployment):
            start_worker = worker.start  # type: ignore[assignment]

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(bind(spec, KeyDigests(), IdleEngine))
        yield
