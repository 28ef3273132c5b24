"""A standalone server with tenants, started once for this folder."""

import hashlib
from contextlib import contextmanager

import openai
import pytest
import yaml

from tests.support.serving.collector import collector
from tests.support.serving.servers import standalone

OPERATOR, SCRAPER = "sk-operator", "sk-scraper"
WARM = "Answer as a careful guide of a museum would. " * 3
TENANTS = {
    "ann": {},
    "bob": {},
    "web": {"cache_group": "shop"},
    "app": {"cache_group": "shop"},
    "metered": {"tokens_per_minute": 120},
    "single": {"max_concurrent": 1},
    "barred": {"models": []},
}


def entries(tenants=TENANTS):
    """Each one's key is `sk-` and its name."""
    digests = {name: hashlib.sha256(f"sk-{name}".encode()).hexdigest() for name in tenants}
    return yaml.safe_dump([{"name": n, "key_sha256": digests[n], **tenants[n]} for n in tenants])


def client_of(server, name):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=f"sk-{name}", max_retries=0)


@contextmanager
def with_tenants(start, model, folder, *flags):
    (path := folder / "tenants.yaml").write_text(entries())
    with collector() as (url, spans):
        flags += "--tenants-file", path, "--otlp-traces-endpoint", url, "--warm-prompts", WARM
        flags += "--served-model-name=tiny", "--kv-cache-tokens=4096", "--cpu-threads=1"
        env = {"WARMROUTE_API_KEY": OPERATOR, "WARMROUTE_METRICS_KEY": SCRAPER}
        with start(model, *flags, key=OPERATOR, OTEL_BSP_SCHEDULE_DELAY="50", **env) as server:
            server.wait_until_ready()
            server.tenants_file, server.spans = path, spans
            yield server


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    with with_tenants(standalone, tiny_model, tmp_path_factory.mktemp("tenants")) as server:
        yield server
