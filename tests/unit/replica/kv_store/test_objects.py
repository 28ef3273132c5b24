"""The store's files, with no engine: their format, their upkeep, and what is left alone."""

import hashlib
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
import xxhash

from replica import LLM
from replica.errors import SetupError
from replica.kv_store.admin import clear_store, summarize_store
from replica.kv_store.backends import StoreError, open_backend
from replica.kv_store.inventory import take_inventory, trim
from replica.kv_store.object_format import Namespace
from replica.kv_store.runs import latest_prefixes, run_length, runs_of
from replica.kv_store.store import KVStore
from replica.protocol.block_hashes import hash_blocks, root_hash
from serve_app.config import parse_settings
from tests.support.children import ROOT
from tests.support.engines import spec_of
from tests.support.kv_store import aws_variables, objects_in, use_only

FIXTURE = Path(__file__).with_name("format_v1")  # never write it again: users' stores are like it
NAMESPACE = Namespace.of("model", "arithmetic", 16, 8)
RUN_BYTES = 64 + 16 * (16 + 8) + 16


def chain(*letters):
    """Sixteen blocks for each letter."""
    return hash_blocks(root_hash("model", ""), [ord(c) for c in letters for _ in range(256)], 16)


def store_at(folder):
    return KVStore(open_backend(str(folder)), NAMESPACE, lambda _, reason: pytest.fail(reason))


def write(folder, hashes, age_s=0):
    store, runs = store_at(folder), runs_of(hashes, 0, 16)
    for run in runs:
        if store.put(
            run,
            hashes[run.start : run.end],
            bytes(range(8 * run.start % 100, 256))[: 8 * run.blocks],
        ):
            os.utime(folder / NAMESPACE.path(run), (time.time() - age_s,) * 2)
    return runs


def test_a_store_of_version_1_opens_and_is_what_is_written_today(tmp_path):
    old = shutil.copytree(FIXTURE, tmp_path / "old")
    hashes, store = chain("a", "b")[:19], store_at(old)
    runs = store.find(chain("a", "b"), 0)
    assert [(run.start, run.end) for run in runs] == [(0, 16), (16, 19)]
    assert store.get(runs[0]) == (hashes[:16], bytes(range(128)))
    assert store.get(runs[1]) == (hashes[16:], bytes(range(28, 52)))
    summary = summarize_store(str(old))
    assert (summary.objects, summary.tokens, summary.leftovers, summary.foreign) == (2, 304, 0, 0)
    write(tmp_path / "new", hashes)
    for before, now in zip(objects_in(old), objects_in(tmp_path / "new"), strict=True):
        assert (before.name, before.read_bytes()) == (now.name, now.read_bytes())


def test_the_bytes_are_as_the_manual_says():
    hashes, file = chain("a", "b"), objects_in(FIXTURE)[1]
    namespace = hashlib.blake2b(b"model\narithmetic\n8", digest_size=16).digest()
    name = f"16-19-{hashes[15].hex()}-{hashes[18].hex()}.kv"
    assert file == FIXTURE / "warmroute-kv" / "v1" / f"{namespace.hex()}-16" / name
    body = b"WRMRT-KV" + struct.pack("<4IQ", 1, 16, 16, 19, 8) + namespace
    body += b"".join(hashes[15:19]) + bytes(range(28, 52))
    assert file.read_bytes() == body + xxhash.xxh3_128_digest(body)


def test_runs_are_a_power_of_two_within_16_mib():
    sizes = 1, 1 << 20, (1 << 20) + 1, 5 << 20, 40 << 20
    assert [run_length(size) for size in sizes] == [16, 16, 8, 2, 1]


