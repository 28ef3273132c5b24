"""A worker's process. Its argument is the descriptor of a socket to the engine."""

import gc
import os
import pickle
import select
import signal
import socket
import sys
import threading

from replica import steps
from replica.errors import SetupError
from replica.worker.process import FRAME

_POLL_S = 1e-4  # while the device works, for its result or for the next step


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the engine decides when this process ends
    watcher = threading.Thread(target=_end_with_engine, daemon=True)
    watcher.start()
    connection = socket.socket(fileno=os.dup(int(sys.argv[1])))  # a number that select can take

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += connection.recv(size - len(data), socket.MSG_WAITALL) or os._exit(0)
        return data

    def receive() -> bytes:
        return read(*FRAME.unpack(read(FRAME.size)))

    def send(message: bytes) -> None:
        connection.sendall(FRAME.pack(len(message)) + message)

    from replica.worker.device import open_kernels
    from replica.worker.runner import Worker
    from replica.worker.shard import Shard

    spec, rank, meeting_file = pickle.loads(receive())
    try:
        shard = Shard(rank, spec.settings.tensor_parallel_size)
        kernels = open_kernels(spec, shard)
        worker = Worker(spec, kernels, shard.join(meeting_file, kernels.device))
    except SetupError as error:
        send(pickle.dumps(error))
        return watcher.join()  # or another rank would fail first, for a reason that says less
    gc.freeze()  # a full collection of torch's objects would take several steps' time
    send(pickle.dumps(worker.info))
    while True:
        if worker.ready():
            result = worker.receive()
            if rank == 0:
                send(steps.encode(result))
        elif not worker.busy or select.select([connection], [], [], _POLL_S)[0]:
            worker.send(steps.decode_step(receive()))


def _end_with_engine() -> None:
    """Standard input closes when the engine dies, even while this process loads or computes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
