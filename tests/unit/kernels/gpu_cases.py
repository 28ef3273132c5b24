"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter.

Triton reads TRITON_INTERPRET at import, so test_gpu.py runs this file in a process of its own.
"""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
from torch.testing import assert_close

from benchmarks.batches import attention, batch_of, shared_tables
from benchmarks.gpu.checks import kernel_checks, lora_checks, matmul_checks, state_checks
from benchmarks.gpu.checks.matmul_checks import Format, random_matrix
from benchmarks.gpu.checks.state_checks import SNAPSHOTS, SPANS, delta_inputs, random_step
from replica.protocol.steps import NO_TOKEN
from tests.support.gpu.fake_cuda import interpreted_gpu
from tests.support.gpu.triton_checks import programs_by_byte
from tests.unit.replica.worker.test_sampler import expected_token, mixed, sample
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import PAGE_SIZE, Experts, Heads, StateTables
from warmroute_kernels.lora import LoraLayer
from warmroute_kernels.state_layout import DeltaHeads
from warmroute_kernels.weights import QuantizedWeight

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
ANY = Heads(1, 1, 16)
DELTA = DeltaHeads(1, 2, 16, 32, conv_width=4)
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter's checks")


@pytest.fixture(autouse=True)
def loaded():
    with interpreted_gpu(processors=8) if INTERPRETED else nullcontext() as counts:
        yield counts


@pytest.fixture
def quick_writes(monkeypatch):
    """Larger programs, or filling the cache would take most of the interpreter's time."""
    if INTERPRETED:
        monkeypatch.setattr("warmroute_kernels.gpu.rowwise._ELEMENTS_PER_PROGRAM", 1 << 16)


def gpu(heads, dtype=torch.float16, **options):
    return GpuKernels(heads, dtype, dtype, DEVICE, **options)


@pytest.mark.parametrize(
    ("heads", "dtype", "window"),
    [
        (Heads(6, 2, 64), torch.bfloat16, 0),
        (Heads(2, 2, 96), torch.float16, 20),
        (Heads(4, 1, 128), torch.bfloat16, 300),
        (Heads(2, 1, 256), torch.float16, 0),
        (Heads(20, 1, 8), torch.float32, 77),
    ],
    ids=str,
)
def test_attention_matches_the_reference(heads, dtype, window, quick_writes):
    kind = kernel_checks.FewPrograms if window else GpuKernels
    kernel_checks.check_attention(kind(heads, dtype, dtype, DEVICE), window)


@pytest.mark.parametrize("window", [0, 100])  # with cascade, and with cut page tables
def test_attentions_options_match_the_reference(window, quick_writes):
    kernel_checks.check_attention_options(gpu(Heads(4, 1, 32), torch.float32), window)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 50), (torch.float16, 2500)], ids=str)
def test_the_fused_operations_match_the_reference(dtype, width):
    kernel_checks.check_rows(gpu(Heads(6, 2, 96), dtype), width)


@pytest.mark.parametrize(
    ("heads", "kv_dtype"),
    [
        (Heads(2, 1, 24), torch.int8),
        (Heads(2, 1, 24), torch.float8_e4m3fn),
        (Heads(2, 2, 96), torch.int4),
        (Heads(2, 1, 24), torch.int4),
    ],
    ids=str,
)
def test_attention_on_quantized_pages_matches_the_reference(heads, kv_dtype):
    kernels, spans = GpuKernels(heads, torch.float32, kv_dtype, DEVICE), [(0, 70), (300, 301)]
    got, expected = (
        attention(side, heads, spans) for side in (kernels, kernel_checks.reference_for(kernels))
    )
    assert (got - expected).abs().quantile(0.9) < 1e-5  # a few values round to another code


@pytest.mark.parametrize("kv_dtype", [torch.int8, torch.int4, torch.float8_e4m3fn], ids=str)
def test_quantized_pages_match_the_reference_bit_for_bit(kv_dtype):
    kernel_checks.check_codes(GpuKernels(Heads(2, 2, 128), torch.bfloat16, kv_dtype, DEVICE), 100)


