"""Explains an exception in the learner's terms: their lines, and none of ours."""

import re
import site
import sysconfig
import traceback
from pathlib import Path

from autograder.checking.exercise import Exercise
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.second_device import MISMATCH
from autograder.checking.verdict import Finding

NOT_THE_LEARNER = (
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)


def _learner_frames(error: BaseException, exercise: Exercise) -> list[traceback.FrameSummary]:
    check_files = {case.run.__code__.co_filename for case in exercise.cases}
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(NOT_THE_LEARNER)
        and frame.filename not in check_files
        and "__autograph_generated" not in frame.filename
    ]


def is_untouched(error: BaseException) -> bool:
    """The starter raises NotImplementedError with no message. PyTorch's own always has one."""
    return isinstance(error, NotImplementedError) and not str(error)


def explain(error: BaseException, exercise: Exercise) -> Finding:
    full = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    summary = full if len(full) <= 500 else full[:500] + " …"
    frames = _learner_frames(error, exercise)
    code = tuple(f"line {frame.lineno}, in {frame.name}: {frame.line}" for frame in frames[-3:])

    named = [mistake for mistake, pattern in exercise.errors.items() if re.search(pattern, full, re.DOTALL)]
    mistake = WRONG_DEVICE if MISMATCH.search(full) else named[0] if len(named) == 1 else None
    if isinstance(error, MemoryError) or "can't allocate memory" in full:
        return Finding("Your code ran out of memory.", code=code)
    if frames:
        return Finding(f"Your code raised {summary}", mistake, code=code)
    if isinstance(error, TypeError) and re.search(r"\(\) (takes|missing|got an unexpected)", full):
        return Finding(f"The check could not call your code: {error}. Keep the arguments as the exercise gives them.")
    return Finding(f"Your code ran, but using what it made raised {summary}", mistake, unexplained=not mistake)
