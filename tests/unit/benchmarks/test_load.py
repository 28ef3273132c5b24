"""The load client, against a small server whose behaviour is known."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest
from transformers import AutoTokenizer

from benchmarks.__main__ import parse
from benchmarks.load import recorded, workloads
from benchmarks.load.client import Reply
from benchmarks.load.report import Objective, sessions_carried, summarize
from tests.support.agent_sessions import request, session, subagent, write
from tests.support.children import ROOT
from tests.support.models import REAL_MODEL


class Peer(BaseHTTPRequestHandler):
    """Unless a test sets `behave`, it refuses every fourth request and breaks off the next."""

    def do_GET(self):
        self.respond(200, json.dumps({"data": [{"id": "peer"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        turn = self.server.behave(body)
        usage = {"prompt_tokens": 10, "completion_tokens": 2}
        chunks = [
            {"choices": [{"delta": {"role": "assistant"}}]},
            {"choices": [{"delta": {"content": "a"}}]},
            {"choices": [{"delta": {"content": "b"}, "finish_reason": "length"}]},
            {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 4}}},
        ]
        events = (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks[: 2 if turn == 0 else 4])
        self.respond(429 if turn == 3 else 200, "".join(events))

    def respond(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.behave = lambda _: len(server.bodies) % 4
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def load(*arguments):
    command = [sys.executable, "-m", "benchmarks", "load", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_targets_take_turns_at_the_same_requests_and_failures_are_shown(peer, tmp_path):
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"
    targets = "--url", f"a: {peer.url}", "--url", f"b: {peer.url}/v1"
    ended = load(*targets, "--workload=chats", "--concurrency=1", "--repeats=2", *files)
    assert [line[-1] for line in ended.stderr.splitlines() if "repeat" in line] == list("abba")
    assert "32 of 64, 16 HTTP 429, 16 cut short" in ended.stdout

    first, second, third = (peer.bodies[start : start + 32] for start in (0, 32, 64))
    assert first == second != third
    assert [message["content"] for message in first[2]["messages"][2::2]] == ["ab", "ab"]
    run = json.loads((tmp_path / "out.json").read_text())["chats"]["b"][1]
    assert (run["requests"], run["reuse_percent"]) == (32, 40)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_sharegpt_file_at_a_poisson_rate(peer, tmp_path):
    said = [
        {"from": who, "value": "word " * 8} for who in ("system", "human", "gpt", "human", "gpt")
    ]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": said}] * 3))
    ended = load(
        "--url", peer.url, "--sharegpt", tmp_path / "chats.json", "--rate=50", "--repeats=1"
    )
    assert " of 6" in ended.stdout
    assert {body["max_tokens"] for body in peer.bodies} == {10}


def replay(peer, folder, *flags):
    flags = "--url", peer.url, "--sessions", str(folder), "--shrink=1", "--repeats=1", *flags
    arguments = parse(["load", *flags])
    arguments.run(arguments)
    return [[message["content"] for message in body["messages"]] for body in peer.bodies]


def test_sessions_share_only_the_system_prompt_and_grow_as_an_agents_chat_does(peer, tmp_path):
    peer.behave = lambda _: 1
    turns = [
        request([1, 2]),
        request([1, 2, 3, 4, 5], out=8),  # block 3 is the answer
        request([1, 2, 3, 4, 5, 6]),  # too little longer to hold the answer
        request([1, 2, 3, 4, 9, 10]),  # an edit
    ]
    sent = replay(peer, write(tmp_path, a=session(*turns)), "--requests=2", "--concurrency=1")
    first, second, third, edited, other = sent[:5]
    assert [len(text.split()) for text in second] == [4, 4, 1, 8]
    assert (second[:3], third[:5], edited[:3]) == ([*first, "ab"], [*second, "Done"], second[:3])
    assert edited[3].split()[:4] == second[3].split()[:4] != edited[3].split()[4:8]
    assert edited[3].split()[4:8] != second[3].split()[4:]
    assert (other[0] == first[0], other[1] == first[1]) == (True, False)
    assert [body["max_tokens"] for body in peer.bodies[:4]] == [4, 8, 4, 4]
    keys = [body["prompt_cache_key"] for body in peer.bodies]
    assert keys == 4 * keys[:1] + 4 * keys[-1:] != 8 * keys[:1]


def test_a_turn_waits_for_its_own_agent_and_then_thinks(peer, tmp_path):
    arrived, both = {}, threading.Barrier(2, timeout=20)

    def behave(body):
        arrived[body["max_tokens"]] = time.monotonic()
        if body["max_tokens"] in (2, 4):  # neither is answered until the other has been sent
            both.wait()
        return 1

    peer.behave = behave
    helper = subagent(request([5, 6], out=2), request([5, 6, 7], out=3, think_time=1e6))
    main = session(request([1, 2], out=1), helper, request([1, 2, 3], out=4, think_time=10))
    replay(peer, write(tmp_path, a=main), "--requests=1", "--speed=100", "--max-think-s=20")
    assert not both.broken
    assert arrived[4] - arrived[1] >= 0.1
    assert arrived[3] - arrived[4] >= 0.2


def test_each_number_of_sessions_is_a_run_and_a_failure_misses_the_objective(
    peer, tmp_path, capsys
):
    peer.behave = lambda _: 1 if len(peer.bodies) <= 4 + 8 else 3
    write(tmp_path, a=session(request([1, 2])))
    sent = replay(peer, tmp_path, "--concurrency", "1", "2", "3", "--first-token-ms=1e5")
    assert len({messages[0] for messages in sent}) == 3  # no run finds another's prompts cached
    output = capsys.readouterr().out
    assert "12 of 12, 12 HTTP 429" in output.partition("sessions x3")[2]
    assert output.endswith(f"{peer.url}: 2\n")
    with pytest.raises(SystemExit, match="raise --requests"):
        replay(peer, tmp_path, "--concurrency=3", "--requests=2")
    with pytest.raises(SystemExit, match="cannot read"):
        replay(peer, tmp_path / "absent")


def test_a_load_is_carried_only_if_every_lighter_one_is():
    met = {"all": [90, 95, 99], "lucky": [99, 80, 95], "none": [89, 99, 99]}
    results = {
        level: {target: [{"met_percent": row[level]}] for target, row in met.items()}
        for level in range(3)
    }
    lines = sessions_carried(results, {8: 2, 2: 0, 4: 1}).splitlines()
    assert lines[1:] == ["  all: 8 or more", "  lucky: 2", "  none: fewer than 2"]


def test_a_malformed_trace_is_named_by_its_line(tmp_path):
    good = {"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [0]}
    (tmp_path / "trace").write_text(json.dumps(good) + "\n{}\n")
    ended = load("--trace", tmp_path / "trace")
    assert ended.returncode == 1
    assert "line 2" in ended.stderr


def test_a_trace_keeps_its_sharing_and_its_times(shared_data):
    path = shared_data("mooncake_conversation_trace.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()[:40]]
    chats = recorded.mooncake(path, 40, 32, 2.0, Random(0)).chats
    assert [chat.at for chat in chats] == [record["timestamp"] / 2000 for record in records]
    sentences = [chat.turns[0].text.split(".") for chat in chats]
    # All begin with the same id, whose 512 tokens have shrunk to two sentences.
    assert len({tuple(own[:2]) for own in sentences}) == 1 < len({own[2] for own in sentences})


def test_the_workloads_have_the_lengths_that_they_state():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    assert len(tokenizer.encode(workloads.text(Random(0), 1000))) == 1000
    chats = workloads.assistant(Random(0)).chats
    lengths = []
    for system, ((text, _),), _ in chats:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        lengths.append(len(prompt["input_ids"]))
    assert sum(lengths) / len(chats) == pytest.approx(332, abs=1)
    assert sum(chat.turns[0].max_tokens for chat in chats) / len(chats) == pytest.approx(242, abs=1)


def test_the_figures_of_a_run():
    replies = [
        Reply(0.0, [1.0, 1.5, 3.0], usage={"completion_tokens": 5}),
        Reply(1.0, [4.0, 6.0], usage={"completion_tokens": 5}),
        Reply(0.0, [9.0], failure="cut short"),
    ]
    figures = summarize(replies, 10.0)
    assert (figures["requests_per_s"], figures["tokens_per_s"]) == (0.2, 1.0)
    assert (figures["first_token_p50_ms"], figures["inter_token_p50_ms"]) == (2000, 500)
    assert (figures["longest_gap_ms"], figures["decode_tokens_per_s"]) == (2000, 2.0)
    objectives = Objective(3000, 500), Objective(2999, 500), Objective(3000, 499)
    assert [round(summarize(replies, 10.0, o)["met_percent"]) for o in objectives] == [67, 33, 0]
