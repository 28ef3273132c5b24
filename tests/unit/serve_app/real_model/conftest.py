"""The shipped serve.yaml with the real model, started once for this folder."""

from functools import partial

import pytest

from tests.support.models import REAL_MODEL
from tests.support.serving.servers import serve_run


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serve_run(tmp_path_factory.mktemp("serve"), device="cpu", max_replicas=2) as server:
        server.wait_for_replicas(2)
        yield server


@pytest.fixture
def chat(server):
    return partial(server.client.chat.completions.create, model=REAL_MODEL, temperature=0)


@pytest.fixture
def complete(server):
    return partial(server.client.completions.create, model=REAL_MODEL, temperature=0)
