"""The mistakes of magnitude pruning."""

from autograder.checking import Mistake
from autograder.lessons import mistakes as shared

NOTHING_PRUNED = shared.MODEL_UNCHANGED.because(
    "The zeros must be there before the first batch, and also if there is none. Write them into the model's own "
    "tensors: assigning to a variable does not reach the model."
)
KIND_MISSED = Mistake(
    "kind-missed",
    "You pruned only one of the two kinds of layer.",
    "The weights of `nn.Conv2d` and of `nn.Linear` are all candidates.",
)
OFF_BY_ONE = Mistake(
    "off-by-one",
    "You pruned one weight too many or too few.",
    "In sorted order, the `count` smallest are at the positions 0 to `count - 1`.",
)
GRADIENTS_ADD_UP = Mistake(
    "gradients-add-up",
    "The gradients of earlier batches are still in your later updates.",
    "`backward()` adds to `.grad`. Clear the gradients once for each batch.",
)
MOMENTUM_LOST = shared.MOMENTUM_LOST.because(
    "Keep the optimizer and its state. Only the pruned weights must stop moving."
)
SIGN_COUNTED = Mistake(
    "sign-counted",
    "You pruned the most negative weights.",
    "A large negative weight matters as much as a large positive one. Rank the absolute values.",
)
LARGEST_PRUNED = Mistake(
    "largest-pruned",
    "You pruned the largest weights.",
    "Check the direction of your ranking (`topk` starts at the largest), and whether True in your mask means that "
    "a weight stays or goes.",
)
PRUNED_PER_LAYER = Mistake(
    "pruned-per-layer",
    "You pruned each layer by itself.",
    "Global pruning ranks the weights of all the layers together, so some layers lose more than others.",
)
OTHERS_PRUNED = Mistake(
    "others-pruned",
    "You pruned a value that is not a candidate.",
    "Biases stay. Other layers, such as BatchNorm and Embedding, have a `weight` too, so choose layers by their class.",
)
THRESHOLD_MISCOUNTS = Mistake(
    "threshold-miscounts",
    "The count goes wrong at the boundary between pruned and kept weights.",
    "A comparison with a threshold takes all the weights of that size, or none of them. Choose positions, with "
    "`topk` or `argsort`, to get an exact count.",
)
PRUNED_WEIGHTS_RETURN = Mistake(
    "pruned-weights-return",
    "The pruned weights grew back.",
    "A weight of zero still gets a gradient, so each step moves it. Set it to zero again after every step.",
)
ONLY_GRADIENT_MASKED = Mistake(
    "only-gradient-masked",
    "Momentum moved the pruned weights.",
    "Yours is what comes out if only their gradients are set to zero. The optimizer still has momentum from "
    "before the pruning.",
)
PRUNED_ONLY_AT_THE_END = Mistake(
    "pruned-only-at-the-end",
    "The pruned weights were not zero during fine-tuning.",
    "The other weights then learn to rely on them, and the last pruning does new damage.",
)
PRUNING_NOT_FINISHED = Mistake(
    "pruning-not-finished",
    "A layer is still in the form that `torch.nn.utils.prune` gives it.",
    "Its parameter is now `weight_orig`, which has no zeros. Call `prune.remove` on each pruned layer.",
)
