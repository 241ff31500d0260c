"""Connects to IPython's events, in a notebook. In a script, nothing here does anything."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autograder.kernel.history import History

history = History()
# A kernel starts in its notebook's folder. A learner may leave it later.
folder = Path.cwd()
at_end_of_cell: list[Callable[[], None]] = []


def shell() -> Any:
    """The running IPython, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def is_graded() -> bool:
    """Whether nbgrader, or our grader, is running the notebook from the top."""
    return "NBGRADER_EXECUTION" in os.environ


def attach() -> None:
    if (ipython := shell()) and _cell_starts not in ipython.events.callbacks["pre_run_cell"]:
        for source in ipython.history_manager.input_hist_raw:
            history.catch_up(source)
        ipython.events.register("pre_run_cell", _cell_starts)
        ipython.events.register("post_run_cell", _cell_ended)


def _cell_starts(info: Any) -> None:
    history.cell_starts(info.raw_cell, shell().user_ns)


def _cell_ended(result: Any) -> None:
    while at_end_of_cell:
        at_end_of_cell.pop()()
    error = result and (result.error_before_exec or result.error_in_exec)
    history.cell_ended(error, shell().user_ns)
    if isinstance(error, NameError):
        from autograder.kernel.set_up import show_advice

        show_advice(error, folder)
