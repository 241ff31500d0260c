"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import but
from autograder.checking.mistakes import GRAPH_CUT, INPUT_CHANGED
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.memory import (
    chunked_loss,
    common,
    per_sample_gradients,
    quantise,
    recompute,
    run_checkpointed,
    saved_bytes,
    swish,
    train_truncated,
    training_bytes,
)
from autograder.lessons.memory.checkpoints import ACTIVATIONS_KEPT, DROPOUT_DRAWN_AGAIN, GENERATOR_MOVED
from autograder.lessons.memory.chunks import LOGITS_KEPT

# training_bytes

STORAGES = "storages = [value.untyped_storage() for value in values if torch.is_tensor(value)]"
TOTAL = "sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())"
TENSORS = "tensors = [value for value in values if torch.is_tensor(value)]"
WEIGHTS, GRADIENTS = "[*model.parameters(), *model.buffers()]", "parameter.grad for parameter in model.parameters()"
STATE = "value for state in optimizer.state.values() for value in state.values()"
BY_ADDRESS = "sum({t.untyped_storage().data_ptr(): SIZE for t in tensors}.values())"
IN_STORAGE = "t.untyped_storage().nbytes() // t.element_size()"

training_bytes.mistake(common.STORAGE_COUNTED_AGAIN, but({TOTAL: "sum(storage.nbytes() for storage in storages)"}))
training_bytes.mistake(common.VIEW_MEASURED, but({STORAGES: TENSORS, TOTAL: "sum(t.nbytes for t in tensors)"}))
training_bytes.mistake(
    common.VALUES_NOT_BYTES,
    but({STORAGES: TENSORS, TOTAL: BY_ADDRESS.replace("SIZE", IN_STORAGE)}),
    but({STORAGES: TENSORS, TOTAL: BY_ADDRESS.replace("SIZE", "t.numel()")}),
)
training_bytes.mistake(
    common.FOUR_BYTES_ASSUMED, but({STORAGES: TENSORS, TOTAL: BY_ADDRESS.replace("SIZE", f"4 * ({IN_STORAGE})")})
)
training_bytes.mistake(common.ONLY_FLOATS_COUNTED, *each("torch.is_tensor(value)", "<> and value.is_floating_point()"))
training_bytes.mistake(common.EQUAL_SIZES_MERGED, but({"storage.data_ptr()": "storage.nbytes()"}))
training_bytes.mistake(shared.BUFFERS_MISSING, but({WEIGHTS: "model.parameters()"}))
training_bytes.mistake(
    "unsaved-buffer-not-counted",
    "A buffer that is not in `state_dict()` is not counted.",
    "A buffer with `persistent=False` is left out of files, but it is in memory. `buffers()` lists it.",
    but({WEIGHTS: "model.state_dict().values()"}),
)
training_bytes.mistake(
    shared.FROZEN_SKIPPED.because("A frozen parameter takes memory, and so does a gradient that it still has."),
    but({WEIGHTS: "[*(p for p in model.parameters() if p.requires_grad), *model.buffers()]"}),
    but({GRADIENTS: f"{GRADIENTS} if parameter.requires_grad"}),
)
training_bytes.mistake(
    "gradients-estimated",
    "You count gradients that do not exist.",
    "A parameter has none before its first `backward()`, or if it is unused. Count the `.grad` tensors themselves.",
    *each(GRADIENTS, "model.parameters()", "p for p in model.parameters() if p.requires_grad"),
)
training_bytes.mistake(
    "only-optimized-gradients",
    "You count the gradients of the optimizer's parameters, not those of the model's.",
    "`backward()` also fills the `.grad` of a parameter that no optimizer holds. Go through the model's parameters.",
    but({GRADIENTS: 'p.grad for group in optimizer.param_groups for p in group["params"]'}),
)
training_bytes.mistake(
    "state-partly-counted",
    "Some tensors of the optimizer's state are not counted.",
    "Each optimizer has its own names, and AdamW's `step` is a tensor too. Count every tensor that is there.",
    *each(
        STATE,
        "<> if torch.is_tensor(value) and value.dim()",
        'state.get(key) for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")',
        'state.get(key) for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq", "step")',
        'v for p in optimizer.param_groups[0]["params"] for v in optimizer.state.get(p, {}).values()',
        "optimizer.state.values()",
        "v for p in model.parameters() for v in optimizer.state.get(p, {}).values()",
        "v for p, state in optimizer.state.items() if p.grad is not None for v in state.values()",
    ),
)
training_bytes.mistake(
    "bytes-multiplied-again",
    "You multiply a number of bytes by the size of a value.",
    "The size of an untyped storage is already in bytes.",
    but({STORAGES: TENSORS, TOTAL: BY_ADDRESS.replace("SIZE", "t.untyped_storage().nbytes() * t.element_size()")}),
)
training_bytes.mistake(
    "state-estimated",
    "You work out the optimizer's state from the size of the weights.",
    "The state differs between optimizers, and is empty before the first step. Count the tensors that are there.",
    *each(f"count({STATE})", "2 * count(model.parameters())", "2 * count(model.parameters()) * bool(optimizer.state)"),
)

