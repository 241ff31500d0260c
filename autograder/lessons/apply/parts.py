"""Modules that the cases build their models from. Several are there to mislead a careless type test."""

import torch
from torch import Tensor, nn

from autograder.checking import Draw
from autograder.lessons.apply.model import Function, make_model

_NAMES = ("ash", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew")


class Block(nn.Module):
    """A container whose children and parameters have the given names."""

    def __init__(self, **parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class ConvBlock(Block):
    """Named like a convolution, but only a container."""


class FunctionTable(nn.Module):
    """Named like a Function, and has its attributes, but is not one."""

    def __init__(self) -> None:
        super().__init__()
        self.name = "table"
        self.W = nn.Parameter(torch.rand(2, 2))

    def forward(self, x: Tensor) -> Tensor:
        return 2 * x


class Step(Function):
    """A Function with another class name."""


class Head(nn.Linear):
    """A linear layer with another class name."""


def small_linear(draw: Draw) -> nn.Linear:
    inputs, outputs = draw.sizes(2)
    return nn.Linear(inputs, outputs)


def functions(model: nn.Module) -> dict[str, Function]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Function)}


def function_model(draw: Draw, size: int = 2) -> nn.Sequential:
    """The lesson's model, with other names in it."""
    model = make_model(size)
    for function, name in zip(functions(model).values(), draw.shuffled(_NAMES), strict=False):
        function.name = name
    return draw.module(model)


def mixed_model(draw: Draw, size: int = 2) -> nn.Sequential:
    """Functions at three depths, one of them of a subclass, among modules of other types."""
    names = draw.shuffled(_NAMES)
    deep = nn.Sequential(nn.Sequential(Step(names[1], "*", size)), nn.Linear(size, size))
    last = nn.Sequential(nn.Tanh(), Function(names[2], "-", size))
    return draw.module(nn.Sequential(Function(names[0], "+", size), deep, FunctionTable(), last))
