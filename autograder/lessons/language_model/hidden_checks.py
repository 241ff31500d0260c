"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import Mistake, but
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.language_model import (
    adamw_groups,
    adapters,
    add_lora,
    decay,
    fine_tune,
    logit_lens,
    merge_lora,
    merging,
    patch_activation,
    preference_loss,
    score_continuations,
    steer,
    targets,
    teach_answers,
    tuning,
)
from autograder.lessons.language_model.clinic import MEASURED_WITH_DROPOUT
from autograder.lessons.language_model.common import NOT_SHIFTED, TENSOR_BLOCKS_ONLY, TUPLE_BLOCKS_ONLY

PADDING_NUMBERED = Mistake(
    "padding-has-positions",
    "The model counts the padding when it numbers the positions.",
    "Unless it gets `position_ids`, it numbers the columns. The first real token of each row needs the position 0.",
)
SCORED, FROM_PROMPT = "mask.bool() & (positions >= prompt_lengths[:, None])", "positions >= prompt_lengths[:, None]"
COLUMNS = "torch.arange(ids.shape[1], device=ids.device)"

score_continuations.mistake(NOT_SHIFTED, but({"logits[:, :-1]": "logits[:, 1:]"}))
score_continuations.mistake(
    "shifted-the-wrong-way",
    "Logits are paired with a token that the model has already read.",
    "The logits in column t score the token in column t + 1. So the logits lose their last column, and the ids their "
    "first.",
    but({"ids[:, 1:, None]": "ids[:, :-1, None]"}),
    but({"ids[:, 1:, None]": "ids[:, :-1, None]", "logits[:, :-1]": "logits[:, 1:]"}),
)
score_continuations.mistake(PADDING_NUMBERED, but({", position_ids=positions": ""}))
score_continuations.mistake(
    "padding-is-attended-to",
    "The real tokens can see the padding on their left.",
    "Give the model `attention_mask=mask`. Right positions alone do not hide the padding.",
    but({"attention_mask=mask, ": ""}),
)
score_continuations.mistake(
    "left-padding-read-as-text",
    "The model takes the padding on the left for a part of the text.",
    "It needs `attention_mask` to hide the padding, and `position_ids` to start each row at 0.",
    but({", attention_mask=mask, position_ids=positions": ""}),
)
score_continuations.mistake(
    "positions-start-at-one",
    "The first real token gets the position 1.",
    "A running total of the mask is 1 at the first real token. The model counts from 0.",
    but({"position_ids=positions": "position_ids=mask.cumsum(1)"}),
    but({"(mask.cumsum(dim=1) - 1)": "(mask.cumsum(dim=1) * mask)"}),
)
score_continuations.mistake(
    "prompt-is-scored",
    "Tokens of the prompt count in the score.",
    "With positions that count from 0, the continuation starts at the position `prompt_lengths`.",
    *each(SCORED, "mask.bool()", "mask.bool() & (positions > 0)"),
    *each(FROM_PROMPT, "<> - 1", "positions >= (prompt_lengths[:, None] - 1).clamp(min=1)"),
)
score_continuations.mistake(
    "continuation-starts-late",
    "The first token of the continuation is not scored.",
    "It is scored by the last logits of the prompt. After the shift, a mask must describe the token that is scored, "
    "not the one that the model reads.",
    but({">= prompt": "> prompt"}),
    but({"is_scored[:, 1:]": "is_scored[:, :-1]"}),
)
score_continuations.mistake(
    "prompt-measured-in-columns",
    "You take each prompt to start in column 0.",
    "`prompt_lengths` counts real tokens. With padding on the left, the continuation starts that many columns later.",
    but({"positions >=": f"{COLUMNS} >="}),
    but({"positions >=": f"{COLUMNS} >=", ", position_ids=positions": ""}),
)
score_continuations.mistake(
    "right-padding-is-scored",
    "Padding on the right counts in the score.",
    "A token counts only where `mask` is 1. After the shift, that is `mask` without its first column.",
    but({SCORED: FROM_PROMPT}),
    but({"mask.bool() &": "mask.roll(1, 1).bool() &"}),
)
score_continuations.mistake(
    "mask-not-shifted",
    "A token is scored, or not, by whether the one before it is real.",
    "Then a token beside the padding goes wrong. Decide for each token in `ids` whether it counts, and drop the first "
    "column of that.",
    but({"is_scored[:, 1:]": "(mask.bool() & (positions + 1 >= prompt_lengths[:, None]))[:, :-1]"}),
)
score_continuations.mistake(
    shared.PADDING_FOUND_BY_ID.because(
        "Any id can be a real token. GPT-2 pads with the id that also ends a text. Only `mask` says what is padding."
    ),
    *each("mask.bool() &", "(ids != model.config.eos_token_id) &", "<> (ids != 0) &"),
    but({"positions = (": "mask = (ids != model.config.eos_token_id).long()\npositions = ("}),
)
score_continuations.mistake(
    "continuation-averaged",
    "You took a mean over the tokens, where their sum is wanted.",
    "The probability of a text is the product of its tokens' probabilities, so the logarithms add up.",
    *each(".sum(dim=1)", ".mean(dim=1)", "<> / is_scored.sum(1)", "<> / is_scored.sum(1).clamp(min=1)"),
)
score_continuations.mistake(
    "logits-as-scores",
    "You added up raw logits.",
    "A logit is not a log-probability. Take `log_softmax` over the vocabulary before you pick a token.",
    but({".log_softmax(dim=2)": ""}),
)
score_continuations.mistake(
    "softmax-not-over-vocabulary",
    "The softmax does not run over the vocabulary.",
    "The logits have the shape (B, T, V), so the vocabulary is the last axis.",
    but({"log_softmax(dim=2)": "log_softmax(dim=1)"}),
)
score_continuations.mistake(
    "loss-for-score",
    "You returned the negative of each score.",
    "A cross-entropy is minus a log-probability. A score is never above 0.",
    but({"return (": "return -("}),
)
score_continuations.mistake(
    shared.EXP_OVERFLOWS.because(
        "A very small probability rounds to 0, and so does `exp` of a very low logit. The logarithm is then minus "
        "infinity. `log_softmax` forms neither, so it stays exact."
    ),
    but({"log_softmax(dim=2)": "softmax(2).log()"}),
    but({"logits[:, :-1].log_softmax(dim=2)": "(logits - logits.exp().sum(2, keepdim=True).log())[:, :-1]"}),
)
score_continuations.mistake(
    shared.EPSILON_CHANGES_VALUES.because(
        "It hides a probability that rounds to 0, and gives that token far too high a score. `log_softmax` needs none."
    ),
    *each("log_softmax(dim=2)", *(f"softmax(2).add(1e-{digits}).log()" for digits in (8, 9, 10, 12, 30))),
)
score_continuations.mistake(
    "empty-continuation-scores-prompt",
    "A row with an empty continuation gets the score of its prompt.",
    "It should get 0. Mind that the slice `[-n:]` takes everything when `n` is 0.",
    but({"return (": "is_scored |= ~is_scored.any(1, keepdim=True) & mask.bool() & (positions > 0)\nreturn ("}),
)
score_continuations.mistake(shared.NO_LOGARITHM, but({"log_softmax": "softmax"}))
score_continuations.mistake(
    shared.RAN_IN_OTHER_MODE.because("A caller that trains on these scores wants dropout to stay on."),
    but({"logits = model(": "mode = model.training\nlogits = model.eval()(", "return": "model.train(mode)\nreturn"}),
)

