"""The fake CUDA layer's race detector, and the worker's waits under it."""

import numpy as np
import pytest
import torch

from tests.support.children import run_pytest
from tests.support.gpu.cuda_streams import DeviceMistake, Race, Ranges
from tests.support.gpu.waits import find_waits

pytest.importorskip("triton", reason="Triton is for Linux only")

from tests.support.gpu.fake_cuda import fake_cuda
from tests.unit.replica.worker.race_cases import CASES


def test_every_wait_of_the_worker_has_a_case():
    """A new wait needs a line in `CASES`, with a scenario that fails without it."""
    assert sorted(wait.name for wait in find_waits()) == sorted(CASES)


@pytest.mark.slow
def test_removing_any_wait_of_the_worker_is_caught():
    run_pytest("tests/unit/replica/worker/race_cases.py", TRITON_INTERPRET="1")


@pytest.fixture(params=[False, True], ids=["", "inference_mode"])
def side(request):
    """A second stream. In inference mode, torch dispatches other operations, such as `reshape`."""
    with fake_cuda("cpu"), torch.inference_mode(request.param):
        yield torch.cuda.Stream()


def synchronized_zeros(*shape):
    tensor = torch.zeros(shape)
    torch.cuda.synchronize()
    return tensor


def event_on(stream):
    event = torch.cuda.Event()
    event.record(stream)
    return event


def poll(stream):
    event = event_on(stream)
    while not event.query():
        pass


def through_a_third_stream(stream):
    third = torch.cuda.Stream()
    third.wait_stream(stream)
    torch.cuda.current_stream().wait_stream(third)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.Tensor.zero_, torch.sum),
        (torch.Tensor.zero_, torch.Tensor.tolist),
        (torch.sum, torch.Tensor.zero_),
        (torch.Tensor.zero_, lambda x: torch.ones(4, out=x)),
        (lambda x: x[1:3].zero_(), lambda x: x.view(2, 2)[:, 0].clone()),
    ],
)
def test_unordered_uses_with_a_write_race(side, first, second):
    x = synchronized_zeros(4)
    with torch.cuda.stream(side):
        first(x)
    with pytest.raises(Race):
        second(x)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.sum, torch.sum),
        (lambda x: x[:2].zero_(), lambda x: x[2:].zero_()),
        (lambda x: x[::2].zero_(), lambda x: x[1::2].zero_()),
        (torch.Tensor.zero_, lambda x: torch.zeros_like(x.reshape(2, 2))),
    ],
)
def test_reads_views_and_disjoint_writes_do_not_race(side, first, second):
    x = synchronized_zeros(4)
    with torch.cuda.stream(side):
        first(x)
    second(x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda side: torch.cuda.current_stream().wait_stream(side),
        lambda side: torch.cuda.current_stream().wait_event(event_on(side)),
        lambda side: event_on(side).synchronize(),
        lambda side: side.synchronize(),
        lambda side: torch.cuda.synchronize(),
        poll,
        through_a_third_stream,
    ],
)
def test_a_wait_orders_only_the_work_before_it(side, wait):
    before, after = synchronized_zeros(2, 4)
    with torch.cuda.stream(side):
        before.zero_()
    wait(side)
    with torch.cuda.stream(side):
        after.zero_()
    before.sum()
    with pytest.raises(Race):
        after.sum()


@pytest.mark.parametrize(
    "wait",
    [
        lambda side: side.wait_stream(torch.cuda.current_stream()),
        lambda side: torch.cuda.current_stream().wait_event(torch.cuda.Event()),
        lambda side: event_on(torch.cuda.current_stream()).synchronize(),
        lambda side: event_on(side).query(),
    ],
)
def test_the_wrong_wait_orders_nothing(side, wait):
    x = synchronized_zeros(4)
    with torch.cuda.stream(side):
        x.zero_()
    wait(side)
    with pytest.raises(Race):
        x.sum()


def test_the_host_must_wait_for_a_download(side):
    x, host = synchronized_zeros(4), torch.empty(4, pin_memory=True)
    host.copy_(x)
    host.numpy()
    host.copy_(x, non_blocking=True)
    with pytest.raises(Race, match="numpy on the host"):
        host.numpy()


def test_the_host_must_not_refill_a_pinned_buffer_during_its_upload(side):
    host = torch.ones(4).pin_memory()
    assert host.to("cpu", non_blocking=True).data_ptr() != host.data_ptr()
    with pytest.raises(Race, match="zero_ on the host"):
        host.zero_()


@pytest.mark.parametrize("remedy", ["record_stream", "wait_stream", None])
def test_memory_that_another_stream_uses_must_not_be_reused(side, remedy):
    x = synchronized_zeros(4)
    with torch.cuda.stream(side):
        x.sum()
    if remedy == "record_stream":
        x.record_stream(side)
    del x
    if remedy == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    if remedy:
        torch.empty(4)
    else:
        with pytest.raises(Race, match="without record_stream"):
            torch.empty(4)


def test_a_graph_runs_on_the_stream_that_replays_it(side):
    x, graph = synchronized_zeros(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        x.zero_()
    graph.replay()
    x.sum()
    with torch.cuda.stream(side), pytest.raises(Race):
        graph.replay()


def test_a_capture_stays_on_its_stream(side):
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        torch.cuda.stream(side),
        pytest.raises(DeviceMistake, match="another stream"),
    ):
        torch.zeros(4)


def test_ranges_overlap_exactly_when_two_views_share_an_element():
    random, numbers = np.random.default_rng(0), torch.arange(60).view(3, 4, 5)

    def view():
        parts = [slice(random.integers(n), None, random.integers(1, 4)) for n in numbers.shape]
        return numbers[tuple(parts)].permute(*random.permutation(3))

    for a, b in ((view(), view()) for _ in range(300)):
        offsets = Ranges.of_offsets(b.flatten().numpy() * 8, 8)
        shared = np.isin(a, b).any()
        assert Ranges.of_tensor(a).overlaps(Ranges.of_tensor(b)) == shared
        assert (
            Ranges.of_tensor(a).overlaps(offsets) == shared == offsets.overlaps(Ranges.of_tensor(a))
        )
