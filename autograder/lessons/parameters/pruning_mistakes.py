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
PRUNING_NOT_FINISHED = Mistake(
    "pruning-not-finished",
    "A layer is still in the form that `torch.nn.utils.prune` gives it.",
    "Its parameter is now `weight_orig`, which has no zeros. Call `prune.remove` on each pruned layer.",
)
COUNT_STAYS = Mistake(
    "count-stays",
    "You kept `count` weights, and pruned all the others.",
    "`count` is the number of weights that go.",
)
SUBCLASS_NOT_PRUNED = shared.SUBCLASS_MISSED.because(
    "A subclass of `nn.Linear` must be pruned too. Comparing `type(module)` or a class name finds one exact "
    "class. `isinstance` accepts subclasses too."
)
ZEROS_NOT_COUNTED = Mistake(
    "zeros-not-counted",
    "A weight that was already zero did not count as pruned.",
    "It is a candidate like any other, and the smallest of all.",
)
ALL_ZEROS_HELD = Mistake(
    "all-zeros-held",
    "Every weight that was zero stays at zero, not only the `count` that you pruned.",
    "A mask such as `weight == 0` also takes the weights that were zero by chance. Keep the masks from the ranking.",
)
ZERO_COUNT_PRUNES = Mistake(
    "zero-count-prunes",
    "You pruned weights although `count` was 0.",
    "With `count = 0`, the index `count - 1` is the last position, and the slice `[-count:]` is everything.",
)
NOT_FINE_TUNED = shared.NO_UPDATE.because("The fine-tuning is wanted for every `count`, also for 0.")
EXTRAS_LEFT = Mistake(
    "extras-left",
    "Something that you attached is still there.",
    "Keep the masks in a local variable, or remove them at the end.",
)
