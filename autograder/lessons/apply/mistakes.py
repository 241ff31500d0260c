"""The mistakes that several exercises of this lesson can meet."""

from autograder.checking import Mistake
from autograder.checking.mistakes import WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared

ATTRIBUTE_ASSUMED = Mistake(
    "attribute-assumed",
    "Your code asked a module for an attribute that it does not have.",
    "A model holds modules of many types, and `apply` visits all of them, containers too. Test the type with "
    "`isinstance` first. The name of a class says nothing about its attributes.",
)
NONE_USED = Mistake(
    "none-used-as-tensor",
    "Your code asked `None` for an attribute or a method of a tensor.",
    "A layer made with `bias=False` still has the attribute `bias`, and its value is `None`. So `hasattr` is not "
    "enough: test with `is not None`.",
)
NOT_A_FUNCTION = Mistake(
    "not-a-function",
    "You gave `apply` something that it cannot call.",
    "Pass the function itself, as in `model.apply(visit)`. With `model.apply(visit(model))` you call it yourself, "
    "and `apply` gets its result.",
)
ARGUMENT_MISSING = Mistake(
    "fn-needs-more-arguments",
    "The function that you gave to `apply` needs more than one argument.",
    "`apply` passes only the module. To pass more, use `partial`, or read the value from the outer function.",
)
TENSOR_AS_CONDITION = shared.TENSOR_AS_CONDITION.because(
    "`if tensor:` does that, and so does `tensor in a_list`, which compares values. Use `is not None` to test for"
    " a missing bias, and a set to look for an object."
)
APPLY_NOT_USED = Mistake(
    "apply-not-used",
    "Your code never called `Module.apply`.",
    "A loop can do this job too, but this exercise practises `apply`. Write a function for one module, and pass it.",
)
MODEL_NOT_RETURNED = Mistake(
    "model-not-returned",
    "You did not return the module that you were given.",
    "Like `apply`, your function works in place and returns the same object, so that calls can be chained.",
)
CLASS_CHANGED = Mistake(
    "class-changed",
    "You changed the class `Function` itself.",
    "Every `Function` in every model shares the class, so they would all change. Change only the objects in this "
    "model.",
)
OTHER_MODULE_CHANGED = shared.OTHER_MODULE_CHANGED.because(
    "`apply` visits every module. Choose yours with `isinstance`: another module can have a similar class "
    "name, or attributes of the same names."
)
FOLLOWS_ORIGINAL = Mistake(
    "copy-follows-original",
    "A deep copy still reads from the original model.",
    "`copy.deepcopy` does not copy a function. If a function takes its module from an outer variable, it keeps the "
    "original module. Let the function get the module as an argument.",
)
FUNCTION_MISSED = Mistake(
    "function-missed",
    "Some `Function` modules were handled, but others were left out.",
    "Each one counts: at any depth, with children or without, and also if another has the same `name` or the same "
    "`W`. `apply` reaches them all, and `isinstance` is the only test that you need to find them.",
)
SUBCLASS_SKIPPED = shared.SUBCLASS_MISSED.because(
    "A subclass of `Function` counts as a `Function`. Comparing `type(module)` or a class name finds one "
    "exact class. `isinstance` accepts subclasses too, and it is the only test that you need to find them."
)
ROOT_MISSED = shared.ROOT_MISSED.because(
    "The model that you get can itself be a `Function`. `model.apply` reaches it; a loop over its children does not."
)
EARLIER_CALL = shared.EARLIER_CALL_REMEMBERED.because(
    "It skips work that it must do again. Probably it keeps a flag on a module, or a set that outlives the "
    "call: a global, or a default argument. The model can change between two calls, so each call must look "
    "at it afresh."
)
VALUES_SHARE_MEMORY = shared.MEMORY_SHARED.because(
    "They should train separately. `expand` copies nothing, and neither does `.data = tensor`. An update of "
    "one value would change the others, or raise an error."
)
NO_SUCH_WEIGHT = Mistake(
    "function-has-no-weight",
    "Your code asked a `Function` for `weight` or `bias`.",
    "Those are the names in `nn.Linear`. In a `Function` the weight is called `W`, and the bias is called `b`.",
)
NAME_COMES_ALONG = Mistake(
    "named-pair-not-unpacked",
    "Your code used a tuple as if it were a module or a parameter.",
    "`named_children()`, `named_modules()` and `named_parameters()` give pairs of a name and an object. Unpack each "
    "pair, or use the method without `named_`.",
)

PAIR_ERROR = r"^AttributeError: 'tuple' object has no attribute '((named_)?children|data|detach|fill_)'"
_NO_ATTRIBUTE = (
    r"^AttributeError: '(?!NoneType|Parameter'|Tensor')[A-Z]\w*' object has no attribute "
    r"'(weight|bias|W|b|name|in_features|in_channels|kernel_size)'"
)
# Where the exercise is about Functions, an error on a Function does not come from a missing type test.
FUNCTION_ERRORS = {
    ATTRIBUTE_ASSUMED: r"^(?!AttributeError: '(Function|Step)')" + _NO_ATTRIBUTE,
    NO_SUCH_WEIGHT: r"^AttributeError: '(Function|Step)' object has no attribute '(weight|bias)'",
}
WRITING_ERRORS = {
    NAME_COMES_ALONG: PAIR_ERROR,
    ATTRIBUTE_ASSUMED: _NO_ATTRIBUTE,
    TENSOR_AS_CONDITION: r"Boolean value of Tensor with more than one value",
    NONE_USED: r"^AttributeError: 'NoneType' object has no attribute '(data|detach|fill_|zero_|copy_|requires_grad)'",
    WRITE_WAS_RECORDED: r"leaf Variable that requires grad is being used in an in-place operation",
}
