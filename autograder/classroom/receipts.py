"""What `gradschool collect` remembers about a submission."""

import re
from dataclasses import dataclass, field
from datetime import datetime

from nbgrader import api

from autograder.grading.gradebook import Records
from autograder.lms.layouts import Layout


@dataclass(frozen=True)
class Receipt:
    """The first five are the parcel's. `digest` is of its files, and `problems` say which were left out.

    `attachments` gives Canvas's file id for each ending.
    """

    layout: Layout
    who: str
    lms_id: str
    version: str
    late: bool
    digest: str
    time: datetime | None = None
    problems: list[str] = field(default_factory=list)
    attachments: dict[str, str] = field(default_factory=dict)


def may_hold_work(text: str) -> bool:
    """Whether `text` names a notebook or a zip."""
    return bool(re.search(r"\.(ipynb|zip)\b", text, re.IGNORECASE))


def receipts(gradebook: api.Gradebook, lesson: str) -> Records[Receipt]:
    return Records(gradebook.db, "receipt", Receipt, lesson)
