"""Parts for the small models of the checks, and what several checks do with a model."""

from collections import OrderedDict
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Optimizer

from autograder.checking import Draw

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
