"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import Mistake, but
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.scale import (
    accumulate_ddp,
    accumulation,
    average_gradients,
    averaging,
    backward_by_token,
    capped_mean,
    checkpoints,
    collate,
    evaluate,
    evaluation,
    fade_in,
    portable_state,
    recompiling,
    seed_worker,
    shard,
    sharding,
    skipping,
    step_together,
    workers,
)
from autograder.lessons.scale.mistakes import (
    DIVIDED_BY_RANKS_AGAIN,
    GRAPH_BREAK,
    NOT_WAITED_FOR,
    ONLY_RANK_ZERO,
    OUT_OF_STEP,
    OWN_GRADIENTS,
    RANKS_WEIGHED_EQUALLY,
    RESULT_OF_ONE_RANK,
    SUMMED_OVER_RANKS,
)

WORLD = "dist.get_world_size()"
TWO_ASSUMED = Mistake(
    "two-ranks-assumed", "Your code is right only for two ranks.", "`dist.get_world_size()` gives their number."
)
LAST_ONLY = Mistake(
    "only-exchanged-batch-counts",
    "Only the last micro-batch of each rank is in the gradient.",
    "The others must add up in `.grad`: call `backward()` for each, and do not clear between them.",
)

SHARE, DIVIDE = "dist.all_reduce(parameter.grad)", f"parameter.grad /= {WORLD}"
average_gradients.mistake(SUMMED_OVER_RANKS, but({DIVIDE: ""}))
average_gradients.mistake(OWN_GRADIENTS, but({SHARE: "dist.all_reduce(parameter.grad.clone())"}))
average_gradients.mistake(OUT_OF_STEP, but({"dist.all_reduce(users)": ""}))
average_gradients.mistake(averaging.ZEROS_FOR_UNUSED, but({"users > 0": "parameter.requires_grad"}))
average_gradients.mistake(GRADIENT_IS_NONE, but({"if parameter.grad is None": "if False"}))
average_gradients.mistake(NOT_WAITED_FOR, but({SHARE: "dist.all_reduce(parameter.grad, async_op=True)"}))
average_gradients.mistake(
    "divided-by-users",
    "A gradient is divided by the number of ranks that have one, not by all of them.",
    "The loss is the mean over all the ranks. One whose batch did not use the parameter adds a gradient of 0 to it.",
    but({WORLD: "users"}),
)
average_gradients.mistake(shared.DTYPES_DO_NOT_MATCH, but({"zeros_like(parameter)": "zeros(parameter.shape)"}))
average_gradients.mistake(
    shared.PRECISION_LOST, but({DIVIDE: f"{DIVIDE}\nparameter.grad.copy_(parameter.grad.float())"})
)
average_gradients.mistake(TWO_ASSUMED, but({WORLD: "2"}))
average_gradients.mistake(
    "rank-zero-gradient-copied",
    "Every rank gets the gradient of rank 0.",
    "The copies then stay equal, but only rank 0's data trains them. `broadcast` copies; `all_reduce` combines.",
    but({SHARE: "dist.broadcast(parameter.grad, 0)", DIVIDE: ""}),
)
average_gradients.mistake(ONLY_RANK_ZERO, but({SHARE: "dist.reduce(parameter.grad, 0)"}))
average_gradients.mistake(
    DIVIDED_BY_RANKS_AGAIN.because("`ReduceOp.AVG` already divides by the number of ranks. Divide only once."),
    but({DIVIDE: f"{DIVIDE} ** 2"}),
)
average_gradients.mistake(
    "gradient-lost-with-one-none",
    "A parameter gets no mean when some ranks have a gradient for it and others do not.",
    "One rank that has a gradient is enough. The others take part with zeros, and must keep the result too.",
    but({"users > 0": f"users == {WORLD}"}),
    but({"users > 0:": f"users < {WORLD}: parameter.grad = None\nelse:"}),
    but(
        {
            "users = ": "had = parameter.grad is not None\nusers = ",
            DIVIDE: f"{DIVIDE}\nif not had: parameter.grad = None",
        }
    ),
)
average_gradients.mistake(
    "zeros-taken-for-none",
    "A gradient of zeros is treated as if there were none.",
    "To an optimizer they differ. Let the ranks tell each other whether `.grad` is `None`, not what it holds.",
    but({DIVIDE: f"{DIVIDE}\nif not parameter.grad.any(): parameter.grad = None"}),
    but({"grad is not None": "grad is not None and parameter.grad.any()"}),
)

