"""A standalone server with the real model, started once for this folder."""

from functools import partial

import pytest

from tests.support.models import REAL_MODEL
from tests.support.serving.servers import standalone


@pytest.fixture(scope="package")
def server():
    with standalone(REAL_MODEL, "--device=cpu", "--kv-cache-tokens=131072") as server:
        yield server


@pytest.fixture
def chat(server):
    return partial(server.client.chat.completions.create, model=REAL_MODEL, temperature=0)


@pytest.fixture
def complete(server):
    return partial(server.client.completions.create, model=REAL_MODEL, temperature=0)
