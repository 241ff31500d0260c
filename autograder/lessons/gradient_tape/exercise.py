"""An exercise whose cases run TensorFlow, and whose errors are cleared of TensorFlow's wrapping."""

import linecache
import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autograder.checking import Answer, Draw, Exercise, Mistake, new_exercise
from autograder.checking.exercise import Case
from autograder.checking.raised import explain
from autograder.checking.verdict import CaseFailed, Finding
from autograder.lessons.gradient_tape.mistakes import COMMON_ERRORS
from autograder.lessons.gradient_tape.state import known_tensorflow_state
from autograder.paths import NOT_THE_LEARNER

# AutoGraph and graph execution write a traceback into the message: a place, and often a line of code under it.
_FRAME = re.compile(r'^ *File "(?P<file>.+?)", line (?P<line>\d+), in (?P<name>\S+).*\n?(?: {4,}(?!File ).*\n?)?', re.M)
_NOISE = re.compile(
    r"\x1b\[\d*m| at 0x\w+|\{\{.*?\}\}[ =]*|\[\[.*?\]\]\s*\[Op:.*|Detected at node .*|<stack traces unavailable>"
    r"|, value=\[[^>]*(?=>)|(Arguments received by|Received args:)[\s\S]*"
)
_LIMIT = 400


class TapeExercise(Exercise):
    def run_case(self, case: Case, answer: Answer, draw: Draw) -> None:
        try:
            case.run(answer, draw)
        except Exception as error:
            if _cause(error) == "NotImplementedError":
                raise NotImplementedError from None
            raise CaseFailed(_explain(error, self)) from None


def tape_exercise(name: str, hints: Sequence[str], errors: Mapping[Mistake, str] | None = None) -> Exercise:
    errors = {**COMMON_ERRORS, **(errors or {})}
    return new_exercise(name, hints, errors, kind=TapeExercise, around=known_tensorflow_state)


def _cause(error: Exception) -> str:
    """The type and message of the error that was first raised, on one line."""
    wrapped = getattr(error, "ag_error_metadata", None)
    text = wrapped.cause_message if wrapped else f"{type(error).__name__}: {error}"
    return " ".join(_NOISE.sub("", _FRAME.sub("", text)).split()).removesuffix(":")


def _learner_lines(error: Exception) -> tuple[str, ...]:
    places = [(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(frame["file"], int(frame["line"]), frame["name"]) for frame in _FRAME.finditer(str(error))]
    # The stack that a graph remembers also holds whatever started the check. The answer's frames come after ours.
    start = max((i for i, place in enumerate(places) if place[0] == __file__), default=0)
    lines = [
        f"line {line}, in {name}: {linecache.getline(file, line).strip()}"
        for file, line, name in places[start:]
        if not file.startswith(NOT_THE_LEARNER) and "__autograph_generated" not in file
    ]
    return tuple(dict.fromkeys(lines))[-3:]


def _explain(error: Exception, exercise: Exercise) -> Finding:
    finding, cause, code = explain(error, exercise), _cause(error), _learner_lines(error)
    named = [mistake for mistake, pattern in exercise.errors.items() if re.search(pattern, cause)]
    mistake = named[0] if len(named) == 1 else finding.mistake
    summary = cause if len(cause) <= _LIMIT else cause[:_LIMIT] + " …"
    if code:
        return Finding(f"Your code raised {summary}", mistake, code=code)
    if finding.evidence.startswith("Your code ran, but"):
        return replace(finding, evidence=f"Your code ran, but using what it made raised {summary}", mistake=mistake)
    # AutoGraph's generated files look like the learner's to `explain`, and their message holds a traceback.
    return Finding(f"Your code raised {summary}", mistake) if "File " in finding.evidence else finding
