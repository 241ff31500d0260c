"""A lesson as its reader sees it: a title, and questions that each belong to a section."""

import re
from dataclasses import dataclass, field

from autograder.grading.assignment import Assignment
from autograder.grading.master import Master, MasterCell


@dataclass
class Question:
    """`graded` are the cells that give its points: its tests, or the answer itself if a person marks it.

    They, and the cells of its `answers`, are known by their keys in the gradebook.
    """

    name: str
    section: str
    answers: list[str] = field(default_factory=list)
    graded: dict[str, MasterCell] = field(default_factory=dict)

    @property
    def is_tested(self) -> bool:
        return any(cell.role == "test" for cell in self.graded.values())


def _headings(cell: MasterCell, levels: str) -> list[str]:
    prose = re.sub(r"```.*?```", "", cell.blank.source, flags=re.DOTALL) if cell.role in ("fixed", "open") else ""
    return re.findall(rf"^#{{{levels}}} +(.+)", prose, re.MULTILINE) if cell.blank.kind == "markdown" else []


def title(assignment: Assignment) -> str:
    cells = assignment.masters[0].cells if len(assignment.masters) == 1 else []
    return next((heading for cell in cells for heading in _headings(cell, "1")), assignment.lesson)


def questions(assignment: Assignment) -> list[Question]:
    found = []
    for master in assignment.masters:
        for number, question in enumerate(_questions(master), start=1):
            if re.fullmatch(r"cell-[0-9a-f]{8,}", question.name):  # The id that nbgrader's editor makes up.
                question.name = f"question {number}"
            if len(assignment.masters) > 1:
                question.name = f"{master.name or master.lesson}: {question.name}"
            found.append(question)
    return found


def _questions(master: Master) -> list[Question]:
    """A test belongs to the answer that it is named after, or else to the answers above it."""
    found: list[Question] = []
    by_answer: dict[str, Question] = {}
    section = ""
    for cell in master.cells:
        section = [section, *_headings(cell, "2" if master.is_lesson else "1,3")][-1]
        question = by_answer.get(cell.checked_answer or re.sub(r"_test(_\d+)?$", "", cell.grade_id))
        if cell.role == "test":
            question = question or (found[-1] if found and not cell.check else None)
        elif cell.role in ("answer", "written") or cell.points is not None:
            goes_on = found and not (master.is_lesson or found[-1].graded or cell.points is not None)
            question = found[-1] if goes_on else None
        else:
            continue
        if question is None:
            found.append(question := Question(cell.grade_id, section))
        if cell.role in ("answer", "written"):
            by_answer[cell.grade_id] = question
            question.answers.append(master.key(cell))
        if cell.points is not None:
            question.graded[master.key(cell)] = cell
    return found
