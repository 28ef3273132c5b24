"""Steps that are launched before the previous step's tokens are known, as on a GPU."""

import random
import socket
from dataclasses import replace

import numpy as np
import pytest
import torch

from replica.protocol import steps
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.steps import SchedulerOutput
from replica.worker import kv_offloader, model_runner
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.loop import serve_steps
from replica.worker.model_runner import ModelRunner
from replica.worker.sample import sampler
from replica.worker.timers import HostTimer
from tests.support.engines import Harness, new_request, spec_of
from tests.unit.replica.test_determinism import PENALTIES, flat
from warmroute_kernels.cpu.kernels import CpuKernels
from warmroute_kernels.interface import PAGE_SIZE


class Overlapping(CpuKernels):
    """The CPU's exact arithmetic, with the GPU's order of events."""

    is_async, shifted = True, 0

    def plan(self, batch):
        if batch.position_offsets is not None:
            self.shifted += bool(batch.position_offsets.any())
            positions = batch.positions + batch.position_offsets.int().numpy()
            pages = batch.table_starts[:-1].repeat(np.diff(batch.starts)) + positions // PAGE_SIZE
            slots = np.where(
                batch.slot_mapping < 0, -1, batch.pages[pages] * PAGE_SIZE + positions % PAGE_SIZE
            )
            batch = replace(batch, positions=positions, slot_mapping=slots)
        return super().plan(batch)

    def download(self, tensors):
        download = super().download(tensors)
        return type("NeverEarly", (), {"ready": lambda: False, "arrays": download.arrays})


@pytest.fixture
def overlapping(monkeypatch):
    monkeypatch.setattr(model_runner, "DeviceTimer", HostTimer)
    monkeypatch.setattr(model_runner, "describe_hardware", lambda _: "")
    monkeypatch.setattr(kv_offloader, "_CopyStream", lambda *_: None)

    def start(spec):
        kernels = Overlapping(Shard().heads(spec.architecture), torch.float16, 1)
        worker = ModelRunner(spec, kernels)
        worker._fixed_cost = 1e4  # so that every predicted token is drafted
        return worker, kernels

    return start


def random_request(rng):
    prompt = [5] * rng.choice([1, 40]) + rng.choices((7, 8, 9), k=rng.randrange(1, 40))
    options = {"max_tokens": rng.randint(1, 40), "logprobs": rng.choice([None, 2])}
    if rng.random() < 0.15:
        return prompt, options | {"use_beam_search": True, "n": 2, "max_tokens": 5}
    options |= {"temperature": rng.choice([0, 1]), "seed": rng.randrange(99)}
    options |= {"n": rng.choice([1, 2]), "prompt_logprobs": rng.choice([None, None, 1])}
    stopping = {"stop_token_ids": [9], "min_tokens": options["max_tokens"] // 2}
    options |= rng.choice([{}, PENALTIES, stopping])
    return prompt, options | {"logit_bias": {7: 12, 8: 11, 9: 9}}


@pytest.mark.parametrize("block_size", [16, 32])
def test_outputs_match_plain_decoding_while_slots_are_reused(tiny_model, overlapping, block_size):
    spec = spec_of(
        tiny_model,
        block_size=block_size,
        kv_cache_tokens=224,
        max_num_seqs=5,
        max_num_batched_tokens=32,
    )
    (worker, kernels), rng = overlapping(spec), random.Random(block_size)
    busy = Harness(spec, worker)
    plain = Harness(
        spec_of(tiny_model, speculative_tokens=0, cpu_threads=1, cpu_compute_dtype="float32")
    )
    cancelled = set()
    for _ in range(60):
        prompt, options = random_request(rng)
        plain.add(prompt, **options)
        plain.drain()
        name = busy.add(prompt, **options)
        for _ in range(rng.randrange(12)):
            busy.step()
        if rng.random() < 0.2:
            busy.schedule()
            busy.engine.abort_request(name)
            cancelled.add(name)
    busy.drain()
    for key, outputs in plain.outputs.items():
        assert key[0] in cancelled or flat(busy.outputs[key]) == flat(outputs)
    assert kernels.shifted > 20
    assert busy.engine.counters().preemptions


def test_an_output_is_sent_before_the_next_step_is_sampled(tiny_model, overlapping, monkeypatch):
    worker, events = overlapping(spec_of(tiny_model))[0], []
    prefill = SchedulerOutput(
        new_requests=[new_request([5, 6], SamplingParams())],
        block_table_updates=[(0, 0, [0])],
        scheduled_tokens=[(0, 2)],
    )
    decode = SchedulerOutput(scheduled_tokens=[(0, 1)])
    unread = [prefill, decode, decode]
    ours, theirs = socket.socketpair()
    ours.send(b"there is always a step to read")

    class Engine:
        socket = theirs

        def read(self):
            return steps.encode(unread.pop(0))

        def write(self, message):
            events.append("report")

    def sample(*arguments, sample=sampler.sample):
        events.append("sample")
        return sample(*arguments)

    monkeypatch.setattr(sampler, "sample", sample)
    with ours, theirs, pytest.raises(IndexError, match="pop"):
        serve_steps(worker, Engine(), is_driver=True)
    assert events == ["sample", "report", "sample", "report", "sample"]
