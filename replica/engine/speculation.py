"""The engine's part in speculative decoding. The worker proposes the drafts and verifies them."""

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import ScheduledBatch
from replica.protocol.steps import max_logit_rows
from replica.settings import Settings


def reserve_draft_tokens(batch: ScheduledBatch, kv: KVCacheManager, settings: Settings) -> None:
    """Extend each decode by room for a draft, from blocks that no sequence is short of."""
    decodes, size = len(batch.sequences), settings.block_size
    # With a prefill or a full batch, the step has no arithmetic to spare.
    if batch.prefills or not 0 < decodes < max_logit_rows(settings):
        return
    limit = min(settings.speculative_tokens, settings.max_num_batched_tokens // decodes - 1)
    for scheduled in batch.sequences if limit else ():
        sequence, allocation = scheduled.sequence, scheduled.allocation
        # One token is left over, or the next step would have to wait for this one's result.
        tokens = sequence.max_length - len(sequence.tokens) - allocation.num_pending_outputs - 1
        if tokens > limit:
            tokens = limit
        while tokens > (room := len(allocation.block_table) * size - scheduled.end):
            if kv.pool.available >= (decodes + 1) * kv.growth + kv.reserved_for_others(sequence):
                kv.grow(allocation)
            else:
                tokens = room
        if tokens > 0:
            scheduled.end += tokens
            scheduled.max_outputs += tokens
            allocation.num_scheduled_tokens += tokens
            allocation.num_pending_outputs += tokens
