"""`simulate flood` and `simulate weights`: fair shares, beside the same fleet with no tenants."""

from collections.abc import Iterator

import numpy as np

from benchmarks.rows import Row
from benchmarks.simulate.cluster.tenant_fleet import Outcome, Shape, TenantFleet, Traffic
from benchmarks.simulate.replay import Setup
from replica.protocol.requests import TenantShare

SHAPES = {
    "prefill": Shape(shared=0, own=4000, output=20),
    "decode": Shape(shared=0, own=200, output=400),
    "long": Shape(shared=0, own=16_000, output=300),  # which fills the KV cache
    "shared": Shape(shared=8192, own=200, output=200),
}
_LIGHT = Traffic(TenantShare("light"), Shape(shared=2048, own=600, output=50))
_FLOOD_FACTOR = 10
_GATEWAYS = 2
_CLIENTS = 400  # for each replica, which saturates it
_WARM_UP_S, _MEASURED_S = 15.0, 30.0


def flood(setup: Setup, shape: Shape, times_s: tuple[float, float]) -> Iterator[Row]:
    """A light tenant alone, and then beside ten times the requests that the fleet can serve."""
    heavy = Traffic(TenantShare("flood"), shape, clients=_CLIENTS * setup.replicas)
    capacity = TenantFleet(setup, _GATEWAYS, False).run([heavy], *times_s)["flood"]
    rate = _FLOOD_FACTOR * capacity.counts["finished"] / times_s[1]
    alone = _LIGHT._replace(rate=setup.replicas)  # one request a second for each
    both = [alone, heavy._replace(clients=0, rate=rate)]
    for name, traffic, has_tenants in (
        ("alone", [alone], True),
        ("no tenants", both, False),
        ("fair shares", both, True),
    ):
        outcomes = (fleet := TenantFleet(setup, _GATEWAYS, has_tenants)).run(traffic, *times_s)
        light = outcomes["light"]
        p50, p99 = 1000 * np.percentile(light.first_token_s or [np.inf], [50, 99], method="lower")
        yield {
            "run": name,
            "light_sent": light.counts["sent"],
            "light_429": light.counts["refused"],
            "first_token_p50_ms": p50,
            "first_token_p99_ms": p99,
            "step_ms": 1000 * fleet.mean_step_s,
            "tokens_per_s": _tokens(*outcomes.values()) / times_s[1],
            "flood_tokens_per_s": _tokens(outcomes["flood"]) / times_s[1],
        }


def weights(setup: Setup, shape: Shape, times_s: tuple[float, float]) -> Iterator[Row]:
    """Two tenants that saturate the fleet. The one with 3 times the weight has half the clients.

    Their prefixes begin on different replicas.
    """
    clients, last = _CLIENTS * setup.replicas, setup.replicas - 1
    traffic = [
        Traffic(TenantShare("a", 3.0), shape, clients, home=0),
        Traffic(TenantShare("b", 1.0), shape, 2 * clients, home=last),
    ]
    for name, has_tenants in ("no tenants", False), ("fair shares", True):
        outcomes = TenantFleet(setup, _GATEWAYS, has_tenants).run(traffic, *times_s)
        yield {
            "run": name,
            "service_ratio": outcomes["a"].service / max(1, outcomes["b"].service),
            "tokens_per_s": _tokens(*outcomes.values()) / times_s[1],
        }


SCENARIOS = {"flood": flood, "weights": weights}


def run(scenario: str, setup: Setup, loads: list[str] | None) -> Iterator[Row]:
    for name in loads or SHAPES:
        for row in SCENARIOS[scenario](setup, SHAPES[name], (_WARM_UP_S, _MEASURED_S)):
            yield {"load": name} | row


def _tokens(*outcomes: Outcome) -> int:
    """Those that were computed, each once."""
    return sum(outcome.counts["prefilled"] + outcome.counts["generated"] for outcome in outcomes)
