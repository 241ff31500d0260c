"""The `gradschool` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from autograder import __version__
from autograder.checking.keys import id_in, lesson_in
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.paths import CONTENT, WORK, lesson_folders

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Lesson = Annotated[str, typer.Argument(help="A lesson, such as 01_zero_grad, or any nbgrader assignment.")]
AnyLesson = Annotated[str | None, typer.Argument(help="One lesson, such as 01_zero_grad. Default: all.")]
WorkFolder = Annotated[Path | None, typer.Argument(metavar="[DIR]", help=f"Where your work is kept. Default: {WORK}.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="For a table that is not UTF-8, such as cp949.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(printable(f"gradschool: {error}"), file=sys.stderr)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        print("gradschool: stopped. What was finished is saved; run the command again to go on.", file=sys.stderr)
        raise typer.Exit(130) from None
    except BrokenPipeError:
        raise  # As in `gradschool progress | head`. Typer ends quietly.
    except OSError as error:
        print(f"gradschool: {error}. Check the path and its permissions.", file=sys.stderr)
        raise typer.Exit(2) from None


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gradschool {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A Jupyter course on the mechanics of training neural networks."""
    # Optional for jsonschema, which nbgrader imports. It spends two seconds on a grammar that no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows could otherwise not take ✓ or many names, and would end a CSV's rows in CR CR LF.
        sys.stdout.reconfigure(encoding="utf-8", newline="")


@app.command(rich_help_panel="For students")
@_plain_errors()
def start(
    folder: WorkFolder = None,
    no_launch: Annotated[bool, typer.Option("--no-launch", help="Only copy the lessons.")] = False,
    with_solutions: Annotated[bool, typer.Option("--with-solutions", help="Copy the solved notebooks too.")] = False,
    update: Annotated[
        bool, typer.Option("--update", help="Move your work into the current edition, and keep the old files.")
    ] = False,
    colab: Annotated[bool, typer.Option("--colab", help="Write the course for Colab and Kaggle.")] = False,
) -> None:
    """Copy the lessons that DIR lacks, and open them in JupyterLab. Your work is never overwritten."""
    from autograder.student.lab import open_lab
    from autograder.student.workspace import folder_to_start, prepare_folder

    folder = folder_to_start(folder, renew=update)
    is_whole = prepare_folder(folder, with_solutions=with_solutions, for_colab=colab, renew=update)
    sys.stdout.flush()
    if not is_whole:
        raise typer.Exit(1)
    if not (no_launch or colab):
        raise typer.Exit(open_lab(folder))


@app.command(rich_help_panel="For students")
@_plain_errors()
def progress(folder: WorkFolder = None, as_json: AsJson = False) -> None:
    """Show your points in the whole course, and where to go on."""
    from autograder.student.progress import show_progress
    from autograder.student.workspace import existing_folder

    show_progress(existing_folder(folder), as_json=as_json)


@app.command(rich_help_panel="For students")
@_plain_errors()
def check(
    notebook: Annotated[Path, typer.Argument(help="A lesson's notebook.", readable=False)],
    as_json: AsJson = False,
) -> None:
    """Score a notebook as a grader would. Exit 0 at full marks, 1 below, 2 if it cannot be scored."""
    from autograder.student import self_check

    raise typer.Exit(0 if self_check.check(notebook, as_json=as_json) else 1)


