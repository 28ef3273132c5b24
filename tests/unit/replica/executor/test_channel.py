"""Messages of every size cross a real socket whole and in order."""

import asyncio
import random
import socket

import pytest
import uvloop

from replica.errors import WorkerError
from replica.executor.channel import EngineEnd, WorkerEnd, framed

SIZES = [0, 1, 65_531, 65_532, 65_533, 7, 300_000, 0, 9_000_000, 40_000, 40_000, 3]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])  # Ray's replicas run on uvloop
def test_messages_come_back_whatever_pieces_they_arrive_in(run):
    rng = random.Random(0)
    messages = [rng.randbytes(size) for size in SIZES]

    def echo(worker):
        received = [worker.read(), *(worker.read_large() for _ in messages), worker.read()]
        rest = memoryview(b"".join(framed(bytes(message)) for message in received))
        with worker.socket:
            while rest:
                rest = rest[worker.socket.send(rest[: rng.choice([1, 2, 5, 999, 70_000])]) :]
            worker.socket.shutdown(socket.SHUT_WR)

    async def main():
        engine = EngineEnd()
        await engine.open()
        with engine.theirs:
            worker = WorkerEnd(engine.theirs.fileno())
        engine.write(b"first", messages)
        engine.write(b"last")
        await asyncio.to_thread(echo, worker)
        assert [await engine.read() for _ in range(len(SIZES) + 2)] == [
            b"first",
            *messages,
            b"last",
        ]
        for _ in range(2):
            with pytest.raises(WorkerError, match="has ended"):
                await engine.read()
            engine.write(b"to nobody", messages)
        engine.close()

    run(main())
