"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import but
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import DOTTED_ATTRIBUTE
from autograder.lessons.parameters import (
    find_layers,
    freeze_backbone,
    load_checkpoint,
    magnitude_prune,
    parameter_table,
    set_weight,
    snapshot,
    tied_stack,
)

parameter_table.mistake(
    "size-is-not-count",
    "Your sizes are not the numbers of values.",
    "`numel()` counts every value, zeros too, whatever the dtype. It is the product of the shape.",
    *(
        but({"p.numel()": size.format("p"), "buffer.numel()": size.format("buffer")})
        for size in ("{}.nbytes", "sum({}.shape)", "int({}.count_nonzero())", "{}.dim()")
    ),
)
parameter_table.mistake(
    "mode-taken-for-frozen",
    "You called a parameter frozen because its layer is in evaluation mode.",
    "The mode has nothing to do with gradients. Only `requires_grad` freezes a parameter.",
    but({"if p.requires_grad": 'if p.requires_grad and model.get_submodule(name.rpartition(".")[0]).training'}),
)
parameter_table.mistake(
    shared.FROZEN_SKIPPED, but({"in model.named_parameters()]": "in model.named_parameters() if p.requires_grad]"})
)
parameter_table.mistake(
    "counter-left-out",
    "BatchNorm's `num_batches_tracked` has no row.",
    "It is a buffer too, although it is one whole number.",
    but({"in model.named_buffers()]": "in model.named_buffers() if buffer.dim()]"}),
)
NAME_STARTS_WITH_DOT = parameter_table.mistake(
    shared.NAME_STARTS_WITH_DOT,
    but({"return {name:": 'return {(name if "." in name else "." + name):'}),
)

find_layers.mistake(
    "parameterless-missed",
    "You missed the modules that have no parameters.",
    "A `ReLU` is a module too. Search the modules, not the names of the parameters.",
    but({"kind)}": "kind) and list(module.parameters())}"}),
)
find_layers.mistake(
    shared.EMPTY_CONTAINER_MISSED.because(
        "An empty `Sequential` counts as false in an `if`, as an empty list does. Compare with `is not None`."
    ),
    but({"if isinstance": "if module and isinstance"}),
)
find_layers.mistake(
    NAME_STARTS_WITH_DOT,
    but({"{name: module": '{name and "." + name: module'}),
)

find_layers.mistake(
    "root-renamed",
    'The model itself is in your result, but its name is not `""`.',
    "Keep the names that `named_modules()` gives.",
    *(but({"{name: module": f"{{name or {root!r}: module"}) for root in ("model", "root")),
)

set_weight.mistake(
    shared.ZEROS_NOT_WRITTEN,
    but({"copy_(value)": "copy_(value.where(value != 0, model.get_parameter(name)))"}),
)

snapshot.mistake(
    "live-groups-copied",
    "Your snapshot has `optimizer.param_groups`, not the groups from its `state_dict()`.",
    "The optimizer's own groups hold the parameters. Those in `state_dict()` hold their numbers.",
    but({"optimizer.state_dict()": 'optimizer.state_dict() | {"param_groups": optimizer.param_groups}'}),
)

freeze_backbone.mistake(
    DOTTED_ATTRIBUTE.because("A dotted name is not among the direct children. `get_submodule` follows the dots."),
    but({"model.get_submodule(name)": "dict(model.named_children())[name]"}),
)

load_checkpoint.mistake(
    "misfit-in-wrong-list",
    'A name with the wrong shape is not listed under `"wrong_shape"` alone.',
    "Such a name is in both the model and the checkpoint, so it is neither missing nor unexpected.",
    but({"offered if name not in own": "offered if name not in fitting"}),
    but({"own if name not in offered": "own if name not in fitting", "name in own and name not in fitting": "False"}),
    but(
        {"offered if name not in own": "offered if name not in fitting", "name in own and name not in fitting": "False"}
    ),
)

