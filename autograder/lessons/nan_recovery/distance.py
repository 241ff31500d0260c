"""A distance whose gradient is finite at equal points."""

import math

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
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

ROOT_OF_ZERO = Mistake(
    "root-of-zero",
    "The gradient is not finite where the squared distance is 0.",
    "The slope of a square root is infinite at 0. Nothing that you do after the root helps, and a clamp at 0 still "
    "lets 0 in. The root must never see 0.",
)
NO_ROOT = Mistake(
    "no-root",
    "You returned the squared distance.",
    "Its gradient is finite, but it is another function. The distance is its square root.",
)
EPSILON_TOO_LARGE = shared.EPSILON_TOO_LARGE
EQUAL_POINTS_PUSHED = Mistake(
    "equal-points-pushed",
    "Equal points get a finite gradient, but it is not 0.",
    "An epsilon that is added to the difference, as in `F.pairwise_distance`, gives the difference a direction. "
    "Training then moves points that are already equal.",
)

safe_distance = Exercise(
    "safe_distance",
    hints=[
        "The distance is the root of a sum of squares. Which of those operations has an infinite slope, and where?",
        "Change what goes into the root, not what comes out. How large may the change be?",
        "One way is a tiny number under the root. Another is to replace the zeros before the root and put them back "
        "after it. A third is a built-in norm.",
    ],
)

_ALLOWED_ERROR = 0.002


def _apart(draw: Draw) -> tuple[Tensor, Tensor]:
    """Every pair is at least 1.5 apart, though it has one coordinate in common."""
    rows, columns = draw.sizes(2, low=3, high=6)
    a, gap = draw.normal(rows, columns), draw.uniform(rows, columns, low=1.1, high=2.0)
    gap[:, draw.integer(0, columns - 1)] = 0
    return a, a + gap * (2 * draw.integers(rows, columns, below=2) - 1)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    return a.new_tensor([math.dist(p, q) for p, q in zip(a.tolist(), b.tolist(), strict=True)])


def _expect_distances(result: object, a: Tensor, b: Tensor, mistakes: dict[Mistake, object], given: str = "") -> None:
    found, right = expect_type(result, Tensor).detach(), _distances(a, b)
    if found.shape == right.shape and found.device == right.device:
        # A value within the allowed error counts as the exact one.
        right = torch.where((found - right).abs() <= _ALLOWED_ERROR, found.to(right), right)
    expect_close(found, right, mistakes=mistakes, given=given)


def _gradients(answer: Answer, a: Tensor, b: Tensor, weights: Tensor) -> dict[str, Tensor]:
    leaves = {"a.grad": a.clone().requires_grad_(), "b.grad": b.clone().requires_grad_()}
    result = answer(*(leaf.clone() for leaf in leaves.values()))
    _expect_distances(result, a, b, {})
    if result.requires_grad:
        result.backward(weights)
    for name, leaf in leaves.items():
        expect(leaf.grad is not None, f"After `backward`, `{name}` is None.", GRAPH_CUT)
    return {name: expect_type(leaf.grad, Tensor) for name, leaf in leaves.items()}


@safe_distance.case("it gives the distance between each pair of rows")
def values(answer: Answer, draw: Draw) -> None:
    a, b = _apart(draw)
    with expect_unchanged(a=a, b=b):
        result = answer(a, b)
    _expect_distances(result, a, b, {NO_ROOT: _distances(a, b).square()})


@safe_distance.case("equal and close points get the right distance, also far from the origin")
def close_values(answer: Answer, draw: Draw) -> None:
    # More columns than in any other case: an epsilon added to each square shows here first, on every seed.
    a = draw.normal(4, 8)
    result = expect_type(answer(a.clone(), a.clone()), Tensor)
    constant = result.shape == (4,) and bool(result[0] > _ALLOWED_ERROR) and matches(result, result[:1].expand(4))
    _expect_distances(result, a, a, {EPSILON_TOO_LARGE: result} if constant else {}, "`a` equals `b`, and `D` is 8.")
    for centre in (0, 1000):
        b = centre + a + draw.uniform(4, 8, low=0.01, high=0.03)
        _expect_distances(answer(centre + a, b.clone()), centre + a, b, {}, f"The points are near {centre}.")


@safe_distance.case("the gradient is 0 for equal points, and the usual one for the others")
def gradient(answer: Answer, draw: Draw) -> None:
    a, b = _apart(draw)
    row = draw.integer(0, len(a) - 1)
    b[row] = a[row]
    weights = draw.uniform(len(a), low=0.5, high=2.0)
    direction = (a - b) * (weights / _distances(a, b))[:, None]
    direction[row] = 0
    for (name, found), sign in zip(_gradients(answer, a, b, weights).items(), (1, -1), strict=True):
        signature = sign * direction
        signature[row] = found[row]
        expect_close(
            found,
            sign * direction,
            f"`{name}`",
            mistakes={EQUAL_POINTS_PUSHED if found[row].isfinite().all() else ROOT_OF_ZERO: signature},
            tolerance=1e-3,
            given=f"The points in row {row} are equal. The check calls `backward` on a weighted sum of your result.",
        )


@safe_distance.case("the gradient is finite for points so close that the square of their distance rounds to 0")
def gradient_at_underflow(answer: Answer, draw: Draw) -> None:
    a = draw.uniform(2, 3, low=1.0, high=9.0) * 1e-30
    for name, found in _gradients(answer, a, -a, a.new_ones(2)).items():
        expect(found.isfinite().all(), f"For points about 1e-29 apart, `{name}` is not finite.", ROOT_OF_ZERO)


@safe_distance.case("the result has the dtype and the device of the points")
def dtype_and_device(answer: Answer, draw: Draw) -> None:
    a, b = (draw.normal(3, 2, dtype=torch.float64) for _ in range(2))
    _expect_distances(answer(a.clone(), b.clone()), a, b, {})
    expect_follows_device(lambda device: answer(a.float().cpu().to(device), b.float().cpu().to(device)))
