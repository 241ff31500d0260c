"""Seeded inputs for a case. They are drawn on the CPU and then moved, so every device gets the same."""

import math
import random
import zlib
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


class Draw:
    """If `awkward`, no tensor with several axes is contiguous, and `sizes` avoids the sizes of earlier calls.

    With `one_sample`, `batch` gives 1. A check uses that to see whether a failure needs a batch.
    """

    def __init__(
        self, seed: int, topic: str, device: torch.device, *, awkward: bool = False, one_sample: bool = False
    ) -> None:
        # Each case has its own stream, so adding a case leaves the inputs of the others as they were.
        self.seed = zlib.crc32(f"{seed}/{topic}".encode())
        self.device = device
        self.awkward = awkward
        self.has_batch = False
        self._one_sample = one_sample
        self._taken: set[int] = set()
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
        free = [size for size in range(low, high + 1) if size not in self._taken]
        sizes = self._random.sample(free if self.awkward and len(free) >= count else range(low, high + 1), count)
        self._taken.update(sizes)
        return sizes

    def size(self, low: int = 2, high: int = 6) -> int:
        """Differs from every size that this case has drawn. It is above `high` if nothing else is left."""
        while not (free := [size for size in range(low, high + 1) if size not in self._taken]):
            high += 1
        self._taken.add(size := self.choice(free))
        return size

    def batch(self, low: int = 3, high: int = 7) -> int:
        """A `size` for a number of samples, where the case would also be fair with one sample."""
        self.has_batch = True
        size = self.size(low, high)
        return 1 if self._one_sample else size

    def counts(self, most: int) -> list[int]:
        """An ordinary count, and then the edges: 0, 1 and `most`."""
        return list(dict.fromkeys([self.integer(min(2, most), max(most - 1, min(2, most))), 0, min(1, most), most]))

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.laid_out(torch.randn(shape, generator=self._generator).to(self.device_for(dtype), dtype))

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self.laid_out((low + (high - low) * torch.rand(shape, generator=self._generator)).to(self.device))

    def integers(self, *shape: int, below: int) -> Tensor:
        return self.laid_out(torch.randint(below, shape, generator=self._generator).to(self.device))

    def labels(self, count: int, *, below: int) -> Tensor:
        """One for each row. No label comes twice until all have come, so one row's cannot stand for another's."""
        rounds = [self.shuffled(range(below)) for _ in range(math.ceil(count / below))]
        return torch.tensor([label for one in rounds for label in one][:count], dtype=torch.long, device=self.device)

    def distinct(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Whole numbers that are all different, so that a value shows which place it came from."""
        values = torch.randperm(torch.Size(shape).numel(), generator=self._generator) + self.integer(1, 20)
        return self.laid_out(values.reshape(shape).to(self.device_for(dtype), dtype))

    def with_ties(self, scores: Tensor) -> Tensor:
        """A copy in which each row has its largest value twice."""
        top = scores.topk(2, dim=-1)
        return self.laid_out(scores.scatter(-1, top.indices[..., 1:], top.values[..., :1]))

    def with_minus_infinity(self, scores: Tensor, keep: Tensor | None = None) -> Tensor:
        """A copy with one -inf in each row, as a mask leaves it. `keep` gives each row a place that stays finite."""
        width = scores.shape[-1]
        steps = 1 + self.integers(*scores.shape[:-1], below=width - 1)
        places = (steps + (self.integer(0, width - 1) if keep is None else keep)) % width
        return self.laid_out(scores.scatter(-1, places[..., None], -math.inf))

    def laid_out(self, tensor: Tensor) -> Tensor:
        """The same values. In an awkward case they are stored as a transposed tensor's are."""
        if not self.awkward or tensor.dim() < 2:
            return tensor
        axes = list(range(tensor.dim()))[::-1]
        return torch.empty_permuted(tensor.shape, axes, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    def module(self, module: M) -> M:
        """Moves a new module to the device. Its weights come from the global generator, seeded per case."""
        return module if self.device.type == "cpu" else module.to(self.device)

    def device_for(self, dtype: torch.dtype) -> torch.device:
        """MPS has no float64, so those tensors stay on the CPU."""
        return torch.device("cpu") if self.device.type == "mps" and dtype == torch.float64 else self.device
