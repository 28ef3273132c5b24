"""On PYTHONPATH, this gives workers a bug: they crash on any request with the seed 666."""

import os
import sys

if "replica.worker" in sys.orig_argv:
    from replica.protocol import steps

    decode = steps.decode_step

    def decode_or_crash(data):
        step = decode(data)
        if any(admitted.sampling.seed == 666 for admitted in step.new_requests):
            os._exit(139)
        return step

    steps.decode_step = decode_or_crash
