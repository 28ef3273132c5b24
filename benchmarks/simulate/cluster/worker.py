"""A worker that computes nothing, and reports how long each step would take."""

from collections import deque
from dataclasses import dataclass

from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.traces import BLOCK
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, StepTimings, WorkerInfo


@dataclass(slots=True)
class _Sequence:
    position: int
    length: int
    token: int  # its whole output repeats this id, which no other sequence uses


class TimedWorker:
    """Times steps by the `Hardware` cost model.

    For speed, one step stands for several identical decode steps, called rounds: it returns their
    tokens as if they were accepted drafts. A block's KV data is represented by one byte.
    """

    def __init__(self, hardware: Hardware, host_gb: float) -> None:
        self._hardware, self._block_bytes = hardware, BLOCK * hardware.token_bytes
        # A step reads and writes each sequence's state, at the speed at which it reads KV.
        self._state_s = 2 * hardware.state_bytes / hardware.token_bytes * hardware.context_s
        host_blocks = int(host_gb * 1e9 / self._block_bytes)
        self.info = WorkerInfo(
            blocks=hardware.kv_tokens // BLOCK,
            prefill_s_per_token=hardware.token_s,
            host_blocks=host_blocks,
            state_blocks=-(-hardware.state_bytes // self._block_bytes),
        )
        self._sequences: dict[int, _Sequence] = {}
        self._transfers: deque[float] = deque()  # when each ends
        self._moved_at: dict[int, float] = {}  # when each device block's last transfer ends
        self._block_tables: dict[int, list[int]] = {}

    def begin(self, step: SchedulerOutput, now: float) -> tuple[float, int]:
        """Return one round's seconds, and how many rounds the step has room for."""
        hardware, sequences = self._hardware, self._sequences
        for new in step.new_requests:
            sequences[new.slot] = _Sequence(
                position=new.num_computed_tokens, length=len(new.tokens), token=new.sampling.seed
            )
        wait_s = self._transfer(step, now) if self.info.host_blocks else 0.0
        compute_s, context, rounds, has_prefill = 0.0, 0, 1 << 30, False
        for slot, count in step.scheduled_tokens:
            sequence = sequences[slot]
            if sequence.length - sequence.position == 1:
                compute_s, context = compute_s + hardware.token_s, context + sequence.position
                rounds = min(rounds, count)
            else:
                compute_s, rounds = compute_s + hardware.prefill_s(sequence.position, count), 1
                has_prefill = True
        if not step.scheduled_tokens:
            return 1e-3, 1
        seconds = wait_s + max(hardware.least_step_s, compute_s) + hardware.context_s * context
        seconds += len(step.scheduled_tokens) * self._state_s
        seconds += hardware.mixed_step_s if context and has_prefill else 0.0
        return seconds, 1 if self._transfers else rounds

    def end(
        self, step: SchedulerOutput, rounds: int, seconds: float, now: float
    ) -> ModelRunnerOutput:
        """Return the output of a step that has run for `rounds` rounds."""
        tokens = []
        for slot, count in step.scheduled_tokens:
            sequence = self._sequences[slot]
            sequence.position += max(rounds, min(count, sequence.length - sequence.position))
            tokens.append([sequence.token] * (sequence.position + 1 - sequence.length))
            sequence.length += len(tokens[-1])
        while self._transfers and self._transfers[0] <= now:
            self._transfers.popleft()
        contents = [bytes(len(t.sources)) for t in step.transfers if not t.targets]
        return ModelRunnerOutput(
            tokens=tokens,
            logprobs={},
            prompt_logprobs={},
            timings=StepTimings(forward_us=int(1e6 * seconds)),
            contents=contents,
            unfinished_transfers=len(self._transfers),
        )

    def _transfer(self, step: SchedulerOutput, now: float) -> float:
        """Queue the step's transfers between tiers. Return how long it waits for those it needs."""
        for sources, targets, _ in step.transfers:
            crosses = sources and targets and max(sources[0], targets[0]) >= self.info.blocks
            moved = len(sources) * self._block_bytes if crosses else 0
            begins = max(now, self._transfers[-1]) if self._transfers else now
            self._transfers.append(begins + moved / self._hardware.host_bytes_per_s)
            if moved:
                on_device = sources if sources[0] < targets[0] else targets
                self._moved_at.update(dict.fromkeys(on_device, self._transfers[-1]))
        for slot, index, blocks in step.block_table_updates:
            self._block_tables.setdefault(slot, [])[index:] = blocks
        ready = now
        for slot, count in step.scheduled_tokens if self._transfers else ():
            used = self._block_tables[slot][
                : (self._sequences[slot].position + count - 1) // BLOCK + 1
            ]
            ready = max(ready, *(self._moved_at.get(block, 0.0) for block in used))
        return ready - now
