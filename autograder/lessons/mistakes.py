"""The mistakes that several lessons share, or several exercises that have no other module in common.

Every slug is defined once: here, in `checking.mistakes`, or in the one lesson that meets it. An exercise may give its
own advice with `because`. Only the clinic changes a headline, because it shows symptoms and not causes.
"""

from autograder.checking import Mistake

# Shapes, axes and indices
SHAPES_DO_NOT_BROADCAST = Mistake(
    "shapes-do-not-broadcast",
    "You combined two tensors whose shapes do not fit.",
    "Shapes are lined up from the last axis, and each pair of sizes must be equal or hold a 1. Print both shapes. "
    "Often one lacks an axis of size 1, or its size came from the data or from the wrong axis.",
)
ALL_PAIRS = Mistake(
    "all-pairs",
    "Every row was paired with all the rows, not only with its own.",
    "A column of shape (N, 1) minus a row of shape (N,) is broadcast to (N, N). Give both the same shape first.",
)
ALL_PAIRS_LOSS = Mistake(
    "all-pairs-loss",
    "Your loss mixes the rows of the batch with each other.",
    "A column of shape (B, 1) and a vector of shape (B,) broadcast to (B, B). Give every term the same shape "
    "before you combine them.",
)
RESHAPE_DOES_NOT_FIT = Mistake(
    "reshape-does-not-fit",
    "A `view` or `reshape` asks for a shape that the tensor cannot have.",
    "`view` and `reshape` keep every value and repeat none. Either a size is wrong, or the step before gave more "
    "or fewer values than you expect.",
)
SQUEEZED_TOO_MUCH = Mistake(
    "squeezed-too-much",
    "The values are right, but an axis that happens to have size 1 is gone.",
    "`squeeze()` with no argument removes every axis of size 1, even the batch axis of a batch of one. "
    "Say which axis to remove.",
)
EXTRA_AXIS = Mistake(
    "extra-axis",
    "The values are right, but an axis of size 1 is left over.",
    "The result of `gather` has the shape of the index. Remove the extra axis with `squeeze(dim)`, or it "
    "will broadcast in later code.",
)
RIGHT_ONLY_IF_CONTIGUOUS = Mistake(
    "right-only-if-contiguous",
    "Your result is right only when the input is contiguous.",
    "`as_strided` and `stride()` are about memory, where a transposed or sliced tensor has another order."
    " `gather` and `reshape` count positions in the tensor as you see it.",
)
K_OUT_OF_RANGE = Mistake(
    "k-out-of-range",
    "`k` is out of range for the values that you choose from.",
    "`topk` and `kthvalue` take no `k` above the number of values, and `kthvalue` counts from 1.",
)
NOTHING_SELECTED = Mistake(
    "nothing-selected",
    "Your code needs at least one value where there is none.",
    "A mask can select nothing. Then there is no largest value, no first item and nothing to stack, and a size of "
    "-1 cannot be worked out.",
)
TENSOR_AS_CONDITION = Mistake(
    "tensor-as-condition",
    "Your code used a tensor with several values as one True or False.",
    "`if`, `and`, `or` and `not` need a single value. `.any()` and `.all()` turn many values into one. "
    "`torch.where` makes a separate choice for each value.",
)
MASK_INVERTED = Mistake(
    "mask-inverted",
    "You used the mask the wrong way round.",
    "Only the padding counts now. `masked_fill` writes where the mask is True; multiplying keeps those places.",
)
MASKED_NOT_ZERO = Mistake(
    "masked-not-zero",
    "The allowed places are right, but the masked places do not hold 0.",
    "A loss multiplies these places by targets of 0, and 0 times minus infinity is NaN. Put 0 there at the end.",
)

