import os
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import torch

    from tests.support.models import save_model, save_tokenizer

    return save_tokenizer(save_model(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16))


@pytest.fixture(scope="session")
def shared_data():
    def find(name):
        if not (SHARED_DATA / name).exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"{SHARED_DATA / name} is absent"
            )
        return SHARED_DATA / name

    return find
