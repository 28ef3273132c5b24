import subprocess

import pytest
import yaml

from tests.support.children import ROOT


@pytest.fixture(scope="session")
def build(tool):
    """Gives an overlay's objects by kind."""

    def build(overlay):
        text = subprocess.check_output(
            [tool("kubectl"), "kustomize", ROOT / "k8s/overlays" / overlay]
        )
        return {item["kind"]: item for item in yaml.safe_load_all(text)}

    return build
