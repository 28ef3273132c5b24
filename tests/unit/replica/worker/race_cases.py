"""Each wait of the worker is removed in turn, and a scenario that passes with it must then fail.

Triton reads TRITON_INTERPRET at import, so test_races.py runs this file in a process of its own.
"""

import gc

import pytest
import torch

from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.scale import TINY
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.steps import BlockTransfer, SchedulerOutput
from tests.support.engines import new_request
from tests.support.gpu.fake_cuda import interpreted_gpu
from tests.support.gpu.waits import removed

HOST = 4  # the first block on the host, after the device's
SETTINGS = {
    "kv_cache_tokens": 16 * HOST,
    "host_cache_gb": 1e-5,
    "max_num_batched_tokens": 1,
    "max_num_seqs": 1,
    "speculative_tokens": 0,
}


@pytest.fixture(autouse=True)
def card():
    gc.freeze()  # a worker collects several times as it starts, which would take most of the time
    with interpreted_gpu():
        yield


def new_worker(enforce_eager=True):
    return Driver(dummy_spec(TINY.model, enforce_eager=enforce_eager, **SETTINGS)).worker


def hybrid_step_after_a_restore(restored):
    """The step has its KV in block 0, its state in the next blocks, and then a snapshot."""
    settings = SETTINGS | {"host_cache_gb": 1e-4}
    worker = Driver(
        dummy_spec(TINY.variants["toy hybrid"][0], enforce_eager=True, **settings)
    ).worker
    size = worker.info.state_blocks
    blocks = {"state": range(1, 1 + size), "snapshot": range(1 + size, 1 + 2 * size)}
    step = prefill(0)._replace(
        states=[(0, blocks["state"])], snapshots=[(0, 1, blocks["snapshot"])]
    )
    host = range(worker.info.blocks, worker.info.blocks + size)
    run(worker, transfer(host, blocks[restored]), step)


def prefill(block):
    """A step that writes a token's keys and values to `block`."""
    return SchedulerOutput(
        new_requests=[new_request([1, 2], SamplingParams(temperature=0))],
        block_table_updates=[(0, 0, [block])],
        scheduled_tokens=[(0, 1)],
    )


def transfer(sources, targets, data=b""):
    return SchedulerOutput(transfers=[BlockTransfer(sources, targets, data)])


def run(worker, *steps):
    """Send all the steps before the first result is received."""
    for step in steps:
        worker.send(step)
    return [worker.receive() for _ in steps]


def start_with_graphs():
    new_worker(enforce_eager=False)


def two_steps_in_flight():
    run(new_worker(), prefill(1), prefill(2))


def poll_for_a_result():
    worker = new_worker()
    worker.send(prefill(1))
    assert not worker.ready(), "ready before the device has finished"
    assert any(worker.ready() for _ in range(100))


def offload_after_a_step():
    run(new_worker(), prefill(1), transfer([1], [HOST]))


def step_after_an_offload():
    """The offload is not the last transfer, and its own step has been received."""
    worker = new_worker()
    run(worker, transfer([1], [HOST]), transfer([2], [HOST + 1]))
    run(worker, prefill(1))


def read_after_a_restore():
    run(new_worker(), transfer([HOST], [1]), transfer([1], []))


def write_after_an_offload():
    worker = new_worker()
    run(worker, transfer([1], [HOST]), transfer([], [1], bytes(worker.info.block_bytes)))


def drop_a_worker_during_a_restore():
    run(new_worker(), transfer([HOST], [1]))
    gc.collect()
    torch.zeros(1)


# For each wait: a scenario that needs it, and the failure without it.
CASES = {
    "upload: wait_stream": (two_steps_in_flight, "wait for a write by copy_ on .*GpuKernels"),
    "upload: record_stream": (two_steps_in_flight, "GpuKernels.* freed without record_stream"),
    "PinnedDownload.ready: query": (poll_for_a_result, "ready before the device has finished"),
    "PinnedDownload.arrays: synchronize": (two_steps_in_flight, "numpy on the host"),
    "CudaGraphRunner._capture: wait_stream": (
        start_with_graphs,
        "CudaGraphRunner.* on the default stream",
    ),
    "_CopyStream.__init__: record_stream": (
        drop_a_worker_during_a_restore,
        "record_stream.* by _copy",
    ),
    "_CopyStream.first_unfinished: query": (
        step_after_an_offload,
        "wait for .* _copy on .*_CopyStream",
    ),
    "_CopyStream.transfer: wait_stream": (
        offload_after_a_step,
        "_copy on .*_CopyStream.* on the default stream",
    ),
    "_CopyStream.wait_for_pages: wait_event": (
        step_after_an_offload,
        "wait for .* _copy on .*_CopyStream",
    ),
    "KVOffloader.wait_for_transfers: wait_for_pages": (
        step_after_an_offload,
        "rope_write .* a read by _copy",
    ),
    "KVOffloader._read: wait_for_pages": (
        read_after_a_restore,
        "a read by _copy .* a write by _copy",
    ),
    "KVOffloader._write: wait_for_pages": (
        write_after_an_offload,
        "a write by _copy .* a read by _copy",
    ),
    "ModelRunner._forward: wait_for_transfers": (
        step_after_an_offload,
        "rope_write .* a read by _copy",
    ),
}


@pytest.mark.parametrize("scenario", dict.fromkeys(scenario for scenario, _ in CASES.values()))
def test_a_scenario_passes_with_every_wait(scenario):
    scenario()


@pytest.mark.parametrize("name", CASES)
def test_a_scenario_fails_without_its_wait(name):
    scenario, failure = CASES[name]
    with removed(name), pytest.raises(AssertionError, match=failure):
        scenario()


@pytest.mark.parametrize("restored", ["state", "snapshot"])
def test_a_step_waits_for_transfers_of_its_states_and_snapshots(restored):
    hybrid_step_after_a_restore(restored)
    failure = "a write by short_conv .* a write by _copy"
    with (
        removed("KVOffloader.wait_for_transfers: wait_for_pages"),
        pytest.raises(AssertionError, match=failure),
    ):
        hybrid_step_after_a_restore(restored)


def test_a_step_runs_beside_a_transfer_of_other_pages():
    *_, result = run(new_worker(), transfer([HOST], [2]), prefill(1), prefill(3))
    assert result.unfinished_transfers == 1
