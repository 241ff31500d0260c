"""Parts for the small models of the checks, and what several checks do with a model."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Optimizer

from autograder.checking import Draw, expect
from autograder.lessons.parameters.mistakes import PARAMETER_REPLACED

M = TypeVar("M", bound=nn.Module)
Batch = tuple[Tensor, Tensor]
State = dict[str, Tensor]


def chain(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def block(inputs: int, outputs: int) -> nn.Sequential:
    """Like a block of ToyNet. Tanh never gives a zero gradient, so every weight that may move does move."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 2, bias=False), nn.BatchNorm2d(outputs), nn.Tanh())


def trained(draw: Draw, model: M) -> M:
    """Moves the model to the device, and gives each BatchNorm values that a new one does not have."""
    draw.module(model)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in module.state_dict().values():
                counter = not tensor.is_floating_point()
                tensor.copy_(draw.integer(2, 99) if counter else draw.uniform(*tensor.shape, low=0.3, high=0.8))
    return model


def state_of(model: nn.Module) -> State:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train_on(model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
    """One update. It leaves no gradients."""
    mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()
    optimizer.zero_grad()


@contextmanager
def expect_same_parameters(model: nn.Module) -> Iterator[None]:
    """Each parameter must end the block as the same object, and train if and only if it did before."""
    before = [(name, parameter, parameter.requires_grad) for name, parameter in model.named_parameters()]
    yield
    after = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter, trains in before:
        expect(name in after, f"The model no longer has a parameter `{name}`.")
        expect(after[name] is parameter, f"`{name}` is not the object that it was.", PARAMETER_REPLACED)
        expect(parameter.requires_grad == trains, f"`{name}.requires_grad` was {trains}, and now is not.")
        expect(parameter.is_leaf, f"Autograd now treats `{name}` as a computed result, so it will get no `.grad`.")
    expect(torch.is_grad_enabled(), "Your code switched autograd off and did not switch it on again.")