BLOCK, MEAN = "contextlib.nullcontext() if is_last else model.no_sync()", " / len(micro_batches)"
BACKWARD = "loss.backward()"
accumulate_ddp.mistake(
    accumulation.SYNCS_TOO_OFTEN,
    but({BLOCK: "contextlib.nullcontext()"}),
    but({"count == len(micro_batches)": "x is micro_batches[-1][0]"}),
)
accumulate_ddp.mistake(
    accumulation.FORWARD_OUTSIDE, but({BLOCK: "contextlib.nullcontext()", BACKWARD: f"with {BLOCK}: {BACKWARD}"})
)
accumulate_ddp.mistake(OWN_GRADIENTS, but({"start=1": "start=0"}), but({"model(x)": "model.module(x)"}))
accumulate_ddp.mistake(DIVIDED_BY_RANKS_AGAIN, but({MEAN: f"{MEAN} / {WORLD}"}))
accumulate_ddp.mistake(
    SUMMED_OVER_RANKS.because("DDP's mean over the ranks is what this exercise wants."),
    but({MEAN: f"{MEAN} * {WORLD}"}),
)
accumulate_ddp.mistake(
    "exchange-too-early",
    "The last micro-batch's gradient is not exchanged.",
    "An exchange averages what is in `.grad` at that moment. What is added later stays on its own rank.",
    *each(
        "count == len(micro_batches)", "count == 1", "count != len(micro_batches)", "count == len(micro_batches) - 1"
    ),
)
accumulate_ddp.mistake(
    "mean-over-ranks-only",
    "The gradient is a mean over the ranks, but a sum over the micro-batches.",
    "DDP divides by the number of ranks. Dividing by the number of micro-batches is left to you.",
    but({MEAN: ""}),
    but({MEAN: "", BACKWARD: f"(loss{MEAN} if is_last else loss).backward()"}),
)
accumulate_ddp.mistake(LAST_ONLY, but({"loss = ": "model.zero_grad()\nloss = "}))
accumulate_ddp.mistake(
    "micro-batches-miscounted",
    "The losses are not divided by the number of micro-batches.",
    "That is `len(micro_batches)`, for each of them. DDP divides by the ranks, and `loss_fn` by the samples.",
    *each(MEAN, f" / {WORLD}", " / len(x)"),
)
accumulate_ddp.mistake(
    "last-micro-batch-twice",
    "The last micro-batch counts twice.",
    "If it gets a pass of its own after the `no_sync()` block, leave it out of that block.",
    but({"enumerate(micro_batches,": "enumerate([*micro_batches, micro_batches[-1]],", "count ==": "count >"}),
)
accumulate_ddp.mistake(shared.LOSS_ARGUMENTS_SWAPPED, but({"model(x), y": "y, model(x)"}))
accumulate_ddp.mistake(shared.LOSS_FN_NOT_USED, but({"loss_fn(model": "F.mse_loss(model"}))
accumulate_ddp.mistake(
    accumulation.GRAPHS_PILE_UP,
    but({...: "(sum(loss_fn(model(x), y) for x, y in micro_batches) / len(micro_batches)).backward()"}),
)

