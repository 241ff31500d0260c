"""Loading a checkpoint that does not quite fit, and saying what did not."""

from collections.abc import Callable, Mapping

from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    matches,
    new_exercise,
    shares_memory,
)
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import INPUT_CHANGED, SCALAR_SLICED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import MEMORY_SHARED
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import IN_PLACE_ON_LEAF, KEYS_REFUSED, SECOND_NAME_FAILS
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
SHAPE_NOT_CHECKED = Mistake(
    "shape-not-checked",
    "An entry with the wrong shape reached `load_state_dict`.",
    "`strict=False` forgives keys, but not shapes. Compare the shapes first, and leave those entries out.",
)
TIE_MISHANDLED = SECOND_NAME_FAILS.because(
    "`state_dict()` has a tied weight under both names, and `named_parameters()` under one. If you load an old copy "
    "under one name, it overwrites what you loaded under the other."
)
PREFIX_NOT_FOUND = NOTHING_LOADED.because(
    "`prefix` can be any text, not only one word and a dot. Remove it from each key that starts with it, whatever "
    "the other keys are, and load what fits even if some keys do not."
)
PREFIX_KEPT = Mistake(
    "prefix-kept",
    "A key that starts with the prefix kept it.",
    "Decide for each key by itself. It loses the prefix whatever the other keys and the model's names are.",
)
NOT_LISTS = Mistake(
    "not-lists",
    "Your report holds something that is not a list.",
    "Each of the three values is a list of names. `list(...)` makes one from a set or from a dict's keys.",
)
PREFIX_IN_REPORT = Mistake(
    "prefix-in-report",
    "A name in your report still has the prefix.",
    "Report the corrected names, not the keys of `checkpoint`.",
)
COUNTER_NOT_REPORTED = Mistake(
    "counter-not-reported",
    "A missing `num_batches_tracked` is not in your report.",
    "BatchNorm accepts old checkpoints that lack it, so `missing_keys` can leave it out. Compare the keys yourself.",
)
MISFIT_LOADED = Mistake(
    "misfit-loaded",
    "An entry with the wrong shape was loaded.",
    "`copy_` broadcasts, and `load_state_dict` takes the shape (1,) for (). Load only if the two shapes are equal. "
    "An equal number of values is not enough.",
)
TOO_MUCH_REMOVED = Mistake(
    "too-much-removed",
    "A key that starts like the prefix lost too much of its name.",
    "Remove exactly `prefix`, and only once. In a regular expression, a dot stands for any character.",
)
DTYPE_REFUSED = Mistake(
    "dtype-refused",
    "An entry with another dtype was not loaded.",
    "Only the name and the shape must match. Copying into the model's tensor converts the values.",
)
UNSAVED_BUFFER_REPORTED = Mistake(
    "unsaved-buffer-reported",
    "Your report has a buffer that is not in `state_dict()`.",
    "A buffer that was registered with `persistent=False` is never saved, so it cannot be missing.",
)

load_checkpoint = new_exercise(
    "load_checkpoint",
    errors=IN_PLACE_ON_LEAF
    | KEYS_REFUSED
    | {SHAPE_NOT_CHECKED: "size mismatch for", SCALAR_SLICED: "cannot be applied to a 0-dim tensor"},
    hints=[
        "First make a new dict with the corrected keys. Strings have a method `removeprefix`.",
        "Compare that dict with `model.state_dict()`. The keys and the shapes give all three lists.",
        "Pass only the entries that fit to `load_state_dict`, and tell it not to be strict.",
    ],
)


def _model(draw: Draw, word: str = "module") -> nn.Module:
    a, b = draw.sizes(2, high=4)
    inner = nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b))
    return trained(draw, nn.ModuleDict({"decoder": nn.Linear(b, a), f"sub{word}": inner, "head": nn.Linear(a, b)}))


def _saved(draw: Draw, model: nn.Module) -> State:
    """Other values for every tensor of the model."""
    return {name: draw.laid_out(tensor + draw.integer(1, 9)) for name, tensor in model.state_dict().items()}


def _prefixed(saved: State, prefix: str) -> State:
    return {prefix + name: tensor.clone() for name, tensor in saved.items()}


