"""The command. Triton is imported late, since it reads TRITON_INTERPRET at import."""

import argparse
import importlib
import os
import sys
import time
import traceback
from contextlib import ExitStack

from benchmarks.gpu.scale import FULL, TINY, Scale
from replica.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tiny", action="store_true", help="Run at toy sizes in Triton's interpreter, with no GPU."
    )


def run(arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        if arguments.tiny:
            os.environ["TRITON_INTERPRET"] = "1"
            stack.enter_context(
                importlib.import_module("tests.support.fake_cuda").interpreted_gpu()
            )
            print("This is Triton's interpreter: the checks count, and the figures mean nothing.")
        try:
            failures = _run_all(TINY if arguments.tiny else FULL)
        except SetupError as error:
            sys.exit(f"{error}. Without a GPU, pass --tiny.")
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


def _run_all(scale: Scale) -> list[str]:
    """Go on after a mismatch, since time on a GPU may be hard to come by."""
    import torch

    from replica.worker import device
    from replica.worker.shard import Shard

    card, began, failures = device.take_gpu(Shard()), time.monotonic(), []
    import triton

    from benchmarks.gpu import engine_checks, engine_speed, kernel_checks, kernel_speed

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    parts = kernel_checks, engine_checks, kernel_speed, engine_speed
    for part in parts:
        for name, job in part.jobs(scale, card):
            try:
                with torch.inference_mode():
                    print(f"{name}: {job() or 'ok'}", flush=True)
            except Exception:
                traceback.print_exc()
                failures.append(name)
    print(f"Done in {time.monotonic() - began:.0f} s.")
    return failures
