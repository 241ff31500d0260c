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

    def __init__(self, size: int) -> None:
        super().__init__()
        self.name = "table"
        self.operation = "*"
        self.W = nn.Parameter(torch.rand(size, size))

    def forward(self, x: Tensor) -> Tensor:
        return 2 * x


class Step(Function):
    """A Function with another class name, and with a label of its own."""

    def extra_repr(self) -> str:
        return f"operation={self.operation}"


class Head(nn.Linear):
    """A linear layer with another class name."""


class Stem(nn.Conv2d):
    """A convolution with another class name."""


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


def mixed_model(draw: Draw) -> nn.Sequential:
    """Functions of two sizes at several depths, one of them of a subclass, among modules of other types."""
    names, (size, later) = draw.shuffled(_NAMES), draw.sizes(2, 2, 5)
    deep = nn.Sequential(nn.Sequential(nn.Sequential(Function(names[1], "/", size))), nn.Linear(size, later))
    last = nn.Sequential(nn.Tanh(), Step(names[2], "*", later))
    return draw.module(nn.Sequential(Function(names[0], "+", size), deep, FunctionTable(later), last))


def nested_model(draw: Draw) -> Function:
    """A Function of size 1 that holds Functions. Two of those have the same name and the same W."""
    names, size = draw.shuffled(_NAMES), draw.size(2, 5)
    model, middle = Function(names[0], "+", 1), Function(names[1], "-", size)
    first, second = (Function(names[2], "*", size) for _ in range(2))
    second.W = first.W
    middle.below = nn.ModuleList([first, second])
    model.below = middle
    return draw.module(model)
