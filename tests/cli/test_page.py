"""The chat page, in headless Chromium, against a real server."""

import json
import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHAT = "**/v1/chat/completions"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--no-first-run"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def locked_page(browser, server):
    """Afterwards, checks that the page broke no rule and asked no other host for anything."""
    faults, urls = [], []
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        yield page
    assert faults == []
    assert [url for url in urls if not url.startswith(server.url)] == []


@pytest.fixture
def page(locked_page, server):
    enter(locked_page, "API key", server.key)
    expect(locked_page.get_by_label("API key")).to_be_hidden()
    return locked_page


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).press("Enter")


def ask(page, question):
    """Returns the messages that the page sent."""
    with page.expect_request(CHAT) as sent:
        enter(page, "Message", question)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return sent.value.post_data_json["messages"]


def reply_with(page, *chunks, end="data: [DONE]\n\n"):
    body = ": waiting\n\n" + "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def text_chunk(content):
    return {"choices": [{"delta": {"content": content}}]}


def test_it_asks_for_the_key_until_it_is_right(locked_page, server):
    alert = locked_page.get_by_role("alert")
    expect(alert).to_have_text("This server needs an API key.")
    enter(locked_page, "API key", "wrong")
    expect(alert).to_have_text("That key was refused.")
    enter(locked_page, "API key", server.key)
    expect(locked_page.locator("#model")).to_have_text("<b>tiny</b>")
    expect(alert).to_be_hidden()


def test_it_shows_the_servers_reply_and_keeps_the_conversation(page, server):
    messages = ask(page, "Hello")
    reply = server.http.post("/v1/chat/completions", json={"messages": messages}).json()
    content = reply["choices"][0]["message"]["content"]

    assert content and page.locator(".content").text_content() == content
    figures = page.locator(".figures")
    expect(figures).to_contain_text(f"{reply['usage']['completion_tokens']} tokens")
    expect(figures).to_contain_text("tokens/s ")
    assert [message["content"] for message in ask(page, "More")] == ["Hello", content, "More"]
    page.get_by_role("button", name="New chat").click()
    assert ask(page, "Anew") == [{"role": "user", "content": "Anew"}]


def test_markup_stays_text_and_steps_come_from_usage(page):
    markup = '<img src=x onerror="document.title=1"><script>document.title=1</script>&amp;'
    details = {"accepted_prediction_tokens": 6}
    usage = {"completion_tokens": 10, "completion_tokens_details": details}
    reply_with(page, text_chunk(markup), {"choices": [], "usage": usage})
    ask(page, markup)
    expect(page.locator(".user, .content")).to_have_text([markup, markup])
    expect(page.locator(".figures")).to_contain_text("2.50 tokens/step")


@pytest.mark.parametrize(
    ("end", "message"),
    [('data: {"error": {"message": "It <i>failed</i>."}}\n\n', "It <i>failed</i>."), ("", "broke")],
)
def test_a_failing_stream_keeps_its_text_and_says_why(page, end, message):
    reply_with(page, text_chunk("So far"), end=end)
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator(".content")).to_have_text("So far")


def test_a_refused_message_returns_to_the_box(page):
    question = "a b c " * 3000 + "?"
    ask(page, question)
    expect(page.get_by_role("alert")).to_contain_text("context length")
    expect(page.get_by_label("Message")).to_have_value(question)


def test_stop_ends_the_request(page, server):
    engine = server.engine_pid()
    os.kill(engine, signal.SIGSTOP)  # So that the reply cannot end first.
    try:
        with page.expect_event("requestfailed"):
            with page.expect_request(CHAT):
                enter(page, "Message", "Hello")
            page.get_by_role("button", name="Stop").click()
    finally:
        os.kill(engine, signal.SIGCONT)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert ask(page, "Again") == [{"role": "user", "content": "Again"}]