_LAYER = "h = torch.tanh(layer(h))"
tied_stack.mistake(
    "tanh-misplaced",
    "`forward` does not apply `tanh` once after each layer.",
    "Each step is `torch.tanh(layer(h))`, also the last one. Nothing follows `head`.",
    but({_LAYER: "h = layer(h)"}),
    but({_LAYER: "h = torch.relu(layer(h))"}),
    but({_LAYER: "h = layer(torch.tanh(h))"}),
    but({_LAYER: "h = layer(h)", "self.head(h)": "self.head(h.tanh())"}),
    but({_LAYER: "h = layer(h) if layer is self.layers[-1] else layer(h).tanh()"}),
    but({"self.head(h)": "self.head(h).tanh()"}),
)
tied_stack.mistake(
    "layers-not-chained",
    "The layers do not run one after the other, as the formula says.",
    "Each layer takes the result of the one before it, in the order of their numbers. Nothing is added to it.",
    but({_LAYER: "h = h + torch.tanh(layer(h))"}),
    but({"layer(h)": "layer(self.embed(tokens) * self.scale)"}),
    but({_LAYER: "h = torch.tanh(self.layers[0](h))"}),
    but({_LAYER: "torch.tanh(layer(h))"}),
    but({_LAYER: f"{_LAYER}\nbreak"}),
    but({"in self.layers:": "in reversed(self.layers):"}),
    but({"in self.layers:": "in [self.layers[i] for i in sorted(range(len(self.layers)), key=str)]:"}),
)
tied_stack.mistake(
    shared.SCORES_NORMALISED.because(
        "You apply a softmax to the output. Return the plain scores from `head`. The loss applies its own softmax."
    ),
    but({"self.head(h)": "self.head(h).softmax(-1)"}),
    but({"self.head(h)": "self.head(h).log_softmax(-1)"}),
)
tied_stack.mistake(
    "scale-misused",
    "`forward` does not multiply the embedding by `scale` alone.",
    "The first step is `embed(tokens) * scale`, and `scale` is not used again.",
    but({"* self.scale": "+ self.scale"}),
    but({"* self.scale": "* self.scale * len(self.scale) ** 0.5"}),
    but({" * self.scale": "", "self.head(h)": "self.head(h * self.scale)"}),
)
tied_stack.mistake(
    "tied-use-detached",
    "One of the two uses of the tied weight sends it no gradient.",
    "A tied weight collects the gradient of both uses. `.data` and `.detach()` cut one of them off.",
    but({"self.head(h)": "h @ self.head.weight.data.T"}),
    but({"self.embed(tokens)": "self.embed(tokens).detach()"}),
)
tied_stack.mistake(
    "token-shape-assumed",
    "`forward` works only for some shapes of `tokens`.",
    "The layers and `scale` act on the last axis, whatever comes before it. No reshaping is needed.",
    but({"* self.scale": "* self.scale[None, None]"}),
    but({"* self.scale": "* self.scale[None]"}),
    but({"h = self.embed": "rows, columns = tokens.shape\nh = self.embed"}),
)
tied_stack.mistake(
    shared.SQUEEZED_TOO_MUCH.because(
        "`squeeze()` removes every such axis. The output has the shape of `tokens`, and then one axis for the scores."
    ),
    but({"self.head(h)": "self.head(h).squeeze()"}),
)

