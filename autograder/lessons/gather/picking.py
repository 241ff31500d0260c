"""What the checks of this lesson share."""

from collections.abc import Callable, Mapping

from torch import Tensor

from autograder.checking import Answer, Mistake, expect_close, expect_type, expect_unchanged, matches
from autograder.lessons.gather.mistakes import EXTRA_AXIS, SQUEEZED_TOO_MUCH

# For each mistake, a function that gives the results it can produce. It is called only after a failure.
Signatures = Mapping[Mistake, Callable[[], list[Tensor]]]


def call(answer: Answer, **inputs: object) -> Tensor:
    """Passes the inputs by position, and none of them may change. The names are for the message."""
    with expect_unchanged(**inputs):
        result = answer(*inputs.values())
    return expect_type(result, Tensor)


def expect_picked(
    result: Tensor,
    expected: Tensor,
    mistakes: Signatures | None = None,
    *,
    given: str = "",
    tolerance: float | None = None,
) -> None:
    """`expect_close`, where a mistake is recognised whichever axes of size 1 the result has.

    Give a case an ordinary input before those with a size of 1. On a batch of one, other faults, such as
    a sum over the batch, look just like a bare `squeeze()`.
    """

    def shaped_like_result(results: Callable[[], list[Tensor]]) -> Callable[[], Tensor | None]:
        def signature() -> Tensor | None:
            alike = (one.reshape(result.shape) for one in results() if one.squeeze().shape == result.squeeze().shape)
            return next((one for one in alike if matches(result, one, tolerance)), None)

        return signature

    signatures = dict(mistakes or {})
    if result.dim() != expected.dim():
        signatures[EXTRA_AXIS if result.dim() > expected.dim() else SQUEEZED_TOO_MUCH] = lambda: [expected]
    found = {mistake: shaped_like_result(results) for mistake, results in signatures.items()}
    expect_close(result, expected, mistakes=found, given=given, tolerance=tolerance)
