"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import but
from autograder.checking.mistakes import GRAPH_CUT, INPUT_CHANGED, WRONG_DEVICE, WRONG_DTYPE
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.precision import (
    autocast_step,
    autocasting,
    distance,
    distance_bias,
    logs,
    master_update,
    masters,
    mistakes,
    pool_tokens,
    pooling,
    scaled_epoch,
    scaling,
    time_step,
    timing,
    train_and_log,
    watching,
)

# DistanceBias

_LATER, _SLOPES = "distance < 0", "self.slopes[:, None, None]"
distance_bias.mistake(
    "distance-rewarded",
    "Distant tokens get higher scores, not lower ones.",
    "`i` is the row and `j` is the column, so `i - j` is positive for an earlier token. Subtract the slope times that.",
    but({"scores - self": "scores + self"}),
)
distance_bias.mistake(
    "later-tokens-visible",
    "The later tokens are not hidden.",
    "Where `j > i` the result must be minus infinity. `masked_fill` returns a new tensor, so keep its result.",
    but({_LATER: "distance < -999"}),
    but({"-math.inf": "0"}),
    but({_LATER: "distance < -999", "* distance)": "* distance.abs())"}),
    but({_LATER: "distance < -999", "* distance)": "* distance.clamp(min=0))"}),
)
distance_bias.mistake(
    "own-place-hidden",
    "Each token is hidden from itself.",
    "The places with `j == i` keep their scores. Otherwise the first token has nothing to look at.",
    but({_LATER: "distance <= 0"}),
)
distance_bias.mistake(
    "earlier-tokens-hidden",
    "You hide the earlier tokens, and not the later ones.",
    "`i` is the row and `j` is the column. The places to fill are above the diagonal.",
    but({"place[:, None] - place": "place - place[:, None]"}),
    *each(_LATER, "distance > 0", "distance >= 0"),
)
distance_bias.mistake(distance.TABLE_IS_SAVED, but({", persistent=False": ""}))
distance_bias.mistake(distance.OTHER_SLOPES, but({"arange(1, heads + 1)": "arange(heads)"}))
distance_bias.mistake(distance.POSITIONS_ROUNDED, but({", device=scores.device)": ").to(scores)"}))
distance_bias.mistake(distance.MASK_IS_FINITE, but({"-math.inf": "-1e4"}))
distance_bias.mistake(distance.ONLY_SHORT, but({"* distance)": "* distance.clamp(max=255))"}))
distance_bias.mistake(distance.MASK_FROM_VALUES, but({_LATER: "(distance < 0) | (scores == 0)"}))
distance_bias.mistake(shared.SHAPES_DO_NOT_BROADCAST, but({_SLOPES: "self.slopes"}))
distance_bias.mistake(GRAPH_CUT, but({"(scores - ": "(scores.detach() - "}))
distance_bias.mistake(WRONG_DEVICE, but({", device=scores.device": ""}))

# autocast_step

_CLEAR, _STEP, _KIND, _LOSS = (
    "optimizer.zero_grad()",
    "optimizer.step()",
    "x.device.type",
    "loss = loss_fn(model(x), y)",
)
autocast_step.mistake(watching.BACKWARD_INSIDE, but({"loss.backward()": "    loss.backward()"}))
autocast_step.mistake(watching.MODEL_CONVERTED, but({_CLEAR: f"{_CLEAR}\nmodel.bfloat16()"}))
autocast_step.mistake(
    watching.LOSS_OUTSIDE,
    but({_LOSS: "output = model(x)", "loss.backward()": "loss = loss_fn(output, y)\nloss.backward()"}),
)
autocast_step.mistake(watching.OTHER_KIND, *each(_KIND, '"cuda"', '"cpu"'))
autocast_step.mistake(watching.OTHER_DTYPE, but({", dtype=torch.bfloat16": ""}))
autocast_step.mistake(watching.KIND_NOT_A_STRING, but({_KIND: "x.device"}))
autocast_step.mistake(autocasting.LOSS_HAS_GRAPH, but({".detach()": ""}))
autocast_step.mistake(shared.INPUT_ALTERED, but({"model(x)": "model(x.float())"}))
autocast_step.mistake(shared.CLEARED_BEFORE_STEP, but({_STEP: f"{_CLEAR}\n{_STEP}"}))
autocast_step.mistake(shared.UPDATES_MISCOUNTED, but({_STEP: f"if loss > 0:\n    {_STEP}"}))
autocast_step.mistake(
    autocasting.OTHER_LENGTH, but({_STEP: f"nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n{_STEP}"})
)
autocast_step.mistake(shared.STALE_GRADIENTS, but({_CLEAR: ""}))

