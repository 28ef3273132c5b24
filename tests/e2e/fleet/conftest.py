"""One cluster for this folder. Each file deploys its own settings on it."""

import pytest

from tests.support.children import ROOT
from tests.support.serving.clusters import ray_cluster
from tests.support.serving.traffic import model_with_nan_token


@pytest.fixture(scope="package")
def settings(tiny_model, tmp_path_factory):
    model = model_with_nan_token(tiny_model, tmp_path_factory.mktemp("fleet"))
    return {"model": str(model), "served_model_name": "tiny", "device": "cpu", "cpu_threads": 1}


@pytest.fixture(scope="package")
def cluster():
    path = f"{ROOT}:{ROOT / 'tests/support/sabotage'}"
    with ray_cluster("--num-cpus=4", PYTHONPATH=path) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def server(cluster):
    return cluster.server
