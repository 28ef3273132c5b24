"""Drives an engine as the server does, with two steps in flight and every message encoded."""

import random
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import count
from zlib import crc32

import torch

from replica.engine.core import Engine
from replica.input_processor import make_request
from replica.model_config.adapters import AdapterSpec
from replica.model_config.spec import resolve
from replica.protocol import steps
from replica.protocol.namespace import CacheNamespace
from replica.protocol.outputs import Logprobs
from replica.protocol.requests import RetainedPrefix
from replica.protocol.steps import (
    NO_ADAPTER,
    ModelRunnerOutput,
    NewRequestData,
    StepTimings,
    WorkerInfo,
)
from replica.settings import Settings
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.model_runner import ModelRunner
from tests.support.models import VOCAB
from warmroute_kernels.reference import ReferenceKernels


def spec_of(model, **settings):
    """A CPU's cache is small by default, since `Harness` checks every block at each step."""
    if settings.setdefault("device", "cpu") == "cpu":
        settings.setdefault("kv_cache_tokens", 4096)
    return resolve(Settings(model=str(model), **settings))


def with_adapters(spec, *digests):
    """For the FakeWorker, which needs no files."""
    return replace(spec, adapters=tuple(AdapterSpec(digest, digest) for digest in digests))


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(4, VOCAB), k=length)


def next_token(prefix, adapter=""):
    """The fake model: its next token is a hash of the prefix and of the adapter's digest."""
    return (hash(tuple(prefix)) + crc32(adapter.encode())) % (VOCAB - 4) + 4


def alternatives(prefix, count):
    """The fake model's top `count` logprobs after a prefix."""
    rng = random.Random(hash(tuple(prefix)))
    tokens = rng.sample(range(4, 24), 20)
    logprobs = sorted((-4 * rng.random() for _ in range(20)), reverse=True)
    return Logprobs(logprob=logprobs[0], top_tokens=tokens[:count], top_logprobs=logprobs[:count])


