"""Building a module that registers its layers, a buffer and a tied weight."""

from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    expect_unchanged,
    fail,
    new_exercise,
    shares_memory,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import NOT_A_PARAMETER

LAYERS_NOT_REGISTERED = Mistake(
    "layers-not-registered",
    "The model does not know about its layers.",
    "A module does not look inside a plain list. The layers run, but `parameters()`, `state_dict()`, `to()` and "
    "`eval()` miss them. Use a container that is itself a module.",
)
ONE_LAYER_REPEATED = Mistake(
    "one-layer-repeated",
    "`layers` holds the same layer several times.",
    "`[layer] * n` repeats one object. Call the constructor once for each layer.",
)
PLAIN_TENSOR = Mistake(
    "plain-tensor",
    "`scale` is a plain attribute, not a buffer.",
    "`state_dict()` does not save a plain tensor, and `to()` does not move it. Use `register_buffer`.",
)
BUFFER_IS_PARAMETER = Mistake(
    "buffer-is-parameter",
    "`scale` is a parameter, not a buffer.",
    "It shows up in `parameters()`, and `model.requires_grad_()` would start to train it. Use `register_buffer`.",
)
TIED_BY_COPYING = Mistake(
    "tied-by-copying",
    "The two weights are equal, but they are two parameters.",
    "They get different gradients, so they differ after the first step. A tie is one object under two names.",
)
TIED_BY_MEMORY = Mistake(
    "tied-by-memory",
    "The two weights share memory, but they are two parameters.",
    "Each gets a part of the gradient, and the optimizer updates the same values twice. Assign the `Parameter` "
    "itself, with no `.data` and no new `nn.Parameter`.",
)
NOT_TIED = Mistake(
    "not-tied",
    "The two weights are not tied.",
    "Each layer makes a `Parameter` of its own. A tie is one object under two names, so one of the two must go.",
)
SCALE_UNUSED = Mistake(
    "scale-unused",
    "`forward` does not use the values in `scale`.",
    "They start as ones, but a checkpoint can load others. Read the buffer in each forward pass.",
)
NO_SUPER_INIT = Mistake(
    "no-super-init",
    "`super().__init__()` has not run yet.",
    "It makes the dicts in which a module keeps its parts, so it must come first.",
)
BUILT_IN_FORWARD = Mistake(
    "built-in-forward",
    "`forward` builds new layers.",
    "An optimizer that is made before the call does not know them, and a layer that is built in each call forgets "
    "what it learnt. Build every layer in `__init__`.",
)
TIE_IS_PLAIN = NOT_A_PARAMETER.because(
    "`.T`, `.data` and `.clone()` give plain tensors. The shapes already fit, so assign the `Parameter` itself."
)
SCALE_NOT_SAVED = Mistake(
    "scale-not-saved",
    "`scale` is a buffer that is not saved.",
    "`persistent=False` keeps a buffer out of `state_dict()`.",
)
LAYER_DIFFERS = Mistake(
    "layer-differs",
    "A part of the model is not built as the table says.",
    "Give each layer the arguments in the table, and no others. Options such as `bias` and `padding_idx` change "
    "what trains.",
)
EXTRA_TENSORS = Mistake(
    "extra-tensors",
    "The model has a parameter or a buffer that the table does not list.",
    "Each layer, `nn.Parameter` or buffer that you assign to an attribute is registered, also under a second name.",
)
PARAMETER_FROZEN = shared.PARAMETER_FROZEN.because(
    "A tied weight is one object, so freezing it in one layer freezes it in both."
)

tied_stack = new_exercise(
    "TiedStack",
    errors={NO_SUPER_INIT: r"before Module\.__init__\(\) call", TIE_IS_PLAIN: "cannot assign .* as parameter 'weight'"},
    hints=[
        'Start with `super().__init__()`. The table under "How things get into the tree" shows each kind of part.',
        "`nn.Linear(width, vocabulary)` has a weight of the same shape as the embedding's, so no transpose is needed.",
        "To tie, build both layers, and then assign the `weight` of one to the `weight` of the other.",
    ],
)


