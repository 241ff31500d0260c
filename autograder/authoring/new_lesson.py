"""`gradschool new`: a small lesson that works, to edit."""

import re
from pathlib import Path

from autograder.errors import UserError
from autograder.paths import CONTENT, HIDDEN_CHECKS, OWN_CHECKS, lesson_names

SOURCE = """\
# %% [markdown]
# # TITLE
#
# Which axis does `dim` name?

# %% setup=true
import torch

# %% [markdown] exercise="row_sums" points=3 minutes=2 difficulty="easy" core=true
# Return a tensor with the sum of each row of the matrix `x`. A matrix may have just one row.


# %% answer="row_sums"
def row_sums(x: torch.Tensor) -> torch.Tensor:
    ### BEGIN SOLUTION
    return x.sum(dim=1)
    ### END SOLUTION


# %% scoreboard=true
"""
CHECKS = """\
from autograder.checking import expect_close, new_exercise

row_sums = new_exercise("row_sums", hints=["Which axis should disappear?", "`sum` takes a `dim`."])


@row_sums.case("each row is summed")
def sums_rows(answer, draw):
    x = draw.normal(draw.batch(), draw.size())
    expect_close(answer(x), x @ x.new_ones(x.shape[1]))
"""
HIDDEN = """\
from autograder.checking import but, expect_close
from checks import row_sums

row_sums.mistake(
    "wrong-axis", "You summed the columns.", "`dim` names the axis that disappears.", but({"dim=1": "dim=0"})
)


@row_sums.case("a single row keeps its axis")
def one_row(answer, draw):
    x = draw.normal(1, draw.size())
    expect_close(answer(x), x.sum().reshape(1))
"""


def new_lesson(root: Path, lesson: str) -> list[str]:
    """Returns what to tell the author."""
    folder = root / "solutions" / lesson
    if not lesson_names(root / "solutions"):
        raise UserError(f"{root} is not a course from `gradschool init`. Go to one, or make one first.")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}", lesson):
        raise UserError(f"{lesson!r} cannot name a lesson. Use letters, digits, _ and -, as in 20_attention.")
    if folder.exists() or (root / "notebooks" / lesson).exists() or lesson in lesson_names(CONTENT / "solutions"):
        raise UserError(f"There is already a lesson {lesson}, and nothing was changed. Choose another name.")
    number, words = re.fullmatch(r"(?:0*(\d+)[_-])?(.*)", lesson).groups()  # type: ignore[union-attr]
    title = (f"{number}. " if number else "") + re.sub("[_-]", " ", words).capitalize()
    folder.mkdir()
    for name, text in ((f"{lesson}.py", SOURCE.replace("TITLE", title)), (OWN_CHECKS, CHECKS), (HIDDEN_CHECKS, HIDDEN)):
        (folder / name).write_text(text, encoding="utf-8")
    return [
        f"Wrote three files in solutions/{lesson}/:",
        f"  {lesson}.py: the text and the solution",
        f"  {OWN_CHECKS}: the cases that students run and can read",
        f"  {HIDDEN_CHECKS}: the mistakes, and the cases that only grading has",
        f"Edit them, then run `gradschool prove {lesson}` and `gradschool build {lesson}`.",
    ]
