"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import Mistake, but
from autograder.checking.programs import Edit, each
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import MOMENTUM_LOST, NOT_CLIPPED, OLD_SCORES, STALE_GRADIENTS, SUM_NOT_MEAN
from autograder.lessons.zero_grad import (
    accumulate,
    gan_step,
    step_two_models,
    step_two_optimizers,
    train_epoch,
    train_step,
)
from autograder.lessons.zero_grad.clearing import FROZEN_SKIPPED, NAN_SURVIVES
from autograder.lessons.zero_grad.epoch import CLIPPED_EACH_BATCH
from autograder.lessons.zero_grad.mistakes import NOT_AVERAGED, ONLY_LAST_COUNTS
from autograder.lessons.zero_grad.step import UPDATE_DOUBLED

CLEAR, STEP, BACKWARD = "optimizer.zero_grad()", "optimizer.step()", "loss.backward()"
CLIPPED_UNASKED = Mistake(
    "clipped-unasked",
    "The gradients are clipped, and this exercise does not ask for that.",
    "Clipping makes a large gradient smaller, so the update is no longer the one from this loss.",
)
FIRST_GROUP_CLEARED = Mistake(
    "first-group-cleared",
    "Only the optimizer's first parameter group is cleared.",
    "An optimizer can have several groups. Its `zero_grad()` clears them all.",
)
CLEAR_FIRST_GROUP = 'for p in optimizer.param_groups[0]["params"]: p.grad = None'

train_step.mistake(
    CLIPPED_UNASKED,
    *each(STEP, *(f"nn.utils.clip_grad_norm_(model.parameters(), {limit})\n{STEP}" for limit in (0.5, 1, 5, 10))),
    but({STEP: f"nn.utils.clip_grad_value_(model.parameters(), 1)\n{STEP}"}),
)
train_step.mistake(
    MOMENTUM_LOST.because("The optimizer's `state` holds what it remembers. Clear only the gradients."),
    but({CLEAR: f"{CLEAR}; optimizer.state.clear()"}),
)
train_step.mistake(FIRST_GROUP_CLEARED, but({CLEAR: CLEAR_FIRST_GROUP}))
train_step.mistake(
    shared.GRADIENT_RESCALED,
    *each(BACKWARD, "(loss / len(x)).backward()", "(loss * len(x)).backward()"),
)

OUTPUT, ENCODER, DECODER = "scale * decoder(encoder(x))", "encoder.zero_grad()", "decoder.zero_grad()"
step_two_models.mistake(STALE_GRADIENTS, but({CLEAR: ""}))
step_two_models.mistake(
    "loose-parameter-stale",
    "The gradient of `scale` is never cleared.",
    "Yours is exactly what comes out if it keeps growing. `scale` is in neither model, so clearing the models "
    "misses it.",
    but({CLEAR: f"{ENCODER}; {DECODER}"}),
)
step_two_models.mistake(
    "model-stale",
    "The gradients of at least one of the two models are never cleared.",
    "A module's `zero_grad()` clears that module's parameters only. Clear through something that holds every "
    "tensor that you train.",
    *each(CLEAR, ENCODER, DECODER, *(f"scale.grad = None; {one}" for one in ("", ENCODER, DECODER))),
)
step_two_models.mistake(FIRST_GROUP_CLEARED, but({CLEAR: CLEAR_FIRST_GROUP}))
step_two_models.mistake(
    "encoder-cut-off",
    "No gradient reaches the encoder.",
    "Its gradient has to flow back through the code that it makes. `.detach()` and `torch.no_grad()` cut that path.",
    but({"encoder(x)": "encoder(x).detach()"}),
)
step_two_models.mistake(
    "scale-cut-off",
    "No gradient reaches `scale`.",
    "`.detach()`, `.data` and `.item()` give its value with no path back. Multiply by the parameter itself.",
    *each("scale *", "scale.detach() *", "scale.item() *", "float(scale) *"),
)
step_two_models.mistake(
    "only-scale-trains",
    "No gradient reaches the two models.",
    "Their gradients have to flow back through the decoder's output. `.detach()` and `torch.no_grad()` cut that path.",
    but({OUTPUT: f"{OUTPUT}.detach()"}),
)
step_two_models.mistake(
    "scale-left-out",
    "Your loss does not use `scale`.",
    "The decoder's output is multiplied by `scale` before it is compared with `x`.",
    but({"scale * ": ""}),
)
step_two_models.mistake(
    "scale-misplaced",
    "`scale` is applied in another way than in the exercise's formula.",
    "It multiplies the decoder's output, and nothing else: not the input, the code, the target or the loss.",
    *each(OUTPUT, "decoder(scale * encoder(x))", "decoder(encoder(x) * scale)"),
    *each(f"{OUTPUT}, x)", "decoder(encoder(x)), scale * x)", "decoder(encoder(x)), x / scale)"),
    but({"scale *": "scale +"}),
    but({"scale * ": "", "F.mse_loss": "scale * F.mse_loss"}),
)
step_two_models.mistake(
    SUM_NOT_MEAN,
    *each("), x)", '), x, reduction="sum")', '), x, reduction="sum") / len(x)'),
    but({"), x)": '), x, reduction="none").sum(1).mean()'}),
)
step_two_models.mistake(
    shared.NOT_SQUARED_ERROR.because("Use `F.mse_loss` as it is: no absolute values, no root and no factor."),
    *each("F.mse_loss", "F.l1_loss", "F.smooth_l1_loss", "0.5 * F.mse_loss"),
    but({"), x)": "), x).sqrt()"}),
)
step_two_models.mistake(UPDATE_DOUBLED, but({BACKWARD: "(2 * loss).backward()"}))
step_two_models.mistake(
    CLIPPED_UNASKED,
    *each(
        STEP,
        *(
            f"nn.utils.clip_grad_norm_([*encoder.parameters(), *decoder.parameters(), {more}], 1)\n{STEP}"
            for more in ("", "scale")
        ),
    ),
)

