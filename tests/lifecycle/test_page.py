"""The status page in a real browser. The scripted worker repeats its prompt, so a test chooses the model's output."""

import os
import re
import shutil
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.front.helpers import SCRIPTED_EKIDEN, serve, submits, write_model
from tests.lifecycle.helpers import PATH

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MAY_SKIP = not (CHROMIUM or os.environ.get("EKIDEN_TESTS_NEED_BROWSER"))

pytestmark = [pytest.mark.slow, pytest.mark.skipif(MAY_SKIP, reason="needs Chromium; see scripts/setup_browser")]

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)><b id=injected>bold</b>"

expect.set_options(timeout=30_000)


@contextmanager
def visit(server, **options):
    """The page must throw nothing, break no rule of its policy and ask no other server."""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE) as browser:
        page, errors, urls = browser.new_page(**options), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
        yield page
    assert not errors and all(url.startswith(server.url) for url in urls)


def ask(page, prompt):
    page.fill("#prompt", prompt)
    page.click("#send")
    expect(page.locator("#output")).to_contain_text(prompt)
    expect(page.locator("#outcome")).to_contain_text("tokens from scripted")


def test_markup_stays_text_and_a_killed_worker_shows(model, tmp_path):
    flags = ("--workers", 2, "--served_model_name", MARKUP)
    with serve(SCRIPTED_EKIDEN, tmp_path, model, *flags) as server, visit(server) as page:
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.locator("#workers .ready")).to_have_count(2)
        ask(page, MARKUP)
        server.json(PATH, {"prompt": [9]})
        expect(page.locator("#plots")).to_contain_text(re.compile(r"mean [\d.]+ m?s"))

        victim = server.worker()
        (model / "broken").touch()
        os.kill(victim["pid"], signal.SIGKILL)
        expect(page.locator("#workers tr", has_text=victim["id"])).to_contain_text("lost")
        expect(page.locator("#problems")).to_contain_text("the model is broken")
        expect(page.locator("img, #injected")).to_have_count(0)
        server.process.terminate()
        expect(page.locator("#state")).to_have_text("unreachable")


def test_the_page_asks_for_the_key_and_fits_a_phone(tmp_path):
    model, phone = write_model(tmp_path / "model", template=None), {"width": 360, "height": 700}
    with (
        serve(SCRIPTED_EKIDEN, tmp_path, model, "--api-key", "right") as server,
        visit(server, viewport=phone, color_scheme="dark") as page,
    ):
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#login")).to_contain_text("not the server's key")
        expect(page.locator("#workers tr")).to_have_count(0)
        page.fill("#key", "right")
        page.press("#key", "Enter")
        expect(page.locator("#state")).to_have_text("ready")
        ask(page, "no template here")
        assert page.evaluate("document.documentElement.scrollWidth") == phone["width"]


def test_a_page_of_another_origin_cannot_start_a_request(model, tmp_path):
    """To a browser, localhost and 127.0.0.1 are two sites."""
    with serve(SCRIPTED_EKIDEN, tmp_path, model) as server, visit(server) as page:
        other = page.context.browser.new_page()
        other.goto(f"http://localhost:{server.port}/version")
        post = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": [9]}'}).then(() => 0)"""
        other.evaluate(post, server.url + PATH)
        assert not submits(model) and f'route="{PATH}",status="403"' in server.fetch("/metrics")[1]
