from functools import cache

import pytest

from tests.unit.replica.text.formats.family import Family


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    return cache(lambda name: Family(tmp_path_factory.mktemp(name), name))
