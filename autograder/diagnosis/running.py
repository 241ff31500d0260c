"""Runs a script or a notebook as it is, under watch."""

import json
import linecache
import os
import re
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from types import TracebackType

from autograder.cell_code import without_timing
from autograder.diagnosis import session
from autograder.diagnosis.events import Ending
from autograder.diagnosis.findings import Report
from autograder.diagnosis.places import is_users
from autograder.diagnosis.watching import Enough, Watch
from autograder.errors import UserError

CELL = ", cell "  # Between a notebook's path and the number of a code cell, in the name of that cell's code.


def _report(watch: Watch, error: BaseException | None) -> Report:
    ending: Ending = "crashed"
    if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
        ending = "finished"
    # Lightning turns Ctrl-C into an exit.
    elif isinstance(error, Enough | KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
        ending = "steps" if isinstance(error, Enough) else "interrupted"
    log, words = session.finish(watch, ending), ""
    if error and ending == "crashed":
        frames = [one for one in traceback.extract_tb(error.__traceback__) if is_users(one.filename)]
        where = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
        lines = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines() or [""]
        message = lines[-1 if lines[0] == "in user code:" else 0].strip()[:300]  # `tf.function` puts the cause last.
        words = f"{type(error).__name__}: {message}{where}"
    from autograder.diagnosis.rules import report  # Only now: the catalogue of mistakes imports PyTorch.

    return report(log, words)


class Diagnosis:
    """Watches the code in a `with` block, and then shows what it found. `report` has that as data."""

    def __init__(self, show: Callable[[Report], None]) -> None:
        self._show = show
        self.report: Report | None = None

    def __enter__(self) -> "Diagnosis":
        self._watch = session.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.report = _report(self._watch, error)
        self._show(self.report)


def diagnose_file(path: Path, arguments: list[str], steps: int | None = None, *, to_stderr: bool = False) -> Report:
    try:
        run = _notebook(path) if path.suffix.lower() == ".ipynb" else _script(path)
    except UserError as error:
        return Report([], 0, [f"Everything. {error}"], "not_run", str(error), saw_training=False)
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    raised = None
    with _output_to_stderr() if to_stderr else nullcontext():
        watch = session.start(steps)
        try:
            run()
        except BaseException as error:
            raised = error
        report = _report(watch, raised)
        if raised and report.ending == "crashed" and not isinstance(raised, SystemExit):
            trace = raised.__traceback__
            while trace and not is_users(trace.tb_frame.f_code.co_filename):
                trace = trace.tb_next
            traceback.print_exception(type(raised), raised, trace)
    return report


def _cannot_parse(name: str, error: Exception) -> UserError:
    cause = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else str(error)
    return UserError(f"{name} has a syntax error, so nothing was run ({cause}). Correct it.")


def _script(path: Path) -> Callable[[], object]:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a Python script or a notebook.")
    try:
        compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise _cannot_parse(str(path), error) from None
    return lambda: runpy.run_path(os.path.abspath(path), run_name="__main__")


def _notebook(path: Path) -> Callable[[], object]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    try:
        cells = ["".join(one["source"]) for one in json.loads(path.read_bytes())["cells"] if one["cell_type"] == "code"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = "is not a file" if isinstance(error, OSError) else "is damaged, or is not a notebook"
        raise UserError(f"{path} {cause}. Name a Python script or a notebook.") from None
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=tempfile.mkdtemp(prefix="gradschool-"))
    shell.tempdirs.append(Path(shell.ipython_dir))
    shell.magics_manager.magics["line"]["matplotlib"] = lambda line: None
    os.environ.setdefault("MPLBACKEND", "agg")
    compiled = []
    for number, source in enumerate(cells, start=1):
        name, plain = f"{os.path.abspath(path)}{CELL}{number}", without_timing(source)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        empty = plain[: len(plain) - len(plain.lstrip())].count("\n")  # IPython drops these lines.
        try:
            compiled.append(compile("\n" * empty + shell.transform_cell(plain), name, "exec", dont_inherit=True))
        except (SyntaxError, ValueError) as error:
            raise _cannot_parse(f"Cell {number} of {path}", error) from None

    def run() -> None:
        with chdir(path.resolve().parent), shell.builtin_trap:
            for code in compiled:
                exec(code, shell.user_ns)

    return run


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Also what child processes and C libraries print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        with suppress(ValueError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
