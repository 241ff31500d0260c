"""Runs code through `torch.compile` and counts the graphs. It generates no code, so it needs no C++ compiler."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily

from autograder.checking import Mistake
from autograder.checking.verdict import CaseFailed, Finding
from autograder.lessons.scale.mistakes import GRAPH_BREAK
from autograder.paths import NOT_THE_LEARNER

# PyTorch's warnings tell a learner to change these. The verdict must not depend on whether they did.
_DEFAULTS = dict.fromkeys(
    ["capture_scalar_outputs", "capture_dynamic_output_shape_ops", "allow_unspec_int_on_nn_module", "suppress_errors"],
    False,
)


class CountGraphs:
    """A backend for `torch.compile`. It keeps each graph that it gets, and runs it as it is."""

    def __init__(self) -> None:
        self.graphs: list[torch.fx.GraphModule] = []

    def __call__(self, graph: torch.fx.GraphModule, inputs: object) -> Callable[..., Any]:
        self.graphs.append(graph)
        return graph.forward


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """The compiler forgets what it has compiled, and writes no warnings to stderr."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        torch.compiler.reset()
        yield


@contextmanager
def expect_no_graph_break(mistake: Mistake = GRAPH_BREAK) -> Iterator[None]:
    """The first break ends the case. `fullgraph=True` is no test for that: it captures more than plain compiling."""
    import torch._dynamo  # It takes seconds, and most of the lesson's checks do without it.

    with ExitStack() as stack:
        # The compiler would trace the mode that makes a GPU mean the CPU, and break its graph there.
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(fresh_compiler())
        stack.enter_context(torch._dynamo.config.patch(_DEFAULTS))
        stack.enter_context(torch._dynamo.error_on_graph_break(True))
        try:
            yield
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError) as error:
            own = [
                one for one in getattr(error, "real_stack", None) or () if not one.filename.startswith(NOT_THE_LEARNER)
            ]
            code = tuple(f"line {one.lineno}, in {one.name}: {one.line}" for one in own[-3:])
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise CaseFailed(Finding(f"The compiler says: {reason}.", mistake, code=code)) from None
