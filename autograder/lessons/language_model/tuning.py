"""A fine-tuning loop that accumulates by tokens, skips a bad group and resumes."""

import copy
import functools
import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, RMSprop
from torch.utils._pytree import tree_leaves

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    fail,
    matches,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.checking.verdict import CaseFailed
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.language_model.common import MODEL_ERRORS, NOT_SHIFTED, TOLERANCE, VOCABULARY, gpt2, tokens
from autograder.lessons.language_model.merging import with_adapters
from autograder.lessons.language_model.stand_in import IGNORED, TinyGPT2
from autograder.lessons.language_model.targets import WRONG_TARGET, targets_in, watch_logits
from autograder.lessons.mistakes import NOT_PYTHON_NUMBERS
from autograder.lessons.oracles import parameters_of, update

Group = list[tuple[Tensor, Tensor]]
Layouts = tuple[tuple[int, ...], ...]

_STEEPNESS = 128
# Each of these faults spoils one value of one gradient: the place of that parameter among those that train, and how.
_BAD_GRADIENTS = {
    "gradient of minus infinity": (0, -math.inf),
    "infinite gradient": (1, math.inf),
    "NaN gradient": (2, math.nan),
}
_LATER = 10  # Added to the first token of the rows in all but the first micro-batch of a group.
TUNED_WITHOUT_DROPOUT = shared.TRAINED_IN_EVAL.because(
    "Dropout is off in that mode. `from_pretrained` returns a model in it, and `eval()` lasts until `train()`."
)
BAD_GROUP_APPLIED = Mistake(
    "bad-group-applied",
    "A gradient that is not finite reached the weights.",
    "Test every gradient with `isfinite` before the step, because a finite loss can have a bad gradient. After a "
    "skip, the bad gradient must be cleared too.",
)
NOT_SAVED = Mistake(
    "group-not-saved", "A finished group left no file at `path`.", "A run can be killed at any time. Save in the loop."
)
FROZEN_SAVED = Mistake(
    "frozen-weights-saved",
    "Your checkpoint holds the frozen weights.",
    "They never change, and they are nearly all of the model. Save the parameters that require a gradient.",
)
GROUP_RUN_AGAIN = Mistake(
    "finished-group-run-again",
    "After a restart, a group that was finished runs again.",
    "Save after every group, also a skipped one. Count all the finished groups, also those of earlier starts.",
)
GROUP_NEVER_RUN = Mistake(
    "unfinished-group-passed-over",
    "After a restart, a group that was not finished never runs.",
    "If n groups are finished, the next one has the index n. Save after a group, not before it.",
)
LOSSES_MISCOUNTED = Mistake(
    "not-one-loss-for-each-group",
    "Your list does not have one entry for each group.",
    "A skipped group has an entry too, and so has each group of an earlier start. Keep the list in the checkpoint.",
)
UNEQUAL_TOKENS = shared.UNEQUAL_TOKENS.because(
    "A mean for each micro-batch or row gives the tokens of a short one more weight. Divide each summed loss by the "
    "number of scored tokens in the whole group."
)
UNLABELLED_TRAINED = Mistake(
    "unlabelled-token-trained",
    "The model is trained on a token whose label is -100.",
    "Take the targets from `labels`, and shift them together with whatever marks the -100.",
)
SKIP_HAS_A_LOSS = Mistake(
    "skipped-group-has-a-loss",
    "The entry of a skipped group is not `math.nan`.",
    "Its loss may be finite although its gradient is not. The list must still show the skip.",
)
EMPTY_GIVES_NAN = shared.EMPTY_GIVES_NAN.because(
    'A mean of no tokens is NaN, and NaN times 0 is NaN too. With `reduction="sum"` it is 0.'
)
LOSS_MISREPORTED = Mistake(
    "group-loss-misreported",
    "The updates are right, but a loss in your list is not.",
    "It is the mean over all the scored tokens of the group, from before the update. Add up the same numbers that you "
    "call `backward()` on.",
)

