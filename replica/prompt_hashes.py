"""A prompt's block hashes, as gateways and engines both compute them."""

from functools import partial

import numpy as np

from replica.memo import NO_MEMO, Memo
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import BlockHash, hash_blocks
from replica.protocol.requests import GenerationRequest, hash_request
from replica.protocol.token_ids import TokenIds, token_ids

_RUN_BLOCKS = 64  # whose hashes are remembered together


def hash_prompt(
    spec: ModelSpec, request: GenerationRequest, memo: Memo = NO_MEMO
) -> list[BlockHash]:
    """The blocks that it has in common with a warm prompt are hashed alike for every tenant."""
    namespace, size, tokens = request.namespace, spec.settings.block_size, token_ids(request.prompt)
    root = namespace.root(spec.fingerprint)
    if request.embeds:
        return hash_request(request, tokens, root, 0, size)
    can_use_warm = (
        spec.warm_prompts and namespace.group and not (namespace.salt or namespace.adapter)
    )
    public = _warm_blocks(spec, tokens) * size if can_use_warm else 0
    hashes = [root, *_hash_in_runs(root, tokens[:public], size, b"", memo)]
    return hashes[1:] + _hash_in_runs(hashes[-1], tokens[public:], size, namespace.group_salt, memo)


def _warm_blocks(spec: ModelSpec, tokens: TokenIds) -> int:
    """The most leading blocks that it has in common with any warm prompt.

    With windows or snapshots only a whole one counts, since the points within it at which a request
    can resume would tell where others' prompts have left it.
    """
    size, most = spec.settings.block_size, 0
    resumes_anywhere = len(spec.kv_groups) == 1 and not spec.architecture.linear_attention
    for warm in spec.warm_prompt_arrays:
        length = min(len(warm), len(tokens))
        differ = np.flatnonzero(warm[:length] != np.asarray(tokens)[:length])
        blocks = (int(differ[0]) if len(differ) else length) // size
        if resumes_anywhere or blocks == len(warm) // size:
            most = max(most, blocks)
    return most


def _hash_in_runs(
    root: BlockHash, tokens: TokenIds, block_size: int, salt: bytes, memo: Memo
) -> list[BlockHash]:
    """`hash_blocks`, which costs a call for each block, with a call for each run that is known."""

    def hash_run(parent: BlockHash, run: TokenIds) -> tuple[BlockHash, ...]:
        return tuple(hash_blocks(parent, run, block_size, salt))

    hashes, size = [root], _RUN_BLOCKS * block_size
    whole, kind = len(tokens) - len(tokens) % size, b"block hashes " + salt.hex().encode()
    for start in range(0, whole, size):
        parent, run = hashes[-1], tokens[start : start + size]
        hashes += memo.get(kind, parent + run.tobytes(), partial(hash_run, parent, run))
    return hashes[1:] + hash_blocks(hashes[-1], tokens[whole:], block_size, salt)
