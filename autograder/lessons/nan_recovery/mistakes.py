"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons import mistakes as shared

NONE_GRADIENT_ERROR = {
    GRADIENT_IS_NONE: (
        r"must be Tensor, not NoneType|'NoneType' object has no attribute "
        r"'(is(finite|nan|inf)|data|detach|norm|abs|sum|pow|square|clone|zero_|div_|mul_|flatten|view|reshape)'"
    )
}
UNUSED_PARAMETER_ERROR = {
    Mistake(
        "gradient-of-unused-parameter",
        "You asked autograd for the gradient of a parameter that has none.",
        "A parameter can be frozen, or the loss may not use it. `backward()` allows for both. `torch.autograd.grad` "
        "needs `allow_unused=True`, and only parameters that require a gradient.",
    ): r"differentiated Tensor.*(does not require grad|not have been used in the graph)"
}
STALE_GRADIENTS = shared.STALE_GRADIENTS.because(
    "`backward()` adds to `.grad`. Clear it for every batch, whether or not the batch before it made an update."
)
BAD_GRADIENT_KEPT = shared.BAD_GRADIENT_KEPT
BUFFERS_NOT_RESTORED = Mistake(
    "buffers-not-restored",
    "BatchNorm's buffers are not back at their earlier values.",
    "The forward pass changes all three of them in place, before there is a loss to test. They need a real copy "
    "from before that pass. The tensors in `buffers()` and `state_dict()` are the live ones, not copies. Write the "
    "copy back into the model: `buffer = old` only changes what a name refers to.",
)
PARAMETERS_REPLACED = Mistake(
    "parameters-replaced",
    "The model now has other `Parameter` objects than the optimizer.",
    "The optimizer goes on updating the old objects, so the model stops learning. Write the values into the "
    "parameters that are there, as `load_state_dict` does by default.",
)
COUNTER_NOT_RESTORED = Mistake(
    "counter-not-restored",
    "The running statistics are back, but BatchNorm's count of batches is not.",
    "`num_batches_tracked` is a buffer too. With `momentum=None` it sets the weight of each new batch in the average.",
)
OTHER_BUFFER_NOT_RESTORED = Mistake(
    "other-buffer-not-restored",
    "A buffer that is not BatchNorm's is not back at its earlier value.",
    "Any module can have buffers, and it can change them in either mode. Copy all of `model.buffers()`.",
)
SQUEEZED_TOO_MUCH = shared.SQUEEZED_TOO_MUCH.because("`squeeze()` with no argument removes every axis of size 1.")
OPTIMIZER_CHANGED = Mistake(
    "optimizer-changed",
    "A skipped batch changed the optimizer.",
    "`step()` also updates the optimizer's running averages and its step count, and later updates use them. Decide "
    "before you step, and leave the optimizer alone if the batch is bad.",
)
LOSS_INPUT_RESHAPED = Mistake(
    "loss-input-reshaped",
    "You changed a shape before you called `loss_fn`.",
    "Pass `model(x)` and `y` as they are. `squeeze()` also removes the batch axis when there is one sample.",
)
NOT_A_BOOL = Mistake(
    "not-a-bool",
    "Your result is neither `True` nor `False`.",
    "Every way out of the function must return one of the two. A path with no `return` gives None.",
)
