"""One activation of one run, put into another run."""

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, expect_close, expect_type, new_exercise
from autograder.lessons.language_model.common import (
    MODEL_ERRORS,
    TOLERANCE,
    VOCABULARY,
    expect_no_hooks_after_error,
    gpt2,
    left_as_found,
    on_both_kinds,
    stream,
    tokens,
)
from autograder.lessons.language_model.stand_in import TinyGPT2

patch_activation = new_exercise(
    "patch_activation",
    errors=MODEL_ERRORS,
    hints=[
        "Run the model twice, with a hook on the same block. The first run only records, and the second one edits.",
        "The hidden states have the shape (B, T, D). You replace `[:, position]`, and nothing else.",
        "A hook that returns nothing keeps the block's own output. So you can also write into the hidden states, in "
        "place and under `no_grad`. Then the tuple needs no rebuilding.",
    ],
)


def _prompts(draw: Draw, rows: int, length: int = 5, differing: int = 5) -> tuple[Tensor, Tensor]:
    """They differ in their first `differing` tokens."""
    source, steps = tokens(draw, rows, length), 1 + draw.integers(rows, length, below=VOCABULARY - 1)
    steps[:, differing:] = 0
    return source, (source + steps) % VOCABULARY


def _expect_patch(answer: Answer, model: TinyGPT2, prompts: tuple[Tensor, Tensor], block: int, position: int) -> None:
    source, target = prompts
    here = torch.eye(target.shape[1], dtype=torch.bool, device=target.device)[position, :, None]

    def mix(number: int, x: Tensor) -> Tensor:
        from_source, from_target = x.chunk(2)
        return torch.cat([from_source, from_source.where(here & (number == block), from_target)])

    wanted = stream(model, torch.cat(prompts), mix)[len(source) :]
    with left_as_found(model, source=source, target=target):
        result = expect_type(answer(model, source, target, block, position), Tensor)
    given = f"The model had {model.config.n_layer} blocks, `block` was {block} and `position` was {position}."
    expect_close(result, wanted, tolerance=TOLERANCE, given=given)


@patch_activation.case("one position of one block is replaced, whether it returns a tensor or a tuple")
def one_place(answer: Answer, draw: Draw) -> None:
    prompts = _prompts(draw, 3)
    on_both_kinds(patch_activation, lambda tuples: _expect_patch(answer, gpt2(draw, 3, tuples=tuples), prompts, 1, 2))


@patch_activation.case("the first block and the last block can be patched, also where the two tokens are the same")
def first_and_last_block(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw)
    _expect_patch(answer, model, _prompts(draw, 1, 3), 0, 0)
    _expect_patch(answer, model, _prompts(draw, 2, differing=2), 1, 3)


@patch_activation.case("the position -1 is the last one")
def last_position(answer: Answer, draw: Draw) -> None:
    prompts = _prompts(draw, 2)
    on_both_kinds(patch_activation, lambda tuples: _expect_patch(answer, gpt2(draw, tuples=tuples), prompts, 0, -1))
    _expect_patch(answer, gpt2(draw, 1), _prompts(draw, 1, 1), 0, -1)


@patch_activation.case("no hook stays if the model raises an error in either run")
def after_error(answer: Answer, draw: Draw) -> None:
    model, prompts = gpt2(draw), _prompts(draw, 2)
    expect_no_hooks_after_error(model, lambda: answer(model, *prompts, 0, 1), passes=2)
