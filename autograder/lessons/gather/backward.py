"""The gradient of gather, by hand."""

import itertools
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Exercise, Mistake, calls_to, expect, expect_follows_device
from autograder.lessons.gather.mistakes import INDEX_ERRORS, RESULT_DROPPED
from autograder.lessons.gather.picking import Signatures, call, expect_picked

OVERWRITTEN = Mistake(
    "repeats-overwritten",
    "A cell that was read several times got only one of its gradients.",
    "`scatter` and `t[index] += ...` keep one write for each position. The gradients must add up, which "
    "is what `scatter_add` does.",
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

gather_backward = Exercise(
    "gather_backward",
    errors=INDEX_ERRORS | {ZEROS_DTYPE: r"Expected self.dtype to be equal to src.dtype"},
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


def _expect_gradient(
    answer: Answer, grad: Tensor, dim: int, index: Tensor, shape: tuple[int, ...], mistakes: Signatures | None = None
) -> None:
    result = call(answer, grad_output=grad, dim=dim, index=index, shape=shape)
    given = f"`dim` is {dim}, `shape` is {shape} and `index` has shape {tuple(index.shape)}."
    if index.dim() <= 2:
        given = f"`dim` is {dim}, `shape` is {shape}, `index` is {index.tolist()} and `grad_output` is {grad.tolist()}."
    expect_picked(result, _sent_back(grad, dim, index, shape), mistakes, given=given)


def _gradients(draw: Draw, index: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """All different, and of both signs. They are eighths, so their sums are exact in any order."""
    grad = draw.distinct(*index.shape, dtype=dtype) + 0.125
    grad.view(-1)[::3] *= -1
    return grad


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
    one_write = [partial(_sent_back, grad, 1, index, (2, 3), itemgetter(winner)) for winner in (0, -1)]
    _expect_gradient(answer, grad, 1, index, (2, 3), {OVERWRITTEN: lambda: [result() for result in one_write]})


@gather_backward.case("it works for any number of axes and any dim, also a negative one")
def any_dim(answer: Answer, draw: Draw) -> None:
    # Equal sizes first, so that a wrong axis gives values to recognise and not an error.
    cube = draw.integers(3, 3, 3, below=3)
    grad = _gradients(draw, cube)
    mistakes: Signatures = {OTHER_AXIS: lambda: [_sent_back(grad, axis, cube, (3, 3, 3)) for axis in range(3)]}
    for dim in (0, -1):
        _expect_gradient(answer, grad, dim, cube, (3, 3, 3), mistakes)

    sizes = draw.sizes(3, high=4)
    for axes, dim in [(1, 0), (2, 0), (3, 0), (3, 1), (3, -1), (3, -2)]:
        shape = tuple(sizes[:axes])
        index_shape = list(shape)
        index_shape[dim] = 5
        index = draw.integers(*index_shape, below=shape[dim])
        _expect_gradient(answer, _gradients(draw, index), dim, index, shape)


@gather_backward.case("the index may be smaller than x along every axis")
def small_index(answer: Answer, draw: Draw) -> None:
    shape = (draw.integer(3, 4), draw.integer(5, 6))
    for dim in (1, 0):
        index = draw.integers(2, 2, below=shape[dim] - 1)
        _expect_gradient(answer, _gradients(draw, index), dim, index, shape)


@gather_backward.case("the result has the dtype of grad_output")
def keeps_dtype(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3).to(draw.device_for(torch.float64))
    _expect_gradient(answer, _gradients(draw, index, torch.float64), 1, index, (2, 3))


@gather_backward.case("it does not use autograd")
def by_hand(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3)
    grad = _gradients(draw, index)
    with calls_to("backward", "grad") as calls:
        answer(grad, 1, index, (2, 3))
    expect(not calls, "Your code ran a backward pass.", USED_AUTOGRAD)


@gather_backward.case("it works on the device of its inputs")
def backward_on_any_device(answer: Answer, draw: Draw) -> None:
    index = draw.integers(2, 4, below=3)
    grad = _gradients(draw, index)
    expect_follows_device(lambda device: answer(grad.to(device), 1, index.to(device), (2, 3)))