def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        store_at(tmp_path / "kv").mark_used(write(tmp_path / "kv", chain("a"))[0])
    finally:
        os.umask(before)
    modes = [(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")]
    assert sorted(modes) == [(False, 0o600)] * 2 + [(True, 0o700)] * 4


def test_leaves_go_first_from_the_least_recently_used_subtree(tmp_path):
    old = write(tmp_path, chain("s", "a", "a"), age_s=900)
    read_lately = write(tmp_path, chain("r", "r"), age_s=800)
    middle = write(tmp_path, chain("m", "m"), age_s=500)
    new = write(tmp_path, chain("s", "b"), age_s=100)
    (store := store_at(tmp_path)).mark_used(read_lately[-1])
    left = take_inventory(store.backend).runs(NAMESPACE.name)
    assert latest_prefixes(left, 6 * 16) == [read_lately, new, middle]
    order = [old[2], old[1], middle[1], middle[0], new[1], new[0], *read_lately[::-1]]
    while order:
        del order[0]
        assert trim(store.backend, len(order) * RUN_BYTES).size == len(order) * RUN_BYTES
        assert {*objects_in(tmp_path)} == {tmp_path / NAMESPACE.path(run) for run in order}
    assert not [*tmp_path.rglob("*.used")]


@pytest.mark.parametrize("empty", [clear_store, lambda folder: trim(open_backend(folder), 0)])
def test_only_its_own_files_are_deleted(tmp_path, empty):
    folder, elsewhere = tmp_path / "kv", tmp_path / "elsewhere"
    write(folder, chain("a", "b"))
    (theirs,) = write(elsewhere, chain("c"))
    own = objects_in(folder)[0].parent
    (later := folder / "warmroute-kv/v2" / own.name / "ab-12.kv").parent.mkdir(parents=True)
    later.write_bytes(b"of a later release")
    foreign = [folder / "notes.kv", own / "notes.kv", own / "odd\x01#1", own / "0-0.kv"]
    for file in foreign:
        file.write_text("mine")
        os.utime(file, (0, 0))
    links = folder / NAMESPACE.path(theirs), own.with_name("0" * 32 + "-16")
    links[0].symlink_to(elsewhere / NAMESPACE.path(theirs))
    links[1].symlink_to((elsewhere / NAMESPACE.path(theirs)).parent)

    summary = summarize_store(str(folder))
    by_version = sorted((n.version, n.objects, n.size_bytes, n.tokens) for n in summary.namespaces)
    assert by_version == [(1, 2, 2 * RUN_BYTES, 512), (2, 1, 18, None)]
    assert summary.foreign == 5  # it does not look beside its own folder
    assert store_at(folder).get(theirs) is None
    empty(str(folder))
    assert {p for p in folder.rglob("*") if p.is_symlink() or p.is_file()} == {*foreign, *links}
    assert len(objects_in(elsewhere)) == 1


def test_nothing_is_written_through_a_link(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "warmroute-kv").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(StoreError, match="is a link"):
        write(tmp_path, chain("a"))
    assert not [*(tmp_path / "elsewhere").iterdir()]


WRITER = """
import sys
from replica.kv_store.backends import open_backend
backend, data = open_backend(sys.argv[1]), memoryview(bytes(16 << 20))
for _ in range(2000):
    backend.put(sys.argv[2], data)
    backend.delete([sys.argv[2]])
"""


def test_kill_9_during_a_write_leaves_no_object_and_its_leftover_counts_and_goes(tmp_path):
    kept, run = write(tmp_path, chain("a")) + runs_of(chain("b"), 0, 16)
    path, store = tmp_path / NAMESPACE.path(run), store_at(tmp_path)
    command = [sys.executable, "-c", WRITER, tmp_path, NAMESPACE.path(run)]
    with subprocess.Popen(command, cwd=ROOT) as writer:
        while True:  # until it is caught in the middle
            time.sleep(0.005)
            writer.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
            unfinished = [file for file in path.parent.glob("*#*") if file.stat().st_size]
            if unfinished and not path.exists():
                break
            writer.send_signal(signal.SIGCONT)
        writer.kill()
    assert store.find(chain("b"), 0) == []
    size = RUN_BYTES + unfinished[0].stat().st_size
    assert summarize_store(str(tmp_path)).size_bytes == size
    assert trim(store.backend, 1 << 30).size == size  # its writer could still be alive
    write(tmp_path, chain("b"))
    os.utime(unfinished[0], (time.time() - 61,) * 2)
    trim(store.backend, 1 << 30)
    assert {*path.parent.iterdir()} == {path, tmp_path / NAMESPACE.path(kept)}


@pytest.mark.parametrize(
    ("location", "said"),
    [
        ("gs://bucket", "not a gs:// URL"),
        ("https://me:hunter2@host/bucket", "not a https:// URL"),
        ("s3://", "like s3://bucket"),
        ("s3:/bucket", "like s3://bucket"),
        ("s3://me:hunter2@bucket", "like s3://bucket"),
        ("s3://bucket/../other", "like s3://bucket"),
        (__file__, "is a file"),
        (__file__ + "/kv", "is a file"),
    ],
)
def test_a_bad_location_is_refused_at_the_start(tiny_model, location, said):
    with pytest.raises(SetupError, match=said) as refusal:
        spec_of(tiny_model, kv_store=location)
    assert "hunter2" not in str(refusal.value)


def test_a_bucket_needs_keys(monkeypatch):
    use_only(monkeypatch, {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"})
    with pytest.raises(SetupError, match="AWS_ACCESS_KEY_ID"):
        open_backend("s3://bucket")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ACCESS_KEY_ID", "hunter2\n"),  # as a secret that is made from a file has
        ("AWS_SESSION_TOKEN", "hunter2\n"),
        ("AWS_REGION", "us-east-1\n"),
        ("AWS_ENDPOINT_URL", "me:hunter2@127.0.0.1:9"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9\n"),
    ],
)
def test_a_malformed_variable_is_named_and_not_quoted(monkeypatch, name, value):
    use_only(monkeypatch, aws_variables(9) | {name: value})
    with pytest.raises(SetupError, match=f"{name} must be") as refusal:
        open_backend("s3://bucket")
    assert "hunter2" not in str(refusal.value)


def test_a_panic_in_obstore_is_a_fault_like_any_other(monkeypatch):
    use_only(monkeypatch, aws_variables(9) | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9/<"})
    with pytest.raises(StoreError, match="AWS_"):
        summarize_store("s3://bucket")


def test_weights_that_the_hashes_do_not_cover_are_refused_a_store(tiny_model, tmp_path):
    """Or new weights in the same folder would be given the old ones' KV."""
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    plain, stored = spec_of(model), spec_of(model, kv_store=str(tmp_path))
    shutil.copy(tiny_model / "model.safetensors", model)
    plain.check_files()
    with pytest.raises(SetupError, match="on the head node too"):
        stored.check_files()


def test_a_folder_is_made_absolute_and_a_tilde_is_the_users_home(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert spec_of(tiny_model, kv_store="kv").settings.kv_store == str(tmp_path / "kv")
    command = [sys.executable, "-m", "serve_app.launcher", "printenv", "HOME"]
    env = {"HOME": str(tmp_path), "PATH": os.defpath}
    rays_home = subprocess.check_output(command, env=env, cwd=ROOT, text=True).strip()
    for home in tmp_path, rays_home:
        monkeypatch.setenv("HOME", str(home))
        assert parse_settings({"model": "m", "kv_store": "~/kv"}).kv_store == str(tmp_path / "kv")


def test_llm_refuses_a_store(tmp_path):
    with pytest.raises(SetupError, match="only for a server"):
        LLM("m", kv_store=str(tmp_path))
