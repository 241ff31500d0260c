"""Answers to 02_parameters whose verdict is known. They were written to test the checks."""

import copy
import io
from functools import partial, reduce
from itertools import chain

import torch
from torch import nn
from torch.nn.utils import prune

from autograder.proving import Answers

answers = Answers()


# parameter_table


def kind_of(tensor):
    if not isinstance(tensor, nn.Parameter):
        return "buffer"
    return "trainable" if tensor.requires_grad else "frozen"


def tensors_of(model):
    return chain(model.named_buffers(), model.named_parameters())


@answers.right("parameter_table")
def table_in_two_passes(model, tensors=tensors_of, kind=kind_of, size=torch.numel, whole=1):
    total = sum(size(tensor) for _, tensor in tensors(model))
    return {name: (kind(t), size(t), whole * size(t) / total) for name, t in tensors(model)}


@answers.right("parameter_table")
def table_from_the_state_dict(model):
    first = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(tensor, name)
    total = sum(tensor.numel() for tensor in first)
    return {name: [kind_of(tensor), tensor.numel(), tensor.numel() / total] for tensor, name in first.items()}


@answers.wrong("parameter_table", "iterator-used-twice")
def total_uses_the_iterator_up(model):
    parameters, buffers = model.named_parameters(), model.named_buffers()
    total = sum(t.numel() for _, t in parameters) + sum(t.numel() for _, t in buffers)
    return {name: (kind_of(t), t.numel(), t.numel() / total) for name, t in chain(parameters, buffers)}


@answers.wrong("parameter_table", "iterator-used-twice")
def rows_use_the_iterator_up(model):
    parameters = model.named_parameters()
    rows = dict(parameters) | dict(model.named_buffers())
    total = sum(t.numel() for _, t in parameters) + sum(t.numel() for t in model.buffers())
    return {name: (kind_of(t), t.numel(), t.numel() / total) for name, t in rows.items()}


for slug, options in [
    ("size-is-length", {"size": len}),
    ("nothing-trainable", {"tensors": lambda model: model.state_dict().items()}),
    ("buffers-missing", {"tensors": lambda model: model.named_parameters()}),
    ("frozen-mislabelled", {"kind": lambda tensor: "trainable" if tensor.requires_grad else "buffer"}),
    ("tied-counted-twice", {"tensors": lambda model: model.state_dict(keep_vars=True).items()}),
    ("nothing-trainable", {"kind": lambda tensor: "frozen" if tensor.grad is None else "trainable"}),
    ("total-wrong", {"whole": 100}),
]:
    answers.wrong("parameter_table", slug)(partial(table_in_two_passes, **options))
answers.wrong("parameter_table", "row-malformed")(
    lambda model: {k: row[:2] for k, row in table_in_two_passes(model).items()}
)


# find_layers


@answers.right("find_layers")
def walks_by_hand(model, kind, once=True, dotted=True):
    found, seen = {}, set()

    def visit(name, module):
        if once and module in seen:
            return
        seen.add(module)
        if isinstance(module, kind):
            found[name] = module
        for key, child in module.named_children():
            visit(f"{name}.{key}" if name and dotted else key, child)

    visit("", model)
    return found


@answers.right("find_layers")
def looks_names_up(model, kind):
    names = sorted(name for name, module in model.named_modules() if issubclass(type(module), kind))
    return {name: model.get_submodule(name) for name in names}


for slug, options in [
    ("shared-listed-twice", {"once": False}),
    ("short-names", {"dotted": False}),
]:
    answers.wrong("find_layers", slug)(partial(walks_by_hand, **options))


@answers.wrong("find_layers", "children-only")
def searches_the_children(model, kind):
    return {name: module for name, module in model.named_children() if isinstance(module, kind)}


@answers.wrong("find_layers", "subclass-missed")
def compares_types(model, kind):
    return {name: module for name, module in model.named_modules() if type(module) is kind}


@answers.wrong("find_layers", "root-missed")
def skips_the_empty_name(model, kind):
    return {name: module for name, module in model.named_modules() if name and isinstance(module, kind)}


@answers.wrong("find_layers", "containers-missed")
def looks_only_at_leaves(model, kind):
    return {name: module for name, module in looks_names_up(model, kind).items() if not list(module.children())}


