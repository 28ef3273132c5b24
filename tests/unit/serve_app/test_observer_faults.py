"""What watches an answer may fail or hang, and the answer must still end."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from replica.logger import logger
from replica.protocol.block_hashes import hash_blocks, root_hash
from replica.protocol.outputs import EngineOutput, EngineUpdate
from replica.protocol.requests import GenerationRequest
from replica.protocol.sampling_params import SamplingParams
from replica.settings import Settings
from router.view import FleetView
from serve_app.observability.aggregator import MetricsAggregator
from serve_app.observability.aggregator_client import InProcessAggregator
from serve_app.observability.log_writer import LogWriter
from serve_app.observability.meters import Meters
from serve_app.observability.misses.classifier import MissClassifier
from serve_app.observability.misses.origins import RawOrigin
from serve_app.observability.request_observer import RequestObserver
from tests.support.engines import prompt_of

ORIGIN = RawOrigin(None, None, False)
FIRST = prompt_of(400)
SECOND = [*FIRST[:200], 5, *FIRST[200:]]
UNLOCATED = {"reason": "diverged", "block": 12, "message": None, "offset": None, "end": None}
STAGES = [
    (RawOrigin, "opening", {"reason": "hit"}),
    (MetricsAggregator, "recall", {"reason": "hit"}),
    (RawOrigin, "locate", UNLOCATED),
]


def request_of(tokens):
    hashes = hash_blocks(root_hash("", ""), tokens, 16)
    return GenerationRequest("", "", "", tokens, SamplingParams(), hashes=hashes)


@pytest.fixture
def meters():
    return Meters([])


@pytest.fixture
def classifier(meters):
    return MissClassifier(Settings(model="none"), InProcessAggregator(), meters)


@pytest.fixture
def answer(meters, classifier):
    async def answer(tokens, cached):
        observer = RequestObserver(meters, classifier, FleetView())
        observer.on_rendered([ORIGIN])
        observer.on_send(0, request_of(tokens))
        observer.on_routed("new")
        update = EngineUpdate("a", True, [EngineOutput("", 0, [5], (), (), cached, None)], None)
        observer.on_update(0, update, 1, cached)
        return await observer.miss_reason()

    return answer


def fail(*_):
    raise RuntimeError


@pytest.mark.parametrize(("owner", "stage", "expected"), STAGES)
def test_a_stage_that_hangs_is_not_waited_for(answer, monkeypatch, owner, stage, expected):
    released, returned = threading.Event(), []

    async def run():
        await answer(FIRST, 0)
        monkeypatch.setattr(owner, stage, lambda *_: returned.append(released.wait(0.9)))
        return await answer(SECOND, 192)

    try:
        assert (asyncio.run(run()), returned) == (expected, [])
    finally:
        released.set()


@pytest.mark.parametrize(("owner", "stage", "expected"), STAGES)
def test_a_stage_that_fails_is_logged(
    answer, classifier, monkeypatch, caplog, owner, stage, expected
):
    monkeypatch.setattr(logger, "propagate", True)

    async def run():
        await answer(FIRST, 0)
        monkeypatch.setattr(owner, stage, fail)
        return [
            await classifier.predict(request_of(SECOND), ORIGIN, 192, 0),
            await answer(SECOND, 192),
        ]

    assert asyncio.run(run()) == [expected] * 2
    assert "raised RuntimeError" in caplog.text


@pytest.mark.parametrize("meter", ["routed", "queue", "generated", "prompt", "reasons"])
def test_a_broken_meter_fails_no_answer(answer, meters, meter):
    setattr(meters, meter, None)
    assert asyncio.run(answer(FIRST, 0)) == {"reason": "new"}


def test_a_log_that_nobody_reads_drops_lines_and_says_so():
    reading, writing = os.pipe()
    writer, lines = LogWriter(writing), [f"{number:0100d}" for number in range(12_000)]
    for line in lines:
        writer.write(line)
    with open(reading) as pipe, ThreadPoolExecutor(1) as thread:
        read = [pipe.readline().strip() for _ in range(2000)]
        rest = thread.submit(pipe.read)
        writer.write("last")
        writer.close()
        os.close(writing)
        *read, last = read + rest.result().splitlines()
    dropped = [int(line.split()[-1]) for line in read if "dropped" in line]
    assert (read[0], last) == (lines[0], "last")
    assert sum(dropped) == len(lines) - len(read) + len(dropped) > 0
