"""Greedy generation, with a direction added to one block's output."""

import torch.nn.functional as F
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, expect_type, matches, new_exercise
from autograder.lessons.language_model.common import (
    MODEL_ERRORS,
    TOLERANCE,
    WIDTH,
    expect_no_hooks_after_error,
    gpt2,
    left_as_found,
    on_both_kinds,
    stream,
    tokens,
)
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.lessons.mistakes import SQUEEZED_TOO_MUCH

# A small change to the logits moves few tokens. In this many rows, it moves some.
_ROWS = 48
PROMPT_RETURNED = Mistake(
    "prompt-returned", "Your result starts with the prompt.", "Return only the `count` new tokens of each row."
)
NOT_GREEDY = Mistake(
    "not-greedy",
    "Two calls with the same arguments give different tokens.",
    "Take the token with the highest logit. Do not draw one at random, and keep nothing from an earlier call.",
)

steer = new_exercise(
    "steer",
    errors=MODEL_ERRORS,
    hints=[
        "Register one hook, run the whole loop, and remove the hook in a `finally` block.",
        "Each pass computes all the positions again, and remembers nothing of the pass before. So each pass must "
        "steer every position that was steered before, and one more.",
        "Read the prompt's length before the loop. The slice that you steer starts at the same column in every pass, "
        "and runs to the end.",
    ],
)


def _written(model: TinyGPT2, prompt: Tensor, block: int, direction: Tensor, count: int) -> Tensor:
    """The whole rows. One in which two tokens nearly tie is left out, because rounding could decide between them."""
    length = prompt.shape[1]
    # A token cannot see the later ones, so these may hold anything until their turn.
    ids, pushes = F.pad(prompt, (0, count)), F.pad(direction.expand(count + 1, -1), (0, 0, length - 1, 0))
    for place in range(length, length + count):
        best = stream(model, ids, lambda n, x: x + pushes * (n == block))[:, place - 1].topk(2)
        ids[:, place] = best.indices[:, 0]
        ids = ids[best.values[:, 0] - best.values[:, 1] > TOLERANCE]
    return ids


def _expect_tokens(
    answer: Answer, model: TinyGPT2, prompts: Tensor, block: int, direction: Tensor, count: int, rows: int = _ROWS
) -> None:
    written = _written(model, prompts, block, direction, count)[:rows]
    prompt, wanted = written[:, :-count].clone(), written[:, -count:]
    # Some row goes on after the token that ends a text.
    model.config.eos_token_id = int(wanted[(wanted[:, 0] != wanted[:, -1]).long().argmax(), 0])
    passes: dict[tuple[int, ...], Tensor] = {}
    model.transformer.ln_f.register_forward_hook(lambda _, args, out: passes.update({out.shape[:2]: out.detach()}))
    with left_as_found(model, prompt=prompt, direction=direction):
        result = expect_type(answer(model, prompt, block, direction, count), Tensor)
    last_pass = passes.get(written[:, :-1].shape)
    has_prompt = result.shape == (len(prompt), prompt.shape[1] + count) and matches(result[:, :-count], prompt)
    expect(not has_prompt, f"It has the shape {tuple(result.shape)}, and `count` was {count}.", PROMPT_RETURNED)
    if not matches(result, wanted):
        again = answer(model, prompt, block, direction, count)
        expect(matches(again, result), "The check called your function twice.", NOT_GREEDY)
    given = f"The prompt had {prompt.shape[1]} tokens, and `block` was {block}."
    squeezed = OneOf(wanted.squeeze(), wanted.squeeze(0), wanted.squeeze(1))
    expect_close(result, wanted, mistakes={SQUEEZED_TOO_MUCH: squeezed}, given=given)
    if last_pass is not None:  # By chance, a wrong push can leave every token as it is.
        pushes = F.pad(direction.expand(count, -1), (0, 0, prompt.shape[1] - 1, 0))
        right = stream(model, written[:, :-1], lambda n, x: x + pushes * (n == block))[:, -1].detach()
        yours = model.lm_head(last_pass[:, -1]).detach()
        expect_close(yours, right, "the logits for the last token", tolerance=TOLERANCE, given=given)


@steer.case("the new tokens are the steered ones, whether a block returns a tensor or a tuple")
def steered(answer: Answer, draw: Draw) -> None:
    prompt, direction = tokens(draw, _ROWS, 4), 3 * draw.normal(WIDTH)
    on_both_kinds(steer, lambda tuples: _expect_tokens(answer, gpt2(draw, tuples=tuples), prompt, 0, direction, 3))


@steer.case("the last block can be steered, and a prompt may be one token or long")
def last_block(answer: Answer, draw: Draw) -> None:
    model, direction = gpt2(draw), 3 * draw.normal(WIDTH)
    _expect_tokens(answer, model, tokens(draw, _ROWS, 1), 1, direction, 2)
    _expect_tokens(answer, model, tokens(draw, 5, 2), 1, direction, 1, rows=1)
    _expect_tokens(answer, model, tokens(draw, 12, 30), 0, direction / 3, 1)


@steer.case("no hook stays if the model raises an error")
def after_error(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw, 1)
    expect_no_hooks_after_error(model, lambda: answer(model, tokens(draw, 2, 3), 0, draw.normal(WIDTH), 2), passes=2)