# saved_bytes

NOTE, OWN = "storages[storage.data_ptr()] = storage", "[*model.parameters(), *model.buffers()]"
SUM = "sum(storage.nbytes() for address, storage in storages.items() if address not in own)"
OVER_TENSORS = "sum(SIZE for t in storages.values() if t.untyped_storage().data_ptr() not in own)"
NOTE_TENSOR = "storages[storage.data_ptr()] = tensor.detach()"
OWN_ADDRESS = "tensor.untyped_storage().data_ptr() for"

saved_bytes.mistake(
    common.STORAGE_COUNTED_AGAIN,
    *(
        but({NOTE: f"storages[{key}] = tensor.detach()", SUM: OVER_TENSORS.replace("SIZE", size)})
        for key, size in [
            ("len(storages)", "t.untyped_storage().nbytes()"),
            ("tensor.data_ptr()", "t.untyped_storage().nbytes()"),
        ]
    ),
)
saved_bytes.mistake(common.VIEW_MEASURED, but({NOTE: NOTE_TENSOR, SUM: OVER_TENSORS.replace("SIZE", "t.nbytes")}))
saved_bytes.mistake(common.VALUES_NOT_BYTES, but({NOTE: NOTE_TENSOR, SUM: OVER_TENSORS.replace("SIZE", IN_STORAGE)}))
saved_bytes.mistake(
    common.FOUR_BYTES_ASSUMED, but({NOTE: NOTE_TENSOR, SUM: OVER_TENSORS.replace("SIZE", f"4 * ({IN_STORAGE})")})
)
saved_bytes.mistake(common.ONLY_FLOATS_COUNTED, but({NOTE: f"if tensor.is_floating_point(): {NOTE}"}))
saved_bytes.mistake(
    "weights-counted-as-saved",
    "Saved weights are in your count.",
    "A Linear layer saves a transposed view of its weight, which is not a `Parameter` and has another `id`. Compare "
    "the addresses of the storages.",
    but({" if address not in own": ""}),
    but({" if address not in own": "", NOTE: f"if not isinstance(tensor, nn.Parameter): {NOTE}"}),
    but(
        {
            " if address not in own": "",
            NOTE: f"if not any(tensor is t for t in {OWN}): {NOTE}",
        }
    ),
)
saved_bytes.mistake(
    "frozen-weights-counted-as-saved",
    "A saved weight that is frozen is in your count.",
    "The model holds it anyway, whether it trains or not.",
    but({"*model.parameters()": "*(p for p in model.parameters() if p.requires_grad)"}),
)
saved_bytes.mistake(
    "all-weights-subtracted",
    "You subtract the bytes of all the parameters, saved or not.",
    "Autograd saves only some of them. Leave a storage out if its address is that of a parameter or a buffer.",
    *each(" if address not in own)", *(f") - sum(t.nbytes for t in {own})" for own in (OWN, "model.parameters()"))),
)
saved_bytes.mistake(
    "only-differentiable-counted",
    "A saved tensor that needs no gradient is not counted.",
    "Inputs, ids and masks are saved too, for the gradients of other tensors.",
    but({NOTE: f"if tensor.requires_grad: {NOTE}"}),
)
saved_bytes.mistake(
    "saved-scalar-not-counted",
    "A saved tensor with no axes is not counted.",
    "Count all that `pack` is given, however small. It is never given the 2 in `x * 2`.",
    but({NOTE: f"if tensor.dim(): {NOTE}"}),
)
saved_bytes.mistake(
    "output-counted-as-saved",
    "The model's output is in your count, although autograd did not save it.",
    "Count only what `pack` is given.",
    but({"model(x)": "pack(model(x))"}),
)
saved_bytes.mistake(
    "measured-with-other-flag",
    "The model gets a tensor with another `requires_grad` than `x` has.",
    "What autograd saves depends on which gradients are needed. Give the model `x` itself.",
    *each("model(x)", "model(x.detach())", "model(x.detach().requires_grad_(x.is_floating_point()))"),
)
saved_bytes.mistake(
    "buffers-counted-as-saved",
    "A saved buffer is in your count.",
    "The model holds it anyway. Leave out the storage of everything in `buffers()`, in `state_dict()` or not.",
    *each(OWN, "model.parameters()", "model.state_dict().values()"),
)
saved_bytes.mistake(
    "tensor-address-for-storage",
    "A weight or a buffer that starts inside a longer storage is in your count.",
    "`tensor.data_ptr()` is the address of the tensor's first value, and its storage may start earlier. Compare "
    "`untyped_storage().data_ptr()` on both sides.",
    but({OWN_ADDRESS: "tensor.data_ptr() for"}),
    but({OWN_ADDRESS: "(tensor if isinstance(tensor, nn.Parameter) else tensor.untyped_storage()).data_ptr() for"}),
    but({OWN_ADDRESS: "tensor.data_ptr() for", NOTE: "storages[tensor.data_ptr()] = storage"}),
)
saved_bytes.mistake(
    "input-miscounted",
    "The storage of `x` is not counted as the exercise says.",
    "It counts, in full, if autograd saves it, and not otherwise. Give the model `x` itself, and no copy.",
    but({OWN: "[x, *model.parameters(), *model.buffers()]"}),
    but({"storages = {}": "storages = {x.untyped_storage().data_ptr(): x.untyped_storage()}"}),
    but({"model(x)": "model(x.clone())"}),
)
saved_bytes.mistake(
    "address-reused",
    "Two storages are counted as one, because the second got the address of the first.",
    "If `pack` keeps neither the tensor nor its storage, the storage is freed during the pass. Keep each one alive "
    "until you have finished counting.",
    but(
        {
            NOTE: "storages[storage.data_ptr()] = storage.nbytes()",
            SUM: SUM.replace(".nbytes()", ""),
            "tensor.detach()": "None",
        }
    ),
)
saved_bytes.mistake(
    "nothing-saved",
    "Your count is 0, although the pass saves tensors.",
    "The model must run inside the `with` block of the hooks. Under `torch.no_grad()`, autograd saves nothing.",
    but({"model(x)": "with torch.no_grad(): model(x)"}),
)
saved_bytes.mistake(
    shared.RAN_IN_OTHER_MODE.because("Dropout saves a mask in training mode, and nothing in evaluation mode."),
    *each("model(x)", *(f"was = model.training\nmodel.train({mode})(x)\nmodel.train(was)" for mode in (True, False))),
)

