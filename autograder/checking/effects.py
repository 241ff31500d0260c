"""Watches what an answer does besides returning a value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from autograder.checking.compare import difference
from autograder.checking.expectations import expect
from autograder.checking.mistakes import (
    HOOKS_LEFT,
    INPUT_CHANGED,
    MODE_CHANGED,
    PARAMETER_REPLACED,
    REQUIRES_GRAD_CHANGED,
    Mistake,
)
from autograder.checking.verdict import CaseFailed

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _values(thing: Any) -> Any:
    state = thing.state_dict() if hasattr(thing, "state_dict") else thing
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), state)


@contextmanager
def expect_unchanged(mistake: Mistake = INPUT_CHANGED, /, **things: object) -> Iterator[None]:
    """Each named tensor, container, module or optimizer must end the block exactly as it began."""
    before = {name: _values(thing) for name, thing in things.items()}
    yield
    for name, thing in things.items():
        if finding := difference(_values(thing), before[name], f"`{name}` after the call", tolerance=0):
            raise CaseFailed(replace(finding, mistake=mistake))


@contextmanager
def expect_same_modes(model: nn.Module) -> Iterator[None]:
    """Each submodule must end the block in the mode (training or evaluation) that it began in."""
    before = [(name, module, module.training) for name, module in model.named_modules()]
    yield
    for name, module, training in before:
        mode = "training" if training else "evaluation"
        expect(module.training == training, f"{_called(name)} was in {mode} mode, and now is not.", MODE_CHANGED)


@contextmanager
def expect_same_parameters(model: nn.Module) -> Iterator[None]:
    """Each parameter must end the block as the same object, and train if and only if it did before."""
    before = [(name, p, p.requires_grad) for name, p in model.named_parameters(remove_duplicate=False)]
    yield
    after = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter, trains in before:
        expect(name in after, f"The model no longer has a parameter `{name}`.")
        expect(after[name] is parameter, f"`{name}` is not the object that it was.", PARAMETER_REPLACED)
        changed = f"`{name}.requires_grad` was {trains}, and now is {not trains}."
        expect(parameter.requires_grad == trains, changed, REQUIRES_GRAD_CHANGED)
        expect(parameter.is_leaf, f"Autograd now treats `{name}` as a computed result, so it will get no `.grad`.")
    expect(torch.is_grad_enabled(), "Your code switched autograd off and did not switch it on again.")


def _called(name: str) -> str:
    return f"`{name}`" if name else "The model"


def _hooks(model: nn.Module) -> dict[int, str]:
    """The owner's name for each hook, by the id of its handle."""
    owners: list[tuple[str, object, tuple[str, ...]]] = [(n, m, _MODULE_HOOKS) for n, m in model.named_modules()]
    owners += [(name, parameter, _TENSOR_HOOKS) for name, parameter in model.named_parameters()]
    return {hook: name for name, owner, kinds in owners for kind in kinds for hook in getattr(owner, kind) or ()}


OTHER_HOOKS_REMOVED = Mistake(
    "other-hooks-removed",
    "A hook that was not yours is gone.",
    "Other code may have its own hooks on the model. Remove only the ones that you registered.",
)


@contextmanager
def expect_no_hooks_left(model: nn.Module) -> Iterator[None]:
    """The model and its parameters must end the block with just the hooks that they began with."""
    before = _hooks(model)
    yield
    after = _hooks(model)
    for hook, name in after.items():
        expect(hook in before, f"{_called(name)} has a hook that it did not have before.", HOOKS_LEFT)
    for hook, name in before.items():
        expect(hook in after, f"{_called(name)} lost a hook that it had before.", OTHER_HOOKS_REMOVED)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr() != 0


class _CallRecorder(TorchFunctionMode):
    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self.names = names
        self.calls: list[tuple[str, object]] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) in self.names:
            self.calls.append((name, result))
        return result


@contextmanager
def calls_to(*names: str) -> Iterator[list[tuple[str, object]]]:
    """Yields a list that receives (name, result) for each call to these torch functions or tensor methods."""
    with _CallRecorder(names) as recorder:
        yield recorder.calls
