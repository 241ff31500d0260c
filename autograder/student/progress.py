"""`gradschool progress`."""

import json
from pathlib import Path

from autograder.display.scores import Course, ScoreRow, course_text
from autograder.display.terminal import printable
from autograder.learner.standing import course_standing


def show_progress(folder: Path, *, as_json: bool = False) -> None:
    course = course_standing(folder)
    print(json.dumps(_as_object(course), indent=2) if as_json else printable(course_text(course)))


def _as_object(course: Course) -> dict[str, object]:
    lessons = [
        {"lesson": one.lesson, "score": one.score, "max_score": one.max_score, "exercises": list(map(_row, one.rows))}
        for one in course.lessons
    ]
    go_on = {"lesson": course.next[0].lesson, "exercise": course.next[1].exercise} if course.next else None
    return {"lessons": lessons, "next": go_on}


def _row(row: ScoreRow) -> dict[str, object]:
    return {
        "name": row.exercise,
        "score": row.earned,
        "max_score": row.points,
        "verdict": row.status,
        "out_of_date": row.out_of_date,
        "hints": row.hints,
    }
