"""A pre-hook and a forward hook that record one call of a layer."""

from typing import Any

from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect_close, expect_type, fail
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import OUTPUT_OVERWRITTEN
from autograder.lessons.hooks.models import Tripwire, batch, moved
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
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
    "You recorded an input as it was after the layer had changed it.",
    "Each input needs a `clone()`, and it must be made in a pre-hook. `detach()` alone shares the memory, and a "
    "forward hook runs too late.",
)

record_call = HookExercise(
    "record_call",
    hints=[
        "Use two hooks. One copies the inputs before the layer runs; the other copies the output after it.",
        "With `with_kwargs=True`, a pre-hook gets three arguments: the module, a tuple and a dict.",
        "Let both hooks write into one dict or list, and return nothing. Remove both handles, whatever happens.",
    ],
)


class _Mix(nn.Module):
    def __init__(self, in_place: bool) -> None:
        super().__init__()
        self.in_place = in_place
        self.tripwire = Tripwire()

    def forward(self, signal: Tensor, noise: Tensor) -> Tensor:
        return self.tripwire(signal.add_(noise) if self.in_place else signal + noise)


class _Mixer(nn.Module):
    """`keywords` is the number of inputs that `mix` gets by keyword."""

    def __init__(self, keywords: int, changes: str = "") -> None:
        super().__init__()
        self.keywords = keywords
        self.first = nn.Linear(3, 3, bias=False)
        self.mix = _Mix(in_place=changes == "input")
        self.relu = nn.ReLU(inplace=changes == "output").eval()

    def inputs(self, x: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        named = [("signal", self.first(x)), ("noise", 2 * x)]
        split = len(named) - self.keywords
        return tuple(value for _, value in named[:split]), dict(named[split:])

    def forward(self, x: Tensor) -> Tensor:
        args, kwargs = self.inputs(x)
        return self.relu(self.mix(*args, **kwargs))


def _oracle(model: _Mixer, x: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor], Tensor]:
    return *model.inputs(x), model.first(x) + 2 * x


def _record(answer: Answer, model: nn.Module, layer: nn.Module, x: Tensor) -> dict[str, Any]:
    result = expect_type(answer(model, layer, x.clone()), tuple)
    if len(result) != 3:
        fail(f"The result has {len(result)} items; it should have three: args, kwargs and output.")
    expect_type(result[0], tuple, "`args`, the first item of the result,")
    return _named(*moved(tuple(result), x.device))


def _named(args: object, kwargs: object, output: object) -> dict[str, Any]:
    return {"args": args, "kwargs": kwargs, "output": output}


@record_call.case("one call of the model gives the layer's inputs and its output")
def positional_inputs(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Mixer(keywords=0)), batch(draw)
    with expect_one_call(model, model.mix):
        record = _record(answer, model, model.mix, x)
    expect_close(record, _named(*_oracle(model, x)), given="The model calls `layer(signal, noise)`.")


@record_call.case("inputs that are passed by keyword are recorded too")
def keyword_inputs(answer: Answer, draw: Draw) -> None:
    for keywords, call in [(1, "layer(a, noise=b)"), (2, "layer(signal=a, noise=b)")]:
        model, x = draw.module(_Mixer(keywords)), batch(draw)
        args, kwargs, output = _oracle(model, x)
        expect_close(
            _record(answer, model, model.mix, x),
            _named(args, kwargs, output),
            mistakes={KEYWORDS_MISSED: _named(args, {}, output)},
            given=f"The model calls `{call}`.",
        )


@record_call.case("the records are detached copies, which in-place operations cannot change")
def detached_copies(answer: Answer, draw: Draw) -> None:
    x = batch(draw)
    for keywords in (0, 2):
        model = draw.module(_Mixer(keywords, changes="input"))
        args, kwargs, output = _oracle(model, x)
        late = _named(args, kwargs | {"signal": output}, output) if keywords else _named((output, args[1]), {}, output)
        record = _record(answer, model, model.mix, x)
        expect_close(
            record,
            _named(args, kwargs, output),
            mistakes={INPUT_OVERWRITTEN: late},
            given="The layer adds its second input to its first, in place.",
        )
        expect_detached(record)

    model = _Mixer(keywords=0, changes="output")
    args, kwargs, output = _oracle(model, x)
    expect_close(
        _record(answer, model, model.mix, x),
        _named(args, kwargs, output),
        mistakes={OUTPUT_OVERWRITTEN: _named(args, kwargs, output.relu())},
        given="The layer is followed by `nn.ReLU(inplace=True)`.",
    )


@record_call.case("the layer may be the model itself")
def whole_model(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Mixer(keywords=1)), batch(draw)
    expect_close(_record(answer, model, model, x), _named((x,), {}, _oracle(model, x)[2].relu()))


@record_call.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Mixer(keywords=1)), batch(draw)
    with expect_no_trace(model, x):
        expect_type(answer(model, model.mix, x), tuple)


@record_call.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x = draw.module(_Mixer(keywords=1)), batch(draw)
    expect_no_trace_after_error(model, x, lambda: answer(model, model.mix, x), "forward")
