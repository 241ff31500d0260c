"""Hooks on every layer that find where NaN or infinity begins."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_no_hooks_left, fail
from autograder.checking.compare import describe
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks.exercise import error_named, hook_exercise
from autograder.lessons.hooks.mistakes import LEGACY_ERROR, LEGACY_HOOK, SHARED_NAME, WRONG_CONTAINER
from autograder.lessons.hooks.models import Tripwire, batch
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_same_flags,
    expect_same_gradients,
    used_legacy_hook,
)
from autograder.lessons.mistakes import ANOMALY_MODE, SHORT_NAMES

Function = Callable[[Tensor], Tensor]
Place = tuple[str, str] | None

LAST_NOT_FIRST = Mistake(
    "last-not-first",
    "You named the last layer that the bad value reached.",
    "A NaN spreads, so every later hook sees one too. Keep the first report, and let no other replace it.",
)
DEFINITION_ORDER = Mistake(
    "definition-order",
    "You named the first bad layer in the order of `named_modules()`.",
    "That is the order in which the layers were defined. The order in which they run is the order in which "
    "their hooks are called.",
)
NAN_MISSED = shared.NAN_MISSED.because(
    "One bad entry is enough, and every layer needs a hook. `named_modules()` reaches nested layers too. To test "
    "for children, make a list of `children()`: the generator itself always counts as true."
)
INFINITY_MISSED = shared.INFINITY_MISSED.because(
    "`isnan` is false for infinity, so use `isfinite`. One bad entry is enough. Look at every layer: a later one "
    "can hide the value."
)
BACKWARD_MISSED = Mistake(
    "backward-missed",
    "A gradient that is not finite was missed.",
    "A finite forward pass can still have a bad backward pass. Run one, and look at each layer's `grad_input`.",
)
BLAMED_THE_RECEIVER = Mistake(
    "blamed-the-receiver",
    "You named the layer that received the bad gradient, not the one that made it.",
    "A layer receives `grad_output` and computes `grad_input`.",
)
NO_INPUT_GRADIENT = Mistake(
    "no-input-gradient",
    "The gradient for the first layer's input was not looked at.",
    "Autograd computes it only if the input requires a gradient. Run the model on a detached `x` that does.",
)
BLAMED_THE_NEXT = Mistake(
    "blamed-the-next-layer",
    "You named the layer that received the bad value, not the one that made it.",
    "A forward hook gets the layer's inputs and then its output. Test the output.",
)
CALL_OVERWRITTEN = Mistake(
    "calls-share-a-record",
    "Your search goes wrong when a layer runs twice.",
    "A hook runs once for each call. If you keep one entry for each name, one call replaces the other, or takes its "
    "place in the order. Append to a list.",
)
CONTAINER_BLAMED = Mistake(
    "container-blamed",
    "You named a module that has children.",
    "Only a module with no children is a layer. `named_modules()` reaches the nested ones.",
)
NOT_A_NAME = Mistake(
    "not-a-dotted-name",
    "Your result does not hold the dotted name of a layer.",
    "A hook gets the module, not its name. Take the name from `named_modules()`, and bind it to the hook.",
)
ITEMS_SWAPPED = Mistake(
    "name-before-pass",
    "The two items of your result have changed places.",
    "The word for the pass comes first, and then the layer's name.",
)
WRONG_PASS = Mistake(
    "wrong-pass",
    "You found the right layer, but not the right word for the pass.",
    'A bad output gives "forward", and it comes first. Only after a finite forward pass can the word be "backward".',
)
FORWARD_LOST = Mistake(
    "backward-before-forward",
    "You reported the backward pass, although an output was already bad.",
    "A bad output spoils the gradients too, so a report from the forward pass comes first. Let nothing replace it.",
)
FALSE_ALARM = Mistake(
    "false-alarm",
    "You named a layer, although every output and every `grad_input` is finite.",
    "Test only those tensors. A parameter's gradient does not count, and neither does a report from an earlier call.",
)
PARAMETERS_NEEDED = Mistake(
    "parameter-gradients-asked-for",
    "Your backward pass fails when a parameter is frozen.",
    "The search needs no parameter's gradient. Ask only for that of the input: that pass goes through every layer.",
)
HIDDEN_GRADIENT = BACKWARD_MISSED.because(
    "An earlier layer can turn a bad gradient into a finite one, so the gradient for `x` does not show it. Look at "
    "each layer's `grad_input`, and at every entry of it."
)
LOSS_SCALED = BACKWARD_MISSED.because(
    "Start the backward pass from the output's sum. A mean makes every gradient smaller, so it can hide an overflow."
)
TOTAL_OVERFLOWED = shared.TOTAL_OVERFLOWED.because(
    "The values are large. A sum, a norm or `.float()` can overflow, and a threshold is no better. Call `isfinite` on "
    "the values themselves."
)
ROOT_MISSED = shared.ROOT_MISSED.because('A model with no children is a layer too, and its name is "".')

first_nonfinite_layer = hook_exercise(
    "first_nonfinite_layer",
    errors={
        **LEGACY_ERROR,
        GRADIENT_IS_NONE.because(
            "`grad_input` holds None if the layer's input needs no gradient. Run the model on a detached `x` that "
            "requires one."
        ): "'NoneType' object has no attribute 'is(finite|nan|inf)'|is(finite|nan|inf).*not NoneType",
        ANOMALY_MODE: "returned nan values in its",
    },
    hints=[
        "Give every module that has no children a forward hook and a full backward hook. Both need the module's name.",
        "Let each hook append to one list when it sees a value that is not finite. The first item is the answer.",
        "Run the model on `x.detach().requires_grad_()`. Ask `torch.autograd.grad` for the gradient of that tensor: "
        "the pass then goes through every layer, and no `.grad` changes.",
    ],
)


def _nan_output(x: Tensor) -> Tensor:
    return (-1 - x.abs()).sqrt()


def _infinite_output(x: Tensor) -> Tensor:
    return x + torch.inf  # Its gradient is finite, so the backward pass gives nothing away.


def _steep(x: Tensor, slope: float) -> Tensor:
    """The same values, with a gradient that is `slope` times as large."""
    return x.detach() + slope * (x - x.detach())


def _flipped(x: Tensor) -> Tensor:
    return -x.clamp(-0.5, 0.5)  # Changes the sign, and hides a bad value in both passes.


def _blocked(x: Tensor) -> Tensor:
    return torch.where(x > 1000, x, 0)  # Sends back 0, whatever arrives.


def _nan_gradient(x: Tensor) -> Tensor:
    return torch.where(x > 1000, (x - 1000).sqrt(), x)


def _infinite_gradient(x: Tensor) -> Tensor:
    return x + (x - x.detach()).sqrt()


class _Apply(nn.Module):
    """Applies a function to the entries at `place`, so that most values stay finite."""

    def __init__(self, function: Function, place: tuple[int | slice, ...] = (-1, -1)) -> None:
        super().__init__()
        self.function, self.place = function, place

    def forward(self, x: Tensor) -> Tensor:
        output = x.clone()
        output[self.place] = self.function(x[self.place])
        return output


class _InfiniteWeightGradient(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight.sqrt()


class _Route(nn.Module):
    """Runs its layers in the order of `names`, where a name may come twice."""

    def __init__(self, names: Sequence[str], layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.names = names
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        for name in self.names:
            x = self.get_submodule(name)(x)
        return x


class _Chain(_Route):
    """Its layers have drawn names, and they are defined in another order than they run in.

    The order of definition and that of the alphabet are chosen so that neither leads to the right layer.
    """

    def __init__(self, draw: Draw, faults: Mapping[int, Function], defined: Sequence[int] = (1, 3, 0, 4, 2, 5)) -> None:
        words = sorted(draw.shuffled(["ash", "birch", "cedar", "elm", "fir", "oak", "pine", "yew"])[:6])
        keys = [words[rank] for rank in (2, 1, 0, 5, 3, 4)]
        width = draw.size()
        layers = [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh().eval()]
        layers += [nn.Linear(width, width), Tripwire()]
        for place, function in faults.items():
            layers[place] = _Apply(function, (-1, -1) if draw.awkward else (slice(None), 0))
        unused = {"spare": nn.Linear(1, 1)} if draw.awkward else {}
        block = nn.ModuleDict({keys[place]: layers[place] for place in defined})
        super().__init__([f"block.{key}" for key in keys], {**unused, "block": block})
        self.width = width
        self.to(draw.device)


def _misnamed(model: nn.Module, result: tuple[str, ...], expected: Place) -> Mistake | None:
    """What the result shows by itself, whatever the model's fault is."""
    modules = dict(model.named_modules())
    if len(result) != 2 or not expected:
        return None
    if result[1] == expected[1]:
        return WRONG_PASS
    if result[0] in modules and result[1] in ("forward", "backward"):
        return ITEMS_SWAPPED
    if result[1] not in modules:
        return SHORT_NAMES if result[1] == expected[1].rpartition(".")[2] else NOT_A_NAME
    return CONTAINER_BLAMED if list(modules[result[1]].children()) else None


