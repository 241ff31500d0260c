"""The seeded model of the checks, and what several exercises expect of an answer that uses it."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_no_hooks_left,
    expect_same_modes,
    expect_same_parameters,
    expect_unchanged,
)
from autograder.checking.mistakes import HOOKS_LEFT, INPUT_CHANGED
from autograder.checking.raised import explain, is_untouched
from autograder.checking.verdict import CaseFailed
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.lessons.mistakes import GRADIENTS_LEFT
from autograder.lessons.mistakes import NOT_SHIFTED as NOT_SHIFTED

VOCABULARY, WIDTH = 23, 8
# Rounding errors grow from block to block. Every mistake changes the values by far more than this.
TOLERANCE = 1e-3

TENSOR_BLOCKS_ONLY = Mistake(
    "tensor-blocks-only",
    "Your code is right if a block returns a tensor, but not if it returns a tuple.",
    "In transformers 4 the hidden states are item 0 of a tuple. A hook that replaces them must return a tuple too.",
)
TUPLE_BLOCKS_ONLY = Mistake(
    "tuple-blocks-only",
    "Your code is right if a block returns a tuple, but not if it returns a tensor.",
    "On a tensor, `output[0]` raises no error: it takes the first row of the batch. Test which kind you have, and "
    "return the same kind.",
)
MODEL_OUTPUT_AS_TENSOR = Mistake(
    "model-output-as-tensor",
    "You used the model's output as if it were the logits.",
    "A model from transformers returns an object with several fields. The scores are its `.logits`.",
)
NOT_IN_THE_STAND_IN = Mistake(
    "not-in-the-stand-in",
    "Your code uses `generate` or the cache, which this lesson does without.",
    "The model of the checks has neither. Call the model on the whole sequence.",
)
MODEL_ERRORS = {
    MODEL_OUTPUT_AS_TENSOR: r"not Output|'Output' object has no attribute '(shape|size|\w*softmax|argmax|detach|float)'"
    r"|cannot be indexed like a tensor",
    NOT_IN_THE_STAND_IN: r"(attribute|argument) '(generate|past_key_values|cache)'",
}


class Projection(nn.Linear):
    """An `nn.Linear` whose class has another name."""


@functools.lru_cache(maxsize=16)
def _original(seed: int, depth: int, tuples: bool, dropout: bool) -> TinyGPT2:
    model = TinyGPT2(VOCABULARY, WIDTH, depth, tuples=tuples, dropout=dropout)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(std=0.3 if name.endswith("bias") else 0.5, generator=generator)
            if "ln_" in name and name.endswith("weight"):
                # With positive gains alone, the tied head would mostly repeat its input.
                parameter.add_(0.6 * parameter.sign())
    return model.eval()


def _twin(module: Any, parameters: dict[nn.Parameter, nn.Parameter]) -> Any:
    """Several times faster than `deepcopy` or a new model. Each check needs many."""
    twin = copy.copy(module)
    vars(twin).update({key: value.copy() for key, value in vars(module).items() if isinstance(value, dict | set)})
    twin._parameters.update({name: parameters.get(one) for name, one in module._parameters.items()})
    twin._modules.update({name: _twin(child, parameters) for name, child in module._modules.items()})
    return twin


def gpt2(draw: Draw, depth: int = 2, *, tuples: bool = False, dropout: bool = True) -> TinyGPT2:
    """In evaluation mode, with weights so large that every part matters. Within a case, each call gives a twin."""
    original = _original(draw.seed, depth, tuples, dropout)
    model = _twin(original, {one: nn.Parameter(one.data.to(draw.device, copy=True)) for one in original.parameters()})
    model.config = copy.copy(original.config)
    return model


def tokens(draw: Draw, rows: int, length: int) -> Tensor:
    """Among them are the ids that people pad with."""
    ids = draw.integers(rows, length, below=VOCABULARY)
    ids[0, 0], ids[-1, length // 2] = VOCABULARY - 1, 0
    return ids


def stream(model: TinyGPT2, ids: Tensor, edit: Callable[[int, Tensor], Tensor]) -> Tensor:
    """The logits, by a plain loop with no hooks. `edit` gets the number and the output of each block."""
    inner = model.transformer
    with torch.no_grad():
        x = inner.wte(ids) + inner.wpe.weight[: ids.shape[1]]
        for number, block in enumerate(inner.h):
            x = edit(number, block(x)[0] if inner.tuples else block(x))
        return model.lm_head(inner.ln_f(x))


@torch.no_grad()
def _all_values(model: nn.Module) -> Tensor:
    return torch.cat([one.flatten() for one in (*model.parameters(), *model.buffers())])


@contextmanager
def left_as_found(model: TinyGPT2, **inputs: object) -> Iterator[None]:
    """Wherever an answer may put a hook, there is one of someone else's, which must stay.

    One parameter is frozen, and another has a gradient.
    """
    norm = model.transformer.ln_f
    norm.bias.requires_grad_(False)
    norm.weight.grad = torch.ones_like(norm.weight)
    for module in (*model.transformer.h, norm):
        module.register_forward_pre_hook(lambda *_: None)
        module.register_forward_hook(lambda *_: None)
    before = _all_values(model)
    with (
        expect_no_hooks_left(model),
        expect_same_modes(model),
        expect_same_parameters(model),
        expect_unchanged(**inputs),
    ):
        yield
    expect(_all_values(model).equal(before), "The model's weights are not what they were.", INPUT_CHANGED)
    is_kept = norm.weight.grad is not None and norm.weight.grad.eq(1).all()
    expect(is_kept, "`transformer.ln_f.weight.grad` is not what it was.", GRADIENTS_LEFT)


def on_both_kinds(exercise: Exercise, run: Callable[[bool], None]) -> None:
    """Calls `run(tuples)` for both kinds of block. If only one fails, the kind is the cause."""
    failures: dict[bool, Exception] = {}
    for tuples in (False, True):
        try:
            run(tuples)
        except Exception as error:
            if is_untouched(error):
                raise
            failures[tuples] = error
    if len(failures) == 2:
        raise failures[False]
    for tuples, failure in failures.items():
        finding = failure.finding if isinstance(failure, CaseFailed) else explain(failure, exercise)
        mistake = TENSOR_BLOCKS_ONLY if tuples else TUPLE_BLOCKS_ONLY
        raise CaseFailed(replace(finding, mistake=mistake, unexplained=False))


class PlannedError(Exception):
    """Of a class that no answer can name in an `except`."""


def expect_no_hooks_after_error(model: TinyGPT2, call: Callable[[], object], passes: int = 1) -> None:
    """The model raises an error in the first pass of one call, in the second pass of the next call, and so on."""

    left = 0

    def count_down(module: nn.Module, args: Any) -> None:
        nonlocal left
        left -= 1
        if left == 0:
            raise PlannedError("The check raises this error on purpose.")

    model.get_submodule("transformer.h.0.mlp").register_forward_pre_hook(count_down)
    for failing_pass in range(1, passes + 1):
        left = failing_pass
        try:
            with left_as_found(model), suppress(PlannedError):
                call()
        except CaseFailed as failure:
            if failure.finding.mistake == HOOKS_LEFT and left == 0:
                advice = "The model raised an error, and your hook was not removed. A `finally` block always runs."
                failure.finding = replace(failure.finding, mistake=HOOKS_LEFT.because(advice))
            raise
