"""On a worker process's path, this enables profiling by signal, and the fake GPU under `--tiny`."""

import importlib
import sys

if "replica.worker" in sys.orig_argv:
    from benchmarks.gpu import profiling

    profiling.profile_on_signals()
    if profiling.interpreted():
        importlib.import_module("tests.support.gpu_workers.sitecustomize")
