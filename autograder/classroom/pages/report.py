"""`gradschool report`: how the class did, what it misunderstood, and who needs the instructor."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from autograder.checking.verdict import Verdict
from autograder.classroom.marks import Mark
from autograder.classroom.mirror import graded_marks
from autograder.classroom.pages import outline
from autograder.classroom.pages.answers import Answer, answer_to
from autograder.classroom.pages.identical import identical_answers
from autograder.display import pages, text
from autograder.files import write_atomically
from autograder.grading.assignment import load_assignment
from autograder.grading.course import REPORTS, Course
from autograder.grading.gradebook import find_lesson, open_gradebook
from autograder.times import show_time

_FAILURES_SHOWN = 8


@dataclass
class CommonFailure:
    """`exercises` and `sections` count the answers in which it was seen."""

    headline: str
    details: Counter[str] = field(default_factory=Counter)
    students: set[str] = field(default_factory=set)
    exercises: Counter[str] = field(default_factory=Counter)
    sections: Counter[str] = field(default_factory=Counter)

    @property
    def detail(self) -> str:
        return self.details.most_common(1)[0][0]

    @property
    def section(self) -> str:
        return self.sections.most_common(1)[0][0]


@dataclass(frozen=True)
class Group:
    title: str
    advice: str
    marks: list[Mark]
    with_notes: bool = False


def write_report(folder: Path, lesson: str) -> Path:
    course = Course(folder)
    assignment, path = load_assignment(course, lesson), course.root / REPORTS / f"{lesson}.html"
    tested = [question for question in outline.questions(assignment) if question.is_tested]
    with course.locked(), open_gradebook(course) as gradebook:
        marks, due = graded_marks(course, gradebook, lesson), find_lesson(gradebook, lesson).duedate
        scored = [mark for mark in marks if mark.score is not None]
        scores = [mark.score or 0.0 for mark in scored]
        answers = {one.name: {mark.student.id: answer_to(one, mark) for mark in scored} for one in tested}
        attention = _attention(marks)
        page = pages.render(
            "report.html",
            course=course.directory.course_id,
            lesson=lesson,
            title=outline.title(assignment),
            due=due and show_time(due, course.policy().zone),
            marks=marks,
            scored=scored,
            median=statistics.median(scores or [0]),
            mean=statistics.fmean(scores or [0]),
            unmarked=sum(mark.unmarked for mark in scored),
            histogram=_histogram(scores, marks[0].max_score),
            rates={
                name: Counter(one.status.replace("partial", "failed") for one in given.values())
                for name, given in answers.items()
            },
            failures=_common_failures(answers)[:_FAILURES_SHOWN],
            attention=attention,
            identical=identical_answers(course, assignment, scored),
            needing=len({mark.student.id for group in attention for mark in group.marks}),
        )
        write_atomically(path, page.encode(errors="replace"))
    return path


def _histogram(scores: list[float], max_score: float) -> list[int]:
    tenths = Counter(min(int(round(10 * score / (max_score or 1), 6)), 9) for score in scores)
    return [tenths[tenth] for tenth in range(10)]


def _common_failures(answers: dict[str, dict[str, Answer]]) -> list[CommonFailure]:
    """By the number of students. One who makes a mistake in three exercises has one thing to learn."""
    found: dict[str, CommonFailure] = {}
    for given in answers.values():
        for student, answer in given.items():
            failures = [_failure(answer.name, one) for one in answer.verdicts if one.status == "failed"]
            for key, (headline, detail) in {key: words for key, *words in failures}.items():
                common = found.setdefault(key, CommonFailure(headline))
                common.students.add(student)
                common.details[detail] += 1
                common.exercises[answer.name] += 1
                common.sections[answer.section] += 1
    return sorted(found.values(), key=lambda common: -len(common.students))


def _failure(name: str, verdict: Verdict) -> tuple[str, str, str]:
    """What groups it with others, a headline and a detail. With no name, it is known by the case that failed."""
    if mistake := verdict.mistake:
        return mistake.slug, mistake.headline, mistake.why
    case = verdict.shown_case
    headline = f"`{name}` fails the case “{case.title}”." if case else f"`{name}` does not pass its test."
    return headline, headline, f"For example: {text.message(verdict)}"


def _attention(marks: list[Mark]) -> list[Group]:
    def having(status: str) -> list[Mark]:
        return [mark for mark in marks if mark.status == status]

    # Before the penalty, and without the answers that await a mark: this list is about understanding.
    behind = [mark for mark in marks if mark.score is not None and 2 * mark.earned < mark.max_score - mark.awaited]
    groups = [
        Group(
            "To review",
            "They have a mark, with a doubt. Run `gradschool review`.",
            having("needs_review"),
            with_notes=True,
        ),
        Group("Unreadable", "They have no mark. Ask for the file again.", having("unreadable"), with_notes=True),
        Group("Not graded yet", "Run `gradschool grade`.", having("not_graded")),
        Group("No notebook", "They have no mark.", having("missing")),
        Group("Under half of the points marked so far", "They may want help.", sorted(behind, key=lambda m: m.earned)),
        Group("Time of submission unknown", "No penalty was taken.", [mark for mark in marks if mark.untimed]),
    ]
    return [group for group in groups if group.marks]
