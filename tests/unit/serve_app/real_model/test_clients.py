"""Agent frameworks, with their tracing, telemetry and downloads off."""

import pytest

from tests.support.children import run_pytest

QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}


@pytest.mark.slow
def test_the_agents_sdk_litellm_and_langchain(server):
    run_pytest(
        "tests/unit/serve_app/real_model/client_cases.py", SERVER_URL=f"{server.url}/v1", **QUIET
    )