FAST, SLOW = "fast.zero_grad()", "slow.zero_grad()"
step_two_optimizers.mistake(
    "slow-gradients-lost",
    "The slow optimizer steps with the last batch's gradient only.",
    "Yours is exactly what comes out if the slow layer's gradients are cleared at every batch. "
    "`model.zero_grad()` clears both layers; an optimizer's `zero_grad()` clears only its own.",
    but({"loss_fn(model": "model.zero_grad()\nloss_fn(model"}),
)
step_two_optimizers.mistake(
    "slow-never-cleared",
    "The slow optimizer's gradients are not cleared after its step.",
    "Its second step then uses the first group of batches again. `fast.zero_grad()` does not reach them.",
    but({SLOW: ""}),
)
step_two_optimizers.mistake(
    "fast-not-cleared",
    "The fast optimizer's gradients are not cleared at every batch.",
    "Each of its steps should use one batch. `slow.zero_grad()` does not reach its parameters.",
    but({FAST: ""}),
    but({FAST: "", SLOW: "model.zero_grad()"}),
    but({FAST: f"if count % every: {FAST}"}),
)
step_two_optimizers.mistake(STALE_GRADIENTS, but({FAST: "", SLOW: ""}))
step_two_optimizers.mistake(
    "loss-divided",
    "Each loss is divided by `every`.",
    "Then both optimizers get too little: `fast` needs the whole gradient of its batch, and `slow` needs the sum.",
    but({"loss_fn(model(x), y)": "(loss_fn(model(x), y) / every)"}),
)
step_two_optimizers.mistake(
    "slow-averaged",
    "The slow optimizer steps with the mean of its gradients, not with their sum.",
    "In this exercise it uses what has added up in `.grad`, with no division.",
    but(
        {
            "slow.step()": "for p in [p for group in slow.param_groups for p in group['params']]:\n"
            "    if p.grad is not None: p.grad /= every\nslow.step()"
        }
    ),
)
step_two_optimizers.mistake(
    FIRST_GROUP_CLEARED,
    *(but({f"{name}.zero_grad()": CLEAR_FIRST_GROUP.replace("optimizer", name)}) for name in ("fast", "slow")),
)