def _expect_result(
    answer: Answer,
    model: nn.Module,
    x: Tensor,
    expected: Place,
    given: str,
    mistakes: Mapping[Place, Mistake] | None = None,
    otherwise: Mistake | None = None,
) -> None:
    result = answer(model, x)
    if not (result is None or (isinstance(result, tuple) and all(isinstance(item, str) for item in result))):
        holds_module = isinstance(result, tuple) and any(isinstance(item, nn.Module) for item in result)
        fail(
            f"The result is {describe(result)}; it should be None or a tuple of two strings.",
            NOT_A_NAME if holds_module else WRONG_CONTAINER if isinstance(result, list | dict) else None,
        )
    if result != expected:
        mistake = (mistakes or {}).get(result) or (_misnamed(model, result, expected) if result else None) or otherwise
        if expected and expected[0] == "backward" and used_legacy_hook(model):
            mistake = LEGACY_HOOK
        fail(f"{given} The result is {result}; it should be {expected}.", mistake)


def _expect_place(
    answer: Answer, draw: Draw, model: _Chain, expected: Place, mistakes: Mapping[Place, Mistake], given: str
) -> None:
    given = f"The layers run in the order {', '.join(model.names)}. {given}"
    _expect_result(answer, model, batch(draw, model.width), expected, given, mistakes)


