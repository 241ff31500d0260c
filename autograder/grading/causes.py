"""Finds the tests that may have failed for a cause other than the answer: a limit, the sandbox or a missing package."""

import re
from collections.abc import Iterable

from autograder.grading.code import Flow, analyse
from autograder.grading.job import Failure, Step, StepResult

_CAUSES = {
    "A package may be missing. Install it, and grade again with --force": r"ModuleNotFoundError|ImportError"
    r"|command not found|No such kernel|InvalidCxxCompiler",
    "Submissions have no network": r"Network is unreachable|name resolution|resolve host|URLError|ConnectionError"
    r"|ConnectError|gaierror|Error downloading|Cannot assign requested address",
    "Isolation may have kept it from a file or a call. To allow a folder, name it in c.Grading.data": r"PermissionError"
    r"|Permission denied|Operation not permitted|Read-only file system|Parent directory [/~.]\S* does not exist"
    r"|No such file or directory: .(/|~|\.\.)|FileNotFoundError: (/|~|\.\.)",
    "It may have run out of room": r"MemoryError|out of memory|allocate memory|No space left|File too large"
    r"|Too many open files|unexpected pos|Bus error",
    "It needs a GPU": r"needs a GPU|not compiled with CUDA|NVIDIA driver|No CUDA GPUs",
}


def _outside(words: str) -> str:
    for cause, pattern in _CAUSES.items():
        if line := next((line for line in words.splitlines() if re.search(pattern, line)), ""):
            return f"{line[:300].rstrip('.')}. {cause}."
    return ""


def _limit(failure: Failure) -> str:
    return f"{failure.stopped}. The limits are set in nbgrader_config.py." if failure.by_limit else ""


def first_line(code: str) -> str:
    line = re.sub(r"get_ipython\(\)\.system\(.(.*).\)", r"!\1", code.strip().partition("\n")[0])
    line = re.sub(r"get_ipython\(\)\.run_line_magic\('(\w+)', .(.*).\)", r"%\1 \2", line).replace("`", "'").strip()
    return line if len(line) <= 60 else f"{line[:60]}…"


class Causes:
    """Follows what went wrong in a notebook's cells to the names that it left unset or unfinished."""

    def __init__(self, ran: list[tuple[Step, StepResult]]) -> None:
        self._flow = Flow(step.source for step, _ in ran if step.kind == "code")
        self._names: dict[str, str] = {}
        self._files = self._any_name = ""  # Causes that may have left a file, or any name, missing.
        for failure in (failure for step, result in ran if step.kind == "code" for failure in result.failures):
            code = failure.statement.code
            if own := _outside(failure.error) or _limit(failure):
                cause = f"`{first_line(code)}` {'was stopped' if failure.stopped else 'failed'}: {own}"
                if not re.match(r"(import|from) ", code):
                    self._files = cause
                self._any_name = cause if re.search(r"import \*|run_line_magic\('run'", code) else self._any_name
            else:
                cause = self._inherited(analyse(code).reads, failure.error)
            if cause:
                self._names = dict.fromkeys(self._flow.changes(code), cause) | self._names

    def _inherited(self, names: Iterable[str], words: str) -> str:
        needed = sorted(self._flow.needs(names) & self._names.keys()) if self._names else []
        lacks_file = re.search(r"FileNotFoundError|No such file", words)
        return (
            (self._names[needed[0]] if needed else "")
            or (self._files if lacks_file else "")
            or (self._any_name if "NameError" in words else "")
        )

    def of(self, result: StepResult, names: Iterable[str]) -> str:
        """Why a test that uses these names may have failed through no fault of the answer, or ""."""
        if stop := next(filter(None, map(_limit, result.failures)), ""):
            return f"It was stopped: {stop}"
        return _outside(result.words) or self._inherited(names, result.words)
