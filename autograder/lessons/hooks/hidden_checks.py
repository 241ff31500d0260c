"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import Mistake, but
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.hooks import (
    capture_activations,
    clamp_gradient,
    grad_cam,
    normalise_gradients,
    patched,
    record_call,
    record_gradients,
    step_in_backward,
)
from autograder.lessons.hooks.mistakes import AXIS_SQUEEZED, OUTPUT_OVERWRITTEN

INPUT_FOR_OUTPUT = Mistake(
    "input-kept-for-output",
    "You used the layer's input where its output is wanted.",
    "A forward hook gets `(module, args, output)`. A pre-hook gets only the inputs.",
)
FIRST_ROW_KEPT = Mistake(
    "first-sample-only",
    "You kept only the first sample of the batch.",
    "The output is one tensor, not a tuple. So `output[0]` is its first row.",
)

capture_activations.mistake(INPUT_FOR_OUTPUT, but({"output.detach()": "args[0].detach()"}))
capture_activations.mistake(FIRST_ROW_KEPT, but({"output.detach()": "output[0].detach()"}))
capture_activations.mistake(
    "names-in-other-order",
    "The outputs are stored under each other's names.",
    "Hooks run in the order in which the modules finish, which need not be the order of `names`. Give each hook its "
    "own name.",
    but({"return activations": "return dict(zip(names, activations.values()))"}),
)
capture_activations.mistake(
    "output-flattened",
    "The values are right, but the output's axes were merged.",
    "Keep each output in the shape that it has.",
    *each("output.detach()", "output.detach().flatten(1)", "output.detach().flatten()"),
)

record_call.mistake(FIRST_ROW_KEPT, but({"output.detach()": "output[0].detach()"}))
record_call.mistake(
    "model-output-for-layer-output",
    "You recorded the model's output, not the layer's.",
    "More may happen after the layer. Take its output in a forward hook on `layer`.",
    but({"layer.register_forward_hook": "model.register_forward_hook"}),
)
record_call.mistake(
    "layer-called-directly",
    "The layer was called without one of its inputs.",
    "Only the model knows the layer's inputs. Call `model(x)`, not `layer(x)`, and return nothing from the pre-hook.",
    but({"model(x)": "layer(x)"}),
)
record_call.mistake(AXIS_SQUEEZED, but({"output.detach()": "output.detach().squeeze()"}))

patched.mistake(FIRST_ROW_KEPT, but({"edit(output)": "edit(output[0])"}))
patched.mistake(INPUT_FOR_OUTPUT, but({"edit(output)": "edit(args[0])"}))
patched.mistake(
    "input-edited",
    "Your edit changes the layer's input, not its output.",
    "What a pre-hook returns replaces the inputs. A forward hook gets the output as its third argument.",
    but({"forward_hook(lambda module, args, output: edit(output))": "forward_pre_hook(lambda m, a: (edit(a[0]),))"}),
)
patched.mistake(
    "edit-applied-twice",
    "The edit is applied twice to each output.",
    "Register one hook, and call `edit` once in it.",
    but({"edit(output)": "edit(edit(output))"}),
)
patched.mistake(
    "edit-added",
    "The edit's result is added to the output.",
    "It takes the place of the output. Return `edit(output)` alone.",
    but({"edit(output)": "output + edit(output)"}),
)
patched.mistake(
    "inner-modules-patched",
    "The modules inside the layer are patched too.",
    "`modules()` and `apply` reach every nested module. Put one hook on `layer` itself.",
    but(
        {
            "handle = layer.register_forward_hook(lambda module, args, output: edit(output))": (
                "handles = [m.register_forward_hook(lambda m, a, output: edit(output)) for m in layer.modules()]"
            ),
            "handle.remove()": "[handle.remove() for handle in handles]",
        }
    ),
)