# run_checkpointed

CALL = "checkpoint(run_group, blocks[start : start + every], x, use_reentrant=False)"
LOOP, GROUP = "for start in range(0, len(blocks), every):", "blocks[start : start + every]"

run_checkpointed.mistake(common.LEFT_OUT_OF_GRAPH, but({"=False": "=True"}))
run_checkpointed.mistake(DROPOUT_DRAWN_AGAIN, but({"=False": "=False, preserve_rng_state=False"}))
run_checkpointed.mistake(
    "nothing-recomputed",
    "No block runs again in the backward pass, so all the activations are kept.",
    "Give `checkpoint` a function and its arguments, not the function's result. The blocks must run inside it.",
    but({CALL: f"run_group({GROUP}, x)"}),
)
run_checkpointed.mistake(
    "checkpoint-for-each-block",
    "Each block is a checkpoint of its own, whatever `every` is.",
    "Then every block's input is kept. Run the loop over a group inside one call of `checkpoint`.",
    but({LOOP: f"every = 1\n{LOOP}"}),
)
run_checkpointed.mistake(
    "one-checkpoint-for-all",
    "All the blocks are in one checkpoint.",
    "The backward pass then brings all the activations back at once, and the peak is as high as before.",
    but({LOOP: f"every = len(blocks)\n{LOOP}"}),
)
run_checkpointed.mistake(
    "every-as-number-of-groups",
    "You made `every` groups, not groups of `every` blocks.",
    "`every` is the size of a group.",
    *each(LOOP, "every = -(-len(blocks) // every)\n<>", "every = max(1, len(blocks) // every)\n<>"),
)
run_checkpointed.mistake(
    "some-blocks-not-checkpointed",
    "Some blocks run outside any checkpoint.",
    "Their activations are kept. Every group is a checkpoint here, also the last one, a frozen one, and one whose "
    "input needs no gradient.",
    *each(
        CALL,
        *(
            f"<> if {condition} else run_group({GROUP}, x)"
            for condition in (
                "start + every < len(blocks)",
                "start + every <= len(blocks)",
                "start",
                "x.requires_grad",
                "blocks[0].training",
                f"len({GROUP}) > 1",
                "any(p.requires_grad for p in blocks[start].parameters())",
            )
        ),
    ),
    but(
        {
            LOOP: "for start in range(len(blocks)):",
            CALL: f"blocks[start](x, allowed) if start % every else {CALL.replace('+ every', '+ 1')}",
        }
    ),
)
run_checkpointed.mistake(
    "last-blocks-skipped",
    "The blocks of a last, shorter group never run.",
    "`len(blocks) // every` counts only the full groups. A slice that runs past the end is just shorter.",
    but({"0, len(blocks),": "0, len(blocks) // every * every,"}),
)
run_checkpointed.mistake(
    "repeated-block-skipped",
    "A block that comes several times runs only once.",
    "`children()` lists each module once. Take slices of `blocks` itself.",
    but({LOOP: f"blocks = list(nn.ModuleList(blocks).children())\n{LOOP}"}),
)
run_checkpointed.mistake(
    "checkpoints-nested",
    "Blocks run more than one more time in the backward pass.",
    "A checkpoint inside another one computes its part yet again. Inside a group, call the blocks directly.",
    but({"block(x, allowed)": "checkpoint(block, x, allowed, use_reentrant=False)"}),
)
run_checkpointed.mistake(
    ACTIVATIONS_KEPT,
    but(
        {
            "def run_group(group, x):": "outputs = []\ndef run_group(group, x):",
            "x = block(x, allowed)": "x = block(x, allowed)\noutputs.append(x)",
        }
    ),
)
run_checkpointed.mistake(
    "graph-cut-between-groups",
    "The gradient does not reach `x`.",
    "`detach()` cuts the path back to the earlier groups and to `x`. `checkpoint` needs no detached input.",
    but({"], x, use": "], x.detach(), use"}),
    but({LOOP: f"x = x.detach()\n{LOOP}"}),
)

