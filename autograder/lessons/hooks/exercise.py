"""An exercise that can tell when PyTorch failed to call the learner's hook."""

import re
import traceback
from pathlib import Path

import torch

from autograder.checking import Answer, Draw, Exercise, Mistake, fail
from autograder.checking.exercise import Case

HOOK_ARGUMENTS = Mistake(
    "hook-arguments",
    "Your hook takes the wrong number of arguments.",
    "A pre-hook gets `(module, args)` and a forward hook gets `(module, args, output)`; `with_kwargs=True` adds "
    "`kwargs` after `args`. A full backward hook gets `(module, grad_input, grad_output)`. A hook on a tensor "
    "gets one argument.",
)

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
