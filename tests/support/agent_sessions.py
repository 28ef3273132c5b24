"""Small recorded sessions, with blocks of 4 tokens, of which the first is the system prompt."""

import json


def request(hash_ids, **fields):
    return {"t": 0, "in": 4 * len(hash_ids), "out": 4, "hash_ids": hash_ids} | fields


def session(*requests, **fields):
    return {"block_size": 4, "system_tokens": 4, "requests": requests} | fields


def subagent(*requests, **fields):
    return {"type": "subagent", "system_tokens": 4, "requests": requests} | fields


def write(folder, **sessions):
    folder.mkdir(exist_ok=True)
    for name, content in sessions.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
