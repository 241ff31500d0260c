"""A student's first two days, in real JupyterLab on a laptop's screen. Set SCREENSHOTS to a folder to keep pictures."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.browser import browser, local_page  # noqa: F401
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, RIGHT, program, save


@contextmanager
def jupyterlab(browser, home):  # noqa: F811
    """A page at the address that `gradschool start` prints."""
    settings = home / "jupyter"
    settings.mkdir(exist_ok=True)
    (settings / "jupyter_server_config.py").write_text("c.ServerApp.open_browser = c.LabApp.open_browser = False")
    # With every cell in the page, none has to be found by scrolling.
    defaults = {"@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"}}
    save(settings / "labconfig/default_setting_overrides.json", defaults)
    environment = os.environ | dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"), str(settings))
    command = [program("gradschool"), "start", home / "work"]
    options = {"env": environment, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    expect.set_options(timeout=120_000)
    with subprocess.Popen(command, **options) as server:
        page = local_page(browser, viewport={"width": 1280, "height": 720})
        try:
            found = (re.search(r"http://(localhost|127\.0\.0\.1):\d+/\S*token=\w+", line) for line in server.stderr)
            page.goto(next(filter(None, found))[0])
            yield page
        finally:
            photograph(page, "last")
            page.close()
            os.killpg(server.pid, signal.SIGTERM)
            server.stderr.read()


def menu(page, *labels):
    page.get_by_role("menuitem", name=labels[0], exact=True).click()
    for label in labels[1:]:
        page.locator(".lm-Menu-itemLabel").get_by_text(label, exact=True).click()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


class Notebook:
    def __init__(self, page, name, words):
        self.page, self.panel = page, page.get_by_role("tabpanel", name=name)
        expect(self.panel).to_contain_text(words)
        expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")

    def cell(self, text):
        return self.panel.locator(".jp-CodeCell").filter(has=self.page.locator(".cm-content", has_text=text)).first

    def run(self, text, typed=None):
        self.cell(text).locator(".cm-content").click()
        if typed:
            self.page.keyboard.press("ControlOrMeta+a")
            self.page.keyboard.insert_text(typed)
        self.page.keyboard.press("Control+Enter")
        return self.cell(text)

    def run_new(self, code):
        """In a new cell below the one that ran last."""
        for key in ("Escape", "b", "Enter"):
            self.page.keyboard.press(key)
        self.page.keyboard.insert_text(code)
        return self.run(code)

    def shows(self, cell, words, picture=""):
        expect(cell.locator(".jp-OutputArea")).to_contain_text(words)
        if picture:
            cell.evaluate("cell => cell.scrollIntoView({block: 'end'})")
            photograph(self.page, picture)

    def save(self):
        with self.page.expect_response(lambda reply: reply.request.method == "PUT" and "/api/contents/" in reply.url):
            self.page.keyboard.press("ControlOrMeta+s")


def call(name, exercise):
    return f'autograder.{name}("{LESSON}/{exercise}")'


def first_day(page):
    link = page.get_by_role("link", name="Clearing gradients")
    link.wait_for()
    photograph(page, "contents")
    expect(page.get_by_role("menuitem", name="Settings", exact=True)).to_be_visible()
    expect(page.get_by_role("menuitem", name="Nbgrader")).to_have_count(0)
    expect(page.locator(".lm-TabBar-tab[title*=nbgrader i]")).to_have_count(0)
    link.click()

    lesson = Notebook(page, f"{LESSON}.ipynb", "A loop that runs and does not learn")
    expect(lesson.run("import torch").locator(".jp-InputPrompt")).to_have_text("[1]:")
    answer, test = "def train_step(", call("check", "train_step")
    lesson.run(answer)
    lesson.shows(lesson.run(test), "not attempted yet", "untouched")
    lesson.run(answer, NEVER_CLEARS)
    lesson.shows(lesson.run(test), "Old gradients", "named-mistake")
    lesson.run(answer, RIGHT)
    lesson.shows(lesson.run(test), "4 of 4 cases pass")
    lesson.run(call("check", "clear_gradients"))
    lesson.shows(lesson.run_new(call("hint", "clear_gradients")), "Hint 1 of 3")
    lesson.shows(lesson.run(call("hint", "clear_gradients")), "Hint 2 of 3")
    lesson.save()


def second_day(page, work):
    if os.environ.get("SCREENSHOTS"):
        menu(page, "Settings", "Theme", "JupyterLab Dark")
        page.wait_for_timeout(3000)
    contents = Notebook(page, "contents.ipynb", "the mechanics of training")
    progress = contents.run("autograder.progress()")
    contents.shows(progress, f"2 / {FULL}", "progress")
    contents.shows(progress, "Go on with clear_gradients")
    progress.get_by_role("link").last.click()

    lesson = Notebook(page, f"{LESSON}.ipynb", "clear_gradients")
    hint = call("hint", "clear_gradients")
    lesson.shows(lesson.run(hint), "Run the set-up cell", "name-error")
    lesson.run("import torch")
    lesson.shows(lesson.run("autograder.scoreboard("), f"2 of {FULL} points", "scoreboard")
    lesson.shows(lesson.run(hint), "Still stuck?", "hints")
    lesson.shows(shown := lesson.run_new(call("solution", "clear_gradients")), "parameter.grad = None", "solution")
    solution = shown.locator(".gradschool pre").inner_text()

    answer, test = "def clear_gradients(", call("check", "clear_gradients")
    lesson.run(answer, "def clear_gradients(parameters, set_to_none=True):\n    while parameters: pass")
    lesson.shows(lesson.run(test), "line 2, in clear_gradients: while parameters: pass", "endless")
    lesson.run(answer, solution)
    lesson.shows(lesson.run(test), "cases pass")

    lesson.run("def freeze_mid_run(", "def freeze_mid_run(layer)\n    pass")
    lesson.shows(lesson.run(call("check", "freeze_mid_run")), "SyntaxError", "syntax-error")
    lesson.run("def accumulate(", "def accumulate(model, loss_fn, micro_batches):\n    exit()")
    menu(page, "Run", "Run All Cells")
    lesson.shows(lesson.cell("autograder.scoreboard("), f"4 of {FULL} points")
    lesson.save()

    lesson.panel.get_by_text("Validate", exact=True).click()
    dialog = page.locator(".jp-Dialog")
    expect(dialog).to_contain_text("gan_step · not attempted yet")
    expect(dialog).not_to_contain_text("train_step ·")
    photograph(page, "validate")
    page.keyboard.press("Escape")

    lesson.panel.locator(".jp-WindowedPanel-outer").evaluate("panel => panel.scrollTop = 1e6")
    link = lesson.panel.get_by_role("link", name="2. Reading and changing parameters")
    link.scroll_into_view_if_needed()
    photograph(page, "links")
    link.click()
    Notebook(page, "02_parameters.ipynb", "The best model that was never saved")

    menu(page, "File", "New", "Terminal")
    page.locator(".xterm-helper-textarea").wait_for(state="attached")
    page.keyboard.type(f"{shlex.quote(program('gradschool'))} progress > a && mv a from-the-terminal.txt\n")
    for _ in range(600):
        if (work / "from-the-terminal.txt").exists():
            break
        page.wait_for_timeout(100)
    assert f"4/{FULL}" in (work / "from-the-terminal.txt").read_text(encoding="utf-8")


def test_two_days(browser, tmp_path):  # noqa: F811
    with jupyterlab(browser, tmp_path) as page:
        first_day(page)
    with jupyterlab(browser, tmp_path) as page:
        second_day(page, tmp_path / "work")
