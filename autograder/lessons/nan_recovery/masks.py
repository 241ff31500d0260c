"""Masked inputs, and the gradient checks that the two masked exercises share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    expect_unchanged,
    matches,
)
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import EPSILON_CHANGES_VALUES as EPSILON_CHANGES_VALUES
from autograder.lessons.mistakes import PRECISION_LOST

MASK_INVERTED = shared.MASK_INVERTED.because(
    "True means allowed. `masked_fill` writes where its own mask is true, so it needs `~mask`."
)
MASKED_GRADIENT = Mistake(
    "masked-place-has-gradient",
    "The values are right, but a masked place gets a gradient that is not 0.",
    "Arithmetic on a masked value, or a write that autograd does not see, keeps its path to the result. "
    "`torch.where` and `masked_fill` cut that path.",
)
LAYOUT_MATTERS = shared.RIGHT_ONLY_IF_CONTIGUOUS.because(
    "For a transposed tensor, `reshape` and `flatten` give a copy. A write into that copy does not reach the tensor."
)

EPSILONS = [10.0**-power for power in range(3, 30)] + [torch.finfo(torch.float32).eps]
_JUNK = [0.0, -1.0, math.nan, math.inf, -math.inf, 3e38]
Oracle = Callable[[list[float], list[bool]], list[float]]


def draw_mask(draw: Draw, *shape: int) -> Tensor:
    """Each row has two masked places, and the rest are allowed."""
    rows = [draw.shuffled([place >= 2 for place in range(shape[-1])]) for _ in range(math.prod(shape[:-1]))]
    return draw.laid_out(torch.tensor(rows, device=draw.device).reshape(shape))


def with_junk(x: Tensor, mask: Tensor) -> Tensor:
    """Every kind of junk appears, if there are six masked places."""
    junk = x.new_tensor(_JUNK)[(~mask).flatten().cumsum(0) % len(_JUNK)]
    return torch.where(mask, x, junk.reshape(x.shape))


def by_rows(function: Oracle, x: Tensor, mask: Tensor) -> Tensor:
    width = x.shape[-1] if x.dim() else 1
    rows = zip(x.reshape(-1, width).tolist(), mask.reshape(-1, width).tolist(), strict=True)
    return x.new_tensor([function(*row) for row in rows]).reshape(x.shape)


def result_of(answer: Answer, x: Tensor, mask: Tensor) -> Tensor:
    with expect_unchanged(**{"the input": x, "mask": mask}):
        result = answer(x, mask)
    return expect_type(result, Tensor)


def by_layout(answer: Answer, x: Tensor, mask: Tensor, result: Tensor, right: Tensor) -> dict[Mistake, object]:
    """The signature of an answer that is wrong here, and right for the same values in contiguous tensors."""
    if x.is_contiguous() or matches(result, right):
        return {}
    return {LAYOUT_MATTERS: result} if matches(answer(x.contiguous(), mask.contiguous()), right) else {}


def weighted_gradient(
    answer: Answer, x: Tensor, mask: Tensor, right: Tensor, tolerance: float | None, given: str = ""
) -> tuple[Tensor, Tensor]:
    """The gradient of a weighted sum of the result, and the weights. The values must be right first."""
    leaf = x.clone().requires_grad_()
    result = answer(leaf.clone(), mask.clone())
    expect_close(result, right, tolerance=tolerance, given=given)
    weights = torch.linspace(0.5, 2.0, x.numel(), device=x.device).reshape(x.shape)
    found = torch.autograd.grad(result, leaf, weights, allow_unused=True)[0] if result.requires_grad else None
    expect(found is not None, f"{given} The result has no gradient with respect to the input.".strip(), GRAPH_CUT)
    return expect_type(found, Tensor), weights


def expect_masked_gradient(
    found: Tensor, right: Tensor, mask: Tensor, mistakes: dict[Mistake, object], tolerance: float | None
) -> None:
    expect_close(
        found,
        right,
        "the gradient",
        mistakes={MASKED_GRADIENT: lambda: right.where(mask | found.isnan(), found), **mistakes},
        tolerance=tolerance,
        given="The check calls `backward` on a weighted sum of your result.",
    )


def expect_dtype_and_device(answer: Answer, draw: Draw, oracle: Oracle) -> None:
    x = draw.normal(2, 5, dtype=torch.float64).abs() + 0.5
    mask = draw_mask(draw, 2, 5).to(x.device)
    result, right = result_of(answer, x, mask), by_rows(oracle, x, mask)
    expect_close(result, right, tolerance=1e-4)
    expect_follows_device(lambda device: answer(x.float().cpu().to(device), mask.cpu().to(device)))
    # An epsilon that is too small to show in float32 is let through, so rounding is told apart by its last digits.
    if not matches(result, right, 1e-12) and matches(result, result.float().double(), 0):
        expect_close(result, right, mistakes={PRECISION_LOST: result}, tolerance=1e-12)
