"""The page at `/`, in headless Chromium against a server with a key."""

import json
import math
import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from itertools import pairwise

import pytest
import regex
from playwright.sync_api import expect, sync_playwright

from tests.support.models import tiny_model
from tests.support.server import FAULTS, Server, events

KEY = "page-key"
MARKUP = "It's <img src=x onerror=alert(1)> <b>$HOME</b> 今日の😀\nend"
SCRIPTS = "今天天气很好 👨‍👩‍👧‍👦 🇯🇵🇳🇴 👍🏽 cafe\u0301 नमस्ते مرحبا"
PROSE = (
    "The committee met on Tuesday to review the budget. Several members raised concerns about the aardvark, whose "
    "upkeep had quietly tripled.\n\nAfter lunch, the treasurer read out a limerick and resigned. Nobody saw it coming."
)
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


@contextmanager
def opened(browser, server, **device):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.goto(server.url)
        for label, value in [("API key", server.key or ""), ("Temperature", "0"), ("Max tokens", "6")]:
            page.get_by_label(label).fill(value)
        yield page
        assert problems == []


@pytest.fixture
def page(browser, keyed):
    with opened(browser, keyed) as page:
        yield page


@pytest.fixture
def chat(page):
    page.get_by_label("Chat", exact=True).check()
    return page


@pytest.fixture
def phone(browser, keyed):
    with opened(browser, keyed, viewport={"width": 320, "height": 640}, has_touch=True, is_mobile=True) as page:
        yield page


def start(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Run").click()


def run(page, label, text, status="Reached the token limit."):
    start(page, label, text)
    expect(page.get_by_role("status")).to_have_text(status)
    expect(page.locator("#run")).to_have_text("Run")


def score(page, text):
    page.get_by_label("Score only").check()
    run(page, "Text to score", text, "Scored.")


def add_to_requests(page, **fields):
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def start_a_long_reply(page):
    add_to_requests(page, cache_salt="slow", ignore_eos=True)
    page.get_by_label("Max tokens").fill("8000")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".token:not(.given)").first).to_be_attached()


def curl_body(page):
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    return json.loads(shlex.split(page.evaluate("navigator.clipboard.readText()"))[-1])


def echoed(server, text, max_tokens=0):
    reply = server.complete(text, echo=True, logprobs=0, temperature=0, max_tokens=max_tokens)
    return reply["choices"][0]["logprobs"]


def drawn_colours(locator, part="backgroundColor"):
    """Each element's red, green and blue from 0 to 255, by painting its colour."""
    paint = """(elements, part) => elements.map((element) => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        canvas.fillStyle = getComputedStyle(element)[part];
        canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    })"""
    return locator.evaluate_all(paint, part)


def largest_difference(page, *screenshots):
    """Between two pictures, in any colour of any pixel, from 0 to 255."""
    compare = """async (files) => {
        const images = await Promise.all(files.map((file) => createImageBitmap(new Blob([Uint8Array.from(file)]))));
        const size = ["width", "height"].map((side) => Math.max(...images.map((image) => image[side])));
        const [a, b] = images.map((image) => {
            const canvas = new OffscreenCanvas(...size).getContext("2d");
            canvas.drawImage(image, 0, 0);
            return canvas.getImageData(0, 0, ...size).data;
        });
        return a.reduce((most, value, i) => Math.max(most, Math.abs(value - b[i])), 0);
    }"""
    return page.evaluate(compare, [list(screenshot) for screenshot in screenshots])


def contrast(*colours):
    """WCAG's ratio."""
    linear = [[c / 3294.6 if c < 11 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour] for colour in colours]
    dark, light = sorted(0.2126 * red + 0.7152 * green + 0.0722 * blue for red, green, blue in linear)
    return (light + 0.05) / (dark + 0.05)


def perplexity(logprobs):
    return pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-4)


def shown_logprobs(page):
    return [float(text) for text in page.locator("#tip td:last-child").all_text_contents()]


def test_text_is_shown_as_text_with_its_perplexities(page, keyed):
    run(page, "Text to score", MARKUP)
    values = echoed(keyed, MARKUP, 6)["token_logprobs"]
    assert "".join(page.locator(".token.given").all_text_contents()) == MARKUP
    assert page.locator(".output :not(.turn, .token)").count() == 0
    assert float(page.locator(".prompt-perplexity:visible").text_content()) == perplexity(values[1:-6])
    assert float(page.locator(".perplexity:visible").text_content()) == perplexity(values[-6:])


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
    assert page.locator(".output :not(.turn, .token)").count() == 0

    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    assert json.dumps(first, ensure_ascii=False).replace("'", "'\\''") in command
    env = {"PATH": os.environ["PATH"], "LOGITD_API_KEY": KEY}
    chunks = events(subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True).stdout)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == second


