"""A lesson as its reader sees it: a title, and questions that each belong to a section."""

import re
from dataclasses import dataclass, field

from autograder.grading.master import Master, MasterCell


@dataclass
class Question:
    """`graded` are the cells that give its points: its tests, or the answer itself if a person marks it."""

    name: str
    section: str
    graded: list[MasterCell] = field(default_factory=list)

    @property
    def is_tested(self) -> bool:
        return any(cell.role == "test" for cell in self.graded)


def _headings(cell: MasterCell, level: int) -> list[str]:
    prose = re.sub(r"```.*?```", "", cell.blank.source, flags=re.DOTALL) if cell.role == "fixed" else ""
    return re.findall(rf"^{'#' * level} +(.+)", prose, re.MULTILINE) if cell.blank.kind == "markdown" else []


def title(master: Master) -> str:
    return next((heading for cell in master.cells for heading in _headings(cell, 1)), master.lesson)


def questions(master: Master) -> list[Question]:
    found: dict[str, Question] = {}
    section = ""
    for cell in master.cells:
        section = [section, *_headings(cell, 2)][-1]
        if cell.role in ("answer", "written"):
            found[cell.grade_id] = Question(cell.grade_id, section)
        if cell.points is not None:
            name = cell.checked_answer or re.sub(r"_test(_\d+)?$", "", cell.grade_id)
            name = name if name in found and cell.role == "test" else cell.grade_id
            found.setdefault(name, Question(name, section)).graded.append(cell)
    return list(found.values())
