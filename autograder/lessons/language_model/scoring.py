"""The log-probability of each continuation in a padded batch."""

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type, new_exercise
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons.language_model.common import MODEL_ERRORS, TOLERANCE, VOCABULARY, gpt2, left_as_found
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.lessons.mistakes import NAN_GRADIENT, RAN_AGAIN, VALUES_RIGHT_GRADIENT_WRONG

# How many tokens a row has of each: padding, prompt, continuation, padding.
Layout = tuple[int, int, int, int]

_PAD = VOCABULARY - 1
NO_SUCH_EMBEDDING = Mistake(
    "no-such-embedding",
    "The model got a position or a token id that its tables do not have.",
    "Padding needs a valid position too. Counting the real tokens and taking 1 off gives -1 on the left of a row.",
)

score_continuations = new_exercise(
    "score_continuations",
    errors={**MODEL_ERRORS, NO_SUCH_EMBEDDING: "index out of range in self"},
    hints=[
        "A running total of `mask` counts the real tokens so far. That gives each token its position, and it also "
        "tells you whether the prompt is over.",
        "The logits in column t score the token in column t + 1. Drop the last column of the logits, and the first "
        "column of the ids and of everything that describes the ids.",
        "A token counts if it is real and its position, counted from 0, is at least the prompt's length. The model "
        "needs both `attention_mask` and `position_ids`, and no position may be negative.",
    ],
)


def _alone(model: TinyGPT2, row: Tensor, prompt: int) -> Tensor:
    logits = model(row[None]).logits[0]
    scores = (logits[t - 1, row[t]] - logits[t - 1].logsumexp(0) for t in range(prompt, len(row)))
    return sum(scores, logits.new_zeros(()))


def _expect_gradients(model: TinyGPT2, result: Tensor, wanted: Tensor) -> None:
    expect(result.requires_grad, "The result does not require a gradient.", GRAPH_CUT)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = torch.arange(1, len(wanted) + 1).to(wanted)
    yours, right = (
        torch.cat([part.flatten() for part in torch.autograd.grad(one, trained, weights, materialize_grads=True)])
        for one in (result, wanted)
    )
    expect(yours.any(), "No gradient reaches the model.", GRAPH_CUT)
    expect(yours.isfinite().all(), "The model's gradient is not finite.", NAN_GRADIENT)
    is_right = (yours - right).norm() <= TOLERANCE * right.norm()
    values_are_sure = wanted.abs().max() < 1000  # The tolerance of a huge score can hide a wrong token.
    expect(is_right, "The model's gradient is wrong.", VALUES_RIGHT_GRADIENT_WRONG if values_are_sure else None)


def _expect_scores(
    answer: Answer, draw: Draw, model: TinyGPT2, layouts: list[Layout], ending: tuple[int, ...] = ()
) -> tuple[Tensor, Tensor]:
    """Each row ends with the tokens `ending`. Apart from those, no real token is 0 or the padding's id."""
    ids = torch.full((len(layouts), sum(layouts[0])), _PAD, device=draw.device)
    mask, wanted = torch.zeros_like(ids), []
    for number, (left, prompt, continuation, _) in enumerate(layouts):
        drawn = [draw.integer(1, _PAD - 1) for _ in range(prompt + continuation - len(ending))]
        row = torch.tensor([*drawn, *ending], device=draw.device)
        ids[number, left : left + len(row)], mask[number, left : left + len(row)] = row, 1
        wanted.append(_alone(model, row, prompt))
    ids, mask = draw.laid_out(ids), draw.laid_out(mask)
    lengths = torch.tensor([layout[1] for layout in layouts], device=draw.device)
    passes: list[None] = []
    model.transformer.ln_f.register_forward_hook(lambda *_: passes.append(None))
    with left_as_found(model, ids=ids, mask=mask, prompt_lengths=lengths):
        result = expect_type(answer(model, ids, mask, lengths), Tensor)
    given = f"`mask` was {mask.tolist()}, and `prompt_lengths` was {lengths.tolist()}."
    expect_close(result, torch.stack(wanted), tolerance=TOLERANCE, given=given)
    expect(len(passes) <= 1, f"The model ran {len(passes)} times.", RAN_AGAIN.because("Give it the whole batch."))
    return result, torch.stack(wanted)


@score_continuations.case("with no padding, the tokens after the prompt are scored")
def no_padding(answer: Answer, draw: Draw) -> None:
    _expect_scores(answer, draw, gpt2(draw, 1), [(0, 2, 3, 0), (0, 3, 2, 0)])


@score_continuations.case("padding on the right adds nothing, and an empty continuation gives 0")
def right_padding(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw, 1)
    _expect_scores(answer, draw, model, [(0, 1, 3, 2), (0, 4, 2, 0), (0, 3, 0, 3)])
    _expect_scores(answer, draw, model, [(0, 1, 0, 1), (0, 2, 0, 0)])


@score_continuations.case("with padding on the left, a row gets the score that it gets alone")
def left_padding(answer: Answer, draw: Draw) -> None:
    _expect_scores(answer, draw, gpt2(draw, 1), [(0, 2, 5, 0), (3, 1, 3, 0), (1, 2, 2, 2), (2, 5, 0, 0)])


@score_continuations.case("a real token may have any id, also in a batch of one row")
def any_id(answer: Answer, draw: Draw) -> None:
    _expect_scores(answer, draw, gpt2(draw, 1), [(0, 2, 4, 1)], ending=(_PAD, 0, 1, _PAD, 0, _PAD))


@score_continuations.case("scores and gradients are right for logits far from 0, and for a very unlikely token")
def extreme_logits(answer: Answer, draw: Draw) -> None:
    model, is_rare = gpt2(draw, 1), torch.arange(VOCABULARY, device=draw.device) == 0
    # All the logits of one token move together, so its probabilities stay the same.
    with model.lm_head.register_forward_hook(lambda _, args, logits: logits + 800 * logits[..., :1].sign()):
        _expect_gradients(model, *_expect_scores(answer, draw, model, [(0, 1, 5, 1), (0, 3, 4, 0), (0, 2, 2, 3)]))
    model.lm_head.bias = nn.Parameter(-2000.0 * is_rare)
    _expect_gradients(model, *_expect_scores(answer, draw, model, [(0, 2, 2, 0)], ending=(0,)))


@score_continuations.case("a model in training mode runs in that mode, and gets gradients")
def gradients_flow(answer: Answer, draw: Draw) -> None:
    model = gpt2(draw, 1).train()
    _expect_gradients(model, *_expect_scores(answer, draw, model, [(1, 2, 2, 0), (0, 1, 3, 1)]))
