"""The live page, in headless Chromium at a phone's size."""

import httpx
import pytest

from tests.support.serving.browser import chats_with, intercepted, live_page, poll_until
from tests.support.serving.servers import eventually, worker_of
from tests.unit.serve_app.guarded.conftest import KEY
from tests.unit.serve_app.guarded.test_misses import cache, chat, words

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
WIDTH = 390


@pytest.fixture(scope="module")
def page(server, tool):
    with live_page(
        tool("chromium"), server.url, KEY, viewport={"width": WIDTH, "height": 640}
    ) as page:
        yield page


@pytest.fixture
def expect(page):
    from playwright.sync_api import expect

    return lambda selector: expect(page.locator(selector))


def send(page, system, message="Why?", **fields):
    """Send a chat, and wait for its end."""
    page.fill("#system", system)
    page.fill("#message", message)
    with chats_with(page, **{"max_tokens": 2, "ignore_eos": True} | fields):
        page.click("#send")
        page.wait_for_selector("#send:enabled")


def test_the_page_is_public_and_its_figures_are_not(server):
    page, data = (httpx.get(f"{server.url}/dashboard{p}", trust_env=False) for p in ("", "/data"))
    assert (page.status_code, data.status_code) == (200, 401)
    assert "default-src 'none'" in page.headers["content-security-policy"]


@pytest.mark.slow
def test_it_asks_for_the_key_until_it_is_right(page, expect):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    expect("#key").to_be_focused()
    for key, problem in ("wröng", "That key is wrong."), (KEY, ""):
        expect("main").to_be_hidden()
        page.fill("#key", key)
        page.click("#login button")
        expect("#problem").to_have_text(problem)
    page.reload()
    expect("main").to_be_visible()
    expect("#size").to_have_text("1 ready")


@pytest.mark.slow
def test_it_shows_what_was_reused_and_keeps_a_selection(server, page, expect):
    system, replica = words(90, 600), server.replicas()[0]["id"]
    for reason in "new", "hit":
        send(page, system)
        expect("#route").to_contain_text(f"({reason}:")
        expect("#route").to_be_in_viewport(ratio=1)
    expect("#route").to_contain_text(f"Went to {replica}. Reused 6")
    expect("#state").to_have_text("Cut off at the limit of 2 tokens")
    poll_until(page, lambda: replica in page.inner_text("#prefixes"))
    expect("#reuse rect >> nth=0").to_be_visible()
    expect("#wait-now").to_contain_text("overall")
    assert system[:20] not in server.http.get("/dashboard/data").text
    box = page.locator("#replicas .bar").bounding_box()
    assert box["x"] + box["width"] <= page.evaluate("document.body.scrollWidth") == WIDTH

    hottest = page.locator("#prefixes code").first
    selected = hottest.inner_text()
    hottest.dblclick()
    hotter = chat(words(91, 800), "hello")
    poll_until(page, lambda: cache(server, hotter) and hottest.inner_text() != selected)
    assert page.evaluate("String(getSelection())").strip() == selected


@pytest.mark.slow
def test_it_marks_what_changed_as_text(server, page, expect):
    system = f"🦕🦖 {words(92, 70)} {MARKUP} could follow. {words(93, 90)}"
    send(page, system)
    for old, new, marked in (
        ("follow", "grasp", "grasp"),
        ("follow", "follows", "follows"),
        ("could ", "could not ", "not"),
        ("could follow", "might see", "might see"),
        ("🦖", "🦴", "🦴"),
    ):
        send(page, system.replace(old, new))
        expect("#divergence mark").to_have_text(marked)
    expect("#divergence p").to_have_text("The system prompt changed here:")
    expect("#divergence").to_contain_text(MARKUP)
    expect("#divergence").to_be_in_viewport(ratio=1)

    # The page cannot narrow down a change from a prompt that another client sent.
    cache(server, chat(theirs := words(94, 200), "Why?"))
    send(page, f"{theirs[:100]}7{theirs[100:]}")
    expect("#divergence p").to_have_text("The system prompt changed within this passage:")
    expect("#divergence mark").to_contain_text("7")

    form = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
    send(page, "", response_format=form, max_tokens=200, ignore_eos=False)
    expect("#answer").to_contain_text("<b>bold</b>")
    expect("#state").to_contain_text("Answered in")
    assert page.locator("main img, main b").count() == 0


@pytest.mark.slow
def test_a_chat_that_waits_says_so_and_can_be_stopped(server, page, expect):
    left = server.metric("requests_total", status="499")
    worker = worker_of(server.replicas()[0])
    worker.suspend()
    try:
        with page.expect_response("**/chat/completions"):
            page.click("#send")
        expect("#state").to_have_text("Waiting for the first token")
        expect("#stop").to_be_in_viewport(ratio=1)
        page.click("#stop")
        expect("#state").to_have_text("Stopped")
        eventually(lambda: server.metric("requests_total", status="499") == left + 1)
    finally:
        worker.resume()
    server.wait_until_idle()
    expect("#send").to_be_enabled()


@pytest.mark.slow
def test_errors_look_like_errors(page, expect):
    send(page, "x" * 2000)
    expect("#failure").to_contain_text("context length")
    chunk = 'data: {"choices": [{"delta": {"content": "So"}}]}\n\n'
    error = 'data: {"error": {"message": "<b>Stopping.</b>"}}\n\n'
    for handler, said in (
        (lambda route: route.fulfill(body=chunk), "connection was lost"),
        (lambda route: route.fulfill(body=chunk + error), "<b>Stopping.</b>"),
        (lambda route: route.fulfill(status=502, body="<html>"), "status 502"),
        (lambda route: route.abort(), "cannot be reached"),
    ):
        with intercepted(page, "**/chat/completions", handler):
            page.click("#send")
            expect("#failure").to_contain_text(said)
        expect("#state.failed").to_have_text("Failed")
        expect("#route").to_be_hidden()


@pytest.mark.slow
def test_a_hung_poll_greys_the_figures_until_the_next(page, expect):
    hung = []
    with intercepted(page, "**/dashboard/data", lambda route: hung.append(route)):
        poll_until(page, lambda: hung and "Not live" in page.inner_text("#live"))
        expect("#fleet").to_have_css("filter", "grayscale(1)")
        poll_until(page, lambda: len(hung) > 1)
        expect("#problem").to_contain_text("does not answer")
    poll_until(page, lambda: page.inner_text("#live") == "Live")
    expect("#problem").to_be_hidden()


@pytest.mark.slow
def test_it_shows_a_replicas_loss_and_its_replacement(server, page, expect):
    (lost,) = server.replicas()
    worker_of(lost).kill()
    poll_until(page, lambda: "None is running" in page.inner_text("#replicas"))
    expect("#replicas .gone").to_contain_text(lost["id"])
    expect("#size").to_have_text("0 ready, 1 wanted")
    (new,) = eventually(server.replicas, 120)
    poll_until(page, lambda: new["id"] in page.inner_text("#replicas"))
    send(page, "")
    expect("#route").to_contain_text(f"Went to {new['id']}")
