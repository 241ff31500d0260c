"""Building a module that registers its layers, a buffer and a tied weight."""

from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    fail,
    shares_memory,
)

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

tied_stack = Exercise(
    "TiedStack",
    errors={NO_SUPER_INIT: r"before Module\.__init__\(\) call"},
    hints=[
        'Start with `super().__init__()`. The table under "How things get into the tree" shows each kind of part.',
        "`nn.Linear(width, vocabulary)` has a weight of the same shape as the embedding's, so no transpose is needed.",
        "To tie, build both layers, and then assign the `weight` of one to the `weight` of the other.",
    ],
)


class _Built:
    """The learner's model, on the CPU, with the sizes that it was asked for."""

    def __init__(self, answer: Answer, draw: Draw) -> None:
        self.vocabulary, self.width, self.depth = draw.integer(6, 9), *draw.sizes(2, high=4)
        self.model = expect_type(answer(self.vocabulary, self.width, self.depth), nn.Module, "`TiedStack(...)`")
        self.given = f"The check built `TiedStack({self.vocabulary}, {self.width}, {self.depth})`."

    def part(self, name: str) -> Any:
        expect(hasattr(self.model, name), f"The model has no attribute `{name}`.")
        return getattr(self.model, name)


@tied_stack.case("the layers are separate and registered")
def registers_layers(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    container = built.part("layers")
    evidence = f"`layers` is a {type(container).__name__}, which is not a module."
    expect(not isinstance(container, list | tuple | dict), evidence, LAYERS_NOT_REGISTERED)
    expect_type(container, nn.Module, "`layers`")
    shapes: dict[str, tuple] = {f"{index}.weight": (built.width, built.width) for index in range(built.depth)}
    shapes |= {f"{index}.bias": (built.width,) for index in range(built.depth)}
    found = {name: tuple(tensor.shape) for name, tensor in container.state_dict().items()}
    expect_close(dict.fromkeys(found), dict.fromkeys(shapes), "`layers.state_dict()`", given=built.given)
    for name, shape in shapes.items():
        expect_close(found[name], shape, f"the shape of `layers.{name}`", given=built.given)
    count = len(list(container.children()))
    expect(count >= built.depth, f"{built.given} Different layers in `layers`: {count}.", ONE_LAYER_REPEATED)
    expect(len(list(container.parameters())) == len(shapes), "Some of the layers share a parameter.")


@tied_stack.case("`scale` is a saved buffer of ones")
def registers_a_buffer(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    scale = expect_type(built.part("scale"), Tensor, "`scale`")
    expect(not isinstance(scale, nn.Parameter), "`scale` is in `named_parameters()`.", BUFFER_IS_PARAMETER)
    expect("scale" in dict(built.model.named_buffers()), "`scale` is not in `named_buffers()`.", PLAIN_TENSOR)
    expect("scale" in built.model.state_dict(), "`scale` is a buffer, but it is not in `state_dict()`.")
    expect(not scale.requires_grad, "`scale` requires a gradient.")
    expect_close(scale.cpu(), torch.ones(built.width), "`scale`", given=built.given)


@tied_stack.case("`head.weight` and `embed.weight` are one parameter")
def ties_the_weights(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    embed = expect_type(built.part("embed"), nn.Embedding, "`embed`")
    head = expect_type(built.part("head"), nn.Linear, "`head`")
    expect(head.bias is None, "`head` has a bias; it should have none.")
    for name, layer in (("embed", embed), ("head", head)):
        shape = tuple(layer.weight.shape)
        expect_close(shape, (built.vocabulary, built.width), f"the shape of `{name}.weight`", given=built.given)
    if head.weight is not embed.weight:
        copied = TIED_BY_COPYING if torch.equal(head.weight, embed.weight) else NOT_TIED
        mistake = TIED_BY_MEMORY if shares_memory(head.weight, embed.weight) else copied
        fail("`model.head.weight is model.embed.weight` is False.", mistake)


def _by_hand(state: dict[str, Tensor], depth: int, tokens: Tensor) -> Tensor:
    hidden = state["embed.weight"][tokens] * state["scale"]
    for index in range(depth):
        hidden = (hidden @ state[f"layers.{index}.weight"].T + state[f"layers.{index}.bias"]).tanh()
    return hidden @ state["head.weight"].T


@tied_stack.case("the output follows the formula, and every parameter gets its gradient")
def computes_the_formula(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    model = draw.module(built.model)
    names = [f"layers.{index}.{kind}" for index in range(built.depth) for kind in ("weight", "bias")]
    state = model.state_dict(keep_vars=True)
    expect_close(
        dict.fromkeys(state), dict.fromkeys([*names, "embed.weight", "head.weight", "scale"]), "`state_dict()`"
    )
    for name, parameter in model.named_parameters():
        expect(parameter.requires_grad, f"`{name}` does not require a gradient.")
    for tensor in state.values():
        tensor.detach().copy_(draw.uniform(*tensor.shape, low=-0.9, high=0.9))
    tokens = draw.integers(2, 5, below=built.vocabulary)
    output, expected = model(tokens), _by_hand(state, built.depth, tokens)
    mistakes = {SCALE_UNUSED: lambda: _by_hand(state | {"scale": torch.ones_like(state["scale"])}, built.depth, tokens)}
    given = "The check gave new values to the weights and to `scale`."
    expect_close(output, expected, "the output", mistakes=mistakes, given=given)
    expect(output.requires_grad, "The output has no gradient.")

    parameters, weights = dict(model.named_parameters()), draw.uniform(*expected.shape)
    yours, right = (
        dict(zip(parameters, torch.autograd.grad(y, [*parameters.values()], weights, allow_unused=True), strict=True))
        for y in (output, expected)
    )
    expect_close(yours, right, "the gradients", tolerance=1e-3)


@tied_stack.case("it runs on the device that it is moved to")
def moves(answer: Answer, draw: Draw) -> None:
    built = _Built(answer, draw)
    tokens = draw.integers(3, below=built.vocabulary).cpu()
    expect_follows_device(lambda device: built.model.to(device)(tokens.to(device)))
