"""The process that runs one submission. It reads a Request, and writes one line for each step that it ends.

Run as a module, it is a cold worker: it talks on its standard input and output.
"""

import gc
import importlib
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NoReturn

import autograder
from autograder import notebook
from autograder.cell_code import meant_to_define
from autograder.checking import Exercise
from autograder.checking.cpu_only import gpu_means_cpu
from autograder.checking.devices import DEVICE_VARIABLE, choose_device, gpu_trouble
from autograder.checking.keys import lesson_in
from autograder.checking.running import HIDDEN_SEED, VISIBLE_SEED, judge
from autograder.checking.verdict import Verdict
from autograder.errors import UserError
from autograder.grading.job import Ready, Request, Settings, Step, StepResult, decode, encode
from autograder.grading.sandbox.isolation import isolate
from autograder.grading.sandbox.shell import Shell, make_shell
from autograder.lessons import find_exercise, load_exercises

# What torch and the lessons import only on first use. Importing starts no thread and no device.
_LATE_IMPORTS = (
    "torch._dynamo",
    "torch.optim",
    "torch.profiler",
    "torch.profiler._cupti_monitor",
    "torch.utils.data",
    "torch.fx.experimental.symbolic_shapes",
    "matplotlib.pyplot",
)


def warm_up(lesson: str, folder: Path) -> Shell:
    """Does, once, all that does not depend on the submission. A lesson that cannot load is reported later."""
    gc.disable()  # Imports make no garbage, and collecting takes a fifth of their time.
    for module in _LATE_IMPORTS:
        with suppress(ImportError):
            importlib.import_module(module)
    with suppress(UserError):
        load_exercises(lesson, folder)
    shell = make_shell(str(folder))
    shell.run("0", 0)
    gc.freeze()
    gc.enable()
    return shell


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
        failed = choose_device()[1] or gpu_trouble(result.error) or (result.verdict and result.verdict.no_gpu)
        return replace(result, gpu_failed=bool(failed))

    def _run(self, step: Step) -> StepResult:
        if step.kind == "check":
            verdict = self._judge(step.check)
            cells = self.defined_in.get(self.exercises[step.check].name, ())
            return StepResult(passed=verdict.status == "passed", verdict=verdict, defined_in=cells)
        # Only a test is worth checking in. In a student's own cell these calls would just take time.
        quiet = step.kind == "code"
        for name in autograder.__all__:
            setattr(autograder, name, (lambda *args, **kwargs: None) if quiet else getattr(notebook, name))
        # A cell with `.cuda()` in it worked on the student's GPU, and an answer may need what it made.
        with gpu_means_cpu() if self.device == "cpu" and self.names_a_gpu else nullcontext():
            return self.shell.run(step.source, self.settings.limits.output_characters)

    def _judge(self, key: str) -> Verdict:
        lesson, exercise, names = lesson_in(key), self.exercises[key], self.shell.user_ns
        self.shell.run("", 0)  # Gives the check working streams, whatever the student did to them.
        try:
            visible = judge(lesson, exercise, names, VISIBLE_SEED)
            hidden = judge(lesson, exercise, names, HIDDEN_SEED) if visible.status == "passed" else visible
        except BaseException as error:
            return Verdict(key, "failed", note=f"Your code ended the check with {type(error).__name__}.")
        return visible if hidden.status == "passed" else hidden


def _enter(request: Request, shell: Shell) -> tuple[_Session, Ready]:
    """All that needs the whole machine comes before the isolation."""
    settings, scratch = request.settings, Path(request.scratch)
    os.chdir(scratch)
    os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "TEMP", "XDG_CACHE_HOME"), str(scratch)))
    os.environ[DEVICE_VARIABLE] = settings.device
    tempfile.tempdir = str(scratch)
    sys.dont_write_bytecode = True
    sys.path.append(str(scratch))  # Last, so that a stray torch.py hides nothing.
    notebook.use_folder(scratch)
    load_exercises(settings.lesson, scratch.parent)  # Only ours. A checks.py waits for the isolation.
    device, no_gpu = choose_device()
    ready = Ready(str(device), no_gpu=no_gpu)
    os.environ.update({DEVICE_VARIABLE: ready.device, "NBGRADER_EXECUTION": "autograde"})
    if sys.platform != "win32":
        import resource

        for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, settings.limits.disk_megabytes << 20)):
            with suppress(ValueError):  # The machine's own limit is lower already.
                resource.setrlimit(limit, (value, value))
    try:
        if not settings.isolate:
            raise OSError("it is turned off in nbgrader_config.py")
        isolate(scratch, settings.hidden)
    except OSError as error:
        ready = replace(ready, not_isolated=str(error))
    exercises = {step.check: find_exercise(step.check, scratch) for step in request.steps if step.check}
    texts = [step.source for step in request.steps] + [
        path.read_text(errors="replace") for path in scratch.glob("*.py")
    ]
    names_a_gpu = any(re.search(r"\b(cuda|mps)\b", text) for text in texts)
    return _Session(settings, shell, exercises, ready.device, names_a_gpu), ready


def serve(shell: Shell, request: Request, replies: BinaryIO, wait: Callable[[], object]) -> NoReturn:
    """`wait` returns when the next step may start. In that pause the limits are measured, so no step gets the blame
    for what an earlier one left behind.
    """

    def reply(message: object) -> None:
        replies.write(encode(message))
        replies.flush()

    me = os.getpid()
    try:
        session, ready = _enter(request, shell)
    except UserError as error:
        reply(Ready(refusal=str(error)))
        os._exit(0)
    reply(ready)
    passed = set(request.passed)
    for step in request.steps:
        wait()
        result = StepResult(skipped=True) if step.unless_passed in passed else session.run(step)
        if os.getpid() != me:
            os._exit(0)  # The student's code forked. Only the first process reports.
        if result.passed and step.kind != "code":
            passed.add(step.slot)
        reply(result)
    wait()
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
    request = decode(requests.readline(), Request)
    go = threading.Semaphore(0)
    threading.Thread(target=_end_with_the_grader, args=(requests, go), daemon=True).start()
    with tempfile.TemporaryDirectory(dir=Path(request.scratch).parent) as empty:
        shell = warm_up(request.settings.lesson, Path(empty))
    serve(shell, request, replies, go.acquire)


if __name__ == "__main__":
    main()
