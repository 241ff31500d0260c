"""Seeded inputs for a case. They are drawn on the CPU and then moved, so every device gets the same."""

import random
import zlib
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


class Draw:
    def __init__(self, seed: int, topic: str, device: torch.device) -> None:
        # Each case has its own stream, so adding a case leaves the inputs of the others as they were.
        self.seed = zlib.crc32(f"{seed}/{topic}".encode())
        self.device = device
        self._random = random.Random(self.seed)
        self._generator = torch.Generator().manual_seed(self._random.getrandbits(32))

    def integer(self, low: int, high: int) -> int:
        """Both ends are included."""
        return self._random.randint(low, high)

    def number(self, low: float, high: float) -> float:
        """Rounded to two decimals, so that a message can quote it."""
        return round(self._random.uniform(low, high), 2)

    def choice(self, options: Sequence[T]) -> T:
        return self._random.choice(options)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self._random.sample(list(items), len(items))

    def sizes(self, count: int, low: int = 2, high: int = 6) -> list[int]:
        """All different, so that mixing up two axes cannot go unseen."""
        return self._random.sample(range(low, high + 1), count)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device_for(dtype), dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return (low + (high - low) * torch.rand(shape, generator=self._generator)).to(self.device)

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator).to(self.device)

    def distinct(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Whole numbers that are all different, so that a value shows which place it came from."""
        values = torch.randperm(torch.Size(shape).numel(), generator=self._generator) + self.integer(1, 20)
        return values.reshape(shape).to(self.device_for(dtype), dtype)

    def module(self, module: M) -> M:
        """Moves a new module to the device. Its weights come from the global generator, seeded per case."""
        return module.to(self.device)

    def device_for(self, dtype: torch.dtype) -> torch.device:
        """MPS has no float64, so those tensors stay on the CPU."""
        return torch.device("cpu") if self.device.type == "mps" and dtype == torch.float64 else self.device