fine_tune = new_exercise(
    "fine_tune",
    errors={
        **MODEL_ERRORS,
        shared.NO_FILE_YET.because(
            "The first start finds no file. Ask `path.exists()` before you load it."
        ): "FileNotFoundError",
        GRADIENT_IS_NONE: r"'NoneType' object has no attribute '(is\w+|norm|data|abs)'|must be Tensor, not NoneType",
        Mistake(
            "partial-checkpoint-refused",
            "`load_state_dict` refuses a checkpoint that has only some of the parameters.",
            "The frozen ones are missing on purpose. Pass `strict=False`.",
        ): r"Missing key\(s\) in state_dict",
    },
    hints=[
        "Write it in three stages, and run the test after each: the updates, then the skip, then the checkpoint.",
        "Count the group's labels before its first forward pass, without column 0. Take each micro-batch's "
        'cross-entropy with `reduction="sum"`, and divide it by that count.',
        "Save three things: the parameters that train, the optimizer's state and the list of losses. The length of "
        "that list says where to go on. Load the parameters with `strict=False`.",
    ],
)


def _group(draw: Draw, number: int, unlabelled: tuple[int, ...]) -> Group:
    """One micro-batch for each item, with that many columns of -100. A third one keeps its labels in column 0.

    Each row starts with the group's number.
    """
    group = []
    for place, columns in enumerate(unlabelled):
        ids = tokens(draw, 2 + place % 2, 6 - place)
        ids[:, 0] = number + _LATER * (place > 0)
        ids[-1, -2], ids[-1, -1] = VOCABULARY - 1, 0  # Both are real tokens here.
        labels = ids.clone()
        labels[:, :columns] = IGNORED
        if columns:
            labels[0, -1] = IGNORED
        if place == 2:
            labels[:, 0] = ids[:, 0]
        group.append((ids, labels))
    return group


def _fresh(draw: Draw, faults: Mapping[int, str]) -> tuple[TinyGPT2, Optimizer]:
    """What a new process would build. In a run with faults, the optimizer has more state than its momentum."""
    model = with_adapters(Draw(draw.seed, "adapters", draw.device), gpt2(draw, 1), ["transformer.h.0.mlp.c_fc"])
    model.transformer.ln_f.bias.requires_grad_()
    model.transformer.ln_f.register_forward_hook(_steepen)
    settings: dict[str, Any] = {"kind": RMSprop, "eps": 1.0} if faults else {}
    return model, optimizer_for(draw, _trained(model).values(), 0.3 / _STEEPNESS, momentum=0.8, **settings)


def _steepen(module: nn.Module, args: Any, output: Tensor) -> None:
    """Makes the gradients so long that any clipping shows."""
    if output.requires_grad:
        output.register_hook(lambda gradient: _STEEPNESS * gradient)


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _by_hand(draw: Draw, groups: list[Group], faults: Mapping[int, str]) -> tuple[dict[str, Tensor], list[float]]:
    model, optimizer = _fresh(draw, faults)
    losses = [math.nan] * len(groups)
    for number in sorted(set(range(len(groups))) - set(faults)):
        surprises = []
        for ids, labels in groups[number]:
            row, column = (labels[:, 1:] >= 0).nonzero(as_tuple=True)
            surprises.append(-model.train()(ids).logits.log_softmax(dim=2)[row, column, labels[row, column + 1]])
        loss = torch.cat(surprises).mean()
        update(optimizer, torch.autograd.grad(loss, parameters_of(optimizer)))
        losses[number] = loss.item()
    return _trained(model), losses


@dataclass
class _Watch:
    """A hook on the token embeddings. `files` holds what a kill at the start of each group would leave.

    Only the first micro-batch of a group has its fault.
    """

    model: TinyGPT2
    path: Path
    faults: Mapping[int, str]
    files: dict[int, bytes | None] = field(default_factory=dict)
    ran_in_eval: bool = False

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        is_later, number = divmod(int(args[0][..., 0].min()), _LATER)
        if number not in self.files:
            self.files[number] = self.path.read_bytes() if self.path.exists() else None
        self.ran_in_eval |= torch.is_grad_enabled() and not module.training
        if is_later or not torch.is_grad_enabled() or not (fault := self.faults.get(number)):
            return output
        if fault == "NaN loss":
            return output * math.nan
        place, bad = _BAD_GRADIENTS[fault]
        value = list(_trained(self.model).values())[place].flatten()[1]
        value.register_hook(lambda gradient: torch.full_like(gradient, bad))
        return output + 0 * value