_PAIR = "(grad_input[0].clone(), grad_output[0].clone())"
record_gradients.mistake(
    "loss-averaged",
    "Your backward pass starts from a mean of the model's output, not from its sum.",
    "A mean divides every gradient by the number of values. Use `model(x).sum()`.",
    *each(".sum()", ".mean()", ".sum(1).mean()", ".sum(0).mean()"),
)
record_gradients.mistake(
    "hook-on-the-model",
    "You recorded the gradients of the whole model, not of the layer.",
    "Register the hook on `layer`.",
    but({"layer.register": "model.register"}),
)
record_gradients.mistake(
    "same-gradient-twice",
    "Both items of a pair are the same gradient.",
    "The first item comes from `grad_input`, and the second from `grad_output`.",
    *each(_PAIR, "(grad_output[0], grad_output[0])", "(grad_input[0], grad_input[0])"),
)
record_gradients.mistake(
    FIRST_ROW_KEPT.because("One `[0]` takes the gradient out of its tuple. A second one takes its first row."),
    but({_PAIR: "(grad_input[0][0], grad_output[0][0])"}),
)
record_gradients.mistake(
    "gradient-summarised",
    "You recorded a summary of each gradient, not the gradient itself.",
    "Keep the whole tensor, with its signs. The caller can take a norm or a mean later.",
    *each(_PAIR, *(f"(grad_input[0].{how}, grad_output[0].{how})" for how in ["norm()", "mean(0)", "sum(0)", "abs()"])),
)

_TOTAL = "sum(gradient.sum() for gradient in grad_input if gradient is not None)"
_PRESENT = "[g for g in grad_input if g is not None]"
normalise_gradients.mistake(
    "total-of-grad-output",
    "Your hook works with `grad_output`, the gradient that arrives at the layer.",
    "The gradients for the layer's inputs are in `grad_input`, the second argument of a full backward hook.",
    but({_TOTAL: "grad_output[0].sum()"}),
)
normalise_gradients.mistake(
    "divided-by-a-mean",
    "You divided by a mean of the entries, not by their sum.",
    "The gradients sum to 1 only if the divisor is the sum of all their entries.",
    but({"gradient.sum()": "gradient.mean()"}),
    *each(_TOTAL, f"torch.cat([g.flatten() for g in {_PRESENT}]).mean()", f"{_TOTAL} / len({_PRESENT})"),
)
normalise_gradients.mistake(
    "divided-by-a-norm",
    "You divided by a norm, not by the sum of the entries.",
    "Here the gradients must sum to 1. A norm gives them a length of 1, which is something else.",
    but({"gradient.sum()": "gradient.norm()"}),
    but({_TOTAL: f"torch.cat([g.flatten() for g in {_PRESENT}]).norm()"}),
)
normalise_gradients.mistake(
    "total-for-each-row",
    "You have a total for each row, not one total for all the entries.",
    "`sum()` with no `dim` adds up every entry.",
    but({"gradient.sum()": "gradient.sum(-1, keepdim=True)", "total == 0": "(total == 0).all()"}),
)
normalise_gradients.mistake(
    "total-of-one-input",
    "Your total counts only one of the inputs.",
    "Add up the entries of every gradient that is not `None`. In a loop, that needs `+=`.",
    *each(_TOTAL, f"{_PRESENT}[0].sum()", f"{_PRESENT}[-1].sum()"),
)
normalise_gradients.mistake(
    "one-input-divided",
    "Only the first input's gradient is divided.",
    "Divide every gradient that is not `None`.",
    *(
        but({_TOTAL: total, "None if gradient is None else": f"gradient if gradient is not {_PRESENT}[0] else"})
        for total in (_TOTAL, f"{_PRESENT}[0].sum()")
    ),
)

_CLAMP = "gradient.clamp(-limit, limit)"
clamp_gradient.mistake(
    "rescaled-not-clamped",
    "You scaled the whole gradient down, so the entries inside the range shrink too.",
    "That is clipping by a norm. Here each entry is clamped by itself, and one inside the range stays as it is.",
    *each(
        _CLAMP,
        *(f"gradient * (limit / gradient.{size}).clamp(max=1)" for size in ["norm()", "abs().max()"]),
        *(f"gradient * limit / gradient.{size}" for size in ["norm()", "abs().max()"]),
        "gradient * min(1, limit / (gradient.norm() + 1e-6))",
    ),
)
clamp_gradient.mistake(
    "outliers-zeroed",
    "The entries outside the range become 0.",
    "Clamping moves each of them to the nearer end of the range.",
    *each(_CLAMP, "gradient * (gradient.abs() <= limit)", "torch.where(gradient.abs() > limit, 0, gradient)"),
)
clamp_gradient.mistake(
    "sign-lost",
    "The negative entries of the gradient lose their sign.",
    "The range goes from `-limit` to `limit`. An entry below it becomes `-limit`.",
    *each(
        _CLAMP,
        "gradient.clamp(0, limit)",
        "gradient.abs().clamp(max=limit)",
        "torch.where(gradient.abs() > limit, limit, gradient)",
    ),
)
clamp_gradient.mistake(
    "inside-entries-changed",
    "The entries that were already inside the range changed too.",
    "Clamping leaves them exactly as they are. Only an entry outside the range moves, to the nearer end.",
    *each(_CLAMP, "limit * gradient.sign()", "limit * (gradient / limit).tanh()"),
)
clamp_gradient.mistake(
    "bounds-swapped",
    "Every entry of the gradient becomes `-limit`.",
    "That happens when the two ends have changed places. The lower end comes first.",
    but({_CLAMP: "gradient.clamp(limit, -limit)"}),
)
clamp_gradient.mistake(
    "other-range",
    "You clamp to another range than the one from `-limit` to `limit`.",
    "Use `limit` as it is, for both ends. The example has `limit=1`, but the caller may give any limit.",
    *each("-limit, limit", "-1, 1", "-limit / 2, limit / 2"),
)
clamp_gradient.mistake(
    "parameter-returned-as-gradient",
    "Your hook returns the clamped parameter in place of the clamped gradient.",
    "The new gradient is the hook's argument. Clamp that.",
    but({_CLAMP: "parameter.detach().clamp(-limit, limit)"}),
)

