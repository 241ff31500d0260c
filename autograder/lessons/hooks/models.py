"""The small models that the checks put hooks on, and their gradients without any hook."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autograder.checking import Draw


class PlannedError(RuntimeError):
    """Raised on purpose, to see what an answer leaves behind."""


class Tripwire(nn.Module):
    """Passes its input on, unless `fails_in` is "forward" or "backward". Then it calls `on_trip`, and raises."""

    fails_in = ""
    on_trip: Callable[[], None]

    def _trip(self, *_: object) -> NoReturn:
        self.on_trip()
        raise PlannedError("the check made the model fail on purpose")

    def forward(self, x: Tensor) -> Tensor:
        if self.fails_in == "forward":
            self._trip()
        y = x.clone()
        if self.fails_in == "backward" and y.requires_grad:
            y.register_hook(self._trip)
        return y


class Net(nn.Module):
    """It is nested and is no plain chain, so that calling its children one by one gives other values."""

    def __init__(self, in_place: bool = False) -> None:
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.body = nn.Sequential(
            nn.Linear(3, 5, bias=False), nn.ReLU(inplace=in_place), nn.Sequential(nn.Linear(5, 4), nn.Tanh())
        )
        self.tripwire = Tripwire()
        self.head.eval()  # With mixed modes, a call of `train()` shows as well as one of `eval()`.

    def forward(self, x: Tensor) -> Tensor:
        return self.tripwire(self.head(2 * self.body(x)))


def batch(draw: Draw) -> Tensor:
    """Each row comes with its negative, so a linear layer with no bias must give negative values."""
    half = draw.normal(draw.integer(2, 3), 3)
    return torch.cat([half, -half])


def gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """What `backward()` would store. It stores nothing."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def stored_gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def moved(result: Any, device: torch.device) -> Any:
    """A record may be kept on any device, so it is moved before it is compared."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)
