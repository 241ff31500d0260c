"""A training run on the faulty network, and copies of its state to compare."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.lr_scheduler import LinearLR, LRScheduler, OneCycleLR

from autograder.checking import Draw, Mistake, expect, expect_close, matches
from autograder.checking.compare import describe as described
from autograder.lessons.mistakes import RESULT_IS_TENSOR
from autograder.lessons.nan_recovery.faults import Batch, Fault, Network, draw_batch, loss_fn
from autograder.lessons.nan_recovery.mistakes import LOSS_INPUT_RESHAPED, NOT_A_BOOL, PARAMETERS_REPLACED

Values = dict[str, Any]
Setup = Callable[[nn.Module, float], tuple[Optimizer, LRScheduler | None]]

# A large epsilon keeps the adaptive optimizers from magnifying rounding errors in a gradient near 0.
_EPSILON = 1e-3


def sgd(model: nn.Module, rate: float) -> tuple[Optimizer, None]:
    return SGD(model.parameters(), lr=rate, momentum=0.9, weight_decay=0.1), None


def adam(model: nn.Module, rate: float) -> tuple[Optimizer, None]:
    return Adam(model.parameters(), lr=rate, eps=_EPSILON), None


def groups(model: nn.Module, rate: float) -> tuple[Optimizer, None]:
    # `roots.shift` is in the first group and `roots.gain` in the second, so each group can have the only fault.
    parameters = list(model.parameters())
    both: list[Values] = [{"params": parameters[:-3]}, {"params": parameters[-3:], "lr": 2 * rate}]
    return AdamW(both, lr=rate, eps=_EPSILON), None


def scheduled_groups(model: nn.Module, rate: float) -> tuple[Optimizer, LRScheduler]:
    optimizer, _ = groups(model, rate)
    return optimizer, LinearLR(optimizer, start_factor=1.0, end_factor=0.2, total_iters=8)


def one_cycle(model: nn.Module, rate: float) -> tuple[Optimizer, LRScheduler]:
    """This scheduler changes the momentum as well as the rate."""
    optimizer = RMSprop(model.parameters(), lr=rate, eps=_EPSILON, momentum=0.9)
    return optimizer, OneCycleLR(optimizer, max_lr=rate / 4, total_steps=12, div_factor=3)


class State(NamedTuple):
    """Copies, by name. `memory` is what the optimizer keeps for each parameter, such as momentum."""

    weights: Values
    buffers: Values
    memory: Values
    settings: Values
    schedule: Values


PARTS = {
    "weights": "the weights",
    "buffers": "the buffers",
    "memory": "the optimizer's state",
    "settings": "the optimizer's settings",
    "schedule": "the scheduler's state",
}


def copied(value: Any) -> Any:
    """A deep copy, several times faster than `copy.deepcopy` on what a `state_dict()` holds."""
    if isinstance(value, Tensor):
        return (value.detach() if value.requires_grad else value).clone()
    if isinstance(value, dict):
        result = copy.copy(value)  # Keeps the version numbers that a module attaches to its state.
        result.update({key: copied(item) for key, item in value.items()})
        return result
    return [copied(item) for item in value] if isinstance(value, list) else value


@dataclass
class Run:
    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None

    def backward(self, batch: Batch, loss: Callable[[Tensor, Tensor], Tensor] = loss_fn) -> None:
        self.model.zero_grad()
        loss(self.model(batch.x), batch.y).backward()

    def update(self) -> None:
        self.optimizer.step()
        self.step_scheduler()

    def step_scheduler(self) -> None:
        if self.scheduler:
            self.scheduler.step()

    def train(self, *batches: Batch) -> "Run":
        """Plain steps with no protection: a bad batch does its full damage."""
        for batch in batches:
            self.backward(batch)
            self.update()
        return self

    def rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]

    def has_bad_gradient(self) -> bool:
        return not all(gradient.isfinite().all() for gradient in self.gradients())

    def weights(self) -> Values:
        return {name: copied(parameter) for name, parameter in self.model.named_parameters()}

    def state(self) -> State:
        parameters = dict(self.model.named_parameters())
        return State(
            {name: copied(parameter) for name, parameter in parameters.items()},
            {name: copied(buffer) for name, buffer in self.model.named_buffers()},
            {
                f"{name}: {key}": copied(value)
                for name, parameter in parameters.items()
                for key, value in self.optimizer.state.get(parameter, {}).items()
            },
            {
                f"group {number}: {key}": value
                for number, group in enumerate(self.optimizer.param_groups)
                for key, value in group.items()
                if key != "params"
            },
            copied(self.scheduler.state_dict()) if self.scheduler else {},
        )

    def expect_connected(self) -> None:
        held = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.model.named_parameters():
            expect(id(parameter) in held, f"The optimizer does not hold the model's `{name}`.", PARAMETERS_REPLACED)


class Problem:
    """A network, its optimizer and one batch for each entry of `faults`. Every run starts from the same weights."""

    def __init__(
        self, draw: Draw, setup: Setup, faults: Sequence[Fault | None], batch_norm: bool = True, training: bool = True
    ) -> None:
        self.training = training
        self.batches = [draw_batch(draw, fault) for fault in faults]
        self.good = [batch for batch in self.batches if not batch.fault]
        self._draw, self._setup, self._batch_norm = draw, setup, batch_norm
        self._rate = draw.number(0.04, 0.08)

    def start(self) -> Run:
        # Seeding is cheaper than a deep copy. It also resets the generator, as a program that starts again does.
        torch.default_generator.manual_seed(self._draw.seed)
        model = self._draw.module(Network(self._batch_norm, self._draw.awkward))
        if not self.training:
            model.eval()
        return Run(model, *self._setup(model, self._rate))


def same(first: Mapping, second: Mapping) -> bool:
    """Exactly equal, as a copy is. NaN equals NaN."""

    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return (a.device == b.device and torch.equal(a, b)) or matches(a, b, tolerance=0)
        if isinstance(a, list) and isinstance(b, list):
            return len(a) == len(b) and all(map(equal, a, b))
        return type(a) is type(b) and a == b

    return first.keys() == second.keys() and all(equal(first[key], second[key]) for key in first)


def expect_part(
    part: str, actual: State, expected: State, given: str, mistake: Mistake | None = None, *, exact: bool = True
) -> None:
    """`mistake` is named if this part of the state differs at all."""
    yours, right = getattr(actual, part), getattr(expected, part)
    if not same(yours, right):
        signature = {mistake: yours} if mistake else {}
        expect_close(yours, right, PARTS[part], mistakes=signature, tolerance=0 if exact else None, given=given)


def expect_same_run(
    actual: State, expected: State, given: str, start: Values | None = None, mistake: Mistake | None = None
) -> None:
    """Allows for rounding. `start` holds the first weights. `mistake` is named if the weights differ."""
    if not same(actual.weights, expected.weights):
        named = {mistake: actual.weights} if mistake else {}
        expect_close(actual.weights, expected.weights, PARTS["weights"], mistakes=named, given=given, start=start)
    for part in ("buffers", "memory", "settings"):
        expect_part(part, actual, expected, given, exact=False)


def right_if_cleared(problem: Problem, call: Callable[[Run, Batch], object], right: Values) -> bool:
    """Whether the good batches give the `right` weights when the check clears the gradients before each call."""
    run = problem.start()
    for batch in problem.good:
        run.model.zero_grad()
        call(run, batch)
        run.step_scheduler()
    return matches(run.weights(), right)


def only_counters_differ(first: State, second: State) -> bool:
    wrong = differing(first.buffers, second.buffers)
    return bool(wrong) and all(name.endswith("num_batches_tracked") for name in wrong)


def differing(first: Values, second: Values) -> list[str]:
    return [key for key in first | second if not same({0: first.get(key)}, {0: second.get(key)})]


def expect_not_squeezed(output: Tensor, y: Tensor) -> None:
    """For a loss function that is given a batch of one sample."""
    evidence = (
        f"`loss_fn` got tensors of the shapes {tuple(output.shape)} and {tuple(y.shape)}. Both should have 2 axes."
    )
    expect(output.dim() == y.dim() == 2, evidence, LOSS_INPUT_RESHAPED)


def expect_bool(result: object) -> bool:
    expect(not isinstance(result, Tensor), "The result should be `True` or `False`.", RESULT_IS_TENSOR)
    expect(
        isinstance(result, bool | np.bool_),
        f"The result is {described(result)}; it should be a Python `bool`.",
        NOT_A_BOOL,
    )
    return bool(result)


def describe(number: int, batch: Batch) -> str:
    return f"Batch {number} has {batch.fault.description}." if batch.fault else f"Batch {number} is good."
