"""What marks do to reuse, on recorded Claude Code sessions and a simulated replica."""

import hashlib
import json
import math
import tarfile
from random import Random

import pytest

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.cluster.store import Store
from benchmarks.simulate.replay import Setup, spec_of
from benchmarks.simulate.traces import BLOCK
from replica.protocol.requests import GenerationRequest, RetainedPrefix
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.token_ids import token_ids

SESSIONS, TURNS, SPAN_S = 40, 40, 1800
# The seconds of each session's marks.
MARKS = {
    "none": lambda session: 0,
    "5 minutes": lambda session: 300,
    "5 minutes, a quarter 24 hours": lambda session: 300 if session % 4 else 86400,
    "none, a quarter 24 hours": lambda session: 0 if session % 4 else 86400,
}


def read_turns(path):
    """Each is (time, session, output tokens, block hashes). Sessions share nothing."""
    rng, turns = Random(0), []
    with tarfile.open(path) as archive:
        files = {m.name: archive.extractfile(m).read() for m in archive if m.name.endswith("json")}
    for session, name in enumerate(sorted(files)[:SESSIONS]):
        trace, start = json.loads(files[name]), rng.uniform(0, SPAN_S)
        fitting = [r for r in trace["requests"] if r.get("in", math.inf) < 200_000]
        for request in [r for r in fitting if r["t"] < SPAN_S][:TURNS]:
            ids, step = request["hash_ids"], BLOCK // trace["block_size"]
            chain, hashes = hashlib.blake2b(name.encode(), digest_size=16), []
            for end in range(step, len(ids) + 1, step):
                chain.update(repr(ids[end - step : end]).encode())
                hashes.append(chain.digest())
            turns.append((start + request["t"], session, min(request["out"], 500) or 1, hashes))
    return sorted(turns)


def reuse(turns, seconds_of):
    hardware, events, cached, total = Hardware(kv_tokens=840_000), Events(), {}, 0

    def on_output(output):
        cached[output.request_id] = output.cached_tokens

    replica = Replica("", spec_of(Setup(hardware=hardware)), hardware, events, on_output, Store(0))
    for number, (time, session, output, hashes) in enumerate(turns, 1):
        length, seconds = BLOCK * len(hashes) + 1, seconds_of(session)
        request = GenerationRequest(
            id=str(number),
            tokenizer_fingerprint="",
            fingerprint="",
            prompt=token_ids(bytes(4 * length)),
            sampling=SamplingParams(max_tokens=output, seed=number),
            hashes=hashes,
            retention=(RetainedPrefix(length, seconds),) if seconds else (),
        )
        events.run_until(time)
        replica.engine.add_request(request)
        replica.changed()
        total += length
    events.run_until(math.inf)
    replica.engine.check()
    assert replica.engine.counters().evictions > 5 * replica.engine.block_pool.total
    return sum(cached.values()) / total


@pytest.mark.slow
@pytest.mark.long
def test_marks_as_claude_code_sets_them_do_not_lower_reuse(shared_data):
    turns = read_turns(shared_data("agent_sessions.tar.xz"))
    rates = {name: reuse(turns, seconds_of) for name, seconds_of in MARKS.items()}
    print(len(turns), "requests:", {name: f"{rate:.2%}" for name, rate in rates.items()})
    assert rates["5 minutes"] > rates["none"] - 0.002
    assert rates["5 minutes, a quarter 24 hours"] > rates["none"] - 0.002
    assert rates["none, a quarter 24 hours"] > rates["none"] - 0.03
