"""Counts the bytes in live storages, operation by operation. It works in the same way on every device."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass
class Allocation:
    """One storage. `start` and `end` are numbers of operations, and `end` is None while the storage lives."""

    size: int
    values: int
    kind: str
    start: int
    end: int | None = None


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            yield value


class Meter(TorchDispatchMode):
    """Use it as `with Meter() as meter:`. It sees each storage that an operation returns, until that is freed.

    `now` and `peak` are in bytes. Tensors from before the block count only if they are given to `label`. It does not
    see scratch space inside an operation, or what an allocator keeps in reserve.
    """

    def __init__(self, *, only_floats: bool = False) -> None:
        super().__init__()
        self.now = self.peak = self.operations = 0
        self.kind = ""  # What the next storages are labelled with.
        self.allocations: list[Allocation] = []
        self._only_floats = only_floats
        self._live: dict[int, tuple[Allocation, weakref.ref]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes two seconds.

    def __enter__(self) -> "Meter":
        # The garbage collector starts at moments of its own, so the same code would give different figures.
        self._was_collecting = gc.isenabled()
        gc.disable()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._was_collecting:
            gc.enable()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations += 1
        # A view and an in-place operation return a storage that they were given. So does `torch.tensor(...)`.
        given = [] if func is torch.ops.aten.lift_fresh.default else [args, list((kwargs or {}).values())]
        old = {id(tensor.untyped_storage()) for tensor in _tensors(given)}
        for tensor in _tensors([result]):
            if id(tensor.untyped_storage()) not in old and (tensor.is_floating_point() or not self._only_floats):
                self._find(tensor)
        return result

    def _find(self, tensor: Tensor) -> Allocation:
        storage = tensor.untyped_storage()  # PyTorch keeps this Python object for as long as the storage lives.
        key = id(storage)
        if key not in self._live:
            made = Allocation(storage.nbytes(), storage.nbytes() // tensor.element_size(), self.kind, self.operations)
            self._live[key] = made, weakref.ref(storage, lambda _: self._free(key))
            self.allocations.append(made)
            self.now += made.size
            self.peak = max(self.peak, self.now)
        return self._live[key][0]

    def _free(self, key: int) -> None:
        gone, _ = self._live.pop(key)
        gone.end = self.operations + 1
        self.now -= gone.size

    def label(self, kind: str, tensors: Iterable[object]) -> None:
        """Says what these tensors are. One that the meter has not seen counts from now on."""
        for tensor in _tensors(tensors):
            self._find(tensor).kind = kind

    def kept(self) -> int:
        """`now`, without what only waits for the garbage collector. Call it inside the block."""
        gc.collect(0)  # All that the block made is in the youngest generation. A full collection takes 0.1 s.
        return self.now
