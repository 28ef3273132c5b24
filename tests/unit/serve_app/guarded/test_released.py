from tests.support.serving.surface import http_surface, released


def test_released_routes_fields_headers_and_metrics(server):
    kinds = "route", "field", "reply", "header", "metric"
    assert released(*kinds) - {*http_surface(server.http)} == set()
