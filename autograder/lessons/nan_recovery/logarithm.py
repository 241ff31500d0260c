"""A logarithm under a mask, with a gradient that stays finite."""

import math

import torch

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect_close,
    expect_unchanged,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.nan_recovery.masks import (
    by_rows,
    draw_mask,
    expect_dtype_and_device,
    expect_masked_gradient,
    weighted_gradient,
    with_junk,
)

MASKED_TOO_LATE = Mistake(
    "masked-too-late",
    "The values are right, but a masked place gets a NaN gradient.",
    "The backward pass sends 0 to a masked place, and then multiplies it by the slope of the unsafe operation "
    "there. 0 times infinity is NaN. Replace the masked inputs before that operation.",
)
MULTIPLIED_BY_MASK = Mistake(
    "multiplied-by-mask",
    "A masked place holds NaN, as it does when you multiply by the mask.",
    "0 times infinity is NaN, and so is 0 times NaN. `torch.where` and `masked_fill` choose a value and do no "
    "arithmetic.",
)
MASK_IGNORED = Mistake(
    "mask-ignored",
    "A masked place holds the logarithm of its value.",
    "The mask decides which places count. A masked place may hold a positive number too.",
)
MASKED_NOT_ZERO = shared.MASKED_NOT_ZERO.because(
    "If you put a number there before the logarithm, the result holds the logarithm of that number. Which number "
    "has a logarithm of 0?"
)
EPSILON_CHANGES_VALUES = Mistake(
    "epsilon-changes-values",
    "An epsilon changes the logarithm of small values.",
    "Adding a small number, or clamping to it, also changes the allowed values that are below it. Change only the "
    "masked places.",
)

masked_log = Exercise(
    "masked_log",
    hints=[
        "The logarithm must never see a masked value, not even one whose result you throw away.",
        "Which input has a logarithm of 0 and a finite slope?",
        "Use `torch.where` or `masked_fill` to put that input in the masked places. Take the logarithm afterwards.",
    ],
)

_EPSILONS = [10.0**-power for power in range(3, 21)] + [torch.finfo(torch.float32).eps]


def _logs(values: list[float], allowed: list[bool]) -> list[float]:
    return [math.log(value) if keep else 0.0 for value, keep in zip(values, allowed, strict=True)]


@masked_log.case("allowed places hold the logarithm, and masked places hold 0")
def log_values(answer: Answer, draw: Draw) -> None:
    x, mask = draw.uniform(3, 4, low=1.5, high=5.0), draw_mask(draw, 3, 4)
    with expect_unchanged(x=x, mask=mask):
        result = answer(x, mask)
    right = by_rows(_logs, x, mask)
    filled = OneOf(
        lambda: right.masked_fill(~mask, -math.inf),
        *(lambda epsilon=epsilon: right.masked_fill(~mask, math.log(epsilon)) for epsilon in [*_EPSILONS, 1e-30]),
    )
    expect_close(result, right, mistakes={MASK_IGNORED: x.log(), MASKED_NOT_ZERO: filled})


@masked_log.case("a masked place may hold anything")
def log_of_junk(answer: Answer, draw: Draw) -> None:
    mask = draw_mask(draw, 2, 3, 4)
    x = with_junk(draw.uniform(2, 3, 4, low=0.2, high=5.0), mask)
    signatures = OneOf(x.log() * mask, (x * mask + ~mask).log(), (x + 1e-8).log() * mask)
    expect_close(answer(x.clone(), mask.clone()), by_rows(_logs, x, mask), mistakes={MULTIPLIED_BY_MASK: signatures})


@masked_log.case("the gradient is 1 / x in allowed places, and 0 in masked places")
def log_gradient(answer: Answer, draw: Draw) -> None:
    mask = draw_mask(draw, 3, 5)
    x = with_junk(draw.uniform(3, 5, low=0.2, high=5.0), mask)
    found, weights = weighted_gradient(answer, x, mask, by_rows(_logs, x, mask), None)
    expect_masked_gradient(found, torch.where(mask, weights / x, 0.0), {MASKED_TOO_LATE: ~mask}, None)


@masked_log.case("very small allowed values keep their exact logarithm")
def log_of_tiny(answer: Answer, draw: Draw) -> None:
    mask = draw_mask(draw, 2, 4)
    x = draw.uniform(2, 4, low=1.0, high=9.0) * 1e-30
    floors = OneOf(*(lambda epsilon=epsilon: mask * math.log(epsilon) for epsilon in _EPSILONS))
    result = answer(x.clone(), mask.clone())
    expect_close(
        result, by_rows(_logs, x, mask), mistakes={EPSILON_CHANGES_VALUES: floors}, given="`x` is about 1e-30."
    )


@masked_log.case("the result has the dtype and the device of `x`")
def log_dtype_and_device(answer: Answer, draw: Draw) -> None:
    expect_dtype_and_device(answer, draw, _logs)
