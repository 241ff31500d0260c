"""Compares the gradient that autograd finds in an answer with finite differences."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from autograder.checking.expectations import expect, expect_close, expect_type
from autograder.checking.mistakes import GRAPH_CUT, Mistake

Function = Callable[[Tensor], Tensor]


def finite_differences(function: Callable[[Tensor], Tensor], x: Tensor, step: float = 1e-6) -> Tensor:
    """The gradient of a scalar function at `x`, by central differences in float64 on the CPU."""
    point = x.detach().cpu().double()
    nudges = step * torch.eye(point.numel(), dtype=torch.float64).reshape(-1, *point.shape)
    slopes = [(function(point + nudge) - function(point - nudge)).item() / (2 * step) for nudge in nudges]
    return torch.tensor(slopes, dtype=torch.float64).reshape(point.shape)


def expect_gradient(
    function: Function,
    reference: Function,
    x: Tensor,
    what: str = "the input",
    *,
    mistakes: Mapping[Mistake, Function] | None = None,
) -> None:
    """Autograd through `function` must agree with finite differences of `reference`, at `x`.

    `reference` gets float64 tensors on the CPU. `mistakes` gives, for each, a function that makes it.
    """
    shape = reference(x.detach().cpu().double()).shape
    # Unequal weights: with a plain sum, a gradient sent to the wrong place could go unseen.
    weights = torch.linspace(0.5, 2.0, shape.numel(), dtype=torch.float64).reshape(shape)

    def by_autograd(candidate: Function) -> Tensor | None:
        leaf = x.detach().clone().requires_grad_()
        # Not the leaf itself, so that an in-place change is reported as it is in the other cases.
        output = expect_type(candidate(leaf.clone()), Tensor)
        if output.shape != shape:
            expect_close(output, reference(x.detach().cpu().double()))
        if not output.requires_grad:
            return None
        # A scalar, because passing `grad_outputs` makes PyTorch import SymPy, which takes half a second.
        (gradient,) = torch.autograd.grad((output * weights.to(output)).sum(), leaf, allow_unused=True)
        return None if gradient is None else gradient.to_dense()  # A sparse gradient is as good as a dense one.

    gradient = by_autograd(function)
    expect(gradient is not None, f"The result has no gradient with respect to {what}.", GRAPH_CUT)
    expect_close(
        gradient,
        finite_differences(lambda point: (reference(point) * weights).sum(), x).to(x),
        f"the gradient with respect to {what}",
        mistakes={m: (lambda f=f: by_autograd(f)) for m, f in (mistakes or {}).items()},
        tolerance=1e-3,
        given="The check calls `backward` on a weighted sum of your result.",
    )
