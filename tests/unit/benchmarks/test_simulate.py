"""The simulator: its timings against arithmetic done by hand, its rules, and its command."""

import json
import subprocess
import sys

import pytest

from benchmarks.sessions import Session, Turn
from benchmarks.simulate import baselines, search, traces
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.replay import Replay, Setup
from benchmarks.simulate.traces import Arrival, TraceError
from tests.support.children import ROOT

LINE = {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]}


def replay(trace, policy="prefix", replicas=8, speed=1.0, autoscale=False, **settings):
    return Replay(
        trace, Setup(policy, replicas, speed, settings=settings, autoscale=autoscale)
    ).run(lambda: None)


def simulate(*arguments):
    command = [sys.executable, "-m", "benchmarks", "simulate", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def finish_times(trace, monkeypatch):
    ends, on_output = [], Replay._on_output

    def note(self, output):
        on_output(self, output)
        ends.extend([self._events.now] if output.finish else [])

    monkeypatch.setattr(Replay, "_on_output", note)
    return replay(trace, replicas=1), ends


def test_a_lone_request_takes_what_the_formula_says(monkeypatch):
    trace = [Arrival(0, 10_240, 300, range(20)), Arrival(100, 10_752, 1, range(21))]
    result, ends = finish_times(trace, monkeypatch)
    first, second = 10_240 * 33e-6 + 10_240**2 / 2 * 1.09e-9, 512 * (33e-6 + 10_496 * 1.09e-9)
    assert ends == pytest.approx([first + 299 * (6.2e-3 + 10_390 * 50e-9), 100 + second], rel=2e-3)
    assert result["ttft_mean_s"] == pytest.approx((first + second) / 2, rel=0.01)
    assert result["hit_rate"] == 10_240 / (10_240 + 10_752)


def test_jumping_over_decode_steps_changes_next_to_nothing(monkeypatch):
    trace = [a._replace(time=a.time * 8) for a in traces.tenants(0.5)[:60]]
    jumping, ends = finish_times(trace, monkeypatch)
    jumped, end_after = list(ends), Replica._end_after
    ends.clear()
    monkeypatch.setattr(Replica, "_end_after", lambda self, _: end_after(self, 1))
    assert replay(trace, replicas=1) == pytest.approx(jumping, rel=0.03)
    assert ends == pytest.approx(jumped, abs=0.15)


@pytest.fixture(scope="module")
def conversations(shared_data):
    return traces.load(str(shared_data("mooncake_conversation_trace.jsonl")))[:1500]


@pytest.mark.slow
@pytest.mark.long
def test_each_part_adds_on_real_traffic(conversations):
    def run(policy="prefix", **settings):
        return replay(conversations, policy, speed=2.5, **settings)

    ours, baseline, tiered = run(), run("dynamo"), run(host_cache_gb=128)
    assert tiered["hit_rate"] > ours["hit_rate"] > baseline["hit_rate"]
    assert (
        ours["slo_attainment"] > baseline["slo_attainment"] > run("round_robin")["slo_attainment"]
    )


def test_rules_that_see_prefixes_reuse_more_than_those_that_do_not():
    trace = [arrival for arrival in traces.tenants(0.0) if arrival.blocks[0] < 11 * 12][:96]
    hits = {
        name: replay(trace, name, speed=0.5)["hit_rate"] for name in ("prefix", *baselines.NAMES)
    }
    blind = max(hits.pop("round_robin"), hits.pop("power_of_two"))
    assert min(hits.values()) > blind


@pytest.mark.slow
def test_an_autoscaled_fleet_shrinks_grows_and_stays_warm():
    busy = [a for a in traces.tenants(0.0) if a.blocks[0] < 11 * 45]
    quiet = [a._replace(time=n * 2.0, output_tokens=5) for n, a in enumerate(busy[:150])]
    trace = quiet + [a._replace(time=300 + n / 14) for n, a in enumerate(busy[150:1400])]
    warm, cold = (
        replay(trace, replicas=3, autoscale=True, enable_peer_copies=on) for on in (True, False)
    )
    assert 1.2 < warm["mean_replicas"] < 2.5
    assert warm["hit_rate"] > cold["hit_rate"]


def test_a_replay_that_stops_early_does_not_pass():
    hopeless = Replay(traces.tenants(0.0)[:100], Setup("round_robin", 1, 0.25))
    assert hopeless.run(lambda: None, stop_early=True)["slo_attainment"] < 0.9


@pytest.mark.parametrize("limit", [0.001, 0.3, 1.0, 2.7, 1e9])
def test_the_search_finds_the_largest_speed_that_passes(limit):
    found = search.capacity(lambda setup: setup.speed <= limit, Setup())
    assert found == 0 if limit < 0.01 else min(limit, 512) / 1.021 <= found <= limit


@pytest.mark.parametrize(("needed", "found"), [(1, 1), (8, 8), (21, 21), (999, None)])
def test_the_planner_finds_the_fewest_replicas(needed, found):
    assert search.fewest_replicas(lambda setup: setup.replicas >= needed, Setup()) == found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_trace_is_read_as_people_save_it(tmp_path, encoding, newline):
    lines = LINE | {"timestamp": 9000}, LINE | {"timestamp": 7000, "input_length": 1100.0}
    (tmp_path / "t").write_bytes((2 * newline).join(map(json.dumps, lines)).encode(encoding))
    arrivals = traces.load(str(tmp_path / "t"))
    assert [(a.time, repr(a.prompt_tokens)) for a in arrivals] == [(0, "1100"), (2, "1100")]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        (json.dumps(LINE | {"timestamp": float("nan")}), "timestamp"),
        (json.dumps(LINE | {"input_length": "9"}), "input_length"),
        (json.dumps(LINE | {"output_length": -1}), "output_length"),
        (json.dumps(LINE | {"hash_ids": [1]}), "1100 tokens need 3 hash_ids"),
    ],
)
def test_a_malformed_line_is_named_by_its_number(tmp_path, line, said):
    (tmp_path / "t").write_text(f"{json.dumps(LINE)}\n\n{line}\n")
    with pytest.raises(TraceError, match=f"line 3: {said}"):
        traces.load(str(tmp_path / "t"))


