"""The page at `/`, in headless Chromium against a server with a key."""

import json
import math
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import tiny_model
from tests.support.server import FAULTS, Server, events

KEY = "page-key"
MARKUP = "It's <img src=x onerror=alert(1)> <b>$HOME</b> 今日の😀\nend"
QUIET_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser") or playwright.chromium.executable_path
        if not os.path.exists(path):
            pytest.skip("Install Chromium, or run `playwright install chromium`.")
        yield playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


@pytest.fixture(scope="module")
def keyed(browser):
    with Server(tiny_model(), key=KEY, program=FAULTS) as server:
        yield server


@pytest.fixture
def page(browser, keyed):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(keyed.url) or problems.append(request.url))
        page.goto(keyed.url)
        for label, value in [("API key", KEY), ("Temperature", "0"), ("Max tokens", "6")]:
            page.get_by_label(label).fill(value)
        yield page
        assert problems == []


def run(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("status")).to_have_text("Reached the token limit.")
    expect(page.locator("#run")).to_have_text("Run")


def perplexity(logprobs):
    return pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-4)


def shown_logprobs(page):
    return [float(text) for text in page.locator("#tip td:last-child").all_text_contents()]


def test_text_is_shown_as_text_with_its_perplexities(page, keyed):
    run(page, "Text to score", MARKUP)
    logprobs = keyed.complete(MARKUP, echo=True, logprobs=0, temperature=0, max_tokens=6)["choices"][0]["logprobs"]
    values = logprobs["token_logprobs"]
    assert "".join(page.locator(".token.given").all_text_contents()) == MARKUP
    assert page.locator("#output :not(.turn, .token)").count() == 0
    assert page.locator(".token").count() == len(values)
    assert float(page.locator("#prompt-perplexity").text_content()) == perplexity(values[1:-6])
    assert float(page.locator("#perplexity").text_content()) == perplexity(values[-6:])
    assert page.locator(".token.p4").count() == sum(value < math.log(0.01) for value in values[1:])


def test_alternatives_show_on_hover_and_from_the_keyboard(page, keyed):
    run(page, "Text to score", "One two")
    reply = keyed.complete("One two", echo=True, logprobs=5, temperature=0, max_tokens=6)
    expected = [
        pytest.approx(sorted(best.values(), reverse=True), abs=1e-3)
        for best in reply["choices"][0]["logprobs"]["top_logprobs"][1:]
    ]
    page.locator(".token").last.hover()
    assert shown_logprobs(page) == expected[-1]
    page.mouse.move(0, 0)
    expect(page.get_by_role("tooltip")).to_be_hidden()

    page.locator("summary").focus()
    page.keyboard.press("Tab")
    assert shown_logprobs(page) == expected[0]
    assert page.locator("#tip .actual td").first.text_content() == "␣two"
    page.keyboard.press("ArrowRight")
    assert shown_logprobs(page) == expected[1]
    expect(page.get_by_role("tooltip")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_a_chat_goes_on_and_its_curl_gives_the_same_reply(page, keyed):
    page.get_by_label("Chat", exact=True).check()
    run(page, "Message", MARKUP)
    run(page, "Message", "More")
    asked, first, _, second = page.locator(".turn").all_text_contents()
    assert asked == MARKUP
    assert page.locator("#output :not(.turn, .token)").count() == 0

    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    assert json.dumps(first, ensure_ascii=False).replace("'", "'\\''") in command
    env = {"PATH": os.environ["PATH"], "LOGITD_API_KEY": KEY}
    chunks = events(subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True).stdout)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == second


def test_a_wrong_key_is_explained_and_the_message_is_kept(page):
    page.get_by_label("API key").fill("wrong")
    page.get_by_label("Chat", exact=True).check()
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("key")
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_tokens_stream_in_until_stopped(page, keyed):
    def slow_down(route):
        route.continue_(post_data=route.request.post_data_json | {"cache_salt": "slow", "ignore_eos": True})

    page.route("**/v1/completions", slow_down)
    page.get_by_label("Max tokens").fill("8000")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".token:not(.given)").first).to_be_attached()
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    keyed.wait_until_idle()


def test_nothing_overflows_a_narrow_screen(page):
    page.set_viewport_size({"width": 320, "height": 640})
    run(page, "Text to score", "x" * 300)
    page.locator(".token").last.focus()
    tip = page.get_by_role("tooltip").bounding_box()
    assert 0 <= tip["x"] <= tip["x"] + tip["width"] <= 320
    assert 0 <= tip["y"] <= tip["y"] + tip["height"] <= 640
    assert page.evaluate("document.documentElement.scrollWidth") == 320