LOSS, MARGIN = "-F.logsigmoid(margin).mean()", "beta * (chosen_gain - rejected_gain)"
preference_loss.mistake(
    "rejected-preferred",
    "Your loss rewards the rejected answer.",
    "It must fall when the chosen answer gains more. Look at the order of the difference, and at both minus signs.",
    *each(LOSS, "-F.logsigmoid(-margin).mean()", "F.logsigmoid(margin).mean()"),
)
preference_loss.mistake(
    "reference-left-out",
    "Your loss does not use the reference's scores.",
    "Compare the gains, not the scores. Otherwise the shorter answer starts ahead.",
    but({MARGIN: "beta * (chosen - rejected)"}),
)
preference_loss.mistake(
    "reference-sign",
    "A score of the reference enters the margin with the wrong sign.",
    "The margin has `chosen` and `old_rejected` with a plus, and the other two with a minus. Mind the brackets.",
    but({"rejected - old": "rejected + old"}),
    but({"chosen - old": "chosen + old"}),
    but({"chosen - old": "chosen + old", "rejected - old": "rejected + old"}),
)
preference_loss.mistake(
    "beta-misplaced",
    "`beta` does not multiply the whole margin.",
    "It multiplies the difference of the two gains, inside the sigmoid.",
    *each(MARGIN, "chosen_gain - rejected_gain", "beta * chosen_gain - rejected_gain"),
    *each(MARGIN, "(chosen_gain - rejected_gain) / beta", "0.1 * (chosen_gain - rejected_gain)"),
    but({"beta * ": "", "return ": "return beta * "}),
)
preference_loss.mistake(
    "margins-averaged-first",
    "You average the margins before you take the loss.",
    "Then a pair that is far ahead hides one that is behind. Take the loss of each pair first.",
    but({LOSS: "-F.logsigmoid(margin.mean())"}),
)
preference_loss.mistake(
    "large-margin-lost",
    "The loss is wrong for a margin that is far from 0.",
    "The sigmoid rounds to 0 there, and `exp` overflows. An epsilon or a clamp hides that, and leaves the worst pairs "
    "with no gradient. `F.logsigmoid` is exact.",
    *each("F.logsigmoid(margin)", "margin.sigmoid().log()", "F.logsigmoid(margin.clamp(-50, 50))"),
    *each("F.logsigmoid(margin)", *(f"(margin.sigmoid() + 1e-{digits}).log()" for digits in (8, 9, 10, 12))),
    *each("F.logsigmoid(margin)", *(f"margin.sigmoid().clamp(min=1e-{digits}).log()" for digits in (7, 8, 12))),
    but({LOSS: "F.binary_cross_entropy(margin.sigmoid(), torch.ones_like(margin))"}),
)
preference_loss.mistake(shared.SUM_NOT_MEAN, but({".mean()": ".sum()"}))
preference_loss.mistake(shared.NO_LOGARITHM.because("Use `F.logsigmoid`."), but({"F.logsigmoid": "torch.sigmoid"}))

