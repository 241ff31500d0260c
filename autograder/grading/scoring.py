"""The one path from a notebook to its scores, shared by `gradschool check` and `gradschool grade`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autograder.checking.keys import answer_name, id_in
from autograder.checking.verdict import Verdict
from autograder.grading.code import analyse
from autograder.grading.finding import Found, own_modules
from autograder.grading.job import Job, Outcome, Step, StepResult
from autograder.grading.master import Master, MasterCell
from autograder.grading.matching import versions_of
from autograder.grading.plan import plan
from autograder.grading.reading import Cell
from autograder.grading.repair import Rebuilt, Slot, answer_cell, rebuild
from autograder.grading.result import Result, TestResult
from autograder.paths import OWN_CHECKS


@dataclass(frozen=True)
class Submission:
    """A rebuilt notebook, and the job that runs it."""

    master: Master
    rebuilt: Rebuilt
    job: Job


@dataclass(frozen=True)
class Scored:
    """`outputs` has, by slot, what each cell that ran printed or raised."""

    result: Result
    slots: list[Slot] = field(default_factory=list)
    outputs: dict[int, StepResult] = field(default_factory=dict)


def prepare(master: Master, found: Found, *, demonstrations: bool = False) -> Submission:
    submission = prepare_cells(master, found.notebook.cells, demonstrations=demonstrations)
    submission.rebuilt.repairs[:0] = found.repairs
    submission.rebuilt.doubts[:0] = found.doubts
    # checks.py is the instructor's alone: a student's file of that name could otherwise supply a lesson's checks.
    modules = {name: code for name, code in own_modules(found.path.parent).items() if name != OWN_CHECKS}
    return replace(submission, job=replace(submission.job, files=modules | master.files))


def prepare_cells(master: Master, cells: list[Cell], *, demonstrations: bool = False) -> Submission:
    rebuilt = rebuild(master, cells)
    return Submission(master, rebuilt, Job(plan(rebuilt.slots, demonstrations=demonstrations), master.files))


def score(submission: Submission, outcome: Outcome) -> Scored:
    slots = submission.rebuilt.slots
    ran = [pair for pair in zip(submission.job.steps, outcome.results, strict=False) if not pair[1].skipped]
    outputs = {step.slot: result for step, result in reversed(ran) if step.kind == "code"}
    repairs, doubts = list(submission.rebuilt.repairs), list(submission.rebuilt.doubts)
    doubts += [outcome.trouble] if outcome.trouble else []
    repairs += ["It could not be finished on the GPU, so it was graded again on the CPU."] if outcome.left_gpu else []
    repairs += [
        f"{_describe(slots[place])} was stopped: {result.stopped}. Only its definitions were kept."
        for place, result in sorted(outputs.items())
        if result.stopped
    ]
    tests = []
    for place, slot in enumerate(slots):
        if slot.master and slot.master.role == "test":
            tries = [result for step, result in ran if step.slot == place]
            tests.append(_test_result(submission.master.lesson, slot.master, tries, slots, outputs))
            if len(tries) > 1 and tries[-1].passed:
                _explain_second_try(tests[-1].exercise, _passed_after(place, ran), slots, repairs.append, doubts.append)
    unanswered = [
        slot.master.grade_id
        for slot in slots
        if slot.master and slot.master.role in ("answer", "written") and not slot.replaced
        if slot.master.is_untouched(slot.cell) or not slot.cell.source.strip()
    ]
    repairs, doubts = list(dict.fromkeys(repairs)), list(dict.fromkeys(doubts))
    return Scored(Result("needs_review" if doubts else "graded", tests, repairs, doubts, unanswered), slots, outputs)


def _describe(slot: Slot) -> str:
    if slot.master and slot.master.grade_id:
        return f"The cell `{slot.master.grade_id}`"
    return f"The cell that starts `{slot.cell.source.strip().partition(chr(10))[0][:40]}`"


def _test_result(
    lesson: str, test: MasterCell, tries: list[StepResult], slots: list[Slot], outputs: dict[int, StepResult]
) -> TestResult:
    exercise, points = id_in(test.check) or test.grade_id, test.points or 0.0
    key, name = f"{lesson}/{exercise}", answer_name(exercise)
    # A later try says more than "not defined" or "not attempted" does.
    telling = [result for result in tries if not result.verdict or result.verdict.status != "not_attempted"]
    result = next(iter([result for result in tries if result.passed] or telling or tries), None)
    if result is None:
        verdict = Verdict(key, "failed", note="This test was not reached, because grading ended early.")
    elif result.stopped:
        verdict = Verdict(key, "failed", note=f"Your code was stopped: {result.stopped}.")
    elif result.verdict is None:
        verdict = Verdict(key, "passed" if result.passed else "failed", note=result.error or "The test passes.")
    elif result.verdict.status == "not_attempted" and (error := _definition_error(name, slots, outputs)):
        verdict = Verdict(key, "failed", note=f"The cell that defines `{name}` did not run to its end: {error}")
    else:
        verdict = result.verdict
    earned = points if result and result.passed else 0.0
    if result and result.passed and result.value is not None and 0 <= result.value <= points:
        earned = result.value  # nbgrader's partial credit.
    judged = [slots[place].cell.source for place in dict.fromkeys(result.defined_in if result else ())]
    return TestResult(test.grade_id, exercise, earned, points, verdict, judged)


def _definition_error(name: str, slots: list[Slot], outputs: dict[int, StepResult]) -> str:
    for place, output in outputs.items():
        slot = slots[place]
        is_its_cell = slot.master is not None and slot.master.defines == name
        if slot.master and is_its_cell and slot.master.is_untouched(slot.cell):
            continue
        if (is_its_cell or name in analyse(slot.cell.source).binds) and (output.error or output.stopped):
            return output.error or f"{output.stopped}."
    return ""


def _passed_after(test: int, ran: list[tuple[Step, StepResult]]) -> int | None:
    """The last cell that had to be run again before the test passed."""
    return next((step.slot for step, _ in reversed(ran) if step.kind == "code" and step.unless_passed == test), None)


def _explain_second_try(
    exercise: str, again: int | None, slots: list[Slot], repair: Callable[[str], None], doubt: Callable[[str], None]
) -> None:
    name = answer_name(exercise)
    answer = answer_cell(name, slots)
    if again is None:
        repair(f"`{name}` needs a cell that is below its test, so it was checked again at the end.")
    elif not slots[again].is_students_code:
        repair(
            f"Another cell replaces a name from the lesson's set-up, so `{name}` was checked again with the lesson's."
        )
    elif answer and len(versions_of(answer, [slot.cell for slot in slots])) > 1:
        doubt(f"The last version of `{name}` fails, but an earlier one passes. The earlier one was given the points.")
    else:
        repair(f"Another cell reuses the name `{name}`, so its answer cell was run again.")
