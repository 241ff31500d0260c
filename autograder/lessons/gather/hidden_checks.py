"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import Mistake, but
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.gather import (
    diagonal_2d,
    diagonal_3d,
    gather_backward,
    last_token,
    pick_labels,
    q_loss,
    segment_mean,
    sequence_log_probs,
    top_k_and_back,
)
from autograder.lessons.gather.mistakes import PADDING_AS_INDEX, WRONG_SIGN

OTHER_DIAGONAL = Mistake(
    "other-diagonal",
    "You read the diagonal that starts in another corner.",
    "The diagonal starts at row 0 and column 0, and both numbers grow together.",
)
REDUCED = Mistake(
    "picks-reduced",
    "You combined the picked values into a sum or a mean.",
    'Return the values themselves. `nll_loss` takes their mean unless you pass `reduction="none"`.',
)
REPEATED = Mistake(
    "picks-repeated",
    "The values are right, but each was read several times.",
    "The result has the shape of the index. Along `dim`, that needs only the size 1.",
)
SUMMED = REDUCED.because("Return the values themselves. Their sum is the trace, not the diagonal.")

diagonal_2d.mistake(
    OTHER_DIAGONAL,
    but({"a.gather": "a.flip(1).gather"}),
    but({"a.gather": "a.flip(0).gather"}),
    but({"(1, index)": "(1, index.flip(0))"}),
)
diagonal_2d.mistake(REPEATED, but({"unsqueeze(1)": "unsqueeze(1).expand(-1, min(a.shape))"}))
diagonal_2d.mistake(SUMMED, but({".squeeze(1)": ".sum()"}))
diagonal_3d.mistake(OTHER_DIAGONAL, but({"a.gather": "a.flip(2).gather"}), but({"(2, index)": "(2, index.flip(1))"}))
diagonal_3d.mistake(SUMMED, but({".squeeze(2)": ".sum((1, 2))"}))
diagonal_3d.mistake(
    "diagonals-as-columns",
    "The values are right, but each channel's diagonal is a column of your result.",
    "The channels come first: the shape is (C, n). If you stack the diagonals, stack them along axis 0.",
    but({".squeeze(2)": ".squeeze(2).T"}),
)
diagonal_3d.mistake(
    "diagonals-joined",
    "The values are right, but the channels are joined into one long row.",
    "Keep the channel axis. `torch.cat` joins rows end to end, and `torch.stack` keeps them apart.",
    but({".squeeze(2)": ".flatten()"}),
)

PICKED = "scores.gather(1, labels.unsqueeze(1)).squeeze(1)"
pick_labels.mistake(
    WRONG_SIGN.because("`nll_loss` gives minus the picked score. Here the score itself is wanted."),
    but({PICKED: f"-{PICKED}"}),
)
pick_labels.mistake(REDUCED, *(but({PICKED: f"{sign}{PICKED}.{how}()"}) for sign in "+-" for how in ("mean", "sum")))
pick_labels.mistake(
    shared.SCORES_NORMALISED,
    *(
        but({"scores.gather": f"{table}.gather"})
        for table in ("scores.softmax(1)", "scores.log_softmax(1)", "-scores.log_softmax(1)")
    ),
)
pick_labels.mistake(
    "largest-score",
    "You took each row's largest score, not the one at its label.",
    "The largest score belongs to the class that the model predicts. The label may be another class.",
    but({PICKED: "scores.amax(1)"}),
)
pick_labels.mistake(
    "labels-from-one",
    "You read the column before each label.",
    "Labels and columns both count from 0.",
    but({PICKED: "scores[range(len(labels)), labels - 1]"}),
)

SUM = "picked.masked_fill(padding, 0.0).sum(dim=1)"
sequence_log_probs.mistake(
    "labels-shifted",
    "You paired each label with the logits of the position before it.",
    "Training code often shifts the labels by one. Here no shift is needed: `logits[b, t]` belongs to `labels[b, t]`.",
    but({"padding = labels": "logits, labels = logits[:, :-1], labels[:, 1:]\npadding = labels"}),
)
sequence_log_probs.mistake(
    "positions-not-summed",
    "You returned a value for each position, not a total for each sequence.",
    "Add up along the axis of the positions.",
    but({".sum(dim=1)": ""}),
)
sequence_log_probs.mistake(
    "mean-over-sequences",
    "You returned one mean for the whole batch.",
    'Each sequence needs its own total. `cross_entropy` takes one mean unless you pass `reduction="none"`.',
    but({SUM: f"{SUM}.mean()"}),
    *(but({SUM: f"{sign}picked[~padding].mean()"}) for sign in "+-"),
)
sequence_log_probs.mistake(
    shared.MASK_INVERTED,
    but({"picked.masked_fill(padding": "picked.masked_fill(~padding"}),
)
sequence_log_probs.mistake(
    "reshaped-not-transposed",
    "You changed the order of the axes with `reshape` or `view`.",
    "They keep the order of the values, so the logits of different positions get mixed. `transpose` swaps two axes.",
    but({"logits.log_softmax": "logits.reshape(logits.mT.shape).mT.log_softmax"}),
)
sequence_log_probs.mistake(
    "normalised-twice",
    "You normalised probabilities, not logits.",
    "`log_softmax` and `cross_entropy` include the softmax. Give them the raw logits.",
    but({"logits.log_softmax": "logits.softmax(2).log_softmax"}),
)
sequence_log_probs.mistake(
    "log-after-sum",
    "You added up the probabilities, and took the logarithm after that.",
    "The probability of a sequence is a product. So take each token's logarithm first, and add those.",
    but({SUM: "picked.exp().masked_fill(padding, 0.0).sum(dim=1).log()"}),
)
sequence_log_probs.mistake(
    "best-token-not-label",
    "You added up the log-probabilities of the most likely tokens, not of the labels.",
    "`labels` says which token to read at each position.",
    but({".gather(2, index).squeeze(2)": ".amax(2)"}),
)
sequence_log_probs.mistake(
    "first-position-only",
    "Every label was looked up at position 0 of its sequence.",
    "An index of shape (B, 1, T) has only a position 0, so that is all it reads. It needs the shape (B, T, 1).",
    but({"unsqueeze(2)": "unsqueeze(1)", ".squeeze(2)": ".squeeze(1)"}),
)

