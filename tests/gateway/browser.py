"""Chromium for the tests, and the playground's page in it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_PATIENCE_MS = 120_000


@contextmanager
def chromium(microphone):
    """That WAV file is read each time a page opens the microphone."""
    if not (program := next(filter(None, map(shutil.which, _NAMES)), None)):
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent("there is no chromium; run `apt-get install chromium`, or put it on PATH")
    flags = [
        *(
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
        ),
        *("--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop"),
    ]
    expect.set_options(timeout=_PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=flags) as it,
    ):
        yield it


@contextmanager
def watched_page(browser):
    """Fails if a script throws, or if the page does what its Content-Security-Policy forbids."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(_PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def configure(page, fields):
    button(page, "Settings").click()
    for label, value in fields.items():
        page.get_by_label(label, exact=True).fill(str(value))
    button(page, "Done").click()


def send(page, text, mode=None):
    if mode:
        page.get_by_label("Reply with").select_option(mode)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def replies(page, count=1):
    """The last, once that many have ended without an error."""
    ended = page.locator(".reply[aria-busy=false]")
    expect(ended).to_have_count(count)
    assert ended.last.get_by_role("alert").all_inner_texts() == []
    return ended.last


def stages(reply):
    return reply.get_by_role("rowheader").all_inner_texts()


def file_in(page, media):
    """What the user gets by saving that picture or sound."""
    with page.expect_download() as saved:
        media.evaluate(
            "({src}) => Object.assign(document.createElement('a'), {href: src, download: ''}).click()"
        )
    return saved.value.path().read_bytes()
