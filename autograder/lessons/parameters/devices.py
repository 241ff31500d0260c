"""Lets an answer cut a tensor into pieces on the stand-in for a GPU.

There, the pieces from `split`, `chunk` and `unbind` compute on the CPU, which would look like the learner's fault.
Single slices stay on the device, so the pieces are made from those.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autograder.checking import expect_follows_device

_CUTS = ("split", "split_with_sizes", "chunk")


class _PiecesBySlicing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if not (args and isinstance(result, tuple)):
            return result
        tensor = args[0]
        if name in _CUTS:
            dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            sizes = [piece.shape[dim] for piece in result]
            return tuple(tensor.narrow(dim, end - n, n) for n, end in zip(sizes, accumulate(sizes), strict=True))
        if name == "unbind":  # A `for` loop over a tensor comes here too.
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            return tuple(tensor.select(dim, index) for index in range(len(result)))
        if name in ("where", "nonzero"):
            return tuple(torch.atleast_1d(tensor).nonzero().select(1, axis) for axis in range(len(result)))
        return result


def expect_stays_on_device(call: Callable[[torch.device], object]) -> None:
    """`expect_follows_device`, for answers that may split tensors."""

    def with_slicing(device: torch.device) -> object:
        with _PiecesBySlicing():
            return call(device)

    expect_follows_device(with_slicing)