last_token.mistake(
    REPEATED,
    but({"expand(batch, 1, features)": "expand_as(hidden)", ".squeeze(1)": ""}),
    but({"expand(batch, 1, features)": "expand_as(hidden)"}),
)
last_token.mistake(
    "tokens-pooled",
    "You combined the vectors of all the real tokens.",
    "That is another way to sum up a text. This exercise wants the vector at one position.",
    but({...: "return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)"}),
    but({...: "return (hidden * mask[..., None]).sum(1)"}),
)

PUT_BACK = "x.scatter(1, index, layer(x.gather(1, index)))"
SPREAD = "spread = torch.zeros_like(x).scatter(1, index, layer(x.gather(1, index)))\nreturn "
top_k_and_back.mistake(
    "zero-output-lost",
    "Where `layer` gives 0, the old value stays.",
    "An output can be 0, so a 0 cannot also mean “not selected”. The positions say which values to replace.",
    but({f"return {PUT_BACK}": f"{SPREAD}torch.where(spread != 0, spread, x)"}),
)
top_k_and_back.mistake(
    "larger-value-kept",
    "An output replaces the old value only if it is larger.",
    "`scatter_reduce` and `maximum` combine the two values. `scatter` replaces the old one.",
    but({PUT_BACK: "x.scatter_reduce(1, index, layer(x.gather(1, index)), 'amax')"}),
)
top_k_and_back.mistake(
    "outputs-not-put-back",
    "You returned only the output of `layer`.",
    "The result has the shape of `x`. Write each output to the position that its input came from.",
    but({PUT_BACK: "layer(x.gather(1, index))"}),
)

gather_backward.mistake(
    "starts-from-ones",
    "Every cell's gradient is 1 too large.",
    "A cell that was never read has no effect on the loss, so start from zeros.",
    but({"new_zeros": "new_ones"}),
)

MEAN = 'return zeros.scatter_reduce(0, index, rows, "mean", include_self=False)'
SIZES = "torch.bincount(segments[real], minlength=count)[:, None]"
segment_mean.mistake(
    "group-rows-overwritten",
    "Only one row of each group reaches the result.",
    "`scatter` and `t[index] += ...` keep one write for each position. `scatter_add` and `index_add` add them all.",
    but({MEAN: "return zeros.scatter(0, index, rows)"}),
    but({MEAN: f"return zeros.scatter(0, index, rows) / {SIZES}.clamp(min=1)"}),
)
segment_mean.mistake(
    "running-pair-mean",
    "The later rows of a group count for more than the earlier ones.",
    "The mean of a mean and one more row is not the mean of all. Add up all the rows, and divide once.",
    but(
        {
            MEAN: "seen = {}\nfor row, group in zip(rows, segments[real].tolist()):\n"
            "    seen[group] = (seen[group] + row) / 2 if group in seen else row\n"
            "return torch.stack([seen.get(group, zeros[0]) for group in range(count)])"
        }
    ),
)
segment_mean.mistake(
    "mean-over-features",
    "You also took the mean over the features.",
    "Each of the D columns has its own mean. `mean()` with no `dim` gives one number for everything.",
    but({MEAN: f"{MEAN}.mean(1, keepdim=True).expand_as(zeros)"}),
    but({MEAN: f"{MEAN}.mean(1)"}),
)
segment_mean.mistake(
    "means-rounded",
    "Your means are rounded to whole numbers.",
    "`//` rounds down, and so does a write into a tensor of whole numbers. Use `/`, and the dtype of `values`.",
    but({MEAN: f"{MEAN}.floor()"}),
    but({MEAN: f"{MEAN}.trunc()"}),
)
segment_mean.mistake(
    PADDING_AS_INDEX.because("`bincount` refuses a negative number. Remove the padding before you count."),
    but({"real = segments": "torch.bincount(segments)\nreal = segments"}),
)

