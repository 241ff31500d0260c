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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autograder.checking.expect import fail
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.verdict import NotChecked

MISMATCH = re.compile(
    r"to be on the same device|not a lazy tensor|Expected tensor to have \S+ Device|but got \w+ is on"
    r"|can't convert \S+ device type tensor to numpy|should be the same.*(cuda|mps)|Placeholder storage"
)
# A GPU lets these take a CPU tensor too: copies, and indexing with a CPU index.
_COPIES = {"copy_", "_to_copy", "to", "_has_compatible_shallow_copy_type", "is_same_size"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class _RefuseMixedDevices(TorchDispatchMode):
    """Applies a GPU's rule to every operation. By itself `lazy` lets some through, such as scatter_reduce."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name not in _COPIES:
            indexing = name in _INDEXING and args[0].device.type == "lazy"
            operands = tree_leaves((args[0], args[2:]) if indexing else (args, kwargs))
            tensors = [operand for operand in operands if isinstance(operand, Tensor)]
            # A CPU tensor with no dimensions counts as a plain number.
            if len({t.device.type for t in tensors if t.dim() or t.device.type != "cpu"}) > 1:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} got one on the CPU and one "
                    "on the input's device."
                )
        return func(*args, **(kwargs or {}))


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
        with _RefuseMixedDevices():
            result = call(device)
    except Exception as error:
        if MISMATCH.search(str(error)) or re.search("not compiled with CUDA|NVIDIA driver", str(error)):
            raise
        raise NotChecked("the stand-in for a GPU cannot run this code") from error
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor) and leaf.device != device:
            fail(f"The input was on another device, but your result is on {leaf.device}.", WRONG_DEVICE)
