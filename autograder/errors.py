"""Errors that are meant for people to read."""

import traceback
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


def error_in(path: Path, error: Exception) -> UserError:
    """For an error that an author's file raised when it was run."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    cause = str(error)
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines, cause = [error.lineno], error.msg
    place = f"{path}, line {lines[-1]}" if lines else path
    return UserError(f"{place}: {type(error).__name__}: {cause.rstrip('.')}. Correct it; docs/authors.md has examples.")
