"""The live page with tenants, in headless Chromium."""

import pytest

from tests.support.serving.browser import chats_with, live_page, poll_until
from tests.unit.serve_app.tenants.conftest import OPERATOR, SCRAPER

pytestmark = pytest.mark.slow


def test_a_tenant_gets_only_the_chat_and_the_operator_sees_its_usage(server, tool):
    from playwright.sync_api import expect

    def log_in(key):
        page.fill("#key", key)
        page.keyboard.press("Enter")

    with live_page(tool("chromium"), server.url, OPERATOR) as page:
        page.evaluate("sessionStorage.clear()")
        page.reload()
        log_in(SCRAPER)
        expect(page.locator("#problem")).to_have_text("This key can only scrape /metrics.")
        log_in("sk-web")
        expect(page.locator("#own")).to_be_visible()
        for part in "#fleet", "#trends", "#live":
            expect(page.locator(part)).to_be_hidden()
        for _ in range(2):
            with chats_with(page, max_tokens=2):
                page.click("#send")
                page.wait_for_selector("#send:enabled")
        expect(page.locator("#route")).to_contain_text("hit")

        page.click("#logout")
        log_in(OPERATOR)
        tokens = f"{server.metric('tenant_prompt_tokens_total', tenant='web'):,.0f}"
        expect(page.locator("#tenants [data-key=web] td").nth(3)).to_have_text(tokens)
        poll_until(page, lambda: "of group shop" in page.inner_text("#prefixes"))
