"""Freezing a part of a model: its weights and its BatchNorm statistics."""

from torch import nn
from torch.optim import SGD

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, expect_unchanged
from autograder.checking.mistakes import PARAMETER_REPLACED
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import NAME_WITH_DOTS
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

freeze_backbone = Exercise(
    "freeze_backbone",
    errors=NAME_WITH_DOTS,
    hints=[
        "There are two switches. `requires_grad` stops the weights, and the mode stops the statistics.",
        "`train()` and `eval()` reach all the modules below, so the later call wins. Which must come last?",
        "`get_submodule` turns a dotted name into a module.",
    ],
)


def _model(draw: Draw) -> nn.Module:
    inner = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Unflatten(1, (3, 1, 1, 1)), nn.BatchNorm3d(3))
    neck = nn.Sequential(nn.Flatten(), inner, nn.Flatten(), nn.BatchNorm1d(3))
    head = nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 2))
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
    optimizer = SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    frozen = {name: tensor for name, tensor in state_of(model).items() if _inside(name, names)}
    modes = _record_modes(model.get_submodule(norm))
    for _ in range(2):
        modes.clear()
        answer(model, list(names))
        _expect_flags_off(model, names)
        before = {name: tensor for name, tensor in state_of(model).items() if name in frozen}
        expect_close(before, frozen, "the backbone after the call", tolerance=0, given=_given(names))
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


@freeze_backbone.case("it takes several names, at any depth, with any kind of BatchNorm")
def freezes_nested_modules(answer: Answer, draw: Draw) -> None:
    _expect_frozen(answer, draw, draw.shuffled(["block10", "neck.1"]), "neck.1.1")


@freeze_backbone.case("the rest of the model is in training mode, and keeps its flags and its values")
def trains_the_rest(answer: Answer, draw: Draw) -> None:
    model, names = _model(draw).eval(), draw.shuffled(["block1", "neck.1"])
    model.get_parameter("head.1.bias").requires_grad = False
    outside = {name: p for name, p in model.named_parameters() if not _inside(name, names)}
    with expect_unchanged(model=model):
        answer(model, list(names))
    for name, parameter in outside.items():
        expect(model.get_parameter(name) is parameter, f"`{name}` is not the object that it was.", PARAMETER_REPLACED)
        if name == "head.1.bias":
            expect(not parameter.requires_grad, f"`{name}` was frozen before the call, and now is not.")
        else:
            expect(parameter.requires_grad, f"{_given(names)} `{name}.requires_grad` is now False.", TOO_MUCH_FROZEN)
    for name, module in model.named_modules():
        called = f"`{name}`" if name else "The model itself"
        evidence = f"{_given(names)} {called} was in evaluation mode before the call, and it is after it."
        expect(module.training or _inside(name, names), evidence, REST_NOT_TRAINING)
