"""On PYTHONPATH, this gives each worker process a GPU that is Triton's interpreter."""

import sys

if "replica.worker" in sys.orig_argv:
    from tests.support.gpu.fake_cuda import interpreted_gpu

    card = interpreted_gpu()
    card.__enter__()
