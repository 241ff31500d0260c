"""Answers to 06_apply whose verdict is known. They were written to test the checks."""

import copy
import math
from contextlib import suppress
from functools import partial
from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn

from autograder.lessons.apply.model import Function
from autograder.proving import Answers

answers = Answers()


def variant(function, **options):
    """`function` with some options fixed, under a name that shows them in a report."""
    answer = partial(function, **options)
    # Most options are lambdas, and only their line tells them apart.
    lines = {name: option.__code__.co_firstlineno for name, option in options.items() if hasattr(option, "__code__")}
    answer.__name__ = f"{function.__name__} with {options | {name: f'line {line}' for name, line in lines.items()}}"
    return answer


# my_apply


@answers.right("my_apply")
def with_a_stack(module, fn):
    stack, order = [module], []
    while stack:
        order.append(stack.pop())
        stack.extend(order[-1].children())
    for each in reversed(order):
        fn(each)
    return module


@answers.right("my_apply")
def with_a_generator(module, fn):
    def walk(parent):
        for _, child in parent.named_children():
            yield from walk(child)
        yield parent

    list(map(fn, walk(module)))
    return module


def visits(module, fn, order):
    for each in order(module):
        fn(each)
    return module


def walk(module):
    return [each for child in module.children() for each in walk(child)] + [module]


def walk_over_modules(module):
    return [each for child in list(module.modules())[1:] for each in walk_over_modules(child)] + [module]


def walk_if_true(module):
    return [each for child in module.children() if child for each in walk_if_true(child)] + [module]


def walk_every_name(module):
    return [each for child in module._modules.values() for each in walk_every_name(child)] + [module]


def walk_each_link_once(module, seen):
    new = [child for child in module.children() if (module, child) not in seen]
    seen.update((module, child) for child in new)
    return [each for child in new for each in walk_each_link_once(child, seen)] + [module]


def walk_sorted(module):
    return [each for _, child in sorted(module.named_children()) for each in walk_sorted(child)] + [module]


def walk_four_levels(module, left=4):
    return [each for child in module.children() if left for each in walk_four_levels(child, left - 1)] + [module]


def walk_every_slot(module):
    return [each for child in dict.fromkeys(module._modules.values()) for each in walk_every_slot(child)] + [module]


def walk_into_itself(module):
    return [each for child in module.modules() for each in walk_into_itself(child)] + [module]


for slug, order in [
    ("endless-walk", walk_into_itself),
    ("walk-has-memory", lambda module: walk_each_link_once(module, set())),
    ("parents-first", lambda module: module.modules()),
    ("siblings-reversed", lambda module: reversed(list(module.modules()))),
    ("one-level", lambda module: [*module.children(), module]),
    ("root-missed", lambda module: walk(module)[:-1]),
    ("leaves-only", lambda module: [each for each in walk(module) if not list(each.children())]),
    ("visits-repeat", walk_over_modules),
    ("visits-repeat", walk_every_name),
    ("shared-visited-once", lambda module: dict.fromkeys(walk(module))),
    ("empty-container-missed", walk_if_true),
    ("fn-gets-no-module", lambda module: module.named_modules()),
    ("fn-gets-no-module", lambda module: walk(copy.deepcopy(module))),
    ("children-not-listed", lambda module: list(module) + [module]),
    ("fn-never-called", lambda module: []),
    ("parents-first", lambda module: walk(module)[::-1]),
    ("children-out-of-order", walk_sorted),
    ("children-out-of-order", lambda module: sorted(walk(module), key=lambda each: len(walk(each)))),
    ("modules-missed", lambda module: [each for each in walk(module) if list(each.parameters())]),
    ("modules-missed", walk_four_levels),
    ("none-among-children", walk_every_slot),
]:
    answers.wrong("my_apply", slug)(variant(visits, order=order))


@answers.wrong("my_apply", "model-not-returned")
def returns_what_fn_returns(module, fn):
    for child in module.children():
        returns_what_fn_returns(child, fn)
    return fn(module)


