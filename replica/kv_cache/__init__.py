"""Which KV blocks are stored where: the block pool, eviction, offload and copies from peers."""
