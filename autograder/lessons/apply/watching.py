"""Calls an answer on a model, and watches what it does to the model, to `apply` and to classes."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    expect,
    expect_follows_device,
    expect_same_modes,
    expect_same_parameters,
    fail,
)
from autograder.checking.compare import describe
from autograder.checking.mistakes import INPUT_CHANGED, WRONG_DEVICE
from autograder.lessons.apply.mistakes import (
    APPLY_NOT_USED,
    ARGUMENT_MISSING,
    CLASS_CHANGED,
    FUNCTION_MISSED,
    MODEL_NOT_RETURNED,
    NOT_A_FUNCTION,
    ROOT_MISSED,
    SUBCLASS_SKIPPED,
    VALUES_SHARE_MEMORY,
)
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import FunctionTable, Step, functions

# Python adds these to a class by itself, for example at the first deep copy.
_CACHES = {"__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__"}


def _attributes(kind: type) -> dict[str, object]:
    return {name: value for name, value in vars(kind).items() if name not in _CACHES}


def _differences(kind: type, attributes: dict[str, object]) -> list[str]:
    now = _attributes(kind)
    return [name for name in now | attributes if now.get(name, ...) is not attributes.get(name, ...)]


def _put_back(kind: type, attributes: dict[str, object]) -> None:
    for name in _differences(kind, attributes):
        if name in attributes:
            setattr(kind, name, attributes[name])
        else:
            delattr(kind, name)


_FUNCTION_AS_WRITTEN = _attributes(Function)


@contextmanager
def classes_as_written(draw: Draw) -> Iterator[None]:
    """A change to a class, by the answer or by an earlier try in the notebook, must not reach another check."""
    kinds = (Function, Step, FunctionTable, nn.Module, nn.Sequential, nn.Linear, nn.Tanh)
    saved = {kind: _attributes(kind) for kind in kinds}
    _put_back(Function, _FUNCTION_AS_WRITTEN)
    try:
        yield
    finally:
        for kind, attributes in saved.items():
            _put_back(kind, attributes)


@contextmanager
def calls_to_apply() -> Iterator[list[nn.Module]]:
    """Yields a list that receives each module whose `apply` runs. `calls_to` sees only tensor functions."""
    real, calls = nn.Module.apply, []

    def apply(self: nn.Module, fn: Callable[[nn.Module], None]) -> nn.Module:
        expect(callable(fn), f"`apply` got {describe(fn)}.", NOT_A_FUNCTION)
        calls.append(self)
        try:
            return real(self, fn)
        except TypeError as error:
            # With a deeper traceback, the error comes from inside the learner's function.
            frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
            if frame.f_code is not real.__code__ or "required positional argument" not in str(error):
                raise
            fail(f"`apply` raised TypeError: {error}", ARGUMENT_MISSING)

    nn.Module.apply = apply  # type: ignore[method-assign, assignment]
    try:
        yield calls
    finally:
        nn.Module.apply = real  # type: ignore[method-assign]


def run(answer: Answer, model: nn.Module, *arguments: object) -> Any:
    with calls_to_apply():
        result = answer(model, *arguments)
    changed = _differences(Function, _FUNCTION_AS_WRITTEN)
    expect(not changed, f"Your code set `Function.{'`, `Function.'.join(changed)}`.", CLASS_CHANGED)
    # Work that was done on a copy would otherwise look like no work at all.
    expect(result is model or not isinstance(result, nn.Module), "The result is another module.", MODEL_NOT_RETURNED)
    return result


def same(now: Tensor | None, old: Tensor) -> bool:
    """Exactly the same values, NaN included. It is much faster than `matches`."""
    if now is None or (now.dtype, now.device) != (old.dtype, old.device):
        return False
    return torch.equal(now, old) or (
        torch.equal(now.isnan(), old.isnan()) and torch.equal(now[now == now], old[old == old])
    )


@contextmanager
def expect_rest_kept(model: nn.Module, *, values: bool = False) -> Iterator[None]:
    """Gives the model both modes and a gradient. They must stay, as must its parameters, and with `values` theirs."""
    next(model.children(), model).eval()
    held = dict(model.named_parameters())
    gradients = {name: torch.ones_like(p) for name, p in list(held.items())[-1:] if p.requires_grad}
    for name, gradient in gradients.items():
        held[name].grad = gradient.clone()
    before = {name: parameter.detach().clone() for name, parameter in held.items()} if values else {}
    with expect_same_modes(model), expect_same_parameters(model):
        yield
    for name, old in before.items():
        expect(same(held[name], old), f"`{name}` changed.", INPUT_CHANGED)
    for name, gradient in gradients.items():
        advice = "A gradient may be waiting there for the next update, so do not clear it or write into it."
        expect(same(held[name].grad, gradient), f"`{name}.grad` changed.", INPUT_CHANGED.because(advice))


def expect_own_memory(model: nn.Module) -> None:
    owners: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        is_expanded = any(size > 1 and not step for size, step in zip(parameter.shape, parameter.stride(), strict=True))
        expect(not is_expanded, f"`{name}` is an expanded view: its values are not stored apart.", VALUES_SHARE_MEMORY)
        owner = owners.setdefault(parameter.data_ptr(), name)
        expect(owner == name, f"`{owner}` and `{name}` use the same memory.", VALUES_SHARE_MEMORY)


def expect_none_missed(model: nn.Module, missed: Sequence[str], symptom: str) -> None:
    """`missed` holds paths of Functions. If it holds them all, the cause is not the choice of modules."""
    found = functions(model)
    if not 0 < len(missed) < len(found):
        return
    subclasses = [path for path, function in found.items() if isinstance(function, Step)]
    mistake = ROOT_MISSED if missed == [""] else SUBCLASS_SKIPPED if missed == subclasses else FUNCTION_MISSED
    fail(f"`{missed[0] or 'model'}`, of type {type(found[missed[0]]).__name__}, {symptom}.", mistake)


def expect_uses_apply(answer: Answer, model: nn.Module, *arguments: object) -> None:
    modules = set(model.modules())
    with calls_to_apply() as calls:
        answer(model, *arguments)
    expect(modules.intersection(calls), "`apply` ran on no module of the model.", APPLY_NOT_USED)


def expect_returns_model(answer: Answer, model: nn.Module, *arguments: object) -> None:
    result = run(answer, model, *arguments)
    expect(result is model, f"The result is {describe(result)}.", MODEL_NOT_RETURNED)


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))


def expect_model_follows_device(answer: Answer, model: nn.Module, *arguments: object) -> None:
    """The first child stays on the CPU, so one parameter's device cannot stand for all."""

    def call(device: torch.device) -> None:
        for child in list(model.cpu().children())[1:]:
            child.to(device)
        devices = {path: p.device for path, module in model.named_modules() for p in module.parameters(recurse=False)}
        answer(model, *arguments)
        for name, parameter in parameters(model).items():
            text = (
                f"A part of the model was on another device. `{name}` is on {parameter.device}, and its module was not."
            )
            expect(parameter.device == devices.get(name.rpartition(".")[0], parameter.device), text, WRONG_DEVICE)

    expect_follows_device(call)
