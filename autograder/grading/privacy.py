"""What a student may be told of a test: nothing of its hidden inputs, cases or statements."""

from dataclasses import replace

from autograder.checking.verdict import CaseResult, Finding, Verdict
from autograder.grading.master import MasterCell
from autograder.grading.result import TestResult

_ON_OTHER_INPUTS = "Your answer passes on the inputs in the notebook, but not on the others that grading uses."


def for_student(result: TestResult, test: MasterCell) -> Verdict:
    verdict = result.verdict
    if verdict.status == "not_attempted":
        return Verdict(verdict.key, "not_attempted", note="Not attempted.")
    has_hidden_part = not test.check and test.source != test.blank.source
    # An error there may quote the expected value.
    if has_hidden_part and verdict.status == "failed" and not result.failed_in_view:
        return Verdict(verdict.key, "failed", note="This test does not pass.")
    verdict = replace(verdict, no_gpu="")  # It is about the instructor's machine.
    if not verdict.hidden:
        return verdict
    # The evidence, the picture and what was printed would all show the hidden inputs.
    cases = [
        CaseResult(
            "a case that only grading has" if case.is_secret else case.title,
            case.finding and Finding(_ON_OTHER_INPUTS, case.finding.mistake),
            "not here" if case.is_secret and case.not_checked else case.not_checked,
        )
        for case in verdict.cases
    ]
    return replace(verdict, cases=tuple(cases), printed="", caution="")
