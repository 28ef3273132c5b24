"""The load client, against a small server whose behaviour is known."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest
from transformers import AutoTokenizer

from benchmarks.load import recorded, workloads
from benchmarks.load.client import Reply
from benchmarks.load.report import summarize
from tests.support.children import ROOT
from tests.support.models import REAL_MODEL


class Peer(BaseHTTPRequestHandler):
    """It refuses every fourth request, and breaks off the one after."""

    def do_GET(self):
        self.respond(200, json.dumps({"data": [{"id": "peer"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        turn = len(self.server.bodies) % 4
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
        threading.Thread(target=server.serve_forever).start()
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