_STEP = "parameter -= lr * parameter.grad"
step_in_backward.mistake(
    "climbs-the-gradient",
    "The parameters move along their gradients, not against them.",
    "That raises the loss. Subtract `lr` times the gradient.",
    but({"-=": "+="}),
)
step_in_backward.mistake(
    "rate-not-used",
    "The size of your update does not depend on `lr`.",
    "Multiply the gradient by `lr`. An optimizer that is not given `lr` uses its own default.",
    *each("lr *", "", "1e-3 *", "0.01 *", "0.1 *"),
)
step_in_backward.mistake(
    "not-plain-sgd",
    "Your update uses only the sign of each gradient, as Adam's first step does.",
    "Plain SGD moves a parameter by `-lr` times its gradient.",
    but({_STEP: f"{_STEP} / (parameter.grad.abs() + 1e-8)"}),
)
step_in_backward.mistake(
    "extra-in-update",
    "Your update has something that plain SGD does not: weight decay or a clamped gradient.",
    "Each parameter moves by exactly `-lr` times its gradient.",
    *each("* parameter.grad", "* (parameter.grad + 0.01 * parameter)", "* parameter.grad.clamp(-1, 1)"),
)
step_in_backward.mistake(
    "parameter-overwritten-by-step",
    "The parameter is replaced by its step, so its old value is lost.",
    "Add the step to the value that is there.",
    but({_STEP: "parameter.copy_(-lr * parameter.grad)"}),
)

