"""Traces: read in Mooncake's format, generated, or made of agents' sessions."""

import io
import json
import math
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from benchmarks.sessions import Session

BLOCK = 512  # tokens for each of a line's hash_ids
_TENANTS, _SYSTEM_TOKENS, _REQUESTS, _REQUESTS_PER_S = 150, 6000, 5000, 50


class Arrival(NamedTuple):
    """One request of a trace."""

    time: float  # in seconds from the first, or from the end of the request that it comes `after`
    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[int]  # equal ids mean an equal prefix
    after: int | None = None  # an index in the trace
    session: int | None = None
    has_tool_results: bool = False  # an earlier answer of its conversation has called a tool
    calls_tool: bool = False  # the answer ends in a tool call
    follows_call: bool = False  # the answer before it did
    system_blocks: int = 0  # its tools and system prompt, where the trace tells


class TraceError(ValueError):
    pass


def load(name: str) -> list[Arrival]:
    """Read a trace file, or generate `tenants` or `hot-tenant` if no file has that name."""
    if name in ("tenants", "hot-tenant") and not Path(name).exists():
        return tenants(0.5 if name == "hot-tenant" else 0.0)
    try:
        raw = Path(name).read_bytes()
    except OSError as error:
        raise TraceError(f"cannot read {name}: {error.strerror}") from error
    arrivals = []
    lines = io.StringIO(raw.decode(json.detect_encoding(raw), "replace"), newline=None)
    for number, line in enumerate(lines, 1):
        try:
            arrivals += [_parse(json.loads(line, parse_float=_number))] if line.strip() else []
        except (ValueError, OverflowError, RecursionError) as error:
            reason = f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise TraceError(f"{name}, line {number}: {reason}") from error
    if not arrivals:
        raise TraceError(f"{name} has no requests")
    return from_zero(sorted(arrivals, key=lambda arrival: arrival.time))


def from_zero(arrivals: Sequence[Arrival]) -> list[Arrival]:
    return [arrival._replace(time=arrival.time - arrivals[0].time) for arrival in arrivals]


def tenants(hot_share: float) -> list[Arrival]:
    """Generate Poisson arrivals, with questions and outputs of 200 tokens on average.

    Each has its tenant's system prompt, and an extra `hot_share` of them go to tenant 0.
    """
    rng, now, arrivals, system_blocks = Random(0), 0.0, [], _SYSTEM_TOKENS // BLOCK
    fresh = count(_TENANTS * system_blocks)
    for _ in range(_REQUESTS):
        tenant = 0 if rng.random() < hot_share else rng.randrange(_TENANTS)
        question, output = (20 + int(rng.expovariate(1 / 180)) for _ in range(2))
        length, blocks = (
            _SYSTEM_TOKENS + question,
            [*range(tenant * system_blocks, (tenant + 1) * system_blocks)],
        )
        blocks += (next(fresh) for _ in range(-(-length // BLOCK) - system_blocks))
        arrivals.append(Arrival(now, length, output, blocks))
        now += rng.expovariate(_REQUESTS_PER_S)
    return arrivals


def of_sessions(sessions: Sequence[Session], hours: float, seed: int = 0) -> list[Arrival]:
    """Start sessions at random, as many in an hour as there are. A longer trace extends a shorter.

    When all have been used they are used again, with new text after their tools and system prompt.
    """
    rng, now, arrivals, order = Random(seed), 0.0, list[Arrival](), list[int]()
    converted = [_in_our_blocks(session) for session in sessions]
    for number in count():
        if now >= 3600 * hours:
            break
        order = order or rng.sample(range(len(sessions)), len(sessions))
        first, index = len(arrivals), order.pop()
        for turn, ids in zip(sessions[index].turns, converted[index], strict=True):
            last = None if turn.after is None else arrivals[first + turn.after]
            arrivals.append(
                Arrival(
                    time=turn.think_s + (now if turn.after is None else 0),
                    prompt_tokens=turn.prompt_tokens,
                    output_tokens=turn.output_tokens,
                    blocks=[block if block < 0 else block << 32 | number for block in ids],
                    after=None if turn.after is None else first + turn.after,
                    session=number,
                    has_tool_results=bool(last and (last.calls_tool or last.has_tool_results)),
                    calls_tool=turn.calls_tool,
                    follows_call=bool(last and last.calls_tool),
                    system_blocks=sum(1 for _ in takewhile((0).__gt__, ids)),
                )
            )
        now += rng.expovariate(len(sessions) / 3600)
    return arrivals


def _in_our_blocks(session: Session) -> list[Sequence[int]]:
    """Each turn's ids for blocks of BLOCK tokens: that of the recorded block in which each ends."""
    size = session.block_size
    return [
        [
            turn.blocks[min((end - 1) // size, len(turn.blocks) - 1)] if turn.blocks else 0
            for end in range(BLOCK, turn.prompt_tokens + 1, BLOCK)
        ]
        for turn in session.turns
    ]


def _number(text: str) -> float:
    """Parse 3.0 as an int, because data frames write whole numbers that way."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**53 else value


def _parse(line: Any) -> Arrival:
    if not isinstance(line, dict):
        raise ValueError("not a JSON object")
    time, blocks = line.get("timestamp"), line.get("hash_ids")
    if type(time) not in (int, float) or not math.isfinite(line["timestamp"]):
        raise ValueError("timestamp must be a number of milliseconds")
    for key, minimum in ("input_length", 1), ("output_length", 0):
        if type(line.get(key)) is not int or not minimum <= line[key] < 2**24:
            raise ValueError(f"{key} must be a whole number from {minimum} to {2**24 - 1}")
    if not isinstance(blocks, list) or any(type(block) is not int for block in blocks):
        raise ValueError("hash_ids must be a list of whole numbers")
    length = line["input_length"]
    if not length // BLOCK <= len(blocks) <= length // BLOCK + 1:
        raise ValueError(
            f"{length} tokens need {-(-length // BLOCK)} hash_ids, one for each {BLOCK}"
        )
    return Arrival(line["timestamp"] / 1000, length, max(1, line["output_length"]), blocks)