@answers.wrong("find_layers", "copies-returned")
def returns_copies(model, kind):
    return {name: copy.deepcopy(module) for name, module in model.named_modules() if isinstance(module, kind)}


# set_weight


@answers.right("set_weight")
def loads_one_key(model, name, value):
    model.load_state_dict({name: value}, strict=False)


@answers.right("set_weight")
def loads_the_dict_back(model, name, value):
    state = model.state_dict()
    state[name] = value
    model.load_state_dict(state)


@answers.right("set_weight")
def writes_into_the_entry(model, name, value):
    model.state_dict()[name][...] = value.detach()


@answers.right("set_weight")
def writes_through_data(model, name, value):
    model.get_parameter(name).data.copy_(value)


@answers.wrong("set_weight", "second-name-fails")
def knows_only_first_names(model, name, value):
    dict(model.named_parameters())[name].data.copy_(value)


@answers.right("set_weight")
def gives_data_a_clone(model, name, value):
    reduce(getattr, name.split("."), model).data = value.clone()


@answers.wrong("set_weight", "model-unchanged")
def assigns_to_a_key(model, name, value):
    model.state_dict()[name] = value


@answers.wrong("set_weight", "parameter-replaced")
def makes_a_new_parameter(model, name, value, wrap=nn.Parameter):
    path, _, last = name.rpartition(".")
    setattr(model.get_submodule(path), last, wrap(value.detach().clone()))


answers.wrong("set_weight", "not-a-parameter")(partial(makes_a_new_parameter, wrap=torch.clone))


@answers.wrong("set_weight", "memory-shared")
def gives_data_the_value(model, name, value):
    model.get_parameter(name).data = value


@answers.wrong("set_weight", "write-was-recorded")
def forgets_no_grad(model, name, value):
    model.get_parameter(name).copy_(value)


@answers.wrong("set_weight", "write-was-recorded")
def toggles_the_flag(model, name, value):
    model.get_parameter(name).requires_grad_(False).copy_(value).requires_grad_(True)


@answers.wrong("set_weight", "requires-grad-changed")
def always_unfreezes(model, name, value):
    model.get_parameter(name).requires_grad_(False).copy_(value.detach()).requires_grad_(True)


@answers.wrong("set_weight", "dotted-attribute")
def gets_a_dotted_attribute(model, name, value):
    getattr(model, name).data.copy_(value)


answers.wrong("set_weight", "dotted-attribute")(lambda model, name, value: setattr(model, name, value))


@answers.wrong("set_weight", "scalar-sliced")
def writes_into_a_slice(model, name, value):
    model.get_parameter(name).data[:] = value.detach()


@answers.wrong("set_weight", "old-values-used")
def multiplies_by_zero(model, name, value):
    model.get_parameter(name).data.mul_(0).add_(value.detach())


@answers.wrong("set_weight", "others-changed")
def matches_a_part_of_the_name(model, name, value):
    for key, parameter in model.named_parameters():
        if name in key:
            parameter.data.copy_(value)


@answers.wrong("set_weight", "old-values-used")
def adds_the_value(model, name, value):
    model.get_parameter(name).data.add_(value)


# snapshot


@answers.right("snapshot")
def saves_to_memory(model, optimizer):
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


