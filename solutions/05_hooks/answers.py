"""Answers to 05_hooks whose verdict is known. They were written to test the checks.

Where several answers differ in one detail, a function that takes that detail makes them all.
"""

import copy
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile

import torch
from torch import nn

from autograder.proving import Answers

answers = Answers()


def variant(make, slip):
    """`make(slip)`, under a name that says which slip it has."""
    answer = make(slip)
    answer.__name__ = f"{make.__name__} [{slip}]"
    return answer


def copied(tensor):
    return tensor.detach().clone()


@contextmanager
def removing(handles, model, slip):
    """Removes the handles at the end of the block, unless the slip is about cleaning up."""
    if slip == "never removes":
        yield
    elif slip == "no finally":
        yield
        for handle in handles:
            handle.remove()
    else:
        try:
            with suppress(RuntimeError) if slip == "swallows errors" else ExitStack():
                yield
        finally:
            for handle in handles[-1:] if slip == "removes the last only" else handles:
                handle.remove()
            if slip == "clears all hooks":
                for module in model.modules():
                    module._forward_hooks.clear()
                    module._backward_hooks.clear()


# capture_activations


@answers.right("capture_activations")
def with_an_exit_stack(model, names, x):
    modules, found = dict(model.named_modules()), {}
    with ExitStack() as stack, torch.no_grad():
        for name in names:
            stack.enter_context(
                modules[name].register_forward_hook(lambda m, a, out, name=name: found.update({name: out.clone()}))
            )
        model(x)
    return found


@answers.right("capture_activations")
def with_one_global_hook(model, names, x):
    wanted, found = {model.get_submodule(name): name for name in names}, {}

    def keep(module, args, output):
        if module in wanted:
            found[wanted[module]] = output.detach().cpu().clone()

    with nn.modules.module.register_module_forward_hook(keep):
        model(x)
    return found


@answers.right("capture_activations")
def passes_on_a_clone(model, names, x):
    found = {}

    def keep(name, module, args, output):
        found[name] = output.detach()
        return output.clone()

    handles = [model.get_submodule(name).register_forward_hook(partial(keep, name)) for name in names]
    with removing(handles, model, ""), torch.inference_mode():
        model(x)
    return found


@answers.right("capture_activations")
def with_a_tuple_of_names(model, names, x):
    names, outputs = tuple(names), {}
    modules = tuple(map(model.get_submodule, names))
    handles = [m.register_forward_hook(lambda m, args, out: outputs.update({m: copied(out)})) for m in modules]
    with removing(handles, model, ""):
        model(x)
    return {name: outputs[module] for name, module in zip(names, modules, strict=True)}


@answers.right("capture_activations")
def uses_up_the_list(model, names, x):
    model, found = copy.deepcopy(model), {}
    while names:
        name = names.pop()
        model.get_submodule(name).register_forward_hook(lambda m, a, out, name=name: found.update({name: copied(out)}))
    model(x)
    return found


answers.wrong("capture_activations", "names-missing")(lambda model, names, x: {})


def in_eval_mode(answer):
    def borrowing(model, *arguments):
        modes = {module: module.training for module in model.modules()}
        try:
            return answer(model.eval(), *arguments)
        finally:
            for module, training in modes.items():
                module.training = training

    return borrowing


def capturing(slip):
    def answer(model, names, x):
        found = {}

        def keep(name, module, args, output):
            name = names[-1] if slip == "reads the loop variable" else name
            ways = {
                "only detaches": output.detach,
                "moves to the cpu": output.detach().cpu,
                "only clones": output.clone,
                "converts to float": copied(output).float,
                "squeezes": copied(output).squeeze,
            }
            found[name] = ways.get(slip, partial(copied, output))()
            return found[name] if slip == "returns the copy" else None

        was_training = {module: module.training for module in model.modules()}
        if slip == "borrows eval mode":
            model.eval()
        if slip == "freezes":
            model.requires_grad_(False)
        if slip == "switches autograd off":
            torch.set_grad_enabled(False)
        hooks = [(lambda module, output: None) if slip == "short hook" else partial(keep, name) for name in names]
        handles = [model.get_submodule(n).register_forward_hook(hook) for n, hook in zip(names, hooks, strict=True)]
        with removing(handles, model, slip):
            for _ in names if slip == "runs for each name" else [0]:
                model.forward(x) if slip == "calls forward" else model(x)
        for module, training in was_training.items():
            module.training = training
        if slip == "clears gradients":
            model.zero_grad()
        if slip == "unfreezes":
            model.requires_grad_(True)
        if slip == "ends with train":
            model.train()
        return found

    return answer