@pytest.mark.parametrize(
    "kv_dtype", [torch.bfloat16, torch.int8, torch.int4, torch.float8_e4m3fn], ids=str
)
def test_partial_rope_matches_the_reference_bit_for_bit(kv_dtype):
    kernel_checks.check_partial_rope(GpuKernels(Heads(4, 2, 96), torch.bfloat16, kv_dtype, DEVICE))


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [(DeltaHeads(2, 4, 16, 32, 4), torch.bfloat16), (DeltaHeads(1, 2, 24, 24, 2), torch.float32)],
    ids=str,
)
def test_the_recurrent_layers_match_the_reference(heads, dtype):
    state_checks.check_conv(gpu(ANY, dtype), heads)
    state_checks.check_delta_rule(gpu(ANY, dtype), heads)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("repeated tokens", torch.bfloat16),
        ("strong decays", torch.float32),
        ("large values", torch.float16),
    ],
    ids=str,
)
def test_the_delta_rule_stays_accurate(kind, dtype):
    state_checks.check_delta_rule(gpu(ANY, dtype), DeltaHeads(1, 3, 128, 32, 4), kind)


def recurrent_layer(kernels, state):
    """The convolution and then the delta rule, as a function of x, the plan and the gates."""
    weight = kernels.constant(torch.linspace(-1, 1, 4 * DELTA.channels).view(4, -1))
    decay = kernels.constant(delta_inputs(DELTA, 1)[2])

    def layer(x, plan, gates):
        out = kernels.delta_rule(
            kernels.short_conv(x, weight, state, plan), gates, decay, state, plan
        )
        return out.repeat(1, 2)[:, : x.shape[1]]  # a graph's output has its input's shape

    return layer


def run_layer(layer, kernels, batch):
    x, gates, _ = delta_inputs(DELTA, len(batch.positions))
    return layer(kernels.from_torch(x), kernels.plan(batch), kernels.from_torch(gates)).cpu()


def test_a_graph_gives_the_same_states_on_few_programs_and_with_padding():
    spans, results = [(7, 8), (0, 1), (15, 16), (10, 50), (0, 12)], []
    for kernels in gpu(ANY, graph_tokens=64), gpu(ANY):
        batch, state = random_step(DELTA, spans, [(2, 16), (3, 16)])
        state = state._replace(pool=state.pool.to(DEVICE))
        layer = kernels.capture(recurrent_layer(kernels, state))
        own, tokens, copies = batch.state_tables
        decodes = batch_of([(8, 9), (1, 2), (16, 17)], np.zeros((3, 2), int))
        steps = batch, replace(decodes, state_tables=StateTables(own[:3], tokens[:0], copies[:0]))
        results.append([*(run_layer(layer, kernels, step).clone() for step in steps), state.pool])
    assert_close(*results, atol=0, rtol=0, equal_nan=True)
    assert all(out.isfinite().all() for out in results[0][:2])


@interpreted
def test_no_two_programs_touch_the_same_part_of_a_state():
    """The interpreter runs programs in turn, so such a race would not change its results."""
    (batch, state), kernels = random_step(DELTA, SPANS, SNAPSHOTS), gpu(ANY)
    with programs_by_byte(state.pool) as programs:
        run_layer(recurrent_layer(kernels, state), kernels, batch)
    assert {len(each) for each in programs.values()} == {1}


@interpreted
def test_a_decode_reads_its_state_once_and_none_at_position_0(loaded):
    (batch, state), kernels = random_step(DELTA, [(5, 6), (0, 1), (9, 10)]), gpu(ANY)
    run_layer(recurrent_layer(kernels, state), kernels, batch)
    assert loaded[state.pool.data_ptr()] == 2 * 4 * (2 * 16 * 32 + 3 * DELTA.channels)


