"""The model runner: it keeps each sequence's state, and executes the scheduler's steps.

On a GPU, a step's forward pass is launched while the previous step still runs. Only the sampler
needs the previous step's tokens on the host, and they arrive during the forward pass, so the device
never waits.
"""

from collections import deque
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from replica.model_config.spec import ModelSpec
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, WorkerInfo, max_logit_rows
from replica.worker import memory, warmup
from replica.worker.adapters import Adapters
from replica.worker.device import (
    arithmetic_of,
    create_kernels,
    describe_hardware,
    make_thread_adjuster,
)
from replica.worker.in_flight import NO_ROW, InFlightBatch, PromptLogprobs
from replica.worker.inputs import ScheduledTokens, fill_pending_tokens, prepare_inputs
from replica.worker.kv_cache import num_state_blocks
from replica.worker.kv_offloader import KVOffloader
from replica.worker.layers.tensor_parallel import UNSHARDED, Shard
from replica.worker.models.registry import load_model
from replica.worker.sample import sampler
from replica.worker.sample.grammar_masks import GrammarMasks
from replica.worker.sequence_table import SequenceTable
from replica.worker.spec_decode.ngram_proposer import NgramProposer
from replica.worker.timers import DeviceTimer, HostTimer
from warmroute_kernels.interface import PAGE_SIZE, Kernels

_PROMPT_LOGPROBS_CHUNK = 128  # prompt tokens whose logits are held in memory at once