for slip, mistake in {
    "never removes": "hooks-left",
    "no finally": "hooks-left-after-error",
    "clears all hooks": "other-hooks-removed",
    "only detaches": "output-overwritten",
    "moves to the cpu": "output-overwritten",
    "returns the copy": "output-overwritten",
    "only clones": "not-detached",
    "reads the loop variable": "hooks-share-a-name",
    "removes the last only": "hooks-left",
    "swallows errors": "error-swallowed",
    "calls forward": "called-forward",
    "runs for each name": "ran-again",
    "borrows eval mode": "ran-in-other-mode",
    "ends with train": "mode-changed",
    "freezes": "gradients-switched-off",
    "switches autograd off": "gradients-switched-off",
    "short hook": "hook-arguments",
    "converts to float": "wrong-dtype",
    "squeezes": "squeezed-too-much",
    "clears gradients": "gradients-left",
    "unfreezes": "requires-grad-changed",
}.items():
    answers.wrong("capture_activations", mistake)(variant(capturing, slip))


@answers.wrong("capture_activations", "hooks-left-after-error")
def hooks_remove_themselves(model, names, x):
    found, handles = {}, {}

    def keep(name, module, args, output):
        found[name] = copied(output)
        handles[name].remove()

    for name in names:
        handles[name] = model.get_submodule(name).register_forward_hook(partial(keep, name))
    model(x)
    return found


@answers.wrong("capture_activations", "hooks-left")
def leaves_a_global_hook(model, names, x):
    wanted, found = {model.get_submodule(name): name for name in names}, {}
    nn.modules.module.register_module_forward_hook(
        lambda module, args, output: found.update({wanted[module]: copied(output)} if module in wanted else {})
    )
    model(x)
    return dict(found)


# record_call


@answers.right("record_call")
def with_handles_as_context_managers(model, layer, x):
    record = []
    with (
        layer.register_forward_pre_hook(lambda m, *inputs: record.extend(copy.deepcopy(inputs)), with_kwargs=True),
        layer.register_forward_hook(lambda m, args, kwargs, output: record.append(output.clone()), with_kwargs=True),
        torch.no_grad(),
    ):
        model(x)
    return tuple(record)


@answers.right("record_call")
def wraps_forward(model, layer, x):
    record, forward = [], layer.forward

    def recording(*args, **kwargs):
        record.extend([tuple(map(copied, args)), {key: copied(value) for key, value in kwargs.items()}])
        output = forward(*args, **kwargs)
        record.append(copied(output))
        return output

    layer.forward = recording
    try:
        model(x)
    finally:
        del layer.forward
    return tuple(record)


def recording_a_call(slip):
    def answer(model, layer, x):
        record = {"args": (), "kwargs": {}, "output": None}
        keep = torch.clone if slip == "only clones" else copied

        def inputs(module, args, kwargs=None, output=None):
            record["args"] = tuple(map(torch.detach if slip == "inputs not cloned" else keep, args))
            keep_keyword = torch.detach if slip == "keywords not cloned" else keep
            record["kwargs"] = {key: keep_keyword(value) for key, value in (kwargs or {}).items()}
            if slip == "keywords in args":
                record["args"] += tuple(record["kwargs"].values())

        def output(module, args, output):
            record["output"] = output.detach() if slip == "output not cloned" else keep(output)

        register = layer.register_forward_hook if slip == "no pre-hook" else layer.register_forward_pre_hook
        first = (lambda module, args: None) if slip == "hook takes no kwargs" else inputs
        handles = [register(first, with_kwargs=slip != "no with_kwargs"), layer.register_forward_hook(output)]
        with removing(handles, model, slip):
            model.forward(x) if slip == "calls forward" else model(x)
        return (list if slip == "args in a list" else tuple)(record["args"]), record["kwargs"], record["output"]

    return answer