@app.command(rich_help_panel="For students")
@_plain_errors()
def diagnose(
    file: Annotated[Path, typer.Argument(help="A training script or a notebook. It is not changed.", readable=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the script.")] = None,
    as_json: AsJson = False,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N updates.")] = None,
) -> None:
    """Run FILE, and report its silent faults. Exit 0 with no fault, 1 with one, 2 if it could not be run."""
    from autograder.diagnosis.running import diagnose_file

    folder = Path.cwd()
    report = diagnose_file(file, arguments or [], steps, to_stderr=as_json)
    from autograder.diagnosis import showing  # Only now: the script must be the first to import its framework.

    os.chdir(folder)
    print(json.dumps(showing.as_object(report), indent=2) if as_json else printable(f"\n{showing.as_text(report)}"))
    raise typer.Exit(1 if report.has_fault else 2 if report.ending in ("crashed", "not_run") else 0)


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def init(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A new folder, or your nbgrader course.")
    ] = None,
) -> None:
    """Make an nbgrader course that holds every lesson, add new lessons to it, or connect a course of your own."""
    from autograder.classroom.new_course import add_lessons, connect, is_someone_elses, make_course
    from autograder.grading.course import is_a_course

    if is_someone_elses(folder or Path.cwd()):
        print("\n".join(connect(folder or Path.cwd())))
        return
    if is_a_course(folder or Path.cwd()):
        added = ", ".join(add_lessons(folder or Path.cwd()))
        print(f"Added {added}. Your other lessons and all marks are as they were. Restart Jupyter if it is running.")
        return
    if folder is None:
        raise UserError("Name a new folder for the course, as in `gradschool init ml101`.")
    lessons = make_course(folder)
    print(f"Made a course of {len(lessons)} lessons in {folder}. Run the other commands in that folder.")
    print("Hand out notebooks/<lesson>/, and keep solutions/ to yourself.")


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def roster(
    file: Annotated[Path, typer.Argument(help="CSV or xlsx: a list, or an LMS's gradebook export.")],
    encoding: Encoding = None,
) -> None:
    """Add the students in FILE to the course, or bring them up to date. Nobody is removed."""
    from autograder.classroom.roster import import_roster

    import_roster(Path.cwd(), file, encoding)


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def due(
    lesson: Lesson,
    when: Annotated[str | None, typer.Argument(help='Such as "2026-01-30 23:59 America/New_York", or none.')] = None,
    student: Annotated[str | None, typer.Option(metavar="ID", help="Give this student an extension.")] = None,
) -> None:
    """Show or set a due date or an extension. Penalties follow, with no need to grade again."""
    from autograder.classroom.due import due

    due(Path.cwd(), lesson, when, student)


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def collect(
    lesson: Lesson,
    archive: Annotated[
        Path, typer.Argument(help="The zip from Canvas, Moodle, Blackboard or Gradescope, or a folder.")
    ],
    worksheet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Moodle's grading worksheet, or a table of ids and times.")
    ] = None,
    encoding: Encoding = None,
) -> None:
    """File each student's work under submitted/. Exit 1 if a file could not be matched or read."""
    from autograder.classroom.collect import collect

    raise typer.Exit(0 if collect(Path.cwd(), lesson, archive, worksheet, encoding) else 1)


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def grade(
    lesson: Lesson,
    jobs: Annotated[int | None, typer.Option(min=1, help="Submissions at a time. Default: one for each core.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Also grade what has not changed.")] = False,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or mps. Default: cpu.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    student: Annotated[str | None, typer.Option(metavar="ID", help="Grade only this student.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Store nothing; list the marks that would change.")
    ] = False,
) -> None:
    """Grade submitted/<student>/LESSON/ into autograded/ and the gradebook. Manual marks are kept."""
    # With nbgrader loaded, collecting garbage as often as usual and again at the exit takes half a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from autograder.classroom.grade import grade

    grade(
        Path.cwd(), lesson, jobs=jobs, force=force, device=device, scheduler=scheduler, student=student, dry_run=dry_run
    )


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def review(
    lesson: Lesson,
    accept: Annotated[str | None, typer.Option(metavar="ID", help="Settle this student's doubts.")] = None,
) -> None:
    """List each open doubt, its cause, and where to look."""
    from autograder.classroom.review import review

    review(Path.cwd(), lesson, accept)


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def feedback(lesson: Lesson) -> None:
    """Write a page for each student into feedback/, and a zip of them for the LMS into reports/."""
    from autograder.classroom.pages.feedback import write_feedback

    write_feedback(Path.cwd(), lesson)


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def report(lesson: Lesson) -> None:
    """Write one page on the class: its marks, its commonest mistakes, and who needs you."""
    from autograder.classroom.pages.report import write_report

    print(f"Wrote {write_report(Path.cwd(), lesson)}")


class _Format(StrEnum):
    csv = "csv"
    canvas = "canvas"
    moodle = "moodle"
    blackboard = "blackboard"


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def export(
    form: Annotated[_Format, typer.Option("--format", help="Plain, or for this LMS's gradebook.")] = _Format.csv,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Write to this file, not to the screen.")] = None,
) -> None:
    """Export the marks of every graded lesson as CSV, with manual marks and late penalties."""
    from autograder.classroom.export import export, export_to

    if to:
        export_to(to, Path.cwd(), form)
    else:
        print(export(Path.cwd(), form), end="")


@app.command(rich_help_panel="For instructors")
@_plain_errors()
def gradescope(
    lesson: Lesson, to: Annotated[Path, typer.Option(metavar="ZIP", help="The file to write, such as autograder.zip.")]
) -> None:
    """Write an autograder for Gradescope."""
    from autograder.gradescope.bundle import write_bundle

    print(printable("\n".join(write_bundle(Path.cwd(), lesson, to))))


@app.command(rich_help_panel="For authors")
@_plain_errors()
def new(lesson: Annotated[str, typer.Argument(help="A name, such as 20_attention.")]) -> None:
    """Write a small working lesson, with a hidden check, to edit."""
    from autograder.authoring.new_lesson import new_lesson

    print("\n".join(new_lesson(Path.cwd(), lesson)))


@app.command(rich_help_panel="For authors")
@_plain_errors()
def build(
    lesson: AnyLesson = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit 1 if out of date.")] = False,
) -> None:
    """Make the notebooks again from the lessons' sources."""
    from autograder.authoring import building

    if check:
        raise typer.Exit(0 if building.check_build(Path.cwd(), lesson) else 1)
    building.build(Path.cwd(), lesson)


@app.command(rich_help_panel="For authors")
@_plain_errors()
def prove(
    lesson: Annotated[str | None, typer.Argument(help="A lesson, or LESSON/EXERCISE. Default: all.")] = None,
    seeds: Annotated[int, typer.Option(min=2, help="How many sets of inputs to try.")] = 2,
) -> None:
    """Test the checks: right answers must pass, and wrong ones must get the right mistake."""
    from autograder.proving import report

    name, exercise = lesson_in(lesson or ""), id_in(lesson or "")
    root = Path.cwd() if Path("solutions").is_dir() else CONTENT
    secret = 1
    if root.resolve() != CONTENT.resolve():
        from autograder.authoring.building import secret_seed

        secret = secret_seed(root)
    folders = lesson_folders(root, name or None)
    holds = report.prove(folders, seeds, exercise or None, jobs=os.cpu_count() or 1, secret=secret)
    raise typer.Exit(0 if holds else 1)