# Dtypes, precision and values that are not finite
DTYPES_DO_NOT_MATCH = Mistake(
    "dtypes-do-not-match",
    "Your code mixes dtypes that must be the same.",
    "`torch.zeros` and `.float()` give float32, whatever the input is. `new_zeros` and `.to(x.dtype)` follow `x`.",
)
PRECISION_LOST = Mistake(
    "precision-lost",
    "Values in float64 lost some of their digits.",
    "A step in float32, such as `.float()`, drops digits that a later conversion cannot bring back.",
)
SNAPSHOT_ROUNDED = Mistake(
    "snapshot-rounded",
    "The restored values are close to the saved ones, but not equal.",
    "A change of dtype rounds them, and so does arithmetic. Copy the tensors as they are.",
)
EPSILON_TOO_LARGE = Mistake(
    "epsilon-too-large",
    "An epsilon is so large that it changes small distances.",
    "An epsilon under the root adds its own square root to a distance of 0. For example, 0.0001 becomes 0.01. An "
    "epsilon that is added before the sum counts once for each coordinate.",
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
TOTAL_OVERFLOWED = Mistake(
    "total-overflowed",
    "Finite values were taken for non-finite ones.",
    "Its values are large. A sum or a norm of large finite values can overflow, so test the values themselves.",
)
ANOMALY_MODE = Mistake(
    "anomaly-mode",
    "Anomaly mode stopped the backward pass at a NaN.",
    "It raises an error that names an operation, not a layer, and it ignores infinity. Use hooks instead.",
)

# What a function takes, returns and remembers
NEEDS_A_LIST = Mistake(
    "needs-a-list",
    "Your code does not work when `parameters` is a generator.",
    "`model.parameters()` is one. It has no length and no index, and it gives each item only once. Use one loop, "
    "or make a list first.",
)
RESULT_NOT_WANTED = Mistake(
    "result-not-wanted",
    "Your function returns a value, and it should return nothing.",
    "Its work is to change the objects that it is given.",
)
RESULT_IS_TENSOR = Mistake(
    "result-is-tensor",
    "You gave a tensor where a plain Python value is wanted.",
    "`isfinite()`, `all()` and `any()` on a tensor give a tensor. `bool(...)` turns it into `True` or `False`.",
)
RESULT_IS_PYTHON_VALUE = Mistake(
    "result-is-python-value",
    "You returned a NumPy or Python value where a tensor is wanted.",
    "`.item()` and `.tolist()` leave PyTorch, and no gradient can follow. `torch.stack` joins a list of tensors.",
)
NOT_PYTHON_NUMBERS = Mistake(
    "not-python-numbers",
    "A value that should be a plain Python number has another type.",
    "NumPy and tensor functions give their own types. `float(...)` and `int(...)` give plain numbers.",
)
RESULTS_ROUNDED = Mistake(
    "results-rounded",
    "A number in your result is rounded.",
    "A small loss then loses most of its digits. Store the result as it is, and round only when you print.",
)
UPDATE_MISREPORTED = Mistake(
    "update-misreported",
    "Your result does not say whether the update was made.",
    "Return True after an update, and False after a skip.",
)
ERROR_SWALLOWED = Mistake(
    "error-swallowed",
    "The error did not reach the caller.",
    "`apply` lets an error in `fn` through. If you catch it, the model is left half changed and nobody knows.",
)
EARLIER_CALL_REMEMBERED = Mistake(
    "earlier-call-remembered",
    "Your function carries something over from an earlier call.",
    "A default argument such as `found={}` is made only once, and so is a global variable. Start anew in each call.",
)
CALLS_INTERFERE = Mistake(
    "calls-interfere",
    "Two calls of your function interfere with each other.",
    "A global variable or a default argument is shared by all calls. Each call needs its own.",
)

# Finding and naming the parts of a model
ROOT_MISSED = Mistake(
    "root-missed",
    "The model itself, the root of the tree, was left out.",
    "The module that you were given counts too. It comes last.",
)
SUBCLASS_MISSED = Mistake(
    "subclass-missed",
    "You missed a module whose class is a subclass of the one that you look for.",
    "Comparing `type(module)` or a class name finds one exact class. `isinstance` accepts subclasses too.",
)
EMPTY_CONTAINER_MISSED = Mistake(
    "empty-container-missed",
    "An empty container was left out.",
    "An empty `Sequential` has length 0, so `if module:` takes it for False. It is a module like any other.",
)
FROZEN_SKIPPED = Mistake(
    "frozen-skipped",
    "Your code skips a parameter whose `requires_grad` is False.",
    "A parameter with `requires_grad=False` is still a parameter, and this exercise asks for every one.",
)
BUFFERS_MISSING = Mistake(
    "buffers-missing",
    "Your code handles the parameters but leaves out the buffers.",
    "`parameters()` leaves out buffers, such as BatchNorm's running statistics. They come from `named_buffers()`.",
)
SHORT_NAMES = Mistake(
    "short-names",
    "Your names have only their last part.",
    "`named_modules()` gives the whole dotted name.",
)
NAME_STARTS_WITH_DOT = Mistake(
    "name-starts-with-dot",
    "A name in your result starts with a dot.",
    'The name of the model itself is `""`, so no dot follows it.',
)
DOTTED_ATTRIBUTE = Mistake(
    "dotted-attribute",
    "You used a dotted name as if it had only one part.",
    '`getattr`, `setattr` and `add_module` do not follow dots. "body.0" means the child "0" of the child "body", '
    "so go down one part at a time.",
)

# Changing a model
MODEL_UNCHANGED = Mistake(
    "model-unchanged",
    "The model still has all its old values.",
    "Assigning to a variable, or to a key of `state_dict()`, does not reach the model. Only a write into the "
    "model's own tensor does.",
)
OTHER_MODULE_CHANGED = Mistake(
    "other-module-changed",
    "You changed a module that you should leave alone.",
    "The caller still uses the rest of the model. Change only the modules that the exercise names.",
)
OLD_VALUES_USED = Mistake(
    "old-values-used",
    "The new values depend on the old ones.",
    "`mul_` and `add_` combine `value` with what is there. `fill_` replaces it.",
)
NAN_SURVIVES = Mistake(
    "nan-survives",
    "A NaN or an infinity in the old values spoils the new ones.",
    "NaN times 0 is NaN, and so is NaN minus NaN. Write the new values; do not compute them from the old ones.",
)
ZEROS_NOT_WRITTEN = Mistake(
    "zeros-not-written",
    "A value of 0 is not written into the parameter.",
    "A zero is a value like any other. Write all of `value`.",
)
MEMORY_SHARED = Mistake(
    "memory-shared",
    "Values that should be independent share their memory.",
    "A change to one will change the other. `a.data = b`, `detach()` and `nn.Parameter(b)` copy no values. "
    "`copy_` and `clone` do.",
)
NOT_A_PARAMETER = Mistake(
    "not-a-parameter",
    "A plain tensor stands where an `nn.Parameter` must be.",
    "Only an `nn.Parameter` appears in `parameters()`, so no optimizer would get this tensor. Wrap it last: when "
    "`.to(...)` converts a `Parameter`, the result is a plain tensor.",
)
PARAMETER_FROZEN = Mistake(
    "parameter-frozen",
    "A parameter that should train cannot.",
    "Leave `requires_grad` on. To copy values into a parameter, use `torch.no_grad()`.",
)
STILL_REQUIRES_GRAD = Mistake(
    "still-requires-grad",
    "A parameter that should be frozen still requires a gradient.",
    "The next `backward()` will give it a new one. `requires_grad` is a flag on each parameter, also those of "
    "nested modules. Setting an attribute of that name on a module does nothing.",
)

# Forward passes and hooks
RAN_AGAIN = Mistake(
    "ran-again",
    "The model ran more than once where one pass is enough.",
    "Each pass costs time, draws new Dropout masks and updates BatchNorm. Run the model once, and keep its output.",
)
RAN_IN_OTHER_MODE = Mistake(
    "ran-in-other-mode",
    "A module ran in another mode than the one that it was given in.",
    "`eval()` changes what Dropout and BatchNorm do, and it stays in effect for the next call.",
)
HOOK_ARGUMENTS = Mistake(
    "hook-arguments",
    "Your hook takes the wrong number of arguments.",
    "A pre-hook gets `(module, args)`, and a forward hook gets `(module, args, output)`.",
)
ARGS_AS_TENSOR = Mistake(
    "args-as-tensor",
    "Your code used a tuple as if it were a tensor.",
    "A hook gets the inputs as a tuple, even if there is only one. The tensor is `args[0]`.",
)

# Losses
LOSS_FN_NOT_USED = Mistake(
    "loss-fn-not-used",
    "Your code does not use `loss_fn`.",
    "The caller chooses the loss, so it is not always the mean squared error.",
)
LOSS_ARGUMENTS_SWAPPED = Mistake(
    "loss-arguments-swapped",
    "The arguments of `loss_fn` are in the wrong order.",
    "The model's output comes first, and the target second. For most losses the order matters.",
)
OUTPUT_ALTERED = Mistake(
    "output-altered",
    "`loss_fn` did not get the model's output as it is.",
    "The output already fits `loss_fn` and `y`. After `squeeze()`, for example, the shapes (N,) and (N, "
    "1) broadcast to (N, N), and each output is compared with every target.",
)
SCORES_NORMALISED = Mistake(
    "scores-normalised",
    "You normalised scores that should stay as they are.",
    "Return each score as it is. `cross_entropy` applies `log_softmax` first; `nll_loss` does not.",
)
NO_LOGARITHM = Mistake(
    "no-logarithm",
    "You used probabilities where their logarithms are wanted.",
    "`log_softmax` gives the logarithms in one step.",
)
NOT_SQUARED_ERROR = Mistake(
    "not-squared-error",
    "A loss that should be the mean squared error is computed in another way.",
    "Square each error, and take the mean, with no root and no factor.",
)
LOSS_NOT_SCALAR = Mistake(
    "loss-not-scalar",
    "A loss that should be one number has an axis.",
    "Reduce the values of the samples to one number, with the shape `()`.",
)
SUM_NOT_MEAN = Mistake(
    "sum-not-mean",
    "You have a sum where a mean is wanted.",
    "A sum grows with the batch size, and so does its gradient.",
)
LOSS_AFTER_UPDATE = Mistake(
    "loss-after-update",
    "You returned the loss after the update.",
    "Return the loss that you called `backward()` on. It needs no second forward pass.",
)

# Gradients
STALE_GRADIENTS = Mistake(
    "stale-gradients",
    "Old gradients leaked into a later update.",
    "Yours is exactly what comes out if the earlier gradients are still in `.grad` when the new ones arrive. "
    "`backward()` adds to `.grad`, and `step()` does not clear it.",
)
GRADIENTS_LEFT = Mistake(
    "gradients-left",
    "Your code changed a `.grad` that it should leave alone.",
    "`backward()` adds to every `.grad`, and `zero_grad()` throws away what was there. Both spoil the "
    "caller's next update. `torch.autograd.grad` returns gradients and stores none.",
)
GRADIENTS_SWITCHED_OFF = Mistake(
    "gradients-switched-off",
    "The model cannot train after your code has run.",
    "`torch.set_grad_enabled(False)` stays in effect after you return. `with torch.no_grad():` ends by itself.",
)
GRADIENT_RESCALED = Mistake(
    "gradient-rescaled",
    "A gradient, or a term of the loss, is multiplied or divided by the batch size.",
    "`loss_fn` has already combined the samples. Call `backward()` on its result as it is.",
)
VALUES_RIGHT_GRADIENT_WRONG = Mistake(
    "values-right-gradient-wrong",
    "Your values are right, but their gradient is not.",
    "Probably a part of the computation is hidden from autograd, by `.detach()`, `.data`, `.item()` or "
    "`torch.no_grad()`. That part then counts as a constant.",
)
NAN_GRADIENT = Mistake(
    "nan-gradient",
    "The values are right, but the gradient holds NaN or an infinity.",
    "`nan_to_num`, `where` and `masked_fill` hide a NaN in the result, but `backward()` still goes through the "
    "step that made it. Change the input of that step, so that it never divides by 0 or meets an infinity.",
)
OUTPUT_CHANGED_IN_PLACE = Mistake(
    "output-changed-in-place",
    "A tensor that the backward pass needs was changed in place.",
    "Autograd keeps some results, such as that of `log_softmax`, and every index. Use the forms that return a new "
    "tensor: `masked_fill`, not `masked_fill_` or `t[mask] = 0`.",
)

# Clipping
NOT_CLIPPED = Mistake(
    "not-clipped",
    "The update used gradients that were not clipped.",
    "Clipping changes `.grad`, so it has an effect only after `backward()` and before `step()`.",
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
CLIPPED_BY_ANOTHER_NORM = Mistake(
    "clipped-by-another-norm",
    "You clip with another measure than the Euclidean norm.",
    "The norm is the root of the sum of the squares of all the gradients' values, as in `clip_grad_norm_`.",
)
OTHER_LIMIT = Mistake(
    "other-limit",
    "The gradient is clipped to another limit than `max_norm`.",
    "Clip the group's mean gradient to `max_norm` itself.",
)
SHORT_GRADIENT_STRETCHED = Mistake(
    "short-gradient-stretched",
    "A gradient that is shorter than `max_norm` is made longer.",
    "Clipping only shortens. The factor `max_norm / norm` must not be above 1.",
)

# Updates
NO_UPDATE = Mistake(
    "no-update",
    "The weights did not move.",
    "An update needs `backward()` and then `step()`, with no clearing between them.",
)
EXTRA_STEPS = Mistake(
    "extra-steps",
    "An optimizer steps more than once for one batch.",
    "Each `step()` moves the weights again. Let all the gradients arrive, and then step once.",
)
UPDATES_MISCOUNTED = Mistake(
    "updates-miscounted",
    "The batches do not give one update each.",
    "In every epoch, each batch gives one update of its own.",
)
BATCHES_OUT_OF_ORDER = Mistake(
    "batches-out-of-order",
    "The batches are not taken one after the other, in the order of the list.",
    "Each update starts from the one before it, so the order changes the result.",
)
OPTIMIZER_NOT_USED = Mistake(
    "optimizer-not-used",
    "The weights changed, but not through the optimizer that you were given.",
    "That optimizer holds the learning rate and remembers earlier steps. Do not make a new one, and do "
    "not update the weights by hand.",
)
MOMENTUM_LOST = Mistake(
    "momentum-lost",
    "Parameters that go on training lost their momentum.",
    "Starting the optimizer again empties its state. Add to the optimizer that you were given.",
)

# GANs
OLD_SCORES = Mistake(
    "old-scores",
    "The generator's loss uses scores from before the discriminator's update.",
    "The step changes the discriminator's weights in place. Run the discriminator on the fakes again after it.",
)
GENERATOR_LOWERS_SCORES = Mistake(
    "generator-lowers-scores",
    "The generator is trained to get low scores.",
    "It wants its fakes to look real, so their scores go into `softplus` with a minus.",
)
DISCRIMINATOR_SIGNS = Mistake(
    "discriminator-signs",
    "A sign in the discriminator's loss is wrong.",
    "Real scores go into `softplus` with a minus, and fake scores with none. The two terms are added.",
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

# Training steps, loss scaling and masked softmaxes
BAD_GRADIENT_KEPT = Mistake(
    "bad-gradient-kept",
    "The gradient of a bad batch is still in `.grad`.",
    "The next `backward()` adds to it, and NaN plus anything is NaN. So every later batch looks bad too. Clear the "
    "gradients after a bad batch as well as after a good one.",
)
BATCHES_LEFT_OUT = Mistake(
    "batches-left-out",
    "Some batches were never given to `step`.",
    "After a bad batch, go on with the very next one. Only the limit ends the run early.",
)
CLIPPED_WHILE_SCALED = Mistake(
    "clipped-while-scaled",
    "You clipped the gradients while they were still scaled.",
    "The scaler then divides the clipped gradients by the scale, so the update is far too small. Unscale first.",
)
CLIPPING_RAISES = Mistake(
    "clipping-raises",
    "Clipping raised an error at a gradient that is not finite.",
    "The scaler expects such gradients from time to time, and skips that step. Leave `error_if_nonfinite` off.",
)
LOSS_NOT_SCALED = Mistake(
    "loss-not-scaled",
    "`backward()` ran on a loss that was not scaled.",
    "`scaler.scale(loss)` returns a new tensor. Call `backward()` on that one.",
)
NO_GRADIENTS = Mistake(
    "scaler-saw-no-gradients",
    "The scaler was asked to step or to update before it had seen a gradient.",
    "The order is `backward`, `unscale_`, `step`, `update`, with no clearing between them. Call `unscale_` or `step` "
    "for a bad batch too: that is how the scaler learns of it.",
)
SCALE_SET_WRONG = Mistake(
    "scale-not-the-scalers",
    "The scale is not the one that the scaler would have chosen.",
    "Call `scaler.update()` once for each batch, with no argument. The scaler has its own factors and its own count.",
)
STEPPED_ON_OVERFLOW = Mistake(
    "stepped-on-overflow",
    "A batch with a bad gradient changed the weights.",
    "`optimizer.step()` uses whatever is in `.grad`. `scaler.step(optimizer)` skips the step if that is not finite.",
)
UNSCALED_TWICE = Mistake(
    "unscaled-twice",
    "The gradients were unscaled a second time before `scaler.update()`.",
    "`scaler.step` unscales them unless you already have. Call `unscale_` once, before the step, and end every call "
    "with `scaler.update()`.",
)
EXP_OVERFLOWS = Mistake(
    "exp-overflows",
    "Logits that are far from 0 give an infinity or NaN.",
    "In float32, `exp` is infinite above 89 and 0 below -104. Subtract the row's largest allowed logit first, or "
    "use a built-in that does.",
)
FILL_TOO_HIGH = Mistake(
    "fill-too-high",
    "The masked places take a share of the probability when the allowed logits are very low.",
    "Softmax depends only on the differences within a row. The masked value must be far below every allowed logit.",
)
NORMALISED_OVER_ALL = Mistake(
    "normalised-over-all",
    "The masked logits take a share of the probability.",
    "The allowed places of a row must share all of it. Mask before the softmax, with a value whose `exp` is 0. "
    "A logit of 0 is not that value: its `exp` is 1.",
)
WRONG_AXIS = Mistake(
    "wrong-axis",
    "The softmax runs along the wrong axis.",
    "`dim=-1` is the last axis, however many there are.",
)
ZEROS_NOT_NONE = Mistake(
    "zeros-not-none",
    "A gradient is zeros where it should be None.",
    "An optimizer skips a parameter whose gradient is None. With zeros it still applies momentum and weight decay.",
)
CLIPPED_EACH_BATCH = Mistake(
    "clipped-each-batch",
    "The gradients are clipped after every batch.",
    "Clipping a partial sum shrinks the early batches more than the late ones, which changes the update's "
    "direction. Clip the finished sum, once.",
)
CLEARED_BEFORE_STEP = Mistake(
    "cleared-before-step",
    "The gradients were cleared between `backward()` and `step()`.",
    "`step()` reads `.grad`. You may clear anywhere in the loop except in that gap.",
)
INPUT_ALTERED = Mistake(
    "input-altered",
    "The model did not get the input as it was given.",
    "The caller has prepared it for this model. Do not reshape, convert or replace it.",
)
NO_BACKWARD = Mistake(
    "no-backward",
    "`step()` ran before any gradient had reached the parameters.",
    "`step()` computes no gradients. It uses those that `backward()` has already put in `.grad`.",
)
NO_GRAPH = Mistake(
    "no-graph",
    "`backward()` was called on a loss that has no path back to any trainable parameter.",
    "`.detach()` and `torch.no_grad()` cut that path. So does freezing: a model stays frozen, also in the next "
    "call, until you set `requires_grad` to True again.",
)
NO_STEP = Mistake(
    "no-step",
    "The optimizer's `step()` was never called.",
    "`backward()` only fills `.grad`; `step()` changes the weights. If you wrote that call, check its parentheses, "
    "and the condition of any `if` around it.",
)
NOT_AVERAGED = Mistake(
    "not-averaged",
    "The gradients of the batches are summed, not averaged.",
    "`backward()` adds, so with k batches the total is k times too large. Scale each loss before you call "
    "`backward()` on it.",
)
ONLY_LAST_COUNTS = Mistake(
    "only-last-counts",
    "Only the last of the batches counts.",
    "That happens when you clear before every batch, or call `backward()` only on the last loss. The "
    "gradients must add up in `.grad`.",
)
STEPS_EVERY_BATCH = Mistake(
    "steps-every-batch",
    "An optimizer that should wait for a group of batches steps after each one.",
    "Let the gradients of the whole group add up in `.grad`, and then step once.",
)
TARGET_ALTERED = Mistake(
    "target-altered",
    "`loss_fn` did not get `y` as it is.",
    "`y` already has the shape and the dtype that `loss_fn` needs. Class labels, for example, must stay integers.",
)
TARGETS_SHIFTED_AGAIN = Mistake(
    "targets-shifted-again",
    "Each place is compared with the target of the next one.",
    "The targets are already shifted.",
)
UNEQUAL_TOKENS = Mistake(
    "tokens-weighted-unequally",
    "A token among few others counts for more than a token among many.",
    "Add up the losses of all the tokens, and divide once.",
)
EMPTY_GIVES_NAN = Mistake(
    "empty-micro-batch-gives-nan",
    "A micro-batch with no token to score gives NaN.",
    "The mean of no tokens is NaN, and so is NaN times 0.",
)
PADDING_FOUND_BY_ID = Mistake(
    "padding-found-by-id",
    "A real token is left out because of its id.",
    "The id of the padding can also be a real token.",
)
NOT_DETACHED = Mistake(
    "not-detached",
    "A tensor that you returned still requires a gradient.",
    "It keeps the graph of the forward pass alive. `clone()` copies the values but stays in the graph; "
    "`detach()` leaves it.",
)
NO_FILE_YET = Mistake(
    "no-file-yet",
    "Your code opened a file that does not exist.",
    "The first run has no checkpoint. Load only if `path.exists()`.",
)
RANDOM_STATE_LOST = Mistake(
    "random-state-lost",
    "The random generator is not where a plain run would have it.",
    "The batches then come in another order. A seed puts the generator at the start of a sequence. To go on from "
    "the middle, save its state and set that state again.",
)
TRAINED_IN_EVAL = Mistake(
    "trained-in-eval-mode", "The model trains in eval mode.", "Call `model.train()` after each validation."
)
SAME_EVERY_EPOCH = Mistake(
    "same-order-every-epoch",
    "Two epochs have the same order.",
    "The model then sees the same batches again. The generator's seed must change with `epoch`, whatever `seed` is. "
    "With `DistributedSampler`, that is what `set_epoch` does.",
)
FORWARD_OUTSIDE = Mistake(
    "forward-outside-no-sync",
    "`backward()` runs inside `no_sync()`, but its forward pass ran outside.",
    "DDP decides in the forward pass whether the next `backward()` exchanges gradients. Put both in the block.",
)
OWN_GRADIENTS = Mistake(
    "gradients-not-shared",
    "Each rank is left with a gradient from its own data alone.",
    "The ranks then take different steps, and their models drift apart. No error tells you.",
)
NOT_SHIFTED = Mistake(
    "next-token-not-shifted",
    "Each token is scored by the logits of its own column.",
    "Those logits have already seen it. The logits in column t score the token in column t + 1.",
)
WRONG_TARGET = Mistake(
    "target-is-not-next-token",
    "A position is trained to predict a token that does not come next.",
    "When the model writes, it uses each position's prediction as the very next token.",
)
PADDING_IS_TARGET = Mistake(
    "trained-to-predict-padding",
    "The model is trained to predict the padding.",
    "The loss of a pair then depends on how long the other pairs of its batch are.",
)
STARTS_DEAD = Mistake(
    "adapter-starts-dead",
    "Both matrices of a product start at zero, so neither can ever learn.",
    "The gradient of each is a product that holds the other. One of them must start with random values.",
)
EPSILON_CHANGES_VALUES = Mistake(
    "epsilon-changes-values",
    "An epsilon changes the logarithm of small values.",
    "Adding a small number, or clamping to it, also changes the allowed values that are below it. Change only the "
    "masked places.",
)
DTYPE_CHANGED = Mistake(
    "parameter-dtype-changed",
    "A parameter of the model has another dtype than before.",
    "`parameter.data = ...` takes over the dtype of the new tensor. `copy_` keeps the parameter's own.",
)
