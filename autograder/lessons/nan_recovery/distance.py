"""A distance whose gradient is finite at equal points."""

import math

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
    new_exercise,
)
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import EPSILON_TOO_LARGE
from autograder.lessons.nan_recovery.mistakes import SQUEEZED_TOO_MUCH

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
EQUAL_POINTS_PUSHED = Mistake(
    "equal-points-pushed",
    "Equal points get a finite gradient, but it is not 0.",
    "An epsilon that is added to the difference, as in `F.pairwise_distance`, gives the difference a direction. "
    "Training then moves points that are already equal.",
)
SMALL_DISTANCES_WRONG = Mistake(
    "small-distances-wrong",
    "Large distances are right, but small ones are off by more than 0.002.",
    "The likely cause is a threshold or an epsilon that is too large. One for the squared distance must be far "
    "smaller than it seems: 0.0001 there stands for a distance of 0.01.",
)
FAR_FROM_ORIGIN = Mistake(
    "wrong-far-from-origin",
    "Close points get the right distance near the origin, but not far from it.",
    "Subtract the points first, in their own dtype. In a² + b² - 2ab, which `torch.cdist` uses above 25 rows, "
    "rounding the large terms loses the small difference. `isclose` also allows more for large values.",
)
LARGE_DISTANCES_WRONG = Mistake(
    "large-distances-wrong",
    "Small distances are right, but large ones are not.",
    "The likely cause is an upper limit, or a dtype with too few digits. Only a distance near 0 needs protection.",
)
CONSTANT_OFFSET = Mistake(
    "distance-offset",
    "Every distance is off by about the same small amount.",
    "The likely cause is a number that you add or subtract after the root. It may be 0.002 at most.",
)
TAKEN_FOR_EQUAL = Mistake(
    "taken-for-equal",
    "Points that are far apart get a distance of about 0.",
    "Two points are equal only if all their coordinates are. Differences with opposite signs can add up to 0.",
)
ABSOLUTE_DIFFERENCES = Mistake(
    "absolute-differences",
    "You added the absolute differences of the coordinates.",
    "That is another distance. The Euclidean one is the root of the sum of their squares.",
)
MEAN_OF_SQUARES = Mistake(
    "mean-of-squares",
    "You took the root of the mean of the squares, not of their sum.",
    "Each distance is then too small by the root of `D`.",
)
ALONG_COLUMNS = Mistake(
    "distance-of-columns",
    "You measured between the columns, not between the rows.",
    "A point is a row, so its coordinates run along `dim=1`.",
)
ONE_NUMBER = Mistake(
    "one-number-for-all-rows",
    "You returned one number for all the rows together.",
    "Each row needs its own distance. With no `dim`, a sum or a norm runs over the whole tensor.",
)
EXTRA_AXIS = shared.EXTRA_AXIS.because("`keepdim=True` keeps the axis that you sum over.")
GRADIENT_OF_OTHER = shared.VALUES_RIGHT_GRADIENT_WRONG.because(
    "For points that are apart, it should have length 1 for each point. Look for a `detach()`, or for a "
    "backward pass that you wrote yourself."
)

safe_distance = new_exercise(
    "safe_distance",
    errors={shared.TENSOR_AS_CONDITION: "Boolean value of Tensor with"},
    hints=[
        "The distance is the root of a sum of squares. Which of those operations has an infinite slope, and where?",
        "Change what goes into the root, not what comes out. How large may the change be?",
        "One way is a tiny number under the root. Another is to replace the zeros before the root and put them back "
        "after it. A third is a built-in norm.",
    ],
)

_ALLOWED_ERROR = 0.002
_MOST_COLUMNS = 1000


def _apart(draw: Draw) -> tuple[Tensor, Tensor]:
    """Every pair is at least 1.5 apart, though it has one coordinate in common."""
    rows, columns = draw.sizes(2, low=3, high=6)
    a, gap = draw.normal(rows, columns), draw.uniform(rows, columns, low=1.1, high=2.0)
    gap[:, draw.integer(0, columns - 1)] = 0
    return a, a + gap * (2 * draw.integers(rows, columns, below=2) - 1)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    return a.new_tensor([math.dist(p, q) for p, q in zip(a.tolist(), b.tolist(), strict=True)])