# chunked_loss

COUNT, ADD = "(targets != PAD).sum()", "checkpoint(summed, rows, wanted, use_reentrant=False)"
CHUNKS = "-(-targets.numel() // size)"

chunked_loss.mistake(
    LOGITS_KEPT, *each(ADD, "summed(rows, wanted)", "(<> if rows.requires_grad else summed(rows, wanted))")
)
chunked_loss.mistake(common.LEFT_OUT_OF_GRAPH, but({"use_reentrant=False": "use_reentrant=True"}))
chunked_loss.mistake(
    shared.UNEQUAL_TOKENS.because(
        "A mean of the chunks' means is not the mean over the tokens. Add up sums, and divide once."
    ),
    but({ADD: f"{ADD} / (wanted != PAD).sum()", COUNT: CHUNKS}),
    but({ADD: f"{ADD} / (wanted != PAD).sum().clamp(min=1)", COUNT: CHUNKS}),
    but(
        {
            ADD: f"{ADD} / (wanted != PAD).sum().clamp(min=1)",
            COUNT: "sum(bool((part != PAD).any()) for part in targets.flatten().split(size))",
        }
    ),
)
chunked_loss.mistake(
    "chunks-weighted-by-length",
    "Each chunk is weighted by its length, padding included.",
    "The weight of a chunk's mean is its number of real tokens. It is simpler to add up sums, and divide once.",
    *(
        but({ADD: f"{ADD} * len(rows) / (wanted != PAD).sum(){guard}", COUNT: "targets.numel()"})
        for guard in ("", ".clamp(min=1)")
    ),
)
chunked_loss.mistake(
    "only-last-chunk-counts",
    "Only the last chunk is in your sum.",
    "Add each chunk's loss to the total.",
    but({"total = total +": "total ="}),
)
chunked_loss.mistake(
    "stops-at-padding",
    "Your loop ends at the first chunk that is all padding.",
    "The next row of the batch may have real tokens again.",
    but(
        {
            "total = 0": "total = features.new_zeros(())",
            "total = total +": "if (wanted == PAD).all(): break\ntotal = total +",
        }
    ),
)
chunked_loss.mistake(
    "divided-by-all-tokens",
    "The padding counts in the number that you divide by.",
    "`ignore_index` leaves it out of the sum. Leave it out of the count too.",
    but({COUNT: "targets.numel()"}),
)
chunked_loss.mistake(
    "padding-scored",
    "The loss of the padding is in your sum.",
    "`cross_entropy` ignores the target -100, unless you pass `ignore_index=PAD`.",
    but({"ignore_index=PAD, ": ""}),
    but({"ignore_index=PAD, ": "", COUNT: "targets.numel()"}),
)
chunked_loss.mistake(
    shared.SUM_NOT_MEAN.because("Divide the total by the number of targets that are not `PAD`."),
    but({f" / {COUNT}": ""}),
    but({f" / {COUNT}": "", ADD: f"{ADD} / (wanted != PAD).sum()"}),
)
chunked_loss.mistake(
    "last-chunk-left-out",
    "The tokens of a last, shorter chunk are not in the sum.",
    "`//` counts only the full chunks. `split` also gives the shorter one.",
    but({ADD: f"{ADD} * (len(rows) == size)"}),
)
chunked_loss.mistake(
    "last-chunk-recomputed",
    "The loss is right, but the backward pass uses the last chunk's values for every chunk.",
    "A function that is made in a loop reads the loop's variables when it is called, and by then the loop has ended. "
    "Give the features and the targets to `checkpoint` as arguments.",
    *each(
        "summed, rows, wanted, use", "lambda rows: summed(rows, wanted), rows, use", "lambda: summed(rows, wanted), use"
    ),
)
chunked_loss.mistake(
    "bias-of-head-left-out",
    "The logits lack the bias of `head`.",
    "Call `head` itself, or pass its bias on too.",
    but({"head(rows)": "rows @ head.weight.T"}),
)
chunked_loss.mistake(
    shared.TARGETS_SHIFTED_AGAIN.because("The caller has already lined them up."),
    but({"total = 0": "total, features, targets = 0, features[:, :-1], targets[:, 1:]"}),
)
chunked_loss.mistake(
    shared.VALUES_RIGHT_GRADIENT_WRONG,
    but({"total = total +": "total = torch.as_tensor(total).detach() +"}),
)
chunked_loss.mistake(
    shared.EXP_OVERFLOWS.because("`cross_entropy` and `log_softmax` are safe. The logarithm of a softmax is not."),
    *each(
        "F.cross_entropy(head(rows),",
        "F.nll_loss(head(rows).softmax(-1).log(),",
        "F.nll_loss(head(rows) - head(rows).exp().sum(-1, True).log(),",
    ),
)
chunked_loss.mistake(GRAPH_CUT, but({"head(rows)": "head(rows.detach())"}))
chunked_loss.mistake(shared.LOSS_NOT_SCALAR, but({"total = 0": "total = features.new_zeros(1)"}))
chunked_loss.mistake(
    "scale-of-loss-ignored",
    "The gradients stay the same when the caller scales the loss.",
    "A `backward` of your own must multiply what it returns by the gradient that it gets.",
    but({f"return total / {COUNT}": f"loss = total / {COUNT}\nloss.register_hook(torch.ones_like)\nreturn loss"}),
)

