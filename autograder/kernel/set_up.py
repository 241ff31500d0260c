"""Recognises the NameError that comes from a set-up cell which has not run since the kernel started."""

from pathlib import Path

from autograder.cell_code import definitions
from autograder.display.output import show_note
from autograder.learner.saved import read_saved, saved_notebook


def advice(error: BaseException | None, folder: Path, lesson: str = "") -> str:
    """What to do about `error`, or "" if it has another cause."""
    if not (type(error) is NameError and (name := error.name)):
        return ""
    notebooks = [saved_notebook(folder, lesson)] if lesson else map(read_saved, sorted(folder.glob("*.ipynb")))
    set_up = [source for notebook in notebooks if notebook for source in notebook.set_up]
    new_kernel = f"`{name}` is not defined. A kernel forgets everything when it restarts."
    if any(name in definitions(source) for source in set_up):
        return (
            f"{new_kernel} Run the set-up cell near the top of the notebook, then the cell with your answer, "
            "then this one. To do it all at once, run all the cells above this one from the Run menu."
        )
    # The set-up cells of the first edition do not import it.
    return f"{new_kernel} Run the set-up cell, and `import autograder`." if set_up and name == "autograder" else ""


def show_advice(error: BaseException, folder: Path) -> None:
    if words := advice(error, folder):
        show_note(words)