class _Built:
    """The learner's model, on the CPU, with the sizes that it was asked for."""

    def __init__(self, answer: Answer, draw: Draw, depth: int | None = None) -> None:
        self.vocabulary, self.width, self.depth = draw.integer(7, 9), *draw.sizes(2, high=4)
        self.depth = self.depth if depth is None else depth
        self.model = expect_type(answer(self.vocabulary, self.width, self.depth), nn.Module, "`TiedStack(...)`")
        self.given = f"The check built `TiedStack({self.vocabulary}, {self.width}, {self.depth})`."

    def part(self, name: str) -> Any:
        with otherwise(self.built_late):
            expect(hasattr(self.model, name), f"The model has no attribute `{name}`.")
        return getattr(self.model, name)

    def built_late(self) -> Mistake | None:
        made: list[object] = []
        with register_module_parameter_registration_hook(lambda *new: made.append(new)), suppress(Exception):
            self.model.cpu()(torch.zeros(2, 3, dtype=torch.long))
        return BUILT_IN_FORWARD if made else None


@tied_stack.case("the layers are separate and registered")
def registers_layers(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    container = built.part("layers")
    evidence = f"`layers` is a {type(container).__name__}, which is not a module."
    if isinstance(container, Sized) and not len(container) and (late := built.built_late()):
        fail(f"{built.given} `layers` was empty.", late)
    expect(not isinstance(container, list | tuple | dict), evidence, LAYERS_NOT_REGISTERED)
    expect_type(container, nn.Module, "`layers`")
    shapes: dict[str, tuple] = {f"{index}.weight": (built.width, built.width) for index in range(built.depth)}
    shapes |= {f"{index}.bias": (built.width,) for index in range(built.depth)}
    found = {name: tuple(tensor.shape) for name, tensor in container.state_dict().items()}
    with otherwise(lambda: LAYER_DIFFERS):
        expect_close(dict.fromkeys(found), dict.fromkeys(shapes), "`layers.state_dict()`", given=built.given)
        for name, shape in shapes.items():
            expect_close(found[name], shape, f"the shape of `layers.{name}`", given=built.given)
    count = len(list(container.children()))
    expect(count >= built.depth, f"{built.given} Different layers in `layers`: {count}.", ONE_LAYER_REPEATED)
    expect(len(list(container.parameters())) == len(shapes), "Some of the layers share a parameter.", LAYER_DIFFERS)


@tied_stack.case("`scale` is a saved buffer of ones")
def registers_a_buffer(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    scale = expect_type(built.part("scale"), Tensor, "`scale`")
    expect(not isinstance(scale, nn.Parameter), "`scale` is in `named_parameters()`.", BUFFER_IS_PARAMETER)
    expect("scale" in dict(built.model.named_buffers()), "`scale` is not in `named_buffers()`.", PLAIN_TENSOR)
    expect(
        "scale" in built.model.state_dict(), "`scale` is a buffer, but it is not in `state_dict()`.", SCALE_NOT_SAVED
    )
    expect(not scale.requires_grad, "`scale` requires a gradient.", LAYER_DIFFERS)
    with otherwise(lambda: LAYER_DIFFERS):
        expect_close(scale.cpu(), torch.ones(built.width), "`scale`", given=built.given)


@tied_stack.case("`head.weight` and `embed.weight` are one parameter")
def ties_the_weights(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    embed = expect_type(built.part("embed"), nn.Embedding, "`embed`")
    head = expect_type(built.part("head"), nn.Linear, "`head`")
    expect(head.bias is None, "`head` has a bias; it should have none.", LAYER_DIFFERS)
    for option in ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse"):
        value = getattr(embed, option)
        expect(value is None or value is False, f"`embed` was built with `{option}={value}`.", LAYER_DIFFERS)
    for name, layer in (("embed", embed), ("head", head)):
        shape = tuple(layer.weight.shape)
        with otherwise(lambda: LAYER_DIFFERS):
            expect_close(shape, (built.vocabulary, built.width), f"the shape of `{name}.weight`", given=built.given)
    sizes = head.in_features, head.out_features
    expect(
        sizes == (built.width, built.vocabulary),
        f"{built.given} `head` was built as `nn.Linear{sizes}`.",
        LAYER_DIFFERS,
    )
    if head.weight is not embed.weight:
        copied = TIED_BY_COPYING if torch.equal(head.weight, embed.weight) else NOT_TIED
        mistake = TIED_BY_MEMORY if shares_memory(head.weight, embed.weight) else copied
        fail("`model.head.weight is model.embed.weight` is False.", mistake)


def _by_hand(state: dict[str, Tensor], depth: int, tokens: Tensor) -> Tensor:
    hidden = state["embed.weight"][tokens] * state["scale"]
    for index in range(depth):
        hidden = (hidden @ state[f"layers.{index}.weight"].T + state[f"layers.{index}.bias"]).tanh()
    return hidden @ state["head.weight"].T


def _expect_formula(built: _Built, draw: Draw, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the model new values, and returns its output and the right one."""
    model = draw.module(built.model)
    names = [f"layers.{index}.{kind}" for index in range(built.depth) for kind in ("weight", "bias")]
    names += ["embed.weight", "head.weight", "scale"]
    state = model.state_dict(keep_vars=True)
    found = state | dict(model.named_buffers())
    with otherwise(lambda: EXTRA_TENSORS if found.keys() > set(names) else None):
        expect_close(dict.fromkeys(found), dict.fromkeys(names), "the model's tensors", given=built.given)
        expect_close(dict.fromkeys(state), dict.fromkeys(names), "`state_dict()`", given=built.given)
    for name, parameter in model.named_parameters():
        expect(parameter.requires_grad, f"`{name}` does not require a gradient.", PARAMETER_FROZEN)
    for name in names:
        state[name].detach().copy_(draw.uniform(*state[name].shape, low=-0.9, high=0.9))
    expected = _by_hand(state, built.depth, tokens)
    mistakes = {SCALE_UNUSED: lambda: _by_hand(state | {"scale": torch.ones_like(state["scale"])}, built.depth, tokens)}
    given = f"{built.given} It gave new values to the weights and to `scale`. `tokens` had shape {tuple(tokens.shape)}."
    with otherwise(built.built_late), expect_unchanged(tokens=tokens, scale=state["scale"]):
        expect_close(output := model(tokens), expected, "the output", mistakes=mistakes, given=given)
    return output, expected


@tied_stack.case("the output follows the formula, and every parameter gets its gradient")
def computes_the_formula(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    rows, columns = draw.size(), draw.size(5, 6)
    tokens = draw.laid_out(draw.labels(rows * columns, below=built.vocabulary).view(rows, columns))
    output, expected = _expect_formula(built, draw, tokens)
    expect(output.requires_grad, "The output has no gradient.", GRAPH_CUT)

    # Sorted, so that the message does not depend on the order in which the layers were built.
    named = dict(built.model.named_parameters(remove_duplicate=False))
    parameters, weights = {name: named[name] for name in sorted(named)}, draw.uniform(*expected.shape)
    yours, right = (
        dict(zip(parameters, torch.autograd.grad(y, [*parameters.values()], weights, allow_unused=True), strict=True))
        for y in (output, expected)
    )
    expect_close(yours, right, "the gradients", tolerance=1e-3)


@tied_stack.case("it works for any `depth`, and for tokens of any shape")
def takes_any_size(answer: Answer, draw: Draw) -> None:
    # With 11 layers, "10" sorts before "2".
    for depth, shape in ((0, ()), (11, (1, 2, 1))):
        built = _Built(answer, draw, depth)
        built.model.train(depth == 0)
        _expect_formula(built, draw, draw.integers(*shape, below=built.vocabulary))


@tied_stack.case("it runs on the device that it is moved to")
def moves(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    tokens = draw.integers(3, below=built.vocabulary).cpu()
    expect_follows_device(lambda device: built.model.to(device)(tokens.to(device)))
