"""Talks with one worker: lets it run a statement at a time, and stops it at a limit."""

import queue
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import psutil

from autograder.errors import UserError
from autograder.grading.job import (
    Failure,
    MachineTrouble,
    Ready,
    Request,
    Signal,
    Statement,
    StepResult,
    decode,
    encode,
)
from autograder.grading.sandbox.launch import INTERRUPT, Worker
from autograder.grading.sandbox.outputs import MAX_CELL_BYTES
from autograder.grading.sandbox.scratch import Scratch
from autograder.grading.sandbox.watch import Clock, Watch, patience

_LOOK_EVERY = 0.1  # Seconds, as are the next four.
_START = 300  # A cold worker imports TensorFlow, perhaps from a slow disk.
_TO_OBEY = 0.5  # An interrupt that takes longer has been caught, or cannot reach the code.
_SLOW = 0.5
_LEAST_PATIENCE = 120
_Reply = Ready | Statement | Signal | StepResult


class _Ended(Exception):
    """The worker has ended, or says what no worker would."""


@dataclass
class StepRun:
    """`result` is None if the worker had to be ended. `slow` are statements that took long and wrote no file."""

    result: StepResult | None = None
    stops: list[Failure] = field(default_factory=list)
    slow: list[Statement] = field(default_factory=list)
    clock: Clock = Clock()


class Conversation:
    def __init__(self, worker: Worker, scratch: Scratch, closing: threading.Event) -> None:
        self._worker, self._scratch, self._closing = worker, scratch, closing
        self._lines: queue.Queue[bytes] = queue.Queue()
        self._heard = threading.Semaphore(0)
        self._exit_code: int | None = None

    def begin(self, request: Request) -> Ready:
        def talk() -> None:
            with suppress(OSError), self._worker.replies as replies:
                self._worker.requests.write(encode(request))
                self._worker.requests.flush()
                # A line at a time, so that a worker cannot fill our memory.
                while self._exit_code is None and (line := replies.readline(MAX_CELL_BYTES)):
                    self._lines.put(line)
                    self._heard.acquire()
            self._lines.put(b"")

        threading.Thread(target=talk, daemon=True).start()
        deadline = time.monotonic() + _START
        try:
            while not isinstance(ready := self._receive(), Ready):
                if time.monotonic() > deadline:
                    raise MachineTrouble(f"a worker took more than {_START} seconds to start")
        except _Ended:
            raise UserError(
                f"A worker could not start: {self._how_it_ended()}. Check that `python -c 'import torch'` works."
            ) from None
        if ready.refusal:
            raise UserError(ready.refusal)
        self.watch = Watch(self._worker.pid, self._scratch.root, self._scratch.settings.limits)
        return ready

    def step(self, allowed: Clock, deadline: float) -> StepRun:
        """Runs the next step. `allowed` is what is left of the submission's time."""
        run, limit = StepRun(), self._scratch.settings.limits.cell_seconds
        statement, files = Statement(), self.watch.files
        in_cell = in_statement = Clock()
        interrupted: Clock | None = None
        self._go()
        while True:
            try:
                reply = self._receive()
            except _Ended:
                if interrupted is None:
                    run.stops.append(Failure(statement, stopped=self._how_it_ended()))
                return run
            passed = self.watch.tick()
            run.clock, in_cell, in_statement = run.clock + passed, in_cell + passed, in_statement + passed
            if reason := self.watch.broken_limit() or ("the time was over" if time.monotonic() > deadline else ""):
                run.stops.append(Failure(statement, stopped=reason, by_limit=True))
                return run
            if isinstance(reply, Statement | StepResult):
                if interrupted is not None:
                    self._signal_children(signal.SIGKILL)
                    in_cell, interrupted = Clock(), None
                elif in_statement.computed + in_statement.waited > _SLOW and self.watch.files == files:
                    run.slow.append(statement)
                if isinstance(reply, StepResult):
                    run.result = reply
                    return run
                if run.stops and (run.clock.computed > allowed.computed or run.clock.waited > allowed.waited):
                    return run
                statement, files, in_statement = reply, self.watch.files, Clock()
                self._go()
            elif isinstance(reply, Signal):
                self._signal_children(reply.number, only=reply.pid)
            if in_statement.held > max(patience(limit), _LEAST_PATIENCE):
                raise MachineTrouble(f"a worker was kept from running for {in_statement.held:.0f} seconds")
            if interrupted is not None:
                interrupted += passed
                if interrupted.computed + interrupted.waited > _TO_OBEY:
                    return run
            elif reply is None and (reason := in_cell.passed(limit)):
                run.stops.append(Failure(statement, stopped=reason, by_limit=True))
                if not INTERRUPT:
                    return run
                interrupted = Clock()
                with suppress(psutil.Error):
                    psutil.Process(self._worker.pid).send_signal(INTERRUPT)

    def end(self) -> int:
        if self._exit_code is None:
            try:
                self._exit_code = self._worker.end()
            finally:
                self._heard.release(2)
                with suppress(OSError):
                    self._worker.requests.close()
        return self._exit_code

    def _go(self) -> None:
        with suppress(OSError):  # A worker that has ended is noticed when it does not reply.
            self._worker.requests.write(b"go\n")
            self._worker.requests.flush()

    def _receive(self) -> _Reply | None:
        if self._closing.is_set():
            raise InterruptedError("grading was stopped")
        try:
            line = self._lines.get(timeout=_LOOK_EVERY)
        except queue.Empty:
            if self._has_died():  # Its children may hold the pipe open.
                raise _Ended from None
            return None
        self._heard.release()
        try:
            return decode(line, _Reply)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            raise _Ended from None

    def _has_died(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._worker.pid).status() == psutil.STATUS_ZOMBIE
        return True

    def _signal_children(self, number: int, only: int | None = None) -> None:
        for process in self.watch.family():
            if process.pid != self._worker.pid and only in (None, process.pid):
                with suppress(psutil.Error, ValueError, OSError, OverflowError):
                    process.send_signal(number)

    def _how_it_ended(self) -> str:
        # A worker that is still there has closed or garbled its replies, and the signal that ends it will be ours.
        deadline = time.monotonic() + 5
        while not (by_itself := self._has_died()) and time.monotonic() < deadline:
            time.sleep(0.01)
        code = self.end()
        if not by_itself:
            return "it broke the connection to the grader"
        how = f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
        if -code in (9, signal.SIGTERM):
            raise MachineTrouble(f"a worker was ended from outside ({how}), perhaps because memory ran out")
        return f"it ended or crashed Python ({how})"
