"""Keeps this kernel's results and hints in the learner's record, or only in memory where no record belongs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autograder.cell_code import definitions, with_helpers
from autograder.checking.keys import answer_name, id_in, lesson_in
from autograder.checking.verdict import Verdict
from autograder.display import text
from autograder.display.output import show_note
from autograder.kernel import events
from autograder.learner.record import Latest, Record, read_record, write_record
from autograder.learner.saved import own_notebook
from autograder.learner.standing import Defined

_in_memory: dict[str, Record] = {}
_checked_here: set[str] = set()


def _is_kept(lesson: str) -> bool:
    """Not for a grader or a solved notebook, and not for a script that runs far from the lesson."""
    is_solved = events.folder.name == lesson and events.folder.parent.name == "solutions"
    return not (events.is_graded() or is_solved) and bool(events.shell() or own_notebook(events.folder, lesson))


def record_of(lesson: str) -> Record:
    if lesson not in _in_memory and _is_kept(lesson):
        return read_record(events.folder, lesson)  # Each time, since another kernel may have written it.
    return _in_memory.setdefault(lesson, Record())


@contextmanager
def changing(lesson: str) -> Iterator[Record]:
    yield (record := record_of(lesson))
    if lesson not in _in_memory:
        try:
            write_record(events.folder, lesson, record)
        except OSError as error:
            _in_memory[lesson] = record
            show_note(f"Your points and hints will be lost at the next restart. They cannot be saved: {error}")


def note_result(verdict: Verdict) -> None:
    lesson, exercise = lesson_in(verdict.key), id_in(verdict.key)
    notebook, defined = own_notebook(events.folder, lesson), events.history.defined
    if notebook and not events.shell():  # A script has no cells. The saved ones are the best guess at what it ran.
        defined = {name: one for source in notebook.code for name, one in definitions(source).items()}
    summary = verdict.mistake.headline if verdict.mistake else text.outcome(verdict)
    code = with_helpers(answer_name(exercise), defined)
    _checked_here.add(lesson)
    with changing(lesson) as record:
        record.results[exercise] = Latest(verdict.status, summary, code, notebook.modified if notebook else 0)


def live(folder: Path, lesson: str) -> tuple[Record, Defined]:
    """What this kernel has run says nothing about another lesson, which may use the same names."""
    if folder == events.folder:
        return record_of(lesson), events.history.defined if lesson in _checked_here or folder.name == lesson else {}
    return Record() if events.is_graded() else read_record(folder, lesson), {}
