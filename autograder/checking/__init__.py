"""What a check is written with. docs/authors.md describes each name."""

from autograder.checking.draw import Draw
from autograder.checking.effects import (
    calls_to,
    expect_no_hooks_left,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
    shares_memory,
)
from autograder.checking.exercise import Answer, Exercise
from autograder.checking.expect import OneOf, expect, expect_close, expect_raises, expect_type, fail, matches
from autograder.checking.gradients import expect_gradient
from autograder.checking.mistakes import Mistake
from autograder.checking.second_device import expect_follows_device

__all__ = [
    "Answer",
    "Draw",
    "Exercise",
    "Mistake",
    "OneOf",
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
    "shares_memory",
]