@answers.wrong("my_apply", "model-not-returned")
def returns_nothing_for_a_leaf(module, fn):
    visits(module, fn, walk)
    return module if list(module.children()) else None


@answers.wrong("my_apply", "fn-result-used")
def stops_at_false(module, fn):
    all(fn(each) is not False for each in walk(module))
    return module


@answers.wrong("my_apply", "fn-not-passed-on")
def forgets_fn(module, fn):
    for child in module.children():
        forgets_fn(child)


@answers.wrong("my_apply", "error-swallowed")
def ignores_errors(module, fn):
    for each in walk(module):
        with suppress(AttributeError):
            fn(each)
    return module


@answers.wrong("my_apply", "used-apply")
def lets_the_children_apply(module, fn):
    for child in module.children():
        child.apply(fn)
    fn(module)
    return module


# fill_parameters


@answers.right("fill_parameters")
def with_init(model, value):
    model.apply(lambda module: [nn.init.constant_(parameter, value) for parameter in module.parameters()])
    return model


@answers.right("fill_parameters")
def assigns_data(model, value):
    def fill(module):
        for parameter in module._parameters.values():
            if parameter is not None:
                parameter.data = torch.full_like(parameter, value)

    return nn.Module.apply(model, fn=fill)


@answers.right("fill_parameters")
def copies_from_the_cpu(model, value):
    with torch.no_grad():
        return model.apply(lambda module: [p.copy_(torch.full(p.shape, value)) for p in module.parameters(False)])


def fills(model, value, choose=lambda module: module.parameters(recurse=False), write=nn.init.constant_):
    return model.apply(lambda module: [write(tensor, value) for tensor in choose(module)])


def weight_and_bias(module):
    return [tensor for name in ("weight", "bias") if (tensor := getattr(module, name, None)) is not None]


for slug, choose in [
    ("attribute-assumed", lambda module: [module.W]),
    ("attribute-assumed", lambda module: [module.weight] if "Conv" in type(module).__name__ else []),
    ("none-used-as-tensor", lambda module: [module.weight, module.bias] if hasattr(module, "weight") else []),
    ("parameters-missed", lambda module: [module.W] if isinstance(module, Function) else []),
    ("parameters-missed", weight_and_bias),
    ("parameters-missed", lambda module: [] if list(module.children()) else module.parameters()),
    ("frozen-skipped", lambda module: [p for p in module.parameters() if p.requires_grad]),
    (
        "frozen-skipped",
        lambda module: module.parameters(False) if any(p.requires_grad for p in module.parameters()) else [],
    ),
    ("parameters-missed", lambda module: [p for p in module.parameters() if p.is_floating_point()]),
    ("named-pair-not-unpacked", lambda module: [p.data for p in module.named_parameters()]),
    ("input-changed", lambda module: module.zero_grad() or module.parameters()),
    ("mode-changed", lambda module: module.eval().parameters()),
    ("buffers-changed", lambda module: module.state_dict().values()),
]:
    answers.wrong("fill_parameters", slug)(variant(fills, choose=choose))


def full(parameter, value, **options):
    return torch.full(parameter.shape, value, **options)


for slug, write in [
    ("write-was-recorded", lambda p, value: p.fill_(value)),
    ("requires-grad-changed", lambda p, value: p.requires_grad_(False).fill_(value).requires_grad_(True)),
    ("wrong-dtype", lambda p, value: setattr(p, "data", full(p, value, device=p.device))),
    ("wrong-device", lambda p, value: setattr(p, "data", full(p, value, dtype=p.dtype))),
    ("scalar-sliced", lambda p, value: p.data[:].fill_(value)),
    ("nan-survives", lambda p, value: p.data.mul_(0).add_(value)),
    ("some-parameters-zeroed", lambda p, value: p.data.fill_(value if p.dim() > 1 else 0)),
    ("number-as-data", lambda p, value: setattr(p, "data", value)),
    ("parameter-shape-lost", lambda p, value: setattr(p, "data", p.new_tensor(value))),
    ("memory-shared", lambda p, value: setattr(p, "data", p.new_tensor(value).expand_as(p))),
]:
    answers.wrong("fill_parameters", slug)(variant(fills, write=write))


