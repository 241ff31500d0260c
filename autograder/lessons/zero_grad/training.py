"""Small training problems, and the oracle that says where the weights should end.

The oracle takes gradients from `torch.autograd.grad` and does its own sums, so it never depends on clearing.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Optimizer

from autograder.checking import Draw, Mistake, expect, expect_close, fail
from autograder.lessons.oracles import parameters_of
from autograder.lessons.zero_grad.mistakes import (
    CLEARED_BEFORE_STEP,
    LOSS_ARGUMENTS_SWAPPED,
    LOSS_FN_NOT_USED,
    LOSS_IS_TENSOR,
    NO_BACKWARD,
    NO_STEP,
    OPTIMIZER_NOT_USED,
)

Batch = tuple[Tensor, Tensor]
LossFunction = Callable[..., Tensor]
Weights = dict[str, Tensor]


class Problem:
    """A model and some batches. Every run starts from its own copy of the model."""

    def __init__(self, draw: Draw, sizes: Sequence[int], model: nn.Module | None = None) -> None:
        self.model = draw.module(model or nn.Linear(3, 2))
        self.batches = [(draw.normal(size, 3), draw.normal(size, 2) + 1) for size in sizes]
        self.rate = draw.number(0.1, 0.2)

    def start(self) -> tuple[nn.Module, Optimizer]:
        model = copy.deepcopy(self.model)
        return model, SGD(model.parameters(), lr=self.rate)


def gradients(loss: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    return list(torch.autograd.grad(loss, list(parameters), retain_graph=True))


@contextmanager
def watched_loss(loss_fn: LossFunction = mse_loss) -> Iterator[LossFunction]:
    """Yields the loss function for an answer, which must call it, with the model's output first."""
    called = False

    def watched(input: Tensor, target: Tensor, **options: object) -> Tensor:  # PyTorch's names, for calls by keyword.
        nonlocal called
        called = True
        swapped = getattr(target, "requires_grad", False) and not getattr(input, "requires_grad", True)
        expect(not swapped, "`loss_fn` got the model's output as its second argument.", LOSS_ARGUMENTS_SWAPPED)
        return loss_fn(input, target, **options)

    yield watched
    expect(called, "Your code returned without calling `loss_fn`.", LOSS_FN_NOT_USED)


@contextmanager
def expect_a_real_step(
    optimizer: Optimizer, name: str = "optimizer", no_gradient: Mistake = NO_BACKWARD
) -> Iterator[Sequence[object]]:
    """Tells apart the ways in which the optimizer can fail to move the weights. Yields one item for each step."""
    parameters = parameters_of(optimizer)
    before = [parameter.detach().clone() for parameter in parameters]
    arrived: list[Tensor] = []
    steps: list[tuple[bool, bool]] = []

    def stepped(*_: object) -> None:
        steps.append((bool(arrived), any(p.grad is not None and bool(p.grad.any()) for p in parameters)))

    handles = [parameter.register_post_accumulate_grad_hook(arrived.append) for parameter in parameters]
    # A pre-hook would be too early for `step(closure)`, which computes the gradients inside the step.
    handles.append(optimizer.register_step_post_hook(stepped))
    yield steps
    for handle in handles:
        handle.remove()
    if not steps:
        unmoved = all(map(torch.equal, parameters, before))
        expect(unmoved, f"The optimizer passed in as `{name}` never stepped.", OPTIMIZER_NOT_USED)
        fail(f"Your code returned without calling `{name}.step()`.", NO_STEP)
    if not any(had_gradients for _, had_gradients in steps):
        mistake = CLEARED_BEFORE_STEP if any(after_backward for after_backward, _ in steps) else no_gradient
        fail(f"`{name}.step()` found no gradient to use, so the weights did not move.", mistake)


def expect_weights(
    actual: Weights, expected: Weights, what: str, *, mistakes: Mapping[Mistake, object], given: str = ""
) -> None:
    """Shows the parameter that is furthest off: after a few steps, one mistake has moved all the others a little."""
    names = sorted(expected, key=lambda name: -(actual[name] - expected[name]).abs().max().item())
    expect_close(actual, {name: expected[name] for name in names}, what, mistakes=mistakes, given=given)


def expect_loss(result: object, loss: Tensor, mistakes: Mapping[Mistake, object]) -> None:
    expect(not isinstance(result, Tensor), "The result should be a Python float.", LOSS_IS_TENSOR)
    expect(not callable(result), "The result is a function or a method, not a float. Is a `()` missing?")
    expect_close(result, loss.item(), mistakes=mistakes)
