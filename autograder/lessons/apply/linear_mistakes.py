"""The mistakes of `linearise`."""

from autograder.checking import Mistake
from autograder.lessons import mistakes as shared

OLD_FORWARD_FAILS = Mistake(
    "old-forward-fails",
    "The old `forward` still runs, and it cannot take this input.",
    "A forward hook runs after `forward`, not in its place. A pre-hook can first give `forward` an input that "
    "broadcasts with `W`.",
)
OUTPUT_KEPT = Mistake(
    "output-kept",
    "The result still comes from the old `forward`.",
    "A forward hook changes the output only if it is registered and returns the new output.",
)
OUTPUT_AS_INPUT = Mistake(
    "output-as-input",
    "The linear map is applied to the old output, not to the input.",
    "A forward hook gets `(module, args, output)`. The input is in the tuple `args`.",
)
OLD_FORWARD_LAST = Mistake(
    "old-forward-last",
    "The old `forward` is applied to your linear result.",
    "A pre-hook changes only the input. It takes a forward hook to replace the output.",
)
AXIS_KEPT = Mistake(
    "axis-kept",
    "The values are right, but the output has an extra axis.",
    "The forward hook gets the input as the pre-hook left it. If the pre-hook adds an axis, take it away again.",
)
HANDLE_MISSING = Mistake(
    "handle-missing",
    "Your list does not have a handle for every hook that you added.",
    "Each `register_...` call returns one handle, for a pre-hook too. Without it, that hook cannot be removed.",
)
NOT_TRANSPOSED = Mistake(
    "not-transposed",
    "You computed `x @ W + b`.",
    "`nn.Linear` keeps the weights of one output in each row, so it multiplies by `W.T`.",
)
BIAS_LEFT_OUT = Mistake("bias-left-out", "The bias is left out.", "Yours is exactly `x @ W.T`.")
BIAS_ON_ROWS = Mistake(
    "bias-on-rows",
    "Each sample gets one entry of the bias.",
    "Each sample should get the whole bias, one entry for each column. A bias of shape `(size,)` broadcasts that way.",
)
HOOKS_PILE_UP = Mistake(
    "hooks-pile-up",
    "A shared `Function` got its hooks twice.",
    "`apply` visits it once for each parent, and each registration adds another hook. Remember which modules you have "
    "hooked.",
)
FORWARD_REPLACED = Mistake(
    "forward-replaced",
    "You replaced a module or its `forward`.",
    "That can give the right numbers, but this exercise asks for hooks, which can be removed again.",
)
PARAMETER_CUT = Mistake(
    "parameter-cut",
    "The output is right, but no gradient reaches one of the parameters.",
    "Compute with `W` and `b` themselves. `.data`, `.detach()` and a new `nn.Parameter` are all cut off from them.",
)
PRE_HOOK_SHAPE = Mistake(
    "pre-hook-shape",
    "The old `forward` cannot take the input that your pre-hook gives it.",
    "Broadcasting lines the shapes up from the right, so the last two sizes must fit `(size, size)`. Put the new axis "
    "where it keeps the batch size away from them.",
)
HOOK_CALLS_MODULE = Mistake(
    "hook-never-ends",
    "Your code calls itself without end.",
    "Probably a hook calls `module(x)`, which runs that hook again. Compute the result from `W` and `b`.",
)
OLD_OUTPUT_LEAKS = Mistake(
    "old-output-leaks",
    "A zero in `W` turns the output into NaN or infinity.",
    "Probably your hook still uses the old output. `x / W` is infinite there, and `x * W` has lost `x`. Compute the "
    "result from the input alone.",
)
GRADIENT_DIFFERS = shared.VALUES_RIGHT_GRADIENT_WRONG.because(
    "The gradient follows how you computed the result. Use `x`, `W` and `b` directly, with nothing detached "
    "and no part of the old output."
)
STALE_VALUES = Mistake(
    "hook-holds-old-values",
    "The output does not follow a change of `W` or `b`.",
    "Your hook holds something from an earlier time: a copy, or the old parameter. Read `module.W` and `module.b` "
    "inside the hook, on each call.",
)
TENSOR_LEFT = Mistake(
    "tensor-left-on-module",
    "A tensor from a forward pass is still stored, so the model cannot be copied.",
    "`deepcopy` refuses a tensor that is part of a graph. If a hook puts one aside, take it away again after its use.",
)
HOOKED_SKIPPED = Mistake(
    "hooked-function-skipped",
    "A `Function` that already had somebody else's hook was left out.",
    "A hook on a module need not be yours. Keep your own set of the modules that this call has hooked.",
)
NOT_HANDLES = Mistake(
    "not-a-list-of-handles",
    "The result is not one flat list of hook handles.",
    "Each `register_...` call returns a handle. Put each into the same list, and return that list. `apply` itself "
    "returns the model.",
)
FOREIGN_HANDLES = shared.EARLIER_CALL_REMEMBERED.because(
    "Your list also holds that call's handles. A global list, or a list that is a default argument, is "
    "shared by all calls. Make a new list in each."
)
DTYPE_FORCED = shared.DTYPES_DO_NOT_MATCH.because(
    "The model is in float64. `.float()` and a new tensor with the default dtype both give float32. Use "
    "`x`, `W` and `b` as they are."
)
RESHAPE_FAILS = shared.RESHAPE_DOES_NOT_FIT.because(
    "Neither the batch size nor the size of `W` is fixed. `unsqueeze` and `squeeze` with an axis need no sizes."
)
SETTING_MATTERS = Mistake(
    "linear-only-in-training",
    "The output is wrong when the model is not being trained.",
    "A linear layer computes the same in `eval()` mode and under `torch.no_grad()`. Your hooks need not test either.",
)