@answers.wrong("fill_parameters", "parameter-replaced")
def makes_new_parameters(model, value):
    def fill(module):
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.full_like(parameter, value)))

    return model.apply(fill)


@answers.wrong("fill_parameters", "apply-not-used")
def loops(model, value):
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


@answers.wrong("fill_parameters", "not-a-function")
def calls_fn_itself(model, value):
    def fill(module):
        for parameter in module.parameters():
            nn.init.constant_(parameter, value)

    return model.apply(fill(model))


@answers.wrong("fill_parameters", "fn-needs-more-arguments")
def expects_the_value_from_apply(model, value):
    return model.apply(lambda module, value: [nn.init.constant_(p, value) for p in module.parameters()])


@answers.wrong("fill_parameters", "model-not-returned")
def fills_a_copy(model, value):
    return fills(copy.deepcopy(model), value)


answers.equivalent(
    "fill_parameters",
    "-> for parameter in module.parameters():",
    "-> for parameter in module.parameters(recurse=True):",
    reason="Filling a parameter again changes nothing.",
)


# init_by_type


def is_layer(module):
    return isinstance(module, nn.Linear | nn.Conv2d)


def zero_bias(module):
    if module.bias is not None:
        nn.init.zeros_(module.bias)


def initialises(model, pretrained, choose=is_layer, weight=nn.init.kaiming_normal_, bias=zero_bias, keep=None):
    kept = set(keep(model, pretrained) if keep else pretrained.modules())

    def initialise(module):
        if choose(module) and module not in kept:
            weight(module.weight)
            bias(module)

    return model.apply(initialise)


answers.right("init_by_type")(variant(initialises, weight=nn.init.kaiming_uniform_))


@answers.right("init_by_type")
def walks_by_hand(model, pretrained):
    if model is not pretrained:
        if is_layer(model):
            model.weight.data = torch.randn_like(model.weight) * math.sqrt(2 / model.weight[0].numel())
            zero_bias(model)
        for child in model.children():
            walks_by_hand(child, pretrained)
    return model


@answers.right("init_by_type")
def saves_and_loads(model, pretrained):
    saved = copy.deepcopy(pretrained.state_dict())
    initialises(model, nn.Identity())
    pretrained.load_state_dict(saved)
    return model


def by_prefix(model, pretrained):
    prefix = next(name for name, module in model.named_modules() if module is pretrained)
    return [module for name, module in model.named_modules() if name.startswith(prefix)]


def frozen_modules(model, pretrained):
    return [module for module in model.modules() if not any(p.requires_grad for p in module.parameters())]


def by_equal_text(model, pretrained):
    return [module for module in model.modules() if repr(module) in map(repr, pretrained.modules())]


def he(weight):
    return math.sqrt(2 / weight[0].numel())


def creates_a_bias(module):
    if module.bias is None:
        module.bias = nn.Parameter(module.weight.new_zeros(len(module.weight)))
    zero_bias(module)


def on_the_cpu(weight):
    weight.data = torch.randn(weight.shape) * math.sqrt(2 / weight[0].numel())


