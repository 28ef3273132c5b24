"""The worker's process. Its argument is the descriptor of a socket to the engine."""

import os
import pickle
import signal
import socket
import sys
import threading

from replica import steps
from replica.errors import SetupError
from replica.worker.process import FRAME


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the engine decides when this process ends
    threading.Thread(target=_end_with_engine, daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[1]))
    reader = connection.makefile("rb")

    def receive() -> bytes:
        header = reader.read(FRAME.size)
        if len(header) < FRAME.size:
            os._exit(0)
        return reader.read(*FRAME.unpack(header))

    def send(message: bytes) -> None:
        connection.sendall(FRAME.pack(len(message)) + message)

    from replica.worker.runner import Worker

    try:
        worker = Worker(pickle.loads(receive()))
    except SetupError as error:
        send(pickle.dumps(error))
        return
    send(pickle.dumps(worker.info))
    while True:
        send(steps.encode(worker.execute(steps.decode_step(receive()))))


def _end_with_engine() -> None:
    """Standard input closes when the engine dies, even while this process loads or computes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
