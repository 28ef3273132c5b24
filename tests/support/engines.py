"""Drives an engine as the server does, with two steps in flight and every message encoded."""

import random
from array import array
from collections import defaultdict, deque
from dataclasses import replace
from itertools import count

import torch

from replica.engine.core import Engine
from replica.input_processor import make_request
from replica.model_config.spec import resolve
from replica.protocol import steps
from replica.protocol.outputs import Logprobs
from replica.protocol.steps import ModelRunnerOutput, StepTimings, WorkerInfo
from replica.settings import Settings
from replica.worker.model_runner import ModelRunner
from tests.support.models import VOCAB


def spec_of(model, **settings):
    return resolve(Settings(model=str(model), **{"device": "cpu"} | settings))


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(4, VOCAB), k=length)


def next_token(prefix):
    return hash(tuple(prefix)) % (VOCAB - 4) + 4


def alternatives(prefix, count):
    chance = random.Random(hash(tuple(prefix)))
    tokens, logprobs = (
        chance.sample(range(4, 24), 20),
        sorted(-4 * chance.random() for _ in range(20)),
    )
    return Logprobs(logprobs[-1], tokens[:count], logprobs[::-1][:count])


def continuation(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeWorker:
    """Stores in each KV slot the prefix that it was computed from, and checks every read."""

    def __init__(self, spec, token_s=1e-3, drafts=False, host_blocks=0):
        self.size, self.drafts = spec.settings.block_size, drafts and random.Random(0)
        blocks = spec.settings.kv_cache_tokens // self.size
        self.info = WorkerInfo(blocks, token_s, "", host_blocks, 8 * self.size)
        self.kv, self.sequences = {}, {}
        self.computed = []  # the prefix that ends at each token computed

    def execute(self, step):
        parents = [self.sequences[parent] for _, parent, _ in step.forks]
        for slot in step.freed_slots:
            self.sequences.pop(slot, None)
        for (slot, _, token), parent in zip(step.forks, parents, strict=True):
            tokens = [*parent["tokens"][:-1], token]
            self.sequences[slot] = parent | {"tokens": tokens, "table": list(parent["table"])}
        for new in step.new_requests:
            assert new.slot not in self.sequences
            self.sequences[new.slot] = new._asdict() | {"tokens": list(new.tokens), "table": []}
        for slot, index, blocks in step.block_table_updates:
            self.sequences[slot]["table"][index:] = blocks
        contents = [data for transfer in step.transfers if (data := self.transfer(*transfer))]
        before = len(self.computed)
        results = [self.run(self.sequences[slot], tokens) for slot, tokens in step.scheduled_tokens]
        seconds = self.info.token_s * (len(self.computed) - before)
        logprobs = {
            index: [alternatives(sequence["tokens"][:-1], sequence["sampling"].logprobs)]
            for index, sequence in enumerate(
                self.sequences[slot] for slot, _ in step.scheduled_tokens
            )
            if len(results[index]) == 1 and sequence["sampling"].logprobs
        }
        return ModelRunnerOutput(results, logprobs, {}, StepTimings(int(1e6 * seconds)), contents)

    def transfer(self, sources, targets, data):
        assert len(set(targets)) == len(targets)
        values = [self.kv.get((block, slot), 0) for block in sources for slot in range(self.size)]
        if not targets:
            return array("q", values).tobytes()
        places = [(block, slot) for block in targets for slot in range(self.size)]
        self.kv.update(zip(places, values or array("q", data), strict=True))
        return None

    def run(self, sequence, granted):
        spare = sequence["num_computed_tokens"] + granted - len(sequence["tokens"])
        assert spare <= 0 or granted == spare + 1, "only a decode may be given room for a draft"
        new = self.compute(sequence, granted - max(0, spare))
        if spare > 0 and self.drafts:
            right = self.drafts.randint(0, spare)
            for _ in range(right):
                new += self.compute(sequence, 1)
            for wrong in range(
                sequence["num_computed_tokens"], sequence["num_computed_tokens"] + spare - right
            ):
                self.kv[sequence["table"][wrong // self.size], wrong % self.size] = -1
        return new

    def compute(self, sequence, length):
        tokens, start = sequence["tokens"], sequence["num_computed_tokens"]
        end = sequence["num_computed_tokens"] = start + length
        prefix = 0
        for position in range(end):
            prefix = hash((prefix, tokens[position]))
            place = sequence["table"][position // self.size], position % self.size
            if position >= start:
                self.computed.append(prefix)
            if position >= max(start, sequence["num_shared_tokens"]):
                self.kv[place] = prefix
            assert self.kv[place] == prefix, "a sequence read another's keys and values"
        if end < len(tokens):
            return []
        tokens.append(next_token(tokens))
        return tokens[-1:]


class Harness:
    def __init__(self, spec, worker=None):
        self.spec, self.worker, self.now = spec, worker or ModelRunner(spec), 0.0
        self.engine = Engine(spec, self.worker.info, lambda: self.now)
        self.outputs, self.finished = defaultdict(list), {}
        self.sent, self.received, self.queue, self.names = [], [], deque(), count()

    def add(self, prompt, **options):
        options = {"ignore_eos": True, "temperature": 0} | options
        request = make_request(self.spec, str(next(self.names)), prompt, options)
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


def logits_through_engine(spec, kernels, prompt, new_tokens):
    """Generate with chunked prefill. Return the tokens, and the logits at each position."""
    spec = replace(spec, settings=replace(spec.settings, speculative_tokens=0))
    worker, seen = ModelRunner(spec, kernels), []
    project = worker._decoder.logits

    def record(hidden):
        seen.append(project(hidden))
        return seen[-1].clone()

    worker._decoder.logits = record
    harness = Harness(spec, worker)
    name = harness.add(prompt, max_tokens=new_tokens, prompt_logprobs=0)
    harness.drain()
    return prompt + harness.tokens(name)[:-1], torch.cat(seen).cpu()
