"""Scores a single notebook with no course."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autograder.checking.devices import grading_device
from autograder.checking.keys import answer_name, id_in, test_cell_id
from autograder.errors import UserError
from autograder.grading.executor import LocalExecutor
from autograder.grading.finding import Found, lesson_of
from autograder.grading.job import Files, Settings
from autograder.grading.master import Master, MasterCell, load_master, usual_test
from autograder.grading.matching import count_answers
from autograder.grading.reading import Cell, Notebook, read_notebook
from autograder.grading.result import Result
from autograder.grading.scoring import score
from autograder.grading.submission import prepare
from autograder.paths import NOTEBOOKS, OWN_CHECKS, SIGNATURES, SOLUTIONS, lesson_names, mentions


def built_in_master(lesson: str) -> Master:
    return load_master(SOLUTIONS / lesson, NOTEBOOKS / lesson, lesson)


def identify(notebook: Notebook, folder: Path) -> Master:
    """The lesson to score against. An instructor's own checks are looked for in `folder`."""
    lessons, named = lesson_names(SOLUTIONS, ".ipynb"), lesson_of(notebook)
    if notebook.points and named == notebook.lesson != "":
        ours = built_in_master(named) if named in lessons else Master(named, [], {}, {})
        return _as_handed_out(ours, notebook, folder / OWN_CHECKS)
    if named in lessons:
        return built_in_master(named)
    if not named:
        # No test cell and no metadata is left, but the answers have the lesson's names.
        best = max(map(built_in_master, lessons), key=lambda master: count_answers(master, notebook.cells))
        if count_answers(best, notebook.cells) > 1 or notebook.name.startswith(best.lesson):
            return best
    cause = f"belongs to {named!r}, which is not one of our lessons" if named else "is not a gradschool lesson"
    raise UserError(f"{notebook.name} {cause}. The lessons are: {', '.join(lessons)}. `gradschool start` copies them.")


def _as_handed_out(ours: Master, notebook: Notebook, checks: Path) -> Master:
    """An instructor may have left exercises out, changed points or added exercises. The notebook lists them."""
    points = {f"{ours.lesson}/{exercise}": value for exercise, value in notebook.points.items()}
    names = set(map(answer_name, notebook.points))

    def test(key: str) -> MasterCell:
        grade_id = test_cell_id(id_in(key))
        visible, source = usual_test(key)
        metadata = {"nbgrader": {"grade": True, "points": points.pop(key)}}
        return MasterCell("test", Cell("code", visible, grade_id, grade_id), source, metadata, key)

    kept = [
        cell for cell in ours.cells if cell.check in points or cell.defines in names or not (cell.check or cell.defines)
    ]
    cells = [test(cell.check) if cell.check else cell for cell in kept]
    if not points and not any(mentions(checks, name) for name in names):
        return replace(ours, cells=cells)
    if not checks.is_file():
        raise UserError(f"{notebook.name} has an instructor's own exercises. Put their {OWN_CHECKS} in its folder.")
    for key in list(points):
        if (name := answer_name(id_in(key))) not in {cell.defines for cell in cells}:
            starter = f"def {name}(): raise NotImplementedError()"
            cells.append(MasterCell("answer", Cell("code", starter, name, name), starter, {}))
        cells.append(test(key))
    files: Files = {path.name: path for path in (checks, checks.with_name(SIGNATURES)) if path.is_file()}
    return replace(ours, cells=cells, files=files)


def check_notebook(path: Path) -> tuple[str, Result]:
    """Returns the lesson and the result. Raises UserError if the notebook cannot be scored."""
    notebook = read_notebook(path)
    master = identify(notebook, path.parent)
    submission = prepare([master], [Found(path, notebook)])
    if OWN_CHECKS in master.files:
        # Only the instructor has the lesson's true layout. Against our guess at it, sound cells would look moved.
        submission.parts[0].rebuilt.repairs.clear()
    settings = Settings(master.lesson, device=grading_device(), hidden=(str(path.parent.resolve()),))
    with closing(LocalExecutor(settings)) as executor:
        return master.lesson, score(submission, executor.submit(submission.job).result()).result
