"""Log-probabilities under a mask, for huge logits and empty rows."""

import math

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_type,
    expect_unchanged,
    matches,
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

EXP_OVERFLOWS = Mistake(
    "exp-overflows",
    "Logits that are far from 0 give an infinity or NaN.",
    "In float32, `exp` is infinite above 89 and 0 below -104. Subtract the row's largest allowed logit first, or "
    "use a built-in that does.",
)
LOG_OF_SOFTMAX = Mistake(
    "log-of-softmax",
    "A very small probability was rounded to 0 before the logarithm.",
    "The logarithm is then minus infinity. `log_softmax` never forms the probability, so it stays finite.",
)
NORMALISED_OVER_ALL = Mistake(
    "normalised-over-all",
    "The masked logits take a share of the probability.",
    "The allowed places of a row must share all of it. Mask before the softmax, with a value whose `exp` is 0. "
    "A logit of 0 is not that value: its `exp` is 1.",
)
FILL_TOO_HIGH = Mistake(
    "fill-too-high",
    "The masked places take a share of the probability when the allowed logits are very low.",
    "Softmax depends only on the differences within a row. The masked value must be far below every allowed logit.",
)
MASKED_NOT_ZERO = shared.MASKED_NOT_ZERO
EMPTY_ROW = Mistake(
    "empty-row",
    "A row with no allowed place gives NaN.",
    "A softmax over nothing divides 0 by 0. Such a row needs its own treatment, in the values and in the gradient.",
)
NAN_GRADIENT = Mistake(
    "nan-gradient",
    "The values are right, but the gradient holds NaN.",
    "Some operation meets a masked value that it cannot handle, such as the logarithm of a probability of 0. A mask "
    "after that operation hides the value, but not the NaN in its backward pass.",
)
WRONG_AXIS = Mistake(
    "wrong-axis",
    "The softmax runs along the wrong axis.",
    "`dim=-1` is the last axis, however many there are.",
)

masked_log_softmax = Exercise(
    "masked_log_softmax",
    hints=[
        "Mask twice: the logits before the softmax, and the result after it.",
        "Before the softmax, a masked place needs a value whose `exp` is 0, also beside a logit of -1000.",
        "`masked_fill` replaces a value, and passes no gradient to it. Adding or multiplying cannot remove a NaN.",
    ],
)


def _log_shares(values: list[float], allowed: list[bool]) -> list[float]:
    kept = [value for value, keep in zip(values, allowed, strict=True) if keep] or [0.0]
    total = max(kept) + math.log(sum(math.exp(value - max(kept)) for value in kept))
    return [value - total if keep else 0.0 for value, keep in zip(values, allowed, strict=True)]


@masked_log_softmax.case("the allowed places of each row share the probability, and masked places hold 0")
def softmax_values(answer: Answer, draw: Draw) -> None:
    for shape in [(3, 5), (2, 3, 5)]:
        logits, mask = draw.normal(*shape), draw_mask(draw, *shape)
        with expect_unchanged(logits=logits, mask=mask):
            result = expect_type(answer(logits, mask), Tensor)
        right, hidden = by_rows(_log_shares, logits, mask), logits.masked_fill(~mask, -math.inf)
        mistakes: dict[Mistake, object] = {
            NORMALISED_OVER_ALL: OneOf(logits.log_softmax(-1) * mask, (logits * mask).log_softmax(-1) * mask),
            WRONG_AXIS: OneOf(*(hidden.log_softmax(axis).where(mask, 0.0) for axis in range(len(shape) - 1))),
        }
        if result.shape == mask.shape and result.device == mask.device and matches(result[mask], right[mask]):
            mistakes = {MASKED_NOT_ZERO: result} if result[~mask].any() else {}
        expect_close(result, right, mistakes=mistakes)


# Near 1000, neighbouring float32 numbers are 0.00006 apart, and `logits - logsumexp` is no more exact than that.
_LOOSE = 1e-2