EITHER, NORMED = "output[0] if isinstance(output, tuple) else output", "model.transformer.ln_f(torch.stack(states))"
HIDDEN_STATES = "model(ids, output_hidden_states=True).hidden_states"
BLOCK_INPUT = Mistake(
    "block-input-for-output",
    "You work on what goes into a block, not on what comes out of it.",
    "A pre-hook sees the input, and so does `args` in a forward hook. Entry `i` of `hidden_states` is the input of "
    "block `i` too.",
)
LAST_STATE_NORMED = Mistake(
    "last-state-already-normed",
    "The states of the last block go through `ln_f` twice.",
    "The last of `hidden_states` has been through `ln_f` already. A hook gets the block's own output.",
)
logit_lens.mistake(TENSOR_BLOCKS_ONLY, but({EITHER: "output"}))
logit_lens.mistake(TUPLE_BLOCKS_ONLY, but({EITHER: "output[0]"}))
logit_lens.mistake(BLOCK_INPUT, but({EITHER: "args[0]"}), but({"model(ids)": f"states[:-1] = {HIDDEN_STATES}[:-2]"}))
logit_lens.mistake(
    "lens-without-the-head",
    "You use the table of token embeddings in place of `lm_head`.",
    "In GPT-2 the two share their weight, but a model may have a head of its own. Call `model.lm_head`.",
    but({f"model.lm_head({NORMED})": f"{NORMED} @ model.transformer.wte.weight.T"}),
)
logit_lens.mistake(LAST_STATE_NORMED, but({"model(ids)": f"states = {HIDDEN_STATES}[1:]"}))
logit_lens.mistake(
    "final-norm-left-out",
    "Hidden states reach the head without the model's last LayerNorm.",
    "The head was trained on what `model.transformer.ln_f` gives, with its gain and its bias. Every entry needs it.",
    *each(NORMED, "torch.stack(states)", "F.layer_norm(torch.stack(states), states[0].shape[-1:])"),
    but({NORMED: f"torch.stack({HIDDEN_STATES}[1:])"}),
)
logit_lens.mistake(
    "lens-reads-a-part",
    "You read what a block's MLP adds, not the block's output.",
    "A block's output is its input plus what its parts add. Put the hook on the block itself.",
    but({"block.register": "block.mlp.register"}),
)
logit_lens.mistake(
    "lens-axis-misplaced",
    "The blocks are not on the first axis of your result.",
    "`torch.stack` makes a new axis, and `dim=0` puts it first. `torch.cat` makes none.",
    *each("torch.stack(states)", "torch.stack(states, 1)", "torch.cat(states)"),
)
logit_lens.mistake(
    "lens-repeats-last-block",
    "Every entry holds the logits of the last block.",
    "Keep each block's output apart. Hooks that are made in a loop all see the last value of the loop's variable.",
    but({"torch.stack(states)": "torch.stack(states[-1:] * len(states))"}),
)
logit_lens.mistake(
    shared.SCORES_NORMALISED.because("Return the logits as the head gives them."),
    *each(f"{NORMED})", "<>.softmax(-1)", "<>.log_softmax(-1)"),
)

