"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking import mistakes as general
from autograder.lessons import mistakes as shared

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
VIEW_FAILS = general.VIEW_FAILS
EXTRA_AXIS = Mistake(
    "extra-axis",
    "The values are right, but an axis of size 1 is left over.",
    "The result of `gather` has the shape of the index. Remove the extra axis with `squeeze(dim)`, or it "
    "will broadcast in later code.",
)
SQUEEZED_TOO_MUCH = Mistake(
    "squeezed-too-much",
    "The values are right, but an axis that happens to have size 1 is gone.",
    "`squeeze()` with no argument removes every axis of size 1, even the batch axis of a batch of one. "
    "Say which axis to remove.",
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
TENSOR_AS_CONDITION = shared.TENSOR_AS_CONDITION
PAIR_AS_TENSOR = Mistake(
    "pair-as-tensor",
    "A pair of tensors was used as one tensor.",
    "`sort`, `topk` and `max(dim)` return both values and positions. Choose one with `.values` or `.indices`.",
)

_OUTSIDE = r"is out of bounds for dim"
INDEX_ERRORS = {
    INDEX_RANK: r"Index tensor must have the same number of dimensions|input and indices should have the same number",
    INDEX_DTYPE: r"Expected dtype \S+( or \S+)? for index|dtype of indices should be Long|used as indices must be",
    INDEX_TOO_LONG: r"Size does not match at dimension",
    OUT_OF_RANGE: rf"index -?\d+ {_OUTSIDE}",
    VIEW_FAILS: r"view size is not compatible",
    TENSOR_AS_CONDITION: r"Boolean value of Tensor with more than one value",
    PAIR_AS_TENSOR: r"torch\.return_types\.(sort|topk|max)\b",
}


def errors_with_padding(marker: int) -> dict[Mistake, str]:
    """INDEX_ERRORS, for an exercise whose inputs mark padding with `marker`."""
    return INDEX_ERRORS | {
        OUT_OF_RANGE: rf"index (?!{marker} )-?\d+ {_OUTSIDE}",
        PADDING_AS_INDEX: rf"index {marker} {_OUTSIDE}",
    }
