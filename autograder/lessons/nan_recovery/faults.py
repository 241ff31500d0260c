"""A small network, and batches that really break it.

Every fault is in the data. So it shows however often an answer runs the model, and in copies of the model too.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from autograder.checking import Draw
from autograder.lessons.awkward import SteadyDropout

# The columns of an input: ordinary features, then one for the sensor, then two for each square root.
_FEATURES, _SENSOR, _SCALED, _SHIFTED = slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 8)


class _Roots(nn.Module):
    """An input of 0 leaves the output finite, and spoils one value in the gradient of one parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2))
        self.unused = nn.Parameter(torch.ones(1))
        self.gain = nn.Parameter(torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        # The slope of the root is infinite at 0. `gain` gets that times 0, which is NaN; `shift` gets it as it is.
        return (self.gain.exp() * x[:, _SCALED]).sqrt() - (self.shift - self.shift.detach() + x[:, _SHIFTED]).sqrt()


class Network(nn.Module):
    """If `awkward`, one parameter is frozen and one has two names. Without BatchNorm, dropout makes the mode count."""

    def __init__(self, batch_norm: bool, awkward: bool) -> None:
        super().__init__()
        self.body = nn.Linear(3, 4, bias=False)
        self.norm = nn.BatchNorm1d(4) if batch_norm else SteadyDropout(0.25) if awkward else nn.Identity()
        self.sensor = nn.BatchNorm1d(1, affine=False) if batch_norm else nn.Identity()
        self.roots = _Roots()
        self.head = nn.Linear(4, 2)
        if awkward:
            self.head.bias.requires_grad_(False)
            self.head.register_parameter("twin", self.roots.gain)

    def forward(self, x: Tensor) -> Tensor:
        # Devices differ in what BatchNorm returns when it overflows. This keeps the loss finite on all of them.
        sensor = self.sensor(x[:, _SENSOR]).nan_to_num().tanh()
        return self.head(self.norm(self.body(x[:, _FEATURES])).tanh()) + self.roots(x) + sensor


class Meter(nn.Module):
    """A linear map of all but two columns. One of those is ignored, and a buffer adds up the other in either mode."""

    total: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(columns - 2, 1))
        self.register_buffer("total", torch.zeros(2))
        self.drop = SteadyDropout(0.25).eval()

    def forward(self, x: Tensor) -> Tensor:
        self.total.add_(x[:, 1].detach().sum())
        return self.drop(x[:, 2:]) @ self.weight


def loss_fn(output: Tensor, y: Tensor) -> Tensor:
    """Its slope is below 1, so an infinite target gives an infinite loss with finite gradients.

    The factor makes the order of the arguments count.
    """
    return smooth_l1_loss(0.9 * output, y, reduction="sum") / len(y)


@dataclass(frozen=True)
class Fault:
    """One value, written into a column of the input or of the target."""

    description: str
    value: float
    column: int
    in_target: bool = False


NAN_INPUT = Fault("a NaN in its input", math.nan, 1)
NAN_GRADIENT = Fault("a finite loss, but a NaN in the gradient of `roots.gain`", 0.0, _SCALED.start + 1)
INFINITE_GRADIENT = Fault("a finite loss, but an infinity in the gradient of `roots.shift`", 0.0, _SHIFTED.start)
NAN_STATISTICS = Fault("a finite loss and gradients, but it puts NaN in `sensor.running_mean`", math.nan, _SENSOR.start)
HUGE_STATISTICS = Fault("a finite loss and gradients, but it overflows `sensor.running_var`", 1e30, _SENSOR.start)
INFINITE_LOSS = Fault("an infinite loss, with finite gradients", math.inf, 0, in_target=True)
GOOD = None


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    fault: Fault | None


def draw_batch(draw: Draw, fault: Fault | None) -> Batch:
    rows = draw.integer(5, 7)
    x = draw.laid_out(torch.cat([draw.normal(rows, 4), draw.uniform(rows, 4, low=0.5, high=1.5)], dim=1))
    # The offset gives every batch a gradient that is far from 0.
    y = draw.normal(rows, 2) + 2
    if fault:
        (y if fault.in_target else x)[draw.integer(0, rows - 1), fault.column] = fault.value
    return Batch(x, y, fault)
