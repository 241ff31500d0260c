"""`gradschool collect`: from an LMS's download to submitted/<student>/<lesson>/."""

import hashlib
import itertools
import posixpath
import re
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, tzinfo
from pathlib import Path

from autograder.classroom.receipts import Receipt, may_hold_work, receipts
from autograder.classroom.students import read_students
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.assignment import Assignment, load_assignment
from autograder.grading.course import REPLACED, Course
from autograder.grading.finding import SECRET, find_notebooks, submitted_files
from autograder.grading.gradebook import open_gradebook
from autograder.lms.archive import open_archive, unpack
from autograder.lms.gradescope_export import gradescope_parcels
from autograder.lms.layouts import Parcel, sort_into_parcels
from autograder.lms.people import Directory
from autograder.lms.senders import match_senders
from autograder.lms.worksheet import Worksheet, read_worksheet
from autograder.times import TIMESTAMP, parse_time, timestamp_bytes

Files = dict[str, bytes]


def collect(
    folder: Path, lesson: str, archive: Path, worksheet: Path | None = None, encoding: str | None = None
) -> bool:
    """Returns whether every file was matched and read."""
    course = Course(folder)
    assignment, zone = load_assignment(course, lesson), course.policy().zone
    given, submitted = archive.resolve(), (course.root / course.directory.submitted_directory).resolve()
    if given.is_dir() and (submitted.is_relative_to(given) or given.is_relative_to(submitted)):
        raise UserError(f"{archive} overlaps the course's own {submitted.name}/. Name the download, or its folder.")
    with course.locked(), open_gradebook(course) as gradebook, open_archive(archive) as entries:
        directory = Directory(read_students(gradebook).values())
        if not directory.students:
            raise UserError("This course has no students yet. Run `gradschool roster FILE` first.")
        if not entries:
            raise UserError(f"{archive} holds no files. Download the submissions again.")
        sheet = read_worksheet(worksheet, directory, zone, encoding) if worksheet else Worksheet()
        notebooks = [Path(master.file).stem for master in assignment.masters]
        parcels = gradescope_parcels(entries) or sort_into_parcels(entries, lesson, directory, notebooks)
        matched, problems = match_senders(parcels, directory, sheet)
        book, notes = receipts(gradebook, lesson), list(sheet.notes)
        earlier, outcomes = book.read(), Counter[str]()
        for student, parcels in sorted(matched.items()):
            parcel = _one_parcel(parcels)
            files, receipt = _open(parcel, sheet.times.get(student) or _attempt_time(parcel, zone))
            problems += [f"{student}: {problem}" for problem in receipt.problems]
            try:
                outcome, receipt = _store(course, assignment, student, files, receipt, earlier.get(student))
            except (OSError, UserError) as error:
                problems.append(f"{student}: nothing was collected. {error}")
                continue
            if outcome != "older":
                book.write(student, receipt)
                gradebook.db.commit()
            outcomes[outcome] += 1
            notes += _notes(student, lesson, outcome, parcel, len(parcels))

    layouts = sorted({parcels[0].layout for parcels in matched.values()})
    if "blackboard" in layouts and not zone:
        notes.append("Blackboard's times name no zone. To use them, set c.Grading.timezone and collect again.")
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("new", "replaced", "unchanged"))
    print(f"{lesson} ({', '.join(layouts) or 'no known'} layout): {counts}.")
    if absent := [one for one in sorted(directory.students) if not course.submitted(one, lesson).is_dir()]:
        notes.append(f"Nothing from: {', '.join(absent)}.")
    for line in [*notes, *(["Not collected:"] if problems else []), *(f"  {problem}" for problem in problems)]:
        print(printable(line))
    return not problems


def _notes(student: str, lesson: str, outcome: str, parcel: Parcel, count: int) -> list[str]:
    notes = {
        "replaced": [f"{student}: new work. The earlier work is in {REPLACED}/{student}/{lesson}/."],
        "older": [f"{student}: the work in this archive is older than what was collected, which was kept."],
    }.get(outcome, [])
    if parcel.layout == "blackboard" and count > 1:
        notes.append(f"{student}: of {count} attempts, that of {parcel.version} counts.")
    return notes


def _one_parcel(parcels: list[Parcel]) -> Parcel:
    """Of Blackboard's attempts, the last that holds a notebook. Otherwise everything that the student sent."""
    if parcels[0].layout == "blackboard":
        return max(parcels, key=lambda one: (any(may_hold_work(entry.path) for entry in one.entries), one.version))
    newest = sorted(parcels, key=lambda one: int(one.version or 0), reverse=True)
    return replace(newest[0], entries=[entry for parcel in newest for entry in parcel.entries])