for slug, options in [
    ("pretrained-reset", {"keep": lambda model, pretrained: [pretrained]}),
    ("pretrained-reset", {"keep": lambda model, pretrained: pretrained.children()}),
    ("pretrained-reset", {"keep": frozen_modules}),
    ("layer-missed", {"keep": by_prefix}),
    ("layer-missed", {"choose": lambda module: type(module) in (nn.Linear, nn.Conv2d)}),
    ("layer-missed", {"choose": lambda module: isinstance(module, nn.Linear)}),
    ("attribute-assumed", {"choose": lambda module: any(s in type(module).__name__ for s in ("Conv", "Linear"))}),
    ("other-module-changed", {"choose": lambda module: is_layer(module) or isinstance(module, nn.Conv1d)}),
    ("none-used-as-tensor", {"bias": lambda module: nn.init.zeros_(module.bias)}),
    ("bias-not-zeroed", {"bias": lambda module: None}),
    ("fan-out", {"weight": partial(nn.init.kaiming_normal_, mode="fan_out")}),
    ("fan-out", {"weight": lambda w: nn.init.normal_(w, std=math.sqrt(2 / len(w)))}),
    ("kernel-ignored", {"weight": lambda w: nn.init.normal_(w, std=math.sqrt(2 / w.shape[1]))}),
    ("other-scheme", {"weight": nn.init.xavier_normal_}),
    ("other-scheme", {"weight": partial(nn.init.kaiming_uniform_, a=math.sqrt(5))}),
    ("variance-as-std", {"weight": lambda w: nn.init.normal_(w, std=2 / w[0].numel())}),
    ("write-was-recorded", {"weight": lambda w: w.normal_(0, math.sqrt(2 / w[0].numel()))}),
    ("wrong-device", {"weight": on_the_cpu}),
    ("tensor-as-condition", {"bias": lambda module: module.bias and nn.init.zeros_(module.bias)}),
    ("bound-as-std", {"weight": lambda w: w.data.uniform_(-1, 1).mul_(math.sqrt(2 / w[0].numel()))}),
    ("not-scaled", {"weight": lambda w: nn.init.normal_(w, math.sqrt(2 / w[0].numel()))}),
    ("values-repeat", {"weight": lambda w: nn.init.constant_(w, math.sqrt(2 / w[0].numel()))}),
    ("values-repeat", {"weight": lambda w: w.data.copy_(torch.randn_like(w[0]) * math.sqrt(2 / w[0].numel()))}),
    ("values-repeat", {"weight": lambda w: (torch.manual_seed(0), nn.init.kaiming_normal_(w))}),
    (
        "wrong-dtype",
        {"weight": lambda w: setattr(w, "data", nn.init.kaiming_normal_(torch.empty(w.shape, device=w.device)))},
    ),
    ("fixed-scale", {"weight": lambda w: nn.init.normal_(w, std=0.02)}),
    ("mean-not-zero", {"weight": lambda w: nn.init.uniform_(w, 0, math.sqrt(24 / w[0].numel()))}),
    ("mean-not-zero", {"weight": lambda w: nn.init.uniform_(w, 0, he(w))}),
    ("wrong-gain", {"weight": partial(nn.init.kaiming_normal_, nonlinearity="tanh")}),
    ("wrong-gain", {"weight": lambda w: nn.init.trunc_normal_(w, 0, he(w), -2 * he(w), 2 * he(w))}),
    ("other-scheme", {"weight": partial(nn.init.orthogonal_, gain=math.sqrt(2))}),
    ("small-fan-in", {"weight": lambda w: nn.init.normal_(w, std=math.sqrt(2 / (w[0].numel() + 1)))}),
    ("convolution-scale", {"weight": lambda w: nn.init.normal_(w, std=he(w[..., :1] if w.dim() > 2 else w))}),
    ("fan-in-counts-all", {"weight": lambda w: nn.init.normal_(w, std=math.sqrt(2 / w.numel()))}),
    ("linear-scale", {"weight": lambda w: nn.init.kaiming_normal_(w.T if w.dim() == 2 else w)}),
    ("nan-survives", {"weight": lambda w: w.data.mul_(0).add_(torch.randn_like(w) * he(w))}),
    ("nan-survives", {"bias": lambda module: module.bias is None or module.bias.data.mul_(0)}),
    ("bias-other-values", {"bias": lambda module: module.bias is None or module.bias.data.fill_(0.01)}),
    ("bias-created", {"bias": creates_a_bias}),
    ("layer-missed", {"keep": by_equal_text}),
    ("layer-missed", {"choose": lambda module: is_layer(module) and not list(module.children())}),
    ("other-module-changed", {"choose": lambda module: is_layer(module) or isinstance(module, nn.ConvTranspose2d)}),
    ("other-module-changed", {"choose": lambda m: is_layer(m) or (isinstance(m, nn.LayerNorm) and zero_bias(m))}),
    ("mode-changed", {"keep": lambda model, pretrained: pretrained.eval().modules()}),
]:
    answers.wrong("init_by_type", slug)(variant(initialises, **options))


