"""A worker that returns random tokens, for measuring the overhead around a real one."""

import asyncio
import os
from random import Random
from typing import Self

from replica.model_config.spec import ModelSpec
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, StepTimings, WorkerInfo

STEP_S = 0.005
_TOKEN_S = 1e-6


class IdleWorker:
    def __init__(self, spec: ModelSpec) -> None:
        self.info, self.pid = WorkerInfo(blocks=1 << 16, prefill_s_per_token=_TOKEN_S), os.getpid()
        self._vocab, self._rng = spec.architecture.vocab_size, Random(0)
        self._steps: asyncio.Queue[SchedulerOutput] = asyncio.Queue()

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput:
        """Give every sequence a random token. The engine ignores it for an unfinished prefill."""
        sampled = self._rng.choices(range(self._vocab), k=len(step.scheduled_tokens))
        num_tokens = sum(count for _, count in step.scheduled_tokens)
        return ModelRunnerOutput(
            tokens=[[token] for token in sampled],
            logprobs={},
            prompt_logprobs={},
            timings=StepTimings(forward_us=num_tokens),
        )

    # WorkerProcess's interface, for AsyncEngine. Each step takes STEP_S.

    @classmethod
    async def start(cls, spec: ModelSpec) -> Self:
        return cls(spec)

    def send(self, step: SchedulerOutput) -> None:
        self._steps.put_nowait(step)

    async def receive(self) -> ModelRunnerOutput:
        await asyncio.sleep(STEP_S)
        return self.execute(await self._steps.get())

    def close(self) -> None:
        pass
