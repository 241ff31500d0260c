"""Small training problems, and the pieces of the oracles that say where the weights should end.

An oracle takes gradients from `torch.autograd.grad` and does its own sums, so it never depends on clearing.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import Adam, Optimizer

from autograder.checking import Draw, Mistake, OneOf, expect, expect_close, fail
from autograder.checking.compare import describe
from autograder.lessons.awkward import Trait, network, optimizer_for
from autograder.lessons.mistakes import LOSS_AFTER_UPDATE, RESULT_NOT_WANTED
from autograder.lessons.oracles import parameters_of
from autograder.lessons.zero_grad.mistakes import LOSS_IS_TENSOR, LOSS_NOT_FLOAT, LOSS_RESCALED, LOSS_ROUNDED

Batch = tuple[Tensor, Tensor]
LossFunction = Callable[..., Tensor]
Weights = dict[str, Tensor]
Gradients = dict[Tensor, Tensor]  # By parameter. One that is frozen or unused has no entry.
Targets = Literal["columns", "one column", "classes", "sequences"]
Build = Callable[[int, int], nn.Module]

UNTRAINED: tuple[Trait, ...] = ("frozen", "unused")


def deep(draw: Draw, *, without: Collection[Trait] = ()) -> Build:
    return lambda inputs, outputs: network(draw, inputs, outputs, without=without)


def double(draw: Draw) -> torch.dtype:
    """float64, on a device that has it."""
    return torch.float64 if draw.device_for(torch.float64) == draw.device else torch.float32


def copy_of(model: nn.Module) -> nn.Module:
    """What `copy.deepcopy` gives for a new model of ours, several times as fast. What is tied stays tied."""
    new: dict[object, object] = {one: object.__new__(type(one)) for one in model.modules()}
    new |= {one: nn.Parameter(one.detach().clone(), one.requires_grad) for one in model.parameters()}
    new |= {one: one.clone() for one in model.buffers()}
    for module in model.modules():
        own = vars(new[module])
        own |= {name: value.copy() if isinstance(value, dict | set) else value for name, value in vars(module).items()}
        for held in (own["_modules"], own["_parameters"], own["_buffers"]):
            held.update({name: new.get(one) for name, one in held.items()})
    return cast(nn.Module, new[model])


class Problem:
    """A model, a loss function and a batch for each of `sizes`. Numeric targets lie around `level`."""

    def __init__(
        self,
        draw: Draw,
        sizes: Sequence[int],
        targets: Targets = "columns",
        build: Build = nn.Linear,
        *,
        level: float = 2,
        dtype: torch.dtype = torch.float32,
        adam: bool = False,
    ) -> None:
        inputs = draw.size(3, 6)
        outputs = 1 if targets == "one column" else draw.size(3 if targets == "classes" else 2, 4)
        length = [draw.size(2, 4)] if targets == "sequences" else []
        self.model = draw.module(build(inputs, outputs))
        if dtype != torch.float32:
            self.model.to(dtype)
        self.loss_fn: LossFunction = cross_entropy if targets == "classes" else mse_loss
        self.batches: list[Batch] = [
            (
                draw.normal(size, *length, inputs, dtype=dtype),
                draw.labels(size, below=outputs)
                if targets == "classes"
                else draw.normal(size, *length, outputs, dtype=dtype) + level,
            )
            for size in sizes
        ]
        self._draw, self._rate, self._adam = draw, draw.number(0.06, 0.1), adam

    def optimizer(self, parameters: Iterable[Tensor]) -> Optimizer:
        if self._adam:
            return optimizer_for(self._draw, parameters, self._rate, Adam, eps=1e-3)
        # With momentum, a step on gradients of zero shows too.
        return optimizer_for(self._draw, parameters, self._rate, momentum=0.5 * self._draw.awkward)

    def start(self) -> tuple[nn.Module, Optimizer]:
        """A copy of the model, and its optimizer."""
        model = copy_of(self.model)
        return model, self.optimizer(model.parameters())


def gradients(loss: Tensor, parameters: Iterable[Tensor]) -> Gradients:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    found = torch.autograd.grad(loss, trained, allow_unused=True)
    return {parameter: gradient for parameter, gradient in zip(trained, found, strict=True) if gradient is not None}


def summed(parts: Sequence[Gradients]) -> Gradients:
    first, *rest = parts
    return {parameter: sum((part[parameter] for part in rest), first[parameter]) for parameter in first}


def step_with(optimizer: Optimizer, given: Gradients) -> None:
    for parameter in parameters_of(optimizer):
        parameter.grad = given[parameter].clone() if parameter in given else None
    optimizer.step()


def expect_weights(
    actual: Weights,
    expected: Weights,
    start: Weights,
    what: str,
    *,
    mistakes: Mapping[Mistake, object] | None = None,
    given: str = "",
) -> None:
    """Shows the parameter that is furthest off: after a few steps, one mistake has moved all the others a little."""
    pairs = [(actual.get(name), wanted) for name, wanted in expected.items()]
    if all(one is not None and one.device == wanted.device and one.equal(wanted) for one, wanted in pairs):
        return
    names = sorted(expected, key=lambda name: -(actual[name].cpu() - expected[name].cpu()).abs().max().item())
    expected = {name: expected[name] for name in names}
    expect_close(actual, expected, what, mistakes=mistakes, tolerance=1e-4, given=given, start=start)


def expect_nothing(result: object) -> None:
    expect(result is None, f"The result is {describe(result)}.", RESULT_NOT_WANTED)


def expect_loss(result: object, loss: float, mistakes: Mapping[Mistake, object]) -> None:
    expect(not isinstance(result, Tensor), "The result should be a Python float.", LOSS_IS_TENSOR)
    expect(result is not None, "The result is None. Is a `return` missing?", LOSS_NOT_FLOAT)
    expect(not callable(result), "The result is a function or a method. Is a `()` missing?", LOSS_NOT_FLOAT)
    if not isinstance(result, float):
        fail(
            f"The result is of type `{type(result).__module__}.{type(result).__name__}`.".replace("builtins.", ""),
            LOSS_NOT_FLOAT,
        )
    # A few decimals would be within the tolerance.
    rounded = any(result == round(result, digits) and 0 < abs(result - loss) < 10**-digits for digits in range(2, 7))
    expect(not rounded, f"The result is {result}; it should be {loss:.9g}.", LOSS_ROUNDED)
    expect_close(result, loss, mistakes=mistakes)


def expect_loss_before(result: object, before: float, after: Callable[[], float], samples: int) -> None:
    rescaled = OneOf(before * samples, before / samples)
    expect_loss(result, before, {LOSS_AFTER_UPDATE: lambda: after(), LOSS_RESCALED: rescaled})
