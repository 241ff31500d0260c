"""Answers to 10_memory whose verdict is known. They were written to test the checks."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint

from autograder.lessons.gpt import PAD
from autograder.proving import Answers

answers = Answers()
SAME_LENGTH = "Both tensors are cut into the same number of pieces."


# training_bytes


def three_groups(model, optimizer):
    state = [value for one in optimizer.state_dict()["state"].values() for value in one.values()]
    weights = [t for module in model.modules() for t in [*module.parameters(False), *module.buffers(False)]]
    groups = {"optimizer": state, "weights": weights, "gradients": [t.grad for t in weights]}
    return {key: [value for value in values if isinstance(value, torch.Tensor)] for key, values in groups.items()}


@answers.right("training_bytes")
def keeps_one_set_of_addresses(model, optimizer):
    seen, result = set(), {}
    for key, tensors in three_groups(model, optimizer).items():
        result[key] = 0
        for tensor in tensors:
            address = (tensor.device, tensor.untyped_storage().data_ptr())
            result[key] += 0 if address in seen else tensor.untyped_storage().size()
            seen.add(address)
    return result


@answers.right("training_bytes")
def makes_a_set_of_storages(model, optimizer):
    groups = three_groups(model, optimizer)
    return {key: sum(map(len, {t.untyped_storage() for t in tensors})) for key, tensors in groups.items()}


@answers.wrong("training_bytes", "storage-counted-again")
def uses_the_address_of_the_tensor(model, optimizer):
    groups = three_groups(model, optimizer)
    return {key: sum({t.data_ptr(): t.untyped_storage().nbytes() for t in ts}.values()) for key, ts in groups.items()}


@answers.wrong("training_bytes", "gradient-is-none")
def takes_every_gradient_for_granted(model, optimizer):
    [parameter.grad.untyped_storage() for parameter in model.parameters()]
    return makes_a_set_of_storages(model, optimizer)


@answers.wrong("training_bytes", "not-python-numbers")
def counts_in_floats(model, optimizer):
    return {key: float(size) for key, size in makes_a_set_of_storages(model, optimizer).items()}


@answers.wrong("training_bytes", None)
def stops_at_a_hundred_storages(model, optimizer):
    groups = three_groups(model, optimizer)
    return {key: sum(map(len, list({t.untyped_storage() for t in ts})[:100])) for key, ts in groups.items()}


answers.equivalent("training_bytes", "storage.data_ptr() -> storage", reason="A storage has one Python object.")


# saved_bytes


def bytes_of(tensors, model):
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    for tensor in [*model.parameters(), *model.buffers()]:
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


@answers.right("saved_bytes")
def packs_into_a_list(model, x):
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        model(x)
    total = bytes_of(saved, model)
    saved.clear()
    return total


@answers.right("saved_bytes")
def lets_the_graph_keep_them(model, x):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.data

    with torch.enable_grad(), saved_tensors_hooks(pack, lambda tensor: tensor):
        model.forward(x)
    own = {t.untyped_storage().data_ptr() for t in [*model.buffers(), *model.parameters()]}
    return sum(sizes[address] for address in sizes.keys() - own)


@answers.wrong("saved_bytes", None)
def notes_only_the_first_hundred(model, x):
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: None):
        model(x)
    return bytes_of(saved[:100], model)


@answers.wrong("saved_bytes", "measured-pass-leaked")
def packs_the_tensor_itself(model, x):
    saved = []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()) or tensor, lambda tensor: tensor):
        model(x)
    return bytes_of(saved, model)


@answers.wrong("saved_bytes", "ran-again")
def warms_up(model, x):
    model(x)
    return packs_into_a_list(model, x)


@answers.wrong("saved_bytes", "gradients-left")
def clears_the_gradients(model, x):
    model.zero_grad()
    return packs_into_a_list(model, x)


answers.equivalent("saved_bytes", "drop return tensor.detach()", reason="The dict keeps the storages alive.")
answers.equivalent("saved_bytes", "swap with saved_tensors_hooks", reason="The pass moves no parameter.")


# run_checkpointed


def run_all(group, allowed, x):
    for block in group:
        x = block(x, allowed)
    return x


@answers.right("run_checkpointed")
def binds_with_partial(blocks, x, allowed, every):
    left = list(blocks)
    while left:
        x, left = checkpoint(partial(run_all, left[:every], allowed), x.contiguous(), use_reentrant=False), left[every:]
    return x


@answers.right("run_checkpointed")
def is_reentrant_with_care(blocks, x, allowed, every):
    x = x if x.requires_grad else x.detach().requires_grad_()
    for start in range(0, len(blocks), every):
        x = checkpoint(run_all, blocks[start : start + every], allowed, x, use_reentrant=True)
    return x


@answers.wrong("run_checkpointed", None)
def evens_out_the_groups(blocks, x, allowed, every):
    count = -(-len(blocks) // every)
    return binds_with_partial(blocks, x, allowed, -(-len(blocks) // count))


@answers.wrong("run_checkpointed", "last-group-recomputed")
def reads_the_loop_variable(blocks, x, allowed, every):
    for start in range(0, len(blocks), every):
        group = blocks[start : start + every]
        x = checkpoint(lambda x: run_all(group, allowed, x), x, use_reentrant=False)  # noqa: B023
    return x


@answers.wrong("run_checkpointed", "input-changed")
def empties_the_list(blocks, x, allowed, every):
    x = binds_with_partial(blocks, x, allowed, every)
    del blocks[:]
    return x


@answers.wrong("run_checkpointed", "input-flag-changed")
def switches_the_flag_on(blocks, x, allowed, every):
    return is_reentrant_with_care(blocks, x.requires_grad_(), allowed, every)


# chunked_loss


def token_losses(head, rows, wanted):
    logits = F.linear(rows, head.weight, head.bias)
    return logits.logsumexp(-1) - logits.gather(1, wanted[:, None])[:, 0]


@answers.right("chunked_loss")
def drops_the_padding_first(head, features, targets, size):
    rows, wanted = features[targets != PAD], targets[targets != PAD]
    cuts = [slice(start, start + size) for start in range(0, len(rows), size)]
    return torch.cat([checkpoint(token_losses, head, rows[c], wanted[c], use_reentrant=False) for c in cuts]).mean()


class GradientsInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, wanted, size, weight, bias):
        real = (wanted != PAD).to(rows.dtype) / (wanted != PAD).sum()
        loss, for_rows, for_weight, for_bias = 0, [], 0, 0
        for part, picks, shares in zip(rows.split(size), wanted.split(size), real.split(size), strict=True):
            scores = F.linear(part, weight, bias).log_softmax(-1)
            loss = loss + F.nll_loss(scores, picks, reduction="none") @ shares
            slope = (scores.exp() - F.one_hot(picks, len(weight))) * shares[:, None]
            for_rows.append(slope @ weight)
            for_weight, for_bias = for_weight + slope.T @ part, for_bias + slope.sum(0)
        ctx.save_for_backward(torch.cat(for_rows), for_weight, None if bias is None else for_bias)
        return loss

    @staticmethod
    def backward(ctx, scale):
        for_rows, for_weight, for_bias = (None if one is None else scale * one for one in ctx.saved_tensors)
        return for_rows, None, None, for_weight, for_bias


@answers.right("chunked_loss")
def finds_the_gradients_at_once(head, features, targets, size):
    return GradientsInForward.apply(features.flatten(0, 1), targets.flatten(), size, head.weight, head.bias)


def mean_of(head, rows, wanted):
    return F.cross_entropy(head(rows), wanted, ignore_index=PAD)


@answers.wrong("chunked_loss", None)
def judges_a_chunk_by_its_ends(head, features, targets, size):
    parts = [part * bool(part[0] != PAD or part[-1] != PAD) for part in targets.flatten().split(size)]
    return drops_the_padding_first(head, features, torch.cat(parts).view_as(targets), size)


@answers.wrong("chunked_loss", "empty-chunk-gives-nan")
def weights_each_mean(head, features, targets, size):
    chunks = zip(features.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
    total = sum(checkpoint(mean_of, head, r, w, use_reentrant=False) * (w != PAD).sum() for r, w in chunks)
    return total / (targets != PAD).sum()


@answers.wrong("chunked_loss", "all-logits-made")
def checkpoints_the_whole(head, features, targets, size):
    return checkpoint(mean_of, head, features.flatten(0, 1), targets.flatten(), use_reentrant=False)


@answers.wrong("chunked_loss", "chunk-too-large")
def takes_size_positions_of_every_row(head, features, targets, size):
    return drops_the_padding_first(head, features, targets, size * len(features))


@answers.wrong("chunked_loss", "chunk-too-large")
def rounds_the_number_of_chunks_down(head, features, targets, size):
    return drops_the_padding_first(head, features, targets, -(-targets.numel() // max(1, targets.numel() // size)))


@answers.wrong("chunked_loss", "gradients-left")
def calls_backward_itself(head, features, targets, size):
    loss = drops_the_padding_first(head, features, targets, size)
    loss.backward()
    return loss.detach()


answers.equivalent(
    "chunked_loss",
    "-> zip(features.flatten(0, 1).split(size), targets.flatten().split(size))",
    "True -> False",
    reason=SAME_LENGTH,
)


# swish


class ByAutograd(torch.autograd.Function):
    @staticmethod
    def forward(x, beta):
        return x / (1 + torch.exp(-beta * x))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad_output):
        return torch.func.vjp(lambda x, beta: x * (x * beta).sigmoid(), *ctx.saved_tensors)[1](grad_output)


def swish_with(slopes, keep=lambda ctx, *inputs: ctx.save_for_backward(*inputs)):
    """`slopes(ctx, g, x, beta, s)` is the backward pass."""

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, beta):
            keep(ctx, x, beta)
            return (beta * x).sigmoid_().mul_(x)

        @staticmethod
        def backward(ctx, g):
            x, beta = (ctx.saved_tensors or ctx.inputs)[:2]
            return slopes(ctx, g, x, beta, (beta * x).sigmoid())

    return lambda x, beta: Swish.apply(x, beta)


def unsummed(ctx, g, x, beta, s):
    for_x = g * s * (1 + beta * x * (1 - s)) if ctx.needs_input_grad[0] else None
    return for_x, g * x**2 * (s - s**2) if ctx.needs_input_grad[1] else None


def averaged(ctx, g, x, beta, s):
    return unsummed(ctx, g, x, beta, s)[0], (g * x**2 * (s - s**2)).sum_to_size(beta.shape) * beta.numel() / x.numel()


def through_exp(ctx, g, x, beta, s):
    slope = torch.exp(-beta * x) / (1 + torch.exp(-beta * x)) ** 2
    return g * (s + beta * x * slope), g * x * x * slope


def in_place(ctx, g, x, beta, s):
    for_beta = g * x**2 * (s - s**2)
    return g.mul_(s * (1 + beta * x * (1 - s))), for_beta


def only_with_x(ctx, g, x, beta, s):
    return unsummed(ctx, g, x, beta, s) if ctx.needs_input_grad[0] else (None, None)


answers.right("swish")(lambda x, beta: ByAutograd.apply(x, beta))
answers.right("swish")(swish_with(unsummed))
answers.wrong("swish", None)(lambda x, beta: ByAutograd.apply(x, beta.clamp(-5, 5) if beta.abs().gt(5).any() else beta))
answers.wrong("swish", "broadcast-not-summed")(swish_with(averaged))
answers.wrong("swish", "nan-gradient")(swish_with(through_exp))
answers.wrong("swish", "input-changed")(swish_with(in_place))
answers.wrong("swish", "needs-both-gradients")(swish_with(only_with_x))
answers.wrong("swish", "right-only-for-a-sum")(swish_with(lambda ctx, g, *rest: unsummed(ctx, 1, *rest)))
answers.wrong("swish", "gradients-miscounted-for-arguments")(swish_with(lambda *given: unsummed(*given)[0]))
answers.wrong("swish", "gradient-does-not-fit-argument")(swish_with(lambda ctx, g, *_: (g, g.sum())))
answers.wrong("swish", "tensor-kept-after-backward")(swish_with(unsummed, lambda ctx, *t: setattr(ctx, "inputs", t)))
answers.wrong("swish", "too-much-saved")(swish_with(unsummed, lambda ctx, x, b: ctx.save_for_backward(x, b, b * x)))
answers.wrong("swish", "too-much-saved")(swish_with(unsummed, lambda ctx, x, b: ctx.save_for_backward(x.clone(), b)))
answers.wrong("swish", "too-much-saved")(lambda x, beta: ByAutograd.apply(x.contiguous(), beta))
answers.wrong("swish", "no-function")(lambda x, beta: x * torch.sigmoid(beta * x))


# quantise


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step, limit):
        ctx.save_for_backward((x < -limit) | (x > limit))
        return (torch.floor(x / step + 0.5) * step).clamp_(-limit, limit)

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output.masked_fill(ctx.saved_tensors[0], 0), None, None


class MaskOnCtx(Quantise):
    @staticmethod
    def forward(ctx, x, step, limit):
        ctx.inside = x.abs() <= limit
        return (x.clamp(-limit, limit) / step).round() * step

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * ctx.inside, None, None


class InputOnTheClass(Quantise):
    @staticmethod
    def forward(ctx, x, step, limit):
        InputOnTheClass.x, ctx.limit = x, limit
        return (x.clamp(-limit, limit) / step).round() * step

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * (InputOnTheClass.x.abs() <= ctx.limit), None, None


class ReturnsTheMask(Quantise):
    @staticmethod
    def backward(ctx, grad_output):
        return (~ctx.saved_tensors[0]).to(grad_output.dtype), None, None


class ForgetsTheComma(Quantise):
    @staticmethod
    def backward(ctx, grad_output):
        outside = ctx.saved_tensors
        return grad_output * outside, None, None


@answers.right("quantise")
def multiplies_by_the_mask(x, step, limit):
    passing = x * (x.abs() <= limit)
    return passing + ((x.clamp(-limit, limit) / step).round() * step - passing).detach()


@answers.wrong("quantise", "too-much-saved")
def records_the_clamp(x, step, limit):
    x = x.clamp(-limit, limit)
    return x + ((x / step).round() * step - x).detach()


@answers.wrong("quantise", "range-off-by-rounding")
def tests_the_range_in_steps(x, step, limit):
    return Quantise.apply(x / step, 1.0, round(limit / step)) * step


answers.right("quantise")(lambda x, step, limit: Quantise.apply(x, step, limit))
answers.wrong("quantise", None)(lambda x, step, limit: Quantise.apply(x, round(step, 2) or step, limit))
answers.wrong("quantise", "precision-lost")(lambda x, *rest: Quantise.apply(x.float(), *rest).to(x.dtype))
answers.wrong("quantise", "tensor-kept-after-backward")(lambda *given: MaskOnCtx.apply(*given))
answers.wrong("quantise", "calls-interfere")(lambda *given: InputOnTheClass.apply(*given))
answers.wrong("quantise", "right-only-for-a-sum")(lambda *given: ReturnsTheMask.apply(*given))
answers.wrong("quantise", "saved-tensors-not-unpacked")(lambda *given: ForgetsTheComma.apply(*given))


# recompute


def state_on(device):
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def run_from(state, block, x):
    now = state_on(x.device)
    put = torch.set_rng_state if x.device.type == "cpu" else torch.get_device_module(x.device).set_rng_state
    put(state)
    with torch.enable_grad():
        output = block(x)
    put(now)
    return output


class WithADummy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dummy, block):
        ctx.x, ctx.block, ctx.state = x.detach().clone(), block, state_on(x.device).clone()
        return block(x)

    @staticmethod
    def backward(ctx, grad_output):
        x = ctx.x.requires_grad_()
        run_from(ctx.state, ctx.block, x).backward(grad_output)
        return x.grad, None, None


@answers.right("recompute")
def adds_an_argument_that_needs_a_gradient(block, x):
    return WithADummy.apply(x, torch.ones((), requires_grad=True), block)


@answers.right("recompute")
def fills_the_graph_again_with_hooks(block, x):
    state, saved, count = state_on(x.device), [], iter(range(10**6))

    def unpack(number):
        if not saved:
            with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: None):
                run_from(state, block, x.detach().requires_grad_(x.requires_grad))
        return saved[number]

    with saved_tensors_hooks(lambda _: next(count), unpack):
        return block(x)


class OneStateForAll(WithADummy):
    latest = {}

    @staticmethod
    def forward(ctx, x, dummy, block):
        OneStateForAll.latest["state"] = state_on(x.device)
        return WithADummy.forward(ctx, x, dummy, block)

    @staticmethod
    def backward(ctx, grad_output):
        ctx.state = OneStateForAll.latest["state"]
        return WithADummy.backward(ctx, grad_output)


@answers.wrong("recompute", "calls-interfere")
def keeps_the_state_on_the_class(block, x):
    return OneStateForAll.apply(x, torch.ones((), requires_grad=True), block)


@answers.wrong("recompute", None)
def cuts_a_block_with_no_parameters(block, x):
    return adds_an_argument_that_needs_a_gradient(block, x if list(block.parameters()) else x.detach())


answers.wrong("recompute", "activations-kept")(lambda block, x: block(x))
answers.wrong("recompute", "built-in-checkpoint-used")(lambda block, x: checkpoint(block, x, use_reentrant=False))
answers.wrong("recompute", "input-flag-changed")(lambda block, x: WithADummy.apply(x.requires_grad_(), None, block))
answers.equivalent("recompute", "swap ctx.block", reason="Saving a tensor draws no random number.")


# train_truncated


def carrying(carry, end=lambda length, window: length):
    def train(model, optimizer, loss_fn, x, y, window):
        state, losses = None, []
        for start in range(0, end(x.shape[1], window), window):
            model.zero_grad()
            output, state = model(x[:, start : start + window].contiguous(), state=state)
            loss = loss_fn(output, y[:, start : start + window])
            loss.backward()
            optimizer.step()
            state = carry(state)
            losses.append(float(loss.detach()))
        return losses

    return train


def copied(state):
    return state.data.clone() if isinstance(state, torch.Tensor) else [copied(part) for part in state]


def as_new_leaves(state):
    return state.detach().requires_grad_() if torch.is_tensor(state) else tuple(map(as_new_leaves, state))


def first_part_only(state):
    return state.detach() if torch.is_tensor(state) else (state[0].detach(), torch.zeros_like(state[1]))


answers.right("train_truncated")(carrying(copied))
answers.right("train_truncated")(carrying(as_new_leaves))
answers.wrong("train_truncated", None)(
    carrying(lambda state: state.detach() if torch.is_tensor(state) else torch.stack(state).detach().unbind())
)
answers.wrong("train_truncated", "state-not-detached")(carrying(lambda state: state))
answers.wrong("train_truncated", "state-reset")(carrying(lambda state: None))
answers.wrong("train_truncated", "state-altered")(carrying(first_part_only))
answers.wrong("train_truncated", "state-has-other-form")(carrying(lambda state: state.detach()))
answers.wrong("train_truncated", "state-has-other-form")(carrying(lambda state: tuple(s.detach() for s in state)))
answers.wrong("train_truncated", "state-has-other-form")(
    carrying(lambda state: tuple(map(copied, state)) if len(state) == 2 else copied(state))
)
answers.wrong("train_truncated", "windows-cut-along-batch")(lambda model, _, __, x, y, window: model(x[:window], None))
answers.wrong("train_truncated", None)(
    lambda model, optimizer, loss_fn, *rest: carrying(copied)(model, optimizer, lambda *two: -loss_fn(*two), *rest)
)
answers.wrong("train_truncated", "end-of-sequence-left-out")(carrying(copied, lambda n, window: n // window * window))
answers.equivalent(
    "train_truncated", "-> zip(x.split(window, dim=1), y.split(window, dim=1))", "True -> False", reason=SAME_LENGTH
)
answers.equivalent("train_truncated", "swap loss = loss_fn", reason="The loss neither reads nor writes `.grad`.")
answers.equivalent(
    "train_truncated", "swap optimizer.step() <-> state", "swap state = state", reason="Detaching changes no value."
)


# per_sample_gradients


def trained_in(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@answers.right("per_sample_gradients")
def takes_a_jacobian(model, loss_fn, x, y):
    def losses(weights):
        return vmap(loss_fn)(functional_call(model, weights, x).unsqueeze(1), y.unsqueeze(1))

    return {name: rows.detach() for name, rows in jacrev(losses)(trained_in(model)).items()}


@answers.right("per_sample_gradients")
def filters_afterwards(model, loss_fn, x, y):
    def loss_of(sample, target, weights):
        return loss_fn(functional_call(model, (weights, dict(model.named_buffers())), sample), target)

    with torch.no_grad():
        found = vmap(grad(loss_of, argnums=2), (0, 0, None))(x[:, None], y[:, None], dict(model.named_parameters()))
    return {name: found[name] for name in trained_in(model)}


def with_func(model, loss_fn, x, y, weights):
    return vmap(grad(lambda w, a, b: loss_fn(functional_call(model, w, a), b)), (None, 0, 0))(weights, x, y)


@answers.wrong("per_sample_gradients", "ran-again")
def takes_64_samples_at_a_time(model, loss_fn, x, y):
    parts = [filters_afterwards(model, loss_fn, a, b) for a, b in zip(x.split(64), y.split(64), strict=True)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@answers.wrong("per_sample_gradients", "not-detached")
def passes_the_parameters_themselves(model, loss_fn, x, y):
    return with_func(model, loss_fn, x[:, None], y[:, None], trained_in(model))


@answers.wrong("per_sample_gradients", "sample-has-no-batch-axis")
def passes_bare_samples(model, loss_fn, x, y):
    return with_func(model, loss_fn, x, y, {name: weight.detach() for name, weight in trained_in(model).items()})


@answers.wrong("per_sample_gradients", "gradients-of-untrained-tensors")
def includes_the_frozen(model, loss_fn, x, y):
    return with_func(model, loss_fn, x[:, None], y[:, None], {n: p.detach() for n, p in model.named_parameters()})


@answers.wrong("per_sample_gradients", "ran-again")
def loops(model, loss_fn, x, y):
    rows = [takes_a_jacobian(model, loss_fn, a, b) for a, b in zip(x.split(1), y.split(1), strict=True)]
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
