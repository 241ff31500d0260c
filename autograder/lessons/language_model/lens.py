"""The logit lens: what the model would predict after each block."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type, new_exercise
from autograder.lessons.language_model.common import (
    MODEL_ERRORS,
    TOLERANCE,
    VOCABULARY,
    WIDTH,
    expect_no_hooks_after_error,
    gpt2,
    left_as_found,
    on_both_kinds,
    stream,
    tokens,
)
from autograder.lessons.language_model.stand_in import TinyGPT2

LENS_HOLDS_GRAPH = Mistake(
    "lens-holds-graph",
    "The lens's logits still require a gradient.",
    "They keep the whole forward pass in memory. The head has parameters too, so it must also run under `no_grad`.",
)
EMBEDDINGS_IN_LENS = Mistake(
    "lens-has-extra-entry",
    "Your result has one entry more than the model has blocks.",
    "Give one entry for each block's output. `hidden_states` starts with the embeddings, which are no block's output.",
)

logit_lens = new_exercise(
    "logit_lens",
    errors=MODEL_ERRORS,
    hints=[
        "Put a forward hook on each block of `model.transformer.h`. Let it add the block's hidden states to a list.",
        "After the last block, the model does two more things before it has logits. Do both to every entry.",
        "Remove the hooks in a `finally` block. `torch.stack` joins the entries along a new first axis.",
    ],
)


def _cut_after(model: TinyGPT2, ids: Tensor, last: int) -> Tensor:
    """The logits of a model whose later blocks do nothing."""
    outputs: list[Tensor] = []

    def skip_later_blocks(number: int, x: Tensor) -> Tensor:
        outputs.append(x)
        return outputs[min(number, last)]

    return stream(model, ids, skip_later_blocks)


def _expect_lens(answer: Answer, model: TinyGPT2, ids: Tensor) -> None:
    wanted = torch.stack([_cut_after(model, ids, last) for last in range(model.config.n_layer)])
    with left_as_found(model, ids=ids):
        result = expect_type(answer(model, ids), Tensor)
    has_extra = result.shape == (len(wanted) + 1, *wanted.shape[1:])
    expect(not has_extra, f"The model has {len(wanted)} blocks.", EMBEDDINGS_IN_LENS)
    expect_close(result, wanted, tolerance=TOLERANCE)
    expect(not result.requires_grad, "The result has `requires_grad=True`.", LENS_HOLDS_GRAPH)


@logit_lens.case("each block gives its logits, whether it returns a tensor or a tuple")
def each_block(answer: Answer, draw: Draw) -> None:
    ids = tokens(draw, 2, draw.size(4, 6))
    on_both_kinds(logit_lens, lambda tuples: _expect_lens(answer, gpt2(draw, 3, tuples=tuples), ids))


@logit_lens.case("a model may have one block or a head of its own, and `ids` may be one token")
def one_token(answer: Answer, draw: Draw) -> None:
    _expect_lens(answer, gpt2(draw, 1), tokens(draw, 1, 1))
    model = gpt2(draw)
    model.lm_head = draw.module(nn.Linear(WIDTH, VOCABULARY))
    _expect_lens(answer, model, tokens(draw, 1, 2))


@logit_lens.case("no hook stays if the model raises an error")
def after_error(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw, 1)
    expect_no_hooks_after_error(model, lambda: answer(model, tokens(draw, 2, 3)))
