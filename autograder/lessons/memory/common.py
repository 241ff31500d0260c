"""What several checks of this lesson do, and the mistakes that they share."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from autograder.checking import Mistake
from autograder.checking.expectations import otherwise
from autograder.checking.verdict import CaseFailed

STORAGE_COUNTED_AGAIN = Mistake(
    "storage-counted-again",
    "A storage that several tensors share is counted more than once.",
    "Views are different objects, and may start at different addresses. Tell storages apart by "
    "`untyped_storage().data_ptr()`.",
)
VIEW_MEASURED = Mistake(
    "view-measured",
    "You count the values that a tensor shows, not the bytes of its storage.",
    "A slice keeps its whole storage alive, and an expanded tensor shows more values than it stores. Ask "
    "`untyped_storage()` for its `nbytes()`.",
)
VALUES_NOT_BYTES = Mistake(
    "values-not-bytes",
    "You count values, not bytes.",
    "`numel()` is the number of values, and one float32 takes 4 bytes. A storage's `nbytes()` is in bytes.",
)
FOUR_BYTES_ASSUMED = Mistake(
    "four-bytes-assumed",
    "You count 4 bytes for every value, whatever its dtype.",
    "A bool takes 1 byte, a float16 takes 2 and an int64 takes 8. A storage's `nbytes()` needs no dtype.",
)
ONLY_FLOATS_COUNTED = Mistake(
    "only-floats-counted",
    "Tensors of integers or bools are not counted.",
    "Token ids, counters and masks take memory too.",
)
EQUAL_SIZES_MERGED = Mistake(
    "equal-sizes-merged",
    "Different storages of the same size are counted as one.",
    "A set of sizes or shapes merges them. Only the address says whether two storages are the same.",
)
LEFT_OUT_OF_GRAPH = Mistake(
    "checkpoint-left-out-of-graph",
    "When the input needs no gradient, parameters get none either.",
    "`use_reentrant=True` looks only at the arguments of the checkpoint, and so does a `Function`. If none of them "
    "needs a gradient, the backward pass never goes there. Pass `use_reentrant=False`.",
)
INPUT_FLAG_CHANGED = Mistake(
    "input-flag-changed",
    "Your code changed `requires_grad` on the caller's tensor.",
    "`requires_grad_()` changes the tensor that it is called on. If you need it, call it on a detached one.",
)
ROUNDING_STOPS_GRADIENT = Mistake(
    "rounding-stops-gradient",
    "The gradient is 0 everywhere.",
    "That is the true slope of rounding. Keep the rounding out of the graph, and let the gradient go around it.",
)
FUNCTION_ERRORS = {
    Mistake(
        "gradients-miscounted-for-arguments",
        "`backward` does not return one gradient for each argument of `forward`.",
        "Count the arguments that `apply` got. Return `None` for each one that is not a tensor, or needs no gradient.",
    ): r"returned an incorrect number of gradients",
    Mistake(
        "gradient-does-not-fit-argument",
        "`backward` returns a gradient that does not fit the argument in its place.",
        "The gradients come in the order of the arguments of `forward`, and each has the shape of its argument. "
        "`sum_to_size` undoes any broadcast.",
    ): r"returned an invalid gradient at index|returned a gradient different than None at position",
    Mistake(
        "saved-a-non-tensor",
        "You gave `save_for_backward` something that is not a tensor.",
        "Keep a number or a module as an attribute of `ctx`.",
    ): r"save_for_backward can only save variables",
    Mistake(
        "saved-tensors-not-unpacked",
        "Your code used a tuple as if it were one saved tensor.",
        "`ctx.saved_tensors` is a tuple, even if it holds one tensor. Write `(x,) = ctx.saved_tensors`.",
    ): r"'tuple' object has no attribute '(detach|float|to|requires_grad_?|device)'|only integer tensors of a single",
}


def only_here(mistake: Mistake, simpler: Callable[[], object]) -> AbstractContextManager[None]:
    """Names a failure in the block, if the answer passes `simpler`: the same check, without the one hard thing."""

    def name() -> Mistake | None:
        try:
            simpler()
        except (CaseFailed, Exception):
            return None
        return mistake

    return otherwise(name)


def weighted_sum(output: Tensor) -> Tensor:
    """With a plain sum, a backward pass that ignores the gradient that it gets would go unseen."""
    weights = torch.linspace(0.5, 2.0, output.numel() + 1)[1:].reshape(output.shape)
    return (output * weights.to(output)).sum()


def take_gradients(model: nn.Module, **inputs: Tensor) -> dict[str, Tensor | None]:
    """Every `.grad` by name. They are cleared."""
    tensors = inputs | dict(model.named_parameters())
    found = {name: tensor.grad for name, tensor in tensors.items()}
    for tensor in tensors.values():
        tensor.grad = None
    return found


def lacks_one(actual: dict[str, Tensor | None], expected: dict[str, Tensor | None]) -> bool:
    return any(actual[name] is None and expected[name] is not None for name in expected)
