"""portable_state: a state dict with the names of the plain model, whatever it is wrapped in."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_type,
    expect_unchanged,
    new_exercise,
)
from autograder.lessons.awkward import network
from autograder.lessons.oracles import state_of
from autograder.lessons.scale.simulation import OnTheCpu, on_ranks, wrapped

DDP_NAME_KEPT = Mistake(
    "ddp-name-kept",
    "A key still has the `module.` that DDP added.",
    "DDP may be the outer wrapper or the inner one, so its part of the name is not always at the start.",
)
COMPILED_NAME_KEPT = Mistake(
    "compiled-name-kept",
    "A key still has the `_orig_mod.` that `torch.compile` added.",
    "A compiled module may be anywhere: inside DDP, around it, or deep in the model. So that part of the name is not "
    "always at the start.",
)
OWN_NAME_LOST = Mistake(
    "own-module-name-lost",
    "A key has lost a `module.` that belongs to the model's own names.",
    "A layer may be called `module` or `attention_module`. Neither the text of a key nor `hasattr` can tell it from "
    "DDP's child. `isinstance` can.",
)
DOT_LEFT = Mistake(
    "wrapper-dot-left",
    "A key has a dot too many.",
    "Remove the dot after a wrapper's name together with that name.",
)
UNWRAPPED = Mistake(
    "wrapper-removed",
    "Your function changed the model that it was given.",
    "Training goes on after a checkpoint, and needs its wrappers. Change the keys, not the modules.",
)
UNSAVED_BUFFER = Mistake(
    "unsaved-buffer-included",
    "Your result has a buffer that `state_dict()` leaves out.",
    "`named_buffers()` also lists those with `persistent=False`, and `named_parameters()` gives a tied weight only "
    "one of its names. Start from `state_dict()`.",
)

portable_state = new_exercise(
    "portable_state",
    [
        "Start from `model.state_dict()`. Each wrapper adds one part to the keys: the name of its only child.",
        "`_orig_mod` is never one of the model's own names, so it can go wherever it stands. `module` may be one.",
        "Go down through the outer wrappers while the module is a `DistributedDataParallel` or has an `_orig_mod`. "
        "Take the state of what is left, and remove every `_orig_mod.` from its keys.",
    ],
    kind=OnTheCpu,
)


def _compiled(module: nn.Module) -> Any:
    return torch.compile(module, backend="eager")


def _inside(model: Any) -> nn.Module:
    """Compiles the model's children, and a child of one of them."""
    model.body[0] = _compiled(model.body[0])
    for name, child in list(model.named_children()):
        setattr(model, name, _compiled(child))
    return model


_WRAPPINGS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "model": lambda model: model,
    "DDP(model)": wrapped,
    "torch.compile(model)": _compiled,
    "DDP(torch.compile(model))": lambda model: wrapped(_compiled(model)),
    "torch.compile(DDP(model))": lambda model: _compiled(wrapped(model)),
    "a model with compiled layers": _inside,
    "DDP around a compiled model with compiled layers": lambda model: wrapped(_compiled(_inside(model))),
    "a compiled DDP around a model with compiled layers": lambda model: _compiled(wrapped(_inside(model))),
}


def _mistake(wrong: str, missing: list[str]) -> Mistake | None:
    """What turned one of the `missing` keys into `wrong`."""
    if "_orig_mod." in wrong:
        return COMPILED_NAME_KEPT
    if wrong.startswith(".") or ".." in wrong:
        return DOT_LEFT
    if any(f"module.{key}" == wrong for key in missing):
        return DDP_NAME_KEPT
    longer = [key for key in missing if len(key) > len(wrong)]
    return OWN_NAME_LOST if wrong.replace("module.", "") in [key.replace("module.", "") for key in longer] else None


def _check(answer: Answer, build: Callable[[], nn.Module], *wrappings: str) -> None:
    def work(rank: int) -> None:
        for label in wrappings:
            plain = build()
            for layer in list(plain.children())[-1:] if len(plain._modules) > 1 else ():
                plain.second_name = layer
            plain.register_buffer("not_saved", torch.ones(1), persistent=False)
            expected, model = state_of(plain), _WRAPPINGS[label](plain)
            before = list(model.named_modules())
            with expect_unchanged(weights=[*model.parameters(), *model.buffers()]), expect_same_modes(model):
                result = expect_type(answer(model), Mapping)  # type: ignore[type-abstract]
            given = f"The argument is {label}."
            expect(list(model.named_modules()) == before, f"{given} It now has other submodules.", UNWRAPPED)
            missing = [key for key in expected if key not in result]
            expect("not_saved" not in result, f"{given} Your result has the key 'not_saved'.", UNSAVED_BUFFER)
            for key in result:
                evidence = f"{given} Your result has the key {key!r}, which the plain model does not have."
                expect(key in expected, evidence, _mistake(str(key), missing))
            expect_close(result, expected, given=given, tolerance=0)

    on_ranks(1, work)


def _named_like_a_wrapper(draw: Draw) -> nn.Module:
    model = network(draw, 2, 3, without=["tied", "batch_norm"])
    model.module, model.body.attention_module = nn.Linear(1, 2), nn.ModuleDict({"module": nn.Linear(2, 1)})
    return model


@portable_state.case("a plain model, one in DDP and a compiled one give the same keys")
def one_wrapper(answer: Answer, draw: Draw) -> None:
    _check(answer, lambda: network(draw, 2, 3), "model", "DDP(model)", "torch.compile(model)")


@portable_state.case("the two wrappers may come in either order, and buffers and tied weights are kept")
def both_wrappers(answer: Answer, draw: Draw) -> None:
    _check(answer, lambda: network(draw, 2, 3), "DDP(torch.compile(model))", "torch.compile(DDP(model))")


@portable_state.case("layers inside the model may be compiled")
def compiled_layers(answer: Answer, draw: Draw) -> None:
    _check(answer, lambda: network(draw, 2, 3), *list(_WRAPPINGS)[-3:])


@portable_state.case("the model's own layers may be called `module`")
def own_names(answer: Answer, draw: Draw) -> None:
    _check(answer, lambda: _named_like_a_wrapper(draw), *list(_WRAPPINGS)[:6])
    _check(answer, lambda: nn.ModuleDict({"module": nn.Linear(1, 2)}), *list(_WRAPPINGS)[:3])
