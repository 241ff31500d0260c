"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons import mistakes as shared

NONE_GRADIENT_ERROR = {
    GRADIENT_IS_NONE: r"must be Tensor, not NoneType|'NoneType' object has no attribute '(is(finite|nan|inf)|data)'"
}
STALE_GRADIENTS = shared.STALE_GRADIENTS.because(
    "`backward()` adds to `.grad`. Clear it for every batch, whether or not the batch before it made an update."
)
BAD_GRADIENT_KEPT = Mistake(
    "bad-gradient-kept",
    "The gradient of a bad batch is still in `.grad`.",
    "The next `backward()` adds to it, and NaN plus anything is NaN. So every later batch looks bad too. Clear the "
    "gradients after a bad batch as well as after a good one.",
)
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
RESULT_IS_TENSOR = shared.RESULT_IS_TENSOR
