"""Workloads read from ShareGPT datasets and Mooncake traces."""

import json
import sys
from itertools import islice, pairwise
from pathlib import Path
from random import Random

from benchmarks.load.workloads import Chat, Turn, Workload, text

_BLOCK = 512  # tokens behind each of a Mooncake trace's ids
_CHARACTERS_PER_TOKEN = 4
_MALFORMED = OSError, ValueError, KeyError, TypeError


def sharegpt(path: Path, count: int, rng: Random) -> Workload:
    """Sample `count` conversations. Each turn asks for about as many tokens as its reply has."""
    chats = []
    try:
        for record in json.loads(path.read_bytes()):
            turns = [
                Turn(message["value"], max(1, len(reply["value"]) // _CHARACTERS_PER_TOKEN))
                for message, reply in pairwise(record["conversations"])
                if message["from"] in ("human", "user") and reply["from"] != message["from"]
            ]
            chats += [turns] if turns else []
    except _MALFORMED as error:
        sys.exit(f"{path} is not a ShareGPT file: {error!r}")
    if not chats:
        sys.exit(f"{path} has no question with an answer")
    system = text(rng, 16)  # new each time, so that a repeat reuses nothing of an earlier one
    return Workload([Chat(system, t) for t in rng.sample(chats, min(count, len(chats)))], 8)


def mooncake(path: Path, count: int, shrink: int, speed: float, rng: Random) -> Workload:
    """The first `count` requests of a trace, in which equal hash ids become equal text.

    Lengths are divided by `shrink`, and times by `speed`.
    """
    chats, salt, number = [], rng.random(), 1
    try:
        with path.open() as lines:
            for line in islice(filter(str.strip, lines), count):
                record, blocks = json.loads(line), []
                for index, block in enumerate(record["hash_ids"]):
                    tokens = min(_BLOCK, record["input_length"] - index * _BLOCK)
                    blocks.append(text(Random(f"{salt} {block}"), max(1, tokens // shrink)))
                turn = Turn(" ".join(blocks), max(1, record["output_length"] // shrink))
                chats.append(Chat("", [turn], record["timestamp"] / 1000 / speed))
                number += 1
    except _MALFORMED as error:
        sys.exit(f"{path}, line {number}, is not part of a Mooncake trace: {error!r}")
    if not chats:
        sys.exit(f"{path} is empty")
    return Workload([chat._replace(at=chat.at - chats[0].at) for chat in chats], None)