# swish

FOR_X, FOR_BETA = "grad_output * gate + inner * beta", "(inner * x).sum_to_size(beta.shape)"

swish.mistake(
    "swish-formula",
    "Your `forward` is not `x * torch.sigmoid(beta * x)`.",
    "`beta` multiplies the input of the sigmoid, and nothing else. `x` multiplies its output.",
    *each(
        "x * torch.sigmoid(beta * x)", "F.silu(x)", "F.silu(beta * x)", "beta * F.silu(x)", "torch.sigmoid(beta * x)"
    ),
)
swish.mistake(
    "product-rule-missed",
    "The gradient for `x` has only one of its two terms.",
    "`x` is a factor of the result, and it is also inside the sigmoid. Add the gradients of both uses.",
    *each(FOR_X, "grad_output * gate", "inner * beta"),
)
swish.mistake(
    "inner-factor-missed",
    "A gradient lacks a factor of the chain rule, or has the wrong one.",
    "The sigmoid's derivative is multiplied by the `x` in front of it, and then by the derivative of `beta * x`: that "
    "is `beta` for `x`, and `x` for `beta`.",
    *each("inner * beta", "inner", "inner * x", "grad_output * gate * (1 - gate) * beta"),
    *each("(inner * x)", "inner", "(inner * beta)"),
    but({"grad_output * x * gate": "grad_output * gate"}),
)
swish.mistake(
    "sigmoid-derivative-wrong",
    "Your `backward` has another derivative for the sigmoid than `s * (1 - s)` at `beta * x`.",
    "Compute the same sigmoid as `forward` did, with `beta` in it.",
    but({"gate = torch.sigmoid(beta * x)": "gate = torch.sigmoid(x)"}),
    *each("gate * (1 - gate)", "(1 - gate)", "gate", "gate * (1 + gate)"),
)
swish.mistake(
    "gradients-in-other-order",
    "The gradients for `x` and `beta` have changed places.",
    "`backward` returns them in the order of the arguments of `forward`.",
    but({f"{FOR_X}, {FOR_BETA}": f"inner * x, {FOR_X}"}),
)
swish.mistake(
    "beta-gets-no-gradient",
    "`beta` gets no gradient.",
    "It is learned, so `backward` must return its gradient as the second value.",
    *each(FOR_BETA, "None", "torch.zeros_like(beta)"),
)
swish.mistake(
    "beta-gradient-summed-whole",
    "Every value of `beta` gets the sum of the gradients of all of them.",
    "Sum only over the axes along which `beta` was broadcast. `sum_to_size` finds them.",
    but({".sum_to_size(beta.shape)": ".sum().expand_as(beta)"}),
)
swish.mistake(shared.PRECISION_LOST, but({"gate = torch.sigmoid(beta * x)": "gate = torch.sigmoid(beta * x).float()"}))
swish.mistake(
    shared.CALLS_INTERFERE,
    but({"ctx.save_for_backward(x, beta)": "Swish.latest = x, beta", "ctx.saved_tensors": "Swish.latest"}),
)