COUNT, SHARE = "sum(len(x) for x, _ in micro_batches)", "len(x) / samples"
accumulate.mistake(
    "samples-miscounted",
    "The weights of the micro-batches do not add up to 1.",
    "Each weight is `len(x)`, divided by the sum of `len(x)` over all the micro-batches. `numel()` counts values, not "
    "samples, and the length of a pair `(x, y)` is always 2.",
    *each(COUNT, *(f"sum({size} for x, y in micro_batches)" for size in ("x.numel()", "y.numel()", "2"))),
    *each(COUNT, *(f"len(micro_batches) * len(micro_batches[{place}][0])" for place in (0, -1))),
    *each(COUNT, "len(micro_batches) * max(len(x) for x, _ in micro_batches)", "len(micro_batches)"),
    *each(SHARE, "x.numel() / samples", "y.numel() / samples", "samples / len(x)"),
    but({COUNT: "0", "loss = ": "samples += len(x)\nloss = "}),
)
accumulate.mistake(
    "gradient-divided-again",
    "The gradient is also divided by the number of micro-batches.",
    "If each loss is weighted by its share of the samples, the sum of the gradients is already the mean.",
    but({BACKWARD: "(loss / len(micro_batches)).backward()"}),
)
accumulate.mistake(
    "loss-weighted-twice",
    "In the loss that you return, each micro-batch is weighted twice.",
    "The loss that you call `backward()` on already has its weight. Add its value as it is.",
    *each("loss.item()", "loss.item() * len(x)", f"loss.item() * {SHARE}"),
)
accumulate.mistake(
    FROZEN_SKIPPED,
    but({"model.zero_grad()": "for p in model.parameters():\n    if p.requires_grad: p.grad = None"}),
)
accumulate.mistake(
    NAN_SURVIVES,
    but({"model.zero_grad()": "for p in model.parameters():\n    if p.grad is not None: p.grad *= 0"}),
)
accumulate.mistake(
    CLIPPED_UNASKED, but({"return total": "nn.utils.clip_grad_norm_(model.parameters(), 1)\nreturn total"})
)

CLIP, MEAN, INNER = "nn.utils.clip_grad_norm_(model.parameters(), max_norm)", " / len(group)", ").backward()"
DIVIDE = "for p in model.parameters(): p.grad /= len(group)"
HELD = "held = [p.grad for p in model.parameters()]"


def with_window_too(changes: dict[str, str]) -> list[Edit]:
    """A loop with a counter often has a second fault: it divides every loss by `window`."""
    return [but(changes), but({MEAN: " / window", **changes})]


def in_each_style(changes: dict[str, str]) -> list[Edit]:
    """What is left in `.grad` is divided again if the division comes after the group."""
    return [*with_window_too(changes), but({MEAN: "", CLIP: f"{DIVIDE}\n{CLIP}", **changes})]


def by_hand(norm: str, factor: str = "min(1, max_norm / norm)") -> Edit:
    return but({CLIP: f"{HELD}\nnorm = {norm}\nfor g in held: g *= {factor}"})


