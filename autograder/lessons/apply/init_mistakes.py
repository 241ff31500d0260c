"""The mistakes of `init_by_type`."""

from autograder.checking import Mistake

PRETRAINED_RESET = Mistake(
    "pretrained-reset",
    "The pretrained part was changed.",
    "`apply` reaches `pretrained` and every module inside it, at any depth, frozen or not. All of them must be kept. "
    "If you search the result of `modules()`, make a set of it first: a search uses it up.",
)
LAYER_MISSED = Mistake(
    "layer-missed",
    "A new layer still has its old weights.",
    "Every `nn.Linear` and `nn.Conv2d` outside `pretrained` counts, at any depth, frozen or not. So do subclasses: "
    "`isinstance` accepts them, but a comparison of types or class names does not. Recognise the pretrained modules "
    "as objects: a new layer can have a similar name, shape or values.",
)
BIAS_NOT_ZEROED = Mistake(
    "bias-not-zeroed",
    "A new layer still has its old bias.",
    "The functions in `nn.init` fill only the one tensor that you give them.",
)
FAN_OUT = Mistake(
    "fan-out",
    "The weights are scaled by the number of outputs.",
    "A weight's first axis counts the outputs. `fan_in` is the number of values in the other axes.",
)
KERNEL_IGNORED = Mistake(
    "kernel-ignored",
    "The scale of a convolution ignores the size of its kernel.",
    "One output of a convolution adds up `in_channels` × kernel height × kernel width inputs.",
)
OTHER_SCHEME = Mistake(
    "other-scheme",
    "The weights have the scale of another initialisation.",
    "Xavier's variance is 2 / (fan_in + fan_out), LeCun's is 1 / fan_in, and that of `reset_parameters()` is "
    "1 / (3 × fan_in). An orthogonal matrix goes by its longer side. He's is 2 / fan_in.",
)
VARIANCE_AS_STD = Mistake(
    "variance-as-std",
    "The standard deviation is 2 / fan_in.",
    "That number is the variance. The standard deviation is its square root.",
)
BOUND_AS_STD = Mistake(
    "bound-as-std",
    "The standard deviation is about 1.7 times too small.",
    "Uniform values between -a and a have the standard deviation a / √3. So the limit a must be √3 times larger than "
    "the standard deviation that you want.",
)
NOT_SCALED = Mistake(
    "not-scaled",
    "The standard deviation is 1 in every layer.",
    "That is what `randn` and `normal_` give by default. In `normal_`, the first number is the mean, so write `std=`.",
)
VALUES_REPEAT = Mistake(
    "values-repeat",
    "Many weights have the same value.",
    "Each weight needs its own random number. A constant, one draw that is used again, or the same seed before each "
    "layer all give copies.",
)
ALL_WEIGHTS_COUNTED = Mistake(
    "fan-in-counts-all",
    "The scale counts all the weights of a layer.",
    "`fan_in` is the number of weights for one output, so leave out the weight's first axis.",
)
GROUPS_IGNORED = Mistake(
    "groups-ignored",
    "The scale of a grouped convolution counts all its input channels.",
    "With `groups`, one output sees only `in_channels / groups` of them. The weight's shape already says so.",
)
CONVOLUTION_SCALE = Mistake(
    "convolution-scale",
    "The scale is right in the linear layers, but wrong in a convolution.",
    "Take `fan_in` from the weight's shape. A kernel need not be square, and stride and dilation add no weights.",
)
LINEAR_SCALE = Mistake(
    "linear-scale",
    "The scale is right in the convolutions, but wrong in the linear layers.",
    "Both types get the same rule. A linear layer's weight has shape (outputs, inputs), so `fan_in` is the second.",
)
SMALL_FAN_IN = Mistake(
    "small-fan-in",
    "The scale is wrong only in a layer with very few inputs.",
    "There the weights are large. A limit on them makes them too small, as in `trunc_normal_` or `clamp_`. So does "
    "adding to `fan_in`: the bias does not count.",
)
FIXED_SCALE = Mistake(
    "fixed-scale",
    "Every layer gets the same standard deviation.",
    "Some tutorials use one number, such as 0.02. He's rule gives each layer its own, from that layer's `fan_in`.",
)
WRONG_GAIN = Mistake(
    "wrong-gain",
    "The standard deviation is off by the same factor in every layer.",
    "The rule is `sqrt(2 / fan_in)`. Another `gain`, `a` or `nonlinearity` changes the 2. Cutting off the largest "
    "values also makes the standard deviation smaller.",
)
MEAN_NOT_ZERO = Mistake(
    "mean-not-zero",
    "The weights are not centred on 0.",
    "`torch.rand` and `uniform_()` give values from 0 to 1, and the first number in `normal_` is the mean. Negative "
    "weights must be as likely as positive ones.",
)
BIAS_OTHER_VALUES = Mistake(
    "bias-other-values",
    "A bias got new values, but they are not zeros.",
    "Some recipes use a small constant or random values. Here every bias becomes 0.",
)
BIAS_CREATED = Mistake(
    "bias-created",
    "A layer that had no bias now has one.",
    "Even a bias of zeros would train. If `bias` is `None`, leave it so.",
)
SAME_EACH_CALL = Mistake(
    "same-weights-each-call",
    "Two calls give a layer the same weights.",
    "Probably your function sets a seed, or only rescales the old weights. Draw new values, and leave the seed to the "
    "caller.",
)
