"""What a check is written with. docs/authors.md describes each name."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autograder.checking.draw import Draw
    from autograder.checking.effects import (
        calls_to,
        expect_no_hooks_left,
        expect_same_modes,
        expect_same_parameters,
        expect_unchanged,
        shares_memory,
    )
    from autograder.checking.exercise import Answer, Exercise, new_exercise
    from autograder.checking.expectations import OneOf, expect, expect_close, expect_raises, expect_type, fail, matches
    from autograder.checking.gradients import expect_gradient
    from autograder.checking.mistakes import Mistake
    from autograder.checking.programs import but
    from autograder.checking.second_device import expect_follows_device

__all__ = [
    "Answer",
    "Draw",
    "Exercise",
    "Mistake",
    "OneOf",
    "but",
    "calls_to",
    "expect",
    "expect_close",
    "expect_follows_device",
    "expect_gradient",
    "expect_no_hooks_left",
    "expect_raises",
    "expect_same_modes",
    "expect_same_parameters",
    "expect_type",
    "expect_unchanged",
    "fail",
    "matches",
    "new_exercise",
    "shares_memory",
]
_PARTS = ("mistakes", "draw", "programs", "exercise", "expectations", "effects", "gradients", "second_device")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the commands which only read verdicts do not wait for torch.
    if name in __all__:
        for part in _PARTS:
            module = importlib.import_module(f"{__name__}.{part}")
            if name in vars(module):
                return vars(module)[name]
    raise AttributeError(f"{__name__} has no {name!r}")
