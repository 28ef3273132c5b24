"""`warmroute cache stats` and `clear`, on real files."""

import json
import os
import socket
import subprocess
import sys

import pytest

from replica.kv_store.backends import open_backend
from replica.kv_store.object_format import Namespace
from replica.kv_store.runs import runs_of
from replica.protocol.block_hashes import hash_blocks, root_hash
from serve_app import cli
from tests.support.children import ROOT


@pytest.fixture
def cache(monkeypatch, capsys):
    def cache(*arguments):
        monkeypatch.setattr(sys, "argv", ["warmroute", "cache", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    return cache


@pytest.fixture
def store(tmp_path):
    """Two models' objects, a killed write, and two files of somebody else's."""
    backend = open_backend(str(folder := tmp_path / "my store"))
    for model, blocks in ("old", 20), ("new", 4):
        namespace = Namespace.of(model, "", 16, 1000)
        hashes = hash_blocks(root_hash(model, ""), [5] * 16 * blocks, 16)
        for run in runs_of(hashes, 0, 16):
            content = namespace.encode(run, hashes[run.start : run.end], bytes(1000 * run.blocks))
            backend.put(path := namespace.path(run), content)
            os.utime(folder / path, (0, 86400 * (model == "new")))
    (folder / f"{path}#1").write_bytes(b"half")
    for other in folder / "notes.txt", (folder / path).with_name("mine.kv"):
        other.write_text("not ours")
    return folder


def files(folder):
    return {path.name: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def test_stats_counts_what_is_on_disk_and_clear_removes_only_that(cache, store):
    before = files(store)
    stats = json.loads(cache("stats", store, "--json"))
    assert stats["size_bytes"] == sum(before.values()) - 2 * len("not ours")
    assert [stats[key] for key in ("objects", "leftovers", "foreign")] == [3, 1, 1]
    assert [(n["tokens"], n["newest"]) for n in stats["namespaces"]] == [
        (64, "1970-01-02T00:00:00Z"),
        (320, "1970-01-01T00:00:00Z"),
    ]
    title, _, _, _, old, *_ = cache("stats", store).splitlines()
    assert (title, old.split()[1:6]) == (
        f"{store}: 3 objects, 24.6 kB",
        ["1", "2", "20.5", "kB", "320"],
    )
    assert files(store) == before

    assert cache("clear", store) == (
        f"Removed 3 objects and 1 leftover, 24.6 kB, from {store}. "
        "Left alone: 1 item that warmroute did not write.\n"
    )
    assert files(store).keys() == {"notes.txt", "mine.kv"}
    assert cache("stats", store).startswith(f"{store}: 0 objects, 0 B\n")


def test_either_kind_of_config_names_the_store_and_no_heavy_library_is_loaded(cache, store):
    (flat := store.parent / "flat.yaml").write_text(f"kv-store: {store}\nkv-store-gb: 2\nport: 1")
    assert "24.6 kB of 2 GB" in cache("stats", "--config", flat)

    shipped = (ROOT / "serve.yaml").read_text()
    config = store.parent / "serve.yaml"
    config.write_text(shipped.replace("args:\n", f"args:\n      kv_store: {store}\n"))
    script = "import sys, serve_app.cli as c; c.main(); print({'ray', 'torch'} & {*sys.modules})"
    command = [sys.executable, "-c", script, "cache", "stats", "--config", config]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert ("24.6 kB of 100 GB" in output, output.endswith("set()\n")) == (True, True)


@pytest.mark.parametrize("action", ["stats", "clear"])
@pytest.mark.parametrize(
    ("arguments", "config", "said"),
    [
        ([], "", "name the store"),
        ([""], "", "must be a folder or an s3:// URL"),
        (["absent"], "", "there is no folder '.*absent'"),
        (["config"], "", "is a file"),
        (["s3://me:hunter2@bucket"], "", "must be like s3://bucket"),
        (["--config=absent"], "", "cannot read absent"),
        (["--config=config"], "[]", "must hold settings"),
        (["--config=config"], "model: m", "config does not set kv_store"),
        (["--config=config"], "kv_store: [a]", "kv_store: Input should be a valid string"),
        (["--config=config"], "applications: [7]", "no application has the import_path"),
    ],
)
def test_a_bad_store_is_one_clear_line(
    cache, tmp_path, monkeypatch, action, arguments, config, said
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config").write_text(config)
    with pytest.raises(SystemExit, match=f"^warmroute: .*{said}[^\n]*$") as failure:
        cache(action, *arguments)
    assert "hunter2" not in str(failure.value)
    assert os.listdir() == ["config"]


def test_an_absent_server_is_one_clear_line(cache, monkeypatch):
    with socket.socket() as deaf:  # bound, so that the port is ours, but not listening
        deaf.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "me")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with pytest.raises(SystemExit, match=r"cannot clear 's3://kv/a': .*ConnectionRefused$"):
            cache("clear", "s3://kv/a")
