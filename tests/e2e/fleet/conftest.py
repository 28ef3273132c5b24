"""One cluster for this folder. Each file deploys its own settings on it."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.children import ROOT
from tests.support.models import edit_json
from tests.support.serving.clusters import ray_cluster
from tests.support.serving.traffic import NAN_TOKEN


@pytest.fixture(scope="package")
def settings(tiny_model, tmp_path_factory):
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("fleet") / "model")
    edit_json(model / "config.json", max_position_embeddings=65536)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN_TOKEN] = float("nan")
    save_file(tensors, model / "model.safetensors")
    return {"model": str(model), "served_model_name": "tiny", "device": "cpu", "cpu_threads": 1}


@pytest.fixture(scope="package")
def cluster():
    path = f"{ROOT}:{ROOT / 'tests/support/sabotage'}"
    with ray_cluster("--num-cpus=4", PYTHONPATH=path) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def server(cluster):
    return cluster.server
