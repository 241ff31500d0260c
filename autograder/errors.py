"""Errors that are meant for people to read."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through our code.
        return str(self).splitlines()


class TensorFlowMissing(UserError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "This lesson needs TensorFlow and Keras 3, which are not installed. The other lessons work without them.\n"
            'To install them, run: python -m pip install "tensorflow>=2.19" "keras>=3.8"\n'
            "In a notebook, restart the kernel afterwards."
        )


@contextmanager
def errors_in(path: Path, compiled_as: str = "") -> Iterator[None]:
    """Runs an author's file. What it raises becomes a UserError that gives the line."""
    file = compiled_as or str(path)
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        cause = str(error)
        if isinstance(error, SyntaxError) and error.filename == file:
            lines, cause = [error.lineno], error.msg
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(
            f"{place}: {type(error).__name__}: {cause.rstrip('.')}. Correct it; docs/authors.md has examples."
        ) from error
