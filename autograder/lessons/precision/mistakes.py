"""The mistakes that several exercises of this lesson can meet."""

import torch

from autograder.checking import Mistake, expect
from autograder.checking.compare import describe
from autograder.lessons.mistakes import RESULT_NOT_WANTED

GRAPH_KEPT = Mistake(
    "graph-kept", "Graphs from earlier steps stay in memory.", "Keep `tensor.detach()` or `tensor.item()` in its place."
)
ROUNDED_TOO_EARLY = Mistake(
    "rounded-too-early",
    "Your result is right for float32 inputs, but loses digits for 16-bit ones.",
    "Each operation on 16-bit tensors rounds its result. Convert to float32 before the first step, and stay there "
    "until after the last.",
)
STEP_WITHOUT_GRADIENTS = Mistake(
    "step-under-no-grad",
    "`step` runs with autograd switched off.",
    "Then it cannot train. Call `step` outside `torch.no_grad()`.",
)
MASK_OVERFLOWS = Mistake(
    "mask-overflows",
    "A constant in your code does not fit in 16 bits.",
    "float16 ends at 65504, so it cannot hold a mask value such as -1e9. Minus infinity fits in both 16-bit dtypes.",
)
MASK_ERROR = {MASK_OVERFLOWS: r"cannot be converted to type \S*(Half|BFloat16) without overflow"}


def expect_autograd_in_step() -> None:
    expect(torch.is_grad_enabled(), "`torch.is_grad_enabled()` is False in it.", STEP_WITHOUT_GRADIENTS)


def expect_nothing(result: object) -> None:
    expect(result is None, f"The result is {describe(result)}.", RESULT_NOT_WANTED)