def test_the_command(tmp_path):
    giant = LINE | {"input_length": 512_000, "hash_ids": [*range(1000)]}
    lines = [LINE | {"timestamp": 1000 * n} for n in range(19)] + [giant]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, lines)))
    ended = simulate(tmp_path / "t", "--json", "--capacity", "--plan", "--plot", tmp_path / "p.png")
    results = json.loads(ended.stdout)
    assert list(results) == ["prefix", *baselines.NAMES]
    assert results["prefix"]["hit_rate"] == 18 * 1024 / (19 * 1100 + 512_000)
    for result in results.values():
        assert (result["slo_attainment"], result["refused"], result["replicas_needed"]) == (
            0.95,
            1,
            1,
        )
        assert 0 < result["ttft_mean_s"] <= result["ttft_p99_s"] < result["capacity"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    ended = simulate(tmp_path / "none")
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1)


def session_of(*turns, shared=8):
    """Turns are (think time, blocks of 512 tokens). The leading `shared` are in every session."""
    ids = [*range(-1, -1 - shared, -1), *range(1000)]
    return Session(
        "",
        512,
        [
            Turn(
                n - 1 if n else None, think_s, 512 * blocks + 1, 100, ids[:blocks], calls_tool=True
            )
            for n, (think_s, blocks) in enumerate(turns)
        ],
    )


def test_a_turn_starts_when_the_last_has_ended_and_its_think_time_has_passed(monkeypatch):
    trace = traces.of_sessions([session_of((0, 20), (7, 21))], hours=1e-9)
    result, (first, second) = finish_times(trace, monkeypatch)
    prefill_s, decode_s = 513 * (33e-6 + 10_496 * 1.09e-9), 99 * (6.2e-3 + 10_800 * 50e-9)
    assert second - first == pytest.approx(7 + prefill_s + decode_s, rel=1e-3)
    assert result["hit_rate"] == 20 * 512 / (41 * 512 + 2)


def test_sessions_share_their_system_prompt_and_nothing_else_even_when_used_again():
    trace = traces.of_sessions([session_of((0, 20))], hours=6)
    assert len(trace) > 3
    assert trace == traces.of_sessions([session_of((0, 20))], hours=12)[: len(trace)]
    hits = replay(trace, replicas=1)["hit_rate"] * len(trace) * (20 * 512 + 1)
    assert hits == pytest.approx((len(trace) - 1) * 8 * 512)


@pytest.mark.parametrize(("store_bytes_per_s", "reused"), [(1e10, 60), (1e8, 8)])
def test_an_evicted_session_comes_back_from_the_store_if_that_is_quick(store_bytes_per_s, reused):
    ours = traces.of_sessions([session_of((0, 60), (600, 61))], hours=1e-9)
    other = Arrival(300, 69 * 512 + 1, 1, [*ours[0].blocks[:8], *range(5000, 5062)])
    hardware = Hardware(kv_tokens=70 * 512 + 1, store_bytes_per_s=store_bytes_per_s)
    setup = Setup(replicas=1, hardware=hardware, settings={"kv_store": "simulated"})
    hits = Replay([*ours, other], setup).run(lambda: None)["hit_rate"] * (190 * 512 + 3)
    assert hits == pytest.approx((8 + reused) * 512)


@pytest.mark.parametrize("settings", [{}, {"kv_store": "simulated"}, {"host_cache_gb": 4}])
def test_a_hybrid_models_sessions_reuse_as_much_from_a_few_snapshots(settings):
    trace = traces.of_sessions([session_of((0, 60), (5, 64), (600, 70), (5, 71))], hours=3)
    plain, hybrid = (
        Replay(trace, Setup(replicas=2, hardware=hardware, settings=settings)).run(lambda: None)
        for hardware in (Hardware(), Hardware(state_bytes=200 << 20))
    )
    assert hybrid["hit_rate"] == plain["hit_rate"] > 0.7
    assert 0 < hybrid["snapshot_share"] < 0.1


def test_the_command_reads_sessions(tmp_path):
    request = {"t": 0, "in": 640, "out": 1, "hash_ids": [*range(10)], "think_time": 1}
    (tmp_path / "s.json").write_text(json.dumps({"block_size": 64, "requests": [request] * 2}))
    flags = "--policy", "prefix", "--json", "--capacity", "--hours", 0.01, "--speed", 500
    result = json.loads(simulate(tmp_path, *flags).stdout)["prefix"]
    assert (result["hit_rate"], result["sessions_per_hour"]) == (0.4, result["capacity"])
    (tmp_path / "s.json").write_text("{")
    assert simulate(tmp_path).stderr.startswith("simulate: s.json, line 1: not JSON")