RETURN, WIDTH = "return inputs, targets", "math.ceil(longest / multiple) * multiple"
collate.mistake(
    "padding-is-a-target",
    "The targets are filled up with a token, not with -100.",
    "The loss then counts the padding, and the model is trained to predict it.",
    *each("), -100)", "), pad)", "), 0)"),
)
collate.mistake(
    shared.PADDING_FOUND_BY_ID.because(
        "If `pad` is also the id that ends a text, the model never learns to stop. Go by each row's length."
    ),
    *each(
        RETURN,
        *(
            f"return inputs, targets.masked_fill({one}, -100)"
            for one in ("targets == pad", "inputs == pad", "targets == 0")
        ),
    ),
)
collate.mistake(
    "pad-id-ignored",
    "The inputs are not filled up with `pad`.",
    "0 may be a real token, and an embedding has no row for -100.",
    *each("), pad)", "), 0)", "), -100)"),
    but({RETURN: f"inputs[:, longest:] = 0\n{RETURN}"}),
)
collate.mistake(
    "last-token-in-inputs",
    "A short row's last id is among its inputs.",
    "That happens if you pad first and cut the last column off afterwards. Cut each row before you pad it.",
    but({"inputs[place, : len(row) - 1] = row[:-1]": "inputs[place, : min(len(row), longest)] = row[:longest]"}),
    but({"inputs[place, : len(row) - 1] = row[:-1]": "inputs[place, : len(row)] = row[:width]"}),
)
collate.mistake(
    "targets-are-the-inputs",
    "Each target is the input at the same place.",
    "The model would learn to copy. The target is the id that comes next.",
    but({"row[1:]": "row[:-1]"}),
)
collate.mistake(
    "width-not-rounded-up",
    "The width is not rounded up to a multiple of `multiple`.",
    "Divide the length of the longest input by `multiple`, round up, and multiply again.",
    but({WIDTH: "longest"}),
)
collate.mistake(
    "width-too-large",
    "The batch is wider than it needs to be.",
    "The longest input is one shorter than the longest row. If that length is a multiple already, it stays as it is.",
    but({WIDTH: "(longest // multiple + 1) * multiple"}),
)
collate.mistake(
    "rounded-before-the-shift",
    "The width is one less than a multiple of `multiple`.",
    "You rounded the length of the rows, and then cut one column off. Round the length of the inputs.",
    but({WIDTH: "math.ceil((longest + 1) / multiple) * multiple - 1"}),
)
collate.mistake(
    "rows-reordered",
    "The rows are sorted by their length.",
    "Keep the order of `rows`. The caller may have other data that belongs to each of them.",
    *each("enumerate(rows)", "enumerate(sorted(rows, key=len))", "enumerate(sorted(rows, key=len, reverse=True))"),
)
collate.mistake(
    "inputs-and-targets-swapped",
    "Your inputs are the targets.",
    "Return the inputs first. They start with a row's first id, and the targets with its second.",
    but({RETURN: "return targets, inputs"}),
)
collate.mistake(
    "batch-axis-second",
    "Each row is a column of your result.",
    "`pad_sequence` puts the batch on the second axis unless you pass `batch_first=True`.",
    but({RETURN: "return inputs.T, targets.T"}),
)
collate.mistake(
    "padded-at-the-start",
    "The padding is at the start of the rows.",
    "This exercise wants it at the end, so that each token keeps its position.",
    but(
        {
            "inputs[place, : len(row) - 1]": "inputs[place, 1 - len(row) :]",
            "targets[place, : len(row) - 1]": "targets[place, 1 - len(row) :]",
        }
    ),
)

