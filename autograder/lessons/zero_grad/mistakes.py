"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.lessons import mistakes as shared

STALE_GRADIENTS = shared.STALE_GRADIENTS
CLEARED_BEFORE_STEP = Mistake(
    "cleared-before-step",
    "The gradients were cleared between `backward()` and `step()`.",
    "`step()` reads `.grad`. You may clear anywhere in the loop except in that gap.",
)
NO_STEP = Mistake(
    "no-step",
    "The optimizer's `step()` was never called.",
    "`backward()` only fills `.grad`; `step()` changes the weights. If you wrote that call, check its parentheses, "
    "and the condition of any `if` around it.",
)
OPTIMIZER_NOT_USED = Mistake(
    "optimizer-not-used",
    "The weights changed, but not through the optimizer that you were given.",
    "That optimizer holds the learning rate and remembers earlier steps. Do not make a new one, and do not "
    "update the weights by hand.",
)
LOSS_FN_NOT_USED = Mistake(
    "loss-fn-not-used",
    "Your code does not use `loss_fn`.",
    "The caller chooses the loss, so it is not always the mean squared error.",
)
LOSS_ARGUMENTS_SWAPPED = Mistake(
    "loss-arguments-swapped",
    "The arguments of `loss_fn` are in the wrong order.",
    "The model's output comes first, and the target second. For most losses the order matters.",
)
NO_BACKWARD = Mistake(
    "no-backward",
    "`step()` ran before any gradient had reached the parameters.",
    "`step()` computes no gradients. It uses those that `backward()` has already put in `.grad`.",
)
LOSS_IS_TENSOR = Mistake(
    "loss-is-tensor",
    "You returned the loss as a tensor.",
    "A loss tensor can keep its autograd graph alive, so a list of them grows in memory. `.item()` gives a "
    "plain Python float.",
)
LOSS_AFTER_UPDATE = Mistake(
    "loss-after-update",
    "You returned the loss after the update.",
    "Return the loss that you called `backward()` on. It needs no second forward pass.",
)
STEPS_TOO_EARLY = Mistake(
    "steps-too-early",
    "The first step comes after one batch, not after a full group.",
    "`enumerate` counts from 0, and `0 % n` is 0, so `i % n == 0` is true for the very first batch.",
)
ONLY_LAST_COUNTS = Mistake(
    "only-last-counts",
    "Only the last of the batches counts.",
    "That happens when you clear before every batch, or call `backward()` only on the last loss. The "
    "gradients must add up in `.grad`.",
)
NOT_AVERAGED = Mistake(
    "not-averaged",
    "The gradients of the batches are summed, not averaged.",
    "`backward()` adds, so with k batches the total is k times too large. Scale each loss before you call "
    "`backward()` on it.",
)
GRAPH_USED_TWICE = Mistake(
    "graph-used-twice",
    "Two calls of `backward()` went through the same part of a graph.",
    "`backward()` frees the graph that it walks through. Give each call a loss from its own forward pass, "
    "or cut the shared part off with `.detach()`.",
)
NO_GRAPH = Mistake(
    "no-graph",
    "`backward()` was called on a loss that has no path back to any trainable parameter.",
    "`.detach()` and `torch.no_grad()` cut that path. So does freezing: a model stays frozen, also in the next "
    "call, until you set `requires_grad` to True again.",
)
GRAPH_ERRORS = {
    GRAPH_USED_TWICE: "backward through the graph a second time",
    NO_GRAPH: "does not require grad and does not have a grad_fn",
}
