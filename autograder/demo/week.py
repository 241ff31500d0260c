"""`make demo`: an instructor's week with a simulated class. No student wrote any of this work."""

import itertools
import json
import random
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

from autograder.classroom.collect import collect
from autograder.classroom.due import due
from autograder.classroom.export import export_to
from autograder.classroom.grade import grade
from autograder.classroom.new_course import make_course
from autograder.classroom.pages.feedback import write_feedback
from autograder.classroom.pages.report import write_report
from autograder.classroom.roster import import_roster
from autograder.demo.simulation import known_answers, mixed_answers, with_answers
from autograder.grading.assignment import load_assignment
from autograder.grading.course import CONFIG, Course
from autograder.grading.gradebook import open_gradebook
from autograder.lms.writers import as_csv

LESSON = "01_zero_grad"
_NAMES = (
    "Ada Amir Bao Bruno Chiara Dara Élodie Emeka Farah Goran Hana Ines Jonas Kavya Kofi "
    "Lena Mateo Mei Nadia Noor Olek Priya Quinn Rosa Sami Søren Tariq Uma Wei Zoë"
)
_DUE = datetime(2026, 1, 30, 23, 59)
_SETTINGS = """
c.CourseDirectory.course_id = "SIMULATED-CLASS"
c.Grading.timezone = "America/New_York"
c.Grading.late_percent_per_day = 10
"""


def _simulate_downloads(folder: Path, size: int) -> None:
    """Writes what Moodle would give: a gradebook export, a zip of submissions and a grading worksheet."""
    master = load_assignment(Course(folder), LESSON).masters[0]
    known, choose = known_answers(folder / "solutions" / LESSON / "answers.py"), random.Random(0)
    # Answers made of several helpers look like nobody's homework. They are used only where there is no other.
    plain = [one for one in known if one.source.count("def ") == 1 and f"def {one.exercise}(" in one.source]
    kinds = {(one.exercise, one.is_right) for one in plain} | {(one.exercise, True) for one in known}
    known = plain + [one for one in known if (one.exercise, one.is_right) not in kinds]
    roster = [("First name", "Last name", "ID number", "Email address")]
    worksheet = [("Identifier", "Full name", "Email address", "Last modified (submission)")]
    with zipfile.ZipFile(folder / "submissions.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, first in zip(range(1, size + 1), itertools.cycle(_NAMES.split()), strict=False):
            student, name = f"sim{number:02}", f"{first} Simulated"
            roster.append((first, "Simulated", student, f"{student}@example.edu"))
            if number == 11:  # Hands in nothing.
                continue
            time = _DUE + timedelta(hours=choose.uniform(1, 40) * (1 if number % 7 == 0 else -1))
            worksheet.append((f"Participant {900 + number}", name, roster[-1][-1], f"{time:%A, %d %B %Y, %I:%M %p}"))
            answers = mixed_answers(master, known, number)
            notebook = with_answers(folder / "notebooks" / LESSON / f"{LESSON}.ipynb", answers)
            if number % 9 == 3:  # Deletes a test cell.
                notebook["cells"] = [cell for cell in notebook["cells"] if cell["id"] != "train_step_test"]
            content = json.dumps(notebook)[: 2000 if number == 23 else None]  # One upload is cut short.
            archive.writestr(f"{name}_{900 + number}_assignsubmission_file/{LESSON}.ipynb", content)
    for name, rows in (("roster.csv", roster), ("worksheet.csv", worksheet)):
        (folder / name).write_text(as_csv(rows), encoding="utf-8", newline="")


def _simulate_marking(folder: Path) -> None:
    """Marks the written answers, as the instructor would in formgrader."""
    with open_gradebook(Course(folder)) as gradebook:
        for submission in gradebook.notebook_submissions(LESSON, LESSON):
            for written in (one for one in submission.grades if one.auto_score is None):
                written.manual_score, written.needs_manual_grade = written.max_score, False
                comment = gradebook.find_comment(written.name, LESSON, LESSON, submission.student.id)
                comment.manual_comment = "Simulated comment: yes, and weight decay is a good second example."
        gradebook.db.commit()


def _announce(command: str) -> None:
    print(f"\n$ gradschool {command}", flush=True)


def demo(folder: Path, size: int = 30) -> Path:
    """Works in a new folder, with a number after its name if `folder` is taken."""
    names = itertools.chain([folder], (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2)))
    folder = next(name for name in names if not name.exists()).resolve()
    print(f"Making a course in {folder} with {size} SIMULATED students. Their answers are our own.", flush=True)
    make_course(folder)
    with (folder / CONFIG).open("a", encoding="utf-8") as config:
        config.write(_SETTINGS)
    _simulate_downloads(folder, size)
    _announce("roster roster.csv")
    import_roster(folder, folder / "roster.csv")
    _announce(f'due {LESSON} "{_DUE}"')
    due(folder, LESSON, str(_DUE))
    _announce(f'due {LESSON} "{_DUE + timedelta(weeks=1)}" --student sim07')
    due(folder, LESSON, str(_DUE + timedelta(weeks=1)), "sim07")
    _announce(f"collect {LESSON} submissions.zip --worksheet worksheet.csv")
    collect(folder, LESSON, folder / "submissions.zip", folder / "worksheet.csv")
    _announce(f"grade {LESSON}")
    grade(folder, LESSON)
    _simulate_marking(folder)
    _announce(f"feedback {LESSON}")
    write_feedback(folder, LESSON)
    _announce(f"report {LESSON}")
    report = write_report(folder, LESSON)
    print(f"Wrote {report}")
    _announce("export --format moodle --to marks.csv")
    export_to(folder / "marks.csv", folder, "moodle")
    print("\nOpen these in a browser:")
    for path in (report, Course(folder).feedback("sim03", LESSON) / f"{LESSON}.html"):
        print(f"  {path.as_uri()}")
    print(f"The marks for upload are in {folder / 'marks.csv'}.")
    return folder