COUNT, SUMMED, FACTOR = "dist.all_reduce(count)", ', reduction="sum") / count', f" * {WORLD}"
TOTAL, REAL = "dist.all_reduce(total)", "(targets != -100).sum()"
MEAN_OF_TOTALS = f"{TOTAL}\ntotal /= {WORLD}"
backward_by_token.mistake(
    DIVIDED_BY_RANKS_AGAIN.because(
        "Your count already covers all the ranks, and DDP then divides by their number. Multiply the loss by it."
    ),
    but({FACTOR: ""}),
)
backward_by_token.mistake(
    SUMMED_OVER_RANKS.because("Undo DDP's division once, and divide by the real tokens of all the ranks together."),
    but({FACTOR: FACTOR * 2}),
)
backward_by_token.mistake(
    RANKS_WEIGHED_EQUALLY,
    but({COUNT: "", FACTOR: "", TOTAL: MEAN_OF_TOTALS}),
    but({COUNT: "count = count.clamp(min=1)", FACTOR: "", TOTAL: MEAN_OF_TOTALS}),
    but({COUNT: ""}),
)
backward_by_token.mistake(
    shared.UNEQUAL_TOKENS.because(
        '`F.cross_entropy` divides by the real tokens of its own batch. Use `reduction="sum"`, and one divisor for all.'
    ),
    but({SUMMED: f") / len(micro_batches) / {WORLD}"}),
    but({SUMMED: f', reduction="sum") / {REAL}.clamp(min=1) / len(micro_batches) / {WORLD}'}),
    but({SUMMED: ") / count"}),
    but({COUNT: "", "loss = ": f"count = {REAL}\n{COUNT}\ncount = count * len(micro_batches)\nloss = "}),
)
backward_by_token.mistake(
    "real-tokens-miscounted",
    "The divisor is not the number of real tokens.",
    "Count the places whose target is not -100. `numel()` counts the padding too, `len()` counts rows, and 0 is a "
    "real token. A rank that has none must add 0 to the count, not 1.",
    but({COUNT: f"count = count.clamp(min=1)\n{COUNT}"}),
    *each(
        REAL,
        "torch.tensor(targets.numel())",
        "torch.tensor(len(targets))",
        "(targets > 0).sum()",
        "(targets != 0).sum()",
    ),
)
backward_by_token.mistake(
    shared.EMPTY_GIVES_NAN.because(
        'The mean of no tokens is NaN, and so is NaN times 0. With `reduction="sum"` such a batch gives 0.'
    ),
    but({SUMMED: f") * {REAL} / count"}),
)
backward_by_token.mistake(
    "gradient-not-divided-by-tokens",
    "The gradient comes from the sum of the tokens' losses, not from their mean.",
    "Divide by the count before `backward()`. Dividing the number that you return does not reach `.grad`.",
    *each("(loss * dist.get_world_size())", "(loss * count)", f"(loss * count{FACTOR})"),
)
backward_by_token.mistake(
    "divided-by-micro-batches-too",
    "The gradient is also too small by a factor of the number of micro-batches.",
    "The count of tokens already covers all the micro-batches. Their parts only need to add up.",
    but({FACTOR: f"{FACTOR}{MEAN}"}),
)
backward_by_token.mistake(
    shared.TARGETS_SHIFTED_AGAIN.because(
        "The targets are already shifted. The logits at a place belong to the target at the same place."
    ),
    but({"model(inputs)": "model(inputs)[:, :-1]", "targets.flatten()": "targets[:, 1:].flatten()"}),
)
backward_by_token.mistake(LAST_ONLY, but({"loss = ": "model.zero_grad()\nloss = "}))
backward_by_token.mistake(TWO_ASSUMED, but({WORLD: "2"}))
backward_by_token.mistake(OUT_OF_STEP, but({"loss = ": f"if not {REAL}: continue\nloss = ", "0.0": "torch.zeros(())"}))
backward_by_token.mistake(
    RESULT_OF_ONE_RANK,
    *each(TOTAL, "", f"total *= {WORLD}", f"total *= count / sum({REAL} for _, targets in micro_batches).clamp(min=1)"),
)
backward_by_token.mistake(
    "returned-loss-off-by-ranks",
    "The gradient is right, but the loss that you return is off by a factor of the number of ranks.",
    "That factor only undoes DDP's division of the gradients. The ranks' parts of the loss add up without it.",
    *each(TOTAL, MEAN_OF_TOTALS, f"{TOTAL}\ntotal *= {WORLD}"),
)
backward_by_token.mistake(
    OWN_GRADIENTS.because("Call `model`, not `model.module`, and not only inside `no_sync()`."),
    but({"model(inputs)": "model.module(inputs)"}),
)

SEED, PART = "seed + epoch", "order[rank:used:world_size]"
shard.mistake(sharding.SAME_EVERY_EPOCH, *each(SEED, "seed", "seed * epoch"))
shard.mistake(sharding.SEED_IGNORED, but({SEED: "epoch"}))
shard.mistake(sharding.OVERLAP, but({SEED: f"{SEED} + rank"}))
shard.mistake(sharding.SAME_SHARD, but({PART: "order[: size // world_size]"}))
shard.mistake(sharding.UNEQUAL, but({PART: "order[rank::world_size]"}))
shard.mistake(
    sharding.FILLED_UP,
    but({...: "return list(DistributedSampler(range(size), world_size, rank, seed=seed + epoch))"}),
)
shard.mistake(sharding.SAME_LEFT_OUT, but({"randperm(size,": "randperm(size - size % world_size,"}))
shard.mistake(sharding.KEEPS_ITS_SAMPLES, but({PART: "order[(order % world_size == rank) & (order < used)]"}))
shard.mistake(sharding.NOT_SHUFFLED, but({"randperm(size, generator=generator)": "arange(size).roll(seed + epoch)"}))
shard.mistake(sharding.NOT_REPEATABLE, but({", generator=generator": ""}), but({SEED: f"hash(str({SEED}))"}))
shard.mistake(sharding.GLOBAL_GENERATOR, but({"torch.Generator()": "torch.default_generator"}))