@interpreted
def test_state_offsets_do_not_overflow_int32():
    (batch, near), kernels = random_step(DELTA, [(5, 6), (3, 20)], [(1, 16)]), gpu(ANY)
    first_page = 2**31 // near.pool.shape[1] + 1
    far = near._replace(pool=torch.empty(first_page + len(near.pool), near.pool.shape[1]))
    far.pool[first_page:] = near.pool
    own, tokens, copies = batch.state_tables
    moved = replace(batch, state_tables=StateTables(own + first_page, tokens, copies + first_page))
    got = run_layer(recurrent_layer(kernels, far), kernels, moved), far.pool[first_page:]
    expected = run_layer(recurrent_layer(kernels, near), kernels, batch), near.pool
    assert_close(got, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("code_type", ["int4", "int8", "fp4", "fp8"])
@pytest.mark.parametrize("major", [8, 9])  # whose tensor cores want other orders
def test_every_code_is_widened_exactly(code_type, dtype, major, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(torch.cuda.get_device_properties(DEVICE), "major", major)
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32) & (15 if "4" in code_type else 255)
    codes[codes & 127 == 127] -= int(code_type == "fp8")  # NaN
    zeros = codes[:, :1].flip(0) + 3 if "int" in code_type and major == 9 else None
    weight, kernels = QuantizedWeight(code_type, codes, torch.ones(8, 1), zeros), gpu(ANY, dtype)
    got = kernels.linear(kernels.from_torch(torch.eye(32)), kernels.pack(weight))
    assert torch.equal(got.T.float().cpu(), weight.dequantize())


@pytest.mark.parametrize(
    ("kind", "dtype", "inputs", "tokens"),
    [
        (Format("int4", 128, has_zeros=True), torch.float16, 1152, 3),  # with split-K
        (Format("int4", 96, has_order=True), torch.bfloat16, 288, 130),
        (Format("int4", has_zeros=True), torch.bfloat16, 77, 20),
        (Format("int8", 32, has_zeros=True, quantize_inputs=True), torch.bfloat16, 160, 3),
        (Format("int8", quantize_inputs=True), torch.float16, 1050, 20),
        (Format("int8", 64, quantize_inputs=True), torch.float32, 192, 300),
        (Format("fp4", 32), torch.float32, 96, 3),
        (Format("fp8", 256), torch.float16, 512, 20),
        (Format("fp8", 32), torch.bfloat16, 64, 3),
        (Format("fp8", quantize_inputs=True), torch.float16, 200, 3),
        (Format("fp8", 256, quantize_inputs=True), torch.float16, 1024, 20),
    ],
    ids=str,
)
def test_quantized_linear_layers_match_the_reference(kind, dtype, inputs, tokens):
    matmul_checks.check_linear(gpu(ANY, dtype), kind, 70, inputs, [tokens])


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "counts", "has_extras"),
    [
        (None, torch.float32, (5, 3, 70, 37), [1, 16, 75], True),
        (None, torch.bfloat16, (260, 2, 16, 8), [17], False),
        (Format("fp4", 32), torch.bfloat16, (3, 2, 64, 96), [5], True),
        (Format("int4", 32, has_zeros=True), torch.float16, (2, 1, 64, 32), [200], False),
        (Format("fp8", 32, quantize_inputs=True), torch.float16, (3, 3, 64, 64), [5], False),
    ],
    ids=str,
)
def test_mixtures_match_the_reference(kind, dtype, shape, counts, has_extras):
    matmul_checks.check_mixture(gpu(ANY, dtype), kind, shape, counts, has_extras)


def random_experts(kernels, kind=None):
    """Six experts, of which a token takes two."""
    sizes = (64, 32), (32, 32)
    matrices = ([random_matrix(kind, *size, DEVICE) for _ in range(6)] for size in sizes)
    return Experts(*map(kernels.pack_experts, matrices), top_k=2)