@pytest.mark.parametrize("name", ["keyed", "guarded"])  # Byte-level; and one that adds BOS and a space.
def test_text_is_drawn_as_it_was_typed(browser, name, request):
    server = request.getfixturevalue(name)
    with opened(browser, server) as page:
        score(page, SCRIPTS)
        spans = page.locator(".token").all_text_contents()
        assert [part for span in spans for part in regex.findall(r"\X", span)] == regex.findall(r"\X", SCRIPTS)

        # Without its colours, each span must have the pixels that its characters have as plain text.
        turn = page.locator(".turn")
        plain = "{ background: 'none', boxShadow: 'none', border: '0' }"
        page.locator(".token").evaluate_all(f"tokens => tokens.forEach((t) => Object.assign(t.style, {plain}))")
        as_spans = turn.screenshot()
        turn.evaluate("(turn, text) => turn.textContent = text", SCRIPTS)
        # A glyph may move by a fraction of a pixel, which changes only the grey of its edges.
        assert largest_difference(page, as_spans, turn.screenshot()) < 160


def test_a_character_of_several_tokens_has_their_summed_logprob(page, keyed):
    family = "👨‍👩‍👧‍👦"
    score(page, f"Our{family}!")
    _, *parts, _ = echoed(keyed, f"Our{family}!")["token_logprobs"]
    assert page.locator(".token").all_text_contents() == ["Our", family, "!"]
    page.locator(".token").nth(1).hover()
    assert page.locator("#tip .actual td").all_text_contents() == [family, "< 0.01%", f"{sum(parts):.3f}"]
    expect(page.get_by_role("tooltip")).to_contain_text(f"The sum of {len(parts)} tokens")


def test_a_streamed_reply_is_joined_into_characters_too(chat):
    add_to_requests(chat, guided_choice=["好🇯🇵👍🏽"], cache_salt="slow", max_tokens=30)
    run(chat, "Message", "Hello", "Finished.")
    assert chat.locator(".token").all_text_contents() == ["好", "🇯🇵", "👍🏽", "<|im_end|>"]


def test_colour_follows_the_logprob_far_down_and_the_most_surprising_are_listed(browser, smol):
    logprobs = echoed(smol, PROSE)
    values = logprobs["token_logprobs"][1:]
    with opened(browser, smol) as page:
        score(page, PROSE)
        tokens = page.locator(".token")
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours, [ink] = drawn_colours(tokens)[1:], drawn_colours(tokens.first, "color")
            by_nats = {round(value / 3): colour for value, colour in zip(values, colours, strict=True)}
            assert len(by_nats) >= 5
            assert all(math.dist(a, b) > 8 for (_, a), (_, b) in pairwise(sorted(by_nats.items())))
            assert min(contrast(ink, c) for c in colours + drawn_colours(page.locator("#scale span"))) >= 4.5

        lowest = sorted(zip(values, logprobs["tokens"][1:], strict=True))[:8]
        links = page.locator(".surprises button")
        assert links.all_text_contents() == [f"{token.strip()}{value:.1f}" for value, token in lowest]


def test_a_listed_token_can_be_jumped_to(phone):
    score(phone, "and " * 400 + "好" + " and" * 400)
    target = phone.locator(".token", has_text="好")
    expect(phone.locator(".token").first).to_be_in_viewport()
    expect(target).not_to_be_in_viewport()
    phone.locator(".surprises button").first.tap()
    expect(target).to_be_in_viewport()
    expect(target).to_be_focused()
    expect(phone.get_by_role("tooltip")).to_contain_text("好")


def test_each_mode_keeps_its_results_and_clears_only_its_own(chat):
    run(chat, "Message", "Hello")
    turns = chat.locator(".turn:visible")
    before = turns.all_text_contents(), chat.locator(".perplexity:visible").text_content()
    chat.get_by_label("Message").fill("A draft")
    chat.get_by_label("Text", exact=True).check()
    run(chat, "Text to score", "One two")
    expect(turns).to_have_count(1)
    chat.get_by_role("button", name="Clear").click()
    expect(turns).to_have_count(0)
    chat.get_by_label("Chat", exact=True).check()
    assert (turns.all_text_contents(), chat.locator(".perplexity:visible").text_content()) == before
    assert [message["content"] for message in curl_body(chat)["messages"]] == [*before[0], "A draft"]


def test_a_tap_on_the_alternatives_does_not_reach_the_button_beneath(phone):
    phone.get_by_label("Chat", exact=True).check()
    phone.get_by_label("Alternatives").fill("14")
    run(phone, "Message", "Hello")
    token = phone.locator(".token").nth(2)
    token.evaluate("token => token.scrollIntoView({ block: 'end' })")
    token.tap()
    tip, button = phone.get_by_role("tooltip").bounding_box(), phone.locator("#clear").bounding_box()
    x, y = button["x"] + button["width"] / 2, button["y"] + button["height"] / 2
    assert 0 < x - tip["x"] < tip["width"] and 0 < y - tip["y"] < tip["height"]
    phone.touchscreen.tap(x, y)
    expect(phone.get_by_role("tooltip")).to_be_hidden()
    assert phone.locator(".turn").count() == 2