for slip, mistake in {
    "never removes": "hooks-left",
    "no finally": "hooks-left-after-error",
    "clears all hooks": "other-hooks-removed",
    "no with_kwargs": "keywords-missed",
    "hook takes no kwargs": "hook-arguments",
    "no pre-hook": "input-overwritten",
    "inputs not cloned": "input-overwritten",
    "keywords not cloned": "input-overwritten",
    "output not cloned": "output-overwritten",
    "only clones": "not-detached",
    "calls forward": "called-forward",
    "removes the last only": "hooks-left",
    "keywords in args": "inputs-in-wrong-place",
    "args in a list": "wrong-container",
}.items():
    answers.wrong("record_call", mistake)(variant(recording_a_call, slip))
answers.wrong("record_call", "ran-in-other-mode")(in_eval_mode(wraps_forward))


answers.equivalent("record_call", "swap record['args']", reason="The two copies do not depend on each other.")


# patched


@answers.right("patched")
class AsAClass:
    def __init__(self, layer, edit):
        self.layer, self.edit = layer, edit

    def __enter__(self):
        self.handle = self.layer.register_forward_hook(lambda module, args, output: self.edit(output.clone()))

    def __exit__(self, *error):
        self.handle.remove()


@answers.right("patched")
def returns_the_handle(layer, edit):
    return layer.register_forward_hook(lambda module, args, output: edit(output))


def patching(slip):
    @contextmanager
    def answer(layer, edit):
        def hook(module, args, output):
            if slip == "first call only":
                handle.remove()
            if slip == "no return":
                output = edit(output)
                return None
            if slip == "writes to data":
                output.data = edit(output.data)
                return None
            if slip == "copies in place":
                return output.copy_(edit(output))
            with torch.set_grad_enabled(slip != "no_grad"):
                return edit(output.detach() if slip == "detaches" else output)

        handle = layer.register_forward_hook((lambda output: edit(output)) if slip == "short hook" else hook)
        with removing([handle], layer, slip):
            yield

    return answer


for slip, mistake in {
    "never removes": "hooks-left",
    "no finally": "hooks-left-after-error",
    "clears all hooks": "other-hooks-removed",
    "no return": "edit-lost",
    "detaches": "graph-cut",
    "no_grad": "graph-cut",
    "writes to data": "edit-hidden-from-autograd",
    "copies in place": "output-changed-in-place",
    "swallows errors": "error-swallowed",
    "short hook": "hook-arguments",
    "first call only": "only-first-use",
}.items():
    answers.wrong("patched", mistake)(variant(patching, slip))


@answers.wrong("patched", "edit-lost")
@contextmanager
def patches_a_copy(layer, edit):
    with copy.deepcopy(layer).register_forward_hook(lambda module, args, output: edit(output)):
        yield


@answers.wrong("patched", "no-yield")
@contextmanager
def never_yields(layer, edit):
    layer.register_forward_hook(lambda module, args, output: edit(output)).remove()


@answers.wrong("patched", "nested-patches")
def goes_before_other_hooks(layer, edit):
    return layer.register_forward_hook(lambda module, args, output: edit(output), prepend=True)


@answers.wrong("patched", "hooks-left-after-error")
@contextmanager
def expects_a_runtime_error(layer, edit):
    handle = layer.register_forward_hook(lambda module, args, output: edit(output))
    try:
        yield
    except RuntimeError:
        handle.remove()
        raise
    handle.remove()


@answers.wrong("patched", "model-still-altered")
@contextmanager
def replaces_forward_for_good(layer, edit):
    forward = layer.forward
    layer.forward = lambda x: edit(forward(x))
    yield


# record_gradients


@answers.right("record_gradients")
def removes_before_backward(model, layer, x):
    records = []
    with layer.register_full_backward_hook(lambda m, gi, go: records.append((gi[0].cpu(), go[0].cpu()))):
        output = model(x)
    output.backward(torch.ones_like(output))
    return records


