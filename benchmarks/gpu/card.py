"""The GPU that a child process runs checks on: a real one, or Triton's interpreter."""

import importlib
import os
import platform
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks.gpu.results import Check, Skipped
from benchmarks.gpu.scale import FULL, TINY
from replica.errors import SetupError
from replica.worker import device
from replica.worker.layers.tensor_parallel import Shard


class Card:
    def __init__(self, tiny: bool, stack: ExitStack) -> None:
        """Call this before anything imports Triton, which reads TRITON_INTERPRET on import."""
        os.environ["TRITON_INTERPRET"] = str(int(tiny))
        self._stack, self.scale = stack, TINY if tiny else FULL
        self.device = torch.device("cpu" if tiny else "cuda:0")

    def open(self) -> dict[str, str | None]:
        """Initialize the GPU. Return its name and the libraries' versions."""
        if self.scale is TINY:
            fake = importlib.import_module("tests.support.gpu.fake_cuda")
            self._stack.enter_context(fake.interpreted_gpu())
        try:
            device.init_gpu(Shard())
        except SetupError as error:
            raise Skipped(f"{error}. Without a GPU, pass --tiny.") from None
        return {
            "card": torch.cuda.get_device_name(),
            "torch": str(torch.__version__),
            "triton": importlib.import_module("triton").__version__,
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
        }

    def run(self, check: Check) -> Any:
        with torch.inference_mode():
            result = check()
        torch.cuda.synchronize()  # or a kernel's fault would be blamed on the next check
        return result