@pytest.mark.parametrize("kind", [None, Format("fp8", quantize_inputs=True)], ids=str)
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(kind):
    kernels = gpu(ANY)
    x, logits = (kernels.from_torch(torch.randn(5, n)) for n in (32, 6))
    clean = kernels.mixture(x, logits, experts := random_experts(kernels, kind))
    x[1, 3], logits[1], logits[2], logits[3, 4] = torch.nan, torch.nan, -torch.inf, torch.inf
    got = kernels.mixture(x, logits, experts)
    assert torch.equal(got[::4], clean[::4])
    assert not got[1].isfinite().any()


@interpreted
def test_a_graph_reads_each_chosen_expert_once_and_none_for_its_padding(loaded):
    kernels = gpu(ANY, graph_tokens=4)
    experts = random_experts(kernels)
    layers = kernels.capture(lambda x, _, logits: kernels.mixture(x, logits, experts))
    logits = torch.eye(6)[[0, 1, 0, 4]] + torch.eye(6)[[1, 2, 2, 5]]
    for tokens, used in (4, 5), (3, 3):  # the second step leaves the first's last row in the graph
        plan = kernels.plan(batch_of([(0, tokens)], np.zeros((1, 1), int)))
        loaded.clear()
        layers(torch.randn(tokens, 32).half(), plan, logits[:tokens].half())
        for weights in experts.gate_up.values, experts.down.values:
            assert loaded[weights.data_ptr()] == used * weights[0].nbytes


@interpreted
def test_expert_offsets_do_not_overflow_int32():
    kernels = gpu(ANY)
    x, logits = torch.randn(1, 32).half(), torch.arange(6).half()[None]
    near = kernels.mixture(x, logits, experts := random_experts(kernels))
    far = torch.empty(6, 32, 2**24, dtype=torch.float16)  # its rows are padded, and untouched
    far[..., :32] = experts.down.values
    experts.down.values = far
    assert torch.equal(kernels.mixture(x, logits, experts), near)


@pytest.mark.parametrize(
    ("dtype", "layer"),
    [
        (torch.bfloat16, LoraLayer(650, (272, 16, 32))),  # with split inputs
        (torch.float16, LoraLayer(37, (20, 20))),
        (torch.float32, LoraLayer(130, (1,))),
    ],
    ids=str,
)
def test_lora_matches_the_reference(dtype, layer):
    lora_checks.check_lora(gpu(ANY, dtype), layer, [50, 1])


@interpreted
def test_a_lora_graph_reads_a_tiles_adapter_once_and_none_without_adapters(loaded):
    kernels = gpu(ANY, graph_tokens=4)
    slots = lora_checks.random_slots(kernels, LoraLayer(32, (32,)), 4, torch.float16)

    def layer(x, _):
        kernels.add_lora(out := x.clone(), x, slots, 1)
        return out

    layers, x = kernels.capture(layer), torch.randn(4, 32).half()
    # Slot 0 has rank 16, and slot 1 has rank 3, for which its A is padded to a panel.
    for token_slots, rows in ([1, 0, 0, 0], None), ([0, 1, 0], 16 + 16 + 16 + 3), ([-1, -1], 0):
        tokens = len(token_slots)
        slots.assign(np.array(token_slots))
        loaded.clear()
        got = layers(x[:tokens], kernels.plan(batch_of([(0, tokens)], np.zeros((1, 1), int))))
        assert rows is None or loaded[slots.weights.data_ptr()] == 2 * 32 * rows
        assert torch.equal(got, layer(x[:tokens], None))
    assert torch.equal(got, x[:2])


@interpreted
def test_lora_offsets_do_not_overflow_int32_and_no_two_programs_share_an_output():
    kernels, x = gpu(ANY), torch.randn(5, 32).half()
    slots = lora_checks.random_slots(kernels, LoraLayer(32, (270, 7, 7)), 5, torch.float16)
    slots.assign(np.array([2, 1, 2, -1, 0]))
    near, far = torch.zeros(2, 5, 284).half()
    with programs_by_byte(near) as programs:
        kernels.add_lora(near, x, slots, 1)
    assert {len(each) for each in programs.values()} == {1}
    weights, slots.weights = slots.weights, torch.empty(3, 2**26, 16, dtype=torch.float16)
    slots.weights[:, : weights.shape[1]] = weights[:3]
    kernels.add_lora(far, x, slots, 1)
    assert torch.equal(far, near)


