"""The live page, in headless Chromium."""

import httpx
import pytest

from tests.support.serving.browser import browser_page
from tests.unit.serve_app.guarded.conftest import KEY
from tests.unit.serve_app.guarded.test_misses import words

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def test_the_page_is_public_and_its_figures_are_not(server):
    page, data = (httpx.get(f"{server.url}/dashboard{p}", trust_env=False) for p in ("", "/data"))
    assert (page.status_code, data.status_code) == (200, 401)
    assert "default-src 'none'" in page.headers["content-security-policy"]


@pytest.mark.slow
def test_it_asks_for_the_key_shows_the_fleet_and_sends_a_chat(server, tool):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    system, problems, addresses = words(90, 600), [], []
    with browser_page(tool("chromium")) as page:
        page.on("pageerror", problems.append)
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{server.url}/dashboard")
        for key in "wrong", KEY:
            page.fill("#key", key)
            page.click("#login button")
            expect(page.locator("#problem")).to_have_text(
                "" if key == KEY else "That key is wrong."
            )
        replica = server.replicas()[0]["id"]
        expect(page.locator("#replicas")).to_contain_text(replica)

        page.fill("#system", system)
        for reason in "new", "hit":
            page.click("#send")
            expect(page.locator("#route")).to_contain_text(f"({reason}:")
        expect(page.locator("#route")).to_contain_text(f"Went to {replica}. Reused 6")
        expect(page.locator("#prefixes")).to_contain_text(replica)
        expect(page.locator("#reuse rect").first).to_be_visible()
        expect(page.locator("#wait-now")).to_contain_text("overall")
        assert system[:20] not in server.http.get("/dashboard/data").text

        # A schema makes the model write markup.
        def constrain(route):
            form = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
            route.continue_(post_data=route.request.post_data_json | {"response_format": form})

        page.route("**/chat/completions", constrain)
        page.click("#send")
        expect(page.locator("#answer")).to_contain_text("<b>bold</b>")
        assert page.locator("#answer *").count() == 0
    assert not problems
    assert all(address.startswith(server.url) for address in addresses)
