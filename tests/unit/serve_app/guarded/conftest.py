"""`warmroute serve` with a key and short queues, started once for this folder."""

import pytest

from tests.support.serving.servers import eventually, warmroute_serve

KEY = "sk-9f2c7e41d0b8a6"
QUEUE, TIMEOUT_S = 8, 4


@pytest.fixture(scope="package")
def server(tiny_model):
    flags = f"--api-key={KEY}", f"--max-queued-requests={QUEUE}", f"--queue-timeout-s={TIMEOUT_S}"
    small = "--served-model-name=tiny", "--max-num-seqs=4", "--kv-cache-tokens=2048"
    with warmroute_serve(tiny_model, *flags, *small, "--cpu-threads=1", key=KEY) as server:
        server.wait_for_replicas(1)
        eventually(lambda: "Ctrl-C" in server.log.read_text())
        yield server
