"""The one path from a submission's notebooks to their scores, shared by `gradschool check` and `gradschool grade`."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from autograder.checking.keys import id_in
from autograder.checking.verdict import Verdict
from autograder.grading.causes import Causes, first_line
from autograder.grading.code import analyse
from autograder.grading.job import Outcome, Step, StepResult
from autograder.grading.master import MasterCell
from autograder.grading.matching import Index
from autograder.grading.repair import answer_cell
from autograder.grading.result import Result, TestResult
from autograder.grading.submission import Part, Submission

_SKIPS_NAMED = 10
_UNTOUCHED = "NotImplementedError"


@dataclass(frozen=True)
class Scored:
    """For each notebook, `outputs` has by slot what each cell that ran printed or raised."""

    result: Result
    parts: list[Part] = field(default_factory=list)
    outputs: list[dict[int, StepResult]] = field(default_factory=list)


def score(submission: Submission, outcome: Outcome, unsound: Mapping[str, Verdict] | None = None) -> Scored:
    """`unsound` are the tests that the instructor's own solution fails."""
    tests: list[TestResult] = []
    unanswered: list[str] = []
    outputs = []
    repairs = ["It could not be finished on the GPU, so it was graded again on the CPU."] if outcome.left_gpu else []
    doubts = [outcome.trouble] if outcome.trouble else []
    for number, part in enumerate(submission.parts):
        pairs = ((submission.job.steps[place], result) for place, result in outcome.results.items())
        ran = [(step, result) for step, result in pairs if step.notebook == number and not result.skipped]
        notebook = _Notebook(part, ran, unsound or {})
        tests += notebook.tests()
        unanswered += notebook.unanswered()
        outputs.append(notebook.outputs)
        where = f"In {part.master.file}: " if len(submission.parts) > 1 and part.was_found else ""
        repairs += [where + repair for repair in notebook.repairs]
        doubts += [where + doubt for doubt in notebook.doubts]
    repairs, doubts = list(dict.fromkeys(repairs)), list(dict.fromkeys(doubts))
    result = Result("needs_review" if doubts else "graded", tests, repairs, doubts, unanswered)
    return Scored(result, submission.parts, outputs)