@pytest.mark.parametrize("vocab", [7, 9000])
def test_logit_edits_and_sampling_match_the_reference(vocab):
    kernel_checks.check_edits(gpu(ANY), vocab)
    kernel_checks.check_draws(gpu(ANY), vocab)


def test_the_sampler_matches_transformers_and_survives_logits_that_are_not_finite():
    logits, sequences = mixed(60)
    expected = list(map(expected_token, logits, sequences))
    logits[::6, 7], logits[1::6, 7] = torch.nan, torch.inf
    tokens, _ = sample(gpu(ANY), logits, sequences)
    assert tokens == [NO_TOKEN if row % 6 < 2 else token for row, token in enumerate(expected)]


@interpreted
def test_page_offsets_do_not_overflow_int32():
    heads, spans = Heads(1, 1, 64), [(20, 30), (0, 40)]
    far = attention(gpu(heads), heads, spans, first_page=2**31 // (PAGE_SIZE * 64) + 1)
    assert_close(
        far, attention(kernel_checks.reference_for(gpu(heads)), heads, spans), atol=3e-3, rtol=0
    )


def tokens_read(loaded, kernels, lengths, tables, window=0):
    """Decode once. Return the KV tokens loaded, the query bytes loaded, and the plan."""
    heads = kernels.heads
    cache = kernels.new_cache(tables.max() + 1)[0].normal_()
    qkv = torch.randn(len(lengths), (heads.query + 2 * heads.kv) * heads.size).half()
    plan = kernels.plan(batch_of([(n - 1, n) for n in lengths], tables))
    loaded.clear()
    kernels.attend(qkv, cache, plan, window)
    return loaded[cache.data_ptr()] / (kernels.page_bytes / PAGE_SIZE), loaded[qkv.data_ptr()], plan


@interpreted
def test_decode_loads_each_key_once_per_kv_head_and_each_query_once(loaded):
    kernels, lengths = gpu(Heads(8, 2, 16)), [1, 100, 17, 255]
    tokens, query_bytes, _ = tokens_read(loaded, kernels, lengths, shared_tables(lengths))
    assert (tokens, query_bytes) == (sum(lengths), 4 * 8 * 16 * 2)


@interpreted
@pytest.mark.parametrize(("window", "expected_tokens"), [(0, 1500), (700, 700)])
def test_split_kv_still_reads_each_key_once(loaded, window, expected_tokens):
    kernels = gpu(Heads(8, 2, 16))
    tokens, _, plan = tokens_read(loaded, kernels, [1500], shared_tables([1500]), window)
    assert tokens == expected_tokens
    assert plan.programs[0] >= 8


@interpreted
def test_cascade_reads_each_shared_prefix_once(loaded):
    lengths = [660, 700, 650, 641, 900, 830, 810, 300]
    tables = shared_tables(lengths, ([0, 1, 2, 3], 640), ([4, 5, 6], 800))
    plain, cascade = (gpu(Heads(4, 1, 16), cascade=on) for on in (False, True))
    assert tokens_read(loaded, plain, lengths, tables)[0] == sum(lengths)
    assert tokens_read(loaded, cascade, lengths, tables)[0] == sum(lengths) - 3 * 640 - 2 * 800


@interpreted
def test_the_bounds_check_works():
    kernels = gpu(ANY)
    plan = kernels.plan(batch_of([(99, 100)], np.arange(8)[None] + 4))
    with pytest.raises(triton.TritonError, match="access to bytes"):
        kernels.attend(torch.zeros(1, 48).half(), kernels.new_cache(8)[0].zero_(), plan, 0)
