"""A recorded program against the same operations run one at a time."""

import os

import numpy as np
import psutil
import pytest

from tests.kernels.test_cpu import cpu, random
from tests.support.batches import batch_of
from warmroute_kernels.cpu import crew, step


def mlp(kernels):
    scale = random(50).numpy()
    up, down = kernels.pack(random(140, 50), random(140)), kernels.pack(random(50, 70))

    def layers(residual, _):
        x = None
        for _ in range(3):
            normed = kernels.add_norm(residual, x, scale, 1e-5)
            x = kernels.linear(kernels.silu_mul(kernels.linear(normed, up)), down)
        return kernels.add_norm(residual, x, scale, 1e-5)

    return layers


@pytest.mark.parametrize("quantized", [False, True])
def test_a_recording_serves_batches_of_any_size(quantized):
    kernels = cpu(quantized=quantized)
    layers = mlp(kernels)
    captured = kernels.capture(layers)
    for rows in 3, 1, 128, 129, 700, 2:
        plan = kernels.plan(batch_of([(0, rows)], np.arange(44)[None]))
        expected = layers(random(rows, 50).numpy(), plan)
        assert np.array_equal(captured(random(rows, 50).numpy(), plan), expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("quantized", [False, True])
def test_threads_that_are_put_aside_in_an_item_change_nothing(quantized):
    """On one core, every switch between the two leaves an item for the other to take over."""
    kernels = cpu(quantized=quantized)
    weight, scale = kernels.pack(random(1024, 1024)), random(1024).numpy()

    def layers(x, _):
        for _ in range(40):
            x = kernels.linear(kernels.add_norm(x, None, scale, 1e-5), weight)
        return x

    x, plan, captured = random(24, 1024).numpy(), step.of_rows(24), kernels.capture(layers)
    expected, cores = captured(x, plan).copy(), os.sched_getaffinity(0)
    threads = [thread.id for thread in psutil.Process().threads()]
    try:
        for thread in threads:
            os.sched_setaffinity(thread, {min(cores)})
        for _ in range(20):
            assert np.array_equal(captured(x, plan), expected)
    finally:
        for thread in threads:
            os.sched_setaffinity(thread, cores)


def test_it_ends_even_if_its_threads_do_not_run_at_once():
    """Numba runs these 7 shares on 2 threads, so most of them start after the end."""
    kernels = cpu()
    layers, run = mlp(kernels), crew.run
    expected = layers(random(40, 50).numpy(), None)
    with pytest.MonkeyPatch.context() as patch:
        board = np.zeros(crew.board_size(20, 7), np.int64)
        patch.setattr(crew, "run", lambda table, sizes, *_: run(table, sizes, board, 7))
        kernels._scratch = np.zeros((7, kernels._scratch.shape[1]), np.float32)
        got = kernels.capture(layers)(random(40, 50).numpy(), step.of_rows(40))
    assert np.array_equal(got, expected)
