"""Adapters folded into the weights of their layers."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_same_modes, new_exercise
from autograder.checking.mistakes import REQUIRES_GRAD_CHANGED, WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared
from autograder.lessons.language_model.adapters import FACTORS_MISORDERED, SCALE_NOT_APPLIED
from autograder.lessons.language_model.common import TOLERANCE, Projection, gpt2
from autograder.lessons.language_model.stand_in import Conv1D, TinyGPT2
from autograder.lessons.oracles import state_of

_LAYOUTS = "`B @ A` has the shape (outputs, inputs), as the weight of an `nn.Linear` has. A `Conv1D` has the transpose."
ADAPTER_STAYS = Mistake(
    "adapter-stays",
    "An adapter is still in the model after the merge.",
    "Put its `base` in its place. If it stays, it adds its correction to a weight that already holds it.",
)
MERGED_TRANSPOSED = Mistake(
    "merged-transposed",
    "The correction was added the wrong way round.",
    f"{_LAYOUTS} For a square weight both fit, so ask whether the layer is an `nn.Linear`.",
)
NOTHING_MERGED = Mistake(
    "nothing-merged",
    "The adapter is gone, but its correction is not in the weight.",
    "All that the adapter had learnt is lost. `weight + change` makes a new tensor, which you must store.",
)
WEIGHT_OVERWRITTEN = Mistake(
    "weight-is-only-the-correction", "The correction has replaced the pretrained weight.", "Add it to the weight."
)
CORRECTION_SUBTRACTED = Mistake(
    "correction-subtracted", "The correction was subtracted from the weight.", "The adapter adds it, and so must you."
)
TIED_WEIGHT_CHANGED = Mistake(
    "merge-changes-tied-weight",
    "Merging into one layer also changed a layer that is tied to it.",
    "The two share one `Parameter`, but the adapter corrected only its `base`. Give that a new `nn.Parameter`. "
    "A write in place, or to `.data`, reaches both.",
)

merge_lora = new_exercise(
    "merge_lora",
    errors={
        shared.SHAPES_DO_NOT_BROADCAST.because(_LAYOUTS): "must match the size of tensor",
        WRITE_WAS_RECORDED.because(
            "The correction requires a gradient, so `+=` made the weight a computed result. Make a new `nn.Parameter`."
        ): "Cannot assign non-leaf Tensor",
        shared.NOT_A_PARAMETER: "cannot assign .* as parameter",
        shared.DOTTED_ATTRIBUTE: r"has no attribute '\w+\.[\w.]+'|name can't contain \"\.\"",
        FACTORS_MISORDERED.because(_LAYOUTS): "shapes cannot be multiplied",
    },
    hints=[
        "The correction is one matrix, made from `scale`, `B` and `A`. Its shape is that of an `nn.Linear`'s weight.",
        "Decide on the transpose by the class of `base`, not by the shape: some weights are square.",
        "Do not write into the old weight. Give `base` a new, frozen `nn.Parameter`, and a layer that shared the old "
        "one keeps it.",
    ],
)


_DTYPE_CHANGED = shared.DTYPE_CHANGED.because("A sum with a float32 tensor is float32. Convert it back.")


class LoRA(nn.Module):
    """An adapter after training."""

    def __init__(self, draw: Draw, base: Any, rank: int) -> None:
        super().__init__()
        inputs, outputs = (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)
        self.base, self.scale = base, draw.choice([0.25, 0.5, 1.5, 2.5]) + rank / 100
        self.A = nn.Parameter(0.3 * draw.normal(rank, inputs).to(base.weight))
        self.B = nn.Parameter(0.3 * draw.normal(outputs, rank).to(base.weight))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ (self.scale * self.B @ self.A).T


def with_adapters(draw: Draw, model: TinyGPT2, names: list[str]) -> TinyGPT2:
    model.requires_grad_(False)
    for name, rank in zip(names, itertools.cycle((2, 1, 3))):
        model.set_submodule(name, LoRA(draw, model.get_submodule(name), rank).train(model.training))
    return model


def _measured_weight(adapter: Any) -> Tensor:
    """Each row of an identity matrix reads out what one input adds to the outputs."""
    probes = torch.eye(adapter.A.shape[1]).to(adapter.A)
    responses = (adapter(probes) - adapter(0 * probes)).detach()
    return responses if isinstance(adapter.base, Conv1D) else responses.T


def _expect_layer(layer: Any, base: nn.Module, scale: float, name: str, old: Tensor, wanted: Tensor) -> None:
    expect(not isinstance(layer, LoRA), f"`{name}` is still a `LoRA`.", ADAPTER_STAYS)
    expect(layer is base, f"`{name}` should be the adapter's `base` itself, and not a copy or another module.")
    change = wanted - old
    slips = {
        MERGED_TRANSPOSED: lambda: old + change.T,
        SCALE_NOT_APPLIED: old + change / scale,
        NOTHING_MERGED: old,
        WEIGHT_OVERWRITTEN: change,
        CORRECTION_SUBTRACTED: old - change,
    }
    expect_close(layer.weight, wanted, f"`{name}.weight`", mistakes=slips, tolerance=TOLERANCE, start=old)
    if wanted.dtype == torch.float64:
        advice = shared.PRECISION_LOST.because("Merge in the weight's own dtype, or in a larger one.")
        error = (layer.weight - wanted).abs().max().item()
        expect(error < 1e-11, f"`{name}.weight` is float64, and is off by {error:.1g}.", advice)
    expect(layer.weight.is_leaf, f"Autograd treats `{name}.weight` as a computed result.", WRITE_WAS_RECORDED)


def _expect_merge(answer: Answer, draw: Draw, model: TinyGPT2, names: list[str]) -> None:
    before, bases = state_of(model), {name: model.get_submodule(name) for name in names}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with_adapters(draw, model, names)
    adapters: dict[str, Any] = {name: model.get_submodule(name) for name in names}
    wanted = {f"{name}.weight": _measured_weight(adapter) for name, adapter in adapters.items()}
    with expect_same_modes(model):
        answer(model, list(names))
    for name, _ in model.named_modules(remove_duplicate=False):
        expect(name not in model._modules or "." not in name, f"It made a child {name!r}.", shared.DOTTED_ATTRIBUTE)
    after = state_of(model)
    for merged, other in itertools.product(wanted, parameters):
        if merged != other and parameters[merged] is parameters[other] and {merged, other} <= set(after):
            is_dragged = after[other].equal(after[merged]) and not after[other].equal(before[other])
            expect(not is_dragged, f"`{other}` has changed together with `{merged}`.", TIED_WEIGHT_CHANGED)
    for name, adapter in adapters.items():
        key = f"{name}.weight"
        _expect_layer(model.get_submodule(name), bases[name], adapter.scale, name, before[key], wanted[key])
    expect_close(after, before | wanted, "the model's `state_dict()`", tolerance=TOLERANCE)
    for name, parameter in model.named_parameters():
        advice = "A new `nn.Parameter` trains, unless you pass `requires_grad=False`."
        expect(not parameter.requires_grad, f"`{name}` is no longer frozen.", REQUIRES_GRAD_CHANGED.because(advice))


@merge_lora.case("a square `Conv1D` gets its correction, and takes the adapter's place")
def square(answer: Answer, draw: Draw) -> None:
    _expect_merge(answer, draw, gpt2(draw, 1), ["transformer.h.0.attn.c_proj"])


@merge_lora.case("layers of both kinds and of any shape are merged, each with its own rank and scale")
def both_kinds(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw).train()
    model.set_submodule("transformer.h.1.attn.c_proj", draw.module(Projection(8, 8)))
    names = ["transformer.h.1.attn.c_proj", "transformer.h.0.attn.c_attn", "transformer.h.0.mlp.c_proj"]
    _expect_merge(answer, draw, model, names)


@merge_lora.case("merging into a tied layer does not reach the other one, also in float64")
def tied(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw).to(draw.device_for(torch.float64), torch.float64)
    pairs = [[f"transformer.h.{number}.mlp.{layer}" for number in range(2)] for layer in ("c_fc", "c_proj")]
    for first, second in pairs:
        model.get_submodule(second).weight = model.get_submodule(first).weight
    _expect_merge(answer, draw, model, ["lm_head", pairs[0][0], *pairs[1]])


@merge_lora.case("a weight in 16 bits keeps its dtype")
def sixteen_bits(answer: Answer, draw: Draw) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        names = ["transformer.h.0.attn.c_proj", "lm_head"]
        answer(model := with_adapters(draw, gpt2(draw, 1).to(dtype), names), names)
        for name, parameter in model.named_parameters():
            expect(parameter.dtype == dtype, f"`{name}` was {dtype}; now it is {parameter.dtype}.", _DTYPE_CHANGED)
