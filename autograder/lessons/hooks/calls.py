"""A pre-hook and a forward hook that record one call of a layer."""

from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect_close, expect_type, fail, matches
from autograder.checking.expectations import otherwise
from autograder.lessons.hooks.exercise import hook_exercise
from autograder.lessons.hooks.mistakes import OUTPUT_OVERWRITTEN, WRONG_CONTAINER
from autograder.lessons.hooks.models import Tripwire, both_signs, moved
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_container,
    expect_detached,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_one_call,
)

KEYWORDS_MISSED = Mistake(
    "keywords-missed",
    "The inputs that were passed by keyword are missing.",
    "`args` holds only the positional inputs. Register the hook with `with_kwargs=True` to get the others.",
)
INPUT_OVERWRITTEN = Mistake(
    "input-overwritten",
    "You recorded an input as it was after an in-place operation had changed it.",
    "Each input needs a `clone()`, and it must be made in a pre-hook. `detach()` alone shares the memory, and a "
    "forward hook runs too late.",
)
KEYWORDS_MOVED = Mistake(
    "inputs-in-wrong-place",
    "An input is on the wrong side: in `args` instead of `kwargs`, or the other way round.",
    "Keep each input as the model passed it. `args` has only the positional ones, and `kwargs` only the others.",
)
INPUTS_MISSING = Mistake(
    "positional-inputs-missing",
    "Your record has fewer positional inputs than the layer got.",
    "`args` has one item for each of them. Copy them all, in a hook on `layer`.",
)
PRE_HOOK_RETURNED = Mistake(
    "pre-hook-returned-a-value",
    "Your pre-hook returned something that cannot replace the inputs.",
    "What a hook returns takes the place of what it was given. A hook that only watches returns `None`. Note that a "
    "`lambda` returns its expression.",
)
KEYS_FOR_VALUES = Mistake(
    "keys-taken-for-values",
    "Your code used a name from `kwargs` as if it were a tensor.",
    "A loop over a dict gives its keys. `kwargs.items()` gives each key with its value.",
)

record_call = hook_exercise(
    "record_call",
    errors={
        PRE_HOOK_RETURNED: "forward pre-hook must return None or a tuple",
        KEYS_FOR_VALUES: "'str' object has no attribute '(detach|clone|data)'",
    },
    hints=[
        "Use two hooks. One copies the inputs before the layer runs; the other copies the output after it.",
        "With `with_kwargs=True`, a pre-hook gets three arguments: the module, a tuple and a dict.",
        "Let both hooks write into one dict or list, and return nothing. Remove both handles, whatever happens.",
    ],
)


