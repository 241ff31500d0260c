"""What a learner calls in a notebook."""

import json
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from autograder.checking.keys import answer_name, lesson_in
from autograder.checking.running import HIDDEN_SEED, VISIBLE_SEED, judge
from autograder.checking.verdict import Verdict
from autograder.display import html, text
from autograder.errors import UserError
from autograder.lessons import find_exercise, load_exercises
from autograder.paths import NOTEBOOKS

_latest: dict[str, Verdict] = {}
_hints_shown: Counter[str] = Counter()
# A kernel starts in its notebook's folder. A learner may leave it later.
_folder = Path.cwd()


class CheckFailed(AssertionError):
    """Makes the test cell fail, which is how nbgrader scores it 0."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def check(exercise: str, *, hidden: bool = False) -> None:
    """Checks your answer to an exercise, such as "01_zero_grad/train_step", and shows the verdict.

    Raises an AssertionError unless the answer passes. `hidden` runs the same cases on other inputs.
    """
    verdict = _judge(exercise, sys._getframe(1).f_globals, HIDDEN_SEED if hidden else VISIBLE_SEED)
    if hidden and verdict.status == "passed":
        return
    _latest[exercise] = verdict
    _show(html.verdict_html(verdict), text.verdict_text(verdict))
    if verdict.status != "passed":
        raise _failure(verdict)


def hint(exercise: str) -> None:
    """Shows a hint for an exercise, such as "01_zero_grad/train_step". Each call shows one more."""
    hints = find_exercise(exercise, _folder).hints
    _hints_shown[exercise] += 1
    shown = hints[: _hints_shown[exercise]]
    _show(html.hints_html(shown, len(hints)), text.hints_text(shown, len(hints)))


def scoreboard(lesson: str, points: Mapping[str, float] | None = None) -> None:
    """Shows the latest result of each test cell. Without `points`, those of the lesson's notebook are used."""
    points = points or _points(lesson) or dict.fromkeys(load_exercises(lesson, _folder), 1)
    if not points:
        raise UserError(f"There is no lesson {lesson!r}. Use the name of the notebook, without .ipynb.")
    rows = [text.ScoreRow(text.exercise_title(n), p, _latest.get(f"{lesson}/{n}")) for n, p in points.items()]
    _show(html.scoreboard_html(lesson, rows), text.scoreboard_text(lesson, rows))


def solved(lesson: str, *exercises: str) -> bool:
    """Guards a demonstration that uses the learner's answers. Says which of them do not pass yet."""
    names = sys._getframe(1).f_globals
    waiting = [e for e in exercises if _judge(f"{lesson}/{e}", names, VISIBLE_SEED).status != "passed"]
    if waiting:
        needed = ", ".join(dict.fromkeys(map(answer_name, waiting)))
        print(f"This cell uses your answer to: {needed}. Run it again when the tests for that pass.")
    return not waiting


def use_folder(folder: Path) -> None:
    """For the grader, whose process does not start in the notebook's folder."""
    global _folder
    _folder = folder


def _points(lesson: str) -> dict[str, float]:
    """The learner's own copy comes first, since an instructor may have changed the points."""
    for folder in (_folder, NOTEBOOKS / lesson):
        with suppress(OSError, ValueError, LookupError, TypeError):
            return json.loads((folder / f"{lesson}.ipynb").read_bytes())["metadata"]["gradschool"]["points"]
    return {}


def _failure(verdict: Verdict) -> CheckFailed:
    # nbgrader's Validate shows only this text, and cuts its lines at 80 characters.
    return CheckFailed("\n".join([text.heading(verdict)[:80], *text.wrap(text.message(verdict), 78)]))


def _judge(key: str, names: Mapping[str, object], seed: int) -> Verdict:
    exercise = find_exercise(key, _folder)
    return judge(lesson_in(key), exercise, names, seed)


def _show(markup: str, plain: str) -> None:
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        ipython.display.display({"text/html": markup, "text/plain": plain}, raw=True)
    else:
        print(plain)
