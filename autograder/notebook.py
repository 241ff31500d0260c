"""What a learner calls in a notebook, and what the lessons' own cells call."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from autograder.checking.devices import choose_device, hide_unwanted_gpu
from autograder.checking.keys import answer_name, id_in, lesson_in
from autograder.checking.running import HIDDEN_SEED, VISIBLE_SEED
from autograder.checking.verdict import Verdict
from autograder.diagnosis import showing
from autograder.diagnosis.running import Diagnosis
from autograder.display import html, scores, text
from autograder.display.output import show, show_note
from autograder.errors import UserError
from autograder.kernel import events, judging, results
from autograder.learner.saved import saved_notebook
from autograder.learner.standing import course_folder, course_standing, score_rows
from autograder.lessons import find_exercise, load_exercises
from autograder.paths import OWN_CHECKS, SOLUTIONS, mentions
from autograder.source_text import worked_solution

hide_unwanted_gpu()


class CheckFailed(AssertionError):
    """Makes the test cell fail, which is how nbgrader scores it 0."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def check(exercise: str, *, hidden: bool = False) -> None:
    """Checks your answer to an exercise, such as "01_zero_grad/train_step", and shows the verdict.

    Raises an AssertionError unless the answer passes, except on Colab and Kaggle, where that would end Run All.
    `hidden` runs the same cases on other inputs.
    """
    judged = judging.judge_here(exercise, sys._getframe(1).f_globals, judging.hidden_seed if hidden else VISIBLE_SEED)
    verdict = judged.verdict
    if hidden and verdict.status == "passed":
        return
    show(html.verdict_html(verdict), text.verdict_text(verdict))
    if judged.ran:
        results.note_result(verdict)
    if verdict.status != "passed" and not _error_would_end_run_all():
        # With the answer's own traceback, `%debug` opens where the answer failed.
        raise _failure(verdict).with_traceback(judged.error.__traceback__ if judged.error else None)


def hint(exercise: str) -> None:
    """Shows a hint for an exercise, such as "01_zero_grad/train_step". Each call shows one more."""
    hints = find_exercise(exercise, events.folder).hints
    with results.changing(lesson_in(exercise)) as record:
        count = record.hints[id_in(exercise)] = min(record.hints.get(id_in(exercise), 0) + 1, len(hints))
    then = ""
    if count < len(hints):
        then = "Run this again for the next hint."
    elif not _why_no_solution(exercise):
        then = f'Still stuck? `autograder.solution("{exercise}")` shows a worked solution.'
    show(html.hints_html(hints[:count], len(hints), then), text.hints_text(hints[:count], len(hints), then))


def solution(exercise: str) -> None:
    """Shows one worked solution to an exercise, once you have taken its last hint or passed it."""
    lesson, wanted = lesson_in(str(exercise)), id_in(str(exercise))
    parts = [one for one in load_exercises(lesson, events.folder).values() if wanted in (one.id, one.name)]
    parts = parts or [find_exercise(exercise, events.folder)]
    record = results.record_of(lesson)
    left = min(len(part.hints) - record.hints.get(part.id, 0) for part in parts)
    has_passed = any(part.id in record.results and record.results[part.id].status == "passed" for part in parts)
    if reason := _why_no_solution(exercise):
        show_note(reason)
    elif left > 0 and not has_passed:
        call = f'autograder.hint("{lesson}/{parts[0].id}")'
        show_note(f"The solution comes after the last hint. Hints left: {left}. Run `{call}` for the next one.")
    else:
        words = f"One solution to `{parts[0].name}`. Others pass too. Read it, then write yours without looking."
        show_note(words, worked_solution(SOLUTIONS / lesson / f"{lesson}.py", parts[0].name))