LOSS = "F.mse_loss(prediction, rewards + gamma * future)"
ERROR = "(prediction - rewards - gamma * future)"
BEST = "next_q.detach().amax(dim=1)"
TARGET = "rewards + gamma * future"


q_loss.mistake(
    shared.NOT_SQUARED_ERROR.because(
        "Your prediction and target are right. Many DQN programs use the Huber loss, `smooth_l1_loss`. This "
        "exercise wants the plain one: square each difference, then take the mean, with no root and no factor."
    ),
    *each("F.mse_loss", "F.smooth_l1_loss", "F.l1_loss", "0.5 * F.mse_loss"),
    *each(LOSS, f"{LOSS}.sqrt()", f"{ERROR}.mean()", f"-{ERROR}.mean()", f"{ERROR}.norm()"),
    *each(LOSS, f"{ERROR}.clamp(-1, 1).square().mean()"),
)
q_loss.mistake(
    shared.LOSS_NOT_SCALAR.because(
        "You returned each row's squared difference. `backward()` needs one number. Take the mean over the batch."
    ),
    *each(LOSS, f"{ERROR}.square()", f"{ERROR}.square()[:, None]"),
)
q_loss.mistake(
    "mean-over-actions",
    "Your loss is A times too small.",
    "Probably the mean runs over all of `q`, with a difference of 0 for the other actions. Each row counts once.",
    *each(LOSS, f"{LOSS} / q.shape[1]"),
)
q_loss.mistake(
    "all-actions-trained",
    "You compare the values of all the actions with the target.",
    "The reward says something only about the action that was taken. Pick that one value from each row.",
    *each(LOSS, f"(q - ({TARGET})[:, None]).square().mean()"),
)
q_loss.mistake(
    "finished-rows-dropped",
    "The rows where the game has ended are left out of the loss.",
    "They count like the others. Only their target differs: it is the reward alone.",
    *each(LOSS, f"{ERROR}[~done].square().mean()", f"({ERROR} * ~done).square().mean()"),
    *each(LOSS, f"{ERROR}[~done].square().sum() / (~done).sum().clamp(min=1)"),
)
q_loss.mistake(
    "next-value-not-best",
    "Your target does not use the largest value in each row of `next_q`.",
    "`q` and `actions` belong to this state, and say nothing about the next one. Take the maximum of `next_q` itself.",
    *each(
        BEST,
        *(
            f"next_q.detach().gather(1, {at}[:, None])[:, 0]"
            for at in ("q.argmax(1)", "actions", "next_q.abs().argmax(1)")
        ),
    ),
    *each(BEST, "next_q.detach().mean(1)", "next_q.detach().amin(1)", "next_q.detach().sum(1)", "q.detach().amax(1)"),
)
q_loss.mistake(
    "future-never-negative",
    "Your target uses 0 where the best next value is negative.",
    "All the actions can be bad. Take the largest value as it is; do not compare it with 0.",
    *each(BEST, f"{BEST}.relu()"),
)
q_loss.mistake(
    "tied-bests-added",
    "Where two actions share the best value, your target counts it twice.",
    "A mask made with `==` can be true in several places. `amax` gives the value once.",
    *each(BEST, "(next_q * (next_q == next_q.amax(1, keepdim=True))).detach().sum(1)"),
)
q_loss.mistake(
    "target-formula",
    "Your target combines the reward, `gamma` and the future in another way.",
    "`gamma` multiplies only the best next value, once. The reward is then added as it is.",
    *each(
        TARGET, "gamma * (rewards + future)", "gamma * rewards + future", "rewards - gamma * future", "gamma * future"
    ),
    *each(
        TARGET,
        "(1 - gamma) * rewards + gamma * future",
        "rewards + (1 - gamma) * future",
        "rewards + gamma**2 * future",
    ),
    *each(TARGET, "torch.where(done, rewards, gamma * (rewards + future))"),
)
q_loss.mistake(
    "gamma-replaced",
    "Your target uses a fixed discount in place of `gamma`.",
    "Use the argument as it is. 0 is a valid discount, but `gamma or 0.99` replaces it.",
    *each(
        "gamma * future",
        *(f"{form.format(value)} * future" for form in ("{}", "(gamma or {})") for value in (0.9, 0.99)),
    ),
)
q_loss.mistake(
    "rewards-clipped",
    "Your target uses rewards that are cut to the range -1 to 1.",
    "Programs for Atari games often do that. This exercise uses each reward as it is.",
    *each("rewards +", "rewards.clamp(-1, 1) +", "rewards.sign() +"),
)
q_loss.mistake(
    "not-on-whole-numbers",
    "You applied `~` to whole numbers, not to bools.",
    "On whole numbers `~` flips every bit, so 0 becomes -1 and 1 becomes -2. Write `~done` first, and convert after.",
    *each(".masked_fill(done, 0.0)", " * ~done.long()"),
)
q_loss.mistake(
    "infinite-future",
    "Where the game has ended, your target is infinite.",
    "`-inf` keeps an action out of a maximum, but a whole row of it has the maximum `-inf`. There the future is 0.",
    *each("(done, 0.0)", "(done, -torch.inf)"),
)