MINE, SCORE = f"samples[dist.get_rank() :: {WORLD}]", "totals += torch.tensor(score(sample))"
TOTALS = "dist.all_reduce(totals)"
evaluate.mistake(
    evaluation.SCORED_TWICE, but({MINE: "[samples[i] for i in DistributedSampler(samples, shuffle=False)]"})
)
evaluate.mistake(evaluation.NEVER_SCORED, but({MINE: f"{MINE}[: max(1, len(samples) // {WORLD})]"}))
evaluate.mistake(evaluation.NOT_SHARED, but({MINE: "samples"}))
evaluate.mistake(RESULT_OF_ONE_RANK, but({TOTALS: ""}))
evaluate.mistake(ONLY_RANK_ZERO, but({TOTALS: "dist.reduce(totals, 0)"}))
evaluate.mistake(RANKS_WEIGHED_EQUALLY, but({TOTALS: f"totals /= totals[1].item()\n{TOTALS}"}))
evaluate.mistake(
    OUT_OF_STEP, but({TOTALS: "", SCORE: "dist.all_reduce(one := torch.tensor(score(sample)))\ntotals += one"})
)
evaluate.mistake(
    "samples-weighed-equally",
    "Every sample counts the same, however many tokens it has.",
    "The mean is over tokens. Add up the losses, add up the counts, and divide once.",
    but({SCORE: "loss, count = score(sample)\ntotals += torch.tensor([loss / count, 1])"}),
)
evaluate.mistake(
    "loss-per-sample-not-token",
    "The total loss is divided by the number of samples.",
    "The mean is over tokens, so divide by the sum of the counts that `score` gives.",
    but({"loss / count": "loss / len(samples)"}),
)
evaluate.mistake(
    "mean-divided-by-ranks",
    "The result is too small by a factor of the number of ranks.",
    "The total loss divided by the total count is already the mean over all the ranks.",
    but({"loss / count": f"loss / count / {WORLD}"}),
)
evaluate.mistake(
    "sum-taken-for-a-mean",
    "Each sample's loss is multiplied by its number of tokens.",
    "`score` already gives the sum over the sample's tokens.",
    but({SCORE: "loss, count = score(sample)\ntotals += torch.tensor([loss * count, count])"}),
)

SEEDS = "[info.seed, rank]"
seed_worker.mistake(workers.NOT_RESEEDED, but({...: "np.random.seed(torch.initial_seed() % 2**32)"}))
seed_worker.mistake(workers.SAME_IN_WORKERS, but({SEEDS: "[info.seed - worker_id, rank]"}))
seed_worker.mistake(workers.SAME_IN_EPOCHS, but({SEEDS: "[worker_id, rank]"}))
seed_worker.mistake(workers.SAME_IN_RANKS, but({SEEDS: "info.seed"}))
seed_worker.mistake(workers.SEEDS_COLLIDE, *each(SEEDS, "info.seed + rank", "info.seed + worker_id + rank"))
seed_worker.mistake(workers.STREAMS_OVERLAP, but({SEEDS: "np.random.PCG64(info.seed).advance(rank)"}))
seed_worker.mistake(workers.NOT_REPEATABLE, *each(SEEDS, "", f"abs(hash(str({SEEDS})))"))

