"""Loading a checkpoint that does not quite fit, and saying what did not."""

from collections.abc import Callable, Mapping

from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    shares_memory,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import IN_PLACE_ON_LEAF, MEMORY_SHARED
from autograder.lessons.parameters.models import State, trained

NOTHING_LOADED = Mistake(
    "nothing-loaded",
    "Nothing was loaded.",
    "With `strict=False`, keys that still have their prefix are skipped with no error. Assigning to the keys of "
    "`state_dict()` loads nothing either.",
)
BUFFERS_MISSING = shared.BUFFERS_MISSING.because(
    "BatchNorm's running statistics are in `state_dict()` but not in `named_parameters()`."
)
PREFIX_REMOVED_INSIDE = Mistake(
    "prefix-removed-inside",
    "A key that has the prefix's text in its middle was not loaded.",
    "`str.replace` works anywhere in a string. Remove the prefix only from the start.",
)
LETTERS_STRIPPED = Mistake(
    "letters-stripped",
    "A key whose name starts with a letter of the prefix was not loaded.",
    '`lstrip` takes a set of letters, not a prefix: `"module.decoder".lstrip("module.")` is `"coder"`.',
)
PLAIN_KEYS_LOST = Mistake(
    "plain-keys-lost",
    "The keys that have no prefix were not loaded.",
    "Such a key is already a name in the model. Do not drop it, and do not cut letters from it.",
)
PROBLEMS_HIDDEN = Mistake(
    "problems-hidden",
    "Your report is empty, although the checkpoint does not fit.",
    "The caller will believe that the whole model was loaded.",
)
LISTS_SWAPPED = Mistake(
    "lists-swapped",
    "The missing and the unexpected keys are swapped.",
    "Missing keys are those that the model has and the checkpoint lacks.",
)
REPORTED_TWICE = Mistake(
    "reported-twice",
    "A key with the wrong shape is also reported as missing.",
    "`load_state_dict` lists every key that you did not give it, also those that you took out yourself.",
)
STRICT_LOAD = Mistake(
    "strict-load",
    "`load_state_dict` refused keys that do not match.",
    "By default it wants exactly the model's keys. `strict=False` lets it load a part.",
)
SHAPE_NOT_CHECKED = Mistake(
    "shape-not-checked",
    "An entry with the wrong shape reached `load_state_dict`.",
    "`strict=False` forgives keys, but not shapes. Compare the shapes first, and leave those entries out.",
)

load_checkpoint = Exercise(
    "load_checkpoint",
    errors=IN_PLACE_ON_LEAF
    | {STRICT_LOAD: r"(Missing|Unexpected) key\(s\) in state_dict", SHAPE_NOT_CHECKED: "size mismatch for"},
    hints=[
        "First make a new dict with the corrected keys. Strings have a method `removeprefix`.",
        "Compare that dict with `model.state_dict()`. The keys and the shapes give all three lists.",
        "Pass only the entries that fit to `load_state_dict`, and tell it not to be strict.",
    ],
)


def _model(draw: Draw, word: str = "module") -> nn.Module:
    inner = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    return trained(draw, nn.ModuleDict({"decoder": nn.Linear(3, 2), f"sub{word}": inner, "head": nn.Linear(2, 3)}))


def _prefixed(saved: State, prefix: str) -> State:
    return {prefix + name: tensor.clone() for name, tensor in saved.items()}


def _expect_loaded(
    answer: Answer,
    model: nn.Module,
    checkpoint: State,
    prefix: str,
    fitting: State,
    skips: Mapping[Mistake, Callable[[str], bool]] | None = None,
) -> dict[str, list]:
    """`fitting` is what must arrive, and `skips` the names that a mistake leaves out. Returns the sorted report."""
    before = state_of(model)
    result = answer(model, checkpoint, prefix)
    expect_type(result, dict)
    wrong = {m: before | {k: v for k, v in fitting.items() if not skipped(k)} for m, skipped in (skips or {}).items()}
    given = f"The prefix was `{prefix!r}`."
    expect_close(state_of(model), before | fitting, "the model", mistakes={NOTHING_LOADED: before} | wrong, given=given)
    return {key: sorted(expect_type(names, list, f"`{key}` in the result"), key=str) for key, names in result.items()}