train_epoch.mistake(STALE_GRADIENTS, *in_each_style({CLEAR: ""}))
train_epoch.mistake(
    "cleared-per-epoch",
    "The gradients are cleared once per epoch, not once per update.",
    "Yours is exactly what comes out if they pile up through the epoch. Clear inside the loop, once for each `step()`.",
    *in_each_style({CLEAR: f"if start == 0: {CLEAR}"}),
)
train_epoch.mistake(
    ONLY_LAST_COUNTS,
    *with_window_too({"(loss_fn": f"{CLEAR}\n(loss_fn"}),
    but({"(loss_fn": f"{CLEAR}\n(loss_fn", MEAN: ""}),
)
train_epoch.mistake(NOT_AVERAGED, but({MEAN: ""}))
train_epoch.mistake(
    "last-window-too-small",
    "The last, shorter group is divided by the full `window`.",
    "Its mean needs the number of batches that it really has.",
    *each(MEAN, " / window", " / min(window, len(batches))"),
)
train_epoch.mistake(
    "group-miscounted",
    "A group's gradient is not divided by the number of its batches.",
    "The mean needs one division, by the length of this group. The numbers of samples and of all the batches play no "
    "part in it.",
    *each(MEAN, " / len(batches)", " / len(x)", f"{MEAN} / len(x)", MEAN * 2, " / (len(batches) % window or window)"),
)
train_epoch.mistake(NOT_CLIPPED, *with_window_too({CLIP: ""}))
train_epoch.mistake(
    "last-window-not-clipped",
    "The last, shorter group is not clipped.",
    "Its update needs all that the others get: the mean, the clipping, the step and the clearing.",
    *with_window_too({CLIP: f"if len(group) == window: {CLIP}"}),
)
train_epoch.mistake(
    "last-window-not-cleared",
    "The gradient of the last, shorter group leaks into the next epoch.",
    "The next call finds it in `.grad` and adds to it. Clear after that step too, or clear before each group.",
    *in_each_style({CLEAR: "", STEP: f"{STEP}\nif len(group) == window: {CLEAR}"}),
)
train_epoch.mistake(
    "only-first-clipped",
    "Only the first update of the epoch is clipped.",
    "That happens if you keep `model.parameters()` in a variable: it is a generator, so it is empty after one use.",
    but({CLIP: f"if start == 0: {CLIP}"}),
)
train_epoch.mistake(
    "clipped-before-mean",
    "The sum of the gradients is clipped, and divided afterwards.",
    "The update is then smaller than `max_norm` allows. Take the mean first, and clip that.",
    but({MEAN: "", CLIP: f"{CLIP}\n{DIVIDE}"}),
)
train_epoch.mistake(
    CLIPPED_EACH_BATCH,
    *with_window_too({CLIP: "", INNER: f"{INNER}\n{CLIP}"}),
    but(
        {
            CLEAR: "t = {}",
            f"{MEAN}{INNER}": f"{INNER}\n{CLIP}\nfor p in model.parameters(): t[p] = t.get(p, 0) + p.grad{MEAN}",
            "(loss_fn": f"{CLEAR}\n(loss_fn",
            STEP: f"for p in t: p.grad = t[p]\n{STEP}",
        }
    ),
    but({CLIP: DIVIDE, INNER: f"{INNER}\n{CLIP}", MEAN + ")": ")"}),
)
train_epoch.mistake(
    shared.CLIPPED_IN_PIECES,
    but({"clip_grad_norm_": "clip_grad_value_"}),
    but({CLIP: "for p in model.parameters(): nn.utils.clip_grad_norm_(p, max_norm)"}),
)
TOGETHER = "That changes the update's direction, and its norm can stay above `max_norm`. Clip everything in one call."
train_epoch.mistake(
    shared.CLIPPED_BY_GROUP.because(TOGETHER),
    but({CLIP: "for one in optimizer.param_groups: nn.utils.clip_grad_norm_(one['params'], max_norm)"}),
)
train_epoch.mistake(
    "clipped-by-layer",
    "Each part of the model is clipped by itself.",
    TOGETHER,
    but({CLIP: "for one in [*model.children()] or [model]: nn.utils.clip_grad_norm_(one.parameters(), max_norm)"}),
)
train_epoch.mistake(
    "first-group-clipped",
    "Only the optimizer's first parameter group is clipped.",
    "An optimizer can have several groups. `model.parameters()` gives the parameters of them all.",
    but({"model.parameters()": "optimizer.param_groups[0]['params']"}),
)
train_epoch.mistake(
    shared.CLIPPED_BY_ANOTHER_NORM.because(
        "The norm is the square root of the sum of all the squared values. That is the default of `clip_grad_norm_`."
    ),
    *each("(), max_norm)", "(), max_norm, 1)", "(), max_norm, torch.inf)"),
    by_hand("sum(g.norm() for g in held)"),
    by_hand("sum(g.square().sum() for g in held)"),
)
train_epoch.mistake(
    shared.SHORT_GRADIENT_STRETCHED.because(
        "Clipping only ever makes a gradient smaller. Leave it alone if its norm is within the limit."
    ),
    by_hand("sum(g.square().sum() for g in held).sqrt()", "max_norm / norm"),
)
train_epoch.mistake(
    shared.OTHER_LIMIT,
    *each("(), max_norm)", "(), 1.0)", "(), max_norm * window)", "(), max_norm * len(group))"),
)
train_epoch.mistake(
    shared.BATCHES_OUT_OF_ORDER.because(
        "A group holds the next `window` batches. Take the batches in their order. Each one belongs to exactly "
        "one group."
    ),
    *each("[start : start + window]", "[::-1][start : start + window]", "[start : start + window + 1]", "[:window]"),
    but({"len(batches), window)": "len(batches))"}),
    but({"batches[start : start + window]": "batches[start // window :: -(-len(batches) // window)]"}),
)
train_epoch.mistake(
    "early-batches-repeated",
    "The early batches of a group count more than once.",
    "That happens if you call `backward()` on a running total. Call it on each batch's own loss, or once on the total.",
    but({"for x, y in group": "for x, y in [one for i in range(len(group)) for one in group[: i + 1]]"}),
)
train_epoch.mistake(FIRST_GROUP_CLEARED, but({CLEAR: CLEAR_FIRST_GROUP}))