def with_retained_gradients(model, layer, x, own_input=True):
    calls = []

    def keep(module, args, output):
        args[0].retain_grad()
        output.retain_grad()
        calls.append((args[0], output))

    with (
        layer.register_forward_pre_hook(lambda module, args: args[0].clone() if own_input else None),
        layer.register_forward_hook(keep),
    ):
        model(x).sum().backward()
    return [(first.grad, second.grad) for first, second in reversed(calls)]


answers.right("record_gradients")(with_retained_gradients)
answers.wrong("record_gradients", "other-paths-included")(partial(with_retained_gradients, own_input=False))
answers.wrong("record_gradients", "ran-in-other-mode")(in_eval_mode(removes_before_backward))
answers.wrong("record_gradients", None)(lambda model, layer, x: list(removes_before_backward(model, layer, x)[0]))


def recording_gradients(slip):
    def answer(model, layer, x):
        records = []

        def keep(module, grad_input, grad_output):
            if slip == "overwrites":
                records.clear()
            pair = (grad_input, grad_output) if slip == "keeps tuples" else (grad_input[0], grad_output[0])
            records.append(pair[::-1] if slip == "swaps" else pair)
            return grad_output if slip == "returns grad_output" and module is not model.first else None

        early = model(x) if slip == "registers late" else None
        register = layer.register_backward_hook if slip == "old hook" else layer.register_full_backward_hook
        handle = register(keep)
        with removing([handle], model, "never removes" if slip == "guards forward only" else slip):
            try:
                output = model(x) if early is None else early
            except RuntimeError:
                if slip == "guards forward only":
                    handle.remove()
                raise
            output.sum().backward()
        if slip == "guards forward only":
            handle.remove()
        if slip == "clears gradients":
            model.zero_grad()
        return records[::-1] if slip == "reverses" else records

    return answer


for slip, mistake in {
    "never removes": "hooks-left",
    "no finally": "hooks-left-after-error",
    "clears all hooks": "other-hooks-removed",
    "old hook": "legacy-hook",
    "overwrites": "one-record-for-many-calls",
    "keeps tuples": "gradients-in-tuples",
    "swaps": "gradients-swapped",
    "reverses": "forward-order",
    "registers late": "nothing-recorded",
    "returns grad_output": "gradients-replaced",
    "guards forward only": "hooks-left-after-error",
    "clears gradients": "parameters-get-no-gradient",
}.items():
    answers.wrong("record_gradients", mistake)(variant(recording_gradients, slip))


answers.equivalent(
    "record_gradients",
    "-> (grad_input[0], grad_output[0].clone())",
    "-> (grad_input[0].clone(), grad_output[0])",
    reason="The text asks for no copies, and autograd does not write into a gradient that someone else holds.",
)


# normalise_gradients


@answers.right("normalise_gradients")
def with_a_python_total(layer):
    def hook(module, grad_input, grad_output):
        total = sum(g.sum().item() for g in grad_input if g is not None) or 1.0
        return tuple(g if g is None else g * (1 / total) for g in grad_input)

    return layer.register_full_backward_hook(hook)


@answers.right("normalise_gradients")
def with_where(layer):
    def hook(module, grad_input, grad_output):
        total = torch.cat([g.flatten() for g in grad_input if g is not None]).sum()
        total = torch.where(total == 0, torch.ones_like(total), total)
        return [g if g is None else g.clone().div_(total) for g in grad_input]

    return layer.register_full_backward_hook(hook)


