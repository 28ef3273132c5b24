"""Reading recorded agent sessions."""

import json
import tarfile
from random import Random

import pytest

from benchmarks.sessions import SessionError, Turn, read_sessions
from tests.support.agent_sessions import request, session, subagent, write


def read(path, max_turns=40, max_prompt_tokens=1000):
    return read_sessions(path, max_turns, max_prompt_tokens)


def test_a_turn_follows_the_one_before_and_only_the_system_prompts_ids_are_shared(tmp_path):
    requests = [
        request([7, 8, 9], t=5, api_time=2, stop="tool_use", think_time=99),
        request([7, 8, 9, 10], t=10, api_time=1, out=0, think_time=0.5),
        request([7, 11, 12], t=20) | {"in": 10},  # its last block is partial
    ]
    (found,) = read(write(tmp_path, a=session(*requests, tool_tokens=5, system_tokens=4)))
    assert (found.name, found.block_size) == ("a.json", 4)
    assert found.turns == [
        Turn(None, 0.0, 12, 4, [-1, -2, 9], True),
        Turn(0, 0.5, 16, 1, [-1, -2, 9, 10], False),
        Turn(1, 9.0, 10, 4, [-1, 11], False),  # with no think_time, the gap is taken
    ]


def test_a_subagent_branches_off_with_a_system_prompt_of_its_own(tmp_path):
    helper = subagent(request([5, 6]), request([5, 6, 7], think_time=1), t=10, duration_ms=4000)
    main = session(request([1, 2], api_time=2), helper, request([1, 2, 3], think_time=9))
    a, b = read(write(tmp_path, a=main, b=main))
    assert [(turn.after, turn.think_s) for turn in a.turns] == [(None, 0), (0, 4), (1, 1), (0, 9)]
    assert 0 > a.turns[1].blocks[0] == b.turns[1].blocks[0] != a.turns[0].blocks[0]


def test_a_session_ends_at_either_limit(tmp_path):
    growing = session(request([1]), request([1, 2]), request([1, 2, 3]), request([1]))
    write(tmp_path, growing=growing, long=session(request([1, 2, 3])))
    assert [len(found.turns) for found in read(tmp_path, max_turns=3)] == [3, 1]
    assert [len(found.turns) for found in read(tmp_path, max_prompt_tokens=8)] == [2]
    with pytest.raises(SessionError, match="no session that starts within 3 tokens"):
        read(tmp_path, max_prompt_tokens=3)


@pytest.mark.parametrize("compression", ["", "gz", "xz"])
def test_an_archive_reads_as_its_folder_does_and_a_damaged_one_is_refused(tmp_path, compression):
    ids = Random(0).sample(range(10**6), 20_000)  # enough that damage is met only after opening
    folder = write(tmp_path / "in", b=session(request(ids)), a=session(request([1])))
    (folder / "._a.json").write_bytes(b"\0")
    (folder / "gone.json").symlink_to("nowhere")
    (folder / "notes.txt").write_text("not a session")
    with tarfile.open(archive := tmp_path / "in.tar", f"w:{compression}") as file:
        file.add(folder, "traces")
    assert read(archive, 9, 10**6) == read(folder, 9, 10**6)
    assert [found.name for found in read(archive, 9, 10**6)] == ["a.json", "b.json"]

    whole = archive.read_bytes()
    for damaged in whole[: len(whole) // 2], whole[:30_000] + b"\xff" * 20_000:
        archive.write_bytes(damaged)
        with pytest.raises(SessionError, match="not a whole tar archive"):
            read(archive)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{\n[", "line 2: not JSON"),
        ([], "must be a JSON object"),
        ({"requests": []}, "block_size must be a whole number from 1"),
        ({"block_size": 4}, "requests must be a list"),
        (session(7), "must be a JSON object"),
        (session(request([1]) | {"in": 40}), "40 tokens need 10 hash_ids"),
        (session(request([-1])), "hash_ids must be a list of whole numbers"),
        (session(request([1], out=1.5)), "out must be a whole number"),
        (session(request([1], t=10**400)), "t must be a number"),
        (session(request([1]), request([1], think_time="soon")), "think_time must be a number"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(SessionError, match=f"^bad.json.*{message}"):
        read(tmp_path)


def test_a_path_with_no_sessions_says_why(tmp_path):
    with pytest.raises(SessionError, match=r"has no \.json files"):
        read(tmp_path)
    with pytest.raises(SessionError, match="No such file"):
        read(tmp_path / "absent")
