"""Runs an exercise's cases on an answer and gives the verdict."""

from collections.abc import Mapping

import torch

from autograder.checking.capture import captured_output
from autograder.checking.devices import pick_device
from autograder.checking.draw import Draw
from autograder.checking.exercise import Answer, Case, Exercise
from autograder.checking.raised import explain, is_untouched
from autograder.checking.state import known_state
from autograder.checking.verdict import CaseFailed, CaseResult, NotChecked, Status, Verdict

VISIBLE_SEED = 0
HIDDEN_SEED = 1

_UNTOUCHED = "Replace `raise NotImplementedError()` with your answer, run that cell, then run this one."


def judge(
    lesson: str, exercise: Exercise, names: Mapping[str, object], seed: int, *, stop_at_mistake: bool = False
) -> Verdict:
    """Looks the answer up in `names`. `stop_at_mistake` saves time, and changes only the list of cases."""
    device = pick_device()

    def verdict(status: Status, note: str = "", printed: str = "") -> Verdict:
        key = f"{lesson}/{exercise.id}"
        return Verdict(key, status, () if note else tuple(results), note, printed, str(device), seed != VISIBLE_SEED)

    results: list[CaseResult] = []
    answer = names.get(exercise.name)
    if exercise.name not in names:
        note = f"`{exercise.name}` is not defined. Run the cell that defines it, and fix any error it shows."
        return verdict("not_attempted", note)
    if not callable(answer):
        note = f"`{exercise.name}` is of type {type(answer).__name__}, so it cannot be called. "
        return verdict("failed", note + "Did another cell use that name? Run your answer's cell again.")

    for case in exercise.cases:
        # The CPU first. There a bad index is an ordinary error; on CUDA it would make every later exercise fail too.
        for place in dict.fromkeys([torch.device("cpu"), device]):
            result, untouched = _run_case(exercise, case, answer, seed, place)
            if result.finding:
                break
        if untouched:
            return verdict("not_attempted", _UNTOUCHED, result.printed)
        results.append(result)
        if stop_at_mistake and result.finding and result.finding.mistake:
            break
    failures = [result for result in results if result.finding]
    return verdict("failed") if failures else verdict("passed", printed=results[0].printed)


def _run_case(
    exercise: Exercise, case: Case, answer: Answer, seed: int, device: torch.device
) -> tuple[CaseResult, bool]:
    """Returns the result, and whether the answer still raises the starter's error."""
    draw = Draw(seed, f"{exercise.id}/{case.title}", device)
    finding, not_checked, untouched = None, "", False
    with captured_output() as printed, known_state(draw.seed, device), exercise.around(draw):
        try:
            exercise.run_case(case, answer, draw)
        except CaseFailed as failure:
            finding = failure.finding
        except NotChecked as reason:
            not_checked = str(reason)
        except (Exception, SystemExit) as error:
            untouched = is_untouched(error)
            finding = explain(error, exercise)
    return CaseResult(case.title, finding, not_checked, str(printed)), untouched
