"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.lessons.mistakes import OWN_GRADIENTS as OWN_GRADIENTS

OUT_OF_STEP = Mistake(
    "ranks-out-of-step",
    "The ranks do not make the same collective calls.",
    "Every rank must make the same calls in the same order, with tensors of the same size and dtype. Look for a "
    "collective that depends on something which only one rank knows.",
)
NOT_WAITED_FOR = Mistake(
    "collective-not-waited-for",
    "A rank starts a collective and does not wait for it.",
    "With `async_op=True` the call returns at once. The tensor holds the result only after `wait()` on what the call "
    "returned.",
)
COLLECTIVE_RESULT_USED = Mistake(
    "collective-result-used",
    "Your code computes with `None`.",
    "`dist.all_reduce(tensor)` returns None. It writes its result into `tensor`. A `.grad` can be None too.",
)
COLLECTIVE_NEEDS_TENSOR = Mistake(
    "collective-needs-a-tensor",
    "A collective got something that is not a tensor.",
    "It writes its result in place, so it cannot take a Python number or `None`. Put the value into a tensor.",
)
COLLECTIVE_ERRORS = {
    COLLECTIVE_RESULT_USED: r"unsupported operand.*'NoneType'|'NoneType' object (has no attribute 'item'|is not subs)",
    COLLECTIVE_NEEDS_TENSOR: r"Expected parameter `tensor` of type torch\.Tensor",
}
SYNC_LEFT_OFF = Mistake(
    "sync-left-off",
    "DDP's exchange of gradients is still switched off after your function.",
    "The caller's next `backward()` would leave each rank with its own gradient. `with model.no_sync():` switches "
    "it on again by itself.",
)
SUMMED_OVER_RANKS = Mistake(
    "summed-over-ranks",
    "The gradient is too large by a factor of the number of ranks.",
    "`all_reduce` adds. With a sum, each new rank acts like a higher learning rate for SGD.",
)
DIVIDED_BY_RANKS_AGAIN = Mistake(
    "divided-by-ranks-again",
    "The gradient is too small by a factor of the number of ranks.",
    "DDP already divides the sum of the ranks' gradients by their number.",
)
RANKS_WEIGHED_EQUALLY = Mistake(
    "ranks-weighed-equally",
    "Every rank counts the same, however many tokens it has.",
    "A mean of the ranks' means gives a token more weight on a rank that has few. Add up the losses and the counts "
    "over all the ranks, and divide once.",
)
RESULT_OF_ONE_RANK = Mistake(
    "result-of-one-rank",
    "A rank returns a loss that comes from its own data alone.",
    "Nothing combines a number over the ranks unless you do. DDP does that only for gradients.",
)
ONLY_RANK_ZERO = Mistake(
    "only-rank-zero-has-it",
    "Rank 0 has the right result, but another rank does not.",
    "`reduce` and `gather` deliver to one rank. `all_reduce` and `all_gather` deliver to all of them.",
)
GRAPH_BREAK = Mistake(
    "graph-break",
    "Your code breaks the compiler's graph.",
    "While it traces, the compiler knows shapes and no values. So no value of a tensor may become a Python number, "
    "decide an `if`, or set a shape, as it does in `x[mask]`. Choose with `torch.where` or `clamp`.",
)