def continuation(prompt, length, adapter=""):
    """The `length` tokens that the fake model generates from a prompt."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens, adapter))
    return tokens[len(prompt) :]


def new_request(tokens, sampling, *, slot=0, prompt_length=None, choice=0):
    """A sequence with nothing cached. By default, all of `tokens` are its prompt."""
    return NewRequestData(
        slot=slot,
        tokens=tokens,
        prompt_length=len(tokens) if prompt_length is None else prompt_length,
        num_computed_tokens=0,
        num_shared_tokens=0,
        choice=choice,
        sampling=sampling,
    )


@dataclass
class FakeSequence:
    tokens: list[int]
    num_computed_tokens: int
    num_shared_tokens: int
    num_logprobs: int | None
    block_table: list[int]
    window_table: dict[int, list[int]]  # by index: a block for each window group
    state: list[int]  # its blocks
    adapter_slot: int
    adapter: str  # that the slot held when it began


def _state_at(blocks, prefix):
    return {(block, 0): prefix ^ number for number, block in enumerate(blocks, 1)}


class FakeWorker:
    """A worker with no model. Each KV slot holds a hash of its prefix, and each read is checked."""

    def __init__(
        self, spec, prefill_s_per_token=1e-3, drafts=False, host_blocks=0, window=0, state_blocks=0
    ):
        """With a `window` it has two window groups, each with as many blocks as the first.

        Each block of a recurrent state holds the hash of the prefix that the state has taken in.
        """
        groups = 2 if window else 0
        self.block_size = spec.settings.block_size
        self.draft_rng = random.Random(0) if drafts else None
        self.info = WorkerInfo(
            blocks=spec.settings.kv_cache_tokens // self.block_size * (1 + groups)
            + 2 * state_blocks,
            state_blocks=state_blocks,
            window_groups=groups,
            window=window,
            prefill_s_per_token=prefill_s_per_token,
            host_blocks=host_blocks,
            block_bytes=8 * self.block_size,
        )
        self.kv = {}  # by (block id, offset)
        self.sequences = {}  # by slot
        self.adapters, self._max_loras = {NO_ADAPTER: ""}, spec.settings.max_loras  # by slot
        self.computed = []  # for each token computed, the hash of the prefix that ends with it

    def execute(self, step):
        self._update_states(step)
        contents = [data for transfer in step.transfers if (data := self._transfer(*transfer))]
        num_before = len(self.computed)
        tokens, logprobs = [], {}
        for index, (slot, num_scheduled) in enumerate(step.scheduled_tokens):
            sequence = self.sequences[slot]
            assert self.adapters[sequence.adapter_slot] == sequence.adapter, "its adapter is gone"
            self._snapshots = {length: ids for at, length, ids in step.snapshots if at == index}
            tokens.append(self._run(sequence, num_scheduled))
            assert not self._snapshots, "a snapshot is outside its sequence's tokens"
            if len(tokens[index]) == 1 and sequence.num_logprobs:
                logprobs[index] = [alternatives(sequence.tokens[:-1], sequence.num_logprobs)]
        seconds = self.info.prefill_s_per_token * (len(self.computed) - num_before)
        return ModelRunnerOutput(
            tokens=tokens,
            logprobs=logprobs,
            prompt_logprobs={},
            timings=StepTimings(forward_us=int(1e6 * seconds)),
            contents=contents,
        )

    def _update_states(self, step):
        assert all(0 <= slot < self._max_loras for slot, _ in step.adapter_loads)
        self.adapters.update(step.adapter_loads)
        parents = [self.sequences[parent] for _, parent, _ in step.forks]
        for slot in step.freed_slots:
            self.sequences.pop(slot, None)
        for (slot, parent_slot, token), parent in zip(step.forks, parents, strict=True):
            self.sequences[slot] = replace(
                parent,
                tokens=[*parent.tokens[:-1], token],
                block_table=list(parent.block_table),
                window_table=dict(parent.window_table),
                state=parent.state if slot == parent_slot else [],
            )
        for request in step.new_requests:
            assert request.slot not in self.sequences
            self.sequences[request.slot] = FakeSequence(
                tokens=list(request.tokens),
                num_computed_tokens=request.num_computed_tokens,
                num_shared_tokens=request.num_shared_tokens,
                num_logprobs=request.sampling.logprobs,
                block_table=[],
                window_table={},
                state=[],
                adapter_slot=request.adapter_slot,
                adapter=self.adapters[request.adapter_slot],
            )
        for slot, start, block_ids in step.block_table_updates:
            self.sequences[slot].block_table[start:] = block_ids
        for slot, start, block_ids in step.window_table_updates:
            pairs = zip(block_ids[::2], block_ids[1::2], strict=True)
            self.sequences[slot].window_table.update(enumerate(pairs, start))
        for slot, block_ids in step.states:
            self.sequences[slot].state = block_ids

    def _transfer(self, sources, targets, data):
        assert len(set(targets)) == len(targets)
        assert not {*sources} & {*targets}, "its moves may be made in any order"
        offsets = range(self.block_size)
        values = [self.kv.get((block, offset), 0) for block in sources for offset in offsets]
        if not targets:
            return array("q", values).tobytes()
        kv_slots = [(block, offset) for block in targets for offset in offsets]
        self.kv.update(zip(kv_slots, values or array("q", data), strict=True))
        return None

    def _run(self, sequence, num_scheduled):
        """Return the sampled tokens. A random part of any room for a draft is accepted."""
        room = sequence.num_computed_tokens + num_scheduled - len(sequence.tokens)
        assert room <= 0 or num_scheduled == room + 1, "only a decode may be given room for a draft"
        sampled = self._compute(sequence, num_scheduled - max(0, room))
        if room > 0 and self.draft_rng:
            num_accepted = self.draft_rng.randint(0, room)
            for _ in range(num_accepted):
                sampled += self._compute(sequence, 1)
            for rejected in range(room - num_accepted):
                position = sequence.num_computed_tokens + rejected
                self.kv.update(dict.fromkeys(self._kv_slots(sequence, position, position), -1))
        return sampled

    def _compute(self, sequence, num_tokens):
        tokens, start = sequence.tokens, sequence.num_computed_tokens
        end = sequence.num_computed_tokens = start + num_tokens
        prefix = crc32(sequence.adapter.encode())
        for position in range(end):
            if position == start > 0:
                state = {slot: self.kv[slot] for slot in _state_at(sequence.state, prefix)}
                assert state == _state_at(sequence.state, prefix), "a sequence has a wrong state"
            prefix = hash((prefix, tokens[position]))
            if position >= start:
                assert len(sequence.state) == self.info.state_blocks
                for blocks in sequence.state, self._snapshots.pop(position + 1, ()):
                    self.kv.update(_state_at(blocks, prefix))
                self.computed.append(prefix)
            for group, kv_slot in enumerate(self._kv_slots(sequence, position, start)):
                if position >= max(start, sequence.num_shared_tokens):
                    self.kv[kv_slot] = prefix ^ group
                assert self.kv[kv_slot] == prefix ^ group, "a sequence read another's KV"
        if end < len(tokens):
            return []
        tokens.append(next_token(tokens, sequence.adapter))
        return tokens[-1:]

    def _kv_slots(self, sequence, position, query):
        """In each KV group in which the token at `query` or a later one sees this position."""
        index, offset = divmod(position, self.block_size)
        blocks = [sequence.block_table[index]]
        if self.info.window and position > query - self.info.window:
            blocks += sequence.window_table[index]
        return [(block, offset) for block in blocks]


class Harness:
    """An engine and its worker, on a clock that advances by each step's reported time."""

    def __init__(self, spec, worker=None):
        self.spec, self.worker, self.now = spec, worker or ModelRunner(spec), 0.0
        self.engine = Engine(spec, self.worker.info, lambda: self.now)
        self.outputs, self.finished = defaultdict(list), {}
        self.sent, self.received = [], []  # every encoded message
        self.queue = deque()  # steps that are scheduled but not yet executed
        self.names = count()

    def add(self, prompt, retention=(), is_agent_turn=False, hints=None, adapter="", **options):
        """`hints` are further fields of the request, which a gateway would set."""
        options = {"ignore_eos": True, "temperature": 0} | options
        name, namespace = str(next(self.names)), CacheNamespace(adapter=adapter)
        request = make_request(self.spec, name, prompt, options, namespace=namespace)
        retention = tuple(RetainedPrefix(*prefix) for prefix in retention)
        request = replace(request, retention=retention, is_agent_turn=is_agent_turn, **hints or {})
        self.engine.add_request(request)
        return request.id

    def schedule(self):
        while step := self.engine.schedule():
            self.sent.append(steps.encode(step))
            self.queue.append(steps.decode_step(self.sent[-1]))

    def step(self):
        self.schedule()
        if not self.queue:
            return False
        result = self.worker.execute(self.queue.popleft())
        self.now += result.seconds
        self.received.append(steps.encode(result))
        for output in self.engine.update_from_output(steps.decode_result(self.received[-1])):
            self.outputs[output.request_id, output.choice].append(output)
            if output.finish:
                self.finished[output.request_id, output.choice] = output.finish
        self.engine.check()
        return True

    def drain(self):
        for _ in range(20_000):
            if not self.step():
                load = self.engine.load()
                assert (load.running, load.waiting, load.used_blocks) == (0, 0, 0)
                return
        raise AssertionError("the engine never came to an end")

    def tokens(self, name, choice=0):
        return [token for output in self.outputs[name, choice] for token in output.tokens]

    def cached(self, name):
        return self.outputs[name, 0][0].cached_tokens


def reference_kernels(spec):
    """In float32."""
    heads = [Shard().heads(spec.architecture, group[0]) for group in spec.kv_groups[:2]]
    return ReferenceKernels(heads[0], torch.float32, torch.float32, window_heads=heads[-1])


def logits_through_engine(spec, kernels, prompt, new_tokens):
    """Generate with chunked prefill. Return the tokens, and the logits at each position."""
    spec = replace(spec, settings=replace(spec.settings, speculative_tokens=0))
    worker, seen = ModelRunner(spec, kernels), []
    compute_logits = worker._model.logits

    def record(hidden):
        seen.append(compute_logits(hidden))
        return seen[-1].clone()

    worker._model.logits = record
    harness = Harness(spec, worker)
    name = harness.add(prompt, max_tokens=new_tokens, prompt_logprobs=0)
    harness.drain()
    return prompt + harness.tokens(name)[:-1], torch.cat(seen).cpu()
