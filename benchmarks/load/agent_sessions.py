"""Turns recorded agent sessions into chats whose text is shared where their block ids are."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice
from random import Random

from benchmarks.load.workloads import AgentSession, AgentTurn, Workload, words
from benchmarks.sessions import Session, Turn

_CONCURRENCY = 8


def agent_workload(
    sessions: Sequence[Session],
    count: int,
    shrink: int,
    speed: float,
    max_think_s: float,
    rng: Random,
) -> Workload:
    """The first `count` sessions. If there are too few, they come again with other text.

    Lengths are divided by `shrink`. Think times are cut to `max_think_s`, and divided by `speed`.
    """
    salt, replayed = f"{rng.getrandbits(64):016x}", []
    for number, session in enumerate(islice(cycle(sessions), count)):
        key = f"{salt}-{number}"
        turns = [
            turn._replace(think_s=min(turn.think_s, max_think_s) / speed)
            for turn in _turns(session, salt, key, shrink)
        ]
        replayed.append(AgentSession(key, turns))
    return Workload([], _CONCURRENCY, sessions=replayed)


def _turns(session: Session, salt: str, key: str, shrink: int) -> list[AgentTurn]:
    size = session.block_size

    @cache
    def block_text(depth: int, block: int) -> str:
        tokens = (depth + 1) * size // shrink - depth * size // shrink
        return words(Random(f"{salt if block < 0 else key} {block}"), tokens)

    def text(turn: Turn, start: int, end: int | None = None) -> str:
        blocks = enumerate(turn.blocks[start:end], start)
        return " ".join(filter(None, (block_text(*block) for block in blocks)))

    turns = []
    for turn in session.turns:
        system, extends, with_reply = "", _longest_prefix(session.turns, turn), False
        if extends is None:
            start = next((n for n, block in enumerate(turn.blocks) if block >= 0), len(turn.blocks))
            system = text(turn, 0, start)
        else:
            # The server's own answer takes the place of the recorded one, unless the prompt grew
            # too little to hold that: a client may drop the reasoning.
            earlier = session.turns[extends]
            with_reply = turn.prompt_tokens - earlier.prompt_tokens >= earlier.output_tokens
            start = len(earlier.blocks) + with_reply * round(earlier.output_tokens / size)
        user, max_tokens = text(turn, start) or "Go on", max(1, turn.output_tokens // shrink)
        turns.append(
            AgentTurn(turn.after, turn.think_s, extends, with_reply, system, user, max_tokens)
        )
    return turns


def _longest_prefix(turns: Sequence[Turn], turn: Turn) -> int | None:
    """Of the turns that have ended before this one, the longest whose whole prompt begins it."""
    best, length, index = None, 0, turn.after
    while index is not None:
        blocks = turns[index].blocks
        if len(blocks) > length and blocks == turn.blocks[: len(blocks)]:
            best, length = index, len(blocks)
        index = turns[index].after
    return best