def _expect_loaded(
    answer: Answer,
    model: nn.Module,
    checkpoint: State,
    prefix: str,
    fitting: State,
    skips: Mapping[Mistake, Callable[[str], bool]] | None = None,
    about: str = "",
    nothing: Mistake = NOTHING_LOADED,
) -> dict[str, list]:
    """`fitting` is what must arrive, and `skips` the names that a mistake leaves out. Returns the sorted report."""
    before, keys = state_of(model), list(checkpoint)
    result = expect_type(answer(model, checkpoint, prefix), dict)
    expect(list(checkpoint) == keys, "`checkpoint` has other keys after the call.", INPUT_CHANGED)
    after, given = state_of(model), f"The prefix was `{prefix!r}`. {about}".strip()
    for name in before:
        if name not in fitting and prefix + name in keys:
            evidence = f"`{name}` has another shape in the checkpoint, but it changed in the model."
            expect(matches(after.get(name), before[name], 0), evidence, MISFIT_LOADED)
    wrong = {m: before | {k: v for k, v in fitting.items() if not skipped(k)} for m, skipped in (skips or {}).items()}
    mistakes = {nothing: before} | wrong
    expect_close(after, before | fitting, "the model", mistakes=mistakes, given=given, start=before)
    for key, names in result.items():
        expect(isinstance(names, list), f"`{key}` in the result is {describe(names)}.", NOT_LISTS)
    return {key: sorted(names, key=str) for key, names in result.items()}


def _report(missing: list[str], unexpected: list[str], wrong_shape: list[str]) -> dict[str, list[str]]:
    return {"missing": sorted(missing), "unexpected": sorted(unexpected), "wrong_shape": sorted(wrong_shape)}


_CLEAN = _report([], [], [])


@load_checkpoint.case("parameters and buffers are loaded, with a prefix or with an empty one")
def loads_everything(answer: Answer, draw: Draw) -> None:
    for prefix in (draw.choice(["net.", "backup.", "run7."]), ""):
        saved = _saved(draw, model := _model(draw))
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
        saved = _saved(draw, model := _model(draw, word))
        checkpoint = {name if name.startswith(plain) else f"{word}.{name}": t.clone() for name, t in saved.items()}
        if plain:
            skips[PREFIX_KEPT] = skips.pop(LETTERS_STRIPPED)
            skips[PLAIN_KEYS_LOST] = lambda name: not name.startswith("decoder")
        expect_close(_expect_loaded(answer, model, checkpoint, f"{word}.", saved, skips), _CLEAN)

    twice, alike = f"{word}.weight", f"{word}2.weight"
    model = draw.module(nn.ModuleDict({name: nn.Linear(1, 2, bias=False) for name in (word, f"{word}2", "head")}))
    saved = _saved(draw, model)
    about = f"The keys included `{twice}`, `{word}.{twice}` and `{alike}`."
    checkpoint = {twice: saved[twice] + 1, "epoch": draw.normal()}
    checkpoint |= {name if name == alike else f"{word}.{name}": tensor.clone() for name, tensor in saved.items()}
    with otherwise(
        lambda: TOO_MUCH_REMOVED if matches(model.state_dict()["head.weight"], saved["head.weight"]) else None
    ):
        report = _expect_loaded(answer, model, checkpoint, f"{word}.", saved, about=about)
    mistakes = {PREFIX_KEPT: _report([], ["epoch"], []), PROBLEMS_HIDDEN: _CLEAN}
    expect_close(report, _report([], ["epoch", "weight"], []), mistakes=mistakes, given=about)


@load_checkpoint.case("missing and unexpected keys are reported, and the rest is loaded")
def reports_keys(answer: Answer, draw: Draw) -> None:
    saved = _saved(draw, model := _model(draw))
    missing, extra = ["head.weight", draw.choice(["head.bias", "decoder.bias"])], [f"fc{draw.integer(1, 9)}.weight"]
    fitting = {name: tensor for name, tensor in saved.items() if name not in missing}
    prefix = "run.best/"  # It has a dot inside, and none at its end.
    checkpoint = _prefixed(fitting | {extra[0]: draw.normal(3, 2)}, prefix) | {"epoch": draw.normal()}
    mistakes = {
        PROBLEMS_HIDDEN: _CLEAN,
        LISTS_SWAPPED: _report([*extra, "epoch"], missing, []),
        PREFIX_IN_REPORT: _report(missing, [prefix + extra[0], "epoch"], []),
    }
    report = _expect_loaded(answer, model, checkpoint, prefix, fitting, nothing=PREFIX_NOT_FOUND)
    expect_close(report, _report(missing, [*extra, "epoch"], []), mistakes=mistakes)