def normalising(slip):
    def hook(module, grad_input, grad_output):
        present = [g for g in grad_input if g is not None or slip == "forgets None"]
        start = torch.zeros(1) if slip == "total on the cpu" else 0
        total = sum((g.abs().sum() if slip == "sums sizes" else g.sum() for g in present), start)
        if slip == "adds epsilon":
            total = total + 1e-8
        if (total <= 0 if slip == "positive only" else total == 0) and slip != "no zero test":
            return None
        if slip == "threshold" and total.abs() < 1e-12:
            return None
        if slip == "epsilon after the test":
            total = total + 1e-8
        if slip == "generator":
            return (g if g is None else g / total for g in grad_input)
        if slip == "in place":
            return tuple(g if g is None else g.div_(total) for g in grad_input)
        if slip == "drops None":
            return tuple(g / total for g in present)
        new = tuple(g if g is None else g / (g.sum() if slip == "each alone" else total) for g in grad_input)
        return None if slip == "no return" else new

    def answer(layer):
        if slip == "old hook":
            return layer.register_backward_hook(hook)
        if slip == "registers twice":
            layer.register_full_backward_hook(hook)
        handle = layer.register_full_backward_hook((lambda gradient: gradient) if slip == "short hook" else hook)
        return hook if slip == "returns the hook" else handle

    return answer


for slip, mistake in {
    "no return": "edit-lost",
    "in place": "gradient-edited-in-place",
    "each alone": "each-input-alone",
    "sums sizes": "absolute-total",
    "positive only": "negative-total-skipped",
    "no zero test": "divided-by-zero",
    "forgets None": "none-not-handled",
    "drops None": "wrong-length",
    "total on the cpu": "wrong-device",
    "returns the hook": "no-handle",
    "registers twice": "hooks-left",
    "short hook": "hook-arguments",
    "threshold": "small-total",
    "epsilon after the test": "small-total",
    "generator": "returned-a-generator",
    "old hook": "legacy-hook",
    "adds epsilon": "zero-total-changed",
}.items():
    answers.wrong("normalise_gradients", mistake)(variant(normalising, slip))


# clamp_gradient


@answers.right("clamp_gradient")
def with_minimum_and_maximum(parameter, limit):
    bound = torch.full_like(parameter, limit)
    return parameter.register_hook(lambda gradient: torch.maximum(torch.minimum(gradient, bound), -bound))


@answers.right("clamp_gradient")
def clamps_a_clone_in_place(parameter, limit):
    return parameter.register_hook(lambda gradient: gradient.clone().clip_(min=-limit, max=limit))


@answers.wrong("clamp_gradient", "edit-lost")
def does_not_return(parameter, limit):
    def hook(gradient):
        gradient = gradient.clamp(-limit, limit)

    return parameter.register_hook(hook)


@answers.wrong("clamp_gradient", "gradient-edited-in-place")
def clamps_in_place(parameter, limit):
    return parameter.register_hook(lambda gradient: gradient.clamp_(-limit, limit))


@answers.wrong("clamp_gradient", "grad-read-too-early")
def reads_the_stored_gradient(parameter, limit):
    return parameter.register_hook(lambda gradient: parameter.grad.clamp(-limit, limit))


@answers.wrong("clamp_gradient", "grad-read-too-early")
def gives_the_stored_gradient_to_torch(parameter, limit):
    return parameter.register_hook(lambda gradient: torch.clamp(parameter.grad, -limit, limit))


@answers.wrong("clamp_gradient", "total-clamped")
def clamps_after_accumulating(parameter, limit):
    def hook(parameter):
        parameter.grad.clamp_(-limit, limit)

    return parameter.register_post_accumulate_grad_hook(hook)


@answers.wrong("clamp_gradient", "weights-clamped")
def takes_the_parameter_for_the_gradient(parameter, limit):
    def hook(gradient):
        gradient.clamp_(-limit, limit)

    return parameter.register_post_accumulate_grad_hook(hook)


@answers.wrong("clamp_gradient", "one-side-clamped")
def clamps_from_above(parameter, limit):
    return parameter.register_hook(lambda gradient: gradient.clamp(max=limit))


@answers.wrong("clamp_gradient", "module-hook-on-tensor")
def uses_a_module_hook(parameter, limit):
    return parameter.register_full_backward_hook(lambda m, gi, go: (gi[0].clamp(-limit, limit),))


@answers.wrong("clamp_gradient", "hook-arguments")
def writes_a_module_hook(parameter, limit):
    return parameter.register_hook(lambda m, gi, go: gi.clamp(-limit, limit))


@answers.wrong("clamp_gradient", "no-handle")
def forgets_the_handle(parameter, limit):
    parameter.register_hook(lambda gradient: gradient.clamp(-limit, limit))


