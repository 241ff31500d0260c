"""The gradient of gather, by hand."""

import itertools
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from statistics import mean

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, calls_to, expect, expect_follows_device, matches, new_exercise
from autograder.lessons.gather.mistakes import INDEX_ERRORS, ONLY_FLOAT32, ONLY_POSITIVE, RESULT_DROPPED
from autograder.lessons.gather.picking import (
    Probes,
    Signatures,
    call_on_used_memory,
    expect_picked,
    is_multiple,
    probing,
    right_for_float32,
    right_if_positive,
)
from autograder.lessons.mistakes import DTYPES_DO_NOT_MATCH

OVERWRITTEN = Mistake(
    "repeats-overwritten",
    "A cell that was read several times got only one of its gradients.",
    "`scatter` and `t[index] += ...` keep one write for each position. The gradients must add up, which "
    "is what `scatter_add` does.",
)
AVERAGED = Mistake(
    "repeats-averaged",
    "A cell that was read several times got the mean of its gradients.",
    "Each read changes the loss by itself, so the gradients add up.",
)
SCALED = Mistake(
    "gradients-rescaled",
    "The gradients reach the right cells, but all are multiplied by the same number.",
    "`gather` only copies. So each value of `grad_output` goes back once, as it is, with no sign and no mean.",
)
COUNTED_READS = Mistake(
    "counted-reads",
    "Your result counts how often each cell was read.",
    "That is the gradient only if `grad_output` is all ones. Send back the values of `grad_output`.",
)
OTHER_AXIS = Mistake(
    "other-axis",
    "The gradients went back along an axis that is not `dim`.",
    "Use the `dim` that you are given. A negative one counts from the last axis, and PyTorch accepts it as it is.",
)
ZEROS_DTYPE = Mistake(
    "destination-dtype",
    "The tensor that you scatter into has another dtype than the values.",
    "`torch.zeros` makes float32 unless you pass `dtype=`. Give it the dtype of `grad_output`.",
)
USED_AUTOGRAD = Mistake(
    "used-autograd",
    "You asked autograd for the gradient.",
    "That is a good way to test your function. In this exercise, compute the gradient yourself.",
)
SHAPE_NOT_USED = Mistake(
    "shape-not-used",
    "Your result does not have the shape of `x`.",
    "Every cell of `x` has a gradient, even one that was never read. `index` and `grad_output` do not show how "
    "large `x` is, along any axis. Only `shape` does.",
)
NEGATIVE_DIM = Mistake(
    "negative-dim",
    "Your code is right for this axis only if `dim` is not negative.",
    "A negative `dim` counts from the last axis, so it means `dim + len(shape)`. PyTorch accepts it as it is.",
)
INDEX_ASSUMED_FULL = Mistake(
    "index-assumed-full",
    "Your code is right only if the index is as large as `x` along the other axes.",
    "`gather` does not broadcast, so the cells beyond a smaller index get 0. If you compute flat positions, take "
    "the steps from `shape`, not from the index.",
)
ONLY_TWO_AXES = Mistake(
    "right-only-for-two-axes",
    "Your code is right for a matrix, but not for another number of axes.",
    "An index cell keeps its own position along every axis but `dim`, however many there are. `scatter_add` does "
    "that for you.",
)

gather_backward = new_exercise(
    "gather_backward",
    errors={ZEROS_DTYPE if mistake == DTYPES_DO_NOT_MATCH else mistake: text for mistake, text in INDEX_ERRORS.items()},
    hints=[
        "A cell of `x` that was never read has the gradient 0. So start from zeros.",
        "Each value of `grad_output` goes back along its arrow, with the same `dim` and the same `index`. "
        "Values that meet must add up.",
        "`new_zeros` makes zeros with another tensor's dtype and device. Then use the adding form of `scatter`.",
    ],
)


