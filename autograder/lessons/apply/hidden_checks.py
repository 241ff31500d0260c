"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import but
from autograder.lessons import mistakes as shared
from autograder.lessons.apply import fill_parameters, init_by_type, linearise
from autograder.lessons.apply.linear_mistakes import DTYPE_FORCED
from autograder.lessons.mistakes import GRADIENTS_SWITCHED_OFF, MODEL_UNCHANGED

FILL = "parameter.fill_(value)"
fill_parameters.mistake(
    MODEL_UNCHANGED.because(
        "Assigning to a variable does not reach the model, and neither does a method that returns a new tensor. Write "
        "into each parameter in place, and make sure that `apply` gets the function that does it."
    ),
    but({FILL: "parameter = torch.full_like(parameter, value)"}),
)
fill_parameters.mistake(
    shared.OLD_VALUES_USED,
    but({FILL: "parameter.mul_(value)"}),
    but({FILL: "parameter.add_(value)"}),
)
fill_parameters.mistake(
    shared.ZEROS_NOT_WRITTEN.because(
        "`if value:` and `value or ...` take 0 for False. Here 0 is a number like any other."
    ),
    but({FILL: "value and parameter.fill_(value)"}),
    but({FILL: "parameter.fill_(value or 1)"}),
)
fill_parameters.mistake(
    "value-truncated",
    "The parameters get only the whole part of `value`.",
    "`int(value)` and a tensor of integers both drop what comes after the decimal point.",
    but({FILL: "parameter.fill_(int(value))"}),
)
fill_parameters.mistake(
    "value-loses-sign",
    "A negative `value` is written as a positive one.",
    "`value` can be any number. Write it as it is.",
    but({FILL: "parameter.fill_(abs(value))"}),
)
fill_parameters.mistake(GRADIENTS_SWITCHED_OFF, but({"return model": "torch.set_grad_enabled(False)\nreturn model"}))

init_by_type.mistake(
    MODEL_UNCHANGED.because(
        "Either your test lets no layer through, or the new values go into a variable or a copy. Collect the modules "
        "of `pretrained`, not of `model`, and write into each layer's own tensors."
    ),
    but({"pretrained.modules()": "model.modules()"}),
)
init_by_type.mistake(
    "bias-removed",
    "A layer lost its bias.",
    "`bias = None` takes the parameter away for good. A bias of zeros starts at 0, and can still train.",
    but({"nn.init.zeros_(module.bias)": "module.bias = None"}),
)
init_by_type.mistake(GRADIENTS_SWITCHED_OFF, but({"return model": "torch.set_grad_enabled(False)\nreturn model"}))

LINEAR = "args[0].squeeze(1) @ module.W.T + module.b"
WIDER = "args[0].unsqueeze(1)"
linearise.mistake(
    "product-reversed",
    "`W` is on the wrong side of the product.",
    "Each row of `x` is one sample, so `x` comes first. `W @ x` is the form for one sample that is a column.",
    but({LINEAR: "module.W @ args[0].squeeze(1) + module.b"}),
    but({LINEAR: "module.W.T @ args[0].squeeze(1) + module.b"}),
    but({LINEAR: "module.W @ args[0].squeeze(1).T + module.b"}),
)
linearise.mistake(
    "bias-before-product",
    "The bias is added before the product with `W`.",
    "A linear layer multiplies first, and adds `b` to the result.",
    but({LINEAR: "(args[0].squeeze(1) + module.b) @ module.W.T"}),
)
linearise.mistake(
    "stand-in-as-input",
    "The linear map is applied to what your pre-hook returned, not to the real input.",
    "The forward hook gets `args` as the pre-hook left them. If you give `forward` a stand-in, keep `x` elsewhere.",
    but({WIDER: "args[0][:1]"}),
    *(but({WIDER: f"torch.{kind}_like(module.W)"}) for kind in ("zeros", "ones")),
    *(but({WIDER: f"args[0].new_{kind}(1, len(module.W))"}) for kind in ("zeros", "ones")),
    but({WIDER: "module.W"}),
)
linearise.mistake(
    "product-element-by-element",
    "`x` and `W` are multiplied element by element.",
    "That is what `*` does. The matrix product is `@`.",
    but({LINEAR: "args[0].squeeze(1) * module.W + module.b"}),
    but({LINEAR: "args[0].squeeze(1) * module.W.T + module.b"}),
)
linearise.mistake(
    "bias-on-old-output",
    "The result is the old output plus the bias.",
    "The old output comes from the old operation. Ignore it, and compute the product from the input in `args`.",
    but({LINEAR: "output + module.b"}),
)
linearise.mistake(
    DTYPE_FORCED,
    but({LINEAR: "(args[0].squeeze(1).float() @ module.W.T.float() + module.b.float()).to(output)"}),
)