def scoreboard(lesson: str, points: Mapping[str, float] | None = None) -> None:
    """Shows the latest result of each test cell. Without `points`, those of the lesson's notebook are used."""
    notebook = saved_notebook(events.folder, lesson := str(lesson))
    points = points or (notebook and notebook.points) or dict.fromkeys(load_exercises(lesson, events.folder), 1)
    if not points:
        raise UserError(f"There is no lesson {lesson!r}. Use the name of the notebook, without .ipynb.")
    rows = score_rows(events.folder, lesson, points, *results.live(events.folder, lesson))
    show(html.scoreboard_html(lesson, rows), scores.scoreboard_text(lesson, rows))


def progress() -> None:
    """Shows your points in the whole course, and where to go on."""
    course = course_standing(course_folder(events.folder), results.live)
    show(html.progress_html(course, events.folder), scores.course_text(course))


def diagnose() -> Diagnosis:
    """Use it as `with autograder.diagnose():` around a training loop. It then shows the loop's silent faults."""
    return Diagnosis(lambda report: show(showing.as_html(report), showing.as_text(report)))


def solved(lesson: str, *exercises: str) -> bool:
    """Guards a demonstration that uses the learner's answers. Says which of them it cannot use yet."""
    cell = sys._getframe(1)
    waiting, cautions = [], []
    for exercise in exercises:
        name = answer_name(exercise)
        if _is_endless(name, cell.f_globals):
            waiting.append(name)
            continue
        verdict = judging.judge_here(f"{lesson}/{exercise}", cell.f_globals, VISIBLE_SEED).verdict
        waiting += [name] if verdict.status != "passed" else []
        cautions += [f"`{name}` passes, but this cell cannot use it. {verdict.caution}"] if verdict.caution else []
    if waiting:
        needed = ", ".join(dict.fromkeys(waiting))
        print(f"This cell uses your answer to: {needed}. Run it again when the tests for that pass.")
    elif cautions:
        show_note(cautions[0])
    else:
        judging.limit_rest_of_cell(cell)
    return not (waiting or cautions)


def runnable(name: str) -> bool:
    """Guards a demonstration that runs the learner's answer, right or wrong, unless it is known not to end."""
    cell = sys._getframe(1)
    reason = judging.cell_failure(name, cell.f_globals)
    if _is_endless(name, cell.f_globals):
        reason = f"`{name}` had to be stopped in its test, so it is not run here. Correct it, and run its cell again."
    if reason:
        show_note(reason)
    else:
        judging.limit_rest_of_cell(cell)
    return not reason


def training_device() -> torch.device:
    """The device for a lesson's closing run: the GPU, if there is one that works. Says which it is."""
    device, no_gpu = choose_device()
    print(f"Training on {device}. {no_gpu}".strip())
    return device


def use_folder(folder: Path, seed: int = HIDDEN_SEED) -> None:
    """For the grader, whose process does not start in the notebook's folder, and which has its own limits and seed."""
    events.folder, judging.is_limited, judging.hidden_seed = folder, False, seed


def _is_endless(name: str, names: Mapping[str, object]) -> bool:
    return name in judging.endless and judging.endless[name] is names.get(name)


def _why_no_solution(key: str) -> str:
    lesson, name = lesson_in(key), answer_name(id_in(key))
    if (notebook := saved_notebook(events.folder, lesson)) and notebook.about.get("solutions") is False:
        return "Your instructor has turned the solutions off for this course."
    if not SOLUTIONS.is_dir():
        return "The file for Colab and Kaggle holds no solutions. They are in `solutions/` in the course's repository."
    if mentions(events.folder / OWN_CHECKS, name) or not worked_solution(SOLUTIONS / lesson / f"{lesson}.py", name):
        return f"`{name}` is your instructor's own exercise, and its solution is not handed out."
    return ""


def _error_would_end_run_all() -> bool:
    """Colab and Kaggle do not go on past an error, whatever tags the cell has."""
    return ("google.colab" in sys.modules or "KAGGLE_KERNEL_RUN_TYPE" in os.environ) and not events.is_graded()


def _failure(verdict: Verdict) -> CheckFailed:
    # nbgrader's Validate shows only this text, and cuts its lines at 80 characters.
    return CheckFailed("\n".join([text.heading(verdict)[:80], *text.wrap(text.message(verdict), 78)]))
