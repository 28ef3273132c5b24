"""The GPU benchmark and GPU tests work without the packages that a bare GPU machine lacks."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.children import ROOT, run_pytest
from warmroute_kernels.interface import Heads

pytest.importorskip("triton", reason="Triton is for Linux only")

from tests.support.gpu.fake_cuda import fake_cuda
from warmroute_kernels.gpu import tiles

PATHS = [str(ROOT / "tests/support/bare_box"), *filter(None, [os.environ.get("PYTHONPATH")])]
BARE = {"PYTHONPATH": os.pathsep.join(PATHS)}


def benchmark(*flags, **env):
    command = [sys.executable, "-m", "benchmarks", "gpu", *flags]
    env = os.environ | BARE | {"ALSO_ABSENT": "psutil pytest"} | env
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def results_of(child):
    assert child.returncode == 0, child.stderr
    results = [json.loads(line) for line in child.stdout.splitlines()]
    assert {(result["status"], result["tiny"]) for result in results} == {("ok", True)}
    return results


def test_the_gpu_cases_import():
    files = "tests/unit/kernels/gpu_cases.py", "tests/unit/replica/worker/gpu_cases.py"
    run_pytest("--collect-only", *files, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **BARE)


def test_the_benchmark_fails_with_one_line_without_a_gpu():
    child = benchmark(CUDA_VISIBLE_DEVICES="")
    assert (child.returncode, child.stdout, child.stderr.count("\n")) == (1, "", 1)
    assert child.stderr.endswith("Without a GPU, pass --tiny.\n")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_check_passes_in_the_interpreter(tmp_path):
    results = results_of(benchmark("--tiny", "--json", "--trace", str(tmp_path)))
    assert len({result["name"] for result in results}) == len(results)
    assert len({result["part"] for result in results}) == 7
    idle = [result for result in results if "idle_share" in result["targets"]]
    assert [result["figures"] for result in idle] == [{"idle_share": None}] * 4
    assert {result["trace"] for result in idle} == set(map(str, tmp_path.iterdir()))


@pytest.mark.slow
def test_the_sweeps_table_can_be_pasted(monkeypatch):
    child = benchmark(
        "--tiny", "--sweep", "--json", "--only", "(narrow attention|wide AWQ|delta).*="
    )
    assert len(results_of(child)) == 3
    for table in "MEASURED_ATTENTION", "MEASURED_MATMUL", "MEASURED_DELTA":
        monkeypatch.setattr(tiles, table, {})
    exec(child.stderr.partition("timed them.")[2].partition("Done in")[0], vars(tiles))
    with fake_cuda("meta") as card:
        narrow = tiles.choose_tiles(Heads(2, 1, 16), 2, False, card.device).narrow
        case = tiles.MatmulCase("wide", tiles.gpu_key(card.device), 4, 2)
        delta = tiles.delta_case(torch.bfloat16, card.device)
    assert (narrow.keys, narrow.warps, narrow.stages) == (32, 2, 3)
    assert tiles.matmul_shape(case) == (64, 128, 64, 8, 3, 1)
    assert tiles.delta_shape(delta) == (32, 2, 4, 4, 2)