PATCH = "states[:, position] = kept[0][:, position]"
EDIT_UNUSED = Mistake(
    "hidden-state-edit-unused",
    "The model ran as if you had changed nothing.",
    "A hook must return the new output, or write into the old one. It must also be registered while the model runs.",
)
patch_activation.mistake(EDIT_UNUSED, but({PATCH: "pass"}))
patch_activation.mistake(
    "patched-the-source",
    "You put a state of `target` into the run on `source`.",
    "It goes the other way: record from `source`, and return the logits of `target`.",
    but({"model(source)": "model(target )", "model(target).": "model(source)."}),
)
patch_activation.mistake(
    "other-positions-patched",
    "More than the one position is replaced.",
    "The hidden states have the shape (B, T, D). Replace only `[:, position]`.",
    *each(PATCH, "states[:] = kept[0]", "states[:, position:] = kept[0][:, position:]"),
    but({PATCH: "states[:, : position + 1] = kept[0][:, : position + 1]"}),
)
patch_activation.mistake(
    "patch-from-first-row",
    "Only the first row of `source` is used.",
    "Each row of `target` gets the state of the same row of `source`.",
    *each(PATCH, "states[0, position] = kept[0][0, position]", "states[:, position] = kept[0][0, position]"),
)
patch_activation.mistake(
    "patch-added",
    "The source's state is added to the target's.",
    "It must replace it.",
    but({"] = kept": "] += kept"}),
)
patch_activation.mistake(
    "last-position-not-patched",
    "Nothing is patched when `position` is -1.",
    "The slice `-1:0` is empty, and no column has the number -1. A plain index counts from the end.",
    but({PATCH: "states[:, position : position + 1] = kept[0][:, position : position + 1]"}),
)
patch_activation.mistake(
    "patch-on-batch-axis",
    "You use `position` as the number of a row.",
    "The hidden states have the shape (B, T, D), so the positions are on axis 1.",
    but({PATCH: "states[position] = kept[0][position]"}),
)
OTHER_BLOCK = Mistake(
    "other-block-edited",
    "You edit the output of another block than `block`.",
    "`block` counts from 0, so it is the index into `model.transformer.h` as it stands.",
)
patch_activation.mistake(OTHER_BLOCK, but({"h[block]": "h[block - 1]"}))
SOURCE_STATES = "model(source, output_hidden_states=True).hidden_states"
patch_activation.mistake(LAST_STATE_NORMED, but({"model(source)": f"kept = [{SOURCE_STATES}[block + 1]]"}))
patch_activation.mistake(
    BLOCK_INPUT,
    but({"model(source)": f"kept = [{SOURCE_STATES}[block]]"}),
    but(
        {
            f"kept.append({EITHER})": "kept.append(args[0])",
            "patch(module, args, output)": "patch(module, args)",
            EITHER: "args[0]",
            "register_forward_hook(patch)": "register_forward_pre_hook(patch)",
        }
    ),
)

