"""Random sequences of what students and instructors do. The marks are also worked out here, from the events alone."""

import math
import random
import re
import shutil
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import pytest

from tests.classroom import (
    book,
    configure,
    enrol,
    exported,
    formgrader,
    gradschool,
    marks,
    nbgraders_export,
    press,
    shown_in_formgrader,
    toggle_flag,
    words,
)
from tests.notebooks import hand_in, save
from tests.plain import answer, graded, notebook_of, write_source, written

LESSON, STUDENTS = "ps", ["ada", "bo"]
RIGHT, WRONG = "def double(x): return 2 * x", "def double(x): return x"
KINDS = {"right": [RIGHT], "wrong": [WRONG], "twice": [WRONG, RIGHT], "cut": []}


def day(number):
    return datetime(2026, 2, 1) + timedelta(days=number)


def cells(points, *versions):
    test = graded("assert double(2) == 4", "double_test", points["double_test"])
    return [*(answer("double", version) for version in versions), test, written("why", points["why"])]


@dataclass
class Student:
    kind: str = ""
    time: datetime | None = None
    is_filed: bool = False
    is_new: bool = False
    graded: tuple | None = None  # The kind, the time and the test's points.
    has_entry: bool = False
    manual: dict = field(default_factory=dict)
    extra: float = 0
    until: datetime | None = None
    doubts: set = field(default_factory=set)
    accepted: set = field(default_factory=set)


