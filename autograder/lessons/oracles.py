"""Training by hand, for the oracles of several lessons. None of it calls `backward`, so none depends on clearing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def state_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def gradients_of(loss: Tensor, model: nn.Module) -> dict[str, Tensor]:
    """For each parameter that `loss` trains. No `.grad` changes, and the graph stays."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), retain_graph=True, allow_unused=True)
    return {name: gradient for name, gradient in zip(named, found, strict=True) if gradient is not None}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def added(total: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
    """An empty `total` stands for no gradient."""
    return [a + b for a, b in zip(total, new, strict=True)] if total else list(new)


def update(optimizer: Optimizer, given: Sequence[Tensor]) -> None:
    for parameter, gradient in zip(parameters_of(optimizer), given, strict=True):
        parameter.grad = gradient.clone()
    optimizer.step()
