"""Pins warm prompts. A pinned block is evicted last, but can be, so it never blocks a request."""

from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.shares import WARM_PROMPTS
from replica.kv_cache.windows.snapshot_pool import SnapshotPool
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import hash_blocks
from replica.protocol.namespace import SHARED
from replica.protocol.requests import GenerationRequest
from replica.protocol.sampling_params import SamplingParams

_MAX_PINNED_SHARE = 0.5  # of the device's blocks


def pin_warm_prompts(spec: ModelSpec, pool: BlockPool) -> list[GenerationRequest]:
    """Pin as much as fits, in the order given. Return the requests that compute it."""
    block_size, root, requests = spec.settings.block_size, SHARED.root(spec.fingerprint), []
    for number, tokens in enumerate(spec.warm_prompts, 1):
        hashes = hash_blocks(root, tokens, block_size)
        room = int(_MAX_PINNED_SHARE * pool.total) - len(pool.pinned) + len(pool.pinned & {*hashes})
        if len(hashes) > room:
            kept = f"only {room * block_size} of its {len(tokens)} tokens are kept"
            logger.warning(f"warm_prompts, number {number}: {kept}, for pins may take half a cache")
        if hashes := hashes[:room]:
            pool.pinned.update(hashes)
            prompt = list(tokens[: len(hashes) * block_size])
            if isinstance(pool, SnapshotPool):
                pool.pinned_ends[hashes[-1]] = len(hashes)
                prompt.append(0)  # so that it can resume from a snapshot that was copied in
            requests.append(
                GenerationRequest(
                    id=f"warm {number}",
                    tokenizer_fingerprint=spec.tokenizer_fingerprint,
                    fingerprint=spec.fingerprint,
                    prompt=prompt,
                    tenant=WARM_PROMPTS,
                    sampling=SamplingParams(max_tokens=min(1, spec.max_length - len(prompt))),
                )
            )
    return requests
