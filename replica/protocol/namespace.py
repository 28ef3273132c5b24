"""Which requests may share cached blocks."""

import hashlib
from typing import NamedTuple

from replica.protocol.block_hashes import BlockHash, root_hash


class CacheNamespace(NamedTuple):
    """Requests share nothing unless all three are equal, except that groups share warm prompts."""

    salt: str = ""  # the request's `cache_salt`
    group: str = ""  # stands for a tenant, or for its `cache_group`. The operator has none.
    adapter: str = ""  # the digest of a LoRA adapter's contents

    def root(self, fingerprint: str) -> BlockHash:
        """The parent of a prompt's first block."""
        model = f"{fingerprint} {self.adapter}" if self.adapter else fingerprint
        return root_hash(model, self.salt)

    @property
    def group_salt(self) -> bytes:
        """For `hash_blocks`. It is not in the root, so that a chain can begin without it."""
        return _digest(self.group) if self.group else b""

    @property
    def key(self) -> bytes:
        """For whatever else is remembered of prompts, and kept apart as their blocks are."""
        return _digest(ascii(tuple(self)))


SHARED = CacheNamespace()


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
