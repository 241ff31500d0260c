"""Explains an exception in the learner's terms: their lines, and none of ours."""

import re
import traceback
from collections.abc import Sequence

from autograder.checking.cpu_only import NO_SUCH_GPU
from autograder.checking.exercise import Exercise
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.second_device import MISMATCH
from autograder.checking.verdict import Finding
from autograder.paths import NOT_THE_LEARNER


def learner_lines(frames: Sequence[traceback.FrameSummary], exercise: Exercise) -> tuple[str, ...]:
    """The last few of the learner's own lines in a stack."""
    check_files = {case.run.__code__.co_filename for case in exercise.cases}
    lines = [
        f"line {frame.lineno}, in {frame.name}: {frame.line}"
        for frame in frames
        if not frame.filename.startswith(NOT_THE_LEARNER)
        and frame.filename not in check_files
        and "__autograph_generated" not in frame.filename
    ]
    return tuple(lines[-3:])


def is_untouched(error: BaseException) -> bool:
    """The starter raises NotImplementedError with no message. PyTorch's own always has one."""
    return isinstance(error, NotImplementedError) and not str(error)


def explain(error: BaseException, exercise: Exercise) -> Finding:
    full = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    summary = full if len(full) <= 500 else full[:500] + " …"
    code = learner_lines(traceback.extract_tb(error.__traceback__), exercise)

    named = [mistake for mistake, pattern in exercise.errors.items() if re.search(pattern, full, re.DOTALL)]
    mistake = WRONG_DEVICE if MISMATCH.search(full) else named[0] if len(named) == 1 else None
    if isinstance(error, MemoryError) or "can't allocate memory" in full:
        return Finding("Your code ran out of memory.", code=code)
    if NO_SUCH_GPU.search(full):
        first = re.split(r"\.\s", summary)[0]
        return Finding(f"Your code needs a GPU: {first}. Use the device of an input, such as `x.device`.", code=code)
    if code:
        return Finding(f"Your code raised {summary}", mistake, code=code)
    if isinstance(error, TypeError) and re.search(r"\(\) (takes|missing|got an unexpected)", full):
        return Finding(f"The check could not call your code: {error}. Keep the arguments as the exercise gives them.")
    return Finding(f"Your code ran, but using what it made raised {summary}", mistake, unexplained=not mistake)
