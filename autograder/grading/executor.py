"""Where jobs run: on this machine, or on a cluster behind the same interface."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from autograder.grading.job import Job, Outcome, Ready, Settings
from autograder.grading.sandbox.launch import Launcher, make_launcher
from autograder.grading.sandbox.supervise import Supervisor


class Executor(Protocol):
    """`slots` is how many jobs run at once."""

    slots: int

    def probe(self) -> list[Ready]:
        """One for each machine. Raises UserError if one of them cannot run the lesson."""

    def submit(self, job: Job) -> Future[Outcome]: ...

    def close(self) -> None:
        """Ends the jobs that are still running, and leaves no process."""


class LocalExecutor:
    def __init__(self, settings: Settings, slots: int = 1, launcher: Launcher | None = None) -> None:
        """Pass a `launcher` that is already warming up, to save time."""
        self.slots = slots
        self._launcher = launcher or make_launcher(settings.lesson, fork=settings.fork)
        self._supervisor = Supervisor(self._launcher, settings)
        self._threads = ThreadPoolExecutor(slots)
        self._launcher.prepare(settings)

    def probe(self) -> list[Ready]:
        return [self._supervisor.probe()]

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self._supervisor.run, job)

    def close(self) -> None:
        self._supervisor.close()
        self._threads.shutdown(cancel_futures=True)
        self._launcher.close()
