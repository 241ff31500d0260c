"""The mistakes of `linearise`."""

from autograder.checking import Mistake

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
ARGS_AS_TENSOR = Mistake(
    "args-as-tensor",
    "Your code used a tuple as if it were a tensor.",
    "A hook gets the inputs as a tuple, even if there is only one. The tensor is `args[0]`.",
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
