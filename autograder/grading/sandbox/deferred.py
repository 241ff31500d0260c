"""Puts off slow imports that a library makes for the sake of features that a lesson does not use.

Code that asks for one of these modules gets the real one, in the usual way.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def _in_steps_grad_mode(step: Callable[..., Any]) -> Callable[..., Any]:
    def run(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            return step(optimizer, *args, **kwargs)

    return run


# PyTorch's wrappers that load the compiler, each with what it does when nothing is being compiled.
_WITHOUT_COMPILER: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {
    "_disable_dynamo.<locals>.inner": lambda method: method,
    "_use_grad_for_differentiable.<locals>._use_grad": _in_steps_grad_mode,
}


def _until_compiler_loads(plain: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (theirs if "torch._dynamo" in sys.modules else plain)(*args, **kwargs)

    return method


def _fits(output: object, gradient: object) -> bool:
    if type(output) is not Tensor or type(gradient) is not Tensor or output.is_nested or gradient.is_nested:
        return False
    return (output.shape, output.dtype) == (gradient.shape, gradient.dtype)


def _unless_all_fit(check: Callable[..., Any]) -> Callable[..., Any]:
    def run(outputs: Sequence[object], grads: Sequence[object], is_grads_batched: bool) -> Any:
        if not is_grads_batched and len(outputs) == len(grads) and all(map(_fits, outputs, grads)):
            return tuple(grads)
        return check(outputs, grads, is_grads_batched)

    return run


def defer_compiler() -> None:
    """An optimizer loads it only to say what not to compile, and `backward(gradient)` loads a part to compare shapes.

    That takes as long as loading torch.
    """
    check = torch.autograd._make_grads
    if list(inspect.signature(check).parameters) == ["outputs", "grads", "is_grads_batched"]:
        torch.autograd._make_grads = _until_compiler_loads(_unless_all_fit(check), check)
    for kind in {one for one in vars(torch.optim).values() if isinstance(one, type) and issubclass(one, Optimizer)}:
        for name, theirs in list(vars(kind).items()):
            if hasattr(theirs, "__code__") and (without := _WITHOUT_COMPILER.get(theirs.__code__.co_qualname)):
                setattr(kind, name, _until_compiler_loads(without(theirs.__wrapped__), theirs))


class _OnFirstUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__all__", "__path__"):  # `inspect` and the like only look.
            raise AttributeError(name)
        self.leave()
        return getattr(importlib.import_module(self.__name__), name)

    def leave(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def deferring(*modules: str) -> Iterator[None]:
    """What imports one of these within the block gets a thing that imports it when it is first used."""
    waiting = {name: _OnFirstUse(name) for name in modules if name not in sys.modules}
    sys.modules.update(waiting)
    try:
        yield
    finally:
        for one in waiting.values():
            one.leave()
