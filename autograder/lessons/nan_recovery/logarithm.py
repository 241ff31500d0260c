"""A logarithm under a mask, with a gradient that stays finite."""

import math

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect_close,
    matches,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.nan_recovery.masks import (
    EPSILON_CHANGES_VALUES,
    EPSILONS,
    MASK_INVERTED,
    by_layout,
    by_rows,
    draw_mask,
    expect_dtype_and_device,
    expect_masked_gradient,
    result_of,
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
LARGE_VALUES_CUT = Mistake(
    "large-values-cut",
    "Very large allowed values get a logarithm that is too small.",
    "An upper limit, such as that of `clamp`, also changes the allowed values above it. Change only the masked places.",
)
SMALL_VALUES_LOST = Mistake(
    "small-values-lost",
    "Ordinary values get the right logarithm, but very small ones do not.",
    "In float32, `1 + 1e-30` is 1. Arithmetic on the allowed values, or a threshold, can lose them. Pass them to the "
    "logarithm as they are.",
)
GRADIENT_LIMITED = Mistake(
    "gradient-limited",
    "The gradient is wrong for very small or very large allowed values.",
    "It is `1 / x` there too. Do not put an epsilon or a limit on the gradient.",
)
ONLY_ALLOWED_RETURNED = Mistake(
    "only-allowed-returned",
    "You returned only the allowed places, in one flat row.",
    "`x[mask]` drops the masked places, and the shape with them. Put the values back into a tensor of the old shape.",
)

masked_log = new_exercise(
    "masked_log",
    errors={shared.TENSOR_AS_CONDITION: "Boolean value of Tensor with"},
    hints=[
        "The logarithm must never see a masked value, not even one whose result you throw away.",
        "Which input has a logarithm of 0 and a finite slope?",
        "Use `torch.where` or `masked_fill` to put that input in the masked places. Take the logarithm afterwards.",
    ],
)


def _logs(values: list[float], allowed: list[bool]) -> list[float]:
    return [math.log(value) if keep else 0.0 for value, keep in zip(values, allowed, strict=True)]


def _expect_gradient(answer: Answer, x: Tensor, mask: Tensor, given: str = "") -> None:
    found, weights = weighted_gradient(answer, x, mask, by_rows(_logs, x, mask), None, given)
    right = torch.where(mask, weights / x, 0.0)
    mistakes: dict[Mistake, object] = {
        MASKED_TOO_LATE: lambda: right.masked_fill(~mask & found.isnan(), math.nan),
        GRADIENT_LIMITED: lambda: found.where(mask & (x.log().abs() > 10), right),
    }
    expect_masked_gradient(found, right, mask, mistakes, None)


@masked_log.case("allowed places hold the logarithm, and masked places hold 0")
def log_values(answer: Answer, draw: Draw) -> None:
    shape = draw.sizes(2, low=3, high=5)
    x, mask = draw.uniform(*shape, low=1.5, high=5.0), draw_mask(draw, *shape)
    result, right = result_of(answer, x, mask), by_rows(_logs, x, mask)
    mistakes: dict[Mistake, object] = {
        MASK_IGNORED: x.log(),
        MASK_INVERTED: lambda: by_rows(_logs, x, ~mask),
        ONLY_ALLOWED_RETURNED: right[mask],
        MASKED_NOT_ZERO: lambda: right.where(mask | (result - x.log()).abs().lt(1e-3), result),
    }
    expect_close(result, right, mistakes=mistakes)


@masked_log.case("a masked place may hold anything")
def log_of_junk(answer: Answer, draw: Draw) -> None:
    shape = [draw.size(2, 3), draw.size(2, 4), draw.size(4, 5)]
    mask = draw_mask(draw, *shape)
    x = draw.laid_out(with_junk(draw.uniform(*shape, low=0.2, high=5.0), mask))
    result, right = result_of(answer, x, mask), by_rows(_logs, x, mask)
    nan = {MULTIPLIED_BY_MASK: lambda: right.masked_fill(~mask & result.isnan(), math.nan)}
    expect_close(result, right, mistakes=by_layout(answer, x, mask, result, right) or nan)


@masked_log.case("the gradient is 1 / x in allowed places, and 0 in masked places")
def log_gradient(answer: Answer, draw: Draw) -> None:
    shape = [draw.size(3, 4), draw.size(5, 6)]
    mask = draw_mask(draw, *shape)
    # 1 is the value that most answers put in the masked places.
    x = draw.uniform(*shape, low=0.2, high=5.0).index_fill(0, mask.new_zeros(1, dtype=torch.long), 1.0)
    _expect_gradient(answer, with_junk(x, mask), mask)


@masked_log.case("very small and very large allowed values keep their exact logarithm and gradient")
def log_of_tiny(answer: Answer, draw: Draw) -> None:
    mask, digits = draw_mask(draw, 2, 4), draw.uniform(2, 4, low=1.0, high=9.0)
    x = digits * 1e-30
    floors = (mask * one.log() for epsilon in [*EPSILONS, 1e-30] for one in (x + epsilon, x.clamp(min=epsilon)))
    result, right = result_of(answer, x, mask), by_rows(_logs, x, mask)
    if not matches(result, right):
        named: dict[Mistake, object] = {}
        if matches(answer(digits, mask), by_rows(_logs, digits, mask), 1e-2):
            named = {
                EPSILON_CHANGES_VALUES if any(matches(result, one) for one in floors) else SMALL_VALUES_LOST: result
            }
        expect_close(result, right, mistakes=named, given="`x` is about 1e-30.")
    _expect_gradient(answer, x, mask)

    x = digits * 1e37
    result, right = result_of(answer, x, mask), by_rows(_logs, x, mask)
    cut = {LARGE_VALUES_CUT: lambda: mask * result.max().clamp(0, 80)}
    expect_close(result, right, mistakes=cut, given="`x` is about 1e37.")


@masked_log.case("`x` may have any shape, and the mask may allow every place or none")
def log_edges(answer: Answer, draw: Draw) -> None:
    for shape, allowed in [((draw.size(),), False), ((1, draw.size(), 1), True), ((), True)]:
        x = draw.uniform(*shape, low=1.5, high=5.0) * allowed
        given = f"`x` has shape {shape}, and {'every' if allowed else 'no'} place is allowed."
        _expect_gradient(answer, x, torch.full_like(x, allowed, dtype=torch.bool), given)


@masked_log.case("the result has the dtype and the device of `x`")
def log_dtype_and_device(answer: Answer, draw: Draw) -> None:
    expect_dtype_and_device(answer, draw, _logs)
    x, mask = draw.uniform(2, 4, low=1.5, high=5.0).half(), draw_mask(draw, 2, 4)
    expect_close(result_of(answer, x, mask), by_rows(_logs, x, mask))
