"""Builds the notebooks from their sources, or finds those that are out of date."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from traitlets.config import Config

from autograder.authoring import rules, signatures
from autograder.authoring.contents import contents_page
from autograder.authoring.release import release, without_gradebook
from autograder.authoring.source import read_lesson
from autograder.authoring.strays import insist_on_no_strays
from autograder.errors import UserError
from autograder.paths import CONTENTS_PAGE, OWN_CHECKS, lesson_folders, same_checks


def _source(folder: Path) -> NotebookNode:
    notebook = read_lesson(folder / f"{folder.name}.py")
    markers = (rules.markers_are_spelt_right, rules.markers_come_in_pairs, rules.hidden_tests_are_in_test_cells)
    for rule in (*markers, rules.every_exercise_has_an_answer):
        _insist(folder, rule(notebook))
    return notebook


def _insist(folder: Path, problems: Iterable[str]) -> None:
    if lines := [f"{folder.name}: {problem}" for problem in problems]:
        raise UserError("\n".join(lines))


def _execute(notebook: NotebookNode, folder: Path) -> None:
    metadata = nbformat.from_dict(dict(notebook.metadata))
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.extra_arguments = ["--log-level=ERROR"]
    try:
        client.execute(cwd=str(folder))
    except CellExecutionError as error:
        # Execution stops at the error, so it is in the last cell that has one.
        failed = [cell for cell in notebook.cells if any("ename" in output for output in cell.get("outputs", []))][-1]
        problem = f"{rules.name_of(failed)} raised {error.ename}: {error.evalue}"
        raise UserError(f"{folder.name}: the solution notebook does not run, because {problem}") from error
    notebook.metadata = metadata  # The kernel adds its Python version, which differs between machines.


def _trial_release(solution: NotebookNode, lesson: str, config: Config | None = None) -> NotebookNode:
    """The student notebook, made in a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "solutions", lesson)
        folder.mkdir(parents=True)
        nbformat.write(solution, folder / f"{lesson}.ipynb")
        return _read(release(Path(scratch), lesson, without_gradebook(Path(scratch), config)))


def build_lesson(folder: Path, config: Config | None = None) -> None:
    """`config` is a course's nbgrader configuration. A checkout has none, and no gradebook."""
    insist_on_no_strays(folder, (config or without_gradebook(folder.parents[1])).CourseDirectory.ignore)
    solution = _source(folder)
    # A trial comes before the first write: nbgrader deletes the student notebook before it makes the new one.
    _insist(folder, rules.nothing_is_given_away(_trial_release(solution, folder.name), solution))
    _execute(solution, folder)
    _insist(folder, rules.every_cell_ran_cleanly(solution))
    signatures.renew(folder)
    nbformat.write(solution, folder / f"{folder.name}.ipynb")
    # The trial had no outputs to clear, and none of the course's own settings.
    student = _read(release(folder.parents[1], folder.name, config))
    _insist(folder, rules.nothing_is_given_away(student, solution))


def _contents(root: Path) -> NotebookNode:
    return contents_page([read_lesson(folder / f"{folder.name}.py") for folder in lesson_folders(root)])


def build_contents(root: Path) -> None:
    nbformat.write(_contents(root), root / "notebooks" / CONTENTS_PAGE)


def _read(path: Path) -> NotebookNode:
    return nbformat.read(path, as_version=4)


def _differs(path: Path, wanted: NotebookNode) -> bool:
    def text(notebook: NotebookNode) -> object:
        return notebook.metadata, [(c.id, c.cell_type, c.source, c.metadata) for c in notebook.cells]

    return not path.is_file() or text(_read(path)) != text(wanted)


def find_drift(root: Path, lesson: str | None = None, config: Config | None = None) -> Iterator[str]:
    """Compares the stored notebooks with their sources. Nothing is executed, and nothing in `root` changes."""
    for folder in lesson_folders(root, lesson):
        name = Path(folder.name, f"{folder.name}.ipynb")
        solution = _source(folder)
        student = _trial_release(solution, folder.name, config)
        if not same_checks(folder, root / "notebooks" / folder.name):
            yield f"{Path('notebooks', folder.name, OWN_CHECKS)} is out of date. Run `gradschool build {folder.name}`."
        if stale := signatures.out_of_date(folder):
            yield f"{stale} is out of date. Run `gradschool build {folder.name}`."
        for kind, wanted in (("solutions", solution), ("notebooks", student)):
            path = root / kind / name
            if _differs(path, wanted):
                yield f"{kind / name} is out of date. Run `gradschool build {folder.name}`."
            if path.is_file():
                stored = _read(path)
                is_source = kind == "solutions"
                found = (
                    rules.every_cell_ran_cleanly(stored) if is_source else rules.nothing_is_given_away(stored, solution)
                )
                yield from (f"{kind / name}: {problem}" for problem in found)
    if _differs(root / "notebooks" / CONTENTS_PAGE, _contents(root)):
        yield f"notebooks/{CONTENTS_PAGE} is out of date. Run `gradschool build`."
