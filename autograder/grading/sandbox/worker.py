"""The process that runs one submission. It reads a Request, and writes one line for each statement and step.

Run as a module, it is a cold worker: it talks on its standard input and output.
"""

import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec

import autograder
from autograder import notebook
from autograder.cell_code import meant_to_define
from autograder.checking import Exercise
from autograder.checking.cpu_only import gpu_means_cpu
from autograder.checking.devices import DEVICE_VARIABLE, choose_device, gpu_trouble
from autograder.checking.keys import lesson_in
from autograder.checking.running import VISIBLE_SEED, judge
from autograder.checking.verdict import Verdict
from autograder.errors import UserError
from autograder.grading.job import Ready, Request, Settings, Signal, Step, StepResult, decode, encode
from autograder.grading.sandbox import isolation, unattended
from autograder.grading.sandbox.launch import INTERRUPT
from autograder.grading.sandbox.scratch import Scratch
from autograder.grading.sandbox.shell import Shell
from autograder.grading.sandbox.warming import prepare, warm_up
from autograder.lessons import find_exercise, load_exercises, pin

_HOME_VARIABLES = ("HOME", "XDG_CACHE_HOME")
_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TORCHINDUCTOR_CACHE_DIR")


@dataclass
class _Session:
    settings: Settings
    shell: Shell
    exercises: dict[str, Exercise]
    device: str
    names_a_gpu: bool
    defined_in: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def run(self, step: Step) -> StepResult:
        before = {one.name: self.shell.user_ns.get(one.name) for one in self.exercises.values()}
        result = self._run(step)
        for name in (name for name, value in before.items() if self.shell.user_ns.get(name) is not value):
            builds_on = self.defined_in.get(name, ()) if name not in meant_to_define(step.source) else ()
            self.defined_in[name] = (*builds_on, step.slot)
        os.environ[DEVICE_VARIABLE] = self.device  # The student's cells do not choose the device.
        if self.device == "cpu":
            return result
        failed = choose_device()[1] or gpu_trouble(result.words) or (result.verdict and result.verdict.no_gpu)
        return msgspec.structs.replace(result, gpu_failed=bool(failed))

    def _run(self, step: Step) -> StepResult:
        if step.kind == "check":
            verdict = self._judge(step.check)
            cells = self.defined_in.get(self.exercises[step.check].name, ())
            return StepResult(passed=verdict.status == "passed", verdict=verdict, defined_in=cells)
        # Only a test is worth checking in. In a student's own cell these calls would just take time.
        quiet = step.kind == "code"
        for name in autograder.__all__:
            idle = nullcontext if name == "diagnose" else lambda *args, **kwargs: None
            setattr(autograder, name, idle if quiet else getattr(notebook, name))
        # A cell with `.cuda()` in it worked on the student's GPU, and an answer may need what it made.
        with gpu_means_cpu() if self.device == "cpu" and self.names_a_gpu else nullcontext():
            return self.shell.run(step, self.settings.limits.output_characters)

    def _judge(self, key: str) -> Verdict:
        lesson, exercise, names = lesson_in(key), self.exercises[key], self.shell.user_ns
        self.shell.listen(0)
        try:
            self.shell.can_be_interrupted = True
            visible = judge(lesson, exercise, names, VISIBLE_SEED)
            hidden = judge(lesson, exercise, names, self.settings.seed) if visible.status == "passed" else visible
        except BaseException as error:
            return Verdict(key, "failed", note=f"Your code ended the check with {type(error).__name__}.")
        finally:
            self.shell.can_be_interrupted = False
        return visible if hidden.status == "passed" else hidden