@answers.wrong("init_by_type", "pretrained-reset")
def skips_only_a_direct_child(model, pretrained):
    for child in model.children():
        if child is not pretrained:
            initialises(child, nn.Identity())
    return model


@answers.wrong("init_by_type", "groups-ignored")
def counts_in_channels(model, pretrained):
    for module in set(initialises(model, pretrained).modules()) - set(pretrained.modules()):
        if isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=math.sqrt(2 / module.in_channels / math.prod(module.kernel_size)))
    return model


@answers.wrong("init_by_type", "same-weights-each-call")
def sets_a_seed(model, pretrained):
    torch.manual_seed(0)
    return initialises(model, pretrained)


@answers.wrong("init_by_type", "earlier-call-remembered")
def marks_the_pretrained(model, pretrained):
    pretrained.apply(lambda module: setattr(module, "keep", True))
    return initialises(model, nn.Identity(), choose=lambda module: is_layer(module) and not hasattr(module, "keep"))


@answers.wrong("init_by_type", "model-not-returned")
def initialises_and_returns_nothing(model, pretrained):
    initialises(model, pretrained)


answers.equivalent(
    "init_by_type", "<-> if module.bias is not None:", reason="The weight and the bias do not depend on each other."
)
answers.equivalent(
    "init_by_type",
    "-> nn.init.kaiming_normal_(module.weight)",
    reason="The default, a leaky ReLU with slope 0, has the same gain.",
)


# label_modules


def is_function(module):
    return isinstance(module, Function)


def label(module):
    return f"name={module.name}"


def labels(model, make=lambda module: partial(label, module), choose=is_function):
    return model.apply(lambda module: choose(module) and setattr(module, "extra_repr", make(module)))


answers.right("label_modules")(labels)
answers.right("label_modules")(variant(labels, make=lambda module: label.__get__(module)))


@answers.right("label_modules")
def with_a_subclass(model):
    for module in filter(is_function, model.modules()):
        module.__class__ = type(type(module).__name__, (type(module),), {"extra_repr": label})
    return model


for slug, options in [
    ("label-not-callable", {"make": label}),
    ("label-not-bound", {"make": lambda module: label}),
    ("copy-follows-original", {"make": lambda module: lambda: label(module)}),
    ("copy-follows-original", {"make": lambda module: lambda self=module: label(self)}),
    ("copy-follows-original", {"make": lambda module: MethodType(lambda self: label(module), module)}),
    ("label-not-set", {"choose": lambda module: is_function(module) and not hasattr(module, "extra_repr")}),
    ("name-fixed", {"make": lambda module: partial(str, label(module))}),
    ("other-module-changed", {"choose": lambda module: hasattr(module, "name")}),
    ("attribute-assumed", {"choose": lambda module: True}),
    ("label-text-wrong", {"make": lambda module: MethodType(lambda self: self.name, module)}),
    ("label-text-wrong", {"make": lambda module: MethodType(lambda self: label(self).lower(), module)}),
    (
        "second-label-differs",
        {"make": lambda m: partial(lambda m, old: old() + label(m), m, vars(m).get("extra_repr", str))},
    ),
    ("subclass-missed", {"choose": lambda module: type(module) is Function}),
    ("function-missed", {"choose": lambda module: is_function(module) and not list(module.children())}),
    ("function-missed", {"choose": lambda module: is_function(module) and module.name}),
]:
    answers.wrong("label_modules", slug)(variant(labels, **options))


@answers.wrong("label_modules", "last-name-everywhere")
def lambda_in_a_loop(model):
    for module in filter(is_function, model.modules()):
        module.extra_repr = lambda: label(module)  # noqa: B023
    return model


@answers.wrong("label_modules", "label-reads-other-module")
def binds_to_the_model(model):
    return labels(model, make=lambda module: MethodType(label, model))


@answers.wrong("label_modules", "root-missed")
def labels_the_children(model):
    for child in model.children():
        labels(child)
    return model


@answers.wrong("label_modules", "earlier-call-remembered")
def labels_a_model_once(model):
    if not hasattr(model, "labelled"):
        labels(model).labelled = True
    return model


