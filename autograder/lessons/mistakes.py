"""The mistakes that several lessons share, or several exercises that have no other module in common.

Every slug is defined once: here, in `checking.mistakes`, or in the one lesson that meets it. An exercise may give its
own advice with `because`. Only the clinic changes a headline, because it shows symptoms and not causes.
"""

from autograder.checking import Mistake

TENSOR_AS_CONDITION = Mistake(
    "tensor-as-condition",
    "Your code used a tensor with several values as one True or False.",
    "`if`, `and`, `or` and `not` need a single value. `.any()` and `.all()` turn many values into one. "
    "`torch.where` makes a separate choice for each value.",
)
FROZEN_SKIPPED = Mistake(
    "frozen-skipped",
    "Your code skips a parameter whose `requires_grad` is False.",
    "A parameter with `requires_grad=False` is still a parameter, and this exercise asks for every one.",
)
STILL_REQUIRES_GRAD = Mistake(
    "still-requires-grad",
    "A parameter that should be frozen still requires a gradient.",
    "The next `backward()` will give it a new one. `requires_grad` is a flag on each parameter, also those of "
    "nested modules. Setting an attribute of that name on a module does nothing.",
)
OLD_SCORES = Mistake(
    "old-scores",
    "The generator's loss uses scores from before the discriminator's update.",
    "The step changes the discriminator's weights in place. Run the discriminator on the fakes again after it.",
)
NOT_CLIPPED = Mistake(
    "not-clipped",
    "The update used gradients that were not clipped.",
    "Clipping changes `.grad`, so it has an effect only after `backward()` and before `step()`.",
)
STALE_GRADIENTS = Mistake(
    "stale-gradients",
    "Old gradients leaked into a later update.",
    "Yours is exactly what comes out if the earlier gradients are still in `.grad` when the new ones arrive. "
    "`backward()` adds to `.grad`, and `step()` does not clear it.",
)
NAN_MISSED = Mistake(
    "nan-missed",
    "A NaN was missed.",
    "`isinf` is false for NaN, and `==` is too: NaN equals nothing, not even NaN. `isfinite` covers both.",
)
INFINITY_MISSED = Mistake(
    "infinity-missed",
    "An infinite value was missed.",
    "`isnan` is false for an infinity. `isfinite` is false for NaN and for both infinities.",
)
NOT_A_PARAMETER = Mistake(
    "not-a-parameter",
    "A plain tensor stands where an `nn.Parameter` must be.",
    "Only an `nn.Parameter` appears in `parameters()`, so no optimizer would get this tensor. Wrap it last: when "
    "`.to(...)` converts a `Parameter`, the result is a plain tensor.",
)
BUFFERS_MISSING = Mistake(
    "buffers-missing",
    "Your code handles the parameters but leaves out the buffers.",
    "`parameters()` leaves out buffers, such as BatchNorm's running statistics. They come from `named_buffers()`.",
)
ROOT_MISSED = Mistake(
    "root-missed",
    "The model itself, the root of the tree, was left out.",
    "The module that you were given counts too. It comes last.",
)
MOMENTUM_LOST = Mistake(
    "momentum-lost",
    "Parameters that go on training lost their momentum.",
    "Starting the optimizer again empties its state. Add to the optimizer that you were given.",
)
MODEL_UNCHANGED = Mistake(
    "model-unchanged",
    "The model still has all its old values.",
    "Assigning to a variable, or to a key of `state_dict()`, does not reach the model. Only a write into the "
    "model's own tensor does.",
)
ALL_PAIRS_LOSS = Mistake(
    "all-pairs-loss",
    "Your loss mixes the rows of the batch with each other.",
    "A column of shape (B, 1) and a vector of shape (B,) broadcast to (B, B). Give every term the same shape "
    "before you combine them.",
)
EPSILON_TOO_LARGE = Mistake(
    "epsilon-too-large",
    "An epsilon is so large that it changes small distances.",
    "An epsilon under the root adds its own square root to a distance of 0. For example, 0.0001 becomes 0.01. An "
    "epsilon that is added before the sum counts once for each coordinate.",
)
TOTAL_OVERFLOWED = Mistake(
    "total-overflowed",
    "Finite values were taken for non-finite ones.",
    "Its values are large. A sum or a norm of large finite values can overflow, so test the values themselves.",
)
UPDATE_MISREPORTED = Mistake(
    "update-misreported",
    "Your result does not say whether the update was made.",
    "Return True after an update, and False after a skip.",
)
MASKED_NOT_ZERO = Mistake(
    "masked-not-zero",
    "The allowed places are right, but the masked places do not hold 0.",
    "A loss multiplies these places by targets of 0, and 0 times minus infinity is NaN. Put 0 there at the end.",
)
RESULT_IS_TENSOR = Mistake(
    "result-is-tensor",
    "You gave a tensor where a plain Python value is wanted.",
    "`isfinite()`, `all()` and `any()` on a tensor give a tensor. `bool(...)` turns it into `True` or `False`.",
)
NO_UPDATE = Mistake(
    "no-update",
    "The weights did not move.",
    "An update needs `backward()` and then `step()`, with no clearing between them.",
)
ALL_PAIRS = Mistake(
    "all-pairs",
    "Every row was paired with all the rows, not only with its own.",
    "A column of shape (N, 1) minus a row of shape (N,) is broadcast to (N, N). Give both the same shape first.",
)
SUM_NOT_MEAN = Mistake(
    "sum-not-mean",
    "You have a sum where a mean is wanted.",
    "A sum grows with the batch size, and so does its gradient.",
)
GRADIENTS_SWITCHED_OFF = Mistake(
    "gradients-switched-off",
    "The model cannot train after your code has run.",
    "`torch.set_grad_enabled(False)` stays in effect after you return. `with torch.no_grad():` ends by itself.",
)
OLD_VALUES_USED = Mistake(
    "old-values-used",
    "The new values depend on the old ones.",
    "`mul_` and `add_` combine `value` with what is there. `fill_` replaces it.",
)
ARGS_AS_TENSOR = Mistake(
    "args-as-tensor",
    "Your code used a tuple as if it were a tensor.",
    "A hook gets the inputs as a tuple, even if there is only one. The tensor is `args[0]`.",
)
SQUEEZED_TOO_MUCH = Mistake(
    "squeezed-too-much",
    "The values are right, but an axis that happens to have size 1 is gone.",
    "`squeeze()` with no argument removes every axis of size 1, even the batch axis of a batch of one. "
    "Say which axis to remove.",
)
HOOK_ARGUMENTS = Mistake(
    "hook-arguments",
    "Your hook takes the wrong number of arguments.",
    "A pre-hook gets `(module, args)`, and a forward hook gets `(module, args, output)`.",
)
ERROR_SWALLOWED = Mistake(
    "error-swallowed",
    "The error did not reach the caller.",
    "`apply` lets an error in `fn` through. If you catch it, the model is left half changed and nobody knows.",
)
RIGHT_ONLY_IF_CONTIGUOUS = Mistake(
    "right-only-if-contiguous",
    "Your result is right only when the input is contiguous.",
    "`as_strided` and `stride()` are about memory, where a transposed or sliced tensor has another order."
    " `gather` and `reshape` count positions in the tensor as you see it.",
)
MASK_INVERTED = Mistake(
    "mask-inverted",
    "You used the mask the wrong way round.",
    "Only the padding counts now. `masked_fill` writes where the mask is True; multiplying keeps those places.",
)
EXTRA_AXIS = Mistake(
    "extra-axis",
    "The values are right, but an axis of size 1 is left over.",
    "The result of `gather` has the shape of the index. Remove the extra axis with `squeeze(dim)`, or it "
    "will broadcast in later code.",
)
GRADIENT_RESCALED = Mistake(
    "gradient-rescaled",
    "The gradient is multiplied or divided by the batch size.",
    "`loss_fn` has already combined the samples. Call `backward()` on its result as it is.",
)
GENERATOR_LOWERS_SCORES = Mistake(
    "generator-lowers-scores",
    "The generator is trained to get low scores.",
    "It wants its fakes to look real, so their scores go into `softplus` with a minus.",
)
DISCRIMINATOR_LOSS_HALVED = Mistake(
    "discriminator-loss-halved",
    "The discriminator's loss is half of what it should be.",
    "Some GANs average the real and the fake term. This exercise adds them.",
)
OTHER_GAN_LOSS = Mistake(
    "other-gan-loss",
    "A loss is not the one that the exercise gives.",
    "GANs are trained with many losses, and they give different gradients. Use the two formulas as they "
    "stand, on the raw scores.",
)
OPTIMIZER_NOT_USED = Mistake(
    "optimizer-not-used",
    "The weights changed, but not through the optimizer that you were given.",
    "That optimizer holds the learning rate and remembers earlier steps. Do not make a new one, and do "
    "not update the weights by hand.",
)
LOSS_FN_NOT_USED = Mistake(
    "loss-fn-not-used",
    "Your code does not use `loss_fn`.",
    "The caller chooses the loss, so it is not always the mean squared error.",
)
LOSS_AFTER_UPDATE = Mistake(
    "loss-after-update",
    "You returned the loss after the update.",
    "Return the loss that you called `backward()` on. It needs no second forward pass.",
)
OUTPUT_ALTERED = Mistake(
    "output-altered",
    "`loss_fn` did not get the model's output as it is.",
    "The output already fits `loss_fn` and `y`. After `squeeze()`, for example, the shapes (N,) and (N, "
    "1) broadcast to (N, N), and each output is compared with every target.",
)
RAN_IN_OTHER_MODE = Mistake(
    "ran-in-other-mode",
    "A module ran in another mode than the one that it was given in.",
    "`eval()` changes what Dropout and BatchNorm do, and it stays in effect for the next call.",
)
GRADIENTS_LEFT = Mistake(
    "gradients-left",
    "Your code changed a `.grad` that it should leave alone.",
    "`backward()` adds to every `.grad`, and `zero_grad()` throws away what was there. Both spoil the "
    "caller's next update. `torch.autograd.grad` returns gradients and stores none.",
)
SHORT_NAMES = Mistake(
    "short-names",
    "Your names have only their last part.",
    "`named_modules()` gives the whole dotted name.",
)
ANOMALY_MODE = Mistake(
    "anomaly-mode",
    "Anomaly mode stopped the backward pass at a NaN.",
    "It raises an error that names an operation, not a layer, and it ignores infinity. Use hooks instead.",
)
CLIPPED_IN_PIECES = Mistake(
    "clipped-in-pieces",
    "Each value or each parameter is clipped by itself.",
    "That changes the update's direction. Clip the norm of all the gradients together.",
)
CLIPPED_BY_GROUP = Mistake(
    "clipped-by-group",
    "The parameter groups are not clipped together.",
    "The limit is for the whole gradient. Give the parameters of all the groups to one call of `clip_grad_norm_`.",
)
LOSS_ARGUMENTS_SWAPPED = Mistake(
    "loss-arguments-swapped",
    "The arguments of `loss_fn` are in the wrong order.",
    "The model's output comes first, and the target second. For most losses the order matters.",
)
