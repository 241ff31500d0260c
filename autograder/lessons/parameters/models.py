"""Parts for the small models of the checks, and what several checks do with a model."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Optimizer

from autograder.checking import Draw, expect_unchanged
from autograder.lessons.parameters.mistakes import GRADIENTS_LEFT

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


def train_on(model: nn.Module, optimizer: Optimizer, batch: Batch) -> None:
    """One update. It leaves no gradients."""
    mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()
    optimizer.zero_grad()


def in_float64(draw: Draw, model: M) -> M:
    """With values that float32 cannot hold, so that a pass through it shows."""
    model.to(draw.device_for(torch.float64)).double()
    for parameter in model.parameters():
        parameter.detach().mul_(1 + 1e-9)
    return model


@contextmanager
def expect_same_gradients(model: nn.Module) -> Iterator[None]:
    """Gives each parameter that trains a gradient, which it must still have after the block."""
    parameters = dict(model.named_parameters())
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    gradients = {f"{name}.grad": parameter.grad for name, parameter in parameters.items()}
    with expect_unchanged(GRADIENTS_LEFT, model=gradients):
        yield
        gradients.update({f"{name}.grad": parameter.grad for name, parameter in parameters.items()})