def cloned(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@answers.right("snapshot")
def copies_each_part(model, optimizer, of_model=cloned, of_optimizer=copy.deepcopy):
    return {"optimizer": of_optimizer(optimizer.state_dict()), "model": of_model(model)}


def each_entry(state, copied):
    return state | {"state": {i: {k: copied(v) for k, v in entry.items()} for i, entry in state["state"].items()}}


def clone_if_tensor(value):
    return value.clone() if torch.is_tensor(value) else value


answers.right("snapshot")(partial(copies_each_part, of_optimizer=partial(each_entry, copied=copy.deepcopy)))
answers.right("snapshot")(partial(copies_each_part, of_model=lambda model: copy.deepcopy(model).cpu().state_dict()))
for slug, options in [
    ("not-all-tensors", {"of_optimizer": partial(each_entry, copied=lambda value: value.clone())}),
    ("optimizer-aliased", {"of_optimizer": partial(each_entry, copied=clone_if_tensor)}),
    ("tied-name-missing", {"of_model": lambda model: {k: t.detach().clone() for k, t in tensors_of(model)}}),
    ("model-moved", {"of_model": lambda model: cloned(model.cpu())}),
    ("model-aliased", {"of_model": lambda model: model.state_dict().copy()}),
    ("model-aliased", {"of_model": lambda model: {k: t.detach().cpu() for k, t in model.state_dict().items()}}),
    ("buffers-missing", {"of_model": lambda model: {k: p.detach().clone() for k, p in model.named_parameters()}}),
    ("optimizer-aliased", {"of_optimizer": dict}),
    ("optimizer-aliased", {"of_optimizer": lambda s: s | {"state": {k: dict(v) for k, v in s["state"].items()}}}),
    ("mode-changed", {"of_model": lambda model: cloned(model.eval())}),
    ("not-a-state-dict", {"of_model": copy.deepcopy}),
    ("optimizer-incomplete", {"of_optimizer": lambda state: state | {"state": {}}}),
]:
    answers.wrong("snapshot", slug)(partial(copies_each_part, **options))


# load_checkpoint


@answers.right("load_checkpoint")
def copies_by_hand(model, checkpoint, prefix, targets=nn.Module.state_dict, write=torch.Tensor.copy_):
    own = model.state_dict()
    report = {"missing": list(own), "unexpected": [], "wrong_shape": []}
    for key, tensor in checkpoint.items():
        name = key[len(prefix) :] if key.startswith(prefix) else key
        if name not in own:
            report["unexpected"].append(name)
            continue
        report["missing"].remove(name)
        if tensor.shape != own[name].shape:
            report["wrong_shape"].append(name)
        elif name in targets(model):
            with torch.no_grad():
                write(targets(model)[name], tensor)
    return report


@answers.right("load_checkpoint")
def merges_and_loads_strictly(model, checkpoint, prefix):
    own, given = model.state_dict(keep_vars=True), {key.removeprefix(prefix): t for key, t in checkpoint.items()}
    bad = [name for name in own.keys() & given.keys() if own[name].shape != given[name].shape]
    new = {own[name]: given[name] for name in own.keys() & given.keys() - set(bad)}
    model.load_state_dict({name: new.get(tensor, tensor).detach().clone() for name, tensor in own.items()})
    return {"missing": list(own.keys() - given), "unexpected": list(given.keys() - own), "wrong_shape": bad}


@answers.wrong("load_checkpoint", "counter-not-reported")
def reads_the_result(model, checkpoint, prefix, rename=str.removeprefix, fault=None, **options):
    own = model.state_dict()
    state = {rename(key, prefix): tensor for key, tensor in checkpoint.items()}
    bad = [name for name in state if name in own and own[name].shape != state[name].shape and fault != "shapes"]
    state = {name: tensor for name, tensor in state.items() if name not in bad}
    missing, unexpected = model.load_state_dict(state, **({"strict": False} | options))
    if fault == "swaps":
        missing, unexpected = unexpected, missing
    elif fault == "hides":
        missing, unexpected = [], []
    elif fault == "empties":
        checkpoint.clear()
    missing = [name for name in missing if name not in bad or fault == "twice"]
    return {"missing": missing, "unexpected": unexpected, "wrong_shape": bad}


for slug, options in [
    ("nothing-loaded", {"rename": lambda key, prefix: key}),
    ("prefix-removed-inside", {"rename": lambda key, prefix: key.replace(prefix, "")}),
    ("prefix-removed-inside", {"rename": lambda key, prefix: key.replace(prefix, "", 1)}),
    ("letters-stripped", {"rename": str.lstrip}),
    ("plain-keys-lost", {"rename": lambda key, prefix: key[len(prefix) :]}),
    ("strict-load", {"strict": True}),
    ("parameter-replaced", {"assign": True}),
    ("shape-not-checked", {"fault": "shapes"}),
    ("lists-swapped", {"fault": "swaps"}),
    ("problems-hidden", {"fault": "hides"}),
    ("reported-twice", {"fault": "twice"}),
    ("input-changed", {"fault": "empties"}),
]:
    answers.wrong("load_checkpoint", slug)(partial(reads_the_result, **options))
for slug, options in [
    ("buffers-missing", {"targets": lambda model: dict(model.named_parameters())}),
    ("memory-shared", {"targets": lambda m: m.state_dict(keep_vars=True), "write": lambda a, b: setattr(a, "data", b)}),
    (None, {"write": torch.Tensor.add_}),
]:
    answers.wrong("load_checkpoint", slug)(partial(copies_by_hand, **options))


# TiedStack


@answers.right("TiedStack")
class Stack(nn.Module):
    """Ties in the other direction, and keeps its layers in a Sequential."""

    def __init__(self, vocabulary, width, depth, fault=None):
        super().__init__()
        self.fault = fault
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.embed = nn.Embedding(vocabulary, width)
        if fault == "copies":
            self.embed.weight.data.copy_(self.head.weight)
        elif fault == "rewraps":
            self.embed.weight = nn.Parameter(self.head.weight)
        elif fault != "does not tie":
            self.embed.weight = self.head.weight

        layers = [nn.Linear(width, width) for _ in range(depth)]
        self.layers = layers if fault == "list" else nn.Sequential(*(layers[:1] * depth if fault == "*" else layers))

        if fault == "tensor":
            self.scale = torch.ones(width)
        elif fault == "parameter":
            self.scale = nn.Parameter(torch.ones(width), requires_grad=False)
        else:
            self.register_buffer("scale", torch.ones(width), persistent=fault != "not saved")

    def forward(self, tokens):
        h = self.embed(tokens) * (1 if self.fault == "no scale" else self.scale)
        if self.fault == "cpu":
            h = h + torch.zeros(h.shape)
        for layer in self.layers:
            h = layer(h).tanh()
        return h @ (self.head.weight.data if self.fault == "cuts" else self.head.weight).T


@answers.right("TiedStack")
class StackWithADict(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        self.scale = nn.Buffer(torch.ones(width))
        self.layers = nn.ModuleDict({str(index): nn.Linear(width, width) for index in range(depth)})
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.head.register_parameter("weight", self.embed.weight)

    def forward(self, tokens):
        return self.head(reduce(lambda h, f: f(h).tanh(), self.layers.values(), self.scale * self.embed(tokens)))


@answers.wrong("TiedStack", "no-super-init")
class StackWithoutSuper(nn.Module):
    def __init__(self, vocabulary, width, depth):
        self.embed = nn.Embedding(vocabulary, width)


for slug, options in [
    ("layers-not-registered", {"fault": "list"}),
    ("one-layer-repeated", {"fault": "*"}),
    ("plain-tensor", {"fault": "tensor"}),
    ("buffer-is-parameter", {"fault": "parameter"}),
    ("tied-by-copying", {"fault": "copies"}),
    ("tied-by-memory", {"fault": "rewraps"}),
    ("wrong-device", {"fault": "cpu"}),
    ("not-tied", {"fault": "does not tie"}),
    ("scale-not-saved", {"fault": "not saved"}),
    ("scale-unused", {"fault": "no scale"}),
    ("tied-use-detached", {"fault": "cuts"}),
]:
    answers.wrong("TiedStack", slug)(partial(Stack, **options))


@answers.wrong("TiedStack", "built-in-forward")
class StackThatBuildsLate(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        self.width, self.depth = width, depth
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.ones(width))

    def forward(self, tokens):
        h = self.embed(tokens) * self.scale
        for _ in range(self.depth):
            h = nn.Linear(self.width, self.width)(h).tanh()
        return self.head(h)


answers.equivalent(
    "TiedStack",
    "swap self.embed =",
    "swap self.register_buffer",
    "swap self.layers =",
    reason="The parts may be built in any order.",
)


# freeze_backbone


@answers.right("freeze_backbone")
def sets_each_flag_by_name(model, names, end="."):
    starts = tuple(name + end for name in names)
    for name, module in model.named_modules():
        module.training = not f"{name}.".startswith(starts)
    for name, parameter in model.named_parameters():
        if name.startswith(starts):
            parameter.requires_grad = False


@answers.right("freeze_backbone")
def stops_only_batch_norm(model, names, norms=(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), flag="requires_grad"):
    model.train()
    for name in names:
        for module in model.get_submodule(name).modules():
            if isinstance(module, norms):
                module.eval()
            for parameter in module.parameters(recurse=False):
                setattr(parameter, flag, False)


answers.wrong("freeze_backbone", "too-much-frozen")(partial(sets_each_flag_by_name, end=""))
for slug, options in [
    ("statistics-drift", {"norms": ()}),
    ("statistics-drift", {"norms": nn.BatchNorm2d}),
    ("statistics-drift", {"norms": (nn.BatchNorm1d, nn.BatchNorm2d)}),
    ("flag-misspelt", {"flag": "require_grad"}),
]:
    answers.wrong("freeze_backbone", slug)(partial(stops_only_batch_norm, **options))


@answers.wrong("freeze_backbone", "flag-on-module")
def sets_the_flag_on_the_module(model, names):
    model.train()
    for name in names:
        model.get_submodule(name).eval().requires_grad = False


@answers.wrong("freeze_backbone", "still-requires-grad")
def only_calls_eval(model, names):
    model.train()
    for name in names:
        model.get_submodule(name).eval()


@answers.wrong("freeze_backbone", "rest-not-training")
def never_calls_train(model, names):
    for name in names:
        model.get_submodule(name).requires_grad_(False).eval()


@answers.wrong("freeze_backbone", "eval-undone")
def calls_train_last(model, names):
    never_calls_train(model, names)
    model.train()


@answers.wrong("freeze_backbone", "dotted-attribute")
def looks_for_a_direct_child(model, names):
    model.train()
    for name in names:
        getattr(model, name).requires_grad_(False).eval()


@answers.wrong("freeze_backbone", "requires-grad-changed")
def unfreezes_the_rest(model, names):
    never_calls_train(model.train().requires_grad_(True), names)


answers.equivalent("freeze_backbone", "swap module.requires_grad_", reason="The two switches are independent.")


# replace_layer


def add_the_new_ones(optimizer, layer, groups=None, **settings):
    held = [id(parameter) for group in optimizer.param_groups[:groups] for parameter in group["params"]]
    optimizer.add_param_group({"params": [p for p in layer.parameters() if id(p) not in held], **settings})


@answers.right("replace_layer")
def uses_set_submodule(model, name, layer, optimizer, place=nn.Module.set_submodule, tell=add_the_new_ones):
    old = model.get_submodule(name)
    place(model, name, layer)
    tell(optimizer, layer)
    return old


@answers.wrong("replace_layer", "held-twice")
def refills_the_group(model, name, layer, optimizer):
    *path, last = name.split(".")
    parent = reduce(getattr, path, model)
    old = getattr(parent, last)
    parent.add_module(last, layer)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    for parameter in set(old.parameters()) - set(model.parameters()):
        optimizer.state.pop(parameter, None)
    return old


@answers.right("replace_layer")
def adds_a_group_for_each(model, name, layer, optimizer):
    path, _, last = name.rpartition(".")
    old = model.get_submodule(name)
    model.get_submodule(path).add_module(last, layer.train(old.training))
    gone = set(old.parameters()) - set(model.parameters())
    for group in optimizer.param_groups:
        group["params"] = [p for p in group["params"] if p not in gone]
    for parameter in layer.parameters():
        if parameter.requires_grad and not any(parameter is p for g in optimizer.param_groups for p in g["params"]):
            optimizer.add_param_group(optimizer.defaults | {"params": parameter})
    return old


def delete_and_set(model, name, layer):
    path, _, last = name.rpartition(".")
    delattr(model.get_submodule(path), last)
    setattr(model.get_submodule(path), last, layer)


def start_again(optimizer, layer):
    add_the_new_ones(optimizer, layer)
    optimizer.state.clear()


def search_a_list(optimizer, layer):
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer.add_param_group({"params": [p for p in layer.parameters() if p not in held]})


for slug, options in [
    ("dotted-attribute", {"place": setattr}),
    ("dotted-attribute", {"place": nn.Module.add_module}),
    ("old-layer-stays", {"place": lambda model, name, layer: dict(model.named_modules()).update({name: layer})}),
    ("order-changed", {"place": delete_and_set}),
    ("new-layer-not-trained", {"tell": lambda optimizer, layer: None}),
    ("held-twice", {"tell": lambda optimizer, layer: optimizer.add_param_group({"params": layer.parameters()})}),
    ("held-twice", {"tell": lambda optimizer, layer: optimizer.param_groups[0]["params"].extend(layer.parameters())}),
    ("held-twice", {"tell": partial(add_the_new_ones, groups=1)}),
    ("other-settings", {"tell": partial(add_the_new_ones, lr=0.001)}),
    ("momentum-lost", {"tell": start_again}),
    ("compared-by-value", {"tell": search_a_list}),
    ("not-the-given-layer", {"place": lambda model, name, layer: model.set_submodule(name, copy.deepcopy(layer))}),
]:
    answers.wrong("replace_layer", slug)(partial(uses_set_submodule, **options))


@answers.wrong("replace_layer", "wrong-layer-returned")
def returns_the_new_layer(model, name, layer, optimizer):
    uses_set_submodule(model, name, layer, optimizer)
    return layer


@answers.wrong("replace_layer", "other-settings")
def extends_the_first_group(model, name, layer, optimizer):
    old = model.get_submodule(name)
    model.set_submodule(name, layer)
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    optimizer.param_groups[0]["params"].extend(p for p in layer.parameters() if id(p) not in held)
    return old


answers.equivalent("replace_layer", "unwrap if new:", reason="An empty group does no harm.")


# magnitude_prune

PRUNABLE = (nn.Conv2d, nn.Linear)


def smallest(sizes, count, largest=False):
    return torch.ones_like(sizes).scatter(0, sizes.topk(count, largest=largest).indices, 0.0)


@answers.right("magnitude_prune")
def prunes_with_topk(
    model, count, optimizer, loss_fn, batches, kinds=PRUNABLE, size=torch.abs, choose=smallest, when="after step"
):
    weights = [module.weight for module in model.modules() if isinstance(module, kinds)]
    sizes = [size(weight.detach()).flatten() for weight in weights]
    if choose == "per layer":
        masks = [smallest(part, round(count * len(part) / sum(map(len, sizes)))) for part in sizes]
    else:
        masks = choose(torch.cat(sizes), count).split([len(part) for part in sizes])

    def mask(moment):
        for weight, kept in zip(weights, masks, strict=True):
            if moment == "start" or moment in when:
                (weight.grad if moment == "gradient" else weight.data).mul_(kept.reshape(weight.shape))
            if moment == "start" and "momentum" in when and (weight in optimizer.state or "always" in when):
                optimizer.state[weight]["momentum_buffer"].mul_(kept.reshape(weight.shape))

    mask("start")
    if "clears the state" in when:
        optimizer.state.clear()
    for x, y in batches:
        mask("before forward")
        loss_fn(model(x), y).backward()
        mask("gradient")
        optimizer.step()
        if "keeps .grad" not in when:
            optimizer.zero_grad()
        mask("after step")
    mask("end")


answers.right("magnitude_prune")(partial(prunes_with_topk, when="before forward, end"))
answers.right("magnitude_prune")(partial(prunes_with_topk, when="gradient, momentum"))


@answers.right("magnitude_prune")
def uses_the_built_in(model, count, optimizer, loss_fn, batches, finish=True):
    targets = [(module, "weight") for module in model.modules() if isinstance(module, PRUNABLE)]
    prune.global_unstructured(targets, prune.L1Unstructured, amount=count)
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
    for target in targets if finish else []:
        prune.remove(*target)


@answers.right("magnitude_prune")
def sorts_in_python(model, count, optimizer, loss_fn, batches):
    weights = [module.weight for module in model.modules() if isinstance(module, PRUNABLE)]
    places = [(abs(value), w, i) for w in weights for i, value in enumerate(w.flatten().tolist())]
    chosen = sorted(places, key=lambda place: place[0])[:count]
    for batch in [None, *batches]:
        if batch:
            model.zero_grad()
            loss_fn(model(batch[0]), batch[1]).backward()
            optimizer.step()
        for _, weight, index in chosen:
            weight.data.view(-1)[index] = 0


def by_indexing(sizes, count):
    mask = torch.ones(len(sizes), dtype=torch.bool, device=sizes.device)
    mask[sizes.argsort()[:count]] = False
    return mask


def by_threshold_then_ties(sizes, count):
    threshold = sizes.kthvalue(max(count, 1)).values
    below, tied = sizes < threshold, sizes == threshold
    return ~(below | tied & (tied.cumsum(0) <= count - below.sum()))


answers.right("magnitude_prune")(partial(prunes_with_topk, choose=by_indexing))
answers.right("magnitude_prune")(partial(prunes_with_topk, choose=by_threshold_then_ties))


@answers.wrong("magnitude_prune", "ranked-again")
def ranks_again_after_each_step(model, count, optimizer, loss_fn, batches):
    prunes_with_topk(model, count, optimizer, loss_fn, [])
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
        prunes_with_topk(model, count, optimizer, loss_fn, [])


def above_a_threshold(sizes, count):
    return sizes > (sizes.sort().values[count - 1] if count else -1)


def mask_on_the_cpu(sizes, count):
    mask = torch.ones(len(sizes))
    mask[sizes.argsort()[:count].tolist()] = 0
    return mask


answers.wrong("magnitude_prune", "pruning-not-finished")(partial(uses_the_built_in, finish=False))
for slug, options in [
    ("sign-counted", {"size": torch.clone}),
    ("largest-pruned", {"choose": partial(smallest, largest=True)}),
    ("pruned-per-layer", {"choose": "per layer"}),
    ("others-pruned", {"kinds": (*PRUNABLE, nn.BatchNorm2d)}),
    ("model-unchanged", {"choose": lambda sizes, count: torch.ones_like(sizes)}),
    ("threshold-miscounts", {"choose": above_a_threshold}),
    ("others-pruned", {"kinds": (*PRUNABLE, nn.Embedding)}),
    (None, {"when": "gradient, momentum always"}),
    ("kind-missed", {"kinds": nn.Linear}),
    ("gradients-add-up", {"when": "after step, keeps .grad"}),
    ("momentum-lost", {"when": "after step, clears the state"}),
    ("off-by-one", {"choose": lambda sizes, count: smallest(sizes, count + 1)}),
    ("off-by-one", {"choose": lambda sizes, count: sizes >= sizes.sort().values[count - 1]}),
    ("wrong-device", {"choose": mask_on_the_cpu}),
    ("pruned-weights-return", {"when": ""}),
    ("pruned-weights-return", {"when": "before forward"}),
    ("only-gradient-masked", {"when": "gradient"}),
    ("pruned-only-at-the-end", {"when": "end"}),
    ("zero-count-prunes", {"choose": lambda sizes, count: smallest(sizes, max(count, 1))}),
]:
    answers.wrong("magnitude_prune", slug)(partial(prunes_with_topk, **options))


@answers.wrong("magnitude_prune", "all-zeros-held")
def takes_the_masks_from_the_zeros(model, count, optimizer, loss_fn, batches):
    prunes_with_topk(model, count, optimizer, loss_fn, [])
    masks = {module.weight: module.weight != 0 for module in model.modules() if isinstance(module, PRUNABLE)}
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
        for weight, mask in masks.items():
            weight.data.mul_(mask)


answers.equivalent(
    "magnitude_prune",
    "-> [weight.abs().flatten()",
    "swap masks =",
    "-> for weight, mask in zip(weights, masks):",
    "strict=False",
    reason="A ranking has no gradient, the masks are read only in the call, and there is one for each weight.",
)


# prune_filters


def sum_of_sizes(weight):
    return weight.abs().flatten(1).sum(1)


@answers.right("prune_filters")
def builds_new_layers(conv, norm, next_conv, count, size=sum_of_sizes, fault=None):
    """Keeps the filters in order of size, which gives the same output."""
    left = conv.out_channels - count
    keep = size(conv.weight).topk(left).indices
    device = None if fault == "cpu" else conv.weight.device

    def like(old, inputs, outputs):
        settings = () if fault == "defaults" else (old.stride, old.padding, old.dilation)
        return nn.Conv2d(inputs, outputs, old.kernel_size, *settings, bias=old.bias is not None, device=device)

    new = [
        like(conv, conv.in_channels, left),
        nn.BatchNorm2d(left, norm.eps, norm.momentum, device=device),
        like(next_conv, left, next_conv.out_channels),
    ]
    for old, layer in zip((conv, norm), new, strict=False):
        state = dict(old.named_parameters()) if fault == "no buffers" else old.state_dict()
        layer.load_state_dict({key: t[keep] if t.dim() else t for key, t in state.items()}, strict=False)
    new[2].load_state_dict(next_conv.state_dict() | {"weight": next_conv.weight[:, keep]})
    if fault == "same bias":
        new[2].bias = next_conv.bias
    return new if fault == "training" else [layer.train(conv.training) for layer in new]


@answers.right("prune_filters")
def shrinks_copies(conv, norm, next_conv, count, fault=None):
    if fault != "in place":
        conv, norm, next_conv = map(copy.deepcopy, (conv, norm, next_conv))
    sizes = torch.linalg.vector_norm(conv.weight, 1, dim=(1, 2, 3)).tolist()
    keep = [index for index, size in enumerate(sizes) if size >= sorted(sizes)[count]]
    statistics = [] if fault == "long buffers" else [norm.running_mean, norm.running_var]
    for tensor in [*conv.parameters(), *norm.parameters(), *statistics]:
        tensor.data = tensor.data[keep]
    columns = list(range(len(keep))) if fault == "first columns" else keep
    next_conv.weight.data = next_conv.weight.data[:, columns] * (2 if fault == "rescales" else 1)
    if fault != "old counts":
        conv.out_channels = norm.num_features = next_conv.in_channels = len(keep)
    return conv, norm, next_conv


@answers.right("prune_filters")
def loops_over_the_filters(conv, norm, next_conv, count):
    conv, norm, next_conv = copy.deepcopy([conv, norm, next_conv])
    sizes = torch.stack([weight.abs().sum() for weight in conv.weight])
    (keep,) = torch.where(sizes >= sizes.sort().values[count])
    for layer, axis in [(conv, 0), (norm, 0), (next_conv, 1)]:
        for name, tensor in layer.state_dict().items():
            if tensor.dim() > axis:
                smaller = tensor.index_select(axis, keep)
                setattr(layer, name, smaller if name.startswith("running") else nn.Parameter(smaller))
    conv.out_channels = norm.num_features = next_conv.in_channels = len(keep)
    return conv, norm, next_conv


@answers.right("prune_filters")
def gives_data_to_new_layers(conv, norm, next_conv, count):
    """On a GPU, `.data = ...` moves each new tensor there."""
    right = builds_new_layers(conv, norm, next_conv, count)
    new = builds_new_layers(*(copy.deepcopy(layer).cpu() for layer in (conv, norm, next_conv)), count)
    for layer, source in zip(new, right, strict=True):
        for name, tensor in layer.state_dict(keep_vars=True).items():
            tensor.data = source.state_dict()[name]
    return new


@answers.wrong("prune_filters", "count-kept")
def keeps_count_filters(conv, norm, next_conv, count):
    return shrinks_copies(conv, norm, next_conv, conv.out_channels - count)


@answers.wrong("prune_filters", "bias-assumed")
def assumes_a_bias(conv, norm, next_conv, count):
    new = shrinks_copies(conv, norm, next_conv, count)
    new[2].bias = nn.Parameter(next_conv.bias.data.clone())
    return new


for slug, options in [
    ("wrong-filters", {"size": lambda weight: weight.flatten(1).sum(1)}),
    ("wrong-filters", {"size": lambda weight: weight.flatten(1).norm(dim=1)}),
    ("wrong-filters", {"size": lambda weight: -sum_of_sizes(weight)}),
    ("statistics-lost", {"fault": "no buffers"}),
    ("setting-wrong", {"fault": "defaults"}),
    ("mode-lost", {"fault": "training"}),
    ("memory-shared", {"fault": "same bias"}),
    ("wrong-device", {"fault": "cpu"}),
]:
    answers.wrong("prune_filters", slug)(partial(builds_new_layers, **options))
for slug, options in [
    ("not-smaller", {"fault": "long buffers"}),
    ("channels-misaligned", {"fault": "first columns"}),
    ("setting-wrong", {"fault": "old counts"}),
    ("input-changed", {"fault": "in place"}),
    ("values-not-kept", {"fault": "rescales"}),
]:
    answers.wrong("prune_filters", slug)(partial(shrinks_copies, **options))

answers.equivalent("prune_filters", ".mean(dim=", reason="All the filters have the same number of weights.")
answers.equivalent(
    "prune_filters",
    "-> sizes = conv.weight.abs()",
    "nn.Parameter(parameter[keep])",
    "nn.Parameter(next_conv.weight[:, keep])",
    reason="A ranking has no gradient, and `nn.Parameter` detaches.",
)
answers.equivalent(
    "prune_filters",
    "swap for layer in",
    "swap norm.running_mean",
    "swap next_conv.weight",
    reason="These statements change different attributes.",
)
