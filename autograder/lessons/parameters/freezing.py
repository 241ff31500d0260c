"""Freezing a part of a model: its weights and its BatchNorm statistics."""

import torch
from torch import nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_unchanged, new_exercise
from autograder.checking.mistakes import INPUT_CHANGED, PARAMETER_REPLACED, REQUIRES_GRAD_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import NAME_WITH_DOTS, expect_no_result
from autograder.lessons.parameters.models import block, chain, train_on, trained

FLAG_ON_MODULE = Mistake(
    "flag-on-module",
    "You set `requires_grad` on a module, where it means nothing.",
    "That only makes a new attribute. Set the flag on each parameter, or call the module's method `requires_grad_`.",
)
FLAG_MISSPELT = Mistake(
    "flag-misspelt",
    "You set a misspelt flag on a parameter.",
    "Python makes a new attribute and gives no error. The flag is `requires_grad`.",
)
STILL_REQUIRES_GRAD = shared.STILL_REQUIRES_GRAD.because(
    "Every parameter inside every named module needs its flag switched off, at any depth. No mode does that for you."
)
STATISTICS_DRIFT = Mistake(
    "statistics-drift",
    "The backbone's BatchNorm statistics moved.",
    "They are buffers. BatchNorm updates them in each forward pass in training mode, whatever `requires_grad` says.",
)
EVAL_UNDONE = Mistake(
    "eval-undone",
    "A later `train()` undid your `eval()`.",
    "`train()` reaches every module below it, so the BatchNorm statistics move again. Call it first.",
)
REST_NOT_TRAINING = Mistake(
    "rest-not-training",
    "A module outside the backbone is in evaluation mode.",
    "Your function takes the place of `model.train()`. Dropout and BatchNorm outside the backbone need training mode.",
)
TOO_MUCH_FROZEN = Mistake(
    "too-much-frozen",
    "You froze a parameter that is outside the backbone.",
    "Freeze only what is inside the named modules. A name that starts with the same letters may be another module.",
)
REST_UNFROZEN = REQUIRES_GRAD_CHANGED.because(
    "A parameter outside the backbone may be frozen on purpose. Switch flags off in the backbone, and none on."
)
BACKBONE_CHANGED = INPUT_CHANGED.because("To freeze is to keep the values that training gave. Do not reset them.")

freeze_backbone = new_exercise(
    "freeze_backbone",
    errors=NAME_WITH_DOTS,
    hints=[
        "There are two switches. `requires_grad` stops the weights, and the mode stops the statistics.",
        "`train()` and `eval()` reach all the modules below, so the later call wins. Which must come last?",
        "`get_submodule` turns a dotted name into a module.",
    ],
)


def _model(draw: Draw) -> nn.Module:
    """The name `block1` is the start of one other name, and the end of another."""
    size = draw.integer(3, 4)
    norms = nn.BatchNorm1d(size), nn.Unflatten(1, (size, 1, 1, 1)), nn.BatchNorm3d(size, affine=False)
    inner = nn.Sequential(nn.Linear(2, size), *norms)
    inner.register_parameter("spare", nn.Parameter(torch.ones(())))
    neck = nn.Sequential(nn.Flatten(), inner, nn.Flatten(), nn.BatchNorm1d(size))
    head = chain(drop=nn.Dropout(0.1), block1=nn.Linear(size, 2))
    return trained(draw, chain(block1=block(1, 2), block10=block(2, 2), neck=neck, head=head))


def _inside(name: str, names: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in names)


def _given(names: list[str]) -> str:
    return f"The check called `freeze_backbone(model, {names})`."


def _expect_flags_off(model: nn.Module, names: list[str]) -> None:
    on_module = any("requires_grad" in vars(module) for module in model.modules())
    for name, parameter in model.named_parameters():
        if _inside(name, names):
            misspelt = any("grad" in attribute for attribute in vars(parameter))
            mistake = FLAG_ON_MODULE if on_module else FLAG_MISSPELT if misspelt else STILL_REQUIRES_GRAD
            expect(not parameter.requires_grad, f"{_given(names)} `{name}.requires_grad` is still True.", mistake)


