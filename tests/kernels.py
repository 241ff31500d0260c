"""A real kernel in a learner's folder, driven one cell at a time."""

import json
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

from autograder.paths import NOTEBOOKS
from tests.notebooks import LESSON, cell_of


def source_of(grade_id, lesson=LESSON):
    return "".join(cell_of(json.loads((NOTEBOOKS / lesson / f"{lesson}.ipynb").read_bytes()), grade_id)["source"])


@dataclass
class Shown:
    text: str = ""
    html: str = ""
    error: str = ""
    prompts: list = field(default_factory=list)


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, *, typed=(), stop_after=None):
        """`typed` answers a debugger's prompts. `stop_after` is a file; once it exists, Stop is pressed."""
        shown, typed, ended = Shown(), list(typed), threading.Event()

        def output(message):
            content = message["content"]
            shown.text += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            shown.html += content.get("data", {}).get("text/html", "")
            shown.error += "\n".join(content.get("traceback", []))

        def prompt(message):
            shown.prompts.append(message["content"]["prompt"])
            self.client.input(typed.pop(0))

        def stop():
            while not ended.wait(0.1):
                if stop_after.exists():
                    return self.manager.interrupt_kernel()

        if stop_after:
            threading.Thread(target=stop, daemon=True).start()
        try:
            options = {"output_hook": output, "stdin_hook": prompt, "stop_on_error": False, "timeout": 180}
            self.client.execute_interactive(code, allow_stdin=True, **options)
        finally:
            ended.set()
        shown.text = " ".join(shown.text.split())
        return shown


@contextmanager
def kernel_in(folder, **variables):
    manager, client = start_new_kernel(cwd=str(folder), env=os.environ | variables, startup_timeout=180)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