@pytest.mark.parametrize(("stopped", "draft", "turns"), [(False, "Next", 2), (True, "Hello\nNext", 0)])
def test_what_is_typed_before_the_first_token_is_kept(chat, stopped, draft, turns):
    held = []
    chat.route("**/completions", lambda route: held.append(route))
    with chat.expect_request("**/completions"):
        start(chat, "Message", "Hello")
    chat.get_by_label("Message").press_sequentially("Next")
    chat.keyboard.press("Control+Enter")  # Neither sends nor stops.
    if stopped:
        chat.get_by_role("button", name="Stop").click()
    else:
        held[0].continue_()
    expect(chat.locator("#run")).to_have_text("Run")
    assert (chat.get_by_label("Message").input_value(), chat.locator(".turn").count()) == (draft, turns)
    assert len(held) == 1


def test_tokens_stream_in_until_stopped_whatever_the_fields_hold(page, keyed):
    for emptied in (None, "Temperature"):
        page.get_by_role("button", name="Clear").click()
        start_a_long_reply(page)
        if emptied:
            page.get_by_label(emptied).fill("")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("status")).to_have_text("Stopped.")
        keyed.wait_until_idle()


def test_curl_has_the_settings_on_screen(chat):
    run(chat, "Message", "Hello")
    for label, value in [("System prompt", "Be brief"), ("Temperature", "1.5"), ("Alternatives", "2")]:
        chat.get_by_label(label).fill(value)
    body = curl_body(chat)
    assert (body["temperature"], body["top_logprobs"]) == (1.5, 2)
    assert body["messages"] == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]


def test_no_empty_turn_enters_the_history(chat):
    chat.get_by_label("Max tokens").fill("0")
    start(chat, "Message", "Hello")
    expect(chat.get_by_label("Max tokens")).to_be_focused()
    assert chat.locator(".turn").count() == 0

    chat.get_by_label("Max tokens").fill("6")
    add_to_requests(chat, allowed_token_ids=[2])
    run(chat, "Message", "Hello", "Finished.")
    assert chat.locator(".token").all_text_contents() == ["<|im_end|>"]
    assert curl_body(chat)["messages"] == [{"role": "user", "content": "Hello"}]
    expect(chat.get_by_label("Message")).to_have_value("Hello")


def test_scoring_alone_is_a_named_choice_and_so_is_0_tokens(page):
    page.get_by_label("Max tokens").fill("0")
    run(page, "Text to score", "One two", "Scored.")
    page.get_by_label("Max tokens").fill("")
    score(page, "One two three")
    assert page.locator(".token").all_text_contents() == ["One", " two", " three"]
    assert curl_body(page)["max_tokens"] == 0


def test_sending_brings_the_reply_into_sight(phone):
    phone.get_by_label("Chat", exact=True).check()
    run(phone, "Message", "line\n" * 60)
    phone.locator(".output:visible").evaluate("output => { output.scrollTop = 0; scrollTo(0, 0); }")
    run(phone, "Message", "More")
    expect(phone.locator(".token").last).to_be_in_viewport()


@pytest.mark.parametrize(
    ("key", "advice"), [("", "needs an API key. Type it in"), ("wrong", "Correct it"), ("“quoted”", "Correct it")]
)
def test_a_wrong_key_is_explained_and_the_message_is_kept(chat, key, advice):
    chat.get_by_label("API key").fill(key)
    chat.get_by_label("Message").fill("Hello")
    chat.keyboard.press("Control+Enter")
    expect(chat.get_by_role("alert")).to_contain_text(advice)
    expect(chat.get_by_label("API key")).to_be_focused()
    expect(chat.get_by_label("Message")).to_have_value("Hello")


def test_a_refused_text_is_explained_and_the_last_result_stays(phone):
    score(phone, "One two")
    start(phone, "Text to score", "word " * 9000)
    expect(phone.get_by_role("alert")).to_contain_text("Shorten the text")
    expect(phone.get_by_role("alert")).to_be_in_viewport()
    assert phone.locator(".turn").all_text_contents() == ["One two"]


def test_a_server_that_has_stopped_is_explained(browser, checkpoints):
    with Server(checkpoints / "0", program=FAULTS) as server, opened(browser, server) as page:
        start_a_long_reply(page)
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("before the reply was complete. Check that logitd is")
        page.get_by_role("button", name="Run").click()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached. Check that logitd is still running")


def test_nothing_overflows_a_narrow_screen(phone):
    phone.get_by_label("Alternatives").fill("20")
    run(phone, "Text to score", "x" * 300 + SCRIPTS)
    phone.locator(".token", has_text="👩").focus()
    tip = phone.get_by_role("tooltip").bounding_box()
    assert 0 <= tip["x"] <= tip["x"] + tip["width"] <= 320
    assert 0 <= tip["y"] <= tip["y"] + tip["height"] <= 640
    assert phone.evaluate("document.documentElement.scrollWidth") == 320