D_CLEAR, D_STEP, G_CLEAR, G_STEP = (f"{who}_{call}" for who in "dg" for call in (CLEAR, STEP))
REAL, FAKE = "F.softplus(-discriminator(real)).mean()", "F.softplus(discriminator(fake.detach())).mean()"
G_LOSS = "F.softplus(-discriminator(fake)).mean()"
D_CLEARED_LATE = {D_CLEAR: "", D_STEP: f"{D_STEP}\n{D_CLEAR}"}
NOT_DETACHED = {"fake.detach()": "generator(noise)", G_CLEAR: ""}

gan_step.mistake(
    "generator-loss-leaks",
    "The generator's loss leaked into the discriminator's update.",
    "`g_loss.backward()` passes through the discriminator and leaves gradients there too. Clear them before "
    "the discriminator's next `backward()`.",
    but(D_CLEARED_LATE),
)
gan_step.mistake(
    "discriminator-loss-leaks",
    "The discriminator's loss leaked into the generator's update.",
    "Unless the fakes are detached, `d_loss.backward()` reaches the generator too. Detach them there, or "
    "clear the generator after it.",
    but(NOT_DETACHED),
    but({**NOT_DETACHED, G_STEP: f"{G_STEP}\n{G_CLEAR}"}),
    but({**NOT_DETACHED, G_STEP: f"{G_STEP}\n{G_CLEAR}", **D_CLEARED_LATE}),
)
gan_step.mistake(
    STALE_GRADIENTS,
    but({G_CLEAR: ""}),
    but({D_CLEAR: ""}),
    but({G_CLEAR: "", D_CLEAR: ""}),
    but({G_CLEAR: "", **D_CLEARED_LATE}),
)
gan_step.mistake(
    OLD_SCORES,
    but({D_STEP: "", G_STEP: f"{D_STEP}\n{G_STEP}"}),
    but(
        {
            D_STEP: "",
            G_STEP: f"{D_STEP}\n{G_STEP}",
            "g_loss.backward()": "g_loss.backward(inputs=[*generator.parameters()])",
        }
    ),
)
gan_step.mistake(
    shared.DISCRIMINATOR_LOSS_HALVED,
    but({"d_loss.backward()": "(d_loss / 2).backward()"}),
)
gan_step.mistake(
    "discriminator-term-lost",
    "The discriminator learns from only one of its two terms.",
    "Its update needs the gradients of the real and of the fake term. Do not clear between them, and detach the "
    "fakes, not their scores.",
    but({f"{REAL} + ": ""}),
    but({f" + {FAKE}": ""}),
)
gan_step.mistake(
    "same-size-assumed",
    "A mean over the fakes is taken with the number of real samples.",
    "`real` and `noise` may have different numbers of samples. `.mean()` divides by the right one.",
    but({FAKE: FAKE.replace("mean()", "sum() / len(real)")}),
    but({term: term.replace("mean()", "sum() / len(real)") for term in (FAKE, G_LOSS)}),
)
gan_step.mistake(
    shared.DISCRIMINATOR_SIGNS,
    but({"-discriminator(real)": "discriminator(real)", "discriminator(fake.d": "-discriminator(fake.d"}),
    but({"-discriminator(real)": "discriminator(real)"}),
    but({"discriminator(fake.d": "-discriminator(fake.d"}),
    but({" + F.": " - F."}),
)
gan_step.mistake(
    shared.GENERATOR_LOWERS_SCORES,
    *each(G_LOSS, G_LOSS.replace("-", ""), f"-{G_LOSS}"),
)
gan_step.mistake(
    shared.OTHER_GAN_LOSS,
    *each(G_LOSS, f"-{G_LOSS.replace('-', '')}", "-discriminator(fake).mean()"),
    but(
        {
            "F.softplus(-discriminator(real))": "(-discriminator(real))",
            FAKE: "discriminator(fake.detach()).mean()",
            G_LOSS: "-discriminator(fake).mean()",
        }
    ),
    but({term: term.replace(")).mean", ").sigmoid()).mean") for term in (REAL, FAKE, G_LOSS)}),
    but({REAL: "F.binary_cross_entropy_with_logits(s := discriminator(real), torch.full_like(s, 0.9))"}),
)
gan_step.mistake(
    SUM_NOT_MEAN,
    *(
        but({term: term.replace("mean", "sum") for term in terms})
        for terms in ([REAL, FAKE], [G_LOSS], [REAL, FAKE, G_LOSS])
    ),
)
