"""Low-rank adapters around chosen layers."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_type,
    expect_unchanged,
    new_exercise,
    shares_memory,
)
from autograder.checking.mistakes import WRONG_DTYPE
from autograder.lessons import mistakes as shared
from autograder.lessons.language_model.common import TOLERANCE, gpt2, tokens
from autograder.lessons.language_model.stand_in import Conv1D
from autograder.lessons.mistakes import STARTS_DEAD

ADAPTER_NOT_IN_PLACE = Mistake(
    "adapter-not-in-place",
    "A layer that should have an adapter is still in its place.",
    "Making a `LoRA` does not put it into the model. Set it on the layer's parent, for each of the names.",
)
BASE_NOT_THE_LAYER = Mistake(
    "base-not-the-layer",
    "An adapter's `base` is not the layer that it replaced.",
    "Keep that layer itself, as a submodule. A copy doubles its memory, and loses a tie with another layer.",
)
SIZES_SWAPPED = Mistake(
    "adapter-sizes-swapped",
    "An adapter has the layer's inputs and outputs the wrong way round.",
    "The weight of an `nn.Linear` has the shape (outputs, inputs). That of a `Conv1D` has (inputs, outputs). "
    "Test for `nn.Linear`, because the stand-in's `Conv1D` is not the class from transformers.",
)
FACTORS_MISORDERED = Mistake(
    "adapter-factors-misordered",
    "You multiplied two matrices whose shapes do not fit.",
    "The input has its features on the last axis, so it stands on the left, and `A` and `B` are transposed.",
)
STORED_TRANSPOSED = Mistake(
    "adapter-transposed",
    "`A` and `B` are stored transposed.",
    "For both kinds of layer, `A` has the shape (rank, inputs) and `B` has (outputs, rank).",
)
ONE_KIND_OF_LAYER = Mistake(
    "one-kind-of-layer",
    "Your code reads a size that only one of the two kinds of layer has.",
    "A `Conv1D` has no `in_features`, and an `nn.Linear` has no `nx`. Both have a `weight`.",
)
B_NOT_ZERO = Mistake(
    "adapter-b-not-zero",
    "`B` does not start at zero.",
    "With zeros in `B` and random values in `A`, training starts from exactly the pretrained model.",
)
A_BADLY_DRAWN = Mistake(
    "adapter-a-spread",
    "The values of `A` do not have the spread that the exercise asks for.",
    "With a standard deviation near 1/√inputs, `A` keeps the size of its input, however wide the layer is.",
)
SCALE_WRONG = Mistake(
    "adapter-scale-wrong", "An adapter's `scale` is not `alpha / rank`.", "Divide with `/`, which keeps a fraction."
)
SCALE_NOT_APPLIED = Mistake(
    "adapter-scale-unused",
    "The adapter's correction is not multiplied by `scale`.",
    "The correction is `scale` times the product of `B` and `A`, wherever you use it.",
)
BASE_SCALED = Mistake(
    "adapter-scales-base", "`scale` also multiplies the output of `base`.", "It belongs to the correction alone."
)
CORRECTION_MISSING = Mistake(
    "adapter-adds-nothing",
    "The adapter gives the output of `base`, whatever `A` and `B` hold.",
    "Compute the correction in `forward`, from the present values, and add it.",
)
BASE_LEFT_OUT = Mistake(
    "adapter-without-base", "The adapter returns only its correction.", "Add the correction to the output of `base`."
)
BASE_BIAS_LOST = Mistake(
    "adapter-loses-bias", "The adapter leaves out the bias of `base`.", "Call `base`, and it adds its own bias."
)
GRADIENT_BLOCKED = Mistake(
    "adapter-blocks-gradient",
    "The adapter's output is right, but a gradient through it is not.",
    "Earlier adapters get their gradient through `base`, although it is frozen. Use no `no_grad`, `detach` or `.data`.",
)

add_lora = new_exercise(
    "add_lora",
    errors={
        FACTORS_MISORDERED: "shapes cannot be multiplied|Expected size for first two dimensions of batch2",
        ONE_KIND_OF_LAYER: r"has no attribute '(in_features|out_features|nx|nf)'",
        shared.DOTTED_ATTRIBUTE: r"has no attribute '\w+\.[\w.]+'|name can't contain \"\.\"",
    },
    hints=[
        "Read the two sizes from the shape of `base.weight`. Which comes first depends on whether `base` is an "
        "`nn.Linear`. Make `A` and `B` with the dtype and the device of that weight.",
        "The input has its features on the last axis. Multiply it by the transpose of `A`, and then by that of `B`.",
        "Freeze the model before you make the adapters: a new `nn.Parameter` trains. `get_submodule` and "
        "`set_submodule` take dotted names.",
    ],
)


class _Bounded(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).tanh()


def _sizes(layer: Any) -> tuple[int, int]:
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def _expect_parts(adapter: Any, layer: nn.Module, name: str, rank: int, alpha: float) -> None:
    expect(adapter is not layer, f"`{name}` is the layer that it was.", ADAPTER_NOT_IN_PLACE)
    for part in ("base", "A", "B", "scale"):
        expect(hasattr(adapter, part), f"The module at `{name}` has no attribute `{part}`.")
    expect(dict(adapter.named_children()).get("base") is layer, f"Look at `{name}.base`.", BASE_NOT_THE_LAYER)
    for part in ("A", "B"):
        value = expect_type(getattr(adapter, part), Tensor, f"`{name}.{part}`")
        expect(isinstance(value, nn.Parameter), f"`{name}.{part}` is a plain tensor.", shared.NOT_A_PARAMETER)
        expect(value.dtype == layer.weight.dtype, f"`{name}.{part}` is {value.dtype}, unlike its layer.", WRONG_DTYPE)
    (inputs, outputs), shapes = _sizes(layer), (tuple(adapter.A.shape), tuple(adapter.B.shape))
    slips = {((rank, outputs), (inputs, rank)): SIZES_SWAPPED, ((inputs, rank), (rank, outputs)): STORED_TRANSPOSED}
    seen = f"`{name}` has {inputs} inputs and {outputs} outputs. `A` and `B` have the shapes {shapes}."
    expect(shapes == ((rank, inputs), (outputs, rank)), seen, slips.get(shapes))
    expect(not adapter.B.any(), f"`{name}.B` holds values that are not 0.", B_NOT_ZERO)
    expect(adapter.A.any(), f"`{name}.A` is all zeros.", STARTS_DEAD)
    seen = f"`alpha` was {alpha} and `rank` was {rank}. `{name}.scale` is {adapter.scale}."
    expect(math.isclose(adapter.scale, alpha / rank, rel_tol=1e-5), seen, SCALE_WRONG)


def _adapted(answer: Answer, model: nn.Module, names: list[str], rank: int, alpha: float) -> list[Any]:
    layers, old = [model.get_submodule(name) for name in names], dict(model.named_parameters())
    others = {name: module for name, module in model.named_modules() if name not in names}
    with expect_unchanged(**old):
        answer(model, list(names), rank, alpha)
    for name, _ in model.named_children():
        expect("." not in name, f"The model now has a child with the name {name!r}.", shared.DOTTED_ATTRIBUTE)
    adapters: list[Any] = [model.get_submodule(name) for name in names]
    for adapter, layer, name in zip(adapters, layers, names, strict=True):
        _expect_parts(adapter, layer, name, rank, alpha)
    for name, module in others.items():
        expect(model.get_submodule(name) is module, f"`{name}` was replaced.", shared.OTHER_MODULE_CHANGED)
    wanted = {f"{name}.{part}" for name in names for part in "AB"}
    for name, parameter in model.named_parameters():
        if name in wanted:
            advice = "Freeze the model first, and make the adapters after that."
            expect(parameter.requires_grad, f"`{name}` is frozen.", shared.PARAMETER_FROZEN.because(advice))
        else:
            advice = "Only `A` and `B` train. Freeze the whole model, also the layers that get no adapter."
            expect(not parameter.requires_grad, f"`{name}` trains.", shared.STILL_REQUIRES_GRAD.because(advice))
    for (first, one), (second, other) in itertools.combinations(zip(names, adapters, strict=True), 2):
        is_shared = shares_memory(one.A, other.A) or shares_memory(one.B, other.B)
        expect(not is_shared, f"`{second}` uses a matrix of `{first}`.", shared.MEMORY_SHARED)
        expect(not one.A.equal(other.A), f"`{second}.A` equals `{first}.A`. Draw each one anew.")
    return adapters


def _expect_output(adapter: Any, draw: Draw, scale: float, *leading: int) -> None:
    with torch.no_grad():
        for matrix in (adapter.A, adapter.B):
            matrix.copy_(draw.normal(*matrix.shape))
    x = draw.normal(*leading, adapter.A.shape[1]).to(adapter.A).requires_grad_()
    plain, change = adapter.base(x), torch.einsum("or,ri,...i->...o", adapter.B, adapter.A, x)
    result, wanted = expect_type(adapter(x), Tensor, "the adapter's output"), plain + scale * change
    slips = {
        SCALE_NOT_APPLIED: plain + change,
        BASE_SCALED: scale * (plain + change),
        CORRECTION_MISSING: plain,
        BASE_LEFT_OUT: scale * change,
        BASE_BIAS_LOST: wanted - adapter.base(torch.zeros_like(x)),
    }
    given = "The check put random values into `A` and `B`."
    expect_close(result, wanted, "the adapter's output", mistakes=slips, tolerance=TOLERANCE, given=given)
    expect(result.requires_grad, "The output does not require a gradient.", GRADIENT_BLOCKED)
    leaves = {"the input": x, "`A`": adapter.A, "`B`": adapter.B}
    yours, right = (
        torch.autograd.grad(one.square().sum(), list(leaves.values()), materialize_grads=True)
        for one in (result, wanted)
    )
    for name, mine, theirs in zip(leaves, yours, right, strict=True):
        is_right = (mine - theirs).norm() <= TOLERANCE * theirs.norm()
        expect(is_right, f"The gradient of {name} is wrong.", GRADIENT_BLOCKED)


@add_lora.case("a `Conv1D` gets an adapter, which adds its scaled correction")
def one_layer(answer: Answer, draw: Draw) -> None:
    (adapter,) = _adapted(answer, gpt2(draw, 1), ["transformer.h.0.attn.c_attn"], 2, 5)
    _expect_output(adapter, draw, 2.5, 3, 5)


@add_lora.case("several layers and the tied `nn.Linear` head get adapters, and the logits stay the same")
def several_layers(answer: Answer, draw: Draw) -> None:
    model, ids = gpt2(draw), tokens(draw, 2, 4)
    first, second = (model.get_submodule(f"transformer.h.{number}.attn.c_proj") for number in range(2))
    second.weight = first.weight.requires_grad_(False)
    before, alpha = model(ids).logits, draw.number(0.5, 2.5)
    names = ["transformer.h.1.attn.c_proj", "lm_head", "transformer.h.0.attn.c_proj", "transformer.h.0.mlp.c_proj"]
    adapters = _adapted(answer, model, names, 3, alpha)
    for adapter, leading in zip(adapters, [(5,), (2, 5), (), (2, 1, 4)], strict=True):
        _expect_output(adapter, draw, alpha / 3, *leading)
        nn.init.zeros_(adapter.B)
    expect_close(model(ids).logits, before, "the logits while each `B` is zero", tolerance=TOLERANCE)


@add_lora.case("`A` is random, with a standard deviation near 1/√inputs")
def spread(answer: Answer, draw: Draw) -> None:
    for layer, rank in ((Conv1D(3, 1536), 4), (nn.Linear(32, 400), 32)):
        (adapter,) = _adapted(answer, draw.module(nn.Sequential(layer)), ["0"], rank, 4)
        inputs = adapter.A.shape[1]
        expect(not adapter.A[0].equal(adapter.A[1]), "Two rows of `A` are equal. Draw each value by itself.")
        found, wanted = adapter.A.std().item(), inputs**-0.5
        seen = f"With {inputs} inputs, the standard deviation of `A` is {found:.2g}; it should be near {wanted:.2g}."
        expect(0.45 < found / wanted < 2.2, seen, A_BADLY_DRAWN)


@add_lora.case("`A` and `B` get the dtype and the device of their layer, which may be of a subclass")
def follows_the_layer(answer: Answer, draw: Draw) -> None:
    drawn = []
    for _ in range(2):
        others = nn.ModuleDict({"A": nn.Linear(1, 1), "1": nn.Linear(1, 1)})
        model = nn.Sequential(others, _Bounded(3, 5).double(), nn.Linear(5, 1)).to(draw.device_for(torch.float64))
        drawn.append(_adapted(answer, model, ["2", "1"], 1, 2)[1])
    expect(not drawn[0].A.equal(drawn[1].A), "Two calls gave the same `A`. Draw each one anew.")
    _expect_output(drawn[0], draw, 2, 1)

    def call(device: torch.device) -> list[nn.Parameter]:
        model = nn.Sequential(nn.Linear(3, 5)).to(device)
        answer(model, ["0"], 2, 2)
        return list(model.parameters())

    expect_follows_device(call)