@contextmanager
def _checkpoint(content: bytes | None) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "checkpoint.pt"
        if content is not None:
            path.write_bytes(content)
        yield path


@functools.lru_cache(maxsize=32)
def _planned(
    seed: int, device: torch.device, awkward: bool, layouts: Layouts, faults: tuple[tuple[int, str], ...]
) -> tuple[list[Group], dict[str, Tensor], list[float]]:
    """The groups, and the right weights and losses. They are kept, because they cost as much as an answer's run."""
    draw = Draw(seed, "groups", device, awkward=awkward)
    groups = [_group(draw, number, layout) for number, layout in enumerate(layouts)]
    return groups, *_by_hand(Draw(seed, "model", device, awkward=awkward), groups, dict(faults))


class _Job:
    def __init__(self, draw: Draw, *layouts: tuple[int, ...], faults: Mapping[int, str] | None = None) -> None:
        self.draw, self.faults = Draw(draw.seed, "model", draw.device, awkward=draw.awkward), faults or {}
        plan = _planned(draw.seed, draw.device, draw.awkward, layouts, tuple(self.faults.items()))
        self.groups = [[(ids.clone(), labels.clone()) for ids, labels in group] for group in plan[0]]
        self.weights, self.losses = plan[1:]

    def expect_right_targets(self, answer: Answer) -> None:
        """Looks at what the first group is trained on. It says nothing where it cannot be sure."""
        (model, optimizer), group = _fresh(self.draw, self.faults), self.groups[0]
        passes = watch_logits(model)
        with _checkpoint(None) as path:
            answer(model, optimizer, [copy.deepcopy(group)], path)
        weights = []
        rows = [pair for ids, labels in group for pair in zip(ids.tolist(), labels.tolist(), strict=True)]
        for row, labels in rows:
            if not (found := targets_in(passes, row[:-1])):
                continue
            predicted = {place: target.token for place, target in found.items()}
            seen = f"A row is {row}, with the labels {labels}. The target of each position that trains: {predicted}."
            if any(row[place + 1 : place + 2] != [token] for place, token in predicted.items()):
                expect(any(row[place] != token for place, token in predicted.items()), seen, NOT_SHIFTED)
                fail(seen, WRONG_TARGET.because("Shift by exactly one. If you pass `labels=`, the model does it."))
            expect(all(labels[place + 1] != IGNORED for place in found), seen, UNLABELLED_TRAINED)
            weights += [(target.weight, len(found)) for target in found.values()]
        (low, many), (high, few) = min(weights, default=(0, 0)), max(weights, default=(0, 0))
        if high > 1.05 * low and few < many:
            fail(f"In one group, the tokens have weights from {low:.3g} to {high:.3g}.", UNEQUAL_TOKENS)

    def expect_updates(self, answer: Answer) -> None:
        try:
            self.expect_run(answer)
        except CaseFailed as failure:
            if not failure.finding.mistake:
                self.expect_right_targets(answer)
            raise

    def _about_losses(self, result: list[Any]) -> Mistake:
        yours, right = next(pair for pair in zip(result, self.losses, strict=True) if not matches(*pair, TOLERANCE))
        if math.isnan(right):
            return SKIP_HAS_A_LOSS
        has_empty = any((labels[:, 1:] == IGNORED).all() for group in self.groups for _, labels in group)
        return EMPTY_GIVES_NAN if has_empty and matches(yours, math.nan) else LOSS_MISREPORTED

    def expect_run(self, answer: Answer, done: int = 0, file: bytes | None = None) -> dict[int, bytes | None]:
        """Starts a run from `file`, which was saved after `done` groups. Returns the file after each count of them."""
        model, optimizer = _fresh(self.draw, self.faults)
        start, count = {name: one.detach().clone() for name, one in _trained(model).items()}, len(self.groups)
        groups = [list(group) for group in self.groups]
        with _checkpoint(file) as path, expect_same_parameters(model), expect_unchanged(groups=groups):
            model.transformer.wte.register_forward_hook(watch := _Watch(model, path, self.faults))
            result = expect_type(answer(model, optimizer, groups, path), list)
            files = watch.files | {count: path.read_bytes() if path.exists() else None}
            others = [one.name for one in path.parent.iterdir() if one != path]
        given = f"The run was started again after {done} of its {count} groups." if done else ""
        given += "".join(f" Group {number} had the fault: {fault}." for number, fault in self.faults.items())
        if done:
            ran = f"{given} It then ran the groups {list(watch.files)}."
            expect(min(files) >= done, ran, GROUP_RUN_AGAIN)
            expect(min(files) == done, ran, GROUP_NEVER_RUN)
        expect(not watch.ran_in_eval, "The model came in evaluation mode, and ran in it.", TUNED_WITHOUT_DROPOUT)
        for name, weight in _trained(model).items() if self.faults else ():
            expect(weight.isfinite().all(), f"{given} `{name}` is not finite at the end.".strip(), BAD_GROUP_APPLIED)
        expect_close(_trained(model), self.weights, "the model", tolerance=TOLERANCE, given=given, start=start)
        expect(len(result) == count, f"{given} It has {len(result)} entries for {count}.".strip(), LOSSES_MISCOUNTED)
        expect(not any(isinstance(one, Tensor) for one in result), "Your list holds a tensor.", NOT_PYTHON_NUMBERS)
        with otherwise(lambda: self._about_losses(result)):
            expect_close(result, self.losses, "the list of losses", tolerance=TOLERANCE, given=given)
        expect(not others, f"Your code left other files beside `path`: {others}. Write only the one.")
        return files


