"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking import mistakes as general
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import (
    DTYPES_DO_NOT_MATCH,
    NOTHING_SELECTED,
    OUTPUT_CHANGED_IN_PLACE,
    RESHAPE_DOES_NOT_FIT,
    SHAPES_DO_NOT_BROADCAST,
)

INDEX_RANK = Mistake(
    "index-rank",
    "The index does not have as many axes as the tensor.",
    "`gather` and `scatter` need an index with the same number of axes as the tensor. `unsqueeze` adds an "
    "axis of size 1.",
)
INDEX_DTYPE = Mistake(
    "index-dtype",
    "The index has a dtype that cannot be used for positions.",
    "Keep the index in `torch.int64`, whatever the dtype of the values is.",
)
INDEX_TOO_LONG = Mistake(
    "index-too-long",
    "The index is longer than the tensor along an axis that is not `dim`.",
    "Along the other axes, an index cell uses its own position in the tensor. So that position must exist.",
)
OUT_OF_RANGE = Mistake(
    "index-out-of-range",
    "An index points outside the tensor.",
    "The numbers in an index are positions along `dim`, from 0 to the size of that axis minus 1. Compare "
    "the axis and the size in the message with those that you meant.",
)
PADDING_AS_INDEX = Mistake(
    "padding-as-index",
    "The padding marker was used as a position.",
    "`gather` and `scatter` know nothing about padding. Remove those entries first, or give them a valid "
    "position and keep them out of the result.",
)
PADDING_COUNTED = Mistake(
    "padding-counted",
    "The padding counts in your result.",
    "Turning the marker into a valid position stops the error, but then the padding looks like real data. "
    "Make a mask before you replace the marker, and use it to leave those entries out of every sum and "
    "every count.",
)
NOT_EXPANDED = Mistake(
    "index-not-expanded",
    "Only the first slice along one axis was used.",
    "`gather` and `scatter` do not broadcast the index. Where it has size 1, they use position 0 alone. "
    "`expand` the index to the full size of that axis.",
)
ALL_PAIRS = shared.ALL_PAIRS.because(
    "`x[:, positions]` takes all of those positions from each row. Each row should use only its own."
)
RESULT_DROPPED = Mistake(
    "nothing-written",
    "Nothing was written into your result.",
    "`scatter` and `scatter_add` return a new tensor and leave the old one as it was. Keep what they return.",
)
PAIR_AS_TENSOR = Mistake(
    "pair-as-tensor",
    "A pair of tensors was used as one tensor.",
    "`sort`, `topk` and `max(dim)` return both values and positions. Choose one with `.values` or `.indices`.",
)
WRONG_SIGN = Mistake(
    "wrong-sign",
    "Your result has the opposite sign.",
    "A log-probability is never positive. `cross_entropy` and `nll_loss` give its negative.",
)
NEVER_FILLED = Mistake(
    "memory-never-filled",
    "Your result holds values that your code never wrote.",
    "`torch.empty` and `new_empty` hold whatever was in that memory. Here the check put a huge number there. "
    "Start from zeros.",
)

# Each of these is named after a second run, on an input that differs in just that one way.
ONLY_ALONE = Mistake(
    "right-only-alone",
    "Your code is right for each row alone, but not for several rows together.",
    "Probably one row's positions are used for all, or a reduction has no `dim`, or a step runs along axis 0. If "
    "you flattened the tensor, check where each row starts.",
)
ONLY_POSITIVE = Mistake(
    "right-only-if-positive",
    "Your code is right for positive values, but not if some are 0 or negative.",
    "Probably a 0 stands for “not chosen”, or you compare absolute values. But 0 can be a real value, and it is "
    "larger than every negative one. Keep the positions, or a bool mask.",
)
ONLY_FLOAT32 = Mistake(
    "right-only-for-float32",
    "Your code is right for float32, but not for another dtype.",
    "Probably the values pass through `.float()`, or through a new tensor that was made with no `dtype=`. Digits "
    "that are lost there do not come back.",
)
ONLY_UNPADDED = Mistake(
    "right-only-without-padding",
    "Your code is right without padding, but not with it.",
    "The padding must add nothing to any sum or count, and must not push out anything real. Make a mask from the "
    "marker, and look at what your code puts in those places.",
)

