"""Debian's Chromium, driven by Playwright. Its headless shell takes half the CPU of the whole browser."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    path = program("chromium-headless-shell", "chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


def log_in(browser, lab, **options):
    """A page on the dashboard. Its script errors and failed requests gather in `page.problems`."""
    page = browser.new_context(base_url=lab.url, **options).new_page()
    page.problems = []
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on(
        "console",
        lambda line: line.type == "error" and page.problems.append(f"{line.text} {line.location['url']}"),
    )
    page.goto(lab.post("/login-links")["url"])
    return page