def _result(answer: Answer, a: Tensor, b: Tensor) -> Tensor:
    with expect_unchanged(a=a, b=b):
        result = answer(a, b)
    return expect_type(result, Tensor).detach()


def _allowing_error(found: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The distances, where a value within the allowed error counts as the exact one."""
    right = _distances(a, b)
    if found.shape != right.shape or found.device != right.device:
        return right
    return torch.where((found - right).abs() <= _ALLOWED_ERROR, found.to(right), right)


def _expect_distances(result: object, a: Tensor, b: Tensor, mistakes: dict[Mistake, object], given: str = "") -> None:
    found = expect_type(result, Tensor).detach()
    right = _allowing_error(found, a, b)
    expect_close(found, right, mistakes=mistakes, given=given)
    expect_close(found, right, mistakes=mistakes, given=given, tolerance=1e-6)


def _is_right(answer: Answer, a: Tensor, b: Tensor) -> bool:
    found = _result(answer, a, b)
    return matches(found, _allowing_error(found, a, b))


def _expect_also(answer: Answer, draw: Draw, a: Tensor, b: Tensor, mistake: Mistake, given: str) -> None:
    """`mistake` is named for any wrong values here, if the answer is right for ordinary points."""
    found = _result(answer, a, b)
    right = _allowing_error(found, a, b)
    if not matches(found, right, 1e-6):
        named = found.shape == right.shape and not matches(found.to(right), right, 1e-6)
        mistakes: dict[Mistake, object] = {mistake: found} if named and _is_right(answer, *_apart(draw)) else {}
        _expect_distances(found, a, b, mistakes, given)


def _gradients(answer: Answer, a: Tensor, b: Tensor, weights: Tensor, given: str = "") -> dict[str, Tensor]:
    leaves = {"a.grad": a.clone().requires_grad_(), "b.grad": b.clone().requires_grad_()}
    result = answer(*(leaf.clone() for leaf in leaves.values()))
    _expect_distances(result, a, b, {}, given)
    if result.requires_grad:
        result.backward(weights)
    for name, leaf in leaves.items():
        expect(leaf.grad is not None, f"{given} After `backward`, `{name}` is None.".strip(), GRAPH_CUT)
    return {name: expect_type(leaf.grad, Tensor) for name, leaf in leaves.items()}


@safe_distance.case("it gives the distance between each pair of rows")
def values(answer: Answer, draw: Draw) -> None:
    a, b = _apart(draw)
    result, right = _result(answer, a, b), _distances(a, b)
    signatures = {
        NO_ROOT: right.square(),
        ABSOLUTE_DIFFERENCES: (a - b).abs().sum(1),
        MEAN_OF_SQUARES: right / math.sqrt(a.shape[1]),
        ALONG_COLUMNS: _distances(a.T, b.T),
        EXTRA_AXIS: right[:, None],
    }
    mistakes: dict[Mistake, object] = dict(signatures)
    if result.shape == (len(a), len(a)) and matches(result.diagonal(), right):
        mistakes = {shared.ALL_PAIRS.because("Only the distance from `a[i]` to `b[i]` is wanted."): result}
    elif result.shape == right.shape and (gap := (result - right).abs()).max() < min(0.11, 1.05 * float(gap.min())):
        mistakes = {CONSTANT_OFFSET: result} if gap.min() > _ALLOWED_ERROR else {}
    elif not result.dim():
        mistakes = {ONE_NUMBER: result}
    _expect_distances(result, a, b, mistakes)


@safe_distance.case("equal and close points get the right distance, also far from the origin")
def close_values(answer: Answer, draw: Draw) -> None:
    a = draw.normal(2, _MOST_COLUMNS) / 1000
    result = _result(answer, a, a.clone())
    constant = result.shape == (2,) and bool(result[0] > _ALLOWED_ERROR) and matches(result, result[:1].expand(2))
    given = f"`a` equals `b`, and `D` is {_MOST_COLUMNS}."
    _expect_distances(result, a, a, {EPSILON_TOO_LARGE: result} if constant else {}, given)

    # Above 25 rows `torch.cdist` changes its method. The smallest distance is just over the allowed error.
    rows, columns = draw.size(27, 32), draw.size(3, 6)
    lengths = 0.0022 * 1.2 ** torch.arange(rows, device=draw.device)
    a, gap = draw.normal(rows, columns) / 100, draw.uniform(rows, columns, low=0.5)
    b = draw.laid_out(a + gap * (lengths / _distances(gap, 0 * gap))[:, None])
    _expect_also(answer, draw, a, b, SMALL_DISTANCES_WRONG, "The points are close, and near 0.")
    _expect_also(answer, draw, a + 1000, b + 1000, FAR_FROM_ORIGIN, f"The {rows} points are near 1000.")
    a, b = (one[-3:].to(draw.device_for(torch.float64)).double() + 1e9 for one in (a, b))
    _expect_also(answer, draw, a, b, FAR_FROM_ORIGIN, "The points are float64, and near 1e9.")


@safe_distance.case("it works for distant points, for one pair of points, and for points with one coordinate")
def edges(answer: Answer, draw: Draw) -> None:
    a = draw.distinct(draw.size(3, 4), 2)
    _expect_also(answer, draw, a, a + a.new_tensor([2, -2]), TAKEN_FOR_EQUAL, "Each row of `b - a` is [2, -2].")
    b = a + draw.uniform(*a.shape, low=400, high=700)
    _expect_also(answer, draw, a, b, LARGE_DISTANCES_WRONG, "The points are 500 to 1000 apart.")
    for shape in [(1, draw.size()), (draw.size(), 1)]:
        a = draw.normal(*shape)
        b = a + draw.uniform(*shape, low=1.0, high=2.0)
        mistakes: dict[Mistake, object] = {SQUEEZED_TOO_MUCH: _distances(a, b).squeeze()}
        _expect_distances(_result(answer, a, b), a, b, mistakes, f"`a` has shape {shape}.")


@safe_distance.case("the gradient is 0 for equal points, and the usual one for the others")
def gradient(answer: Answer, draw: Draw) -> None:
    a, b = _apart(draw)
    row = draw.integer(0, len(a) - 1)
    b[row] = a[row]
    b[row - 1] = a[row - 1] + 1.01 / math.sqrt(a.shape[1])
    weights = draw.uniform(len(a), low=0.5, high=2.0)
    direction = (a - b) * (weights / _distances(a, b))[:, None]
    direction[row] = 0
    for (name, found), sign in zip(_gradients(answer, a, b, weights).items(), (1, -1), strict=True):
        signature = sign * direction
        signature[row] = found[row]
        mistakes = {EQUAL_POINTS_PUSHED if found[row].isfinite().all() else ROOT_OF_ZERO: signature}
        if found.isfinite().all() and not matches(found, signature, 1e-3):
            mistakes = {GRADIENT_OF_OTHER: found}
        expect_close(
            found,
            sign * direction,
            f"`{name}`",
            mistakes=mistakes,
            tolerance=1e-3,
            given=f"The points in row {row} are equal. The check calls `backward` on a weighted sum of your result.",
        )


@safe_distance.case("the gradient is finite for points that are almost equal, and 0 if all the pairs are equal")
def gradient_at_underflow(answer: Answer, draw: Draw) -> None:
    # In float32 the square of the first distance rounds to 0, and that of the second almost does.
    a = draw.uniform(4, 3, low=1.0, high=9.0)
    a = a * a.new_tensor([[1e-30], [1e-22], [1e-12], [1e-5]])
    for name, found in _gradients(answer, a, -a, a.new_ones(4)).items():
        expect(found[0].isfinite().all(), f"For points about 1e-29 apart, `{name}` is not finite.", ROOT_OF_ZERO)
        expect(found.isfinite().all(), f"For points less than 0.001 apart, `{name}` is not finite.")
    a, given = draw.normal(2, 3), "`a` equals `b`."
    for name, found in _gradients(answer, a, a, a.new_ones(2), given).items():
        mistake = EQUAL_POINTS_PUSHED if found.isfinite().all() else ROOT_OF_ZERO
        expect_close(found, torch.zeros_like(a), f"`{name}`", mistakes={mistake: found}, tolerance=1e-3, given=given)


@safe_distance.case("the result has the dtype and the device of the points")
def dtype_and_device(answer: Answer, draw: Draw) -> None:
    a, b = (draw.normal(3, 2, dtype=torch.float64) for _ in range(2))
    _expect_distances(answer(a.clone(), b.clone()), a, b, {})
    expect_follows_device(lambda device: answer(a.float().cpu().to(device), b.float().cpu().to(device)))
