"""The real data that lessons share."""

from typing import NamedTuple

import torch
from torch import Tensor


class Digits(NamedTuple):
    """Images are float32 in [0, 1] with shape (N, 1, 8, 8). Labels are int64, from 0 to 9."""

    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor


def load_digits(device: torch.device | str = "cpu") -> Digits:
    """Scikit-learn's copy of the UCI handwritten digits: 1,400 to train on and 397 to test on.

    The data set is by E. Alpaydin and C. Kaynak. The split is the same every time.
    """
    from sklearn import datasets  # Takes a second to import, and no check needs it.

    digits = datasets.load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0), device="cpu")
    x = torch.tensor(digits.images / 16, dtype=torch.float32, device="cpu").unsqueeze(1)[order]
    y = torch.tensor(digits.target, dtype=torch.int64, device="cpu")[order]
    x, y = x.to(device), y.to(device)
    return Digits(x[:1400], y[:1400], x[1400:], y[1400:])
