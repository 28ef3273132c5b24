import pytest

from tests.support.templates import NAMES


def some_or_slow(*quick):
    """Every template as a test's parameter: these in `make test`, and the others marked slow."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in NAMES]
