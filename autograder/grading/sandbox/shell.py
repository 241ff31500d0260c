"""Runs cells as a notebook's kernel would, but with no kernel, no display and no shell commands."""

import sys
import traceback
from numbers import Real
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autograder.checking.capture import Printed
from autograder.files import valid_text
from autograder.grading.job import StepResult

_INSTALLERS = ("pip", "conda", "mamba", "micromamba", "uv")


class Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib inline` calls this, and must not end the cell."""

    def ask_exit(self) -> None:
        raise SystemExit

    def system(self, command: str) -> None:
        print("Shell commands are not run in grading.")

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """`run` reports the error in one line. A coloured traceback is slow to make."""

    showsyntaxerror = showindentationerror = showtraceback

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in _INSTALLERS:
            return self.system(line)
        if magic_name in ("matplotlib", "autoreload") or line.strip() == "autoreload":
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run(self, source: str, output_limit: int) -> StepResult:
        """`passed` says that the last line was reached, whatever settings earlier cells have changed."""
        output = sys.stdout = sys.stderr = Printed(output_limit)
        self.ast_node_interactivity = "last_expr"
        result = self.run_cell(source, store_history=False)
        printed = valid_text(str(output))
        error = result.error_before_exec or result.error_in_exec
        if error is not None:
            summary = "".join(traceback.format_exception_only(error)).strip().splitlines()[-1]
            line = f" (line {error.lineno})" if isinstance(error, SyntaxError) else ""
            return StepResult(printed=printed, error=valid_text(summary[:500]) + line)
        is_number = isinstance(result.result, Real) and not isinstance(result.result, bool)
        return StepResult(passed=True, value=float(result.result) if is_number else None, printed=printed)


def make_shell(folder: str) -> Shell:
    """`folder` takes IPython's own files, so that the instructor's profile is neither read nor written."""
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.cache_size = 0
    config.DisplayFormatter.active_types = ["text/plain"]
    shell = Shell.instance(config=config, ipython_dir=folder)
    shell.displayhook.write_output_prompt = lambda: None
    return shell
