"""A standalone server with a key and short queues, started once for this folder."""

import pytest

from tests.support.serving.servers import standalone

KEY = "sk-9f2c7e41d0b8a6"
QUEUE = 8
ORIGIN = "https://chat.example"
FLAGS = f"--api-key={KEY}", f"--max-queued-requests={QUEUE}", "--queue-timeout-s=4"
FLAGS += "--served-model-name", "tiny", "org/alias"
FLAGS += "--max-num-seqs=4", "--kv-cache-tokens=2048", "--cpu-threads=1"
FLAGS += (f"--allowed-origins={ORIGIN}",)
FLAGS += ("--eviction-policy=lru",)  # what `reuse` evicts depends on the earlier tests' timing


@pytest.fixture(scope="package")
def server(tiny_model):
    with standalone(tiny_model, *FLAGS, key=KEY) as server:
        yield server
