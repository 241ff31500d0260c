"""Runs an exercise's cases on an answer and gives the verdict.

The CPU decides it, in the same way on every machine. An answer that passes then runs on the GPU, if there is one.
What goes wrong only there is a caution and costs nothing, because a laptop could not have seen it.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from autograder.checking.capture import captured_output
from autograder.checking.cpu_only import NO_SUCH_GPU, as_on_a_laptop, gpu_means_cpu, noting_gpu_errors
from autograder.checking.devices import choose_device, gpu_trouble
from autograder.checking.draw import Draw
from autograder.checking.exercise import Answer, Case, Exercise
from autograder.checking.explaining import Outcome, explained, program_signature
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.programs import Program
from autograder.checking.raised import explain, is_untouched, learner_lines
from autograder.checking.signatures import Signature
from autograder.checking.state import kept_generators, known_state
from autograder.checking.verdict import CaseFailed, CaseResult, Finding, NotChecked, Stopped, Verdict

VISIBLE_SEED = 0
HIDDEN_SEED = 1

Guard = Callable[[Case], AbstractContextManager[object]]
Earlier = dict[tuple[str, int, str, Answer], Outcome]  # By exercise, seed, case and answer.

_CPU = torch.device("cpu")
_UNTOUCHED = "Replace `raise NotImplementedError()` with your answer, run that cell, then run this one."


@kept_generators()
def judge(
    lesson: str,
    exercise: Exercise,
    names: Mapping[str, object],
    seed: int,
    *,
    stop_at_mistake: bool = False,
    guard: Guard = nullcontext,
    earlier: Earlier | None = None,
) -> Verdict:
    """Looks the answer up in `names`. `stop_at_mistake` saves time, and changes only the list of cases.

    `guard` makes a context for each case, and may end the check by raising Stopped. `earlier` is for a caller that
    judges the mistakes' programs too: a case that one of them ran to explain a failure is not run again.
    """
    device, no_gpu = choose_device()
    exercise = exercise.without_secrets() if seed == VISIBLE_SEED else exercise
    verdict = Verdict(f"{lesson}/{exercise.id}", "failed", hidden=seed != VISIBLE_SEED)
    answer = names.get(exercise.name)
    if exercise.name not in names:
        note = f"`{exercise.name}` is not defined. Run the cell that defines it, and fix any error it shows."
        return replace(verdict, status="not_attempted", note=note)
    if not callable(answer):
        note = f"`{exercise.name}` is of type {type(answer).__name__}, so it cannot be called. "
        return replace(verdict, note=note + "Did another cell use that name? Run your answer's cell again.")

    has_gpu = no_gpu or device != _CPU or torch.cuda.is_initialized()
    on_cpu = partial(as_on_a_laptop, names, hide_gpu=bool(no_gpu)) if has_gpu else noting_gpu_errors
    run = _Run(exercise, answer, seed, guard, on_cpu, earlier)
    outcomes: list[Outcome] = []
    for case in exercise.cases:
        outcomes.append(run.deciding(case))
        result = outcomes[-1].result
        if run.untouched:
            return replace(verdict, status="not_attempted", note=_UNTOUCHED, printed=result.printed)
        if run.stopped or (stop_at_mistake and result.finding and result.finding.mistake not in (None, WRONG_DEVICE)):
            break
    results = [outcome.result for outcome in outcomes]
    if not run.stopped:
        with suppress(Exception):  # An answer can return anything. If that cannot be explained, its failure stands.
            results = explained(exercise, answer, outcomes, seed, run.aside)
    verdict = replace(verdict, cases=tuple(results), stopped=run.stopped, no_gpu=no_gpu)
    if any(result.finding for result in results):
        return verdict  # It never reaches the GPU, which one bad index would stop until the kernel restarts.
    verdict = replace(verdict, status="passed", printed=results[0].printed, caution=run.missing_gpu(device))
    return verdict if device == _CPU else run.on_gpu(device, verdict)


@kept_generators()
def fails(exercise: Exercise, answer: Answer, seed: int, guard: Guard = nullcontext) -> bool:
    """Whether some case fails on the CPU. It stops at the first, and explains nothing."""
    run = _Run(exercise, answer, seed, guard, noting_gpu_errors)
    return any(run.deciding(case).result.finding for case in exercise.cases)


@kept_generators()
def signatures_of(exercise: Exercise, program: Program, seed: int) -> dict[str, Signature | None]:
    attempt = _Run(exercise, print, seed, nullcontext, noting_gpu_errors).aside
    return {case.title: program_signature(program, exercise.name, case, seed, attempt) for case in exercise.cases}


class _GivenUp(Exception):
    """A run that was to explain a failure was stopped. The failure itself stands."""


@dataclass
class _Run:
    """`untouched` says that the answer still raises the starter's error."""

    exercise: Exercise
    answer: Answer
    seed: int
    guard: Guard
    on_cpu: Callable[[], AbstractContextManager[set[str]]]
    earlier: Earlier | None = None
    untouched: bool = False
    stopped: bool = False
    asked_for: set[str] = field(default_factory=set)

    def deciding(self, case: Case) -> Outcome:
        known = self.earlier and self.earlier.pop((self.exercise.id, self.seed, case.title, self.answer), None)
        outcome = known or self.case(case, _CPU)
        finding = outcome.result.finding
        needs_gpu = self.asked_for or (finding and NO_SUCH_GPU.search(finding.evidence))
        if needs_gpu and self.on_cpu is noting_gpu_errors and not self.stopped:
            self.on_cpu = gpu_means_cpu
            return self.case(case, _CPU)
        return outcome

    def aside(self, case: Case, answer: Answer, one_sample: bool) -> Outcome:
        """A run that changes nothing in the verdict. The guard does not take it for the case itself."""
        run = _Run(self.exercise, answer, self.seed, lambda case: self.guard(replace(case, title="")), self.on_cpu)
        outcome = run.case(case, _CPU, one_sample)
        if run.stopped:
            raise _GivenUp
        if self.earlier is not None and not (one_sample or run.untouched or run.asked_for):
            self.earlier[self.exercise.id, self.seed, case.title, answer] = outcome
        return outcome

    def case(self, case: Case, device: torch.device, one_sample: bool = False) -> Outcome:
        exercise = self.exercise
        awkward = exercise.awkward and case is not exercise.cases[0]
        draw = Draw(self.seed, f"{exercise.id}/{case.title}", device, awkward=awkward, one_sample=one_sample)
        finding, compared, not_checked = None, None, ""
        with captured_output() as printed, known_state(draw.seed, device), exercise.around(draw):
            try:
                with ExitStack() as stack:
                    if device == _CPU:
                        stack.callback(self.asked_for.update, stack.enter_context(self.on_cpu()))
                    else:  # A GPU reports an error only when something waits for it.
                        stack.callback(torch.get_device_module(device).synchronize)
                    stack.enter_context(self.guard(case))
                    exercise.run_case(case, self.answer, draw)
            except CaseFailed as failure:
                finding, compared = failure.finding, failure.compared
            except NotChecked as reason:
                not_checked = str(reason)
            except Stopped as stop:
                self.stopped = True
                finding = Finding(stop.reason, code=learner_lines(stop.frames, exercise))
            except (Exception, SystemExit) as error:
                self.untouched = is_untouched(error)
                finding = explain(error, exercise)
        return Outcome(
            CaseResult(case.title, finding, not_checked, str(printed), case.is_secret), compared, draw.has_batch
        )

    def missing_gpu(self, device: torch.device) -> str:
        missing = sorted(self.asked_for - {device.type})
        if not missing:
            return ""
        return (
            f"Your code names the device `{missing[0]}`, which cannot be used here. The check used the CPU in its "
            "place, but outside the check that is an error. Use the device of an input, such as `x.device`."
        )

    def on_gpu(self, device: torch.device, verdict: Verdict) -> Verdict:
        for case in self.exercise.cases:
            try:
                finding = self.case(case, device).result.finding
            except RuntimeError as error:  # A GPU that has stopped also refuses to have its state put back.
                finding = Finding(str(error))
            if not finding:
                continue
            if no_gpu := choose_device()[1] or gpu_trouble(finding.evidence):
                return replace(verdict, no_gpu=no_gpu)
            line = f" ({finding.code[-1]})" if finding.code else ""
            caution = f"On {device} it fails the case “{case.title}”. {finding.evidence}{line}"
            return replace(verdict, caution=f"{caution} This costs no points: the CPU decides the mark.")
        return replace(verdict, device=str(device))
