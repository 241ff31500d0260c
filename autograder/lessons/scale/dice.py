"""A dataset that only rolls dice. It is in a module so that a DataLoader's workers can import it on every system."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset


class Dice(Dataset):
    """Each sample is a roll of eight dice from each of four generators."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> dict[str, str]:
        rolls = {
            "torch.randint": torch.randint(1, 7, (8,), device="cpu").tolist(),
            "random.choices": random.choices(range(1, 7), k=8),
            "np.random.randint": np.random.randint(1, 7, 8).tolist(),
            "self.rng.integers": self.rng.integers(1, 7, 8).tolist(),
        }
        return {name: "".join(map(str, roll)) for name, roll in rolls.items()}
