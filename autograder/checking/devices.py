"""Chooses the device that checks run on, and says why a GPU cannot be used."""

import os
import sys
from typing import TYPE_CHECKING

from autograder.checking.capture import captured_output
from autograder.errors import UserError

if TYPE_CHECKING:
    import torch

DEVICE_VARIABLE = "GRADSCHOOL_DEVICE"


def _named_device() -> str:
    return os.environ.get(DEVICE_VARIABLE, "").strip().lower()


def grading_device() -> str:
    """A GPU changes no mark, and the tensors are so small that it only makes grading slower."""
    return _named_device() or "cpu"


def hide_unwanted_gpu() -> None:
    """With GRADSCHOOL_DEVICE=cpu, a learner's code finds no GPU either. CUDA looks only once, so call this early."""
    if _named_device() == "cpu":
        import torch  # The grader's own process needs only the name above.

        # On Windows an empty variable is the same as none.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1" if sys.platform == "win32" else ""
        if torch.backends.mps.is_available():
            torch.backends.mps.is_available = lambda: False  # type: ignore[assignment]


def _is_reported(kind: str) -> bool:
    """Whether PyTorch says that the machine has this kind of device. It may still be of no use."""
    import torch

    with captured_output():  # A driver that is too old gives a warning.
        return kind == "cpu" or (torch.cuda if kind == "cuda" else torch.backends.mps).is_available()


def pick_device() -> "torch.device":
    """GRADSCHOOL_DEVICE if it is set; otherwise CUDA, else MPS, else the CPU. The CPU, if that GPU does not work."""
    return choose_device()[0]


def choose_device() -> tuple["torch.device", str]:
    """Like `pick_device`. Also returns a line that says why a GPU was passed over, or ""."""
    import torch

    hide_unwanted_gpu()
    name = _named_device() or next(filter(_is_reported, ("cuda", "mps", "cpu")))
    kind, colon, index = name.partition(":")
    exists = kind in ("cpu", "cuda", "mps") and _is_reported(kind)
    if not exists or (colon and not (index.isdigit() and int(index) < torch.get_device_module(kind).device_count())):
        raise UserError(
            f"PyTorch cannot use the device {name!r} on this machine. "
            f"Choose cpu, or a cuda or mps device that it has, with {DEVICE_VARIABLE} or the grader's --device."
        )
    if kind == "cpu":
        return torch.device("cpu"), ""
    try:
        with captured_output():
            # Reading a sum back proves that a kernel ran. The tensor's device is "cuda:0" for "cuda".
            probe = torch.ones(2, device=name)
            probe.sum().item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return torch.device("cpu"), gpu_trouble(str(error)) or (
            f"PyTorch reports a GPU but cannot run on it ({cause}), so the CPU is used."
        )
    return probe.device, ""


def gpu_trouble(error: str) -> str:
    """Explains an error that says that the GPU has stopped or is full. For any other error, ""."""
    if "device-side assert" in error:
        return (
            "A device-side assert has stopped the GPU, so the CPU is used. The usual cause is an index that is out "
            "of range, in `gather`, an embedding or a loss. Restart the kernel to get the GPU back. To find the line, "
            "run the same code on the CPU."
        )
    if any(words in error for words in ("CUDA out of memory", "error: out of memory", "MPS backend out of memory")):
        return "The GPU's memory is full, so the CPU is used. Shut down other kernels, or restart this one, to free it."
    return ""
