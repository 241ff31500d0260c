"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons import mistakes as shared

CLEARED_BEFORE_STEP = shared.CLEARED_BEFORE_STEP
NO_STEP = shared.NO_STEP
NO_BACKWARD = shared.NO_BACKWARD
LOSS_IS_TENSOR = Mistake(
    "loss-is-tensor",
    "You returned the loss as a tensor.",
    "A loss tensor can keep its autograd graph alive, so a list of them grows in memory. `.item()` gives a "
    "plain Python float.",
)
STEPS_TOO_EARLY = Mistake(
    "steps-too-early",
    "The first step comes after one batch, not after a full group.",
    "`enumerate` counts from 0, and `0 % n` is 0, so `i % n == 0` is true for the very first batch.",
)
ONLY_LAST_COUNTS = shared.ONLY_LAST_COUNTS
NOT_AVERAGED = shared.NOT_AVERAGED
GRAPH_USED_TWICE = Mistake(
    "graph-used-twice",
    "Two calls of `backward()` went through the same part of a graph.",
    "`backward()` frees the graph that it walks through. Give each call a loss from its own forward pass, "
    "or cut the shared part off with `.detach()`.",
)
NO_GRAPH = shared.NO_GRAPH
BACKWARD_AFTER_CHANGE = shared.OUTPUT_CHANGED_IN_PLACE.because(
    "`step()` changes the weights in place. Call `backward()` on a loss before any optimizer steps."
)
BACKWARD_RESULT_USED = Mistake(
    "backward-result-used",
    "Your code asked `None` for the value of the loss.",
    "`backward()` and a plain `step()` return None. Keep the loss in a variable of its own.",
)
GRAPH_ERRORS = {
    GRAPH_USED_TWICE: "backward through the graph a second time",
    NO_GRAPH: "does not require grad and does not have a grad_fn",
    GRADIENT_IS_NONE: r"NoneType' (object has no attribute '(zero_|data|fill_|detach_?|mul_|div_|add_|copy_|clone)'"
    r"|and|object does)|zeros_like.*not NoneType",
}
TRAINING_ERRORS = {
    **GRAPH_ERRORS,
    BACKWARD_AFTER_CHANGE: "modified by an inplace operation",
    BACKWARD_RESULT_USED: "NoneType' object has no attribute 'item'",
}

LOSS_NOT_FLOAT = shared.NOT_PYTHON_NUMBERS.because(
    "Return the loss, and nothing else. `.item()`, with its parentheses, turns a tensor into a plain float."
)
LOSS_ROUNDED = shared.RESULTS_ROUNDED.because(
    "A small loss would become 0. Return all of it, and round only when you print."
)
LOSS_RESCALED = Mistake(
    "loss-rescaled",
    "The loss that you return is multiplied or divided by the number of samples.",
    "Some loops do that to add up the loss of an epoch. Here, return the loss as it is.",
)
LOSS_FN_OPTIONS = Mistake(
    "loss-fn-options",
    "You gave `loss_fn` more than its two arguments.",
    "`F.mse_loss` takes options such as `reduction=`. A module such as `nn.MSELoss()`, or the caller's own "
    "function, does not.",
)
INPUT_ALTERED = shared.INPUT_ALTERED
TARGET_ALTERED = shared.TARGET_ALTERED
BATCHES_JOINED = Mistake(
    "batches-joined",
    "Several batches went through the model as one.",
    "BatchNorm then mixes their samples, and one loss over all the rows is not the same as a loss for each batch.",
)
STEPS_EVERY_BATCH = shared.STEPS_EVERY_BATCH
STEPS_MISTIMED = Mistake(
    "steps-mistimed",
    "An optimizer does not step after the right batches.",
    "Follow your counter and its condition by hand, for the numbers of this case.",
)
