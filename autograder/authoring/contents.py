"""The contents page, made from each lesson's title and first paragraph."""

from collections.abc import Sequence

from nbformat import NotebookNode, v4

from autograder.authoring.source import new_notebook
from autograder.cell_code import digest

_PAGE = """\
# gradschool: the mechanics of training neural networks

You have trained a first network, and now you have to debug one. Each lesson opens on a failure that you
can run, explains it, and then asks you to write the code that avoids it. Take the lessons in order.

{lessons}

## Your progress

Your points and hints are kept from day to day. Run the next cell to see them, and where to go on."""

_HOW = """\
## How a lesson works

1. Run the cells from the top with **Shift+Enter**. Where it says **Predict**, decide what the next cell
   will print before you run it.
2. In an exercise, replace `raise NotImplementedError()` with your code. Run that cell, then the test cell
   below it.
3. The test cell says what is wrong. If it recognises your mistake, it names it.
4. If you are stuck, run the `autograder.hint(...)` line that the test cell shows. Each call gives one more hint.
   After the last one, `autograder.solution(...)` shows a worked solution.

Do the **core** exercises first. The **stretch** exercises go deeper. Every exercise stands alone, so you
can skip any of them. The minutes above are for the core exercises and leave out the reading.

When your notebook is graded, the same checks also run on other inputs. An answer that does what the
exercise asks gets full marks. Before you hand it in, choose **Kernel → Restart Kernel and Run All Cells**
and read the scoreboard at the end."""


def _entry(lesson: NotebookNode) -> str:
    about = lesson.metadata.gradschool
    title, _, rest = lesson.cells[0].source.partition("\n\n")
    title = title.lstrip("# ").replace("`", "")  # As code, a part of the link would lose its colour.
    summary = rest.partition("\n\n")[0]
    core = [exercise for exercise in about.exercises if exercise["core"]]
    return (
        f"**[{title}]({about.lesson}/{about.lesson}.ipynb)** · {len(about.exercises)} exercises, "
        f"{len(core)} of them core ({sum(exercise['minutes'] for exercise in core)} minutes)<br>\n{summary}"
    )


def contents_page(lessons: Sequence[NotebookNode]) -> NotebookNode:
    cells = [
        v4.new_markdown_cell(_PAGE.format(lessons="\n\n".join(map(_entry, lessons)))),
        v4.new_code_cell("import autograder\n\nautograder.progress()"),
        v4.new_markdown_cell(_HOW),
    ]
    return new_notebook(cells, edition=digest("".join(cell.source for cell in cells))[:12])