class _Notebook:
    def __init__(self, part: Part, ran: list[tuple[Step, StepResult]], unsound: Mapping[str, Verdict]) -> None:
        self._part, self._master, self._slots, self._ran = part, part.master, part.rebuilt.slots, ran
        self._unsound = unsound
        self._tries: dict[int, list[StepResult]] = {}
        for step, result in ran:
            self._tries.setdefault(step.slot, []).append(result)
        self.outputs = {place: tries[0] for place, tries in self._tries.items()}
        skips = list(dict.fromkeys(self._skips()))
        more = [f"{len(skips) - _SKIPS_NAMED} more statements failed."] if len(skips) > _SKIPS_NAMED else []
        self.repairs, self.doubts = [*part.rebuilt.repairs, *skips[:_SKIPS_NAMED], *more], list(part.rebuilt.doubts)

    @functools.cached_property
    def _causes(self) -> Causes:
        return Causes(self._ran)

    def _skips(self) -> Iterator[str]:
        """Students read these. An error's message could hold what a hidden test left behind, so it is not given."""
        for place, result in sorted(self.outputs.items()):
            slot = self._slots[place]
            is_starter = slot.master and slot.master.role == "answer" and slot.master.is_untouched(slot.cell)
            for failure in result.failures if not (is_starter or slot.master and slot.master.role == "test") else ():
                what = f"`{first_line(failure.statement.code or slot.cell.source)}`"
                what += f" in the cell `{slot.master.grade_id}`" if slot.master and slot.master.grade_id else ""
                if failure.stopped:
                    yield f"{what} was stopped: {failure.stopped}. The rest of its cell was run."
                elif slot.is_students_code and not slot.is_given and failure.error != _UNTOUCHED:
                    kind = failure.error.partition(":")[0][:60]
                    yield f"{what} failed and was skipped ({kind}). The rest of its cell was run."

    def unanswered(self) -> Iterator[str]:
        slots = self._slots
        for place, slot in enumerate(slots):
            wanted = slot.master
            if wanted is None or wanted.role == "test" or slot.replaced:
                continue
            if not self._part.was_found:
                is_blank = wanted.role in ("answer", "written") or wanted.points is not None
            elif wanted.role in ("answer", "written"):
                is_blank = wanted.is_untouched(slot.cell) or (self._master.is_lesson and not slot.cell.source.strip())
                # Code that a person marks may have gone into a new cell.
                beside = (one for one in slots[max(place - 1, 0) : place + 2] if one.master is None)
                is_blank &= not (wanted.role == "answer" and wanted.points is not None and any(beside))
            else:
                continue
            yield from [self._master.key(wanted)] if is_blank else []

    def tests(self) -> Iterator[TestResult]:
        for place, slot in enumerate(self._slots):
            if slot.master and slot.master.role == "test":
                tries = self._tries.get(place, [])
                # A later try says more than "not defined" or "not attempted" does.
                telling = [one for one in tries if not one.verdict or one.verdict.status != "not_attempted"]
                result = next(iter([one for one in tries if one.passed] or telling or tries), None)
                yield self._test(slot.master, result)
                if result:
                    self.outputs[place] = result
                if len(tries) > 1 and tries[-1].passed:
                    self._explain_second_try(place, slot.master)

    def _test(self, test: MasterCell, result: StepResult | None) -> TestResult:
        cell, points, verdict = self._master.key(test), test.points or 0.0, self._verdict(test, result)
        earned = points if result and result.passed else 0.0
        if result and result.passed and result.value is not None and result.value >= 0:
            earned = min(result.value, points)  # nbgrader's partial credit.
            if result.value > points:
                self.doubts.append(
                    f"`{test.grade_id}` is worth {points:g}, but its last line gives {result.value:g}, which "
                    f"nbgrader takes for an error. {points:g} is counted. If that is no score, end the line with `;`."
                )
        if result and verdict.status == "failed" and (cause := self._other_cause(test, result, verdict)):
            self.doubts.append(f"`{id_in(verdict.key)}` may have failed through no fault of the answer. {cause}")
        places = dict.fromkeys(result.defined_in if result else ())
        judged = [self._slots[place].cell.source for place in places]
        failed_at = result.failures[0].statement.number if result and result.failures else -1
        is_visible = 0 <= failed_at < test.visible_statements
        return TestResult(cell, id_in(test.check) or cell, earned, points, verdict, judged, is_visible)

    def _other_cause(self, test: MasterCell, result: StepResult, verdict: Verdict) -> str:
        names = [test.checked_answer] if test.check else analyse(test.source).reads
        if result.error != _UNTOUCHED and (cause := self._causes.of(result, names)):
            return cause
        theirs = self._unsound.get(self._master.key(test))
        is_alike = theirs and (test.check or theirs.note.partition(":")[0] == verdict.note.partition(":")[0])
        return "Your own solution fails it too." if is_alike and result.error != _UNTOUCHED else ""

    def _verdict(self, test: MasterCell, result: StepResult | None) -> Verdict:
        key = f"{self._master.lesson}/{id_in(test.check) or test.grade_id}"
        if not self._part.was_found:
            return Verdict(key, "not_attempted", note="The notebook was not handed in.")
        if result is None:
            return Verdict(key, "failed", note="This test was not reached, because grading ended early.")
        if result.stopped:
            return Verdict(key, "failed", note=f"Your code was stopped: {result.stopped}.")
        if result.verdict is None and result.passed:
            return Verdict(key, "passed")
        if result.verdict is None:
            code = result.failures[0].statement.code if result.failures else ""
            kind, _, message = result.error.partition(": ")
            at = f" It comes from `{first_line(code)}`." if code else ""
            return Verdict(key, "failed", note=f"{kind or 'Error'}: {message.rstrip('.') or 'no message'}.{at}")
        if result.verdict.status == "not_attempted" and (error := self._definition_error(test.checked_answer)):
            return Verdict(key, "failed", note=f"`{test.checked_answer}` could not be defined: {error}")
        return result.verdict

    def _definition_error(self, name: str) -> str:
        for place, output in self.outputs.items():
            slot = self._slots[place]
            is_its_cell = slot.master is not None and slot.master.defines == name
            if slot.master and is_its_cell and slot.master.is_untouched(slot.cell):
                continue
            # Only if its own statement failed. Otherwise it is the starter, beside a line that does not matter.
            for failure in output.failures:
                if name in analyse(failure.statement.code or slot.cell.source).binds:
                    return failure.error or f"{failure.stopped}."
        return ""

    def _explain_second_try(self, place: int, test: MasterCell) -> None:
        name, slots = test.checked_answer or test.grade_id, self._slots
        steps = (step for step, _ in reversed(self._ran) if step.kind == "code" and step.unless_passed == place)
        again, answer = next((step.slot for step in steps), None), answer_cell(name, slots)
        if again is None:
            self.repairs.append(f"`{name}` needs a cell that is below its test, so it was checked again at the end.")
        elif not slots[again].is_students_code:
            self.repairs.append(
                f"Another cell replaces a name from the lesson's set-up, so `{name}` was checked again with the "
                "lesson's."
            )
        elif answer and len(Index([slot.cell for slot in slots]).versions_of(answer)) > 1:
            self.doubts.append(
                f"The last version of `{name}` fails, but an earlier one passes. The earlier one was given the points."
            )
        else:
            self.repairs.append(f"Another cell reuses the name `{name}`, so its answer cell was run again.")
