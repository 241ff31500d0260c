"""Finds a tensor made on the wrong device, also on a machine that has only a CPU.

PyTorch's `lazy` backend stands in for a GPU. It is a private API, so only this module uses it, and only a
device mismatch counts against the learner: any other trouble makes the case "not checked".
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autograder.checking.expectations import fail
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.verdict import NotChecked

MISMATCH = re.compile(
    r"to be on the same device|not a lazy tensor|Expected tensor to have \S+ Device|but got \w+ is on"
    r"|can't convert \S+ device type tensor to numpy|should be the same.*(cuda|mps)|Placeholder storage"
    r"|indices should be either on cpu"
    # A hook returned a CPU tensor for a gradient that is elsewhere.
    r"|changed the type of value \(was (Lazy|torch\.(cuda|mps)\.)\w+ got torch\.[A-Z]"
    # PyTorch's words alone also fit right answers, so `_WritesToCpuTensors` adds a sentence to the wrong ones.
    r"|incompatible tensor type\. You set"
)
# A GPU lets these take a CPU tensor too: copies, and indexing with a CPU index.
_COPIES = {"copy", "copy_", "_to_copy", "to", "_has_compatible_shallow_copy_type", "is_same_size"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl", "_index_put_impl_"}


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _mixes_devices(name: str, args: Any, kwargs: Any) -> bool:
    if name in _COPIES:
        return False
    indexing = name in _INDEXING and args[0].device.type == "lazy"
    operands = _tensors((args[0], args[2:]) if indexing else (args, kwargs))
    # A CPU tensor with no dimensions counts as a plain number, except in `stack`.
    return len({t.device.type for t in operands if t.dim() or t.device.type != "cpu" or name == "stack"}) > 1


def _mismatch(name: str) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but {name} got one on the CPU and one on the input's device."
    )


class _RefuseMixedDevices(TorchDispatchMode):
    """Applies a GPU's rule to every operation. By itself `lazy` lets some through, such as scatter_reduce."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes two seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if _mixes_devices(name, args, kwargs):
            raise _mismatch(name)
        if lazy := [tensor.device for tensor in _tensors((args, kwargs)) if tensor.device.type == "lazy"]:
            result = func(*args, **kwargs)
            # `lazy` leaves a list of results on the CPU, such as the rows in `for row in tensor`.
            return tree_map_only(Tensor, lambda t: t.to(lazy[0]), result) if isinstance(result, list) else result
        # A dispatch mode turns functionalization off, and a lazy tensor made without it can have no views.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
            return func(*args, **kwargs)


class _WritesToCpuTensors(TorchFunctionMode):
    """`lazy` refuses every write into a CPU tensor, before a dispatch mode sees it. A GPU allows the copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            # `lazy` refuses `a.data = b` across devices. A GPU moves `a`, which is a fault only if it goes to the CPU.
            if "incompatible tensor type" in str(error) and [t.device.type for t in _tensors(args)] == ["lazy", "cpu"]:
                raise RuntimeError(
                    "incompatible tensor type. You set the `.data` of a tensor on another device to a CPU tensor."
                ) from error
            into_cpu = args and isinstance(args[0], Tensor) and args[0].device.type == "cpu"
            if not (into_cpu and "mutating a non-functional tensor" in str(error)):
                raise
        if func.__name__ not in ("copy_", "__setitem__"):
            raise _mismatch(func.__name__)
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)


@functools.cache
def _second_device() -> torch.device | None:
    try:
        import torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
        return torch.zeros(1).to("lazy").device
    except (ImportError, AttributeError, RuntimeError):
        return None


def expect_follows_device(call: Callable[[torch.device], object]) -> None:
    """`call(device)` moves the inputs to `device`, calls the answer and returns its result.

    The answer must not mix devices, and every tensor in the result must be on `device`.
    """
    device = _second_device()
    if device is None:
        raise NotChecked("this build of PyTorch has no second device to try")
    try:
        with _RefuseMixedDevices(), _WritesToCpuTensors():
            result = call(device)
    except Exception as error:
        if MISMATCH.search(str(error)):
            raise
        raise NotChecked("the code raised an error that is not about devices") from error
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor) and leaf.device != device:
            fail(f"The input was on another device, but your result is on {leaf.device}.", WRONG_DEVICE)
