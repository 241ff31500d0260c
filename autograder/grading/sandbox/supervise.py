"""Takes a job through a worker, step by step. If a step has to be stopped, a new worker does the rest."""

import queue
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from autograder.errors import UserError
from autograder.grading.job import Job, Outcome, Ready, Request, Settings, Step, StepResult, decode, encode
from autograder.grading.sandbox.launch import Launcher, Worker
from autograder.grading.sandbox.watch import broken_limit, memory

T = TypeVar("T")

_LOOK_EVERY = 0.05  # Seconds.
_START_SECONDS = 300  # A cold worker imports TensorFlow, perhaps from a slow disk.
_MAX_REPLY = 2**22


class _Stopped(Exception):
    """The worker passed a limit. With no message, it ended by itself."""


class _GpuFailed(Exception):
    """The GPU has stopped or is full. That may be a classmate's doing, and must cost no exercise its points."""


@dataclass
class _Conversation:
    worker: Worker
    scratch: Path
    settings: Settings
    closing: threading.Event
    exit_code: int | None = None
    base_memory: int | None = None  # Known once the worker is ready. No limit applies before that.

    def __post_init__(self) -> None:
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def begin(self, request: Request) -> None:
        def talk() -> None:
            with suppress(OSError), self.worker.replies as replies:
                self.worker.requests.write(encode(request))
                self.worker.requests.flush()
                for _ in range(len(request.steps) + 1):
                    self._lines.put(replies.readline(_MAX_REPLY))
            self._lines.put(b"")

        threading.Thread(target=talk, daemon=True).start()

    def step(self) -> StepResult:
        with suppress(OSError):  # A worker that has ended is noticed below.
            self.worker.requests.write(b"go\n")
            self.worker.requests.flush()
        result = self.receive(StepResult, self.settings.limits.cell_seconds)
        if result.gpu_failed and self.settings.device != "cpu":
            raise _GpuFailed
        self._insist_on_limits()
        return result

    def receive(self, kind: type[T], seconds: float) -> T:
        deadline = time.monotonic() + seconds
        while not self.closing.is_set():
            try:
                return decode(self._lines.get(timeout=_LOOK_EVERY), kind)
            except queue.Empty:
                self._insist_on_limits()
                if time.monotonic() > deadline:
                    raise _Stopped(f"it ran for more than {seconds:g} seconds") from None
            except (ValueError, RecursionError, msgspec.MsgspecError):
                raise _Stopped from None
        raise InterruptedError("grading was stopped")

    def _insist_on_limits(self) -> None:
        if self.base_memory is not None and (
            reason := broken_limit(self.worker.pid, self.scratch, self.settings.limits, self.base_memory)
        ):
            raise _Stopped(reason)

    def end(self) -> int:
        if self.exit_code is None:
            self.exit_code = self.worker.end()
            with suppress(OSError):
                self.worker.requests.close()
        return self.exit_code

    def reason(self, stopped: _Stopped) -> str:
        code = self.end()
        how = f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
        return str(stopped) or f"it ended or crashed Python ({how})"


class Supervisor:
    """One serves many threads. After `close`, a running job raises OSError, and has no outcome."""

    def __init__(self, launcher: Launcher, settings: Settings) -> None:
        self._launcher = launcher
        self._settings = settings
        self._closing = threading.Event()

    def close(self) -> None:
        self._closing.set()

    def probe(self) -> Ready:
        """Starts a worker with nothing to do, to learn its device and whether it is isolated."""
        with self._worker(self._settings, Job([]), [], []) as (_, ready):
            return ready

    def run(self, job: Job) -> Outcome:
        try:
            return self._run(self._settings, job)
        except _GpuFailed:
            return replace(self._run(replace(self._settings, device="cpu"), job), left_gpu=True)

    def _run(self, settings: Settings, job: Job) -> Outcome:
        results: dict[int, StepResult] = {}
        stops = dict.fromkeys(range(len(job.steps)), 0)
        spent, limits = 0.0, settings.limits
        while len(results) < len(job.steps):
            todo = _remaining(job.steps, results, stops)
            passed = [job.steps[i].slot for i in results if results[i].passed and job.steps[i].kind != "code"]
            with self._worker(settings, job, list(todo.values()), passed) as (conversation, ready):
                if ready.no_gpu:
                    raise _GpuFailed
                for index in todo:
                    if spent > limits.total_seconds:
                        trouble = f"Grading ended early: the notebook ran for over {limits.total_seconds:g} seconds."
                        return Outcome([results[i] for i in sorted(results)], trouble)
                    began = time.monotonic()
                    try:
                        results.setdefault(index, conversation.step())
                    except _Stopped as stopped:
                        if ready.device != "cpu" and todo[index].kind == "check":
                            raise _GpuFailed from None  # A busy GPU is slow, and its libraries take much memory.
                        stops[index] += 1
                        results.setdefault(index, StepResult(stopped=conversation.reason(stopped)))
                        break
                    finally:
                        spent += time.monotonic() - began
        return Outcome([results[index] for index in sorted(results)])

    @contextmanager
    def _worker(
        self, settings: Settings, job: Job, steps: list[Step], passed: list[int]
    ) -> Iterator[tuple[_Conversation, Ready]]:
        with tempfile.TemporaryDirectory(dir=self._launcher.folder, ignore_cleanup_errors=True) as scratch:
            for name, content in job.files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(content)
            conversation = _Conversation(self._launcher.start(), Path(scratch), settings, self._closing)
            try:
                conversation.begin(Request(settings, scratch, steps, passed))
                try:
                    ready = conversation.receive(Ready, _START_SECONDS)
                except _Stopped as stopped:
                    raise UserError(
                        f"A worker could not start: {conversation.reason(stopped)}. "
                        "Check that `python -c 'import torch'` works."
                    ) from None
                if ready.refusal:
                    raise UserError(ready.refusal)
                conversation.base_memory = memory([conversation.worker.pid])
                yield conversation, ready
            finally:
                conversation.end()


def _remaining(steps: list[Step], results: dict[int, StepResult], stops: dict[int, int]) -> dict[int, Step]:
    """What a new worker must run: the tests that have no result, and all code but what had to be stopped."""
    stopped_cells = {steps[index].slot: count for index, count in stops.items() if count}
    todo: dict[int, Step] = {}
    for index, step in enumerate(steps):
        count = stopped_cells.get(step.slot, 0)
        if step.kind != "code":
            todo |= {} if index in results else {index: step}
        elif stops[index] < 2:
            todo[index] = replace(step, source=step.fallback) if count else step
    return todo
