"""Benchmarks, run from a checkout as `python -m benchmarks`."""

import sys
from pathlib import Path

# A bare checkout has nothing installed, and the kernels' package is one folder down.
sys.path.append(str(Path(__file__).parent.parent / "kernels"))
