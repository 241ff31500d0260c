"""Calls an answer on a model, and watches what it does to the model, to `apply` and to classes."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from autograder.checking import Answer, Draw, expect, expect_follows_device, fail
from autograder.checking.compare import describe
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.lessons.apply.mistakes import (
    APPLY_NOT_USED,
    ARGUMENT_MISSING,
    CLASS_CHANGED,
    MODEL_NOT_RETURNED,
    NOT_A_FUNCTION,
)
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import FunctionTable, Step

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
    return result


def expect_uses_apply(answer: Answer, model: nn.Module, *arguments: object) -> None:
    modules = set(model.modules())
    with calls_to_apply() as calls:
        answer(model, *arguments)
    expect(modules.intersection(calls), "`apply` ran on no module of the model.", APPLY_NOT_USED)


def expect_returns_model(answer: Answer, model: nn.Module, *arguments: object) -> None:
    result = run(answer, model, *arguments)
    found = "another module" if isinstance(result, nn.Module) else describe(result)
    expect(result is model, f"The result is {found}.", MODEL_NOT_RETURNED)


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))


def expect_model_follows_device(answer: Answer, model: nn.Module, *arguments: object) -> None:
    def call(device: torch.device) -> None:
        model.cpu().to(device)
        answer(model, *arguments)
        for name, parameter in parameters(model).items():
            text = f"The model was on another device, but `{name}` is on {parameter.device}."
            expect(parameter.device == device, text, WRONG_DEVICE)

    expect_follows_device(call)