def _report(missing: list[str], unexpected: list[str], wrong_shape: list[str]) -> dict[str, list[str]]:
    return {"missing": sorted(missing), "unexpected": sorted(unexpected), "wrong_shape": sorted(wrong_shape)}


_CLEAN = _report([], [], [])


@load_checkpoint.case("parameters and buffers are loaded, with a prefix or with an empty one")
def loads_everything(answer: Answer, draw: Draw) -> None:
    for prefix in (draw.choice(["net.", "backup.", "run7/"]), ""):
        model, saved = _model(draw), state_of(_model(draw))
        skips = {BUFFERS_MISSING: dict(model.named_buffers()).__contains__}
        expect_close(_expect_loaded(answer, model, _prefixed(saved, prefix), prefix, saved, skips), _CLEAN)


@load_checkpoint.case("the prefix is removed only from the start, and only from keys that have it")
def removes_only_the_prefix(answer: Answer, draw: Draw) -> None:
    word = draw.choice(["module", "model"])
    skips: dict[Mistake, Callable[[str], bool]] = {
        PREFIX_REMOVED_INSIDE: lambda name: name.startswith("sub"),
        LETTERS_STRIPPED: lambda name: name.startswith("decoder"),
    }
    for plain in ((), ("sub", "head")):
        model, saved = _model(draw, word), state_of(_model(draw, word))
        checkpoint = {name if name.startswith(plain) else f"{word}.{name}": t.clone() for name, t in saved.items()}
        if plain:
            skips[PLAIN_KEYS_LOST] = lambda name: not name.startswith("decoder")
        expect_close(_expect_loaded(answer, model, checkpoint, f"{word}.", saved, skips), _CLEAN)


@load_checkpoint.case("missing and unexpected keys are reported, and the rest is loaded")
def reports_keys(answer: Answer, draw: Draw) -> None:
    model, saved = _model(draw), state_of(_model(draw))
    missing, extra = ["head.weight", draw.choice(["head.bias", "decoder.bias"])], [f"fc{draw.integer(1, 9)}.weight"]
    fitting = {name: tensor for name, tensor in saved.items() if name not in missing}
    checkpoint = _prefixed(fitting | {extra[0]: draw.normal(3, 2)}, "backup.")
    expect_close(
        _expect_loaded(answer, model, checkpoint, "backup.", fitting),
        _report(missing, extra, []),
        mistakes={PROBLEMS_HIDDEN: _CLEAN, LISTS_SWAPPED: _report(extra, missing, [])},
    )


@load_checkpoint.case("an entry with the wrong shape is reported and not loaded")
def reports_shapes(answer: Answer, draw: Draw) -> None:
    model, saved = _model(draw), state_of(_model(draw))
    # One would broadcast, and one has the right number of values.
    misfits = {"head.bias": draw.normal(1), draw.choice(["head.weight", "submodule.0.weight"]): draw.normal(2, 3)}
    fitting = {name: tensor for name, tensor in saved.items() if name not in misfits}
    expect_close(
        _expect_loaded(answer, model, _prefixed(saved | misfits, "backup."), "backup.", fitting),
        _report([], [], list(misfits)),
        mistakes={PROBLEMS_HIDDEN: _CLEAN, REPORTED_TWICE: _report(list(misfits), [], list(misfits))},
    )


@load_checkpoint.case("the `Parameter` objects stay, and the checkpoint is left alone")
def copies_in_place(answer: Answer, draw: Draw) -> None:
    model, saved = _model(draw), state_of(_model(draw))
    checkpoint = _prefixed(saved, "backup.")
    with expect_unchanged(checkpoint=checkpoint), expect_same_parameters(model):
        _expect_loaded(answer, model, checkpoint, "backup.", saved)
    for name, tensor in model.state_dict().items():
        shared = shares_memory(tensor, checkpoint[f"backup.{name}"])
        expect(not shared, f"Training would now change `{name}` in the checkpoint too.", MEMORY_SHARED)