# quantise

INSIDE, THROUGH = "values.abs() <= limit", "torch.where(values.abs() <= limit, x - values, 0)"

quantise.mistake(common.ROUNDING_STOPS_GRADIENT, but({THROUGH: "0 * x"}))
quantise.mistake(
    "gradient-passes-out-of-range",
    "The gradient also passes where `x` is out of range.",
    "Make the mask from `x` itself, with both limits. After clamping, every value is in range, and rounding brings "
    "some back into it.",
    but({THROUGH: "(x - values)"}),
    but({f"rounded + {THROUGH}": "x + (rounded - x).detach()"}),
    *each(INSIDE, "values <= limit", "values >= -limit", "((values / step).round() * step).abs() <= limit + step / 4"),
)
quantise.mistake(
    "gradient-stopped-at-limit",
    "The gradient is 0 at the limit, where it should pass.",
    "Compare `x` itself with the limit, and use `<=`.",
    *each(INSIDE, "values.abs() < limit", "rounded.abs() < limit - step / 4"),
    *each(INSIDE, "(values >= -limit) & (values < limit)", "(values > -limit) & (values <= limit)"),
)
quantise.mistake(
    "gradient-mask-inverted",
    "The gradient passes only where `x` is out of range.",
    "`where` takes its second argument where the condition is true, and `masked_fill` writes there.",
    but({INSIDE: "values.abs() > limit"}),
)
quantise.mistake(
    "gradient-scaled-by-step",
    "The gradient is multiplied or divided by `step`.",
    "The division and the multiplication by `step` must both be in the graph, or both outside it.",
    *each("x - values, 0", "(x - values) * step, 0", "(x - values) / step, 0"),
)
quantise.mistake(
    "not-the-nearest-level",
    "The values are not rounded to the nearest multiple of `step`.",
    "Divide by `step`, use `round`, and multiply by `step` again. `floor` and a cast to integers round another way.",
    *each(".round()", ".add(0.5).trunc()", ".floor()", ".trunc()", ".ceil()", ""),
    *each("/ step).round() * step", ").round()", "/ step).round()", "* step).round() / step"),
)
quantise.mistake(
    "values-not-clamped",
    "The values are not clamped to the range from `-limit` to `limit`.",
    "Clamp on both sides. `limit` is in the units of `x`, not a number of steps.",
    *each(
        ".clamp(-limit, limit)", "", ".clamp(max=limit)", ".clamp(min=-limit)", ".clamp(-limit * step, limit * step)"
    ),
)
quantise.mistake(
    "last-level-miscounted",
    "Your last level is one step away from `limit`.",
    "`limit / step` is not exact: `int(0.3 / 0.1)` is 2. Use `round`, or clamp before you divide.",
    *each(
        "(values.clamp(-limit, limit) / step)",
        *(
            f"(values / step).clamp(-{top}, {top})"
            for top in ("int(limit / step)", "(limit // step)", "-(-limit // step)")
        ),
    ),
)
quantise.mistake(
    "level-lost-in-large-value",
    "A very large value does not get the last level.",
    "In `x + (rounded - x)`, a large `x` swallows `rounded`. Subtract first: `x - x.detach()` is exactly 0.",
    but({"return rounded +": "return values + (rounded - values) +"}),
)
quantise.mistake(INPUT_CHANGED, but({".clamp(": ".clamp_("}))
quantise.mistake(
    "levels-overflow",
    "The number of steps goes through a type that is too small for it.",
    "An int8 ends at 127, and there may be more levels. Only what you keep for the backward pass must be that small.",
    *each(".round()", *(f"<>.long().to(torch.{kind}).to(x.dtype)" for kind in ("int8", "int16"))),
)