@answers.wrong("clamp_gradient", "wrong-device")
def bound_on_the_cpu(parameter, limit):
    bound = torch.full(parameter.shape, limit)
    return parameter.register_hook(lambda gradient: torch.maximum(torch.minimum(gradient, bound), -bound))


@answers.wrong("clamp_gradient", "clamp-by-arithmetic")
def multiplies_by_masks(parameter, limit):
    return parameter.register_hook(lambda g: g * (g.abs() <= limit) + limit * g.sign() * (g.abs() > limit))


# step_in_backward


@answers.right("step_in_backward")
def with_an_optimizer_each(parameters, lr):
    optimizers = {p: torch.optim.SGD([p], lr=lr) for p in parameters if p.requires_grad}

    def hook(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    return [p.register_post_accumulate_grad_hook(hook) for p in optimizers]


@answers.right("step_in_backward")
def with_two_hooks_each(parameters, lr):
    def update(parameter, gradient):
        parameter.data.add_(gradient, alpha=-lr)

    handles = []
    for p in filter(lambda p: p.requires_grad, parameters):
        handles.append(p.register_hook(partial(update, p)))
        handles.append(p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)))
    return handles


def stepping(slip):
    def answer(parameters, lr):
        def hook(p):
            step = lr * (p if slip == "argument as gradient" else p.grad)
            if slip == "rebinds":
                p.grad, p = None, p - step
                return None
            (p[:] if slip == "slices" else p).sub_(step)
            if slip != "keeps the gradient":
                p.grad = torch.zeros_like(p) if slip == "writes zeros" else None
            return step if slip == "returns the step" else None

        if slip == "uses the generator up":
            torch.optim.SGD(parameters, lr=lr)
        if slip == "unfreezes":
            parameters = [p.requires_grad_() for p in parameters]
        if slip == "stops at a frozen one":
            parameters = takewhile(lambda p: p.requires_grad, parameters)
        chosen = [p for p in parameters if p.requires_grad or slip == "hooks frozen ones"]
        if slip == "tensor hook":
            return [p.register_hook(lambda gradient, p=p: hook(p)) for p in chosen]
        handles = [p.register_post_accumulate_grad_hook(hook) for p in chosen]
        return handles[-1:] if slip == "returns the last handle" else handles

    return answer


for slip, mistake in {
    "argument as gradient": "parameter-taken-for-gradient",
    "tensor hook": "grad-read-too-early",
    "rebinds": "nothing-moved",
    "keeps the gradient": "gradient-kept",
    "writes zeros": "gradient-kept",
    "returns the step": "hook-returned-a-value",
    "hooks frozen ones": "frozen-not-skipped",
    "returns the last handle": "hooks-left",
    "uses the generator up": "no-hooks",
    "unfreezes": "requires-grad-changed",
    "stops at a frozen one": "some-parameters-stuck",
    "slices": "scalar-sliced",
}.items():
    answers.wrong("step_in_backward", mistake)(variant(stepping, slip))


answers.equivalent(
    "step_in_backward",
    "unwrap with torch.no_grad():",
    reason="Autograd records nothing during a backward pass, except with `create_graph=True`, which the text excludes.",
)


# first_nonfinite_layer


def layers_of(model):
    return [(name, module) for name, module in model.named_modules() if not list(module.children())]


@answers.right("first_nonfinite_layer")
def with_forward_hooks_alone(model, x):
    calls = []
    with ExitStack() as stack:
        for name, layer in layers_of(model):
            hook = partial(lambda name, module, args, output: calls.append((name, args[0], output)), name)
            stack.enter_context(layer.register_forward_hook(hook))
        total = model(x.clone().requires_grad_()).sum()
    for name, _, output in calls:
        if output.isnan().any() or output.isinf().any():
            return "forward", name
    gradients = torch.autograd.grad(total, [given for _, given, _ in calls])
    bad = [name for (name, _, _), gradient in zip(calls, gradients, strict=True) if not gradient.isfinite().all()]
    return ("backward", bad[-1]) if bad else None