AGREE, TESTED, CLEAR = "dist.all_reduce(good, op=dist.ReduceOp.MIN)", "[loss, *gradients]", "optimizer.zero_grad()"
step_together.mistake(OUT_OF_STEP, but({BACKWARD: f"if not loss.isfinite(): return False\n{BACKWARD}"}))
step_together.mistake(skipping.DISAGREE, but({AGREE: ""}))
step_together.mistake(
    skipping.BAD_LOSS_ACCEPTED,
    but({TESTED: "gradients"}),
    but({"MIN": "MAX"}),
    but(
        {AGREE: "dist.all_reduce(bad := 1 - good)\ngood = bad != 1 and all(one.isfinite().all() for one in gradients)"}
    ),
)
step_together.mistake(skipping.BAD_GRADIENT_ACCEPTED, but({TESTED: "[loss]"}))
step_together.mistake(
    skipping.SKIP_LEAVES_TRACES, but({"if good:": "if not good: optimizer.zero_grad(False)\nif True:"})
)
step_together.mistake(skipping.GOOD_SKIPPED, but({AGREE: "dist.all_reduce(good)\ngood = good == 1"}))
step_together.mistake(shared.STALE_GRADIENTS, but({CLEAR: "", "if good:": f"if not good: {CLEAR}\nif good:"}))
step_together.mistake(
    skipping.GRADIENT_STAYS, but({CLEAR: ""}), but({CLEAR: "", "optimizer.step()": f"optimizer.step()\n{CLEAR}"})
)
step_together.mistake(shared.LOSS_ARGUMENTS_SWAPPED, but({"model(x), y": "y, model(x)"}))
step_together.mistake(DIVIDED_BY_RANKS_AGAIN, but({BACKWARD: f"(loss / {WORLD}).backward()"}))
step_together.mistake(
    SUMMED_OVER_RANKS.because("DDP has already exchanged the gradients in `backward()`."),
    but({BACKWARD: f"(loss * {WORLD}).backward()"}),
)

MASKED, CAPPED = "torch.where(real, losses, 0)", "mean * (limit / mean.detach().clamp(min=limit))"
NUMBER = "real.sum().clamp(min=1)"
capped_mean.mistake(GRAPH_BREAK, but({MASKED: "losses[real]"}), but({NUMBER: "max(real.sum().item(), 1)"}))
capped_mean.mistake(
    "cap-stops-the-gradient",
    "Above the limit, the value is right but the gradient is zero.",
    "A result that always equals `limit` has no slope. In the original, the factor `limit / mean.item()` is a "
    "constant to autograd. `.detach()` makes a tensor one.",
    but({CAPPED: "mean.clamp(max=limit)"}),
)
capped_mean.mistake(
    "cap-leaves-the-gradient",
    "Above the limit, the value is scaled down but the gradient is not.",
    "Subtracting a constant leaves the slope as it is. The original multiplies by one.",
    but({CAPPED: "mean - (mean.detach() - limit).clamp(min=0)"}),
)
capped_mean.mistake(
    "mask-times-nan",
    "A NaN in a place that is not real reaches your result.",
    "NaN times 0 is NaN. `torch.where` and `masked_fill` choose a value, and do not compute with the other.",
    but({MASKED: "(losses * real)"}),
)
capped_mean.mistake(
    "no-real-place-gives-nan",
    "With no real place, your result is NaN.",
    "It is 0 divided by 0. The original's first `if` was there for that. Keep the divisor at 1 or more.",
    but({NUMBER: "real.sum()"}),
)
capped_mean.mistake(
    "divided-by-all-places",
    "The sum is divided by the number of all the places, not of the real ones.",
    "A place that you set to 0 still counts in `.mean()`. Divide by `real.sum()`.",
    but({NUMBER: "real.numel()"}),
)
capped_mean.mistake(
    "mean-not-capped",
    "A mean above the limit is not scaled down.",
    "The original multiplies it by `limit / mean`, taken as a constant.",
    but({CAPPED: "mean"}),
)
capped_mean.mistake(
    "small-mean-raised",
    "A mean below the limit is scaled up to it.",
    "The factor must be 1 there. Clamp it from above, or clamp its divisor from below.",
    but({".clamp(min=limit)": ""}),
    but({"(limit / mean.detach().clamp(min=limit))": "(limit / mean.detach()).clamp(min=1)"}),
)
capped_mean.mistake(
    "each-loss-capped",
    "Each loss is limited by itself, before the mean.",
    "The original takes the mean first, and scales that.",
    but({MASKED: f"{MASKED}.clamp(max=limit)", CAPPED: "mean"}),
)
capped_mean.mistake(
    "no-gradient-at-zero-mean",
    "When the mean is 0, your gradient is 0 too.",
    "A real loss of 0 has a gradient too, so the factor must be 1 there. `mean / (mean + eps)` is 0 at a mean of 0.",
    but({CAPPED: "mean * (mean.clamp(max=limit) / mean.clamp(min=1e-12)).detach()"}),
)
capped_mean.mistake(
    shared.NAN_GRADIENT, but({CAPPED: "torch.where(mean > limit, mean * (limit / mean.detach()), mean)"})
)

