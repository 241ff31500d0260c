"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake, expect
from autograder.checking.compare import describe
from autograder.checking.mistakes import WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import DOTTED_ATTRIBUTE

CHILDREN_ONLY = Mistake(
    "children-only",
    "You found only the direct children of the model.",
    "`children()` goes down one level. `modules()` visits the whole tree. Each has a `named_` form.",
)
SECOND_NAME_FAILS = Mistake(
    "second-name-fails",
    "Your code fails where one object has two names in the model.",
    "`named_parameters()` and `named_modules()` give a tied weight or a shared module under its first name only. "
    "`get_parameter` and `get_submodule` follow any name.",
)
RESULT_NOT_NONE = shared.RESULT_NOT_WANTED.because(
    "It changes the caller's own model. A result would suggest that it made a new one."
)
PRECISION_LOST = shared.PRECISION_LOST.because(
    "`.float()` and `torch.tensor(a_list)` give float32. Copy the tensor as it is."
)
GRADIENTS_LEFT = shared.GRADIENTS_LEFT.because(
    "The caller may be between `backward()` and `step()`, and still need the gradients."
)
STRICT_LOAD = Mistake(
    "strict-load",
    "`load_state_dict` refused keys that do not match.",
    "By default it wants exactly the model's keys. `strict=False` lets it load a part.",
)
NAME_WITHOUT_DOT = Mistake(
    "name-without-dot",
    "Your code expected two parts, and got only one.",
    'Most likely it splits a name that has no dot. `name.rpartition(".")` always gives three parts, and '
    '`get_submodule("")` is the model itself.',
)
SCALAR_HAS_NO_LENGTH = Mistake(
    "scalar-has-no-length",
    "You asked for the length of a tensor that has no axes.",
    "A single number has the shape `()`. `numel()` works for every shape. `squeeze()` makes such a tensor from a "
    "vector with one item.",
)
FIRST_NAME_LOST = Mistake(
    "not-first-name",
    "Something with two names is in your result once, but not under its first name.",
    "`named_modules()` and `named_parameters()` give each object once, under the first name that they reach.",
)
K_OUT_OF_RANGE = shared.K_OUT_OF_RANGE.because(
    "`kthvalue` counts from 1, so it fails if `count` is 0. Neither it nor `topk` takes a `k` above the "
    "number of values."
)

KEYS_REFUSED = {STRICT_LOAD: r"(Missing|Unexpected) key\(s\) in state_dict"}
ONE_PART = {NAME_WITHOUT_DOT: r"not enough values to unpack \(expected 2, got 1\)"}
NO_LENGTH = {SCALAR_HAS_NO_LENGTH: r"len\(\) of a 0-d tensor"}
BAD_K = {K_OUT_OF_RANGE: "selected (number|index) k out of range"}
IN_PLACE_ON_LEAF = {WRITE_WAS_RECORDED: "leaf Variable that requires grad is being used in an in-place"}
NAME_WITH_DOTS = {DOTTED_ATTRIBUTE: r"has no attribute '\w+\.[\w.]+'|name can\\?'t contain"}


def expect_no_result(result: object) -> None:
    expect(result is None, f"You returned {describe(result)}.", RESULT_NOT_NONE)