class Week:
    def __init__(self, course, seed):
        self.course, self.choose = course, random.Random(seed)
        self.students = {name: Student() for name in STUDENTS}
        self.points, self.due = {"double_test": 6, "why": 4}, day(2)
        self.build()
        gradschool(course, "due", LESSON, f"{self.due} UTC")

    def build(self):
        write_source(self.course, LESSON, LESSON, *cells(self.points, RIGHT))
        press(self.course, "generate_assignment", lesson=LESSON)

    def rebuild(self, name, student):
        self.points[self.choose.choice(list(self.points))] = self.choose.choice([2, 4, 6])
        self.build()

    def submit(self, name, student):
        kind = self.choose.choice(["right", *KINDS])
        student.kind, student.time = kind, day(self.choose.uniform(0, 6)).replace(microsecond=0)
        student.is_filed, student.is_new = False, True
        notebook = notebook_of(f"# {student.time}", *cells(self.points, *KINDS[kind]))
        path = hand_in(self.course, name, str(notebook).encode() if kind == "cut" else notebook, LESSON)
        save(path.with_name("timestamp.txt"), f"{student.time} UTC".encode())

    def file_away(self, name, student):
        shutil.rmtree(self.course / "submitted" / name, ignore_errors=True)
        student.is_filed, student.is_new = True, False

    def grade(self, name, student):
        if student.kind and not student.is_filed and self.choose.random() < 0.5:
            press(self.course, "autograde", name, lesson=LESSON)
            chosen = [student]
        else:
            gradschool(self.course, "grade", LESSON, *self.choose.choice([[], ["--force"]]))
            chosen = self.students.values()
        for one in chosen:
            if one.is_new:
                one.doubts = {"copies"} if one.kind == "twice" else set()
                one.doubts |= {"earlier"} if one.manual or one.extra else set()
                one.graded, one.is_new, one.accepted = (one.kind, one.time, 0), False, set()
                one.has_entry |= one.kind != "cut"
            one.graded = one.graded and (*one.graded[:2], self.points["double_test"])

    def override(self, name, student):
        if student.has_entry:
            cell = self.choose.choice(list(self.points))
            student.manual[cell] = self.choose.choice([1, self.points[cell]])
            student.extra = self.choose.choice([0, 0.5])
            with book(self.course) as gradebook:
                for other in self.points:
                    row = gradebook.find_grade(other, LESSON, LESSON, name)
                    row.manual_score, row.extra_credit = student.manual.get(other), student.extra * (other == cell)
                gradebook.db.commit()

    def extend(self, name, student):
        student.until = self.due + timedelta(days=self.choose.randint(1, 3))
        gradschool(self.course, "due", LESSON, f"{student.until} UTC", "--student", name)

    def change_the_date(self, name, student):
        self.due = day(self.choose.choice([0, 2, 4, 365]))
        if self.choose.random() < 0.5:
            gradschool(self.course, "due", LESSON, f"{self.due} UTC")
        else:
            with formgrader(self.course).gradebook as gradebook:
                gradebook.update_or_create_assignment(LESSON, duedate=f"{self.due.isoformat()} +0000")

    def settle(self, name, student):
        if doubts := self.open_doubts(student):
            student.accepted |= doubts
            if self.choose.random() < 0.5:
                assert toggle_flag(self.course, name, LESSON)
            else:
                gradschool(self.course, "review", LESSON, "--accept", name)

    def too_high(self, student):
        return {(cell, given, self.points[cell]) for cell, given in student.manual.items() if given > self.points[cell]}

    def open_doubts(self, student):
        return (student.doubts | self.too_high(student)) - student.accepted

    def expected(self, student):
        """The score, and the points that an open doubt holds back."""
        kind, time, worth = student.graded or ("cut", None, None)
        if student.is_new or kind == "cut" or worth != self.points["double_test"]:
            return None, 0
        held = sum(given - worth for _, given, worth in self.too_high(student) - student.accepted)
        earned = sum(({"double_test": worth * (kind != "wrong")} | student.manual).values()) + student.extra - held
        late = max(math.ceil((time - max(self.due, student.until or self.due)) / timedelta(days=1)), 0)
        return round(max(earned - late * sum(self.points.values()) / 10, 0), 4), held

    def check(self):
        press(self.course, "generate_feedback", lesson=LESSON)
        shown, ours = shown_in_formgrader(self.course, LESSON), marks(self.course)
        theirs, for_lms = (
            nbgraders_export(self.course, LESSON),
            dict(row[::3] for row in exported(self.course, "moodle")),
        )
        gradschool(self.course, "report", LESSON)
        report, listed = words(self.course / f"reports/{LESSON}.html"), gradschool(self.course, "review", LESSON).stdout
        for name, student in self.students.items():
            (score, held), most = self.expected(student), sum(self.points.values())
            assert (f"{name}: " in listed) == bool(self.open_doubts(student))
            if student.has_entry:
                with book(self.course) as gradebook:
                    notebook = gradebook.find_submission_notebook(LESSON, LESSON, name)
                    assert {row.name: row.manual_score for row in notebook.grades if row.manual_score} == student.manual
                    assert notebook.flagged == bool(self.open_doubts(student))
            if score is None:
                assert (ours[name]["score"], for_lms[name], theirs[name]["score"] or "0.0") == ("", "", "0.0")
                assert student.is_filed or shown.get(name) is None
                continue
            assert float(ours[name]["score"]) == float(theirs[name]["score"]) == float(for_lms[name]) == score
            assert shown[name] == pytest.approx(score + held)
            assert f"{score:g} / {most}your mark" in words(self.course / f"feedback/{name}/{LESSON}/{LESSON}.html")
            assert re.search(rf"{name} ?(graded|needs review) [\d. ]*{score:g}( |$)", report)
            assert ours[name]["status"] == ("needs_review" if self.open_doubts(student) else "graded")
            assert score <= most + student.extra or self.too_high(student) & student.accepted


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))])
def test_all_totals_agree_and_nothing_is_lost(course, quick, seed):
    configure(course, "c.Grading.late_percent_per_day = 10")
    enrol(course, "username\n" + "\n".join(STUDENTS))
    week = Week(course, seed)
    for name, student in week.students.items():
        week.submit(name, student)
    week.grade("ada", week.students["ada"])
    steps = [week.submit, week.grade, week.grade, week.override, week.extend]
    steps += [week.change_the_date, week.rebuild, week.file_away, week.settle]
    for number in range(45):
        name = week.choose.choice(STUDENTS)
        step = week.choose.choice(steps)
        print(step.__name__, name)
        # A check also brings Formgrader up to date, so some steps follow each other with none between.
        if step == week.settle:
            week.check()
        step(name, week.students[name])
        if number % 3 == 2:
            week.check()