# pool_tokens

_FILLED, _NORM = "scores.float().masked_fill(~real, -math.inf)", "(mean_square + 1e-8).sqrt()"
pool_tokens.mistake(
    shared.NORMALISED_OVER_ALL.because(
        "Fill the scores of the padding with minus infinity, before the softmax. A score of 0 still gets a weight. "
        "And if you mask after the softmax, the real tokens may have lost all their weight already."
    ),
    *each(_FILLED, "scores.float()", "(scores.float() * real)"),
    but({f"{_FILLED}.softmax(dim=1)": "scores.float().softmax(dim=1) * real"}),
    but(
        {f"{_FILLED}.softmax(dim=1)": "scores.float().softmax(dim=1) * real\nweights = weights / weights.sum(1, True)"}
    ),
)
pool_tokens.mistake(
    shared.FILL_TOO_HIGH.because(
        "A real score can be -60000, and the padding's can be 60000. Replace the padding's with minus infinity."
    ),
    but({"-math.inf": "-1e4"}),
    but({_FILLED: "(scores.float() - 1e4 * ~real)"}),
)
pool_tokens.mistake(
    shared.EXP_OVERFLOWS.because(
        "In float32, `exp` is infinite above 89. `softmax` subtracts the largest score first."
    ),
    but({f"{_FILLED}.softmax(dim=1)": f"{_FILLED}.exp()\nweights = weights / weights.sum(dim=1, keepdim=True)"}),
)
pool_tokens.mistake(shared.MASK_INVERTED, but({"~real": "real"}))
pool_tokens.mistake(
    shared.WRONG_AXIS.because("The weights of one row's tokens add up to 1, so the axis is that of the length."),
    but({"softmax(dim=1)": "softmax(dim=0)"}),
)
pool_tokens.mistake(
    "epsilon-not-as-given",
    "Your result does not have an epsilon of 1e-8 under the root.",
    "For very small vectors the epsilon decides the result. Add it to the mean of the squares, and then take the "
    "root. Built-in norms have other defaults.",
    *each(
        _NORM,
        "mean_square.sqrt()",
        "(mean_square.sqrt() + 1e-8)",
        "mean_square.clamp(min=1e-8).sqrt()",
        "(mean_square + 1e-8 / p.shape[1]).sqrt()",
        *(f"(mean_square + {one}).sqrt()" for one in ("1e-6", "1e-5", "torch.finfo().eps")),
    ),
)
pool_tokens.mistake(
    "not-root-mean-square",
    "You divide by something else than the root mean square of each row.",
    "Square `p`, take the mean over the width alone, add the epsilon, and take the root. `norm` and `normalize` use a "
    "sum, and not a mean.",
    *each(
        "p.square().mean(dim=1, keepdim=True)",
        "p.square().sum(dim=1, keepdim=True)",
        "p.square().mean()",
        "p.var(1, correction=0, keepdim=True)",
    ),
    *each(_NORM, "(mean_square + 1e-8)", "p.norm(dim=1, keepdim=True).clamp(min=1e-12)", "1"),
)
pool_tokens.mistake(
    "weighted-sum-divided",
    "You divide the weighted sum by the number of tokens.",
    "The weights already add up to 1. For very small vectors the extra division changes the result.",
    *each(".sum(dim=1)", ".mean(dim=1)", "<> / real.sum(dim=1, keepdim=True)"),
)
pool_tokens.mistake(
    "weights-not-normalised",
    "The weights of a row do not add up to 1.",
    "Divide by their sum, as `softmax` does. The norm hides the difference, except for very small vectors.",
    but({f"{_FILLED}.softmax(dim=1)": f"{_FILLED}\nweights = (weights - weights.amax(1, True)).exp()"}),
)
pool_tokens.mistake(
    "scores-clamped",
    "Scores that are far from 0 are cut to a limit.",
    "Different scores then get the same weight. `softmax` is safe for any finite scores.",
    but({"scores.float()": "scores.float().clamp(-50, 50)"}),
)
pool_tokens.mistake(shared.VALUES_RIGHT_GRADIENT_WRONG, but({"(mean_square +": "(mean_square.detach() +"}))
pool_tokens.mistake(pooling.OVERFLOWS, but({"mean_square =": "p = p.to(x.dtype)\nmean_square ="}))
pool_tokens.mistake(pooling.UNDERFLOWS, but({"+ 1e-8)": "+ x.new_tensor(1e-8))"}))
pool_tokens.mistake(mistakes.ROUNDED_TOO_EARLY, but({"scores.float()": "scores"}))
pool_tokens.mistake(mistakes.MASK_OVERFLOWS, but({_FILLED: "scores.masked_fill(~real, -1e9).float()"}))
pool_tokens.mistake(WRONG_DTYPE, but({".to(x.dtype)": ""}))
pool_tokens.mistake(INPUT_CHANGED, but({"masked_fill": "masked_fill_"}))
pool_tokens.mistake(WRONG_DEVICE, but({"+ 1e-8)": "+ torch.tensor([1e-8]))"}))