def _attempt_time(parcel: Parcel, zone: tzinfo | None) -> datetime | None:
    if parcel.time:
        with suppress(UserError):
            return parse_time(parcel.time, UTC, earliest=True)
    if parcel.layout == "blackboard" and zone:
        with suppress(UserError):
            return parse_time(f"{parcel.version[:10]} {parcel.version[11:].replace('-', ':')}", zone, earliest=True)
    return None


def _open(parcel: Parcel, time: datetime | None) -> tuple[Files, Receipt]:
    unpacked, problems = unpack(parcel.entries)
    # nbgrader trusts these two files, so a student must not supply them. A plain folder is the instructor's own.
    taken = {SECRET, *([TIMESTAMP] if time or parcel.layout != "plain" else [])}
    files: Files = {}
    for parts, content in unpacked:
        *folders, name = map(_safe_name, parts)
        while (path := "/".join([*folders, name])).casefold() in taken:
            name = f"other-{name}"
        taken.add(path.casefold())
        files[path] = content
    return files, Receipt(
        parcel.layout,
        parcel.who,
        parcel.lms_id,
        parcel.version,
        parcel.late,
        _digest(files),
        time,
        problems,
        parcel.attachments,
    )


def _safe_name(name: str) -> str:
    """One that every file system takes, and that the grader does not pass over as hidden."""
    name = re.sub(r'[\x00-\x1f\x7f\\<>:"|?*]|^\.', "_", name)
    return name.encode()[-150:].decode(errors="ignore")


def _digest(files: Files) -> str:
    return hashlib.sha256(repr(sorted((n, hashlib.sha256(c).digest()) for n, c in files.items())).encode()).hexdigest()


def _store(
    course: Course, assignment: Assignment, student: str, files: Files, new: Receipt, old: Receipt | None
) -> tuple[str, Receipt]:
    """Returns what happened, and the receipt to keep. Work that is replaced is moved, never deleted."""
    target = course.submitted(student, assignment.lesson)
    submitted = (course.root / course.directory.submitted_directory).resolve()
    if target.is_symlink() or not target.resolve().is_relative_to(submitted):
        raise UserError(f"{target} leads out of the course. Remove the link.")
    exists = target.is_dir() and any(target.iterdir())
    if (
        exists
        and _is_older(new, old, lambda: course.time_of(student, assignment.lesson))
        and _holds_work(target, assignment)
    ):
        return "older", new
    # By the receipt, so that a repair which the instructor has made to the files is left alone.
    if exists and (old.digest if old else _digest_on_disk(target)) == new.digest:
        if new.time and (not old or new.time != old.time):
            (target / TIMESTAMP).write_bytes(timestamp_bytes(new.time))
        return "unchanged", replace(new, time=new.time or (old.time if old else None))
    if exists and new.problems and not any(map(may_hold_work, files)):
        raise UserError("The work that was there before was kept.")

    staging = submitted / ".collecting"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    for name, content in (_unwrapped(files) | ({TIMESTAMP: timestamp_bytes(new.time)} if new.time else {})).items():
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).write_bytes(content)
    if exists:
        shelf = course.root / REPLACED / student / assignment.lesson
        shelf.mkdir(parents=True, exist_ok=True)
        shutil.move(target, next(shelf / str(n) for n in itertools.count(1) if not (shelf / str(n)).exists()))
    elif target.is_dir():
        target.rmdir()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging.rename(target)
    return "replaced" if exists else "new", new


def _unwrapped(files: Files) -> Files:
    """Without the folders that a zip put around everything. Formgrader's Autograde looks for a notebook at the top."""
    around = posixpath.commonpath([posixpath.dirname(name) for name in files] or [""])
    inside = {posixpath.relpath(name, around or "."): content for name, content in files.items()}
    return files if {TIMESTAMP, SECRET} & {name.casefold() for name in inside} else inside


def _digest_on_disk(folder: Path) -> str:
    paths = [path for path in submitted_files(folder) if path != folder / TIMESTAMP]
    return _digest({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})


def _holds_work(folder: Path, assignment: Assignment) -> bool:
    """False after the download of another lesson was collected by mistake, which the right one must replace."""
    with suppress(UserError):
        return bool(find_notebooks(folder, assignment.masters))
    return False


def _is_older(new: Receipt, old: Receipt | None, collected_at: Callable[[], datetime | None]) -> bool:
    if old and old.digest == new.digest and old.version == new.version:
        return False
    if old and old.layout == new.layout and old.version and new.version:
        return (len(new.version), new.version) < (len(old.version), old.version)
    with suppress(UserError):
        return bool(new.time and (time := collected_at()) and new.time < time)
    return False