STEERED = "length - 1 :]"
steer.mistake(OTHER_BLOCK, but({"h[block]": "h[block - 1]"}))
steer.mistake(EDIT_UNUSED, but({"+= direction": "+ direction"}))
steer.mistake(
    "whole-prompt-steered",
    "The direction is added at every position, also early in the prompt.",
    "Start at the prompt's last token. The tokens before it stay as they are.",
    but({STEERED: ":]"}),
)
steer.mistake(
    "only-newest-steered",
    "Each pass steers only its last position.",
    "The model computes the earlier positions again, and without the direction. Steer those again too.",
    but({STEERED: "-1]"}),
)
steer.mistake(
    "steering-starts-late",
    "The last token of the prompt is not steered.",
    "Its logits choose the first new token. Its position is the prompt's length minus 1.",
    but({STEERED: "length :]"}),
)
steer.mistake(
    "new-tokens-not-steered",
    "Only the last token of the prompt is steered.",
    "Every token after it gets the direction too. Let the slice run to the end.",
    but({STEERED: "length - 1]"}),
)
steer.mistake(
    "direction-altered",
    "`direction` is not simply added to the hidden states.",
    "Keep its length and its sign, and keep the states that were there.",
    *each("+= direction", "= direction", "-= direction", "<> / direction.norm()"),
)
steer.mistake(
    "steering-piles-up",
    "The direction is added once more in every pass.",
    "A hook that is registered inside the loop stays for the later passes. Register one, before the loop.",
    but({"+= direction": "+= direction * (states.shape[1] - length + 1)"}),
)
steer.mistake(
    BLOCK_INPUT,
    but({"args, output)": "args)", EITHER: "args[0]", "register_forward_hook": "register_forward_pre_hook"}),
)

SIZES, CORRECTION = "base.weight.shape if isinstance(base, nn.Linear) else base.weight.T.shape", "self.base(x) + "
add_lora.mistake(adapters.SIZES_SWAPPED, *each(SIZES, "base.weight.shape", "base.weight.T.shape"))
add_lora.mistake(adapters.ONE_KIND_OF_LAYER, but({SIZES: "base.out_features, base.in_features"}))
add_lora.mistake(adapters.STARTS_DEAD, but({"torch.randn": "torch.zeros"}))
add_lora.mistake(adapters.B_NOT_ZERO, but({"new_zeros": "new_ones"}))
add_lora.mistake(adapters.A_BADLY_DRAWN, *each(" / math.sqrt(inputs)", "", " * 0.02"))
add_lora.mistake(adapters.SCALE_NOT_APPLIED, but({"self.scale * ": ""}))
add_lora.mistake(adapters.GRADIENT_BLOCKED, but({CORRECTION: "self.base(x).detach() + "}))
add_lora.mistake(shared.STILL_REQUIRES_GRAD, but({"model.requires_grad_(False)": "model.requires_grad = False"}))
add_lora.mistake(shared.DOTTED_ATTRIBUTE, but({"model.set_submodule(": "setattr(model, "}))