@answers.right("first_nonfinite_layer")
def stops_early_on_a_copy(model, x):
    class Found(Exception):
        pass

    def look(stage, name, tensor):
        if not tensor.isfinite().all():
            raise Found(stage, name)

    model = copy.deepcopy(model)
    for name, layer in layers_of(model):
        layer.register_forward_hook(lambda module, args, output, name=name: look("forward", name, output))
        layer.register_full_backward_hook(lambda module, gi, go, name=name: look("backward", name, gi[0]))
    try:
        model(x.clone().requires_grad_()).sum().backward()
    except Found as found:
        return found.args
    return None


def searching(slip):
    def answer(model, x):
        found, handles = {"forward": [], "backward": []}, []

        def look(stage, name, tensor):
            if tensor is None:
                return
            tensor = tensor.sum() if slip == "tests the sum" else tensor
            bad = tensor.isnan() if slip in ("only NaN", f"only NaN {stage}") else ~tensor.isfinite()
            if bad.all() if slip == "all entries" else bad.any():
                found[stage].append(layers_of(model)[-1][0] if slip == f"loop variable {stage}" else name)

        for name, layer in model.named_children() if slip == "children only" else layers_of(model):
            handles.append(layer.register_forward_hook(lambda m, a, output, name=name: look("forward", name, output)))
            if slip != "forward only":
                side = int(slip == "looks at grad_output")
                register = layer.register_backward_hook if slip == "old hook" else layer.register_full_backward_hook
                handles.append(register(lambda m, *g, n=name, s=side: look("backward", n, g[s][0])))
        with removing(handles, model, slip):
            start = x if slip == "marks the caller's x" else x.detach()
            total = model(start.requires_grad_(slip != "plain x")).sum()
            if slip in ("calls backward", "clears afterwards"):
                total.backward()
            else:
                torch.autograd.grad(total, list(model.parameters()) if slip == "plain x" else start)
            if slip == "clears afterwards":
                model.zero_grad()
        for stage, names in found.items():
            if names and slip == "alphabetical order":
                return stage, min(names)
            if names and slip in ("definition order", f"definition order {stage}"):
                return stage, next(name for name, _ in layers_of(model) if name in names)
            if names:
                name = names[-1 if slip == "keeps the last" else 0]
                return stage, name.rpartition(".")[2] if slip == "short name" else name
        return None

    return answer


for slip, mistake in {
    "never removes": "hooks-left",
    "no finally": "hooks-left-after-error",
    "clears all hooks": "other-hooks-removed",
    "keeps the last": "last-not-first",
    "definition order": "definition-order",
    "only NaN": "infinity-missed",
    "forward only": "backward-missed",
    "looks at grad_output": "blamed-the-receiver",
    "plain x": "no-input-gradient",
    "calls backward": "gradients-left",
    "clears afterwards": "gradients-left",
    "marks the caller's x": "input-changed",
    "only NaN backward": "infinity-missed",
    "all entries": "infinity-missed",
    "children only": "nan-missed",
    "loop variable forward": "hooks-share-a-name",
    "loop variable backward": "hooks-share-a-name",
    "definition order backward": "definition-order",
    "old hook": "legacy-hook",
    "tests the sum": "total-overflowed",
    "alphabetical order": None,
    "short name": "short-names",
}.items():
    answers.wrong("first_nonfinite_layer", mistake)(variant(searching, slip))
answers.wrong("first_nonfinite_layer", "ran-in-other-mode")(in_eval_mode(stops_early_on_a_copy))


@answers.wrong("first_nonfinite_layer", "calls-share-a-record")
def keeps_one_flag_for_each_name(model, x):
    finite = {}

    def look(place, tensor):
        finite[place] = tensor.isfinite().all()

    with ExitStack() as stack:
        for name, layer in layers_of(model):
            stack.enter_context(layer.register_forward_hook(lambda m, a, out, n=name: look(("forward", n), out)))
            stack.enter_context(layer.register_full_backward_hook(lambda m, g, _, n=name: look(("backward", n), g[0])))
        start = x.detach().requires_grad_()
        torch.autograd.grad(model(start).sum(), start)
    return next((place for place, good in finite.items() if not good), None)


