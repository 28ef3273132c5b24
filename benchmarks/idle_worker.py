"""A worker that computes nothing, for measuring what surrounds a real one."""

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
        self.info, self.pid = WorkerInfo(1 << 16, _TOKEN_S), os.getpid()
        self._vocab, self._chance = spec.architecture.vocab_size, Random(0)
        self._steps: asyncio.Queue[SchedulerOutput] = asyncio.Queue()

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput:
        """The engine ignores the token of a prefill that is not at its end."""
        tokens = [
            [token]
            for token in self._chance.choices(range(self._vocab), k=len(step.scheduled_tokens))
        ]
        return ModelRunnerOutput(
            tokens, {}, {}, StepTimings(sum(count for _, count in step.scheduled_tokens))
        )

    # In place of a worker process, at a step every STEP_S.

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