IS_CONV, NEW_WEIGHT = "not isinstance(base, nn.Linear)", "nn.Parameter(base.weight + change, requires_grad=False)"
merge_lora.mistake(merging.MERGED_TRANSPOSED, *each(IS_CONV, "change.shape != base.weight.shape", "False", "True"))
merge_lora.mistake(merging.TIED_WEIGHT_CHANGED, but({f"base.weight = {NEW_WEIGHT}": "base.weight.data += change"}))
merge_lora.mistake(merging.ADAPTER_STAYS, but({"model.set_submodule(name, base)": ""}))
merge_lora.mistake(adapters.SCALE_NOT_APPLIED, but({"adapter.scale * ": ""}))

IS_MATRIX = "p in trained if p.dim() > 1"
BY_NAME = 'n, p in model.named_parameters() if p.requires_grad and "bias" {} in n'
adamw_groups.mistake(
    decay.NORM_DECAYS, but({IS_MATRIX: BY_NAME.format("not"), "p in trained if p.dim() <= 1": BY_NAME.format("")})
)
adamw_groups.mistake(decay.DEFAULT_DECAY, but({', "weight_decay": 0.0': ""}))
adamw_groups.mistake(decay.FROZEN_IN_A_GROUP, but({" if p.requires_grad": ""}))
adamw_groups.mistake(
    decay.LISTED_TWICE, but({"model.parameters()": "(p for m in model.modules() for p in m.parameters(False))"})
)

COUNT, CLEAR = "sum((labels[:, 1:] != -100).sum() for _, labels in group)", "optimizer.zero_grad()"
SUMMED, STEP = ', reduction="sum") / count', "optimizer.step()"
OWN_COUNT, LOAD = "(labels[:, 1:] != -100).sum()", 'model.load_state_dict(saved["trained"], strict=False)'
ALL_LABELS = "(labels != -100).sum()"
fine_tune.mistake(NOT_SHIFTED, but({"logits[:, :-1]": "logits[:, 1:]"}))
fine_tune.mistake(targets.WRONG_TARGET, but({"logits[:, :-1]": "logits[:, :-2]", "1:].flatten": "2:].flatten"}))
fine_tune.mistake(tuning.UNEQUAL_TOKENS, but({SUMMED: ") / len(group)"}))
fine_tune.mistake(tuning.UNLABELLED_TRAINED, but({"labels[:, 1:].flatten": "ids[:, 1:].flatten"}))
fine_tune.mistake(
    "unscored-tokens-counted",
    "Your count of the tokens includes some that are not scored.",
    "A label of -100 is not scored, and neither is any label in column 0.",
    *each(OWN_COUNT, ALL_LABELS, "labels[:, 1:].numel()"),
    but({OWN_COUNT: ALL_LABELS, SUMMED: f") * {ALL_LABELS} / count"}),
)
fine_tune.mistake(
    tuning.EMPTY_GIVES_NAN,
    but({SUMMED: f") * {OWN_COUNT} / count", "is_finite = ": "is_finite = math.isfinite(total) and "}),
)
fine_tune.mistake(shared.SUM_NOT_MEAN.because("Divide by the group's number of scored tokens."), but({" / count": ""}))
fine_tune.mistake(
    "group-divided-again",
    "The loss is divided by the number of micro-batches as well as by the tokens.",
    "The count of the whole group's tokens already makes the sum a mean.",
    but({"/ count": "/ count / len(group)"}),
)
fine_tune.mistake(shared.NO_UPDATE, but({STEP: "pass"}))
fine_tune.mistake(shared.STALE_GRADIENTS, but({CLEAR: ""}))
fine_tune.mistake(
    "only-last-micro-batch-trains",
    "Each update comes from the last micro-batch of its group alone.",
    "Clear once for each group, and call `backward()` for every micro-batch.",
    but({"loss.backward()": f"{CLEAR}\nloss.backward()"}),
)
fine_tune.mistake(
    "no-update-after-a-skip",
    "After a bad group, the good ones make no update either.",
    "Go on with the next group, and clear the gradients after a skip too. NaN plus anything is NaN.",
    but({CLEAR: "", STEP: f"{STEP}\n{CLEAR}"}),
)
fine_tune.mistake(
    "bad-group-stepped-with-zeros",
    "The optimizer steps for a group that should be skipped.",
    "Zeros in place of a bad gradient are no skip: momentum and weight decay still move the weights.",
    but({"if is_finite:": "for p in trained.values(): p.grad.nan_to_num_(0, 0, 0)\nif True:"}),
)
fine_tune.mistake(tuning.SKIP_HAS_A_LOSS, but({"total if is_finite else math.nan": "total"}))
fine_tune.mistake(
    "trained-weights-not-resumed",
    "After a restart, a parameter that trains does not get its saved values back.",
    "Save every parameter that requires a gradient, not only `A` and `B`, and load it into the model. With "
    "`strict=False`, a key that is missing or misspelt raises no error.",
    *each(LOAD, "", 'model.load_state_dict({n: p for n, p in saved["trained"].items() if n[-1] in "AB"}, False)'),
)
fine_tune.mistake(
    shared.MOMENTUM_LOST.because("After a restart the optimizer is new. Save its `state_dict()` too, and load it."),
    but({'optimizer.load_state_dict(saved["optimizer"])': ""}),
)
fine_tune.mistake(tuning.BAD_GROUP_APPLIED, but({"p.grad.isfinite().all()": "math.isfinite(total)"}))
fine_tune.mistake(tuning.FROZEN_SAVED, but({'"trained": trained': '"trained": model.state_dict()'}))

