"""What the watchers of PyTorch share. It also passes on each operation, with a torch function mode."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from autograder.diagnosis.pytorch.records import Backward, ById, Held, Leaf
from autograder.diagnosis.watching import Watch

_MAX_RETIRED = 2000
_ALIASES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_REVERSED = {f"{prefix}{name}": name for prefix in "ri" for name in ("add", "sub", "mul", "truediv", "div", "pow")}
is_compiling = torch.compiler.is_compiling
sequence_number = torch._C._autograd._get_sequence_nr


@dataclass(slots=True)
class Operation:
    """`name` is the same for `a + b`, `a.add_(b)` and `torch.add`. `tensors` are those among the arguments."""

    name: str
    function: Callable
    args: tuple
    kwargs: dict
    result: Any
    tensors: list[Tensor]

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if len(self.args) > place else self.kwargs.get(name, default)

    @property
    def output(self) -> Tensor | None:
        first = self.result[0] if isinstance(self.result, tuple) and self.result else self.result
        return first if isinstance(first, Tensor) else None


Look = Callable[[Operation], None]


def tensors_in(value: Any) -> list[Tensor]:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [one for one in values if isinstance(one, Tensor)]


def _name_of(function: Any) -> str:
    """ "" for what only reads a tensor's properties."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return name if name in ("data", "T", "mT") else ""
    name = _REVERSED.get(name.strip("_"), name.strip("_"))
    return "" if name in ("set", "size", "dim", "len", "numel", "backward", "hash") else _ALIASES.get(name, name)


class _Mode(TorchFunctionMode):
    def __init__(self, scene: "Scene") -> None:
        self._scene, self._names = scene, {}  # type: ignore[var-annotated]

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        scene, kwargs = self._scene, kwargs or {}
        scene.inside += 1
        try:
            result = func(*args, **kwargs)
        finally:
            scene.inside -= 1
        key = getattr(func, "__name__", None)
        key = func.__self__ if key == "__get__" else key  # type: ignore[attr-defined]
        if (name := self._names.get(key)) is None:
            name = self._names[key] = _name_of(func)
        if name and not scene.in_backward and scene.watch.is_on:
            scene.watch.safely(scene.pass_on, name, func, args, kwargs, result)
        return result


class Scene:
    """A watcher adds to `on_operation` by name, and to `followers`, which see what is done to their tensors.

    `inside` is not 0 within an operation, where PyTorch has taken our mode off its stack.
    """

    def __init__(self, watch: Watch) -> None:
        self.watch, self.log, self._thread = watch, watch.log, threading.get_ident()
        self.retired: list[Leaf] = []
        self.leaves: ById[Leaf] = ById(self._retire)
        self.optimizers: ById[Held] = ById()
        self.all_held: list[Held] = []
        self.models: ById[bool] = ById()
        self.on_operation: dict[str, list[Look]] = defaultdict(list)
        self.followers: list[tuple[ById, Look]] = []
        self.recording: list[Operation] | None = None
        self.before_backward: list[Callable[[list[Tensor], Backward], None]] = []
        self.after_backward: list[Callable[[list[Tensor]], None]] = []
        self.after_update: list[Callable[[list[Tensor], list[Backward]], None]] = []
        self.on_compile: list[Callable[[], None]] = []
        self.inside = self.in_backward = self._pauses = self.updated_at = 0
        self._mode = _Mode(self)
        self.is_compiled = False
        self._settle()
        watch.undo.callback(self.pause, 1)
        watch.around(torch, "compile", self._compile)

    def _retire(self, leaf: Leaf) -> None:
        if leaf.is_parameter and len(self.retired) < _MAX_RETIRED:
            leaf.forget_gradient()
            self.retired.append(leaf)

    def all_leaves(self) -> list[Leaf]:
        return [*self.retired, *self.leaves.values()]

    def leaf(self, tensor: Tensor) -> Leaf:
        if (leaf := self.leaves.get(id(tensor))) is None:
            leaf = Leaf(f"a tensor of shape {tuple(tensor.shape)}", isinstance(tensor, nn.Parameter))
            self.leaves.put(tensor, leaf)
        return leaf

    def held(self, optimizer: Optimizer, place: Any) -> Held:
        if (held := self.optimizers.get(id(optimizer))) is None:
            held = self.optimizers.put(optimizer, Held(place(), self.all_held[-1].number + 1 if self.all_held else 1))
            self.all_held = [*self.all_held[:100], *self.all_held[100:][-99:], held]
        return held

    def can_look(self) -> bool:
        return not is_compiling() and threading.get_ident() == self._thread and self.watch.is_on

    def look(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a watcher's own code, unseen by the mode."""
        if not self.can_look() or torch._C._functorch.peek_interpreter_stack() is not None:
            return None
        with torch._C.DisableTorchFunction():
            return self.watch.safely(function, *args)

    def after(self, owner: Any, name: str, function: Callable[..., None]) -> None:
        """Calls `function` with the result and the arguments of each outermost call."""
        depth = 0

        def wrapper(original: Callable, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if not self.can_look():
                return original(*args, **kwargs)
            depth += 1
            try:
                result = original(*args, **kwargs)
            finally:
                depth -= 1
            if not depth:
                self.look(lambda: function(result, *args, **kwargs))
            return result

        self.watch.around(owner, name, wrapper)

    def pass_on(self, name: str, function: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        tensors = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor):
                tensors.append(value)
            elif type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
                tensors += [one for one in value if isinstance(one, Tensor)]
        looks = self.on_operation.get(name, [])
        for table, follow in self.followers:
            if table and not table.keys().isdisjoint(map(id, tensors)):
                looks = [follow, *looks]
        if (looks or self.recording is not None) and torch._C._functorch.peek_interpreter_stack() is None:
            operation = Operation(name, function, args, kwargs, result, tensors)
            if not any(tensor.is_meta or tensor.is_nested or tensor.is_sparse for tensor in tensors):
                for look in looks:
                    look(operation)
            if self.recording is not None:
                self.recording.append(operation)

    def pause(self, change: int) -> None:
        """Takes the mode off, or with -1 puts it back. PyTorch avoids its fused kernels while any mode is on."""
        self._pauses += change
        self._settle()

    def unseen(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        """Calls a part of PyTorch that reads every parameter, and whose operations no rule needs."""
        if not self.can_look():
            return original(*args, **kwargs)
        self.pause(1)
        try:
            return original(*args, **kwargs)
        finally:
            self.pause(-1)

    def _settle(self) -> None:
        if self.inside:
            return
        stack = _get_current_function_mode_stack()
        if self._pauses and self._mode in stack:
            above = [_pop_mode() for _ in stack[stack.index(self._mode) :]]
            for mode in reversed(above[:-1]):
                _push_mode(mode)
        elif not self._pauses and self._mode not in stack:
            # Below the modes that will be popped, but above a default device, which expects to be first.
            above = [_pop_mode() for mode in stack if type(mode).__name__ != "DeviceContext"]
            for mode in (self._mode, *reversed(above)):
                _push_mode(mode)

    def _compile(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        self.stand_back()
        return original(*args, **kwargs)

    def stand_back(self) -> None:
        """The compiler would trace our hooks into its graphs."""
        if not self.is_compiled:
            self.is_compiled = True
            self.pause(1)
            for action in self.on_compile:
                action()
            self.log.cannot_check("Modes, shapes, losses and where a NaN starts, because of torch.compile.")
