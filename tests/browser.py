"""Real Chromium. To use it in a test file: `from tests.browser import browser  # noqa: F401`."""

import re
import shutil
import socket
import subprocess
import time

import pytest
from playwright.sync_api import sync_playwright

from tests.notebooks import program

_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=found, args=[*_FLAGS.split(), "--disable-sync"])
        yield chromium
        chromium.close()


def local_page(browser, **options):
    """A page that can reach only this machine. Formgrader, for one, asks a CDN for MathJax."""
    page = browser.new_page(**options)
    page.set_default_timeout(120_000)
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/]|localhost[:/])"), lambda route: route.abort())
    return page


@pytest.fixture
def formgrader_at(browser, tmp_path, monkeypatch):
    """Starts Formgrader in a course. Gives a page that has logged in, and Formgrader's address."""
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    servers = []

    def start(course):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["--allow-root", "--ip=127.0.0.1", f"--port={port}", "--port-retries=0", "--IdentityProvider.token=t"]
        with (tmp_path / "log").open("w") as log:
            servers.append(subprocess.Popen([program("jupyter-server"), *options], cwd=course, stdout=log, stderr=log))
        deadline = time.monotonic() + 180
        while "is running at" not in (said := (tmp_path / "log").read_text()):
            assert servers[-1].poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        page = local_page(browser)
        # Without MathJax, Formgrader's script fails before it has set up its keys.
        page.add_init_script("window.MathJax = {Hub: {Config() {}, Startup: {signal: {Interest() {}}}}}")
        page.goto(f"http://127.0.0.1:{port}/login?next=/formgrader")
        page.locator("#password_input").fill("t")
        page.locator("#login_submit").click()
        page.wait_for_url(lambda url: "/login" not in url)
        return page, f"http://127.0.0.1:{port}/formgrader"

    yield start
    for server in servers:
        server.terminate()
        server.wait()
