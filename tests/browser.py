"""Real Chromium. To use it in a test file: `from tests.browser import browser  # noqa: F401`."""

import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=[*_FLAGS.split(), "--disable-sync"])
        yield chromium
        chromium.close()


def local_page(browser, **options):
    """A page that can reach only this machine. Formgrader, for one, asks a CDN for MathJax."""
    page = browser.new_page(**options)
    page.set_default_timeout(120_000)
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/]|localhost[:/])"), lambda route: route.abort())
    return page
