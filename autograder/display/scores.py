"""A learner's scores in a lesson and in the course, as plain data and as text. The HTML uses the same words."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autograder.display.text import MARKS, exercise_title


@dataclass
class ScoreRow:
    """`status` is None until the exercise's test cell has run."""

    exercise: str
    points: float
    status: str | None = None
    summary: str = "test cell not run yet"
    out_of_date: bool = False
    hints: int = 0
    is_core: bool = True

    @property
    def name(self) -> str:
        return exercise_title(self.exercise)

    @property
    def is_passed(self) -> bool:
        return self.status == "passed" and not self.out_of_date

    @property
    def earned(self) -> float:
        return self.points if self.is_passed else 0

    @property
    def mark(self) -> str:
        return "↻" if self.out_of_date else MARKS.get(self.status or "", MARKS["not_attempted"])

    @property
    def state(self) -> str:
        state = "out of date: the answer has changed, so run its test cell again" if self.out_of_date else self.summary
        return state + (f" ({self.hints} hint{'s' if self.hints > 1 else ''} taken)" if self.hints else "")


@dataclass(frozen=True)
class LessonScore:
    """`notebook` is None if the learner's folder lacks the lesson."""

    lesson: str
    title: str
    rows: list[ScoreRow]
    notebook: Path | None
    problem: str = ""

    @property
    def score(self) -> float:
        return sum(row.earned for row in self.rows)

    @property
    def max_score(self) -> float:
        return sum(row.points for row in self.rows)

    @property
    def state(self) -> str:
        left = [row for row in self.rows if not row.is_passed]
        core, old = sum(row.is_core for row in left), sum(row.out_of_date for row in left)
        if self.problem:
            return self.problem
        if not any(row.status or row.hints for row in self.rows):
            return "not started"
        state = "done" if not left else f"core tests to pass: {core}" if core else "core exercises done"
        return state + (f"; out of date: {old}" if old else "")


@dataclass(frozen=True)
class Course:
    """`next` is the exercise to go on with, or None when all pass."""

    lessons: list[LessonScore]
    next: tuple[LessonScore, ScoreRow] | None

    @property
    def heading(self) -> str:
        return score_heading("The whole course", [row for lesson in self.lessons for row in lesson.rows])


def score_heading(title: str, rows: Sequence[ScoreRow]) -> str:
    return f"{title} · {sum(row.earned for row in rows):g} of {sum(row.points for row in rows):g} points"


def scoreboard_text(lesson: str, rows: Sequence[ScoreRow]) -> str:
    width = max((len(row.name) for row in rows), default=0)
    lines = [f"  {row.mark} {row.name:<{width}}  {row.earned:g}/{row.points:g}  {row.state}" for row in rows]
    return "\n".join([score_heading(lesson, rows), *lines])


def course_text(course: Course) -> str:
    width = max((len(one.lesson) for one in course.lessons), default=0)
    lines = [f"  {one.lesson:<{width}}  {one.score:>3g}/{one.max_score:<3g}  {one.state}" for one in course.lessons]
    go_on = f"Go on with {course.next[1].name} in {course.next[0].lesson}." if course.next else "Every exercise passes."
    return "\n".join([course.heading, *lines, go_on])
