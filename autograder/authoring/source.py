"""Reads a lesson's source and adds what is the same in every lesson: headings, test cells and metadata.

The cell markers are described in docs/authors.md.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import jupytext
from nbformat import NotebookNode, from_dict, v4

from autograder.cell_code import text_id
from autograder.checking.keys import test_cell_id
from autograder.errors import UserError

FORMAT = 1
KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
_SET_UP = "# Set-up cell. Run it again whenever the kernel has restarted."
_EXERCISE_KEYS = {"exercise", "points", "minutes", "difficulty", "core"}
_MARKER_KEYS = _EXERCISE_KEYS | {
    "setup",
    "answer",
    "starter",
    "question",
    "test",
    "nbgrader",
    "scoreboard",
    "tags",
    "lines_to_next_cell",
}


def new_notebook(cells: list[NotebookNode], **about: Any) -> NotebookNode:
    """Gives each cell an id that stays the same from build to build."""
    seen: Counter[str] = Counter()
    for cell in cells:
        name = cell.metadata.get("nbgrader", {}).get("grade_id") or text_id(cell.source)
        seen[name] += 1
        cell.id = name if seen[name] == 1 else f"{name}-{seen[name]}"
    metadata = {
        "kernelspec": KERNEL,
        "language_info": {"name": "python"},
        "gradschool": {"format": FORMAT, **about},
    }
    return v4.new_notebook(cells=cells, metadata=from_dict(metadata))


def read_lesson(source: Path) -> NotebookNode:
    """The solution notebook, not yet executed."""
    written = jupytext.reads(source.read_text(encoding="utf-8-sig"), fmt="py:percent").cells
    starters = {cell.metadata.starter: cell.source for cell in written if "starter" in cell.metadata}
    plainly = {cell.metadata.test for cell in written if "test" in cell.metadata}
    exercises: dict[str, NotebookNode] = {}
    cells: list[NotebookNode] = []
    for cell in written:
        marker, cell.metadata = cell.metadata, from_dict({})
        _check_marker(marker, cell.cell_type, exercises, source)
        if "tags" in marker:
            cell.metadata.tags = marker.tags
        if "exercise" in marker:
            exercises[marker.exercise] = marker
            cell.source = f"{_heading(len(exercises), marker)}\n\n{cell.source}"
        elif "setup" in marker:
            count = sum(other.metadata.get("gradschool", {}).get("setup", False) for other in cells)
            # So that running the set-up is all that `autograder.hint(...)` needs after a restart.
            cell.source = f"{_SET_UP}\n{cell.source}" + ("" if count else "\n\nimport autograder")
            _mark(cell, f"setup_{count + 1}", locked=True, ours={"setup": True})
        elif "answer" in marker:
            name = marker.answer
            _mark(cell, name, solution=True, ours={"starter": starters[name]} if name in starters else None)
            cells += [cell, *([] if name in plainly else _test_cells(source.stem, exercises[name]))]
            continue
        elif "question" in marker:
            _mark(cell, marker.question, solution=True, points=marker.get("points", 2))
        elif "test" in marker and marker.test in exercises:
            points = sum(_points_by_id(exercises[marker.test]).values())
            _mark(cell, test_cell_id(marker.test), locked=True, points=marker.get("points", points))
        elif "test" in marker:
            _mark(cell, marker.test, locked=True, points=marker.points)
        elif "nbgrader" in marker:
            flags = dict.fromkeys(("grade", "solution", "locked", "task"), False)
            cell.metadata.nbgrader = from_dict(flags | {"schema_version": 3} | marker.nbgrader)
        elif "scoreboard" in marker:
            cell.source = _scoreboard(source.stem, [one for name, one in exercises.items() if name not in plainly])
        if "starter" not in marker:
            cells.append(cell)
    exercises = {name: one for name, one in exercises.items() if name not in plainly}  # No scoreboard can follow these.
    summary = [{"name": name, "minutes": m.minutes, "core": m.core} for name, m in exercises.items()]
    return new_notebook(cells, lesson=source.stem, exercises=summary, points=_points(list(exercises.values())))


def _check_marker(marker: NotebookNode, kind: str, exercises: dict[str, NotebookNode], source: Path) -> None:
    if written := marker.get("incorrectly_encoded_metadata"):
        raise UserError(f'{source}: `{written}` cannot be read. Write values as in name="text", points=2 or core=true.')
    if unknown := set(marker) - _MARKER_KEYS:
        raise UserError(f"{source}: a `# %%` line has {sorted(unknown)}. docs/authors.md lists what it may have.")
    if "exercise" in marker and (missing := _EXERCISE_KEYS - set(marker)):
        raise UserError(f"{source}: the exercise {marker.exercise} also needs {sorted(missing)} in its `# %%` line.")
    if "exercise" in marker and kind != "markdown":
        raise UserError(f"{source}: the line of the exercise {marker.exercise} must start with `# %% [markdown]`.")
    points = marker.get("points", 0)
    for number in [*(points if isinstance(points, list) else [points]), marker.get("minutes", 0)]:
        if not isinstance(number, int | float) or number < 0:
            raise UserError(f"{source}: points and minutes must be numbers of 0 or more, not {number!r}.")
    if "test" in marker and (kind != "code" or not (marker.test in exercises or "points" in marker)):
        raise UserError(
            f"{source}: the test {marker.test} must be code, with points= or the name of an exercise above."
        )
    if "nbgrader" in marker and not (isinstance(marker.nbgrader, dict) and marker.nbgrader.get("grade_id")):
        raise UserError(f'{source}: write nbgrader={{"grade_id": "name", ...}}, as in a notebook\'s metadata.')
    if marker.get("exercise") in exercises:
        raise UserError(f"{source}: two exercises are called {marker.exercise}. Rename one.")
    if "answer" in marker and marker.answer not in exercises:
        raise UserError(f'{source}: put a cell with exercise="{marker.answer}" above the answer of that name.')


def _mark(
    cell: NotebookNode,
    grade_id: str,
    *,
    solution: bool = False,
    locked: bool = False,
    points: float | None = None,
    ours: dict | None = None,
) -> None:
    grading = {"grade": False} if points is None else {"grade": True, "points": points}
    common = {
        "grade_id": grade_id,
        "locked": locked,
        "schema_version": 3,
        "solution": solution,
        "task": False,
    }
    cell.metadata.nbgrader = from_dict(grading | common)
    if ours:
        cell.metadata.gradschool = from_dict(ours)


def _points_by_id(exercise: NotebookNode) -> dict[str, float]:
    if isinstance(exercise.points, list):
        return {f"{exercise.exercise}/{part}": points for part, points in enumerate(exercise.points, 1)}
    return {exercise.exercise: exercise.points}


def _heading(number: int, exercise: NotebookNode) -> str:
    points = sum(_points_by_id(exercise).values())
    return (
        f"### Exercise {number}: `{exercise.exercise}`\n\n"
        f"**{'Core' if exercise.core else 'Stretch'}** · {exercise.difficulty} · about {exercise.minutes} minutes"
        f" · {points:g} point{'' if points == 1 else 's'}"
    )


def _test_cells(lesson: str, exercise: NotebookNode) -> list[NotebookNode]:
    cells = []
    for exercise_id, points in _points_by_id(exercise).items():
        key = f"{lesson}/{exercise_id}"
        cell = v4.new_code_cell(
            f'import autograder\n\nautograder.check("{key}")\n'
            f'### BEGIN HIDDEN TESTS\nautograder.check("{key}", hidden=True)\n### END HIDDEN TESTS'
        )
        _mark(cell, test_cell_id(exercise_id), locked=True, points=points, ours={"check": key})
        cells.append(cell)
    return cells


def _points(exercises: list[NotebookNode]) -> dict[str, float]:
    return {name: value for exercise in exercises for name, value in _points_by_id(exercise).items()}


def _scoreboard(lesson: str, exercises: list[NotebookNode]) -> str:
    return f'import autograder\n\nautograder.scoreboard("{lesson}", points={json.dumps(_points(exercises), indent=4)})'
