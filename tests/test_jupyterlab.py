"""A student's first minutes, in real JupyterLab. Set SCREENSHOTS to a folder to keep pictures of them."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser import browser, local_page  # noqa: F401
from tests.notebooks import FULL, NEVER_CLEARS, RIGHT, program


@pytest.fixture
def lab(tmp_path):
    """The address that `gradschool start` prints."""
    settings = tmp_path / "jupyter"
    settings.mkdir()
    (settings / "jupyter_server_config.py").write_text("c.ServerApp.open_browser = c.LabApp.open_browser = False")
    environment = os.environ | dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"), str(settings))
    command = [program("gradschool"), "start", tmp_path / "work"]
    options = {"env": environment, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as server:
        try:
            found = (re.search(r"http://(localhost|127\.0\.0\.1):\d+/\S*token=\w+", line) for line in server.stderr)
            yield next(filter(None, found))[0]
        finally:
            os.killpg(server.pid, signal.SIGTERM)
            server.stderr.read()


def menu(page, *labels):
    page.get_by_role("menuitem", name=labels[0], exact=True).click()
    for label in labels[1:]:
        page.locator(".lm-Menu-itemLabel").get_by_text(label, exact=True).click()


def photograph(target, name):
    if folder := os.environ.get("SCREENSHOTS"):
        target.screenshot(path=Path(folder, f"{name}.png"))


def test_from_the_contents_page_to_validate(browser, lab):  # noqa: F811
    expect.set_options(timeout=120_000)
    page = local_page(browser, viewport={"width": 1250, "height": 1100})
    page.goto(lab)
    link = page.get_by_role("link", name="Clearing gradients")
    link.wait_for()
    photograph(page, "contents")
    expect(page.get_by_role("menuitem", name="Settings", exact=True)).to_be_visible()
    expect(page.get_by_role("menuitem", name="Nbgrader")).to_have_count(0)
    expect(page.locator(".lm-TabBar-tab[title*=nbgrader i]")).to_have_count(0)
    link.click()

    notebook = page.get_by_role("tabpanel", name="01_zero_grad.ipynb")

    def cell(text):
        """JupyterLab draws only the cells near the window, so scroll until this one is there."""
        found = notebook.locator(".jp-CodeCell").filter(has=page.locator(".cm-content", has_text=text)).first
        scroller = notebook.locator(".jp-WindowedPanel-outer")
        if not found.is_visible():
            scroller.evaluate("panel => panel.scrollTop = 0")
        for _ in range(300):
            page.wait_for_timeout(100)
            if found.is_visible():
                break
            scroller.evaluate("panel => panel.scrollTop += 700")
        return found

    def run(text, typed=None):
        cell(text).locator(".cm-content").click()
        if typed:
            page.keyboard.press("ControlOrMeta+a")
            page.keyboard.insert_text(typed)
        page.keyboard.press("Control+Enter")
        return cell(text)

    expect(notebook).to_contain_text("A loop that runs and does not learn")
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    expect(run("import torch").locator(".jp-InputPrompt")).to_have_text("[1]:")
    answer, test = "def train_step(", 'check("01_zero_grad/train_step")'
    run(answer)
    expect(run(test)).to_contain_text("not attempted yet")
    photograph(page, "untouched")

    run(answer, NEVER_CLEARS)
    expect(run(test).locator(".gradschool-failed")).to_contain_text("Old gradients")
    page.keyboard.press("Escape")
    page.keyboard.press("b")
    page.keyboard.press("Enter")
    page.keyboard.insert_text('autograder.hint("01_zero_grad/train_step")')
    expect(run("autograder.hint(")).to_contain_text("Hint 1 of")
    cell(answer).evaluate("cell => cell.scrollIntoView()")
    photograph(page, "light")
    if os.environ.get("SCREENSHOTS"):
        menu(page, "Settings", "Theme", "JupyterLab Dark")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        page.wait_for_timeout(3000)
        photograph(page, "dark")

    run(answer, RIGHT)
    expect(run(test).locator(".gradschool-passed")).to_contain_text("cases pass")
    menu(page, "Run", "Run All Cells")
    expect(cell("autograder.scoreboard(")).to_contain_text(f"2 of {FULL} points")
    photograph(page, "scoreboard")

    notebook.get_by_text("Validate", exact=True).click()
    dialog = page.locator(".jp-Dialog")
    expect(dialog).to_contain_text("clear_gradients · not attempted yet")
    expect(dialog).not_to_contain_text("train_step ·")
    photograph(page, "validate")