BUFFER, FADED = 'self.register_buffer("count", torch.tensor(0))', "(self.count / self.steps).clamp(max=1)"
EXTRA_STATE = "def get_extra_state(self): return self.count\ndef set_extra_state(self, count): self.count = count"
fade_in.mistake(
    recompiling.RECOMPILES,
    but(
        {
            BUFFER: "self.count = 0",
            FADED: "min(self.count / self.steps, 1)",
            "def forward": f"{EXTRA_STATE}\ndef forward",
        }
    ),
)
fade_in.mistake(GRAPH_BREAK, but({FADED: "(self.count / self.steps if self.count < self.steps else 1)"}))
fade_in.mistake(recompiling.COUNT_NOT_SAVED, but({BUFFER: "self.count = torch.tensor(0)"}))
fade_in.mistake(
    "evaluation-is-counted",
    "A call in evaluation mode is counted too.",
    "Then each validation run moves the schedule on. `self.training` says which mode the module is in.",
    but({"if self.training": "if True"}),
)
fade_in.mistake(
    "counted-only-with-gradients",
    "A training call under `no_grad` is not counted.",
    "The mode of a module and `no_grad` are separate switches. Only `self.training` decides here.",
    but({"if self.training": "if self.training and torch.is_grad_enabled()"}),
)
fade_in.mistake(
    "no-fade-in-evaluation",
    "In evaluation mode, `x` comes back as it is.",
    "Validation would then measure another network than the one that is trained. Use the factor in both modes.",
    but({"if self.training": "if not self.training: return x\nif True"}),
)
fade_in.mistake(
    "counted-after-use",
    "The factor is one call behind.",
    "The first training call has `count = 1`, so add 1 before you use it.",
    but({"self.count / self.steps": "(self.count - int(self.training)) / self.steps"}),
)
fade_in.mistake(
    "count-starts-at-one",
    "The factor is one call ahead.",
    "A new module has made no calls, so its count starts at 0.",
    but({"torch.tensor(0)": "torch.tensor(1)"}),
)
fade_in.mistake(
    "factor-passes-one",
    "The factor goes on growing after it has reached 1.",
    "`clamp(max=1)` limits a tensor without an `if`.",
    but({".clamp(max=1)": ""}),
)

STRIP = 'key.replace("_orig_mod.", "")'
portable_state.mistake(
    checkpoints.DDP_NAME_KEPT,
    *each('getattr(model, "_orig_mod", model)', "model"),
    *each("isinstance(model, DDP)", "False"),
)
portable_state.mistake(
    checkpoints.COMPILED_NAME_KEPT, *each(STRIP, 'key.removeprefix("_orig_mod.")', 'key.replace("_orig_mod.", "", 1)')
)
portable_state.mistake(
    checkpoints.UNSAVED_BUFFER,
    but({"model.state_dict().items()": "[*model.named_parameters(), *model.named_buffers()]"}),
)
portable_state.mistake(
    checkpoints.OWN_NAME_LOST,
    but({STRIP: f'{STRIP}.replace("module.", "")'}),
    but({STRIP: f'{STRIP}.removeprefix("module.")'}),
)
portable_state.mistake(
    shared.BUFFERS_MISSING,
    but({"model.state_dict().items()": "model.named_parameters()"}),
    but({"model.state_dict().items()": "model.named_parameters(remove_duplicate=False)"}),
)
