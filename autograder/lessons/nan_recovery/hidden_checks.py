"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import but
from autograder.checking.programs import Edit
from autograder.lessons import mistakes as shared
from autograder.lessons.nan_recovery import guarded_step, resume, scaled_step, train_through_faults
from autograder.lessons.nan_recovery.scaling import CLIPPED_WHILE_SCALED

# guarded_step and scaled_step

_GRADIENTS = "[p.grad for p in model.parameters() if p.grad is not None]"
_ZEROS = "for p in model.parameters():\n    if p.grad is None{}:\n        p.grad = torch.zeros_like(p)\n"

for step, update in [(guarded_step, "optimizer.step()"), (scaled_step, "scaler.step(optimizer)")]:
    step.mistake(
        shared.LOSS_ARGUMENTS_SWAPPED.because("The model's output comes first, and the target second."),
        but({"loss_fn(model(x), y)": "loss_fn(y, model(x))"}),
    )
    step.mistake(
        shared.EXTRA_STEPS.because(
            "One call makes the update. If you use a scaler, `scaler.step` calls `optimizer.step()` for you."
        ),
        but({update: f"{update}\nif all(g.isfinite().all() for g in {_GRADIENTS}):\n    optimizer.step()"}),
    )
    step.mistake(
        "unused-parameter-moves",
        "A parameter that got no gradient was updated with a gradient of zeros.",
        "Weight decay and momentum then move it. Leave its `.grad` as None, so that the optimizer skips it.",
        *(but({update: _ZEROS.format(test) + update}) for test in ("", " and p.requires_grad")),
    )

_CLIP = "nn.utils.clip_grad_norm_(model.parameters(), max_norm)"
_EACH = f"for g in {_GRADIENTS}:\n    "

scaled_step.mistake(
    CLIPPED_WHILE_SCALED,
    but({"scaler.unscale_(optimizer)": "pass"}),
)
scaled_step.mistake(
    shared.NOT_CLIPPED.because("Clip after the gradients are unscaled and before the step."),
    but({_CLIP: "pass"}),
)
scaled_step.mistake(
    shared.CLIPPED_IN_PIECES.because(
        "That changes the direction of the gradient. Give all the parameters to one call of `clip_grad_norm_`."
    ),
    but({_CLIP: "for p in model.parameters():\n    nn.utils.clip_grad_norm_(p, max_norm)"}),
    but({"clip_grad_norm_": "clip_grad_value_"}),
)
scaled_step.mistake(
    shared.CLIPPED_BY_GROUP,
    but({_CLIP: 'for group in optimizer.param_groups:\n    nn.utils.clip_grad_norm_(group["params"], max_norm)'}),
    but({"model.parameters()": 'optimizer.param_groups[0]["params"]'}),
)
scaled_step.mistake(
    shared.CLIPPED_BY_ANOTHER_NORM,
    *(but({"(), max_norm)": f"(), max_norm, {kind})"}) for kind in ("1", "math.inf")),
    *(
        but({_CLIP: f"norm = sum({part} for g in {_GRADIENTS})\n{_EACH}g.mul_((max_norm / norm).clamp(max=1))"})
        for part in ("g.norm()", "g.square().sum()")
    ),
)
scaled_step.mistake(
    shared.SHORT_GRADIENT_STRETCHED,
    but({_CLIP: f"norm = nn.utils.get_total_norm({_GRADIENTS})\n{_EACH}g.mul_(max_norm / norm)"}),
)
scaled_step.mistake(
    "limit-scaled",
    "The scale was applied to `max_norm`, although the gradients were unscaled.",
    "After `unscale_` the gradients are the true ones, so the limit is `max_norm` itself.",
    but({"(), max_norm)": "(), max_norm * scaler.get_scale())"}),
)
scaled_step.mistake(
    "divided-by-scale-twice",
    "The gradients were divided by the scale twice.",
    "`scaler.step` does not know about a division that you made yourself. `scaler.unscale_` divides, and tells it.",
    but({"scaler.unscale_(optimizer)": f"{_EACH}g.div_(scaler.get_scale())"}),
    but({_CLIP: f"{_EACH}g.div_(scaler.get_scale())\n{_CLIP}"}),
)
scaled_step.mistake(
    shared.OTHER_LIMIT.because("Yours is clipped to 1. Use the limit that you are given."),
    but({"(), max_norm)": "(), 1.0)"}),
)

# train_through_faults

