"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake

STALE_GRADIENTS = Mistake(
    "stale-gradients",
    "Old gradients leaked into a later update.",
    "Yours is exactly what comes out if the earlier gradients are still in `.grad` when the new ones "
    "arrive. `backward()` adds to `.grad`, and `step()` does not clear it.",
)
CLEARED_BEFORE_STEP = Mistake(
    "cleared-before-step",
    "The gradients were cleared between `backward()` and `step()`.",
    "`step()` reads `.grad`. You may clear anywhere in the loop except in that gap.",
)
NO_STEP = Mistake(
    "no-step",
    "The optimizer's `step()` was never called.",
    "`backward()` only fills `.grad`. The optimizer changes the weights when you call `step()`, with the parentheses.",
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
    "`enumerate` counts from 0, and 0 divides by anything, so `i % n == 0` is true for the very first batch.",
)
GRAPH_USED_TWICE = Mistake(
    "graph-used-twice",
    "Two calls of `backward()` went through the same part of a graph.",
    "`backward()` frees the graph that it walks through. Give each call a loss from its own forward pass, "
    "or cut the shared part off with `.detach()`.",
)
USED_TWICE = {GRAPH_USED_TWICE: "backward through the graph a second time"}