TWICE = {"model(ids, labels=labels)": "model(ids[:, :-1], labels=labels[:, 1:])"}
BY_ID = {"ids.clone()": "ids.masked_fill(ids == end, -100)"}
ALL_ROWS = {"labels[row, : len(question)]": "labels[:, : len(question)]"}
TRAIN_ONCE = {"model.train()": "", "history = []": "history = []\nmodel.train()"}
teach_answers.mistake(targets.WRONG_TARGET, but(TWICE), but(TWICE | BY_ID | ALL_ROWS | TRAIN_ONCE))
teach_answers.mistake(targets.END_IS_NO_TARGET, but(BY_ID), but(BY_ID | ALL_ROWS | TRAIN_ONCE))
teach_answers.mistake(targets.ANSWER_IS_NO_TARGET, but(ALL_ROWS), but({": len(question)]": ": len(question) + 1]"}))
teach_answers.mistake(targets.PADDING_IS_TARGET, but({"labels[row, len(texts[row]) :] = -100": ""}))
teach_answers.mistake(targets.QUESTION_IS_TARGET, but({": len(question)]": ": len(question) - 1]"}))
teach_answers.mistake(tuning.TUNED_WITHOUT_DROPOUT, but(TRAIN_ONCE))
teach_answers.mistake(MEASURED_WITH_DROPOUT, but({"model.eval()": ""}))
teach_answers.mistake(
    "measured-on-the-batch",
    "Your list holds the loss of each training batch.",
    "The losses in the list are those of `held_out`.",
    but({"loss_of(held_out)": "loss_of(pairs)"}),
)
teach_answers.mistake(shared.STALE_GRADIENTS, but({CLEAR: ""}))
teach_answers.mistake(
    "pairs-weighted-equally",
    "Each pair has the same weight, however long its answer is.",
    "The loss is one mean over all the scored tokens, not a mean of each pair's mean.",
    but({"model(ids, labels=labels).loss": "sum(model(i, labels=t).loss for i, t in zip(ids, labels)) / len(ids)"}),
)