@first_nonfinite_layer.case("it names the layer whose output is the first to hold NaN")
def nan_forward(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {1: _nan_output, 4: _nan_output}, defined=(4, 2, 5, 1, 3, 0))
    names = model.names
    mistakes: dict[Place, Mistake] = {
        None: NAN_MISSED,
        ("forward", names[5]): LAST_NOT_FIRST,
        ("forward", names[4]): DEFINITION_ORDER,
        ("forward", names[0]): SHARED_NAME,
        **{("backward", name): FORWARD_LOST for name in names},
    }
    _expect_place(answer, draw, model, ("forward", names[1]), mistakes, "The second makes the first NaN.")


@first_nonfinite_layer.case("infinity counts, even if a later layer hides it")
def infinite_forward(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {2: _infinite_output})
    given = "The third makes infinity in one entry, and the Tanh after it turns that into 1."
    mistakes: dict[Place, Mistake] = {None: INFINITY_MISSED, ("forward", model.names[3]): BLAMED_THE_NEXT}
    _expect_place(answer, draw, model, ("forward", model.names[2]), mistakes, given)

    x, negative = batch(draw, model.width), _Apply(lambda x: x - torch.inf)
    nested = nn.Sequential(nn.Sequential(nn.Sequential(negative)), nn.Tanh())
    given = "Layer 0.0.0 makes minus infinity in one entry."
    _expect_result(answer, nested, x, ("forward", "0.0.0"), given, {None: INFINITY_MISSED})
    given = "The model is one layer, and it makes infinity."
    _expect_result(answer, negative, x, ("forward", ""), given, {None: ROOT_MISSED})


@first_nonfinite_layer.case("after a finite forward pass, it names the layer that makes the first bad gradient")
def bad_backward(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {4: _nan_gradient})
    places = [("backward", name) for name in model.names]
    mistakes: dict[Place, Mistake] = {
        None: BACKWARD_MISSED,
        places[0]: LAST_NOT_FIRST,
        places[1]: DEFINITION_ORDER,
        places[3]: BLAMED_THE_RECEIVER,
        places[5]: SHARED_NAME,
    }
    _expect_place(answer, draw, model, places[4], mistakes, "The fifth sends NaN back.")

    x = batch(draw, model.width)
    trials: list[tuple[Function, Function, str, Mistake]] = [
        (torch.clone, _infinite_gradient, "Layer 1 sends infinity back.", INFINITY_MISSED),
        (_blocked, _nan_gradient, "Layer 1 sends NaN back, and layer 0 turns that into 0.", HIDDEN_GRADIENT),
        (torch.clone, lambda x: _steep(_steep(x, 2), 2e38), "The gradient overflows in layer 1.", LOSS_SCALED),
    ]
    for first, second, given, missed in trials:
        layers = nn.Sequential(_Apply(first), _Apply(second))
        _expect_result(answer, layers, x, ("backward", "1"), given, {None: missed})


