"""The chat page, in headless Chromium, against a real server with a reasoning model."""

import contextlib
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from surefoot.server.page.routes import MAX_MARKDOWN_LENGTH
from tests.server.helpers import open_sequences, paused
from tests.server.scripted import CONTEXT, TEXT, THOUGHT
from tests.servers import wait_until
from tests.tiny_vision import data_url, file_of, picture

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHAT = "**/v1/chat/completions"
PHONE = {"viewport": {"width": 390, "height": 700}, "is_mobile": True, "has_touch": True}
CODE = "def f(x):\n    return x < 1"

# In place of the server's next reply, the page gets a stream that the test writes.
HOLD_NEXT_REPLY = """() => {
  const real = fetch;
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return real(path, options);
    window.fetch = real;
    options.signal.onabort = () => stream.error();
    return new Response(new ReadableStream({ start: (opened) => (window.stream = opened) }));
  };
}"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--no-first-run"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@contextlib.contextmanager
def visit(browser, server, **device):
    """Afterwards, checks that the page broke no rule and asked no other host for anything."""
    faults, urls = [], []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, **device) as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.goto(server.url)
        yield page
    assert faults == []
    assert [url for url in urls if not url.startswith(server.url)] == []


@pytest.fixture
def page(browser, scripted):
    with visit(browser, scripted) as page:
        yield log_in(page, scripted)


@pytest.fixture
def phone(browser, scripted):
    with visit(browser, scripted, **PHONE) as page:
        yield log_in(page, scripted)


def log_in(page, server):
    enter_key(page, server.key)
    expect(page.get_by_label("API key")).to_be_hidden()
    return page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def until_answered(page):
    expect(page.locator('[aria-busy="true"]')).to_have_count(0)


def send(page, click):
    """Returns the body that the page sent."""
    with page.expect_request(CHAT) as sent:
        button(page, click).click()
    until_answered(page)
    return sent.value.post_data_json


def ask(page, question):
    """Returns the text of each message that the page sent."""
    box(page).fill(question)
    return [message["content"] for message in send(page, "Send")["messages"]]


def begin_reply(page, question="Hello"):
    page.evaluate(HOLD_NEXT_REPLY)
    box(page).fill(question)
    button(page, "Send").click()


def write(page, data):
    frame = f": waiting\n\ndata: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    page.evaluate("frame => stream.enqueue(new TextEncoder().encode(frame))", frame)


def say(page, text, field="content"):
    write(page, {"choices": [{"delta": {field: text}}]})


def finish(page, reason="stop", usage=None):
    write(page, {"choices": [{"delta": {}, "finish_reason": reason}], "usage": usage})
    write(page, "[DONE]")
    until_answered(page)


def test_it_asks_for_the_key_until_it_is_right(browser, scripted):
    with visit(browser, scripted) as page:
        alert = page.get_by_role("alert")
        expect(alert).to_have_text("This server needs an API key.")
        for key, hint in [("no", ""), ("“sk-goat”", "the quotes."), ("sk\u2011goat", "character.")]:
            enter_key(page, key)
            expect(alert).to_contain_text(hint or "That key was refused.")
        log_in(page, scripted)
        expect(page.locator("#model")).to_have_text("first")
        expect(alert).to_be_hidden()
        assert scripted.key not in json.dumps(page.context.storage_state())


def test_a_reply_shows_its_reasoning_apart_and_only_its_answer_is_sent_back(page):
    box(page).fill("Hello")
    box(page).press("Enter")
    expect(page.locator(".content")).to_contain_text(TEXT)
    until_answered(page)
    expect(page.get_by_text(THOUGHT)).to_be_hidden()
    page.locator("summary").click()
    expect(page.get_by_text(THOUGHT)).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("14 tokens")
    expect(page.locator(".ending")).to_be_empty()

    first, answer, second = ask(page, "\n\n    indented\nmore\n")
    assert (first, second) == ("Hello", "    indented\nmore")
    assert answer.startswith(TEXT) and THOUGHT not in answer


def test_reasoning_is_open_until_the_answer_begins(page):
    begin_reply(page)
    say(page, "Let me think", "reasoning_content")
    expect(page.get_by_text("Let me think")).to_be_visible()
    say(page, "Done")
    expect(page.get_by_text("Let me think")).to_be_hidden()
    details = {"accepted_prediction_tokens": 6}
    finish(page, usage={"completion_tokens": 10, "completion_tokens_details": details})
    expect(page.locator(".figures")).to_contain_text("2.50 tokens/step")


def test_settings_reach_the_server_and_survive_a_reload(page, scripted):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Maximum tokens").fill("3")
    page.get_by_label("Reasoning").select_option("low")
    button(page, "Done").click()
    box(page).fill("A draft")
    page.reload()

    body = send(log_in(page, scripted), "Send")
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "A draft"},
    ]
    assert (body["temperature"], body["max_tokens"], body["reasoning_effort"]) == (0, 3, "low")
    expect(page.locator(".ending")).to_contain_text("length limit")
    expect(page.get_by_text(THOUGHT)).to_be_visible()  # It is all that the reply has.


@pytest.mark.parametrize("secure", [True, False])
def test_markdown_is_shown_as_it_comes_and_code_is_copied(page, secure):
    page.evaluate("window.clipboard = navigator.clipboard")
    if not secure:
        page.evaluate("delete Navigator.prototype.clipboard")
    begin_reply(page)
    say(page, f"# Title\n\nSee [this].\n\n- one\n- two\n\n```python\n{CODE}")
    expect(page.locator(".content li")).to_have_text(["one", "two"])
    assert page.locator("pre").text_content() == CODE
    with page.expect_request("**/page/markdown") as parsed:
        say(page, "\n```\n\n|a|\n|-:|\n|b|\n\n[this]: https://a.test")
    assert parsed.value.post_data_json["text"].startswith("- one")
    finish(page)

    tags = page.locator(".content > *").evaluate_all("all => all.map((node) => node.localName)")
    assert tags == ["h1", "p", "ul", "figure", "table"]
    expect(page.get_by_role("link", name="this")).to_have_attribute("href", "https://a.test")
    button(page, "Copy code").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("clipboard.readText()") == CODE


def test_a_text_too_long_for_markdown_is_shown_plain(page):
    text = "**a** " * (MAX_MARKDOWN_LENGTH // 6 + 1)
    begin_reply(page)
    say(page, text)
    finish(page)
    assert page.locator(".content").text_content() == text


def test_markup_stays_text_and_nothing_is_loaded(page, scripted):
    markup = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
    begin_reply(page, markup)
    say(page, markup, "reasoning_content")
    say(page, f"{markup}\n\n![picture](https://a.test/a.png) [run](javascript:document.title=1)")
    finish(page)
    page.reload()
    log_in(page, scripted)

    expect(page.locator("#messages a")).to_have_text(["picture"])
    expect(page.locator(".user, details p, .content p:first-child")).to_have_text([markup] * 3)
    button(page, "Chats").click()
    expect(page.locator("#chats a")).to_have_text(markup)
    expect(page.locator("body img, body script")).to_have_count(0)
    assert page.title() == "Surefoot"
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


@pytest.mark.parametrize("cause", ["error", "broken", "abort"])
def test_a_reply_that_was_cut_off_says_so_and_can_be_retried(page, cause):
    begin_reply(page)
    say(page, "So far")
    expect(page.locator(".content")).to_have_text("So far")
    if cause == "error":
        write(page, {"error": {"message": "It <i>failed</i>."}})
        expect(page.get_by_role("alert")).to_have_text("It <i>failed</i>.")
    elif cause == "broken":
        page.evaluate("stream.error()")
        expect(page.get_by_role("alert")).to_contain_text("connection broke")
    else:
        finish(page, "abort")
    expect(page.locator(".ending")).to_contain_text("Cut off")

    page.route(CHAT, lambda route: route.abort(), times=1)
    send(page, "Retry")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.locator(".content")).to_have_text("So far")

    assert send(page, "Retry")["messages"] == [{"role": "user", "content": "Hello"}]
    expect(page.locator(".content")).to_contain_text(TEXT)
    expect(page.locator(".ending")).to_be_empty()


def test_a_refused_message_returns_to_the_box_with_advice_that_helps(page):
    question = "a b c " * CONTEXT + "?"
    ask(page, question)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(box(page)).to_have_value(question)

    begin_reply(page)
    say(page, question)
    finish(page)
    ask(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("Start a new chat")
    button(page, "New chat").click()
    expect(page.locator("#messages li")).to_have_count(0)
    assert send(page, "Send")["messages"] == [{"role": "user", "content": "More"}]


def test_a_double_click_counts_once_and_stop_ends_the_request(page, scripted):
    with paused(scripted):
        box(page).fill("Hello")
        button(page, "Send").dblclick()
        wait_until(lambda: open_sequences(scripted) == 1, "the request waits")
        box(page).fill("A draft")
        button(page, "Stop").dblclick(delay=50)
        wait_until(lambda: open_sequences(scripted) == 0, "the request is dropped")
        expect(box(page)).to_have_value("Hello\nA draft")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert ask(page, "Again") == ["Again"]


def test_chats_survive_a_reload_a_new_chat_and_another_tab(page, scripted):
    begin_reply(page, "First")
    say(page, "**Half** a reply")
    expect(page.locator("strong")).to_have_text("Half")
    page.reload()
    expect(page.locator(".content")).to_contain_text("a reply")  # Even without the key.
    expect(log_in(page, scripted).locator("strong")).to_have_text("Half")
    expect(page.locator(".ending")).to_contain_text("Cut off")

    other = page.context.new_page()
    other.goto(page.url)
    ask(log_in(other, scripted), "From another tab")
    expect(page.locator(".user")).to_have_text(["First", "From another tab"])

    button(page, "New chat").click()
    expect(page.locator(".user")).to_have_count(0)
    assert ask(page, "Second") == ["Second"]
    button(page, "Chats").click()
    expect(page.locator("#chats a")).to_have_text(["Second", "First"])
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.click()
    page.get_by_role("link", name="First").click()
    expect(page.locator(".user")).to_have_text(["First", "From another tab"])
    button(page, "Chats").click()
    expect(page.locator("#chats a")).to_have_text(["First"])


def test_full_storage_is_reported_and_the_chat_goes_on(page):
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error(); }; }")
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("will not survive a reload")
    assert len(ask(page, "More")) == 3


def test_on_a_phone_nothing_widens_the_page_and_enter_starts_a_line(phone):
    link = "https://a.test/" + "a" * 300
    begin_reply(phone, link)
    say(phone, f"{link}\n\n```\n{link}\n```\n\n{'|column' * 20}\n{'|-' * 20}")
    expect(phone.locator("table")).to_be_visible()
    box(phone).fill(link)
    box(phone).press("Enter")

    expect(box(phone)).to_have_value(f"{link}\n")
    for name in ("Send", "Stop", "New chat"):
        expect(button(phone, name)).to_be_in_viewport(ratio=1)
    widths = phone.locator("html, main").evaluate_all("all => all.map((node) => node.scrollWidth)")
    assert widths == [390, 390]


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page):
    def more(word):
        say(page, "line\n\n" * 30 + f"{word}\n\n")
        expect(page.get_by_text(word)).to_be_attached()
        return page.get_by_text(word)

    begin_reply(page)
    expect(more("alpha")).to_be_in_viewport()
    box(page).fill("tall\n" * 10)
    expect(more("beta")).to_be_in_viewport()
    page.locator(".user").scroll_into_view_if_needed()
    expect(more("gamma")).not_to_be_in_viewport()
    finish(page)
    expect(page.locator(".user")).to_be_in_viewport()


def test_images_are_sent_shown_and_kept(browser, seeing):
    small, large = file_of(picture(0)), file_of(picture(1, 2000, 1000), "BMP")
    files = {"wrong.png": b"text", "small.png": small, "large.bmp": large, "spare.png": small}
    with visit(browser, seeing) as page:
        expect(page.locator("#attach")).to_be_visible()
        page.locator("#files").set_input_files(
            [{"name": n, "mimeType": f"image/{n[-3:]}", "buffer": b} for n, b in files.items()]
        )
        expect(page.locator("#attached img")).to_have_count(3)
        expect(page.locator("#error")).to_contain_text("wrong.png is not an image")
        page.get_by_role("button", name="Remove").last.click()
        with page.expect_response(CHAT) as sent:
            page.locator("#send").click()
        first, second = sent.value.request.post_data_json["messages"][0]["content"]
        assert sent.value.status == 200 and first["image_url"]["url"] == data_url(small)
        assert second["image_url"]["url"].startswith("data:image/jpeg")
        expect(page.locator("#stop")).to_be_hidden()
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 1536)
