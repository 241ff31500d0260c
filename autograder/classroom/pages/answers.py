"""One student's answers, as that student may see them: nothing of a hidden test or of the solution is left."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autograder.checking.verdict import Verdict
from autograder.classroom.marks import Mark
from autograder.classroom.pages.outline import Question
from autograder.display import text
from autograder.display.student_text import Images
from autograder.grading.master import Master, cell_key
from autograder.grading.privacy import for_student


@dataclass(frozen=True)
class Work:
    is_code: bool
    source: str
    images: Images


@dataclass(frozen=True)
class Answer:
    """`score` is None while the answer awaits a manual mark. `work` is what the points were given for."""

    name: str
    section: str
    score: float | None
    max_score: float
    by_hand: bool
    untouched: bool
    verdicts: list[Verdict]
    work: list[Work]
    not_counted: list[Work]
    comment: str

    @property
    def is_full(self) -> bool:
        if not self.max_score and not self.verdicts:
            return not self.untouched
        if not self.max_score:  # An exercise that does not count can still be wrong.
            return all(verdict.status == "passed" for verdict in self.verdicts)
        return self.score is not None and self.score >= self.max_score

    @property
    def status(self) -> str:
        if self.is_full or self.score:
            return "passed" if self.is_full else "partial"
        return "not_attempted" if self.untouched or self.score is None else "failed"

    @property
    def summary(self) -> str:
        if self.score is None:
            return "Not marked yet."
        if self.by_hand:
            return "Marked by your instructor."
        if not (self.max_score or self.verdicts or self.untouched):
            return "This answer has no points."
        if self.is_full or self.untouched:
            return "Passed." if self.is_full else "Not attempted."
        failed = [verdict for verdict in self.verdicts if verdict.status == "failed"]
        named = [verdict.mistake.headline for verdict in failed if verdict.mistake]
        otherwise = "Partly right." if self.score else "Not passed."
        return next(iter(named or [f"{text.outcome(one).capitalize()}." for one in failed if one.cases]), otherwise)


def read_work(path: Path, master: Master) -> tuple[dict[str, Work], list[Work]]:
    """The answer cells of an autograded notebook by their key, and the cells that the student added."""
    cells = json.loads(path.read_bytes())["cells"]
    answers, own = {}, []
    for cell in cells:
        grading, ours = cell["metadata"].get("nbgrader", {}), cell["metadata"].get("gradschool", {})
        source = ours.get("typed", "".join(cell["source"]))
        work = Work(cell["cell_type"] == "code", source, cell.get("attachments", {}))
        if grading.get("solution"):
            answers[cell_key(master.lesson, path.stem, grading["grade_id"])] = work
        elif ours.get("own") and not grading:
            own.append(work)
    return answers, own


def answer_to(question: Question, mark: Mark, work: Mapping[str, Work] | None = None, comment: str = "") -> Answer:
    results = {test.grade_id: test for test in mark.result.tests} if mark.result else {}
    tests = [(results[key], cell) for key, cell in question.graded.items() if key in results]
    verdicts = [for_student(test, cell) for test, cell in tests]
    judged = dict.fromkeys(code for test, _ in tests if test.verdict.status != "not_attempted" for code in test.judged)
    points = [mark.points.get(key) for key in question.graded]
    worked = [key for key in question.answers if not (mark.result and key in mark.result.unanswered)]
    left_alone = bool(question.answers) and not worked
    untouched = (left_alone and not judged) or (
        bool(verdicts) and all(one.status == "not_attempted" for one in verdicts)
    )
    in_its_cell = [work[key] for key in worked if work and key in work]
    counted = [Work(True, code, {}) for code in judged] or in_its_cell
    return Answer(
        question.name,
        question.section,
        None if None in points else sum(point or 0.0 for point in points),
        sum(cell.points or 0.0 for cell in question.graded.values()),
        any(key in mark.by_hand for key in question.graded),
        untouched and not any(points),
        verdicts,
        counted,
        [one for one in in_its_cell if one not in counted],
        comment,
    )
