"""What a replica reports of the KV store."""

from typing import NamedTuple


class StoreStats(NamedTuple):
    summary: bytes  # sorted uint64 `summary_keys` of blocks that it knows to be stored
    read_s_per_token: float  # measured. Infinite while the store is failing.
    read_delay_s: float  # of a read, whatever its size
    read_blocks: int = 0  # since the engine started, as are the next two
    written_blocks: int = 0
    errors: int = 0
    size_bytes: int = 0  # of the whole store, as far as this replica knows
