"""Runs several ranks in one process. They take turns, so every run is the same, and a hang is seen at once.

Rank 0 has the caller's thread, where time limits and debuggers work as usual. Each other rank has its own.
"""

import ctypes
import itertools
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from autograder.checking import Mistake
from autograder.checking.verdict import CaseFailed, Finding, Stopped
from autograder.paths import NOT_THE_LEARNER

_SECONDS_TO_END = 1


class _Abandoned(BaseException):
    """Ends a rank because the run has failed. A learner's `except Exception` does not catch it."""


@dataclass(frozen=True)
class _Wait:
    is_over: Callable[[], bool]
    place: str


class Turns:
    """`on_turn(rank)` is called whenever a rank starts or goes on. `out_of_step` names a hang."""

    def __init__(self, size: int, on_turn: Callable[[int], object], out_of_step: Mistake) -> None:
        self.size = size
        self._on_turn, self._out_of_step = on_turn, out_of_step
        self._calls: list[queue.SimpleQueue[None]] = [queue.SimpleQueue() for _ in range(size)]
        self._waits: dict[int, _Wait] = {}
        self._ended: set[int] = set()
        self._running = 0
        self._threads = [threading.current_thread()]
        self._failure: BaseException | None = None
        self._runaway: threading.Thread | None = None  # The one that had the turn when the run was stopped.

    def run(self, work: Callable[[int], object]) -> None:
        """Calls `work(rank)` for each rank. The first error ends them all, and is raised here."""
        self._threads += [
            threading.Thread(target=self._live, args=(rank, work), daemon=True) for rank in range(1, self.size)
        ]
        try:
            for thread in self._threads[1:]:
                thread.start()
            self._calls[0].put(None)
            self._live(0, work)
            if not self._failure:
                self._await_turn(0)  # The last rank to end hands it back.
        except BaseException as error:
            self._give_up(error)
        finally:
            self._end_threads()
        if self._failure:
            raise self._failure

    def wait(self, rank: int, is_over: Callable[[], bool], place: str) -> None:
        """Lets the other ranks run until `is_over()`."""
        if self._failure:
            raise _Abandoned
        if threading.current_thread() is not self._threads[rank]:
            raise RuntimeError("This process group belongs to another rank, or to an earlier call.")
        if not is_over():
            self._waits[rank] = _Wait(is_over, place)
            self._hand_on(rank)
            self._await_turn(rank)
            del self._waits[rank]

    def fail(self, rank: int, evidence: str, mistake: Mistake | None = None) -> NoReturn:
        """Ends the run, and shows the learner's lines at which `rank` stands."""
        own = [frame for frame in self._stack(rank) if not frame.filename.startswith(NOT_THE_LEARNER)]
        code = tuple(f"line {frame.lineno}, in {frame.name}: {frame.line}" for frame in own[-3:])
        self._give_up(CaseFailed(Finding(evidence, mistake or self._out_of_step, code=code)))
        raise _Abandoned

    def _live(self, rank: int, work: Callable[[int], object]) -> None:
        with suppress(_Abandoned):
            try:
                self._await_turn(rank)
                work(rank)
                self._ended.add(rank)
                self._hand_on(rank)
            except BaseException as error:
                self._give_up(error)

    def _hand_on(self, rank: int) -> None:
        left = [other for other in (*range(rank + 1, self.size), *range(rank + 1)) if other not in self._ended]
        ready = [other for other in left if other not in self._waits or self._waits[other].is_over()]
        if left and not ready:
            states = [
                f"rank {other} waits in {self._waits[other].place}" if other in left else f"rank {other} has returned"
                for other in range(self.size)
            ]
            self.fail(min(left), f"Real processes would hang here: {', '.join(states)}.")
        self._running = ready[0] if ready else 0
        self._calls[self._running].put(None)

    def _await_turn(self, rank: int) -> None:
        try:
            while not self._failure:
                with suppress(queue.Empty):
                    self._calls[rank].get(timeout=0.2)  # On Windows, Stop does not end a long wait.
                    break
        except BaseException as error:  # Only rank 0 gets signals. The rank that has the turn is the one to show.
            self._runaway = self._threads[self._running]
            if isinstance(error, Stopped):
                error.frames = self._stack(self._running)
            self._give_up(error)
        if self._failure:
            raise _Abandoned
        self._on_turn(rank)

    def _stack(self, rank: int) -> traceback.StackSummary:
        top = sys._current_frames().get(self._threads[rank].ident or 0)
        frames = traceback.walk_stack(top) if top else ()
        inside = itertools.takewhile(lambda entry: entry[0].f_code is not Turns._live.__code__, frames)
        return traceback.StackSummary.extract(reversed(list(inside)))

    def _give_up(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for calls in self._calls:
            calls.put(None)

    def _end_threads(self) -> None:
        # Not `join`: if a signal interrupts that, Python takes the thread for ended while it runs on.
        end = time.monotonic() + _SECONDS_TO_END
        while (alive := set(self._threads[1:]) & set(threading.enumerate())) and time.monotonic() < end:
            with suppress(Stopped, KeyboardInterrupt):  # A time limit signals until the check has ended.
                if self._runaway and self._runaway in alive:
                    # It may be in a loop of the learner's. Python has no other way to end a thread.
                    ident, self._runaway = ctypes.c_ulong(self._runaway.ident or 0), None
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Abandoned))
                time.sleep(0.0001)
