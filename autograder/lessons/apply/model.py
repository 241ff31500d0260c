"""The lesson's model. The notebook imports it too, so `isinstance(module, Function)` holds in the checks."""

import operator
from collections import OrderedDict

import torch
from torch import Tensor, nn

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Function(nn.Module):
    """Computes x + W, x - W, x * W or x / W, element by element."""

    def __init__(self, name: str, operation: str, size: int = 2) -> None:
        super().__init__()
        self.name = name
        self.operation = operation
        self.W = nn.Parameter(torch.rand(size, size) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return OPERATIONS[self.operation](x, self.W)


def make_model(size: int = 2) -> nn.Sequential:
    first = nn.Sequential(Function("plus", "+", size), Function("minus", "-", size))
    second = nn.Sequential(Function("times", "*", size), Function("divide", "/", size))
    return nn.Sequential(OrderedDict(first=first, second=second))