@fine_tune.case("each group gives one update, in which every token predicts the next")
def plain(answer: Answer, draw: Draw) -> None:
    _Job(draw, (0,), (0,)).expect_updates(answer)


@fine_tune.case("every label of a group has the same weight, whatever its micro-batch")
def by_tokens(answer: Answer, draw: Draw) -> None:
    _Job(draw, (0, 3), (4, 1)).expect_updates(answer)


@fine_tune.case("a micro-batch with no scored token adds nothing")
def no_label(answer: Answer, draw: Draw) -> None:
    _Job(draw, (6, 2, 4)).expect_run(answer)


@fine_tune.case("a group with a gradient that is not finite is skipped, also if its loss is finite")
def skips(answer: Answer, draw: Draw) -> None:
    _Job(draw, (0, 0), (0,), (0,), (0,), faults=dict(zip((0, 2, 3), _BAD_GRADIENTS, strict=True))).expect_run(answer)


@fine_tune.case("a run that is killed and started again ends the same, from a small checkpoint")
def resumes(answer: Answer, draw: Draw) -> None:
    job = _Job(draw, (0,), (0,), (0,), faults={1: "NaN loss"})
    files = job.expect_run(answer)
    expect(files.get(1) is not None, "There was none after the first group.", NOT_SAVED)
    written = [files[1]]
    for done in (2, 3):
        written.append(file := files.get(done))
        expect(file is not None, f"There was none after {done} groups.", NOT_SAVED)
        files = job.expect_run(answer, done, file)
    only_a_skip = _Job(draw, (0,), faults={0: "NaN loss"})
    file = only_a_skip.expect_run(answer)[1]
    expect(file is not None, "There was none after a first group that was skipped.", NOT_SAVED)
    only_a_skip.expect_run(answer, 1, file)
    saved = tree_leaves([torch.load(io.BytesIO(one or b""), map_location="cpu", weights_only=False) for one in written])
    expect(not any(isinstance(one, nn.Module) for one in saved), "It holds a whole module.", FROZEN_SAVED)
    for name, weight in _fresh(job.draw, job.faults)[0].cpu().named_parameters():
        is_saved = any(isinstance(one, Tensor) and one.shape == weight.shape and one.equal(weight) for one in saved)
        expect(weight.requires_grad or not is_saved, f"It holds `{name}`.", FROZEN_SAVED)
