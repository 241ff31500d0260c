"""Where a learner stands in a lesson and in the course, and where to go on."""

from collections.abc import Callable, Mapping
from pathlib import Path

from autograder.cell_code import Definition, definitions
from autograder.checking.keys import answer_name
from autograder.display.scores import Course, LessonScore, ScoreRow
from autograder.learner.record import Latest, Record, read_record, record_path
from autograder.learner.saved import UNUSABLE, Saved, is_unusable, own_notebook, read_saved, saved_notebook
from autograder.paths import NOTEBOOKS, lesson_names

Defined = Mapping[str, Definition]


def _is_out_of_date(latest: Latest, notebook: Saved | None, in_kernel: Defined) -> bool:
    if any(name in in_kernel and in_kernel[name].digest != digest for name, digest in latest.code.items()):
        return True
    # A file that has not been saved since the check says nothing: the answer may have been newer than the file.
    if notebook is None or notebook.modified == latest.saved:
        return False
    saved = {(name, one.digest) for source in notebook.code for name, one in definitions(source).items()}
    return not saved.issuperset(latest.code.items())


def score_rows(
    folder: Path, lesson: str, points: Mapping[str, float], record: Record, in_kernel: Defined
) -> list[ScoreRow]:
    notebook, rows = own_notebook(folder, lesson), []
    for exercise, worth in points.items():
        row = ScoreRow(exercise, worth, hints=record.hints.get(exercise, 0))
        if latest := record.results.get(exercise):
            row.status, row.summary = latest.status, latest.summary
            row.out_of_date = _is_out_of_date(latest, notebook, in_kernel)
        rows.append(row)
    return rows


def course_folder(folder: Path) -> Path:
    """The learner's whole folder, given that or one lesson's folder in it."""
    is_a_lesson = folder.name in lesson_names(NOTEBOOKS, ".ipynb") or (folder / f"{folder.name}.ipynb").is_file()
    return folder.parent if is_a_lesson else folder


def course_standing(root: Path, live: Callable[[Path, str], tuple[Record, Defined]] | None = None) -> Course:
    """`live` gives what a kernel knows of the lesson in a folder."""
    own = {
        path.stem
        for path in [*root.glob("*/*.ipynb"), *root.glob("*.ipynb")]
        if (notebook := read_saved(path)) and notebook.about.get("lesson") == path.stem
    }
    lessons, worked = [], {}
    for lesson in sorted({*lesson_names(NOTEBOOKS, ".ipynb"), *own}):
        folder = root / lesson if (root / lesson).is_dir() else root  # On Colab, all files are in one folder.
        if not (notebook := saved_notebook(folder, lesson)):
            continue
        record, in_kernel = live(folder, lesson) if live else (read_record(folder, lesson), {})
        rows = score_rows(folder, lesson, notebook.points, record, in_kernel)
        core = {exercise["name"] for exercise in notebook.about.get("exercises", []) if exercise["core"]}
        for row in rows:
            row.is_core = answer_name(row.exercise) in core
        problem = UNUSABLE if is_unusable(folder / f"{lesson}.ipynb") else ""
        mine = own_notebook(folder, lesson)
        lessons.append(LessonScore(lesson, notebook.title, rows, mine.path if mine else None, problem))
        if (path := record_path(folder, lesson)).is_file():
            worked[len(lessons) - 1] = path.stat().st_mtime_ns
    # From the lesson of last time, so that a lesson which was skipped does not stay in the way.
    start = max(worked, key=worked.__getitem__, default=0)
    unsolved = [(one, row) for one in lessons[start:] + lessons[:start] for row in one.rows if not row.is_passed]
    return Course(lessons, next(iter(sorted(unsolved, key=lambda pair: not pair[1].is_core)), None))