class _Mix(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_place = False
        self.tripwire = Tripwire()

    def forward(self, signal: Tensor, noise: Tensor) -> Tensor:
        output = signal + noise
        if self.in_place:
            signal.add_(1)
            noise.add_(1)
        return self.tripwire(output)


class _Mixer(nn.Module):
    """`keywords` is the number of inputs that `mix` gets by keyword. If `in_place`, it changes them afterwards."""

    def __init__(self, draw: Draw, keywords: int) -> None:
        super().__init__()
        self.keywords, self.in_place = keywords, False
        self.first = both_signs(draw.size(), draw.size())
        self.mix = _Mix()
        self.relu = nn.ReLU().eval()
        self.to(draw.device)

    def inputs(self, x: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        signal = self.first(x)
        both = [("signal", signal), ("noise", signal.tanh().clone())]
        split = len(both) - self.keywords
        return tuple(value for _, value in both[:split]), dict(both[split:])

    def forward(self, x: Tensor) -> Tensor:
        args, kwargs = self.inputs(x)
        output = self.mix(*args, **kwargs)
        for value in (*args, *kwargs.values()) if self.in_place else ():
            value.add_(1)
        return self.relu(output)


def _problem(draw: Draw, keywords: int) -> tuple[_Mixer, Tensor]:
    model = _Mixer(draw, keywords)
    return model, draw.normal(draw.batch(), model.first.in_features)


def _oracle(model: _Mixer, x: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor], Tensor]:
    signal = model.first(x)
    return *model.inputs(x), signal + signal.tanh()


def _record(answer: Answer, model: nn.Module, layer: nn.Module, x: Tensor) -> dict[str, Any]:
    result = expect_container(answer(model, layer, x.clone()), tuple)
    if len(result) != 3:
        fail(f"The result has {len(result)} items; it should have three: args, kwargs and output.")
    with otherwise(None if result[0] is None else WRONG_CONTAINER):  # None is a hook that never ran.
        expect_type(result[0], tuple, "`args`")
        expect_type(result[1], dict, "`kwargs`")
    return _named(*moved(tuple(result), x.device))


def _miscount(record: dict[str, Any], args: tuple, kwargs: dict) -> Mistake | None:
    """What the numbers of recorded inputs show."""
    more_args, more_kwargs = len(record["args"]) - len(args), len(record["kwargs"]) - len(kwargs)
    if (more_args > 0 and kwargs) or (more_args < 0 < more_kwargs):
        return KEYWORDS_MOVED
    return INPUTS_MISSING if more_args < 0 else KEYWORDS_MISSED if more_kwargs < 0 else None


def _named(args: object, kwargs: object, output: object) -> dict[str, Any]:
    return {"args": args, "kwargs": kwargs, "output": output}


@record_call.case("one call of the model gives the layer's inputs and its output")
def positional_inputs(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, keywords=0)
    args, kwargs, output = _oracle(model, x)
    with expect_one_call(model, model.mix):
        record = _record(answer, model, model.mix, x)
    with otherwise(_miscount(record, args, kwargs)):
        expect_close(record, _named(args, kwargs, output), given="The model calls `layer(signal, noise)`.")


@record_call.case("inputs that are passed by keyword are recorded too")
def keyword_inputs(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, keywords=1)
    for keywords, call in [(1, "layer(a, noise=b)"), (2, "layer(signal=a, noise=b)")]:
        model.keywords = keywords
        args, kwargs, output = _oracle(model, x)
        record = _record(answer, model, model.mix, x)
        with otherwise(_miscount(record, args, kwargs)):
            expect_close(record, _named(args, kwargs, output), given=f"The model calls `{call}`.")


@record_call.case("the records are detached copies, which in-place operations cannot change")
def detached_copies(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, 0)
    for later, who in [(False, "The layer"), (True, "The model is frozen. After the layer, it")]:
        model.in_place, model.mix.in_place = later, not later
        model.requires_grad_(not later)
        for keywords in (0, 2):
            model.keywords = keywords
            args, kwargs, output = _oracle(model, x)
            record = _record(answer, model, model.mix, x)
            kept = zip([*record["args"], *record["kwargs"].values()], [*args, *kwargs.values()], strict=False)
            with otherwise(INPUT_OVERWRITTEN if any(matches(one, right + 1) for one, right in kept) else None):
                expect_close(record, _named(args, kwargs, output), given=f"{who} adds 1 to each input, in place.")
            expect_detached(record)

    model.keywords, model.in_place, model.relu.inplace = 0, False, True
    args, kwargs, output = _oracle(model, x)
    expect_close(
        _record(answer, model, model.mix, x),
        _named(args, kwargs, output),
        mistakes={OUTPUT_OVERWRITTEN: _named(args, kwargs, output.relu())},
        given="The layer is followed by `nn.ReLU(inplace=True)`.",
    )


@record_call.case("the layer may be the model itself, and its tensors may have any shape and dtype")
def whole_model(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, keywords=1)
    record = _record(answer, model, model, x)
    with otherwise(_miscount(record, (x,), {})):
        expect_close(record, _named((x,), {}, _oracle(model, x)[2].relu()))
    x = x[None]
    expect_close(_record(answer, model, model.mix, x), _named(*_oracle(model, x)))

    x = x.to(draw.device_for(torch.float64), torch.float64)
    model.to(x)
    expect_close(_record(answer, model, model.mix, x), _named(*_oracle(model, x)), given="The model is in float64.")


@record_call.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, keywords=1)
    model.register_parameter("frozen", nn.Parameter(draw.normal(), requires_grad=False))
    with expect_no_trace(model, x):
        expect_container(answer(model, model.mix, x), tuple)


@record_call.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = _problem(draw, keywords=1)
    expect_no_trace_after_error(model, x, lambda: answer(model, model.mix, x), "forward")
