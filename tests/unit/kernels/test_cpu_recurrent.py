"""The CPU's recurrent layers agree with the reference, and with themselves to the last bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.batches import batch_of
from tests.unit.kernels.test_cpu import cpu, random, reference
from warmroute_kernels.interface import StateTables
from warmroute_kernels.state_layout import DeltaHeads, LayerState

REAL = DeltaHeads(key=2, value=4, key_size=128, value_size=128, conv_width=4)
SHAPES = [REAL, DeltaHeads(3, 18, 16, 16, 4), DeltaHeads(1, 3, 8, 24, 2), DeltaHeads(2, 2, 7, 5, 5)]
STATES, LENGTH = 10, 150


class Layer:
    """The second of three layers, in a pool of NaN whose shuffled pages have slack."""

    def __init__(self, kernels, heads, captured=False):
        self.kernels, self.heads = kernels, heads
        page_bytes = 4 * (3 * heads.tile_floats + 16)
        width = heads.num_pages(3, page_bytes)
        self.tables = np.random.default_rng(0).permutation(STATES * width).reshape(STATES, -1)
        self.pool = kernels.new_shared_pool(self.tables.size, page_bytes)[0].view(torch.float32)
        self.pool.fill_(torch.nan)
        self.inputs = random(3, LENGTH, heads.channels + 2 * heads.value)
        self.inputs[..., heads.channels :] *= 4
        state = LayerState(heads, self.pool, heads.layer_tiles)
        weight = kernels.constant(random(heads.conv_width, heads.channels))
        rates, biases = torch.logspace(-3, 1.3, heads.value), random(heads.value)
        decay = kernels.constant(torch.stack([rates, biases]))

        def forward(x, plan):
            qkv = kernels.short_conv(x, weight, state, plan)
            return kernels.delta_rule(qkv, x[:, heads.channels :], decay, state, plan)

        self.forward = kernels.capture(forward) if captured else forward

    def step(self, spans, states=None, snapshots=None):
        """Run each sequence's span on its state. `snapshots` maps the batch's tokens to states."""
        tables, snapshots = self.tables.astype(np.int32), snapshots or {}
        state_tables = StateTables(
            tables[states or range(len(spans))],
            np.array([*snapshots], np.int32),
            tables[[*snapshots.values()]],
        )
        batch = replace(batch_of(spans, np.zeros((len(spans), LENGTH))), state_tables=state_tables)
        x = torch.cat([rows[slice(*span)] for rows, span in zip(self.inputs, spans, strict=False)])
        out = self.forward(self.kernels.from_torch(x), self.kernels.plan(batch))
        return self.kernels.to_torch(out).clone()

    def bits(self, state):
        return self.pool[self.tables[state]].view(torch.int32)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
def test_outputs_states_and_snapshots_match_the_reference(heads):
    def run(kernels):
        layer = Layer(kernels, heads)
        first = layer.step([(0, 20), (0, 1), (0, 2)], snapshots={0: 3, 1: 4, 19: 5, 22: 6})
        second = layer.step([(20, 21), (1, 9), (2, 4)], snapshots={1: 7, 2: 8, 6: 9})
        # The reference clears what the convolution leaves of its last tile.
        return first, second, layer.pool.nan_to_num()

    assert_close(run(cpu()), run(reference()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("heads", SHAPES, ids=str)
def test_any_chunks_batch_and_threads_give_the_same_bits(heads):
    whole, chunked = Layer(cpu(threads=1), heads), Layer(cpu(), heads, captured=True)
    expected = whole.step([(0, LENGTH)])
    for n, (begin, end) in enumerate([(0, 1), (1, 3), (3, 4), (4, 11), (11, 149), (149, LENGTH)]):
        got = chunked.step([(begin, end), (n, n + 1), (0, 5)][: 3 - n // 2])
        assert torch.equal(got[: end - begin], expected[begin:end])
    assert torch.equal(chunked.bits(0), whole.bits(0))


@pytest.mark.parametrize("heads", SHAPES, ids=str)
def test_a_snapshot_has_the_same_bits_as_a_chunk_that_ends_there(heads):
    layer, snapshots = Layer(cpu(), heads), {0: 1, 1: 2, 2: 3, 13: 4, 24: 5}
    layer.step([(0, 5)])
    expected = layer.step([(5, 30)], snapshots=snapshots)
    for token, state in snapshots.items():
        layer.step([(0, 6 + token)], [6])
        assert torch.equal(layer.bits(state), layer.bits(6))
        if token < 24:
            assert torch.equal(layer.step([(6 + token, 30)], [state]), expected[token + 1 :])
        assert torch.equal(layer.bits(state), layer.bits(0))


def test_sequences_on_the_same_pages_leave_the_others_alone():
    """As in a warm-up step."""
    layer = Layer(cpu(), REAL)
    layer.step([(0, 9), (0, 1), (7, 8)], [0, 0, 0])
    assert layer.pool[layer.tables[1:].ravel()].isnan().all()


def test_a_state_that_only_decays_never_becomes_subnormal():
    layer = Layer(cpu(), SHAPES[1])
    layer.inputs[:, 4:] = 0
    layer.step([(0, LENGTH)])
    sizes = layer.pool.abs()
    assert 1e-30 < sizes[sizes > 0].min() < 1e-12


def test_gates_far_from_zero_match_the_reference():
    def run(kernels):
        layer = Layer(kernels, SHAPES[1])
        layer.inputs[..., layer.heads.channels :] *= torch.logspace(-3, 4, LENGTH)[:, None]
        return layer.step([(0, LENGTH)])

    assert_close(run(cpu()), run(reference()), atol=1e-5, rtol=1e-4)
