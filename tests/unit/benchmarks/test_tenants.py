"""The targets for fair shares, on a small simulated fleet, and the load workload that runs them."""

import json
import shlex

import pytest

from benchmarks.__main__ import parse
from benchmarks.servers import warmroute
from benchmarks.simulate import tenants
from benchmarks.simulate.cluster.tenant_fleet import Shape
from benchmarks.simulate.replay import Setup

pytestmark = pytest.mark.slow

SETUP = Setup(replicas=2, settings={"max_num_seqs": 32})


@pytest.fixture(autouse=True)
def few_clients(monkeypatch):
    monkeypatch.setattr(tenants, "_CLIENTS", 50)


def test_a_light_tenant_is_served_beside_a_flood():
    alone, plain, fair = tenants.flood(SETUP, tenants.SHAPES["prefill"], (4, 8))
    assert plain["light_429"] > plain["light_sent"] / 2
    assert fair["light_429"] == 0 < fair["light_sent"]
    assert fair["first_token_p50_ms"] <= 2 * alone["first_token_p50_ms"] + fair["step_ms"]
    assert fair["flood_tokens_per_s"] >= 0.9 * plain["flood_tokens_per_s"]


def test_weights_hold_across_replicas_that_begin_with_one_tenants_prefix_each():
    plain, fair = tenants.weights(SETUP, Shape(shared=8192, own=200, output=40), (6, 6))
    assert plain["service_ratio"] < 1.5
    assert fair["service_ratio"] == pytest.approx(3, rel=0.1)


@pytest.mark.long
def test_the_flood_workload_tells_a_server_with_tenants_from_one_without(tiny_model, tmp_path):
    command = warmroute(
        str(tiny_model), "--standalone", "--max-num-seqs=2", "--max-queued-requests=4"
    )
    flags = "--workload flood --seconds 5 --retrying-clients 60 --heavy-tokens 8 200 --seed 1"
    path = tmp_path / "rows.json"
    arguments = parse(["load", *flags.split(), "--serve", shlex.join(command), f"--json={path}"])
    arguments.run(arguments)
    _, fair, plain = json.loads(path.read_text())
    assert fair["light_429"] == 0 < fair["tokens_per_s"]
    assert plain["light_429"] > 0
