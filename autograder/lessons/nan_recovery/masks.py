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
)
from autograder.checking.mistakes import GRAPH_CUT

_JUNK = [0.0, -1.0, math.nan, math.inf, -math.inf]


def draw_mask(draw: Draw, *shape: int) -> Tensor:
    """Each row has two masked places, and the rest are allowed."""
    rows = [draw.shuffled([place >= 2 for place in range(shape[-1])]) for _ in range(math.prod(shape[:-1]))]
    return torch.tensor(rows, device=draw.device).reshape(shape)


def with_junk(x: Tensor, mask: Tensor) -> Tensor:
    """Every kind of junk appears, if there are five masked places."""
    junk = x.new_tensor(_JUNK)[(~mask).flatten().cumsum(0) % len(_JUNK)]
    return torch.where(mask, x, junk.reshape(x.shape))


def by_rows(function: Callable[[list[float], list[bool]], list[float]], x: Tensor, mask: Tensor) -> Tensor:
    rows = zip(x.flatten(0, -2).tolist(), mask.flatten(0, -2).tolist(), strict=True)
    return x.new_tensor([function(*row) for row in rows]).reshape(x.shape)


def weighted_gradient(
    answer: Answer, x: Tensor, mask: Tensor, right: Tensor, tolerance: float | None
) -> tuple[Tensor, Tensor]:
    """The gradient of a weighted sum of the result, and the weights. The values must be right first."""
    leaf = x.clone().requires_grad_()
    result = answer(leaf.clone(), mask.clone())
    expect_close(result, right, tolerance=tolerance)
    weights = torch.linspace(0.5, 2.0, x.numel(), device=x.device).reshape(x.shape)
    found = torch.autograd.grad(result, leaf, weights, allow_unused=True)[0] if result.requires_grad else None
    expect(found is not None, "The result has no gradient with respect to the input.", GRAPH_CUT)
    return expect_type(found, Tensor), weights


def expect_masked_gradient(
    found: Tensor, right: Tensor, nan_in: dict[Mistake, Tensor], tolerance: float | None
) -> None:
    """`nan_in` gives, for each mistake, the places in which it can put NaN."""
    expect_close(
        found,
        right,
        "the gradient",
        mistakes={mistake: right.masked_fill(places & found.isnan(), math.nan) for mistake, places in nan_in.items()},
        tolerance=tolerance,
        given="The check calls `backward` on a weighted sum of your result.",
    )


def expect_dtype_and_device(answer: Answer, draw: Draw, oracle: Callable) -> None:
    x = draw.normal(2, 4, dtype=torch.float64).abs() + 0.5
    mask = draw_mask(draw, 2, 4).to(x.device)
    expect_close(answer(x.clone(), mask.clone()), by_rows(oracle, x, mask), tolerance=1e-4)
    expect_follows_device(lambda device: answer(x.float().cpu().to(device), mask.cpu().to(device)))
