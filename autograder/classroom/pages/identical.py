"""Finds answers that are the same, and too long and too rare for that to be chance."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from autograder.classroom.marks import Mark
from autograder.classroom.pages import outline
from autograder.classroom.pages.answers import Work, answer_to, read_work
from autograder.grading.assignment import Assignment
from autograder.grading.code import analyse
from autograder.grading.course import Course

# Beyond what was given. Code is counted in names, numbers and signs, and text in words.
LEAST_CODE, LEAST_WORDS = 50, 15


@dataclass(frozen=True)
class Identical:
    """`answers` says for each what these students have in common."""

    marks: list[Mark]
    answers: list[str]


def _length(text: str, is_code: bool) -> int:
    return len(re.findall(r"\w+|[^\w\s]", re.sub(r"#.*", "", text)) if is_code else text.split())


def _form(text: str, is_code: bool) -> str:
    return analyse(text).shape if is_code else " ".join(text.casefold().split())


def identical_answers(course: Course, assignment: Assignment, marks: list[Mark]) -> list[Identical]:
    questions = [question for question in outline.questions(assignment) if question.answers]
    cells = {master.key(cell): cell for master in assignment.masters for cell in master.cells}
    given: dict[str, dict[tuple[str, int], list[str]]] = {question.name: defaultdict(list) for question in questions}
    for mark in marks:
        work: dict[str, Work] = {}
        for master in assignment.masters:
            with suppress(OSError, ValueError, KeyError):
                work |= read_work(course.autograded(mark.student.id, mark.lesson) / master.file, master)[0]
        for question in questions:
            if written := answer_to(question, mark, work).work:
                text, is_code = "\n".join(one.source for one in written), written[0].is_code
                starter = "\n".join(cells[key].blank.source for key in question.answers) if is_code else ""
                is_long = _length(text, is_code) - _length(starter, is_code) >= (LEAST_CODE if is_code else LEAST_WORDS)
                given[question.name][_form(text, is_code), is_long].append(mark.student.id)
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for question in questions:
        solution = "\n".join(cells[key].source for key in question.answers)
        ours = _form(solution, cells[question.answers[0]].blank.kind == "code")
        for students, form, total in _rare(given[question.name]):
            also = ", and the same as the solution" if form == ours else ""
            groups[students].append(f"`{question.name}` ({len(students)} of {total} answers{also})")
    by_id = {mark.student.id: mark for mark in marks}
    found = [Identical([by_id[student] for student in students], answers) for students, answers in groups.items()]
    return sorted(found, key=lambda group: -len(group.answers))


def _rare(by_form: dict[tuple[str, int], list[str]]) -> Iterator[tuple[tuple[str, ...], str, int]]:
    """What more than a fifth of a class writes is the usual way, or came from the lecture."""
    total = sum(map(len, by_form.values()))
    for (form, is_long), students in by_form.items():
        if is_long and 2 <= len(students) <= max(min(3, total - 1), 2, total / 5):
            yield tuple(students), form, total