def _sent_back(grad: Tensor, dim: int, index: Tensor, shape: tuple[int, ...], join: Callable = sum) -> Tensor:
    """Follows each arrow back with a plain loop. `join` combines the values that meet in one cell."""
    arrivals: dict[tuple[int, ...], list[float]] = {}
    cells = itertools.product(*map(range, index.shape))
    for cell, position, value in zip(cells, index.flatten().tolist(), grad.flatten().tolist(), strict=True):
        source = list(cell)
        source[dim] = position
        arrivals.setdefault(tuple(source), []).append(value)
    values = [join(arrivals.get(cell, [0.0])) for cell in itertools.product(*map(range, shape))]
    return grad.new_tensor(values).reshape(shape)


def _is_right(answer: Answer, grad: Tensor, dim: int, index: Tensor, shape: tuple[int, ...]) -> bool:
    return matches(answer(grad, dim, index, shape), _sent_back(grad, dim, index, shape))


def _right_for_matrices(answer: Answer, grad: Tensor) -> bool:
    index = torch.tensor([[1, 0, 1], [1, 1, 0]], device=grad.device)
    values = grad.new_tensor([[1, -2, 4], [-8, 16, 32]])
    return all(_is_right(answer, values, dim, index, (2, 3)) for dim in (0, 1))


def _expect_gradient(
    answer: Answer, grad: Tensor, dim: int, index: Tensor, shape: tuple[int, ...], mistakes: Signatures | None = None
) -> None:
    result = call_on_used_memory(answer, grad_output=grad, dim=dim, index=index, shape=shape)
    given = f"`dim` is {dim}, `shape` is {shape} and `index` has shape {tuple(index.shape)}."
    if index.dim() <= 2:
        given = f"`dim` is {dim}, `shape` is {shape}, `index` is {index.tolist()} and `grad_output` is {grad.tolist()}."
    fitted = tuple(shape[axis] if axis == dim % len(shape) else size for axis, size in enumerate(index.shape))
    both = (lambda g: answer(g, dim, index, shape)), (lambda g: _sent_back(g, dim, index, shape))
    right = _sent_back(grad, dim, index, shape)
    probes: Probes = {
        SHAPE_NOT_USED: lambda: result.shape != shape,
        NEGATIVE_DIM: lambda: dim < 0 and _is_right(answer, grad, dim + len(shape), index, shape),
        INDEX_ASSUMED_FULL: lambda: fitted != shape and _is_right(answer, grad, dim, index, fitted),
        ONLY_FLOAT32: lambda: right_for_float32(*both, grad),
        ONLY_POSITIVE.because(
            "A gradient can be negative. Send it back as it is, with no `abs`, `clamp` or maximum."
        ): lambda: right_if_positive(*both, grad),
        SCALED: lambda: is_multiple(result, right),
        ONLY_TWO_AXES: lambda: len(shape) != 2 and _right_for_matrices(answer, grad),
    }
    tolerance = 1e-12 if grad.dtype == torch.float64 else None
    with probing(probes):
        expect_picked(result, right, mistakes, given=given, tolerance=tolerance)