# master_update

_TO_MASTER, _COPY = (
    "master.grad = None if parameter.grad is None else parameter.grad.float()",
    "parameter.copy_(master)",
)
master_update.mistake(masters.NO_GRADIENTS, but({_TO_MASTER: "pass"}))
master_update.mistake(masters.NOT_COPIED_BACK, but({_COPY: "parameter = master.to(parameter.dtype)"}))
master_update.mistake(
    masters.MISPAIRED, but({"model.parameters()": "(p for p in model.parameters() if p.requires_grad)"})
)
master_update.mistake(masters.DTYPE_CHANGED, but({_COPY: "parameter.data = master.data"}))
master_update.mistake(
    masters.STALE_GRADIENTS,
    but({"model.zero_grad()": _CLEAR}),
    but({_TO_MASTER: "if parameter.grad is not None:\n    master.grad = parameter.grad.float()"}),
)
master_update.mistake(masters.GRADIENT_ALTERED, but({"grad.float()": "grad.half().float()"}))
master_update.mistake(masters.GRADIENT_NOT_PASSED, but({"is None": "is None or not parameter.grad.any()"}))
master_update.mistake(masters.OTHER_VALUES, but({"copy_(master)": "copy_(master.bfloat16())"}))
master_update.mistake(shared.ZEROS_NOT_NONE, but({"zero_grad()": "zero_grad(set_to_none=False)"}))
master_update.mistake(
    masters.MASTERS_ROUNDED, but({_STEP: f"for parameter, master in pairs:\n    master.data.copy_(parameter)\n{_STEP}"})
)
master_update.mistake(
    shared.MOMENTUM_LOST.because("The optimizer's `state` holds what it remembers. Clear only the gradients."),
    but({_STEP: f"{_STEP}\noptimizer.state.clear()"}),
)

# scaled_epoch

_UNSCALE, _NO_SKIP = "scaler.unscale_(optimizer)", "scaler.get_scale() >= old_scale"
_CLIP, _BACKWARD = "nn.utils.clip_grad_norm_(model.parameters(), max_norm)", "scaler.scale(loss).backward()"
scaled_epoch.mistake(
    shared.NOT_AVERAGED.because("Divide each loss by the number of micro-batches in its group."),
    but({" / len(group)": ""}),
)
scaled_epoch.mistake(
    "divided-by-another-count",
    "The losses of a group are divided by another number than the size of that group.",
    "Groups differ in size. Use the length of the group that you are in.",
    *each("len(group)", "len(groups)", "len(groups[0])", "max(map(len, groups))", "len(x)"),
)
scaled_epoch.mistake(shared.ONLY_LAST_COUNTS, but({_BACKWARD: f"{_CLEAR}\n{_BACKWARD}"}))
scaled_epoch.mistake(
    shared.STALE_GRADIENTS.because("Clear once for each group. The last group of an epoch leaves gradients too."),
    but({_CLEAR: "pass"}),
    but({_CLEAR: "if group is not groups[0]:\n    " + _CLEAR}),
)
scaled_epoch.mistake(
    shared.CLIPPED_BY_GROUP,
    but({"model.parameters()": 'optimizer.param_groups[0]["params"]'}),
    but({_CLIP: 'for part in optimizer.param_groups:\n    nn.utils.clip_grad_norm_(part["params"], max_norm)'}),
)
scaled_epoch.mistake(
    shared.CLIPPED_BY_ANOTHER_NORM, *each("(), max_norm)", "(), max_norm, 1)", "(), max_norm, math.inf)")
)
scaled_epoch.mistake(shared.CLIPPED_WHILE_SCALED, but({_UNSCALE: "pass"}))
scaled_epoch.mistake(shared.NOT_CLIPPED, but({_CLIP: "pass"}))
scaled_epoch.mistake(
    shared.CLIPPED_EACH_BATCH,
    but({_CLIP: "pass", _BACKWARD: f"{_BACKWARD}\n{_CLIP.replace('max_norm', 'max_norm * scaler.get_scale()')}"}),
)
scaled_epoch.mistake(
    shared.CLIPPED_IN_PIECES,
    but({_CLIP: "for p in model.parameters():\n    nn.utils.clip_grad_norm_(p, max_norm)"}),
    but({"clip_grad_norm_": "clip_grad_value_"}),
)
scaled_epoch.mistake(
    shared.OTHER_LIMIT, *each("(), max_norm)", "(), 1.0)", "(), max_norm / len(group))", "(), max_norm * len(group))")
)
scaled_epoch.mistake(shared.UNSCALED_TWICE, but({_UNSCALE: f"    {_UNSCALE}"}))
scaled_epoch.mistake(shared.STEPPED_ON_OVERFLOW, but({"scaler.step(optimizer)": _STEP}))
scaled_epoch.mistake(
    scaling.STEPPED_AFTER_SKIP,
    but({_NO_SKIP: "loss.isfinite()"}),
    but({">= old_scale": "> old_scale / 2"}),
    but({_CLIP: f"norm = {_CLIP}", _NO_SKIP: "not norm.isnan()"}),
)
scaled_epoch.mistake(scaling.GROWTH_TAKEN_FOR_SKIP, but({">=": "=="}))
scaled_epoch.mistake(scaling.SCHEDULER_MISCOUNTS, but({">=": ">"}))
scaled_epoch.mistake(watching.OTHER_KIND, but({_KIND: '"cpu"'}))