_CUT = 'group["lr"] *= factor'
_START = "bad, in_a_row = [], 0"
_RATES = '[group["lr"] for group in optimizer.param_groups]'
_GROUPS = "for group in optimizer.param_groups:"
_SAVE_IF_GOOD = {"rollback.save()": "if not in_a_row:\n    rollback.save()"}


def _from_rates(new_rate: str, changes: dict[str, str]) -> Edit:
    """A cut that starts from a list `rates`, which `changes` fills."""
    loop = "for group, rate in zip(optimizer.param_groups, rates):"
    return but({_GROUPS: loop, _CUT: f'group["lr"] = {new_rate}', **changes})


train_through_faults.mistake(
    "rate-not-lowered",
    "The learning rate is as high after a bad batch as before it.",
    "`restore()` brings back the saved rates, in new `param_groups`. So lower them after it, and look them up in "
    "`optimizer.param_groups` each time.",
    but({_CUT: "pass"}),
)
train_through_faults.mistake(
    "cuts-do-not-add-up",
    "Several bad batches in a row lower the rate only once.",
    "The second `restore()` brings back the rate from before the first cut. The snapshot must hold the lowered rate.",
    but(_SAVE_IF_GOOD),
)
train_through_faults.mistake(
    "first-group-only",
    "Only the first parameter group gets a lower rate.",
    "Each group in `optimizer.param_groups` has its own rate.",
    but({"optimizer.param_groups": "optimizer.param_groups[:1]"}),
)
train_through_faults.mistake(
    "last-group-only",
    "Only the last parameter group gets a lower rate.",
    "Each group in `optimizer.param_groups` has its own rate. Make the cut inside the loop over them.",
    but({"optimizer.param_groups": "optimizer.param_groups[-1:]"}),
)
train_through_faults.mistake(
    "one-rate-for-all-groups",
    "After a cut, all the parameter groups have the same rate.",
    "Each group has its own rate. Multiply each one's own.",
    _from_rates("rates[0] * factor", {"bad.append(index)": f"bad.append(index)\nrates = {_RATES}"}),
    but({_CUT: 'group["lr"] = optimizer.defaults["lr"] * factor ** len(bad)'}),
)
train_through_faults.mistake(
    "rate-read-before-restore",
    "The cut starts from the rate after the bad batch, not from the rate before it.",
    "`step` also steps the scheduler for a bad batch. Restore first, and read the rates after that.",
    _from_rates("rate * factor", {"rollback.restore()": f"rates = {_RATES}\nrollback.restore()"}),
)
train_through_faults.mistake(
    "cut-from-first-rate",
    "Each cut starts from the first rate, so the scheduler's changes are lost.",
    "Multiply the rate that the group has after `restore()`.",
    _from_rates("rate * factor ** len(bad)", {_START: f"{_START}\nrates = {_RATES}"}),
    _from_rates("rate * factor", {_START: f"{_START}\nrates = {_RATES}"}),
)
train_through_faults.mistake(
    "cut-too-often",
    "A bad batch multiplies the rate by `factor` more than once.",
    "The restored rate already holds the cuts that were made before the snapshot. Do not make those again.",
    *(but({"*= factor": f"*= factor ** {count}"}) for count in ("in_a_row", "len(bad)", 'len(group["params"])')),
    but({"*= factor": "*= factor ** len(bad)", **_SAVE_IF_GOOD}),
)
train_through_faults.mistake(
    "factor-ignored",
    "Each bad batch halves the rate, whatever `factor` is.",
    "Multiply by the `factor` that you are given.",
    but({"*= factor": "*= 0.5"}),
)
train_through_faults.mistake(
    "divided-by-factor",
    "A bad batch raises the rate.",
    "`factor` is below 1, so multiply by it. Do not divide.",
    but({"*= factor": "/= factor"}),
)
train_through_faults.mistake(
    "small-rate-wrong",
    "A rate that should become very small ends at another value.",
    "The likely cause is a lower limit, or rounding. This exercise wants neither: each cut multiplies by `factor`.",
    *(but({_CUT: f'group["lr"] = max(group["lr"] * factor, {floor})'}) for floor in (1e-4, 1e-5, 1e-6, 1e-7)),
)

# resume

resume.mistake(
    "schedule-applied-twice",
    "The scheduler's steps were applied again to a rate that already held them.",
    "The optimizer's state holds the present rate, and some schedulers multiply that rate at each step. Load the "
    "scheduler's `state_dict()` in place of stepping it again.",
    but(
        {
            "part.load_state_dict": "if part is not scheduler:\n    part.load_state_dict",
            'done = checkpoint["done"]': 'done = checkpoint["done"]\nfor _ in range(done):\n    scheduler.step()',
        }
    ),
)