def _gradients(draw: Draw, index: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """All different, and of both signs. They are eighths, so their sums are exact in any order."""
    grad = draw.distinct(index.numel(), dtype=dtype) + 0.125
    grad[::3] *= -1
    return draw.laid_out(grad.view(index.shape))


@gather_backward.case("each gradient goes back to the cell that was read, and the others get 0")
def no_repeats(answer: Answer, draw: Draw) -> None:
    columns = draw.integer(4, 6)
    index = torch.tensor([draw.shuffled(range(columns))[:3] for _ in range(2)], device=draw.device)
    grad, shape = _gradients(draw, index), (2, columns)
    mistakes: Signatures = {
        COUNTED_READS: lambda: [_sent_back(torch.ones_like(grad), 1, index, shape)],
        RESULT_DROPPED: lambda: [grad.new_zeros(shape)],
    }
    _expect_gradient(answer, grad, 1, index, shape, mistakes)


@gather_backward.case("a cell that was read several times gets the sum")
def repeats_add_up(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3)  # Four reads of three cells: some cell is read twice.
    # Different powers of 2, so that no sum or mean of several equals one of them.
    grad = torch.tensor(draw.shuffled([2.0**power for power in range(8)]), device=draw.device).view(2, 4)
    grad = draw.laid_out(grad)
    one_write = [partial(_sent_back, grad, 1, index, (2, 3), itemgetter(winner)) for winner in (0, -1)]
    mistakes: Signatures = {
        OVERWRITTEN: lambda: [result() for result in one_write],
        AVERAGED: lambda: [_sent_back(grad, 1, index, (2, 3), mean)],
    }
    _expect_gradient(answer, grad, 1, index, (2, 3), mistakes)


@gather_backward.case("it works for any number of axes and any dim, also a negative one")
def any_dim(answer: Answer, draw: Draw) -> None:
    # Equal sizes first, so that a wrong axis gives values to recognise and not an error.
    cube = draw.integers(3, 3, 3, below=3)
    grad = _gradients(draw, cube)
    mistakes: Signatures = {OTHER_AXIS: lambda: [_sent_back(grad, axis, cube, (3, 3, 3)) for axis in range(3)]}
    for dim in (0, -1, -2):
        _expect_gradient(answer, grad, dim, cube, (3, 3, 3), mistakes)

    sizes = [*draw.sizes(3, high=4), 2]
    for axes, dim in [(1, 0), (1, -1), (2, 0), (2, -2), (3, 1), (3, -1), (3, -2), (4, 2)]:
        shape = tuple(sizes[:axes])
        index_shape = list(shape)
        index_shape[dim] = 5
        index = draw.integers(*index_shape, below=shape[dim])
        _expect_gradient(answer, _gradients(draw, index), dim, index, shape)


@gather_backward.case("the index may be smaller than x along every axis, and any size may be 1")
def small_index(answer: Answer, draw: Draw) -> None:
    rows, columns = draw.integer(3, 4), draw.integer(5, 6)
    for shape, dim, index_shape in [
        ((rows, columns), 1, (2, 2)),
        ((rows, columns), 0, (2, 2)),
        ((rows, columns), 1, (1, 3)),
        ((rows, 2, columns), -2, (2, 1, 3)),
        ((1, columns), 1, (1, 1)),
        ((rows, 1), 1, (rows, 2)),
    ]:
        index = draw.integers(*index_shape, below=max(shape[dim] - 1, 1))
        _expect_gradient(answer, _gradients(draw, index), dim, index, shape)


@gather_backward.case("the result has the dtype of grad_output")
def keeps_dtype(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3)
    _expect_gradient(answer, _gradients(draw, index, torch.float16), 1, index, (2, 3))
    index = index.to(draw.device_for(torch.float64))
    # Thirds do not survive a detour through float32.
    _expect_gradient(answer, _gradients(draw, index, torch.float64) + 1 / 3, 1, index, (2, 3))


@gather_backward.case("it does not use autograd")
def by_hand(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3)
    grad = _gradients(draw, index)
    with (
        calls_to("backward", "grad", "gather_backward", "gather_backward.default") as calls,
        calls_to("gather") as gathers,
    ):
        answer(grad, 1, index, (2, 3))
    expect(not calls, "Your code ran a backward pass.", USED_AUTOGRAD)
    recorded = any(isinstance(result, Tensor) and result.requires_grad for _, result in gathers)
    expect(not recorded, "Your code let autograd record a `gather`.", USED_AUTOGRAD)


@gather_backward.case("it works on the device of its inputs")
def backward_on_any_device(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3)
    grad = _gradients(draw, index)
    expect_follows_device(lambda device: answer(grad.to(device), 1, index.to(device), (2, 3)))
