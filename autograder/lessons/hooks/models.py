"""The small models that the checks put hooks on, and their gradients without any hook."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from autograder.checking import Draw
from autograder.lessons.awkward import SteadyDropout


class PlannedError(Exception):
    """Raised on purpose, to see what an answer leaves behind."""


class PlannedRuntimeError(PlannedError, RuntimeError):
    """The type that most of PyTorch's errors have."""


class Tripwire(nn.Module):
    """Passes its input on, unless `fails_in` is "forward" or "backward". Then it calls `on_trip`, and raises."""

    fails_in = ""
    error = PlannedError
    on_trip: Callable[[], None]

    def _trip(self, *_: object) -> NoReturn:
        self.on_trip()
        raise self.error("the check made the model fail on purpose")

    def forward(self, x: Tensor) -> Tensor:
        if self.fails_in == "forward":
            self._trip()
        y = x.clone()
        if self.fails_in == "backward" and y.requires_grad:
            y.register_hook(self._trip)
        return y


class Net(nn.Module):
    """It is nested and is no plain chain, so that calling its children one by one gives other values.

    In an awkward case it has dropout, a frozen parameter and a layer that never runs.
    """

    def __init__(self, draw: Draw, in_place: bool = False) -> None:
        super().__init__()
        self.inputs, inner, self.width, outputs = draw.sizes(4, 2, 6)
        self.head = nn.Linear(self.width, outputs)
        self.body = nn.Sequential(
            both_signs(self.inputs, inner),
            nn.ReLU(inplace=in_place),
            nn.Sequential(nn.Linear(inner, self.width), nn.Tanh()),
        )
        self.dropout = SteadyDropout(0.25) if draw.awkward else nn.Identity()
        self.tripwire = Tripwire()
        if draw.awkward:
            self.spare = nn.Linear(1, 1, bias=False)
            self.head.bias.requires_grad_(False)
        self.head.eval()  # With mixed modes, a call of `train()` shows as well as one of `eval()`.
        self.to(draw.device)

    def rest(self, hidden: Tensor) -> Tensor:
        return self.head(self.dropout(2 * hidden))

    def forward(self, x: Tensor) -> Tensor:
        return self.tripwire(self.rest(self.body(x)))


def both_signs(inputs: int, outputs: int) -> nn.Linear:
    """Its second output is minus its first, so a ReLU after it changes every sample."""
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight.data[1] = -layer.weight.data[0]
    return layer


def batch(draw: Draw, width: int) -> Tensor:
    return draw.normal(draw.batch(), width)


def gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor | None]:
    """What `backward()` would store. It stores nothing."""
    found: dict[str, Tensor | None] = dict.fromkeys(name for name, _ in model.named_parameters())
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return found | dict(zip(named, torch.autograd.grad(loss, list(named.values()), allow_unused=True), strict=True))


def stored_gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def moved(result: Any, device: torch.device) -> Any:
    """A record may be kept on any device, so it is moved before it is compared."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)
