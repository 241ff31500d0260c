"""The model and the optimizer that lessons train. In an awkward case they have what real ones have."""

import math
from collections.abc import Collection, Iterable
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from autograder.checking import Draw

Trait = Literal["frozen", "unused", "tied", "dropout", "batch_norm"]


class SteadyDropout(nn.Dropout):
    """Always drops the same features. So the mode matters, but the number of forward passes and the batch do not."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        kept = torch.arange(input.shape[-1], device=input.device) % math.ceil(1 / self.p) != 1
        return input * kept / (1 - self.p)


class Network(nn.Module):
    """Maps (N, `inputs`) to (N, `outputs`). With no traits it is two Linear layers around a Tanh."""

    def __init__(self, inputs: int, hidden: int, outputs: int, traits: Collection[Trait] = ()) -> None:
        super().__init__()
        if "unused" in traits:
            self.spare = nn.Linear(1, 1)
        # BatchNorm would cancel a bias, and leave rounding errors as its gradient.
        self.body = nn.Sequential(nn.Linear(inputs, hidden, bias="batch_norm" not in traits))
        if "batch_norm" in traits:
            self.body.append(nn.BatchNorm1d(hidden))
        self.body.append(nn.Tanh())
        if "tied" in traits:
            first, second = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
            second.weight = first.weight
            self.body.extend([first, nn.Tanh(), second])
        if "dropout" in traits:
            self.body.append(SteadyDropout(0.25))
        self.head = nn.Linear(hidden, outputs)
        self.head.bias.requires_grad_("frozen" not in traits)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))


def network(draw: Draw, inputs: int, outputs: int, *, without: Collection[Trait] = ()) -> Network:
    """It has every trait in an awkward case, but for those that the exercise's contract rules out."""
    traits = [trait for trait in get_args(Trait) if draw.awkward and trait not in without]
    return draw.module(Network(inputs, draw.size(3, 6), outputs, traits))


def optimizer_for(
    draw: Draw, parameters: Iterable[Tensor], rate: float, kind: type[Optimizer] = SGD, **settings: Any
) -> Optimizer:
    """In an awkward case it has two groups with different settings. It draws nothing, so an oracle can make a twin."""
    held = list(parameters)
    groups: list[dict[str, Any]] = [{"params": held}]
    if draw.awkward and len(held) > 1:
        groups = [{"params": held[::2], "lr": 0.6 * rate, "weight_decay": 0.1}, {"params": held[1::2]}]
    return kind(groups, **{"lr": rate, **settings})
