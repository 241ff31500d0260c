"""Chooses the device that checks run on."""

import os
from typing import TYPE_CHECKING

from autograder.errors import UserError

if TYPE_CHECKING:
    import torch

DEVICE_VARIABLE = "GRADSCHOOL_DEVICE"


def pick_device() -> "torch.device":
    """GRADSCHOOL_DEVICE if it is set; otherwise CUDA, else MPS, else the CPU."""
    import torch  # The grader's own process needs only the name above.

    name = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    if not name:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        # A real tensor proves that the device works, and gives "cuda:0" for "cuda".
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise UserError(
            f"PyTorch cannot use the device {name!r} on this machine. "
            f"Choose cpu, or a cuda or mps device that it has, with {DEVICE_VARIABLE} or the grader's --device."
        )
    return device