@answers.wrong("label_modules", "class-replaced")
def with_one_new_class(model):
    for module in filter(is_function, model.modules()):
        module.__class__ = type("Labelled", (Function,), {"extra_repr": label})
    return model


@answers.wrong("label_modules", "class-changed")
def changes_the_class(model):
    Function.extra_repr = label
    return model


@answers.wrong("label_modules", "model-not-returned")
def labels_and_returns_nothing(model):
    labels(model)


# add_bias


def lacks_bias(module):
    return is_function(module) and not hasattr(module, "b")


def adds(model, make=lambda W: nn.Parameter(torch.zeros_like(W[:, 0])), choose=lacks_bias):
    return model.apply(lambda module: choose(module) and setattr(module, "b", make(module.W)))


answers.right("add_bias")(adds)


@answers.right("add_bias")
def registers_in_a_loop(model):
    for module in model.modules():
        if is_function(module) and "b" not in dict(module.named_parameters()):
            module.register_parameter("b", nn.Parameter(torch.zeros(module.W.shape[0]).to(module.W)))
    return model


for slug, options in [
    ("not-a-parameter", {"make": lambda W: W.new_zeros(len(W), requires_grad=True)}),
    ("not-a-parameter", {"make": lambda W: nn.Parameter(torch.zeros(len(W))).to(W)}),
    ("wrong-dtype", {"make": lambda W: nn.Parameter(torch.zeros(len(W), device=W.device))}),
    ("wrong-device", {"make": lambda W: nn.Parameter(torch.zeros(len(W), dtype=W.dtype))}),
    ("input-changed", {"make": lambda W: nn.Parameter(W.data[0].zero_())}),
    ("bias-reset", {"choose": is_function}),
    ("other-module-changed", {"choose": lambda module: hasattr(module, "W") and not hasattr(module, "b")}),
    ("attribute-assumed", {"choose": lambda module: not hasattr(module, "b")}),
    ("bias-read-too-early", {"choose": lambda module: is_function(module) and module.b is None}),
    ("bias-shape", {"make": lambda W: nn.Parameter(torch.zeros_like(W))}),
    ("bias-shape", {"make": lambda W: nn.Parameter(W.new_zeros(2))}),
    ("bias-shape", {"make": lambda W: nn.Parameter(W.new_zeros(len(W), 1).squeeze())}),
    ("parameter-frozen", {"make": lambda W: nn.Parameter(W.new_zeros(len(W)), requires_grad=W.requires_grad)}),
    ("bias-starts-nonzero", {"make": lambda W: nn.Parameter(W.new_ones(len(W)))}),
    ("nan-survives", {"make": lambda W: nn.Parameter(0 * W.detach()[:, 0])}),
    ("memory-shared", {"make": lambda W: nn.Parameter(W.new_zeros(1).expand(len(W)))}),
    ("tensor-as-condition", {"choose": lambda module: is_function(module) and not getattr(module, "b", None)}),
    ("no-bias-added", {"choose": lambda module: is_function(module) and hasattr(module, "b")}),
    ("function-has-no-weight", {"choose": lambda module: is_function(module) and module.bias is None}),
    ("subclass-missed", {"choose": lambda module: type(module) is Function and lacks_bias(module)}),
    ("function-missed", {"choose": lambda module: is_function(module) and len(list(module.parameters())) == 1}),
    ("requires-grad-changed", {"choose": lambda module: lacks_bias(module) and module.requires_grad_()}),
]:
    answers.wrong("add_bias", slug)(variant(adds, **options))


@answers.wrong("add_bias", "bias-shared")
def wraps_one_tensor(model):
    zeros = {}
    return adds(model, make=lambda W: nn.Parameter(zeros.setdefault(len(W), W.new_zeros(len(W)))))


@answers.wrong("add_bias", "wrong-device")
def takes_the_first_device(model):
    device = next(model.parameters(), torch.zeros(())).device
    return adds(model, make=lambda W: nn.Parameter(torch.zeros(len(W), dtype=W.dtype, device=device)))


