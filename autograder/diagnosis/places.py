"""Finds the user's line."""

import functools
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from autograder.paths import NOT_THE_LEARNER


class Place(NamedTuple):
    file: str = ""
    line: int = 0


@functools.cache
def is_users(file: str) -> bool:
    is_made_up = file.startswith("<") and not file.startswith(("<ipython", "<stdin"))
    return not (is_made_up or file.startswith(NOT_THE_LEARNER) or "-packages" in file)


def _places() -> Iterator[Place]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if is_users(file):
            yield _before_autograph(frame) if "__autograph_generated" in file else Place(file, frame.f_lineno)
        frame = frame.f_back


def here() -> Place:
    return next(filter(any, _places()), Place())


def is_within(file: str) -> bool:
    """Whether a library's file with this ending is running, between here and the user's line."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return any(name.endswith(file) for name in itertools.takewhile(lambda name: not is_users(name), frames))


def path_here() -> tuple[Place, ...]:
    """All the user's lines on the stack. It tells two uses of one helper apart."""
    return tuple(filter(any, _places())) or (Place(),)


def _before_autograph(frame: FrameType) -> Place:
    """`tf.function` runs a translation of the user's function, which knows where each of its lines came from."""
    caller = frame.f_back
    while caller and not (caller.f_code.co_name == "converted_call" and "converted_f" in caller.f_locals):
        caller = caller.f_back
    sources = caller.f_locals["converted_f"].ag_source_map if caller else {}
    origin = sources.get((frame.f_code.co_filename, frame.f_lineno))
    return Place(origin.loc.filename, origin.loc.lineno) if origin and is_users(origin.loc.filename) else Place()
