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