@answers.wrong("add_bias", "earlier-call-remembered")
def adds_to_a_model_once(model):
    if not hasattr(model, "done"):
        adds(model).done = True
    return model


@answers.wrong("add_bias", "other-bias-stops-it")
def stops_if_any_has_one(model):
    return model if any(hasattr(module, "b") for module in model.modules()) else adds(model)


@answers.wrong("add_bias", "model-not-returned")
def adds_and_returns_nothing(model):
    adds(model)


# linearise


def linear(module, x):
    return x @ module.W.T + module.b


def hooks(model, compute=linear, pre_hook=True, once=True, keep=lambda handles: handles, choose=is_function):
    handles, seen = [], set()

    def after(module, args, output):
        return compute(module, args[0][:, 0] if pre_hook else args[0])

    def hook(module):
        if choose(module) and not (once and module in seen):
            seen.add(module)
            if pre_hook:
                handles.append(module.register_forward_pre_hook(lambda module, args: args[0][:, None]))
            handles.append(module.register_forward_hook(after))

    model.apply(hook)
    return keep(handles)


answers.right("linearise")(variant(hooks, compute=lambda m, x: torch.einsum("bi,oi->bo", x, m.W) + m.b))


@answers.right("linearise")
def hides_the_input(model):
    """A shared module gets these hooks twice, which does no harm, because they use a stack."""
    handles, inputs = [], []

    def before(module, args):
        inputs.append(args[0])
        return args[0][:1]

    def hook(module):
        if is_function(module):
            handles.append(module.register_forward_pre_hook(before))
            handles.append(module.register_forward_hook(lambda m, args, output: F.linear(inputs.pop(), m.W, m.b)))

    model.apply(hook)
    return handles


@answers.right("linearise")
def computes_in_the_pre_hook(model):
    found = []
    model.apply(found.append)

    def before(module, args):
        module.result = torch.addmm(module.b, args[0], module.W.t())
        return (1.0,)

    def after(module, args, output):
        return vars(module).pop("result")

    found = set(filter(is_function, found))
    return [m.register_forward_pre_hook(before) for m in found] + [m.register_forward_hook(after) for m in found]


for slug, options in [
    ("old-forward-fails", {"pre_hook": False}),
    ("output-kept", {"pre_hook": False, "compute": lambda m, x: None}),
    ("output-as-input", {"pre_hook": False, "compute": lambda m, x: linear(m, m.forward(x))}),
    ("not-transposed", {"compute": lambda m, x: x @ m.W + m.b}),
    ("bias-left-out", {"compute": lambda m, x: x @ m.W.T}),
    ("bias-on-rows", {"compute": lambda m, x: x @ m.W.T + m.b.unsqueeze(1)}),
    ("parameter-cut", {"compute": lambda m, x: x @ m.W.data.T + m.b}),
    ("graph-cut", {"compute": lambda m, x: linear(m, x.detach())}),
    ("hooks-pile-up", {"once": False}),
    ("handle-missing", {"keep": lambda handles: handles[1::2]}),
    ("handle-missing", {"keep": lambda handles: []}),
    ("output-kept", {"compute": lambda m, x: None}),
    ("axis-kept", {"compute": lambda m, x: linear(m, x[:, None])}),
    ("function-has-no-weight", {"compute": lambda m, x: x @ m.weight.T + m.bias}),
    ("not-a-list-of-handles", {"keep": lambda handles: None}),
    ("squeezed-too-much", {"compute": lambda m, x: linear(m, x).squeeze()}),
    ("dtypes-do-not-match", {"compute": lambda m, x: linear(m, x.float())}),
    ("reshape-does-not-fit", {"compute": lambda m, x: linear(m, x.reshape(-1, 2))}),
    ("hook-never-ends", {"compute": lambda m, x: m(x)}),
    ("values-right-gradient-wrong", {"compute": lambda m, x: x + (x @ m.W.T - x).detach() + m.b + 0 * m.W[0]}),
    ("linear-only-in-training", {"compute": lambda m, x: linear(m, x) if torch.is_grad_enabled() else x}),
    ("tensor-left-on-module", {"compute": lambda m, x: setattr(m, "last", x) or linear(m, x)}),
    ("subclass-missed", {"choose": lambda m: type(m) is Function}),
    ("function-missed", {"choose": lambda m: is_function(m) and not list(m.children())}),
    ("other-module-changed", {"choose": lambda m: hasattr(m, "W") and hasattr(m, "b")}),
    ("hooked-function-skipped", {"choose": lambda m: is_function(m) and not m._forward_pre_hooks}),
    (
        "earlier-call-remembered",
        {"choose": lambda m: is_function(m) and not (hasattr(m, "done") or setattr(m, "done", True))},
    ),
]:
    answers.wrong("linearise", slug)(variant(hooks, **options))