def _record_modes(module: nn.Module) -> list[bool]:
    """Returns a list that receives each mode that the module is switched to."""
    modes: list[bool] = []

    def train(mode: bool = True) -> nn.Module:
        modes.append(mode)
        return type(module).train(module, mode)

    vars(module)["train"] = train
    return modes


def _expect_frozen(answer: Answer, draw: Draw, names: list[str], norm: str) -> None:
    """Trains for two short epochs, with an evaluation between them. `norm` is a BatchNorm of the backbone."""
    model = _model(draw)
    optimizer = optimizer_for(draw, model.parameters(), 0.1, weight_decay=0.1)
    frozen = {name: tensor for name, tensor in state_of(model).items() if _inside(name, names)}
    modes = _record_modes(model.get_submodule(norm))
    for _ in range(2):
        modes.clear()
        answer(model, list(names))
        _expect_flags_off(model, names)
        before = {name: tensor for name, tensor in state_of(model).items() if name in frozen}
        expect_close(
            before,
            frozen,
            "the backbone after the call",
            mistakes={BACKBONE_CHANGED: before},
            tolerance=0,
            given=_given(names),
        )
        train_on(model, optimizer, (draw.normal(4, 1, 3, 3) + 2, draw.normal(4, 2)))
        after = {name: tensor for name, tensor in state_of(model).items() if name in frozen}
        mistake = EVAL_UNDONE if False in modes and modes[-1] else STATISTICS_DRIFT
        given = f"{_given(names)} Then it trained for one step."
        for name, module in model.named_modules():
            if _inside(name, names) and module.training and getattr(module, "track_running_stats", False):
                given += f" `{name}`, a `{type(module).__name__}`, was in training mode."
        expect_close(after, frozen, "the backbone", mistakes={mistake: after}, tolerance=0, given=given)
        model.eval()


@freeze_backbone.case("training moves neither the weights nor the statistics of the backbone")
def freezes_a_block(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, ["block1"], "block1.1")


@freeze_backbone.case("it takes several names, at any depth, with BatchNorm of 1, 2 or 3 dimensions")
def freezes_nested_modules(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, draw.shuffled(["block10", "neck.1", "neck.3", "block10.0"]), "neck.1.1")


@freeze_backbone.case("the rest of the model is in training mode, and keeps its flags and its values")
def trains_the_rest(answer: Answer, draw: Draw) -> None:
    model = _model(draw).eval()
    for name in ("head.block1.bias", "block10.1.weight", "block10.1.bias"):
        model.get_parameter(name).requires_grad = False
    # In the later calls, what was the backbone is frozen, but it is not the backbone any more.
    for names in (draw.shuffled(["block1", "neck.1"]), ["neck.3"], []):
        outside = {name: (p, p.requires_grad) for name, p in model.named_parameters() if not _inside(name, names)}
        asleep = {name for name, module in model.named_modules() if not module.training}
        with expect_unchanged(model=model, names=(passed := list(names))):
            result = answer(model, passed)
        _expect_flags_off(model, names)
        for name, (parameter, trains) in outside.items():
            is_same = model.get_parameter(name) is parameter
            expect(is_same, f"`{name}` is not the object that it was.", PARAMETER_REPLACED)
            evidence = f"{_given(names)} `{name}.requires_grad` was {trains}, and now is not."
            expect(parameter.requires_grad == trains, evidence, TOO_MUCH_FROZEN if trains else REST_UNFROZEN)
        for name, module in model.named_modules():
            called, was = f"`{name}`" if name else "The model itself", "evaluation" if name in asleep else "training"
            evidence = f"{_given(names)} {called} was in {was} mode before the call, and is in evaluation mode now."
            expect(module.training or _inside(name, names), evidence, REST_NOT_TRAINING)
    expect_no_result(result)