CANNOT_EXPAND = Mistake(
    "cannot-expand",
    "A tensor cannot be expanded to the shape that it must fill.",
    "`expand` repeats only axes of size 1, and adds new axes only at the front. An assignment does the same. Put "
    "the axes of size 1 in the right places first.",
)
NO_SUCH_AXIS = Mistake(
    "no-such-axis",
    "Your code uses an axis that the tensor does not have.",
    "Print the shape just before that line. A reduction removes an axis, and `squeeze()` removes all those of size 1.",
)
WRONG_UNPACKING = Mistake(
    "unpacked-wrong-count",
    "You unpacked another number of values than there are.",
    "`a, b = x.shape` works only for a tensor with exactly two axes. Look at the shapes that the exercise allows.",
)
SCATTER_SIZES = Mistake(
    "scatter-index-too-large",
    "The index is larger than the values that you send, or than the destination.",
    "Each index cell sends the value at its own position. Along the axes other than `dim`, the destination must "
    "have that position too.",
)
MASK_DTYPE = Mistake(
    "mask-dtype",
    "A mask does not have the dtype that this operation needs.",
    "`where` and `masked_fill` need a bool mask, and its opposite is `~mask`. `1 - mask` and `argmax` need numbers.",
)
UNSUPPORTED_DTYPE = Mistake(
    "dtype-not-supported",
    "You used an operation that does not exist for this dtype.",
    "An index is int64, whatever the values are. Values that are only picked need no arithmetic.",
)

_OUTSIDE = r"is out of bounds for dim"
INDEX_ERRORS = {
    INDEX_RANK: r"Index tensor must have the same number of dimensions|input and indices should have the same number",
    INDEX_DTYPE: r"Expected dtype \S+( or \S+)? for index|dtype of indices should be Long|used as indices must be",
    INDEX_TOO_LONG: r"Size does not match at dimension",
    OUT_OF_RANGE: rf"index -?\d+ {_OUTSIDE}|index out of range in self",
    shared.TENSOR_AS_CONDITION: r"Boolean value of Tensor with more than one value",
    PAIR_AS_TENSOR: r"torch\.return_types\.(sort|topk|max)\b",
    SHAPES_DO_NOT_BROADCAST: (
        r"The size of tensor a .* must match|doesn't match the broadcast shape|could not be broadcast tog"
    ),
    CANNOT_EXPAND: r"The expanded size of the tensor|number of sizes provided|cannot be broadcast to indexing result",
    RESHAPE_DOES_NOT_FIT: r"is invalid for input of size",
    NO_SUCH_AXIS: r"Dimension out of range|too many indices for tensor|invalid index of a 0-dim|of a 0-d tensor",
    WRONG_UNPACKING: r"(too many|not enough) values to unpack",
    SCATTER_SIZES: r"Expected index \[.* to be (no larger|smaller) than self",
    NOTHING_SELECTED: r"input.numel\(\) == 0|to have non-zero size|expects a non-empty Tensor|tensor of 0 elements",
    MASK_DTYPE: r"only supports boolean masks|condition to be a boolean|operator, (with|on) a bool|argmax.*bool input",
    DTYPES_DO_NOT_MATCH: (
        r"self.dtype to be equal to src|destination dtypes|same (dtype|scalar type)|expected scalar type"
    ),
    UNSUPPORTED_DTYPE: r"not implemented for '(Bool|Byte|Half|Long|Complex)",
    OUTPUT_CHANGED_IN_PLACE: r"modified by an inplace operation",
    general.INPUT_CHANGED: r"only change requires_grad flags of leaf",
}


def errors_with_padding(marker: int) -> dict[Mistake, str]:
    """INDEX_ERRORS, for an exercise whose inputs mark padding with `marker`."""
    return INDEX_ERRORS | {
        OUT_OF_RANGE: rf"index (?!{marker} )-?\d+ {_OUTSIDE}|index out of range in self",
        PADDING_AS_INDEX: rf"index {marker} {_OUTSIDE}|Class values must be non-negative",
    }
