"""Workloads from files."""

import json
import sys
from itertools import islice, pairwise
from pathlib import Path
from random import Random

from benchmarks.load.workloads import Chat, Turn, Workload, text

_BLOCK = 512  # tokens behind each of a Mooncake trace's ids
_CHARACTERS_PER_TOKEN = 4
_MALFORMED = OSError, ValueError, KeyError, TypeError


def sharegpt(path: Path, count: int, chance: Random) -> Workload:
    """Each question asks for about as many tokens as its recorded answer has."""
    chats = []
    try:
        for record in json.loads(path.read_bytes()):
            turns = [
                Turn(said["value"], max(1, len(reply["value"]) // _CHARACTERS_PER_TOKEN))
                for said, reply in pairwise(record["conversations"])
                if said["from"] in ("human", "user") and reply["from"] != said["from"]
            ]
            chats += [turns] if turns else []
    except _MALFORMED as error:
        sys.exit(f"{path} is not a ShareGPT file: {error!r}")
    if not chats:
        sys.exit(f"{path} has no question with an answer")
    system = text(chance, 16)  # new each time, so that a repeat reuses nothing of an earlier one
    return Workload([Chat(system, t) for t in chance.sample(chats, min(count, len(chats)))], 8)


def mooncake(path: Path, count: int, shrink: int, speed: float, chance: Random) -> Workload:
    """Lengths are divided by `shrink`, and times by `speed`. Equal ids become equal text."""
    chats, salt, number = [], chance.random(), 1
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
