"""An exercise that can tell when PyTorch failed to call the learner's hook."""

import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from autograder.checking import Answer, Draw, Exercise, Mistake, fail, new_exercise
from autograder.checking.exercise import Case
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import TENSOR_AS_CONDITION

HOOK_ARGUMENTS = shared.HOOK_ARGUMENTS.because(
    "A pre-hook gets `(module, args)` and a forward hook gets `(module, args, output)`; "
    "`with_kwargs=True` adds `kwargs` after `args`. A full backward hook gets `(module, grad_input, "
    "grad_output)`. A hook on a tensor gets one argument."
)
TUPLE_AS_TENSOR = shared.ARGS_AS_TENSOR.because(
    "`args`, `grad_input`, `grad_output` and the result of `torch.autograd.grad` are tuples, even if they"
    " hold only one tensor. Take the tensor out first."
)
DEEP_COPIED = Mistake(
    "computed-tensor-deep-copied",
    "`copy.deepcopy` met a tensor that is part of the autograd graph.",
    "It can copy only leaves. `detach().clone()` copies any tensor.",
)

_ERRORS = {
    TUPLE_AS_TENSOR: r"'tuple' object has no attribute '(detach|clone|data|cpu|sum|mean|is[a-z]+|shape)'"
    "|must be Tensor, not tuple",
    TENSOR_AS_CONDITION: "Boolean value of Tensor with more than one",
    DEEP_COPIED: "support the deepcopy protocol",
}
_WRONG_COUNT = re.compile(r"(?<!forward)\(\) (takes .*positional argument|missing \d+ required positional)")
_HOOK_CALLERS = {
    Path(torch.__file__).parent / name for name in ("nn/modules/module.py", "utils/hooks.py", "autograd/graph.py")
}


def _from_calling_a_hook(error: TypeError) -> bool:
    caller = traceback.extract_tb(error.__traceback__)[-1]
    return Path(caller.filename) in _HOOK_CALLERS and bool(_WRONG_COUNT.search(str(error)))


class HookExercise(Exercise):
    """Such an error has none of the learner's lines in it, so it would look like a wrong call of the answer."""

    def run_case(self, case: Case, answer: Answer, draw: Draw) -> None:
        try:
            case.run(answer, draw)
        except TypeError as error:
            if _from_calling_a_hook(error):
                message = str(error).rpartition("<locals>.")[2]
                fail(f"PyTorch could not call it: {message}.", HOOK_ARGUMENTS)
            raise


def hook_exercise(name: str, hints: Sequence[str], errors: Mapping[Mistake, str] | None = None) -> Exercise:
    return new_exercise(name, hints, _ERRORS | dict(errors or {}), kind=HookExercise)


@contextmanager
def error_named(mistake: Mistake, pattern: str) -> Iterator[None]:
    """Like `errors=`, for an error that points to the mistake only on the block's input."""
    try:
        yield
    except (RuntimeError, AttributeError, TypeError) as raised:
        if not re.search(pattern, str(raised)):
            raise
        fail(f"Your code raised {type(raised).__name__}: {raised}", mistake)