@load_checkpoint.case("an entry with the wrong shape is reported and not loaded")
def reports_shapes(answer: Answer, draw: Draw) -> None:
    saved = _saved(draw, model := _model(draw))
    model.register_parameter("gain", nn.Parameter(draw.normal()))
    turned = draw.choice(["head.weight", "submodule.0.weight"])
    # Some would broadcast or have the right number of values, one is a buffer, and one has the right length.
    misfits = {"head.bias": draw.normal(1), turned: saved[turned].T, "gain": draw.normal(1)}
    misfits["submodule.1.running_mean"] = draw.normal(7)
    misfits["decoder.weight"] = draw.normal(len(saved["decoder.weight"]), 7)
    fitting, names = {name: tensor for name, tensor in saved.items() if name not in misfits}, list(misfits)
    mistakes = {
        PROBLEMS_HIDDEN: _CLEAN,
        REPORTED_TWICE: _report(names, [], names),
        PREFIX_IN_REPORT: _report([], [], [f"backup.{name}" for name in names]),
    }
    report = _expect_loaded(answer, model, _prefixed(saved | misfits, "backup."), "backup.", fitting)
    expect_close(report, _report([], [], names), mistakes=mistakes)


@load_checkpoint.case("the `Parameter` objects stay, and the checkpoint is left alone")
def copies_in_place(answer: Answer, draw: Draw) -> None:
    saved = _saved(draw, model := _model(draw))
    model.get_submodule("decoder").requires_grad_(False).eval()
    checkpoint = _prefixed(saved, "backup.")
    checkpoint["backup.head.weight"] = checkpoint["backup.head.weight"].contiguous()
    skips = {shared.FROZEN_SKIPPED: lambda name: name.startswith("decoder")}
    with expect_unchanged(checkpoint=checkpoint), expect_same_parameters(model), expect_same_modes(model):
        report = _expect_loaded(answer, model, checkpoint, "backup.", saved, skips, "`decoder` was frozen.")
    for name, tensor in model.state_dict().items():
        is_shared = shares_memory(tensor, checkpoint[f"backup.{name}"])
        expect(not is_shared, f"Training would now change `{name}` in the checkpoint too.", MEMORY_SHARED)
    expect_close(report, _CLEAN)

    model = draw.module(nn.Linear(draw.size(), draw.size()))
    saved = {name: tensor.half().float() for name, tensor in _saved(draw, model).items()}
    half = {"weight": saved["weight"].clone(), "bias": saved["bias"].half()}
    skips = {DTYPE_REFUSED: lambda name: name == "bias"}
    expect_close(_expect_loaded(answer, model, half, "", saved, skips, "The checkpoint had `bias` in float16."), _CLEAN)
    expect_close(
        _expect_loaded(answer, model, {}, "net.", {}), _report(list(saved), [], []), given="The checkpoint was empty."
    )


@load_checkpoint.case("every name in `state_dict()` counts, also a tied weight's and BatchNorm's counter")
def counts_every_name(answer: Answer, draw: Draw) -> None:
    size, counter = draw.size(), "2.num_batches_tracked"
    model = trained(draw, nn.Sequential(nn.Linear(size, size), nn.Linear(size, size), nn.BatchNorm1d(size)))
    model[1].weight = model[0].weight
    model.register_buffer("cache", draw.normal(size), persistent=False)
    for offered, absent in (("0.weight", "1.weight"), ("1.weight", "0.weight")):
        saved = _saved(draw, model)
        del saved[counter]
        saved[absent] = saved[offered]
        checkpoint = {name: tensor.clone() for name, tensor in saved.items() if name != absent} | {
            "extra": draw.normal()
        }
        about = f"The checkpoint lacked `{counter}` and `{absent}`, which is tied to `{offered}`."
        tied = {TIE_MISHANDLED: (offered, absent).__contains__}
        mistakes = {
            COUNTER_NOT_REPORTED: _report([absent], ["extra"], []),
            UNSAVED_BUFFER_REPORTED: OneOf(
                *(_report([*more, counter, "cache"], ["extra"], []) for more in ([], [absent]))
            ),
            TIE_MISHANDLED: _report([counter], ["extra"], []),
        }
        report = _expect_loaded(answer, model, checkpoint, "", saved, tied, about)
        expect_close(report, _report([absent, counter], ["extra"], []), mistakes=mistakes, given=about)
