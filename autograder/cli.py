"""The `gradschool` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from autograder import __version__
from autograder.errors import UserError
from autograder.paths import lesson_folders

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

AnyLesson = Annotated[str | None, typer.Argument(help="One lesson, such as 01_zero_grad. Default: all.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"gradschool: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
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


@app.command(rich_help_panel="For authors")
@_plain_errors()
def build(
    lesson: AnyLesson = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit 1 if out of date.")] = False,
) -> None:
    """Make the notebooks again from the lessons' sources."""
    from autograder.authoring.build import build_contents, build_lesson, find_drift

    root = Path.cwd()
    if check:
        problems = list(find_drift(root, lesson))
        print("\n".join(problems) or "The notebooks are up to date.")
        raise typer.Exit(1 if problems else 0)
    for folder in lesson_folders(root, lesson):
        build_lesson(folder)
        print(f"Built {folder.name}")
    build_contents(root)


@app.command(rich_help_panel="For authors")
@_plain_errors()
def prove(
    lesson: Annotated[str | None, typer.Argument(help="A lesson, or LESSON/EXERCISE. Default: all.")] = None,
    seeds: Annotated[int, typer.Option(min=2, help="How many sets of inputs to try.")] = 2,
) -> None:
    """Test the checks: right answers must pass, and wrong ones must get the right mistake."""
    from autograder.paths import CONTENT
    from autograder.proving import report

    name, _, exercise = (lesson or "").partition("/")
    root = Path.cwd() if Path("solutions").is_dir() else CONTENT
    raise typer.Exit(0 if report.prove(lesson_folders(root, name or None), seeds, exercise or None) else 1)
