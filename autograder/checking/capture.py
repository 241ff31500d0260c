"""Keeps what an answer prints out of the test cell: nbgrader gives 0 for any text on stderr."""

import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial


class Printed(io.TextIOBase):
    """The start of what was written. The rest is dropped as it arrives."""

    encoding = "utf-8"

    def __init__(self, limit: int = 1500) -> None:
        self._limit = limit
        self._text = ""

    def write(self, text: str) -> int:
        self._text += text[: self._limit + 1 - len(self._text)]
        return len(text)

    def __str__(self) -> str:
        plain = re.sub(r"\x1b\[[\d;]*m", "", self._text[: self._limit])  # Keras colours its progress bars.
        return plain.rstrip() + ("\n[the rest is cut]" if len(self._text) > self._limit else "")


@contextmanager
def _silenced_native_stderr() -> Iterator[None]:
    """Drops what C++ libraries write to file descriptor 2, which a kernel would forward to the cell."""
    with ExitStack() as undo:
        with suppress(OSError), open(os.devnull, "wb", buffering=0) as nowhere:
            saved = os.dup(2)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, 2)
            os.dup2(nowhere.fileno(), 2)
        yield


def _write(to_the_cell: Callable[[str], int], printed: Printed, text: str) -> int:
    # After `breakpoint()`, the learner must see what the debugger says.
    in_debugger = any(frame.f_globals.get("__name__") == "bdb" for frame, _ in traceback.walk_stack(sys._getframe()))
    return (to_the_cell if in_debugger else printed.write)(text)


@contextmanager
def captured_output() -> Iterator[Printed]:
    printed = Printed()
    with ExitStack() as undo:
        undo.enter_context(_silenced_native_stderr())
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("default")
        # As Python does. One library's notice to another, such as AutoGraph's, is nothing that the answer printed.
        for kind in (DeprecationWarning, PendingDeprecationWarning):
            warnings.filterwarnings("ignore", category=kind, module=r"(?!__main__$)")
        warnings.showwarning = lambda message, kind, *_, **__: printed.write(f"{kind.__name__}: {message}\n")  # type: ignore[assignment]
        for stream in {sys.stdout, sys.stderr}:
            # Replace the method, not the stream: logging handlers and progress bars hold the stream itself.
            own = vars(stream)
            if "write" in own:
                undo.callback(own.__setitem__, "write", own["write"])
            else:
                undo.callback(own.pop, "write", None)
            own["write"] = partial(_write, stream.write, printed)
        yield printed