_SCORE = "scores.gather(1, targets[:, None])"
_WEIGHTS = "gradient.mean(dim=(2, 3), keepdim=True)"
_MAPS = "F.relu((weights * outputs[0].detach()).sum(dim=1))"
grad_cam.mistake(
    OUTPUT_OVERWRITTEN,
    but({"return output.clone()": "outputs.append(output.clone())\nreturn outputs[1]", "[0].detach()": "[1].detach()"}),
)
grad_cam.mistake(
    "gradient-after-in-place",
    "Your gradient is the one for the ReLU's output, not for the layer's.",
    "After an in-place operation, the tensor that you kept stands for that operation's result. Pass a clone on "
    "to the rest of the model, or put a tensor hook on the output inside the forward hook.",
    but({"return output.clone()": "return None"}),
    but({"return output.clone()": "outputs.append(output.clone())", "[0].detach()": "[1].detach()"}),
)
grad_cam.mistake(
    "all-targets",
    "Each image's map uses the targets of all the images.",
    "`scores[:, targets]` has shape (N, N). Take one score from each row, with `gather` or with an index for the rows.",
    but({_SCORE: "scores[:, targets]"}),
)
grad_cam.mistake(
    "first-class-for-all-maps",
    "Every image's map is for the target of the first image.",
    "Each image has its own entry in `targets`. Take one score from each row, for example with `gather`.",
    but({_SCORE: "scores[:, targets[0]]"}),
)
grad_cam.mistake(
    "first-image-only",
    "Only the scores of the first image reach the backward pass.",
    "The other images then get a gradient of 0. Add up the target scores of all the images.",
    *each(_SCORE, "scores[0, targets[0]]", "scores[0, targets]", "scores.gather(1, targets[None])"),
)
grad_cam.mistake(
    "targets-ignored",
    "The maps are for the sum of all the scores, not for `targets`.",
    "Pick each image's score by its entry in `targets`.",
    but({_SCORE: "scores"}),
)
grad_cam.mistake(
    "softmax-before-gradient",
    "You took the gradient of a probability or of a loss, not of the score itself.",
    "A softmax mixes in the scores of the other classes, and `cross_entropy` has one inside. Use the raw score.",
    *each("scores.gather", "scores.softmax(1).gather", "scores.log_softmax(1).gather", "scores.sigmoid().gather"),
    *each(_SCORE, *(f"{sign}F.cross_entropy(scores, targets)" for sign in "+-")),
    but({_SCORE: "F.cross_entropy(scores, targets, reduction='sum')"}),
)
grad_cam.mistake(
    "pooled-over-batch",
    "The channel weights are averaged over the images too.",
    "Each image has its own weights. Take the mean over H and W only. Code that was written for one image often "
    "includes axis 0.",
    but({"dim=(2, 3)": "dim=(0, 2, 3)"}),
)
grad_cam.mistake(
    "gradient-not-pooled",
    "A channel's weight is not the mean of its gradient over both H and W.",
    "Each channel of each image gets one weight: the mean over the last two axes, with its sign.",
    *each(
        _WEIGHTS,
        "gradient",
        "gradient.amax(dim=(2, 3), keepdim=True)",
        *(f"gradient.mean(dim={axes}, keepdim=True)" for axes in [1, 2, 3, (1, 2), (1, 2, 3)]),
    ),
)
grad_cam.mistake(
    "negatives-removed-early",
    "Negative values are removed before the channels are added up.",
    "A channel can also count against the class. Keep every sign until after the sum.",
    *each(_WEIGHTS, f"{_WEIGHTS}.relu()", f"{_WEIGHTS}.abs()"),
    *each("gradient.mean", "gradient.relu().mean", "gradient.abs().mean"),
    but({_MAPS: "F.relu(weights * outputs[0].detach()).sum(dim=1)"}),
    but({".detach()": ".detach().relu()"}),
)
grad_cam.mistake(INPUT_FOR_OUTPUT, but({"append(output)": "append(args[0])"}))
grad_cam.mistake(
    "layer-run-on-images",
    "Your `A` comes from running the layer on the images themselves.",
    "Other layers may come before it. Take its output in a forward hook, while the whole model runs.",
    but({"outputs[0].detach()": "layer(x).detach()"}),
)
grad_cam.mistake(
    "first-weights-for-all",
    "Every image's map uses the channel weights of the first image.",
    "Each image has its own weights. Keep the batch axis of the gradient.",
    but({"(weights *": "(weights[0] *"}),
)
grad_cam.mistake(
    "score-negated",
    "Your maps show the evidence against the class.",
    "That comes from the gradient of minus the score, as in a loss. Use the score itself.",
    but({"scores.gather": "-scores.gather"}),
)
grad_cam.mistake(
    shared.SHAPES_DO_NOT_BROADCAST.because(
        "Most likely the weights have the shape (N, C), which is lined up with H and W. `keepdim=True` makes it "
        "(N, C, 1, 1)."
    ),
    but({", keepdim=True": ""}),
)
grad_cam.mistake(
    "negatives-flipped",
    "The map's negative values became positive, not 0.",
    "They are evidence against the class. Use a ReLU, not an absolute value.",
    but({"F.relu(": "torch.abs("}),
)
grad_cam.mistake(
    "maps-normalised",
    "The maps are rescaled so that their largest value is 1.",
    "People often do that to draw a map. This exercise asks for the values as they are.",
    *(
        but({f"return {_MAPS}": f"maps = {_MAPS}\nreturn {scaled}"})
        for scaled in [
            "maps / maps.max()",
            "maps / maps.amax((1, 2), keepdim=True)",
            "maps / (maps.amax((1, 2), keepdim=True) + 1e-8)",
        ]
    ),
)
grad_cam.mistake(
    shared.EXTRA_AXIS.because("The maps have the shape (N, H, W). Sum over the channels without `keepdim`."),
    but({"sum(dim=1)": "sum(dim=1, keepdim=True)"}),
)
grad_cam.mistake(
    "one-hot-too-short",
    "Your mask for the targets does not fit the scores.",
    "Unless you give it `num_classes`, `one_hot` stops at the largest target.",
    but({_SCORE: "(scores * F.one_hot(targets))"}),
)
grad_cam.mistake(
    "other-layer-used",
    "The maps are not for the layer that you were given.",
    "Put the hook on `layer`. It need not be a convolution.",
    but({"layer.register": "[m for m in model.modules() if isinstance(m, nn.Conv2d)][-1].register"}),
)