answers.equivalent(
    "first_nonfinite_layer",
    "swap for name, module in model.named_modules():",
    "swap handles.append(module.register_forward_hook",
    reason="Neither statement uses what the other does.",
)
answers.equivalent(
    "first_nonfinite_layer",
    "unwrap if not list(module.children()):",
    reason="The model computes nothing outside its layers, so in both passes a layer reports before its container.",
)


# grad_cam


@answers.right("grad_cam")
def with_a_tensor_hook(model, layer, x, targets):
    kept = {}

    def keep(module, args, output):
        kept["output"] = copied(output)
        output.register_hook(lambda gradient: kept.update(gradient=gradient))

    start = x.detach().requires_grad_()
    with layer.register_forward_hook(keep):
        model.eval()(start)[torch.arange(len(x)), targets].sum().backward(inputs=[start])
    return torch.einsum("nc,nchw->nhw", kept["gradient"].mean((2, 3)), kept["output"]).clamp(min=0)


@answers.right("grad_cam")
def one_image_at_a_time(model, layer, x, targets):
    maps, leaves = [], []

    def restart(module, args, output):
        leaves.append(output.detach().requires_grad_())
        return leaves[-1] + 0

    with layer.register_forward_hook(restart):
        for image, target in zip(x, targets, strict=True):
            (gradient,) = torch.autograd.grad(model(image[None])[0, target], leaves[-1])
            maps.append((gradient.mean((2, 3), keepdim=True) * leaves[-1].detach()).sum(1).relu())
    return torch.cat(maps)


def mapping(slip):
    def answer(model, layer, x, targets):
        kept = {}

        def keep(module, args, output):
            kept["live"], kept["output"] = output, output.detach() if slip == "output not cloned" else copied(output)
            kept["copy"] = output.clone()
            if slip not in ("full hook", "asks afterwards"):
                output.register_hook(lambda gradient: kept.update(gradient=gradient))

        handles = [layer.register_forward_hook(keep)]
        if slip == "full hook":
            handles.append(layer.register_full_backward_hook(lambda m, gi, go: kept.update(gradient=go[0])))
        with removing(handles, model, slip):
            start = x.detach().requires_grad_()
            scores = model(start)
            chosen = scores.gather(1, (scores.argmax(dim=1) if slip == "argmax" else targets)[:, None])
            total = chosen.mean() if slip == "mean of scores" else chosen.sum()
            if slip in ("asks afterwards", "asks for a copy"):
                (kept["gradient"],) = torch.autograd.grad(total, kept["copy" if "copy" in slip else "live"])
            else:
                total.backward(inputs=None if slip == "calls backward" else [start])
        pool = torch.sum if slip == "sums the gradient" else torch.mean
        maps = (pool(kept["gradient"], dim=(2, 3), keepdim=True) * kept["output"]).sum(dim=1)
        if slip == "mean of channels":
            maps = maps / kept["output"].shape[1]
        if slip == "squeezes":
            maps = maps.squeeze()
        if slip == "stays in the graph":
            maps = maps + 0 * total
        if slip == "zeros on the cpu":
            return torch.maximum(maps, torch.zeros(maps.shape))
        return maps if slip == "no relu" else maps.relu()

    return answer


for slip, mistake in {
    "never removes": "hooks-left",
    "no finally": "hooks-left-after-error",
    "clears all hooks": "other-hooks-removed",
    "full hook": "full-hook-before-in-place",
    "output not cloned": "output-overwritten",
    "asks afterwards": "gradient-after-in-place",
    "no relu": "negatives-kept",
    "argmax": "predicted-class",
    "mean of scores": "scores-averaged",
    "sums the gradient": "gradient-summed",
    "calls backward": "gradients-left",
    "stays in the graph": "not-detached",
    "zeros on the cpu": "wrong-device",
    "mean of channels": "channels-averaged",
    "asks for a copy": "not-on-the-path",
    "squeezes": "squeezed-too-much",
}.items():
    answers.wrong("grad_cam", mistake)(variant(mapping, slip))