# time_step

_START, _END = "synchronize()\n        start = clock()", "synchronize()\n        times.append"
_MEDIAN, _WARM_UP = "statistics.median(times)", "range(warmup)"
time_step.mistake(mistakes.STEP_WITHOUT_GRADIENTS, but({"def time_step": "@torch.no_grad()\ndef time_step"}))
time_step.mistake(timing.NO_WARM_UP, but({_WARM_UP: "range(0)"}))
time_step.mistake(timing.CALLS_MISCOUNTED, but({_WARM_UP: "range(warmup or 1)"}))
time_step.mistake(timing.WARM_UP_COUNTED, but({_WARM_UP: "range(0)", "range(repeats)": "range(warmup + repeats)"}))
time_step.mistake(timing.STOPPED_EARLY, but({_END: "times.append"}))
time_step.mistake(
    timing.EARLIER_WORK,
    but({_START: "start = clock()"}),
    but({_START: "start = clock()", _WARM_UP + ":\n        step()": _WARM_UP + ":\n    step()\n    synchronize()"}),
)
time_step.mistake(timing.OTHER_CLOCK, but({"times = []": "times, clock = [], time.perf_counter"}))
time_step.mistake(timing.MEAN_TIME, but({_MEDIAN: "statistics.mean(times)"}))
time_step.mistake(
    timing.OTHER_TIME, *each(_MEDIAN, "min(times)", "times[repeats // 2]", "sorted(times)[round(repeats / 2) - 1]")
)
time_step.mistake(timing.TIMES_BLENDED, but({_MEDIAN: "statistics.mean(sorted(times)[1:-1] or times)"}))
time_step.mistake(timing.NOT_SECONDS, but({_MEDIAN: f"1000 * {_MEDIAN}"}))

# train_and_log

_PLAIN, _DUE = ".detach().float()", "count == every or done == len(batches)"
train_and_log.mistake(
    logs.READ_EVERY_STEP, but({_PLAIN: f"{_PLAIN}.cpu()"}), but({_PLAIN: ".item()", "total.item()": "total"})
)
train_and_log.mistake(mistakes.GRAPH_KEPT, but({".detach()": ""}))
train_and_log.mistake(mistakes.ROUNDED_TOO_EARLY, but({".float()": ""}))
train_and_log.mistake(logs.LAST_LOG_LOST, but({_DUE: "count == every"}))
train_and_log.mistake(logs.LAST_MEAN_TOO_SMALL, but({"/ count": "/ every"}))
train_and_log.mistake(logs.DONE_MISCOUNTED, but({"log(done": "log(done - 1"}))
train_and_log.mistake(logs.NOT_RESET, but({"/ count)\n            total, count = 0.0, 0": "/ count)\ncount = 0"}))
train_and_log.mistake(logs.BAD_LOSS_HIDDEN, but({_PLAIN: f"{_PLAIN}.nan_to_num()"}))
train_and_log.mistake(logs.LOGS_MISTIMED, but({"done == len(batches)": "batch is batches[-1]"}))
train_and_log.mistake(WRONG_DEVICE, but({"total = total +": "total = torch.zeros(1) + total +"}))
