"""A worker's process. Its arguments are the descriptors of its three sockets to the engine.

While it starts, it sends the name of each stage, and then its WorkerInfo or a SetupError.
"""

import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from replica.errors import SetupError
from replica.executor import adapter_cache, grammar_cache
from replica.executor.allocator import reuse_large_buffers
from replica.executor.channel import WorkerEnd
from replica.heap import settle_heap


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)  # the engine decides when this process ends
    watcher = threading.Thread(target=_end_with_engine, daemon=True)
    watcher.start()
    channel, grammars, adapters = (WorkerEnd(int(descriptor)) for descriptor in sys.argv[1:])

    gc.disable()  # the imports make many objects, and little garbage
    from replica.worker.device import create_kernels
    from replica.worker.layers.tensor_parallel import Shard
    from replica.worker.loop import serve_steps
    from replica.worker.model_runner import ModelRunner

    gc.freeze()
    gc.enable()
    spec, rank, rendezvous_file = pickle.loads(channel.read())
    channel.write(pickle.dumps("load"))
    try:
        shard = Shard(rank, spec.settings.tensor_parallel_size)
        kernels = create_kernels(spec, shard)
        with _on_compile(spec.settings.device, lambda: channel.write(pickle.dumps("compile"))):
            runner = ModelRunner(spec, kernels, shard.join(rendezvous_file, kernels.device))
    except SetupError as error:
        channel.write(pickle.dumps(error))
        return watcher.join()  # or another rank would fail first, for a reason that says less
    grammar_masks = runner.grammar_masks
    grammar_masks.compiler.prepare()
    arguments = grammars, grammar_masks.precompile, grammar_masks.evict
    threading.Thread(target=grammar_cache.serve, args=arguments, daemon=True).start()
    if runner.adapters:
        staging = adapters, runner.adapters.stage
        threading.Thread(target=adapter_cache.serve, args=staging, daemon=True).start()
    settle_heap()
    if spec.settings.kv_store:
        reuse_large_buffers()
    channel.write(pickle.dumps(runner.info))
    serve_steps(runner, channel, is_driver=rank == 0)


@contextmanager
def _on_compile(device: str, report: Callable[[], None]) -> Iterator[None]:
    """Call `report` whenever a kernel that is not in the disk cache is compiled."""
    if device == "cpu":
        from numba.core import event

        class Listener(event.Listener):  # type: ignore[misc]
            def on_start(self, _: object) -> None:
                report()

            def on_end(self, _: object) -> None:
                pass

        with event.install_listener("numba:compile", Listener()):
            yield
    else:
        from triton import knobs

        def listener(*, cache_hit: bool, **_: object) -> None:
            if not cache_hit:
                report()

        with knobs.compilation.scope():
            knobs.compilation.listener = listener
            yield


def _end_with_engine() -> None:
    """Standard input closes when the engine dies, even while this process loads or computes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