def _enter(request: Request, shell: Shell, ask: Callable[[Signal], None]) -> tuple[_Session, Ready]:
    """All that needs the whole machine comes before the isolation."""
    settings, scratch = request.settings, Scratch(Path(request.scratch), request.settings)
    load_exercises(settings.lesson, scratch.root.parent)  # Only ours. A checks.py waits for the isolation.
    os.environ.update(dict.fromkeys(_HOME_VARIABLES, str(scratch.home)))
    os.environ.update(dict.fromkeys(_TEMPORARY_VARIABLES, str(scratch.temporary)))
    os.environ[DEVICE_VARIABLE] = settings.device
    tempfile.tempdir, sys.dont_write_bytecode = str(scratch.temporary), True
    if sys.platform != "win32":
        import resource

        # A little above the limit, so that the grader sees it passed and can name it.
        for limit, value in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_FSIZE, (settings.limits.disk_megabytes << 20) + 1),
        ):
            with suppress(ValueError):  # The machine's own limit is lower already.
                resource.setrlimit(limit, (value, value))
        signal.signal(INTERRUPT, shell.interrupt)
    try:
        walls, not_isolated = isolation.Isolation(scratch), ""
    except OSError as error:
        walls, not_isolated = None, str(error)
    if walls:
        walls.separate()
    is_other_user = settings.user is not None and isolation.become(settings.user, scratch)
    device, no_gpu = choose_device()
    os.environ.update({DEVICE_VARIABLE: str(device), "NBGRADER_EXECUTION": "autograde"})
    try:
        if walls:
            walls.close(ask)
    except OSError as error:
        not_isolated = str(error)
    unattended.adapt()
    os.chdir(scratch.work)
    # Where a kernel has it. What the instructor's code imports is loaded already, so no stray file can hide that.
    installed = next((place for place, path in enumerate(sys.path) if path.endswith("-packages")), len(sys.path))
    sys.path[installed:installed] = ["", str(scratch.work)]
    notebook.use_folder(scratch.work, settings.seed)
    if request.secrets or any(step.check for step in request.steps):
        for name, text in request.secrets.items():
            (scratch.work / name).unlink(missing_ok=True)
            (scratch.work / name).write_text(text, encoding="utf-8")
        pin(settings.lesson, scratch.work)
        for name in request.secrets:
            (scratch.work / name).unlink()
    shell.given_files |= {str(scratch.work / name) for name in request.given}
    exercises = {step.check: find_exercise(step.check, scratch.work) for step in request.steps if step.check}
    modules = [path.read_text(errors="replace") for path in scratch.work.rglob("*.py") if path.is_file()]
    names_a_gpu = any(re.search(r"\b(cuda|mps)\b", text) for text in [*(s.source for s in request.steps), *modules])
    return _Session(settings, shell, exercises, str(device), names_a_gpu), Ready(
        str(device), not_isolated, "", no_gpu, is_other_user
    )


def serve(shell: Shell, request: Request, replies: BinaryIO, listen: Callable[[], Callable[[], object]]) -> NoReturn:
    """`listen` gives a function that returns when the next statement may start. In that pause the limits are measured,
    so no statement gets the blame for what an earlier one left behind.
    """

    def send(message: object) -> None:
        replies.write(encode(message))
        replies.flush()

    def report(message: object) -> None:
        if os.getpid() != me:
            os._exit(0)  # The student's code forked. Only the first process goes on.
        send(message)
        wait()

    me = os.getpid()
    try:
        session, ready = _enter(request, shell, send)
    except (UserError, OSError) as error:
        send(Ready(refusal=str(error) if isinstance(error, UserError) else f"A worker could not start: {error}."))
        os._exit(0)
    wait, shell.pause = listen(), report
    report(ready)
    passed = set(request.passed)
    for step in request.steps:
        result = StepResult(skipped=True) if step.unless_passed in passed else session.run(step)
        if result.passed and step.kind != "code":
            passed.add(step.slot)
        report(result)
    os._exit(0)


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Moves standard input and output out of the way of `input()` and `print()`."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    return streams


def _end_with_the_grader(requests: BinaryIO, go: threading.Semaphore) -> None:
    while requests.readline():  # Until the grader's end of the pipe closes, however the grader ended.
        go.release()
    if sys.platform != "win32":
        os.kill(0, signal.SIGKILL)
    os._exit(1)


def main() -> None:
    requests, replies = _take_standard_streams()
    request: Request = decode(requests.readline(), Request)

    def listen() -> Callable[[], object]:
        """Only now, because isolation does not reach a thread that is already there."""
        go = threading.Semaphore(0)
        threading.Thread(target=_end_with_the_grader, args=(requests, go), daemon=True).start()
        return go.acquire

    with tempfile.TemporaryDirectory(dir=Path(request.scratch).parent) as empty:
        shell = warm_up(request.settings.lesson, Path(empty))
    prepare(request.settings, Path(request.scratch).parent)
    serve(shell, request, replies, listen)


if __name__ == "__main__":
    main()
