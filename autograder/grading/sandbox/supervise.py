"""Takes a job through workers, one notebook at a time. If a worker has to be ended, a new one does the rest."""

import itertools
import math
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from autograder.checking.keys import answer_name, id_in
from autograder.grading.code import Flow, analyse
from autograder.grading.job import (
    Failure,
    Job,
    MachineTrouble,
    Outcome,
    Ready,
    Request,
    Settings,
    Statement,
    Step,
    StepResult,
)
from autograder.grading.sandbox.conversation import Conversation
from autograder.grading.sandbox.launch import Launcher
from autograder.grading.sandbox.scratch import Scratch
from autograder.grading.sandbox.watch import Clock, patience

_MAX_WORKERS = 50  # For one notebook.
_WRITE_FAILED = re.compile(r"No space left|quota exceeded|unexpected pos|file write failed|disk is full")


class _GpuFailed(Exception):
    """The GPU has stopped or is full. That may be a classmate's doing, and must cost no exercise its points."""


class _OutOfTime(Exception):
    pass


@dataclass
class _Progress:
    """What is known of a job's steps, by their place in it. `spent` leaves out what had to be run twice."""

    steps: list[Step]
    results: dict[int, StepResult] = field(default_factory=dict)
    stops: dict[int, list[Failure]] = field(default_factory=lambda: defaultdict(list))
    slow: dict[int, list[Statement]] = field(default_factory=lambda: defaultdict(list))
    spent: Clock = Clock()
    deadline: float = math.inf

    def still_to_run(self, places: list[int]) -> dict[int, Step]:
        """A new worker runs the earlier cells again, but not what was stopped, or what is slow and not needed."""
        left = [self.steps[place] for place in places if place not in self.results]
        flow = Flow(self.steps[place].source for place in places)
        wanted = [name for step in left for name in (answer_name(id_in(step.check)), *analyse(step.source).reads)]
        needed = flow.needs(wanted) if any(self.slow.values()) else set()
        todo = {}
        for place in places:
            step, is_done = self.steps[place], place in self.results
            # Second tries run the same cell as another step.
            stopped = [
                stop.statement.number
                for other, stops in self.stops.items()
                if self.steps[other].slot == step.slot and other in places
                for stop in stops
            ]
            if step.kind != "code" and not is_done:
                todo[place] = step
            elif -1 not in stopped and step.kind != "check" and not (is_done and self.results[place].skipped):
                idle = [one.number for one in self.slow[place] if not flow.may_change(one.code, needed)]
                draws = step.draws and not is_done
                todo[place] = replace(step, left_out=(*stopped, *idle), draws=draws)
            else:
                self.results.setdefault(place, StepResult())
        return todo

    def outcome(self, trouble: str = "") -> Outcome:
        results = {}
        for place, result in sorted(self.results.items()):
            stops = self.stops[place]
            failures = sorted(
                [*stops, *(one for one in result.failures if one.error)], key=lambda f: f.statement.number
            )
            results[place] = msgspec.structs.replace(result, failures=tuple(failures))
        return Outcome(results, trouble)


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
        with self._scratch(self._settings, Job([])) as scratch, self._worker(scratch, Job([]), []) as (_, ready):
            return ready

    def run(self, job: Job) -> Outcome:
        """Raises MachineTrouble if the outcome would say more about the machine than about the work."""
        with suppress(MachineTrouble):  # It may have been a moment's.
            return self._on_any_device(job)
        return self._on_any_device(job)

    def _on_any_device(self, job: Job) -> Outcome:
        try:
            return self._run(self._settings, job)
        except _GpuFailed:
            return replace(self._run(replace(self._settings, device="cpu"), job), left_gpu=True)

    def _run(self, settings: Settings, job: Job) -> Outcome:
        progress, earlier = _Progress(job.steps, deadline=time.monotonic() + job.seconds), None
        with ExitStack() as kept:
            for _, group in itertools.groupby(range(len(job.steps)), lambda place: job.steps[place].notebook):
                places = list(group)
                try:
                    for count in itertools.count():
                        if count == _MAX_WORKERS:
                            raise _OutOfTime(f"Python had to be started again {count} times")
                        with ExitStack() as stack:
                            scratch = stack.enter_context(self._scratch(settings, job, earlier))
                            if self._advance(scratch, job, progress, places):
                                kept.push(stack.pop_all())
                                earlier = scratch
                                break
                except _OutOfTime as why:
                    return progress.outcome(f"Grading ended early: {why}.")
        return progress.outcome()

    def _advance(self, scratch: Scratch, job: Job, progress: _Progress, places: list[int]) -> bool:
        """Runs one worker. Returns whether it came to the end of the notebook."""
        if time.monotonic() > progress.deadline:
            raise _OutOfTime("the time for one submission was over")
        todo, limits = progress.still_to_run(places), scratch.settings.limits
        tests = [place for place in places if place in progress.results and job.steps[place].kind != "code"]
        passed = [job.steps[place].slot for place in tests if progress.results[place].passed]
        with self._worker(scratch, replace(job, steps=list(todo.values())), passed) as (conversation, ready):
            if ready.no_gpu:
                raise _GpuFailed
            for place, step in todo.items():
                if reason := progress.spent.passed(limits.total_seconds):
                    raise _OutOfTime(reason.replace("it", "the work", 1))
                spent, total = progress.spent, limits.total_seconds
                run = conversation.step(
                    Clock(total - spent.computed, patience(total) - spent.waited), progress.deadline
                )
                # A busy GPU is slow, and its libraries take much memory.
                if ready.device != "cpu" and (
                    run.stops and step.kind == "check" or run.result and run.result.gpu_failed
                ):
                    raise _GpuFailed
                _insist_on_room(run.result, conversation.watch.least_free, limits.disk_megabytes)
                progress.spent += run.clock if run.stops or place not in progress.results else Clock()
                progress.stops[place] += run.stops
                progress.slow[place] += run.slow
                if run.result and not (run.stops and run.result.passed):
                    progress.results.setdefault(place, run.result)
                elif run.result or step.kind != "code":
                    outputs = run.result.outputs if run.result else ()
                    progress.results.setdefault(place, StepResult(outputs=outputs))
                if run.result is None:
                    return place == places[-1] and place in progress.results
        return True

    @contextmanager
    def _scratch(self, settings: Settings, job: Job, earlier: Scratch | None = None) -> Iterator[Scratch]:
        with ExitStack() as stack:
            try:
                root = tempfile.TemporaryDirectory(dir=self._launcher.folder, ignore_cleanup_errors=True)
                scratch = Scratch(Path(stack.enter_context(root)), settings)
                scratch.continue_from(earlier) if earlier else scratch.fill(job.files)
            except OSError as error:
                raise MachineTrouble(f"the files could not be put in {self._launcher.folder} ({error})") from None
            yield scratch

    @contextmanager
    def _worker(self, scratch: Scratch, job: Job, passed: list[int]) -> Iterator[tuple[Conversation, Ready]]:
        conversation = Conversation(self._launcher.start(), scratch, self._closing)
        try:
            request = Request(scratch.settings, str(scratch.root), job.steps, passed, job.given, job.secrets)
            yield conversation, conversation.begin(request)
        finally:
            conversation.end()


def _insist_on_room(result: StepResult | None, least_free: int, allowed_megabytes: int) -> None:
    """A step that failed while the disk was full, or that could not write what it was allowed to, is no result."""
    if result is None or not (result.passed or result.skipped):
        could_not_write = result is not None and _WRITE_FAILED.search(result.words)
        if least_free < (allowed_megabytes << 20 if could_not_write else 2**16):
            raise MachineTrouble(f"the disk of {tempfile.gettempdir()} is full. Free some room, or set TMPDIR")
