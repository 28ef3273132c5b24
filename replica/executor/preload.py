"""A worker that loads its model before the replica that will use it exists.

Its parent passes the worker's descriptors over a Unix socket to the first replica that asks, and
closes its own. From then on the worker ends with that replica, like one that the replica spawned.
"""

import asyncio
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from replica.executor.channel import EngineEnd, framed
from replica.executor.process import Rank, WorkerProcess
from replica.model_config.spec import ModelSpec


@contextmanager
def preloading(spec: ModelSpec) -> Iterator[str | None]:
    """Start a worker, and give the address for `take_over`, or None if there is no such worker.

    There is none for a GPU, which a worker may use only once its replica has been assigned it.
    """
    settings = spec.settings
    if settings.device != "cpu" or settings.tensor_parallel_size > 1 or not settings.min_replicas:
        yield None
        return
    folder = TemporaryDirectory(prefix="warmroute")  # which only this user can enter
    with folder, socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address := os.path.join(folder.name, "worker"))
        except OSError:  # the path is too long for a socket
            yield None
            return
        listener.listen()
        rank = Rank.spawn(own_group=True)

        def offer() -> None:
            # What the worker says meanwhile, an error too, waits in its socket for the replica.
            with suppress(OSError), folder, listener:
                rank.steps.socket.sendall(framed(pickle.dumps((spec, 0, None))))
                with listener.accept()[0] as replica:
                    ends = [channel.socket.fileno() for channel in rank.channels]
                    socket.send_fds(replica, [b"%d" % rank.pid], [*ends, rank.stdin.fileno()])
            rank.disconnect()

        threading.Thread(target=offer, daemon=True).start()
        try:
            yield address
        finally:
            rank.kill()
            rank.wait()  # only now, so that the pid which its replica may kill is never reused


async def take_over(spec: ModelSpec, address: str | None) -> WorkerProcess | None:
    """The preloaded worker, once it is ready, or None if another replica has taken it."""
    if address is None or (rank := await asyncio.to_thread(_receive, address)) is None:
        return None
    worker = WorkerProcess(1, preloaded=rank)
    await worker.load(spec)
    return worker


def _receive(address: str) -> Rank | None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as parent:
        parent.connect(address)
        pid, descriptors, _, _ = socket.recv_fds(parent, 32, 4)
        if descriptors:
            *ends, stdin = descriptors
            steps, grammars, adapters = (EngineEnd(socket.socket(fileno=n)) for n in ends)
            return Rank(int(pid), steps, grammars, adapters, os.fdopen(stdin, "wb"))
    return None