class ModelRunner:
    """Runs steps on the model.

    `launch` starts a step's forward pass, `sample` its sampler, and `receive` returns the output of
    the oldest step in flight. `send` is the first two, for a caller in the same process.
    """

    def __init__(
        self, spec: ModelSpec, kernels: Kernels | None = None, shard: Shard = UNSHARDED
    ) -> None:
        self._kernels = kernels = kernels or create_kernels(spec, shard)
        self._shard = shard
        self.grammar_masks = GrammarMasks(spec, shard)
        block_size, vocab_size = spec.settings.block_size, spec.architecture.vocab_size
        self._max_rows = max_logit_rows(spec.settings)
        self._pages_per_block = block_size // PAGE_SIZE
        window_groups = len(spec.kv_groups) - 1
        window = max(spec.architecture.windows) if window_groups else 0
        self._state_blocks = state_blocks = num_state_blocks(spec, kernels)
        self._table = SequenceTable(
            *(self._max_rows, spec.max_length, block_size, vocab_size),
            *(window_groups, window, state_blocks),
        )
        self._launched: InFlightBatch | None = None  # between `launch` and `sample`
        self._previous: InFlightBatch | None = None  # sampled, but its tokens are not in the table
        self._in_flight: deque[InFlightBatch] = deque()  # sampled, but not yet received
        self._fixed_cost = 0.0  # of a step, in tokens of prefill
        suppressed = np.array(spec.suppressed_tokens, np.int64)
        self._suppressed_tokens = kernels.upload(suppressed) if len(suppressed) else None
        hardware = describe_hardware(kernels)
        self._adjust_threads = make_thread_adjuster(spec, kernels)

        profiler = memory.MemoryProfiler(spec, kernels)
        num_host_blocks = memory.num_host_blocks(spec, kernels)
        with memory.explain_oom("weights"):
            self._model = load_model(spec, kernels, shard)
        with memory.explain_oom("adapters"):
            self.adapters = Adapters(spec, kernels, self._model.linears) if spec.adapters else None
        if spec.settings.device == "cuda":
            self._profile_run(spec, profiler)
        num_blocks = int(shard.all_reduce_min(profiler.num_device_blocks(), kernels.device))
        with memory.explain_oom("cache"):
            self._allocate_kv_cache(num_blocks, num_host_blocks)
            self._dummy_run(warmup.transfer_step(num_blocks if num_host_blocks else None))
            prefill_s_per_token, fixed_cost = warmup.measure_speed(
                spec, num_blocks, state_blocks, self._dummy_run
            )
        self._fixed_cost = shard.all_reduce_min(fixed_cost, kernels.device)
        self.info = WorkerInfo(
            blocks=num_blocks,
            prefill_s_per_token=prefill_s_per_token,
            hardware=hardware,
            host_blocks=num_host_blocks,
            block_bytes=self._offloader.block_bytes,
            arithmetic=arithmetic_of(kernels),
            window_groups=window_groups,
            window=window,
            state_blocks=state_blocks,
        )

    @property
    def busy(self) -> bool:
        """True while there is an output to receive."""
        return bool(self._in_flight)

    def ready(self) -> bool:
        """True if `receive` would return at once."""
        return self.busy and self._in_flight[0].download.ready()

    def stage_adapter(self, digest: str) -> None:
        """Read an adapter ahead of the step that loads it, for a caller in the same process."""
        assert self.adapters
        self.adapters.stage(digest)

    def send(self, step: SchedulerOutput) -> None:
        self.launch(step)
        self.sample()

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> None:
        """The first half of `send`: transfers and the forward pass. It waits for no other step."""
        self._adjust_threads()
        if self.adapters:
            for slot, digest in step.adapter_loads:
                self.adapters.load(slot, digest)
        self._update_states(step)
        batch = InFlightBatch(
            scheduled=self._schedule_tokens(step),
            timer=DeviceTimer() if self._kernels.is_async else HostTimer(),
            transfers=self._offloader.start_transfers(step.transfers),
            first_rows=np.full(self._max_rows, NO_ROW),
        )
        if step.scheduled_tokens:
            self._forward(batch)
        self._launched = batch

    @torch.inference_mode()
    def sample(self) -> None:
        """The second half of `send`. It waits for the previous step's tokens.

        The previous step's output may be received between the two halves.
        """
        kernels, batch = self._kernels, self._launched
        assert batch is not None
        self._launched = None
        self._commit_previous()
        tensors = []
        if len(batch.scheduled.slots):
            with batch.timer.phase("sample"):
                tensors = self._sample_tokens(batch)
        if not tensors:  # the download's arrival marks the end of the step, so it cannot be empty
            tensors = [torch.zeros(1, device=kernels.device)]
        tensors += [chunk.packed for chunk in batch.prompt_logprobs]
        batch.download = kernels.download(tensors)
        self._in_flight.append(batch)
        self._previous = batch
        if not kernels.is_async:
            self._commit_previous()

    def receive(self) -> ModelRunnerOutput:
        return self._in_flight.popleft().output()

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput:
        self.send(step)
        return self.receive()

    def _allocate_kv_cache(self, num_blocks: int, num_host_blocks: int = 0) -> None:
        pool = self._model.allocate_cache(num_blocks * self._pages_per_block)
        self._offloader = KVOffloader(
            self._kernels, self._shard, pool, num_host_blocks, self._pages_per_block
        )

    def _profile_run(self, spec: ModelSpec, profiler: memory.MemoryProfiler) -> None:
        """Run the largest step on a temporary KV cache, to measure the GPU's peak memory."""
        num_blocks = warmup.largest_step_blocks(spec) + self._state_blocks
        with memory.explain_oom("step"):
            self._allocate_kv_cache(num_blocks)
            self._dummy_run(warmup.largest_step(spec, self._state_blocks))
        profiler.record_peak(num_blocks)
        self._allocate_kv_cache(1)  # frees the temporary cache

    def _dummy_run(self, step: SchedulerOutput) -> ModelRunnerOutput:
        """Execute a warmup step, and free its sequences."""
        output = self.execute(step)
        for request in step.new_requests:
            self._free(request.slot)
        return output

    def _update_states(self, step: SchedulerOutput) -> None:
        """Apply the step's changes to the sequence table."""
        table, previous = self._table, self._previous
        if step.forks:
            if previous and any(previous.first_rows[parent] >= 0 for _, parent, _ in step.forks):
                self._commit_previous()  # the engine has had that output, so this does not wait
            table.fork(step.forks)
        for slot in step.freed_slots:
            self._free(slot)
        for request in step.new_requests:
            self._free(request.slot)  # an engine that was replaced may have left the slot in use
            table.add_request(request, self.grammar_masks.new_matcher(request))
        for slot, start, block_ids in step.block_table_updates:
            table.update_block_table(slot, start, block_ids)
        for slot, start, block_ids in step.window_table_updates:
            table.update_window_table(slot, start, block_ids)
        for slot, block_ids in step.states:
            table.state_pages[slot] = table.pages_of_states([block_ids])

    def _free(self, slot: int) -> None:
        self._table.free(slot)
        if self._previous:
            self._previous.first_rows[slot] = NO_ROW

    def _schedule_tokens(self, step: SchedulerOutput) -> ScheduledTokens:
        """Split each sequence's scheduled tokens into known ones and room for a draft."""
        table, previous = self._table, self._previous
        pairs = np.fromiter(chain.from_iterable(step.scheduled_tokens), np.int64)
        slots, num_scheduled = pairs.reshape(-1, 2).T
        num_uncomputed = table.num_tokens[slots] - table.num_computed_tokens[slots]
        # A token that is pending from the previous step counts as known: the device fills it in.
        num_known = np.minimum(np.maximum(num_uncomputed, 1), num_scheduled)
        scheduled = ScheduledTokens(slots, num_known, drafts={}, snapshots=step.snapshots)

        proposer = NgramProposer(self._fixed_cost, int(num_known.sum()))
        (can_draft,) = (num_scheduled > num_known).nonzero()
        if not (len(can_draft) and proposer.is_worth_drafting(1.0)):
            return scheduled
        free_rows = self._max_rows - len(slots)
        columns = np.arange(len(slots)), slots, table.num_tokens[slots], num_scheduled - num_known
        # Proposing takes host time, so with room for few drafts only the oldest sequences try.
        candidates = np.array(columns).T[can_draft[: 2 * free_rows]]
        for index, slot, num_tokens, room in candidates.tolist():
            tokens = table.tokens[slot, :num_tokens].data
            pending_draft = previous.pending_draft(slot) if previous else None
            max_tokens = min(free_rows, room)
            draft = proposer.propose(table.ngram_tables[slot], tokens, max_tokens, pending_draft)
            if draft:
                scheduled.drafts[index] = draft
                free_rows -= len(draft)
                if not free_rows:
                    break
        return scheduled

    def _forward(self, batch: InFlightBatch) -> None:
        """Run the model, and leave in `batch` the logits to sample from."""
        kernels, table, previous = self._kernels, self._table, self._previous
        scheduled = batch.scheduled
        inputs, rows = prepare_inputs(kernels, table, scheduled)
        batch.rows = rows
        if previous and previous.sampled_tokens is not None:
            first_rows = previous.first_rows[scheduled.slots]
            inputs = fill_pending_tokens(
                kernels, inputs, first_rows, previous.rows, previous.sampled_tokens
            )
        plan = kernels.plan(inputs.batch)
        if self.adapters:
            starts = inputs.batch.starts
            slots = table.adapter_slots[scheduled.slots]
            self.adapters.slots.assign(slots.repeat(starts[1:] - starts[:-1]))
        self._offloader.wait_for_transfers(inputs.batch)
        with batch.timer.phase("forward"):
            hidden = self._model.forward(inputs, plan)
        with batch.timer.phase("logits"):
            if table.num_prompt_logprobs:
                self._compute_prompt_logprobs(batch, hidden, inputs.batch.starts.tolist())
            num_rows = len(rows.token_indices)
            if 0 < num_rows < len(hidden):
                hidden = hidden.index_select(0, kernels.upload(rows.token_indices))
            batch.logits = self._model.logits(hidden) if num_rows else None
        batch.first_rows[rows.slots] = np.arange(num_rows) - rows.draft_offsets
        table.num_computed_tokens[scheduled.slots] += scheduled.num_known_tokens

    def _compute_prompt_logprobs(
        self, batch: InFlightBatch, hidden: Tensor, starts: list[int]
    ) -> None:
        """Each computed prompt token gives the logprob of the prompt token after it."""
        table, scheduled = self._table, batch.scheduled
        for index, slot in enumerate(scheduled.slots.tolist()):
            if (num_logprobs := table.num_prompt_logprobs.get(slot)) is None:
                continue
            start = table.num_computed_tokens[slot] + 1
            end = min(start + scheduled.num_known_tokens[index], table.prompt_length[slot])
            targets = table.tokens[slot, start:end].astype(np.int64)
            states = hidden[starts[index] :]
            for offset in range(0, len(targets), _PROMPT_LOGPROBS_CHUNK):
                chunk = self._kernels.upload(targets[offset : offset + _PROMPT_LOGPROBS_CHUNK])
                logits = self._model.logits(states[offset : offset + len(chunk)])
                packed = sampler.pack_logprobs(logits.log_softmax(-1), chunk, num_logprobs)
                batch.prompt_logprobs.append(PromptLogprobs(index, packed))

    def _sample_tokens(self, batch: InFlightBatch) -> list[Tensor]:
        """Return the tensors to download: the sampled tokens, then their logprobs if any."""
        kernels, table, logits = self._kernels, self._table, batch.logits
        if logits is None:
            return []
        batch.logits = None  # the batch outlives them, and they are large
        if self._suppressed_tokens is not None:
            logits.index_fill_(1, self._suppressed_tokens, -torch.inf)
        mask = self.grammar_masks.compute_mask(kernels, table, batch.rows, logits.shape[1])
        output = sampler.sample(kernels, logits, table, batch.rows, mask)
        batch.sampled_tokens, batch.num_logprobs = output.tokens, output.num_logprobs
        return [output.tokens] if output.logprobs is None else [output.tokens, output.logprobs]

    def _commit_previous(self) -> None:
        """Wait for the previous step's tokens, and append them to their sequences.

        All ranks do this at the same point, so that they propose the same drafts.
        """
        previous, self._previous = self._previous, None
        if previous is not None:
            previous.commit(self._table)
