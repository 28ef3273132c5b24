"""The unit tests of tenants again, on Ray with two gateways.

There is one replica, since the router takes a hit as short as theirs for a tie.
"""

import pytest

from tests.support.serving.servers import warmroute_serve
from tests.unit.serve_app.tenants.conftest import with_tenants
from tests.unit.serve_app.tenants.test_adapters import (
    test_model_chooses_an_adapter_with_a_cache_of_its_own,
)
from tests.unit.serve_app.tenants.test_server import (
    test_a_tenant_learns_nothing_of_anothers_prompts_unless_they_share_a_group,
    test_a_tenant_past_its_tokens_gets_a_429_that_says_when_to_return,
    test_a_trace_follows_traceparent_and_has_three_phases_and_no_text,
    test_a_warm_prompt_serves_every_tenant_and_hides_what_follows_it,
    test_an_edit_is_in_force_with_no_cache_lost_and_a_broken_one_is_not,
    test_each_key_opens_only_its_own_routes,
    test_max_concurrent_refuses_a_second_request_and_never_the_next,
    test_usage_is_in_the_metrics_the_log_and_the_live_pages_data,
)

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    with with_tenants(warmroute_serve, tiny_model, folder, "--min-gateways=2") as server:
        yield server
