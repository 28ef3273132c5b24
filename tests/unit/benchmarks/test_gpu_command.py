"""How `python -m benchmarks gpu` chooses checks, survives them and reports them, on toy parts."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.children import ROOT

TOY = "tests.support.gpu.toy_part"
SCRIPT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell may have started pytest with it ignored
sys.modules["torch"] = None
from benchmarks.gpu import command
command.CARD, command.PARTS = {!r}, {!r}
runpy.run_module("benchmarks", run_name="__main__")
"""


class Toys:
    def __init__(self, folder):
        self._processes = folder / "processes"
        self._processes.touch()
        self._env = {"TOY_PROCESSES": str(self._processes), "TMPDIR": str(folder)}

    def start(self, *flags, parts=(TOY,)):
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT.format(TOY, parts), "gpu", *map(str, flags)],
            cwd=ROOT,
            env=os.environ | self._env | {"PYTHONUNBUFFERED": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *flags, **options):
        command = self.start(*flags, **options)
        return *command.communicate(), command.returncode

    def started(self):
        return [int(pid) for pid in self._processes.read_text().split()]

    def alive(self):
        alive = []
        for pid in self.started():
            with suppress(psutil.NoSuchProcess):
                alive += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
        return alive


@pytest.fixture
def toys(tmp_path):
    return Toys(tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_fault_costs_one_check_and_leaves_no_process(toys):
    out, err, code = toys.run("--json", "--timeout", 2, parts=[TOY, "no_such_part"])
    results = {record["name"]: record for record in map(json.loads, out.splitlines())}
    assert {name: r["cause"] for name, r in results.items() if r["status"] == "failed"} == {
        "no_such_part": "ModuleNotFoundError: No module named 'no_such_part'",
        "mismatch": "AssertionError: assert [1] == [2]",
        "crash": "its process was ended by signal 9 (Killed)",
        "exit": "its process exited with status 0",
        "hang": "it passed the time limit of 2 s",
    }
    assert (results["skip"]["status"], results["last check"]["status"]) == ("skipped", "ok")
    first, second, third = (r["figures"]["pid"] for n, r in results.items() if "measure" in n)
    assert first == second != third
    assert " in hang\n" in err  # its stack
    assert (code, err.splitlines()[-1]) == (1, "Failed: no_such_part; mismatch; crash; exit; hang")
    assert not toys.alive()


def test_json_goes_to_a_file_beside_the_text_and_traces_are_saved(toys, tmp_path):
    file, traces = tmp_path / "results.jsonl", tmp_path / "new/traces"
    out, _, code = toys.run(
        *("--only", "FIRST", "--only", "^la", "--tiny", "--json", file, "--trace", traces)
    )
    first, last = map(json.loads, file.read_text().splitlines())
    assert (code, len(toys.started())) == (0, 1)
    assert "50% of peak (target at least 86%)\nlast check: ok\n" in out
    assert (first["figures"]["share"], first["targets"]) == (0.5, {"share": {"min": 0.86}})
    assert (first["card"], first["tiny"], last["trace"]) == ("toy", True, None)
    assert [Path(first["trace"])] == [*traces.iterdir()] == [traces / "first-measure.json.gz"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_results_come_at_once_and_a_signal_leaves_no_process(toys, number):
    with toys.start("--json", "--only", "first|hang") as command:
        assert json.loads(command.stdout.readline())["name"] == "first measure"
        wait_until(lambda: len(toys.started()) == 2)
        command.send_signal(number)
        assert command.wait() != 0
        wait_until(lambda: not toys.alive())
        assert "Traceback" not in command.stderr.read()


def test_the_table_has_the_fastest_candidate(toys):
    out, *_ = toys.run("--only", "tile")
    names = {"TABLE": {"another": 7}}
    exec(out[out.index("# Paste") : out.index("Done in")], names)
    assert names["TABLE"] == {"another": 7, "case": 2}
    assert "2.0 µs, against 3.0 before" in out


def test_a_list_runs_nothing(toys):
    assert toys.run("--list", "--only", "sh$|ng$") == ("toy_part: crash\ntoy_part: hang\n", "", 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "first", "--only", "nothing"], "No check matches 'nothing'. To see the names"),
        (["--only", "*int4"], "'*int4' is not a regular expression: nothing to repeat"),
        (["--json", "no/such/folder"], "Cannot write to no/such/folder: No such file"),
    ],
)
def test_a_mistake_takes_one_line(toys, flags, message):
    out, err, code = toys.run(*flags)
    assert (out, err.count("\n"), code) == ("", 1, 1)
    assert err.startswith(message)
