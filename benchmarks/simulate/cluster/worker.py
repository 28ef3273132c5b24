"""A worker that only says how long a step takes."""

from collections import deque
from dataclasses import dataclass

from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.traces import BLOCK
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, StepTimings, WorkerInfo


@dataclass(slots=True)
class _Sequence:
    position: int
    length: int
    name: int  # every token of its answer, which no other shares


class TimedWorker:
    """It jumps over like decode steps by filling the room that is granted for drafts.

    A block's contents are one byte.
    """

    def __init__(self, hardware: Hardware, host_gb: float) -> None:
        self._hardware, self._block_bytes = hardware, BLOCK * hardware.token_bytes
        host_blocks = int(host_gb * 1e9 / self._block_bytes)
        self.info = WorkerInfo(hardware.kv_tokens // BLOCK, hardware.token_s, "", host_blocks)
        self._sequences: dict[int, _Sequence] = {}
        self._transfers: deque[float] = deque()  # when each ends
        self._moved_at: dict[int, float] = {}  # by place on the device
        self._tables: dict[int, list[int]] = {}

    def begin(self, step: SchedulerOutput, now: float) -> tuple[float, int]:
        """Return one round's seconds, and how many rounds the step has room for."""
        hardware, sequences = self._hardware, self._sequences
        for new in step.new_requests:
            sequences[new.slot] = _Sequence(
                new.num_computed_tokens, len(new.tokens), new.sampling.seed
            )
        wait_s = self._transfer(step, now) if self.info.host_blocks else 0.0
        compute_s, context, rounds = 0.0, 0, 1 << 30
        for slot, count in step.scheduled_tokens:
            sequence = sequences[slot]
            if sequence.length - sequence.position == 1:
                compute_s, context = compute_s + hardware.token_s, context + sequence.position
                rounds = min(rounds, count)
            else:
                compute_s, rounds = compute_s + hardware.prefill_s(sequence.position, count), 1
        if not step.scheduled_tokens:
            return 1e-3, 1
        seconds = wait_s + max(hardware.least_step_s, compute_s) + hardware.context_s * context
        return seconds, 1 if self._transfers else rounds

    def end(
        self, step: SchedulerOutput, rounds: int, seconds: float, now: float
    ) -> ModelRunnerOutput:
        tokens = []
        for slot, count in step.scheduled_tokens:
            sequence = self._sequences[slot]
            sequence.position += max(rounds, min(count, sequence.length - sequence.position))
            tokens.append([sequence.name] * (sequence.position + 1 - sequence.length))
            sequence.length += len(tokens[-1])
        while self._transfers and self._transfers[0] <= now:
            self._transfers.popleft()
        contents = [bytes(len(t.sources)) for t in step.transfers if not t.targets]
        return ModelRunnerOutput(
            tokens, {}, {}, StepTimings(int(1e6 * seconds)), contents, len(self._transfers)
        )

    def _transfer(self, step: SchedulerOutput, now: float) -> float:
        """Queue the moves between tiers. Return how long the step waits for those that it needs."""
        for sources, targets, _ in step.transfers:
            moved = min(len(sources), len(targets)) * self._block_bytes
            begins = max(now, self._transfers[-1]) if self._transfers else now
            self._transfers.append(begins + moved / self._hardware.host_bytes_per_s)
            if moved:
                self._moved_at.update(
                    dict.fromkeys(
                        sources if sources[0] < targets[0] else targets, self._transfers[-1]
                    )
                )
        for slot, index, blocks in step.block_table_updates:
            self._tables.setdefault(slot, [])[index:] = blocks
        ready = now
        for slot, count in step.scheduled_tokens if self._transfers else ():
            used = self._tables[slot][: (self._sequences[slot].position + count - 1) // BLOCK + 1]
            ready = max(ready, *(self._moved_at.get(place, 0.0) for place in used))
        return ready - now