# recompute

APPLY, RESTORE = (
    "*(parameter for parameter in block.parameters() if parameter.requires_grad)",
    "set_random_state(now, x.device)",
)
RETURN = "return None, *torch.autograd.grad(output, [x, *trained], grad_output, allow_unused=True)"
BY_BACKWARD = "output.backward(grad_output)\nreturn None, x.grad"

recompute.mistake(DROPOUT_DRAWN_AGAIN, but({"set_random_state(ctx.state, x.device)": ""}))
recompute.mistake(GENERATOR_MOVED, but({RESTORE: ""}))
recompute.mistake(common.LEFT_OUT_OF_GRAPH, but({f", {APPLY}": "", RETURN: BY_BACKWARD}))
recompute.mistake(
    "only-input-gets-gradient",
    "The block's parameters get no gradient.",
    "`torch.autograd.grad` stores nothing. Give the parameters to `apply`, and return their gradients too.",
    but({f", {APPLY}": ""}),
)
recompute.mistake(
    "input-gets-no-gradient",
    "No gradient reaches `x`.",
    "The layers before the block need it. Return it in the place that `x` has among the arguments.",
    but({RETURN: "output.backward(grad_output)\nreturn None, None, *(None for _ in trained)"}),
)
recompute.mistake(
    "parameter-gradients-added-twice",
    "The parameters get their gradients twice.",
    "A `backward()` inside your `backward` already adds them to `.grad`, and autograd then adds what you return. Do "
    "one or the other.",
    but({RETURN: f"{BY_BACKWARD}, *(None if p.grad is None else p.grad.clone() for p in trained)"}),
    but({RETURN: f"{BY_BACKWARD}, *(p.grad for p in trained)"}),
)
recompute.mistake(
    "shared-weight-gradient-doubled",
    "A weight that two layers share gets its gradient twice.",
    "Give each parameter to `apply` once. `parameters()` lists a shared weight once, and `state_dict()` does not.",
    but({"block.parameters()": "block.state_dict(keep_vars=True).values()"}),
)
recompute.mistake(
    "parameter-gradients-overwritten",
    "Your `backward` replaces the gradients that the parameters already have.",
    "They must add up, over calls and over backward passes. Return them, and let autograd add them to `.grad`.",
    but({RETURN: f"ctx.block.zero_grad()\n{BY_BACKWARD}, *(None for _ in trained)"}),
)
recompute.mistake(
    "grad-output-not-passed-on",
    "The second backward pass starts from a plain sum, not from `grad_output`.",
    "The layers after the block decide how much each output matters. Pass `grad_output` to that backward pass.",
    but({"trained], grad_output": "trained], torch.ones_like(output)"}),
)
recompute.mistake(
    shared.ZEROS_NOT_NONE.because("An optimizer skips `None`, but not zeros. Return `None` for it."),
    but({"allow_unused=True": "materialize_grads=True"}),
)
recompute.mistake(GRAPH_CUT, but({f"Recompute.apply(block, x, {APPLY})": "block(x).detach()"}))

# train_truncated

CLEAR, STEP = "optimizer.zero_grad()", "optimizer.step()"