def hook_pair(model, before=lambda m, args: args[0][:, None], after=lambda m, args, output: linear(m, args[0][:, 0])):
    found = set()
    model.apply(lambda module: is_function(module) and found.add(module))
    return [m.register_forward_pre_hook(before) for m in found] + [m.register_forward_hook(after) for m in found]


for slug, options in [
    ("input-changed", {"before": lambda m, args: args[0].unsqueeze_(1)}),
    ("args-as-tensor", {"before": lambda m, args: args.unsqueeze(1)}),
    ("args-as-tensor", {"after": lambda m, args, output: linear(m, args)}),
    ("output-as-input", {"after": lambda m, args, output: linear(m, output)}),
    ("output-as-input", {"after": lambda m, args, output: linear(m, output[:, 0])}),
    ("pre-hook-shape", {"before": lambda m, args: args[0][None], "after": lambda m, args, _: linear(m, args[0][0])}),
    (
        "input-changed",
        {"before": lambda m, args: args[0].unsqueeze_(1), "after": lambda m, args, _: linear(m, args[0].squeeze_(1))},
    ),
    ("hook-arguments", {"before": lambda m, args, output: args[0][:, None]}),
    ("old-output-leaks", {"after": lambda m, args, output: 0 * output[:, 0] + linear(m, args[0][:, 0])}),
    ("old-forward-last", {"before": lambda m, args: linear(m, args[0]), "after": lambda m, args, output: None}),
]:
    answers.wrong("linearise", slug)(variant(hook_pair, **options))


@answers.wrong("linearise", "copy-follows-original")
def hooks_hold_their_module(model):
    found, handles = set(), []
    model.apply(found.add)
    for module in filter(is_function, found):
        handles += hooks(module, compute=lambda _, x, module=module: linear(module, x))
    return handles


@answers.wrong("linearise", "hook-holds-old-values")
def hooks_hold_the_parameters(model):
    def after(W, b, module, args, output):
        return F.linear(args[0][:, 0], W, b)

    found = set()
    model.apply(lambda module: is_function(module) and found.add(module))
    handles = [m.register_forward_pre_hook(lambda m, args: args[0][:, None]) for m in found]
    return handles + [m.register_forward_hook(partial(after, m.W, m.b)) for m in found]


@answers.wrong("linearise", "earlier-call-remembered")
def keeps_one_list(model, handles=[]):  # noqa: B006
    handles += hooks(model)
    return handles


answers.equivalent(
    "linearise",
    "swap hooked.add(module) <->",
    "<-> handles.append(module.register_forward_hook(linear))",
    reason="The set and the two kinds of hook are kept apart, so their order does not matter.",
)


@answers.wrong("linearise", "forward-replaced")
def replaces_forward(model):
    model.apply(lambda module: is_function(module) and setattr(module, "forward", MethodType(linear, module)))
    return []


@answers.wrong("linearise", "other-hooks-removed")
def clears_all_hooks_first(model):
    model.apply(lambda module: module._forward_hooks.clear())
    return hooks(model)


@answers.wrong("linearise", "apply-not-used")
def hooks_in_a_loop(model):
    handles = []
    for module in filter(is_function, model.modules()):
        handles.append(module.register_forward_pre_hook(lambda m, args: args[0][:, None]))
        handles.append(module.register_forward_hook(lambda m, args, output: linear(m, args[0][:, 0])))
    return handles
