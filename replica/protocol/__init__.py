"""The messages between gateways, routers, engines and workers, and the hashes of blocks."""
