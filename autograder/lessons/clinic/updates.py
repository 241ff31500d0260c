"""Records the updates of a run, and says where two runs first differ."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autograder.checking import matches
from autograder.lessons.oracles import state_of

State = dict[str, Tensor]

# Rounding errors grow over several updates. Every fault changes the weights by far more than this.
TOLERANCE = 1e-3
_ASTRAY = "had the wrong direction"
_SETTINGS = ("lr", "momentum", "dampening", "nesterov", "weight_decay")


@dataclass(frozen=True)
class Step:
    """What `step()` found when it was called."""

    optimizer: Optimizer
    settings: dict[str, object]
    state: State
    gradients: State


@dataclass
class Run:
    start: State
    old_gradients: State
    steps: list[Step] = field(default_factory=list)
    end: State = field(default_factory=dict)


def _values(tensors: State) -> State:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _gradients(tensors: State) -> State:
    return {name: tensor.grad.clone() for name, tensor in tensors.items() if tensor.grad is not None}


def identical(yours: State, right: State) -> bool:
    return yours.keys() == right.keys() and all(torch.equal(yours[n].to(one), one) for n, one in right.items())


@contextmanager
def recorded(model: nn.Module) -> Iterator[Run]:
    """The hook is global, so it also sees an optimizer that the answer makes for itself."""
    tensors = model.state_dict(keep_vars=True)
    run = Run(_values(tensors), _gradients(tensors))

    def note(optimizer: Optimizer, *_: object) -> None:
        settings = {name: optimizer.param_groups[0].get(name) for name in _SETTINGS}
        run.steps.append(Step(optimizer, settings, _values(tensors), _gradients(tensors)))

    with register_optimizer_step_pre_hook(note):
        yield run
    run.end = state_of(model)


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def _flat(gradients: State, like: State) -> Tensor:
    return torch.cat([gradients.get(name, torch.zeros_like(one)).flatten() for name, one in like.items()])


def _near(yours: Tensor, right: Tensor) -> bool:
    return bool((yours - right).norm() <= TOLERANCE * right.norm() + 1e-7)


def _factor(yours: Tensor, right: Tensor) -> float | None:
    factor = float(yours @ right / (right @ right))
    return factor if factor and _near(yours, factor * right) else None


def _fault(found: State, wanted: State, earlier: State) -> str:
    """Completes "the gradient ...". It is empty if the gradient is right."""
    yours, right = _flat(found, wanted), _flat(wanted, wanted)
    if _near(yours, right):
        return ""
    if not yours.any():
        return "was missing or all zeros"
    if not yours.isfinite().all():
        return "was not finite"
    if _near(yours - _flat(earlier, wanted), right):
        return "was the right one plus the old one, which had not been cleared"
    if factor := _factor(yours, right):
        return f"was {factor:.3g} times the right one, with the length {yours.norm():.3g} and not {right.norm():.3g}"
    if len(wanted) > 1 and all(_factor(_flat(found, {n: g}), g.flatten()) for n, g in wanted.items()):
        return "had the right direction in each parameter, but the parameters were not all scaled by one factor"
    return _ASTRAY


def _wrong_gradient(found: State, wanted: State, earlier: State, pieces: Sequence[str]) -> str:
    whole = _fault(found, wanted, earlier)
    faults = {
        piece: _fault(found, within, earlier)
        for piece in pieces
        if (within := {name: one for name, one in wanted.items() if name.startswith(piece)})
    }
    if "direction" in whole and len(set(faults.values())) > 1:
        return "; ".join(f"the gradient of `{piece}` {fault or 'was right'}" for piece, fault in faults.items())
    if whole == _ASTRAY:
        return f"the gradient {whole}. The weights before it were right, so compare your loss with the description"
    return whole and f"the gradient {whole}"


def _wrong_passes(yours: State, right: State) -> str:
    """A wrong mode or an extra forward pass is hard to see in the weights, but BatchNorm counts its passes."""
    for name, count in right.items():
        if name.endswith(".num_batches_tracked") and (found := int(yours.get(name, count))) != int(count):
            layer = f"the BatchNorm layer `{name.rpartition('.')[0]}`"
            if not found:
                return f"{layer} had not run in training mode. It should run in that mode for every update."
            return (
                f"{layer} had run {times(found)} in training mode, not {times(int(count))}. Each update needs "
                "exactly one such pass, so look at the mode and at how often the model runs."
            )
    return ""


def _wrong_optimizer(yours: Run, right: Run, number: int) -> str:
    step, wanted = yours.steps[number], right.steps[number]
    if type(step.optimizer) is not type(wanted.optimizer):
        return f"The optimizer was {type(step.optimizer).__name__}; it should be {type(wanted.optimizer).__name__}."
    if step.optimizer is not yours.steps[0].optimizer:
        return "It used a new optimizer, which has lost the momentum of the earlier updates."
    for name, value in step.settings.items():
        if value != wanted.settings[name]:
            return f"The optimizer's `{name}` was {value}; it should be {wanted.settings[name]}."
    return "Look at which parameters and what state the optimizer holds, and at other lines that change the model."


def first_difference(yours: Run, right: Run, pieces: Sequence[str] = ()) -> str:
    """`pieces` name submodules whose gradients are described one by one."""
    if len(yours.steps) != len(right.steps):
        return f"`step()` was called {times(len(yours.steps))}. It should be called {times(len(right.steps))}."
    earlier = yours.old_gradients
    after = [[*(step.state for step in run.steps[1:]), run.end] for run in (yours, right)]
    for number, (step, wanted) in enumerate(zip(yours.steps, right.steps, strict=True)):
        update = f"update {number + 1} of {len(right.steps)}"
        if passes := _wrong_passes(step.state, wanted.state):
            return f"Before {update}, {passes}"
        if not number and not all(matches(step.state.get(n), wanted.state[n], TOLERANCE) for n in wanted.gradients):
            return "The weights were already wrong before the first update."
        if gradient := _wrong_gradient(step.gradients, wanted.gradients, earlier, pieces):
            return f"In {update}, {gradient}."
        if not all(matches(after[0][number].get(n), after[1][number][n], TOLERANCE) for n in wanted.gradients):
            cause = _wrong_optimizer(yours, right, number)
            return f"In {update}, the gradient was right, but the weights after it were not. {cause}"
        earlier = step.gradients
    return (passes := _wrong_passes(yours.end, right.end)) and f"At the end, {passes}"
