"""What the checks of all five programs use: data shaped like the digits, updates, and the shared cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from autograder.checking import Answer, Draw, Exercise, Mistake, expect_close
from autograder.checking.exercise import CaseFunction
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.verdict import CaseFailed
from autograder.lessons.oracles import parameters_of, state_of

Batch = tuple[Tensor, Tensor]
State = dict[str, Tensor]

PIXELS, WIDTH, CLASSES = 64, 5, 10
# Rounding errors grow over several updates. Every fault changes the weights by far more than this.
TOLERANCE = 1e-3

NEW_FAULT = Mistake(
    "new-fault",
    "The program now fails on inputs that the original program handled correctly.",
    "No part earns points until this works again. Undo your latest change, and look for a smaller repair.",
)


def still_works(parts: Sequence[Exercise], title: str) -> Callable[[CaseFunction], CaseFunction]:
    """Adds to every part a case that the faulty program passes. Use it before the parts' own cases."""

    def add(function: CaseFunction) -> CaseFunction:
        def case(answer: Answer, draw: Draw) -> None:
            try:
                function(answer, draw)
            except CaseFailed as failure:
                if failure.finding.mistake is WRONG_DEVICE:
                    raise
                raise CaseFailed(replace(failure.finding, mistake=NEW_FAULT)) from None

        for part in parts:
            part.case(f"as before: {title}")(case)
        return function

    return add


def images(draw: Draw, count: int) -> Tensor:
    return draw.uniform(count, 1, 8, 8)


def labelled(draw: Draw, *sizes: int) -> list[Batch]:
    """Each batch has the labels 0 and 9, the two that a slip by one would lose."""
    batches = [(images(draw, size), draw.integers(size, below=CLASSES)) for size in sizes]
    for _, y in batches:
        y[0], y[1] = 0, CLASSES - 1
    return batches


def damaged(draw: Draw, x: Tensor) -> Tensor:
    x = x.clone()
    x[:, 0, draw.integer(0, 7), draw.integer(0, 7)] = torch.nan
    return x


def copies(batches: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, ...]]:
    return [tuple(tensor.clone() for tensor in batch) for batch in batches]


def classifier(draw: Draw, batch_norm: bool) -> nn.Sequential:
    """It comes in evaluation mode, so BatchNorm shows whether the program asks for training mode."""
    middle = [nn.BatchNorm1d(WIDTH)] if batch_norm else []
    layers = [nn.Flatten(), nn.Linear(PIXELS, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, CLASSES)]
    return draw.module(nn.Sequential(*layers)).eval()


def sgd(rate: float, *modules: nn.Module) -> SGD:
    """With momentum, a step that should not have happened shows even if its gradient is zero."""
    return SGD([parameter for module in modules for parameter in module.parameters()], lr=rate, momentum=0.9)


def gradients(loss: Tensor, optimizer: Optimizer) -> list[Tensor]:
    """The oracles never call `backward`, so they do not depend on clearing."""
    return list(torch.autograd.grad(loss, parameters_of(optimizer)))


def _miscounted_passes(actual: State, expected: State) -> str:
    """A wrong mode or an extra forward pass is hard to see in the weights, but BatchNorm counts its passes."""
    for name, count in expected.items():
        if name.endswith("num_batches_tracked") and name in actual and int(actual[name]) != int(count):
            found, wanted = int(actual[name]), int(count)
            return f" BatchNorm's count of forward passes in training mode is {found}; it should be {wanted}."
    return ""


def expect_state(
    model: nn.Module,
    expected: State,
    given: str,
    mistakes: Mapping[Mistake, object] | None = None,
    what: str = "the model",
) -> None:
    actual = state_of(model)
    if not mistakes:  # In a case that looks for one of the program's faults, the count would give the fault away.
        given += _miscounted_passes(actual, expected)
    expect_close(actual, expected, f"{what} after the run", mistakes=mistakes, tolerance=TOLERANCE, given=given)
