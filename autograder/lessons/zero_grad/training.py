"""Small training problems, and the oracle that says where the weights should end.

The oracle takes gradients from `torch.autograd.grad` and does its own sums, so it never depends on clearing.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from autograder.checking import Draw, Mistake, expect, expect_close, fail
from autograder.lessons.zero_grad.mistakes import (
    CLEARED_BEFORE_STEP,
    LOSS_AFTER_UPDATE,
    LOSS_IS_TENSOR,
    NO_BACKWARD,
    NO_STEP,
)

Batch = tuple[Tensor, Tensor]
LossFunction = Callable[[Tensor, Tensor], Tensor]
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


def weights(model: nn.Module) -> Weights:
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients(loss: Tensor, parameters: Iterable[Tensor]) -> list[Tensor]:
    return list(torch.autograd.grad(loss, list(parameters), retain_graph=True))


def added(total: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
    """An empty `total` stands for no gradient."""
    return [a + b for a, b in zip(total, new, strict=True)] if total else list(new)


def update(optimizer: Optimizer, given: Sequence[Tensor]) -> None:
    for parameter, gradient in zip(parameters_of(optimizer), given, strict=True):
        parameter.grad = gradient.clone()
    optimizer.step()


@contextmanager
def expect_a_real_step(
    optimizer: Optimizer, name: str = "optimizer", no_gradient: Mistake = NO_BACKWARD
) -> Iterator[None]:
    """Tells apart the three ways in which the weights can fail to move."""
    parameters = parameters_of(optimizer)
    arrived: list[Tensor] = []
    steps: list[tuple[bool, bool]] = []

    def stepped(*_: object) -> None:
        steps.append((bool(arrived), any(p.grad is not None and bool(p.grad.any()) for p in parameters)))

    handles = [parameter.register_post_accumulate_grad_hook(arrived.append) for parameter in parameters]
    # A pre-hook would be too early for `step(closure)`, which computes the gradients inside the step.
    handles.append(optimizer.register_step_post_hook(stepped))
    yield
    for handle in handles:
        handle.remove()
    expect(steps, f"Your code returned without calling `{name}.step()`.", NO_STEP)
    if not any(had_gradients for _, had_gradients in steps):
        mistake = CLEARED_BEFORE_STEP if any(after_backward for after_backward, _ in steps) else no_gradient
        fail(f"`{name}.step()` found no gradient to use, so the weights did not move.", mistake)


def expect_loss(result: object, before: Tensor, after: Tensor | None = None) -> None:
    expect(not isinstance(result, Tensor), "The result should be a Python float.", LOSS_IS_TENSOR)
    expect_close(result, before.item(), mistakes={} if after is None else {LOSS_AFTER_UPDATE: after.item()})
