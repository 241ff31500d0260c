"""Log-probabilities under a mask, for huge logits and empty rows."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    matches,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import MASKED_NOT_ZERO, NO_LOGARITHM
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
from autograder.lessons.nan_recovery.mistakes import SQUEEZED_TOO_MUCH

EXP_OVERFLOWS = shared.EXP_OVERFLOWS
LOG_OF_SOFTMAX = Mistake(
    "log-of-softmax",
    "A very small probability was rounded to 0 before the logarithm.",
    "The logarithm is then minus infinity. `log_softmax` never forms the probability, so it stays finite.",
)
NORMALISED_OVER_ALL = shared.NORMALISED_OVER_ALL
FILL_TOO_HIGH = shared.FILL_TOO_HIGH
EMPTY_ROW = Mistake(
    "empty-row",
    "A row with no allowed place gives NaN.",
    "A softmax over nothing divides 0 by 0. Such a row needs its own treatment, in the values and in the gradient.",
)
NAN_GRADIENT = shared.NAN_GRADIENT.because(
    "Some operation meets a masked value that it cannot handle, such as the logarithm of a probability of "
    "0. A mask after that operation hides the value, but not the NaN in its backward pass."
)
WRONG_AXIS = shared.WRONG_AXIS
MASKED_LOGIT_LEAKS = Mistake(
    "masked-logit-leaks",
    "The result depends on what a masked logit holds.",
    "Adding to a NaN or an infinity, or multiplying it by 0, does not remove it. Replace the masked logits before "
    "anything else reads them, also before you look for the largest.",
)
FAR_FROM_ZERO = Mistake(
    "wrong-far-from-zero",
    "Your result changes when the same number is added to all the logits of a row.",
    "Only the differences within a row count. Put no limit on the logits, and let no masked place count, not even as "
    "a 0 when you look for the row's largest logit.",
)
TOTAL_DETACHED = Mistake(
    "row-total-detached",
    "The values are right, but no gradient flows through the total of a row.",
    "Each result depends on every allowed logit of its row. The largest logit may be detached, but the sum may not.",
)
RESULT_LIMITED = Mistake(
    "log-probability-limited",
    "A very low log-probability was cut off.",
    "Allowed logits can be 2000 apart, so a log-probability can be -2000. Put no limit on the logits or on the "
    "result, and use the mask itself to find the masked places.",
)

masked_log_softmax = new_exercise(
    "masked_log_softmax",
    errors={shared.TENSOR_AS_CONDITION: "Boolean value of Tensor with"},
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
        result = result_of(answer, logits, mask)
        right, hidden = by_rows(_log_shares, logits, mask), logits.masked_fill(~mask, -math.inf)
        mistakes: dict[Mistake, object] = {
            NORMALISED_OVER_ALL: OneOf(logits.log_softmax(-1) * mask, (logits * mask).log_softmax(-1) * mask),
            WRONG_AXIS: OneOf(*(hidden.log_softmax(axis).where(mask, 0.0) for axis in range(len(shape) - 1))),
            NO_LOGARITHM: right.exp() * mask,
            MASK_INVERTED: partial(by_rows, _log_shares, logits, ~mask),
        }
        if result.shape == mask.shape and result.device == mask.device and matches(result[mask], right[mask]):
            mistakes = {MASKED_NOT_ZERO: result} if result[~mask].any() else {}
        expect_close(result, right, mistakes=mistakes)


# Near 1000, neighbouring float32 numbers are 0.00006 apart, and `logits - logsumexp` is no more exact than that.
_LOOSE = 1e-2


def _expect_softmax_gradient(
    answer: Answer, logits: Tensor, mask: Tensor, mistake: Mistake, places: Tensor, given: str = ""
) -> None:
    """`mistake` is named if the gradient is right except for NaN in some of `places`."""
    right = by_rows(_log_shares, logits, mask)
    found, weights = weighted_gradient(answer, logits, mask, right, _LOOSE, given)
    closed_form = mask * (weights - right.exp() * (weights * mask).sum(-1, keepdim=True))
    mistakes: dict[Mistake, object] = {
        mistake: lambda: closed_form.masked_fill(places & found.isnan(), math.nan),
        TOTAL_DETACHED: lambda: mask * weights,
    }
    expect_masked_gradient(found, closed_form, mask, mistakes, _LOOSE)


def _expect_softmax(
    answer: Answer,
    logits: Tensor,
    mask: Tensor,
    mistake: Mistake,
    places: Tensor,
    given: str,
    others: Callable[[Tensor, Tensor], dict[Mistake, object]] = lambda result, right: {},
) -> None:
    """`mistake` is named if the values are right except for some in `places` that are not finite."""
    result, right = result_of(answer, logits, mask), by_rows(_log_shares, logits, mask)
    if not matches(result, right, _LOOSE):
        mistakes = others(result, right) if result.shape == right.shape and result.isfinite().all() else {}
        mistakes[mistake] = lambda: torch.where(places & ~result.isfinite(), result, right)
        expect_close(result, right, mistakes=mistakes, tolerance=_LOOSE, given=given)
    _expect_softmax_gradient(answer, logits, mask, mistake, places, given)


@masked_log_softmax.case("the gradient is right in allowed places, and 0 in masked places")
def softmax_gradient(answer: Answer, draw: Draw) -> None:
    shape = [draw.size(3, 4), draw.size(5, 6)]
    logits, mask = draw.normal(*shape), draw_mask(draw, *shape)
    result, right = result_of(answer, logits, mask), by_rows(_log_shares, logits, mask)
    expect_close(result, right, mistakes=by_layout(answer, logits, mask, result, right))
    # A row of zeros has ties, and allowed values that look like padding.
    logits[0] = 0
    _expect_softmax_gradient(answer, logits, mask, NAN_GRADIENT, torch.ones_like(mask))


@masked_log_softmax.case("logits near 1000 and near -1000 give the right values and gradient")
def softmax_of_huge(answer: Answer, draw: Draw) -> None:
    logits = draw.uniform(2, 4, high=1.0) + torch.tensor([[999.0], [-1000.0]], device=draw.device)
    mask = draw_mask(draw, 2, 4)
    given = "The rows are near 1000 and -1000."
    result = answer(logits.clone(), mask.clone())
    for fill in (-20.0, -30.0, -50.0, -100.0, -500.0, -999.0, -1000.0, -1001.0):
        shared = matches(result, logits.masked_fill(~mask, fill).log_softmax(-1) * mask)
        expect(not shared, f"{given} The result is what masked logits of {fill:g} give.", FILL_TOO_HIGH)

    def shifted(result: Tensor, right: Tensor) -> dict[Mistake, object]:
        return {FAR_FROM_ZERO: result} if matches(answer(logits - logits[:, :1], mask), right, _LOOSE) else {}

    logits[1] = logits[1].masked_fill(mask[1] & (mask[1].cumsum(0) == 1), -1000.0)
    _expect_softmax(answer, logits, mask, EXP_OVERFLOWS, torch.ones_like(mask), given, shifted)


@masked_log_softmax.case("a logit far below the others keeps its exact log-probability")
def softmax_of_spread(answer: Answer, draw: Draw) -> None:
    def limited(result: Tensor, right: Tensor) -> dict[Mistake, object]:
        floors = [math.log(epsilon) for epsilon in [*EPSILONS, 1e-30, torch.finfo(torch.float32).tiny]]
        if any(matches(result, right.clamp(min=floor)) for floor in floors):
            return {EPSILON_CHANGES_VALUES.because("`log_softmax` needs no epsilon."): result}
        return {RESULT_LIMITED: result.where((right < -100) & (result > right), right)}

    logits, low = draw.normal(2, 4), draw.integer(0, 3)
    logits[0, low] -= draw.integer(200, 400)
    logits[1] = 1000 - logits[1].abs()
    logits[1, low] = -1000
    mask = torch.ones_like(logits, dtype=torch.bool)
    given = "One logit in each row is far below the others."
    _expect_softmax(answer, logits, mask, LOG_OF_SOFTMAX, logits < -100, given, limited)


@masked_log_softmax.case("a row with no allowed place gives zeros, and a gradient of zeros")
def softmax_of_nothing(answer: Answer, draw: Draw) -> None:
    def not_zero(result: Tensor, right: Tensor) -> dict[Mistake, object]:
        return {MASKED_NOT_ZERO.because("In a row with no allowed place, all are masked."): right.where(mask, result)}

    shape = [draw.size(2, 3), draw.size(2, 4), draw.size(5, 6)]
    mask, row = draw_mask(draw, *shape), (draw.integer(0, shape[0] - 1), draw.integer(0, shape[1] - 1))
    mask[row] = False
    # So that a test along another axis also finds a line with no allowed place.
    mask[row[0], :, 0] = False
    empty, given = ~mask.any(-1, keepdim=True), f"The row at {list(row)} has no allowed place."
    _expect_softmax(answer, draw.normal(*shape), mask, EMPTY_ROW, empty, given, not_zero)
    nothing = torch.zeros(2, 3, dtype=torch.bool, device=draw.device)
    _expect_softmax_gradient(answer, draw.normal(2, 3), nothing, EMPTY_ROW, ~nothing, "No place is allowed.")


@masked_log_softmax.case("a masked place may hold anything, also in a row with no allowed place")
def softmax_of_junk(answer: Answer, draw: Draw) -> None:
    shape = [draw.size(5, 6), draw.size(6, 7)]
    harmless, mask = draw.normal(*shape), draw_mask(draw, *shape)
    mask[0] = False
    logits = with_junk(harmless, mask)
    logits[-1] = logits[-1].masked_fill(~mask[-1], 1000.0)
    result, right = result_of(answer, logits, mask), by_rows(_log_shares, logits, mask)
    if not matches(result, right):
        leaks = {MASKED_LOGIT_LEAKS: result} if matches(answer(harmless, mask), right) else {}
        expect_close(result, right, mistakes=leaks, given="The masked logits include NaN, infinities and huge numbers.")
    _expect_softmax_gradient(answer, logits, mask, NAN_GRADIENT, torch.ones_like(mask))


@masked_log_softmax.case("there may be more axes or axes of size 1, and a row may have just one allowed place")
def softmax_shapes(answer: Answer, draw: Draw) -> None:
    width = draw.size(3, 4)
    triangle = torch.ones(width, width, dtype=torch.bool, device=draw.device).tril().repeat(2, 1, 1, 1)
    for mask in (draw.laid_out(triangle), triangle[0, 0, :, 1:2]):
        logits, given = draw.normal(*mask.shape), f"`logits` has shape {tuple(mask.shape)}."
        right = by_rows(_log_shares, logits, mask)
        mistakes: dict[Mistake, object] = {
            SQUEEZED_TOO_MUCH: right.squeeze(),
            WRONG_AXIS: partial(_along_axis_two, logits, mask),
        }
        expect_close(result_of(answer, logits, mask), right, mistakes=mistakes, given=given)


def _along_axis_two(logits: Tensor, mask: Tensor) -> Tensor:
    return by_rows(_log_shares, logits.transpose(2, -1), mask.transpose(2, -1)).transpose(2, -1)


@masked_log_softmax.case("the result has the dtype and the device of `logits`")
def softmax_dtype_and_device(answer: Answer, draw: Draw) -> None:
    expect_dtype_and_device(answer, draw, _log_shares)
