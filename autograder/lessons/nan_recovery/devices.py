"""The device check, for answers that may loop over the rows of a tensor."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from autograder.checking import Answer, expect_follows_device


class _RowsStayOnDevice(TorchFunctionMode):
    """`for row in x` calls `unbind`, and the stand-in for a GPU puts its results on the CPU. A GPU does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
            return tuple(input.select(dim, index) for index in range(input.shape[dim]))

        return (unbind if getattr(func, "__name__", "") == "unbind" else func)(*args, **(kwargs or {}))


def expect_same_device(answer: Answer, *inputs: Tensor) -> None:
    def call(device: Any) -> object:
        with _RowsStayOnDevice():
            return answer(*(tensor.cpu().to(device) for tensor in inputs))

    expect_follows_device(call)
