import os
import shutil
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
# Tests run two at a time, and threads that spin while idle would take the other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import torch

    from tests.support.models import save_model, save_tokenizer

    return save_tokenizer(save_model(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, tests that share a server go to one process, and so do all that start Ray.

    Those that start Ray are the longest group, so the servers' tests are kept to run beside them.
    """
    items.sort(key=lambda item: item.path.is_relative_to(Path(__file__).parent / "unit/serve_app"))
    for item in items:
        path = item.path.relative_to(Path(__file__).parent)
        if path.parts[0] == "e2e":
            group = "e2e"
        elif item.path.with_name("conftest.py").exists():
            group = path.parent.name
        else:
            group = path.as_posix()
        item.add_marker(pytest.mark.xdist_group(group))


def absent(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is absent")


@pytest.fixture(scope="session")
def shared_data():
    return lambda name: SHARED_DATA / name if (SHARED_DATA / name).exists() else absent(name)


@pytest.fixture(scope="session")
def tool():
    """Finds a program that .ci/run installs."""
    return lambda name: shutil.which(name) or absent(name)


@pytest.fixture
def characters_read(monkeypatch):
    """The lengths of the texts that any tokenizer is given."""
    import tokenizers

    sizes = []
    for name in "encode_batch", "encode_batch_fast":

        def counted(self, texts, original=getattr(tokenizers.Tokenizer, name), **options):  # noqa: B008
            sizes.extend(map(len, texts))
            return original(self, texts, **options)

        monkeypatch.setattr(tokenizers.Tokenizer, name, counted)
    return sizes