@first_nonfinite_layer.case("the first layer's gradient counts too, and a healthy model gives None")
def first_layer_or_none(answer: Answer, draw: Draw) -> None:
    x = batch(draw, draw.size())
    given = "Layer 0 sends NaN back, and `x` does not require a gradient."
    model = draw.module(nn.Sequential(_Apply(_nan_gradient), nn.Linear(x.shape[1], 1)))
    with error_named(NO_INPUT_GRADIENT, "does not require grad"):
        _expect_result(answer, model, x.clone(), ("backward", "0"), given, {None: NO_INPUT_GRADIENT})
    model.requires_grad_(False)
    with error_named(PARAMETERS_NEEDED, "require.? grad"):
        _expect_result(answer, model, x.clone(), ("backward", "0"), f"The model is frozen. {given}")

    model = draw.module(nn.Sequential(nn.Tanh(), _InfiniteWeightGradient()))
    given = "Every output and every `grad_input` is finite. The gradient of one weight is not."
    _expect_result(answer, model, x.clone(), None, given, otherwise=FALSE_ALARM)

    for dtype, huge in [(torch.float32, 3e38), (torch.float64, 1e308)]:
        model = nn.Sequential(_Apply(lambda x, huge=huge: _steep(x, huge) + huge, (slice(None),)))  # type: ignore[misc]
        given = f"The output and the gradient hold values of {huge}, which are finite in {dtype}."
        _expect_result(answer, model, x.to(draw.device_for(dtype), dtype), None, given, otherwise=TOTAL_OVERFLOWED)


@first_nonfinite_layer.case("each call of a layer that runs twice counts")
def reused_layer(answer: Answer, draw: Draw) -> None:
    def picky(function: Function) -> nn.Module:
        """Has its fault only for a negative input."""
        return _Apply(lambda x: function(x) if x < 0 else x)

    x = draw.uniform(*draw.sizes(2), low=1, high=2)
    # In the order of its pass: a bad call and then a good one; or a good call, another bad layer and a bad call.
    for stage, fault, trials in [
        ("forward", _infinite_output, [("twice tanh twice", -x), ("twice other flip twice", x)]),
        ("backward", _infinite_gradient, [("twice flip twice", x), ("twice flip other twice", -x)]),
    ]:
        layers = {"twice": picky(fault), "other": _Apply(fault), "tanh": nn.Tanh(), "flip": _Apply(_flipped)}
        # First with no reuse, so that reuse is the only thing that is new afterwards.
        model = _Route(["same", "bad"], {"same": nn.Identity(), "bad": layers["twice"]})
        given = f"The Identity `same` runs first. `bad` follows it, and makes infinity in the {stage} pass."
        _expect_result(answer, model, -x, (stage, "bad"), given, {("backward", "same"): BLAMED_THE_RECEIVER})
        for order, start in trials:
            names, first = order.split(), "other" if "other" in order else "twice"
            given = f"The layers run in the order {', '.join(names)}. "
            given += f"One call of `twice` makes infinity in the {stage} pass."
            given += " `other` does so earlier in that pass." if first == "other" else ""
            route = _Route(names, {name: layers[name] for name in names})
            _expect_result(answer, route, start.clone(), (stage, first), given, otherwise=CALL_OVERWRITTEN)


@first_nonfinite_layer.case("every `.grad` stays as it was")
def same_gradients(answer: Answer, draw: Draw) -> None:
    # An answer may return from another line when it has found something.
    x = batch(draw, draw.size())
    for function in (torch.clone, _nan_gradient, _nan_output):
        model = draw.module(nn.Sequential(nn.Linear(x.shape[1], 2), _Apply(function)))
        with expect_same_gradients(model, x):
            answer(model, x)


@first_nonfinite_layer.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model = _Chain(draw, {})
    x = batch(draw, model.width)
    with expect_no_trace(model, x, backward=True):
        result = answer(model, x)
    expect(result is None, f"Every value is finite. The result is {describe(result)}; it should be None.")
    for function in (_nan_output, _nan_gradient):
        layers = nn.Sequential(_Apply(function), nn.Tanh())
        with expect_same_flags(layers, x), expect_no_hooks_left(layers):
            answer(layers, x)


@first_nonfinite_layer.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    inputs, hidden = draw.sizes(2)
    # The last layer has its gradients before the backward pass fails.
    model = draw.module(nn.Sequential(nn.Linear(inputs, hidden), Tripwire(), nn.Linear(hidden, 1).eval()))
    x = batch(draw, inputs)
    expect_no_trace_after_error(model, x, lambda: answer(model, x), "forward", "backward")