_STEP, _AGAIN = "optimizer.step()", "optimizer.step()\n        apply_masks()"
_LOOP = "for x, y in batches:"
_MASK_GRADIENTS = "for w, m in zip(weights, masks): w.grad.masked_fill_(m.view_as(w), 0)\noptimizer.step()"
_AT_THE_END = {"### END": "apply_masks()\n### END"}
magnitude_prune.mistake(
    "pruned-weights-return",
    "The pruned weights grew back.",
    "A weight of zero still gets a gradient, so each step moves it. Set it to zero again after every step.",
    but({_AGAIN: _STEP}),
    but({_AGAIN: _STEP, "optimizer.zero_grad()": "apply_masks()\noptimizer.zero_grad()"}),
    but({_AGAIN: "apply_masks()\noptimizer.step()"}),
)
magnitude_prune.mistake(
    "only-gradient-masked",
    "Momentum moved the pruned weights.",
    "Yours is what comes out if only their gradients are set to zero. The optimizer still has momentum from "
    "before the pruning.",
    but({_AGAIN: _MASK_GRADIENTS}),
)
magnitude_prune.mistake(
    "pruned-only-at-the-end",
    "The pruned weights were not zero during fine-tuning.",
    "The other weights then learn to rely on them, and the last pruning does new damage. A zero gradient is not "
    "enough, because momentum moves a weight too.",
    but({_AGAIN: _STEP} | _AT_THE_END),
    but({_AGAIN: _MASK_GRADIENTS} | _AT_THE_END),
    but({f"apply_masks()\n    {_LOOP}": _LOOP} | _AT_THE_END),
    but({f"apply_masks()\n    {_LOOP}": _LOOP, _AGAIN: _STEP} | _AT_THE_END),
)
magnitude_prune.mistake(
    "ranked-again",
    "You choose the pruned weights again after each step.",
    "A pruned weight can then come back, and another one goes. Rank once, and keep the masks.",
    but({_AGAIN: "optimizer.step()\nmagnitude_prune(model, count, optimizer, loss_fn, [])"}),
)
magnitude_prune.mistake(
    "gradients-add-up",
    "The gradients of earlier batches are still in your later updates.",
    "`backward()` adds to `.grad`. Clear the gradients once for each batch.",
    but({"optimizer.zero_grad()": "pass"}),
)
magnitude_prune.mistake(
    shared.MOMENTUM_LOST.because("Keep the optimizer and its state. Only the pruned weights must stop moving."),
    but({_LOOP: f"optimizer.state.clear()\n{_LOOP}"}),
    but({_LOOP: f"optimizer = torch.optim.SGD(model.parameters(), **optimizer.defaults)\n{_LOOP}"}),
)
magnitude_prune.mistake(shared.NO_UPDATE, but({_STEP: "pass"}))
magnitude_prune.mistake(
    shared.ROOT_MISSED.because("The model can be a layer itself. `modules()` gives it first."),
    but({"model.modules()": "list(model.modules())[1:]"}),
)
magnitude_prune.mistake(
    shared.UPDATES_MISCOUNTED.because(
        "Clear, compute the gradients and step inside the loop, once for every `(x, y)`."
    ),
    but({"in batches:": "in batches[:1]:"}),
    but({"in batches:": "in batches * 2:"}),
    but({"in batches:": "in batches[-1:]:"}),
    but(
        {
            "optimizer.zero_grad()": "pass",
            _AGAIN: "pass",
            "### END": "if batches: optimizer.step()\napply_masks()\n### END",
        }
    ),
)
magnitude_prune.mistake(
    shared.LOSS_ARGUMENTS_SWAPPED,
    but({"model(x), y": "y, model(x)"}),
)
magnitude_prune.mistake(
    shared.LOSS_FN_NOT_USED.because("The caller chooses the loss."),
    but({"loss_fn(model": "F.mse_loss(model"}),
    but({"loss_fn(model": "F.cross_entropy(model"}),
)
magnitude_prune.mistake(
    shared.RAN_IN_OTHER_MODE.because(
        "The fine-tuning ran in evaluation mode. BatchNorm then uses its old statistics, which do not fit the "
        "pruned weights. Leave the mode as it is."
    ),
    but({_LOOP: f"model.eval()\n{_LOOP}", "### END": "model.train()\n### END"}),
)
magnitude_prune.mistake(
    "positions-taken-for-ranks",
    "You used the result of `argsort` as if it held ranks.",
    "Item `i` of `argsort()` is the position of the `i`-th smallest value, not the rank of value `i`.",
    but({".argsort().argsort()": ".argsort()"}),
)
magnitude_prune.mistake(
    "signs-lost",
    "The weights that stay lost their signs.",
    "Use the absolute values only for ranking. Do not write them into the model.",
    but({"weight.detach().abs()": "weight.detach().abs_()"}),
)