def _expect_softmax_gradient(answer: Answer, logits: Tensor, mask: Tensor, mistake: Mistake, places: Tensor) -> None:
    right = by_rows(_log_shares, logits, mask)
    found, weights = weighted_gradient(answer, logits, mask, right, _LOOSE)
    closed_form = mask * (weights - right.exp() * (weights * mask).sum(-1, keepdim=True))
    expect_masked_gradient(found, closed_form, {mistake: places}, _LOOSE)


def _expect_softmax(answer: Answer, logits: Tensor, mask: Tensor, mistake: Mistake, places: Tensor, given: str) -> None:
    """`mistake` is named if the values are right except for some in `places` that are not finite."""
    result, right = expect_type(answer(logits.clone(), mask.clone()), Tensor), by_rows(_log_shares, logits, mask)
    mistakes = {mistake: lambda: torch.where(places & ~result.isfinite(), result, right)}
    expect_close(result, right, mistakes=mistakes, tolerance=_LOOSE, given=given)
    _expect_softmax_gradient(answer, logits, mask, mistake, places)


@masked_log_softmax.case("the gradient is right in allowed places, and 0 in masked places")
def softmax_gradient(answer: Answer, draw: Draw) -> None:
    mask = draw_mask(draw, 3, 5)
    _expect_softmax_gradient(answer, draw.normal(3, 5), mask, NAN_GRADIENT, torch.ones_like(mask))


@masked_log_softmax.case("logits near 1000 and near -1000 give the right values and gradient")
def softmax_of_huge(answer: Answer, draw: Draw) -> None:
    logits = draw.uniform(2, 4, high=1.0) + torch.tensor([[999.0], [-1000.0]], device=draw.device)
    mask = draw_mask(draw, 2, 4)
    given = "The rows are near 1000 and -1000."
    result = answer(logits.clone(), mask.clone())
    for fill in (-100.0, -999.0, -1000.0):
        shared = matches(result, logits.masked_fill(~mask, fill).log_softmax(-1) * mask)
        expect(not shared, f"{given} The result is what masked logits of {fill:g} give.", FILL_TOO_HIGH)
    _expect_softmax(answer, logits, mask, EXP_OVERFLOWS, torch.ones_like(mask), given)


@masked_log_softmax.case("a logit far below the others has a finite log-probability")
def softmax_of_spread(answer: Answer, draw: Draw) -> None:
    logits = draw.normal(2, 4)
    logits[:, draw.integer(0, 3)] -= draw.integer(200, 400)
    mask = torch.ones_like(logits, dtype=torch.bool)
    _expect_softmax(answer, logits, mask, LOG_OF_SOFTMAX, logits < -100, "One logit in each row is far below 0.")


@masked_log_softmax.case("a row with no allowed place gives zeros, and a gradient of zeros")
def softmax_of_nothing(answer: Answer, draw: Draw) -> None:
    mask, row = draw_mask(draw, 3, 5), draw.integer(0, 2)
    mask[row] = False
    _expect_softmax(answer, draw.normal(3, 5), mask, EMPTY_ROW, ~mask.any(-1, keepdim=True), f"Row {row} is masked.")


@masked_log_softmax.case("a masked place may hold anything")
def softmax_of_junk(answer: Answer, draw: Draw) -> None:
    mask = draw_mask(draw, 4, 5)
    logits = with_junk(draw.normal(4, 5), mask)
    logits[-1] = logits[-1].masked_fill(~mask[-1], 1000.0)
    result, right = answer(logits.clone(), mask.clone()), by_rows(_log_shares, logits, mask)
    expect_close(result, right, given="The masked logits include NaN, infinities and 1000.")
    _expect_softmax_gradient(answer, logits, mask, NAN_GRADIENT, torch.ones_like(mask))


@masked_log_softmax.case("the result has the dtype and the device of `logits`")
def softmax_dtype_and_device(answer: Answer, draw: Draw) -> None:
    expect_dtype_and_device(answer, draw, _log_shares)