train_truncated.mistake(
    shared.STALE_GRADIENTS,
    but({CLEAR: ""}),
    but({CLEAR: "", STEP: f"{STEP}\n{CLEAR}"}),
    but({CLEAR: "", "state, losses = None, []": f"state, losses = None, []\n{CLEAR}"}),
)
train_truncated.mistake(
    shared.ZEROS_NOT_NONE.because(
        "An optimizer skips `None`, but not zeros, so weight decay moves a frozen or unused parameter. Leave "
        "`set_to_none` on."
    ),
    but({CLEAR: "optimizer.zero_grad(set_to_none=False)"}),
    but({CLEAR: "optimizer.zero_grad(set_to_none=not losses)"}),
)
train_truncated.mistake(shared.NO_UPDATE, but({STEP: ""}))
train_truncated.mistake(
    shared.UPDATES_MISCOUNTED.because("Here each window is a batch. Step after every window, not once at the end."),
    but(
        {
            CLEAR: "",
            STEP: "",
            "state, losses = None, []": f"state, losses = None, []\n{CLEAR}",
            "return": f"{STEP}\nreturn",
        }
    ),
)
train_truncated.mistake(shared.LOSS_ARGUMENTS_SWAPPED, but({"output, y_window": "y_window, output"}))
train_truncated.mistake(shared.LOSS_FN_NOT_USED, but({"loss = loss_fn": "loss = F.mse_loss"}))
train_truncated.mistake(shared.RESULTS_ROUNDED, *each("loss.item()", "round(<>, 2)", "round(<>, 3)"))
train_truncated.mistake(
    "window-loss-rescaled",
    "A window's loss is scaled before its update.",
    "Each update comes from `loss_fn` of that window as it is, also for a shorter window.",
    *each(
        "loss.backward()",
        *(
            f"(loss {scale}).backward()"
            for scale in ("/ window", "* x_window.shape[1] / window", "/ -(-x.shape[1] // window)")
        ),
    ),
)
train_truncated.mistake(
    "window-as-number-of-pieces",
    "You made `window` pieces, not pieces of `window` positions.",
    "`chunk` takes a number of pieces, and `split` takes their size.",
    but({"x.split": "x.chunk", "y.split": "y.chunk"}),
)
train_truncated.mistake(
    "windows-evened-out",
    "A window before the last one has fewer than `window` positions.",
    "`chunk` and `tensor_split` choose the sizes themselves. `split` takes the size that you give it.",
    but({f"{one}.split(window": f"{one}.chunk(-(-x.shape[1] // window)" for one in "xy"}),
)
train_truncated.mistake(
    "window-losses-combined",
    "You return one number, not a list with the loss of each window.",
    "Append each window's loss to a list, and return that list.",
    but({"return losses": "return sum(losses) / len(losses)"}),
)
train_truncated.mistake(
    "targets-do-not-move",
    "Every window is compared with the first window's targets.",
    "Cut `y` at the same positions as `x`.",
    but({"output, y_window": "output, y[:, : output.shape[1]]"}),
)

# per_sample_gradients

EACH = "vmap(grad(loss_of), in_dims=(None, 0, 0))(trained, x, y)"
WHOLE = "grad(lambda weights: loss_fn(functional_call(model, weights, (x,)), y))(trained)"

per_sample_gradients.mistake(
    "batch-gradient-repeated",
    "Every row is the gradient of the whole batch.",
    "The loss of a batch has already mixed the samples. Take the gradient of one sample's loss, and `vmap` that.",
    but({EACH: f"{{name: one.expand(len(x), *one.shape) for name, one in {WHOLE}.items()}}"}),
)
per_sample_gradients.mistake(
    "samples-combined",
    "You return one gradient for the batch, not one for each sample.",
    "`vmap` goes outside `grad`, and its result needs no sum or mean.",
    *each(EACH, WHOLE, "{name: one.sum(0) for name, one in <>.items()}"),
)
per_sample_gradients.mistake(
    shared.GRADIENT_RESCALED.because("Each row comes from the loss of one sample, as `loss_fn` gives it."),
    *each("target[None])", "<> / len(x)", "<> * len(x)"),
)
per_sample_gradients.mistake(
    "weights-not-used",
    "All the gradients are zeros.",
    "`grad` follows its first argument. `model(...)` uses the model's own parameters, so call it through "
    "`functional_call` with that argument.",
    but({"functional_call(model, weights, (sample[None],))": "model(sample[None])"}),
)
per_sample_gradients.mistake(
    "every-target-for-each-sample",
    "Each sample is compared with the targets of all the samples.",
    "`y` must be split into rows too, so its entry in `in_dims` is 0.",
    but({"0, 0)": "0, None)", "target[None]": "target"}),
)
per_sample_gradients.mistake(
    "unused-parameter-left-out",
    "A parameter that the loss does not use is missing from your result.",
    "It requires a gradient, so it has an entry. `grad` gives it zeros.",
    but({EACH: f"{{name: one for name, one in {EACH}.items() if one.any()}}"}),
)
per_sample_gradients.mistake(shared.LOSS_FN_NOT_USED, but({"return loss_fn": "return F.mse_loss"}))
per_sample_gradients.mistake(
    "tie-undone",
    "A tied weight gets the gradient of only one of its uses.",
    "Leave `tie_weights` on, so that `functional_call` puts your tensor in every place that has that weight.",
    but({"(sample[None],))": "(sample[None],), tie_weights=False)"}),
)
per_sample_gradients.mistake(
    shared.SQUEEZED_TOO_MUCH, but({EACH: f"{{name: one.squeeze() for name, one in {EACH}.items()}}"})
)
