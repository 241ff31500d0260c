"""Sees what an answer does with the model, the loss function and the optimizer that it is given."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autograder.checking import Mistake, expect, fail
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.checking.verdict import CaseFailed, Finding
from autograder.lessons.mistakes import (
    EXTRA_STEPS,
    LOSS_ARGUMENTS_SWAPPED,
    LOSS_FN_NOT_USED,
    OPTIMIZER_NOT_USED,
    OUTPUT_ALTERED,
    RAN_IN_OTHER_MODE,
)
from autograder.lessons.oracles import parameters_of
from autograder.lessons.zero_grad.mistakes import (
    BATCHES_JOINED,
    CLEARED_BEFORE_STEP,
    INPUT_ALTERED,
    LOSS_FN_OPTIONS,
    NO_BACKWARD,
    NO_STEP,
    STEPS_EVERY_BATCH,
    STEPS_MISTIMED,
    STEPS_TOO_EARLY,
    TARGET_ALTERED,
)
from autograder.lessons.zero_grad.training import Batch, LossFunction, Problem


def _alteration(got: object, originals: Sequence[Tensor], what: str) -> str:
    """Empty if `got` is one of the originals, or cannot be compared with them."""
    if not (isinstance(got, Tensor) and originals) or got.device != originals[0].device:
        return ""
    if any(got is one or (got.dtype == one.dtype and got.equal(one)) for one in reversed(originals)):
        return ""
    alike = [one for one in originals if one.shape == got.shape]
    original = (alike or [one for one in originals if one.numel() == got.numel()] or originals)[-1]
    if got.shape != original.shape:
        return f"{what} had shape {tuple(original.shape)}, and was passed on with shape {tuple(got.shape)}."
    if got.dtype != original.dtype:
        return f"{what} had dtype {original.dtype}, and was passed on as {got.dtype}."
    return f"Other values were passed on in place of {what[0].lower()}{what[1:]}." if not got.isnan().any() else ""


class Watch:
    """Collects clues while an answer runs. A clue alone fails nothing: it names a failure that has no name."""

    def __init__(self) -> None:
        self.passes = 0
        self._clues: list[Finding] = []
        self._evaluated = False
        self._outputs: list[Tensor] = []

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CaseFailed) and not error.finding.mistake:
            if self._evaluated:
                self.clue("The model came in training mode, and a layer ran in evaluation mode.", RAN_IN_OTHER_MODE)
            for clue in self._clues[:1]:
                evidence = f"{clue.evidence} {error.finding.evidence}"
                raise CaseFailed(replace(error.finding, evidence=evidence, mistake=clue.mistake)) from None
        elif isinstance(error, RuntimeError | ValueError | IndexError) and self._clues:
            first_line = str(error).partition("\n")[0]
            fail(f"{self._clues[0].evidence} Then came {type(error).__name__}: {first_line}", self._clues[0].mistake)

    def clue(self, evidence: str, mistake: Mistake) -> None:
        if evidence:
            self._clues.append(Finding(evidence, mistake))

    def modes(self, model: nn.Module) -> None:
        def before(module: nn.Module, _: object) -> None:
            self._evaluated |= not module.training

        for module in model.modules():
            if isinstance(module, nn.Dropout | nn.BatchNorm1d):
                module.register_forward_pre_hook(before)

    def rows(self, model: nn.Module, batches: Sequence[Tensor]) -> None:
        """`model` should get no more rows at once than one of `batches` has."""
        most = max(map(len, batches))

        def before(_: nn.Module, args: tuple[object, ...]) -> None:
            if args and isinstance(x := args[0], Tensor) and x.shape[1:] == batches[0].shape[1:] and len(x) > most:
                self.clue(f"One call got {len(x)} samples, and no batch has more than {most}.", BATCHES_JOINED)

        model.register_forward_pre_hook(before)

    def inputs(self, model: nn.Module, originals: Sequence[Tensor], name: str = "x") -> None:
        def before(_: nn.Module, args: tuple[object, ...]) -> None:
            self.clue(_alteration(args[0] if args else None, originals, f"`{name}`"), INPUT_ALTERED)

        model.register_forward_pre_hook(before)

    def steps(self, optimizer: Optimizer) -> list[int]:
        """Receives the number of passes so far at each step. A step that finds only None does nothing."""
        found: list[int] = []

        def stepped(*_: object) -> None:
            if any(parameter.grad is not None for parameter in parameters_of(optimizer)):
                found.append(self.passes)

        optimizer.register_step_post_hook(stepped)
        return found

    def one_step_each(self, steps: Sequence[int], calls: int, name: str = "optimizer") -> None:
        if len(steps) > calls:
            self.clue(f"The number of steps of `{name}` was {len(steps)}; it should be {calls}.", EXTRA_STEPS)

    def timing(self, steps: list[int], due: list[int], name: str, known: Mapping[Mistake, list[int]]) -> None:
        """For an answer that made one pass for each batch. `known` holds the steps that other mistakes make."""
        if steps == due:
            return
        mistake = next((mistake for mistake, theirs in known.items() if steps == theirs), STEPS_MISTIMED)
        if mistake is STEPS_MISTIMED and steps[:1] == [1] != due[:1]:
            mistake = STEPS_EVERY_BATCH if steps == list(range(1, self.passes + 1)) else STEPS_TOO_EARLY
        self.clue(f"Counting from 1, `{name}` stepped after the batches {steps}; it should be {due}.", mistake)

    @contextmanager
    def training(self, model: nn.Module, problem: Problem, name: str) -> Iterator[tuple[LossFunction, list[Batch]]]:
        """Yields the loss function that the answer must call, and the batches that it must leave as they are."""
        xs, ys = zip(*problem.batches, strict=True)
        self.modes(model)
        self.rows(model, xs)
        self.inputs(model, xs)
        model.register_forward_hook(lambda _, __, output: self._outputs.append(output))

        def loss_fn(input: Tensor, target: Tensor, **options: object) -> Tensor:  # PyTorch's names, for keywords.
            self.passes += 1
            swapped = getattr(target, "requires_grad", False) and not getattr(input, "requires_grad", True)
            expect(not swapped, "`loss_fn` got the model's output as its second argument.", LOSS_ARGUMENTS_SWAPPED)
            expect(not options, f"`loss_fn` also got `{'`, `'.join(options)}`.", LOSS_FN_OPTIONS)
            self.clue(_alteration(input, self._outputs, "The output"), OUTPUT_ALTERED)
            self.clue(_alteration(target, ys, "`y`"), TARGET_ALTERED)
            return problem.loss_fn(input, target)

        batches = [(x.clone(), y.clone()) for x, y in problem.batches]
        yield loss_fn, batches
        expect(self.passes, "Your code returned without calling `loss_fn`.", LOSS_FN_NOT_USED)
        same = len(batches) == len(xs) and all(
            mine.cpu().equal(theirs.cpu())
            for pair in zip(batches, problem.batches, strict=True)
            for mine, theirs in zip(*pair, strict=True)
        )
        expect(same, f"After the call, {name} is not as it was before.", INPUT_CHANGED)


@contextmanager
def expect_a_real_step(
    optimizer: Optimizer, name: str = "optimizer", no_gradient: Mistake = NO_BACKWARD
) -> Iterator[None]:
    """Tells apart the ways in which the optimizer can fail to move the weights."""
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    before = [parameter.detach().clone() for parameter in parameters]
    arrived: list[Tensor] = []
    steps: list[tuple[bool, bool]] = []

    def stepped(*_: object) -> None:
        steps.append((bool(arrived), any(p.grad is not None and bool(p.grad.any()) for p in parameters)))

    handles = [parameter.register_post_accumulate_grad_hook(arrived.append) for parameter in parameters]
    # A pre-hook would be too early for `step(closure)`, which computes the gradients inside the step.
    handles.append(optimizer.register_step_post_hook(stepped))
    yield
    for handle in handles:
        handle.remove()
    if not steps:
        unmoved = all(map(torch.equal, parameters, before))
        expect(unmoved, f"The optimizer passed in as `{name}` never stepped.", OPTIMIZER_NOT_USED)
        fail(f"Your code returned without calling `{name}.step()`.", NO_STEP)
    if not any(had_gradients for _, had_gradients in steps):
        mistake = CLEARED_BEFORE_STEP if any(after_backward for after_backward, _ in steps) else no_gradient
        fail(f"`{name}.step()` found no gradient to use, so the weights did not move.", mistake)
