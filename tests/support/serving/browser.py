"""Headless Chromium that makes no calls of its own."""

from contextlib import contextmanager

_QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync"
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def browser_page(chromium, **options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = [*_QUIET, _ONLY_LOOPBACK, "--disable-quic"]
        with playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
            yield browser.new_page(**options)
