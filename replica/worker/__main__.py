"""A worker's process. Its arguments are the descriptors of its two sockets to the engine."""

import gc
import os
import pickle
import signal
import sys
import threading

from replica.errors import SetupError
from replica.executor import grammar_cache
from replica.executor.channel import WorkerEnd


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the engine decides when this process ends
    watcher = threading.Thread(target=_end_with_engine, daemon=True)
    watcher.start()
    engine, grammars = (WorkerEnd(int(descriptor)) for descriptor in sys.argv[1:])

    from replica.worker.device import open_kernels
    from replica.worker.layers.tensor_parallel import Shard
    from replica.worker.loop import serve_steps
    from replica.worker.model_runner import ModelRunner

    spec, rank, meeting_file = pickle.loads(engine.read())
    try:
        shard = Shard(rank, spec.settings.tensor_parallel_size)
        kernels = open_kernels(spec, shard)
        worker = ModelRunner(spec, kernels, shard.join(meeting_file, kernels.device))
    except SetupError as error:
        engine.write(pickle.dumps(error))
        return watcher.join()  # or another rank would fail first, for a reason that says less
    constraints = worker.constraints
    constraints.compiler.prepare()
    orders = grammars, constraints.keep, constraints.drop
    threading.Thread(target=grammar_cache.serve, args=orders, daemon=True).start()
    gc.freeze()  # a full collection of torch's objects would take several steps' time
    engine.write(pickle.dumps(worker.info))
    serve_steps(worker, engine, reports=rank == 0)


def _end_with_engine() -> None:
    """Standard input closes when the engine dies, even while this process loads or computes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
