"""Answers to 01_zero_grad whose verdict is known. They were written to test the checks."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from autograder.proving import Answers

answers = Answers()
FORWARD = "The forward pass neither reads nor writes `.grad`."


# train_step


@answers.right("train_step")
def clears_after_the_step(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@answers.right("train_step")
def clears_between_forward_and_backward(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    model.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
    return float(loss)  # This warns, which must cost nothing.


@answers.right("train_step")
def steps_with_a_closure(model, optimizer, loss_fn, x, y):
    def closure():
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure).item()


@answers.right("train_step")
def assigns_the_gradients(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient
    optimizer.step()
    return loss.item()


@answers.wrong("train_step", "stale-gradients")
def never_clears(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


@answers.wrong("train_step", "cleared-before-step")
def clears_in_the_gap(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()
    return loss.item()


@answers.wrong("train_step", "no-step")
def forgets_the_parentheses(model, optimizer, loss_fn, x, y):
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step
    return loss.item()


@answers.wrong("train_step", "no-backward")
def steps_before_backward(model, optimizer, loss_fn, x, y):
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    optimizer.step()
    loss.backward()
    return loss.item()


@answers.wrong("train_step", "loss-is-tensor")
def returns_a_tensor(model, optimizer, loss_fn, x, y):
    return torch.tensor(clears_after_the_step(model, optimizer, loss_fn, x, y))


@answers.wrong("train_step", "loss-after-update")
def returns_the_new_loss(model, optimizer, loss_fn, x, y):
    clears_after_the_step(model, optimizer, loss_fn, x, y)
    return loss_fn(model(x), y).item()


@answers.wrong("train_step", "update-doubled")
def steps_twice(model, optimizer, loss_fn, x, y):
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.step()
    return loss.item()


@answers.wrong("train_step", "not-python-numbers")
def returns_the_method(model, optimizer, loss_fn, x, y):
    return torch.tensor(clears_after_the_step(model, optimizer, loss_fn, x, y)).item


@answers.wrong("train_step", "optimizer-not-used")
def makes_its_own_optimizer(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(model, torch.optim.SGD(model.parameters(), lr=0.25), loss_fn, x, y)


@answers.wrong("train_step", "loss-fn-not-used")
def ignores_the_loss_function(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(model, optimizer, F.mse_loss, x, y)


@answers.right("train_step")
def switches_to_training_mode_and_runs_twice(model, optimizer, loss_fn, x, y):
    model.train()
    with torch.no_grad():
        before = loss_fn(model(x), y).item()
    clears_after_the_step(model, optimizer, loss_fn, x, y)
    return before


@answers.wrong("train_step", "output-altered")
def squeezes_the_output(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(lambda x: model(x).squeeze(), optimizer, loss_fn, x, y)


@answers.wrong("train_step", "ran-in-other-mode")
def trains_in_evaluation_mode(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(model.eval(), optimizer, loss_fn, x, y)


@answers.wrong("train_step", "target-altered")
def casts_the_target(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(model, optimizer, loss_fn, x, y.float())


@answers.wrong("train_step", "input-altered")
def flattens_the_input(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(model, optimizer, loss_fn, x.flatten(1), y)


@answers.wrong("train_step", "loss-rescaled")
def returns_the_running_loss(model, optimizer, loss_fn, x, y):
    return clears_after_the_step(model, optimizer, loss_fn, x, y) * len(x)


@answers.wrong("train_step", "results-rounded")
def rounds_the_loss(model, optimizer, loss_fn, x, y):
    return round(clears_after_the_step(model, optimizer, loss_fn, x, y), 4)


@answers.wrong("train_step", "not-python-numbers")
def returns_a_numpy_number(model, optimizer, loss_fn, x, y):
    return torch.tensor(clears_after_the_step(model, optimizer, loss_fn, x, y)).numpy()[()]


answers.equivalent("train_step", "swap optimizer.zero_grad() <-> loss =", reason=FORWARD)


# clear_gradients


@answers.right("clear_gradients")
def skips_none_first(parameters, set_to_none=True):
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if set_to_none:
            del parameter.grad
        else:
            parameter.grad.data.fill_(0)


@answers.right("clear_gradients")
def assigns_to_a_slice(parameters, set_to_none=True):
    for parameter in [p for p in parameters if p.grad is not None]:
        parameter.grad[...] = 0
        if set_to_none:
            parameter.grad = None


def _clearing(fill):
    def clear(parameters, set_to_none=True):
        for parameter in parameters:
            if set_to_none:
                parameter.grad = None
            else:
                fill(parameter)

    clear.__name__ = fill.__name__
    return clear


@answers.wrong("clear_gradients", "gradient-is-none")
@_clearing
def assumes_a_gradient(parameter):
    parameter.grad.zero_()


@answers.wrong("clear_gradients", "tensor-as-condition")
@_clearing
def tests_the_tensor(parameter):
    if parameter.grad:
        parameter.grad.zero_()


@answers.wrong("clear_gradients", "nan-survives")
@_clearing
def multiplies_by_zero(parameter):
    if parameter.grad is not None:
        parameter.grad *= 0


@answers.wrong("clear_gradients", "gradient-replaced")
@_clearing
def makes_new_zeros(parameter):
    if parameter.grad is not None:
        parameter.grad = torch.zeros_like(parameter)


@answers.wrong("clear_gradients", "gradient-replaced")
@_clearing
def swaps_the_memory(parameter):
    if parameter.grad is not None:
        parameter.grad.data = torch.zeros_like(parameter)


@answers.wrong("clear_gradients", "scalar-sliced")
@_clearing
def assumes_a_dimension(parameter):
    if parameter.grad is not None:
        parameter.grad[:] = 0


@answers.wrong("clear_gradients", "frozen-skipped")
def clears_only_trainable_parameters(parameters, set_to_none=True):
    skips_none_first([p for p in parameters if p.requires_grad], set_to_none)


@answers.wrong("clear_gradients", "weights-changed")
@_clearing
def zeroes_the_weights(parameter):
    parameter.data.zero_()


@answers.wrong("clear_gradients", "none-not-zeros")
@_clearing
def ignores_the_flag(parameter):
    parameter.grad = None


@answers.wrong("clear_gradients", "zeros-not-none")
def always_writes_zeros(parameters, set_to_none=True):
    skips_none_first(parameters, set_to_none=False)


@answers.wrong("clear_gradients", "zero-grad-called")
def borrows_an_optimizer(parameters, set_to_none=True):
    torch.optim.SGD(parameters).zero_grad(set_to_none)


@answers.wrong("clear_gradients", "needs-a-list")
def loops_twice(parameters, set_to_none=True):
    if any(parameter.grad is not None for parameter in parameters):
        skips_none_first(parameters, set_to_none)


@answers.wrong("clear_gradients", "clearing-stops-early")
def stops_at_the_first_none(parameters, set_to_none=True):
    for parameter in parameters:
        if parameter.grad is None:
            return
        skips_none_first([parameter], set_to_none)


@answers.wrong("clear_gradients", "nothing-cleared")
@_clearing
def names_the_method(parameter):
    if parameter.grad is not None:
        parameter.grad.zero_


@answers.wrong("clear_gradients", "zeros-not-none")
def skips_gradients_of_zero(parameters, set_to_none=True):
    skips_none_first([p for p in parameters if p.grad is not None and p.grad.any()], set_to_none)


# freeze_mid_run


@answers.right("freeze_mid_run")
def uses_the_module_methods(layer):
    layer.requires_grad_(False)
    layer.zero_grad()


@answers.right("freeze_mid_run")
def clears_first_and_switches_mode(layer):
    layer.eval()
    for _, parameter in layer.named_parameters():
        parameter.grad = None
        parameter.requires_grad_(False)


@answers.wrong("freeze_mid_run", "old-gradient-kept")
def only_sets_the_flag(layer):
    layer.requires_grad_(False)


@answers.wrong("freeze_mid_run", "old-gradient-kept")
def skips_what_looks_frozen(layer):
    for parameter in layer.parameters():
        if parameter.requires_grad:
            parameter.requires_grad = False
            parameter.grad = None


@answers.wrong("freeze_mid_run", "zeros-not-none")
def leaves_zeros(layer):
    layer.requires_grad_(False)
    layer.zero_grad(set_to_none=False)


@answers.wrong("freeze_mid_run", "still-requires-grad")
def sets_the_flag_on_the_module(layer):
    layer.requires_grad = False
    layer.zero_grad()


@answers.wrong("freeze_mid_run", "still-requires-grad")
def misses_nested_modules(layer):
    layer.zero_grad()
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad = False


@answers.wrong("freeze_mid_run", "still-requires-grad")
def knows_only_weight_and_bias(layer):
    for name, parameter in layer.named_parameters():
        if name.endswith(("weight", "bias")):
            parameter.requires_grad_(False).grad = None


@answers.wrong("freeze_mid_run", "zeros-not-none")
def keeps_gradients_of_zero(layer):
    for parameter in layer.requires_grad_(False).parameters():
        if parameter.grad is not None and parameter.grad.any():
            parameter.grad = None


@answers.wrong("freeze_mid_run", "parameter-replaced")
def wraps_the_data_again(layer):
    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.data, requires_grad=False))


answers.equivalent("freeze_mid_run", "swap parameter.requires_grad", reason="The two attributes are independent.")


# step_two_models


def _autoencoder_step(clear, encoder, decoder, scale, optimizer, x):
    for name in clear:
        if name == "scale":
            scale.grad = None
        else:
            {"encoder": encoder, "decoder": decoder}[name].zero_grad()
    loss = (scale * decoder(encoder(x)) - x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


answers.right("step_two_models")(partial(_autoencoder_step, ["encoder", "decoder", "scale"]))


@answers.right("step_two_models")
def clears_the_optimizer_last(encoder, decoder, scale, optimizer, x):
    loss = _autoencoder_step([], encoder, decoder, scale, optimizer, x)
    optimizer.zero_grad()
    return loss


@answers.wrong("step_two_models", "tensor-as-module")
def clears_the_scale_like_a_module(encoder, decoder, scale, optimizer, x):
    scale.zero_grad()
    return _autoencoder_step(["encoder", "decoder"], encoder, decoder, scale, optimizer, x)


@answers.wrong("step_two_models", "loss-after-update")
def measures_again(encoder, decoder, scale, optimizer, x):
    clears_the_optimizer_last(encoder, decoder, scale, optimizer, x)
    return F.mse_loss(scale * decoder(encoder(x)), x).item()


answers.equivalent("step_two_models", "swap optimizer.zero_grad() <-> loss =", reason=FORWARD)
answers.equivalent("step_two_models", "F.mse_loss(x, scale", reason="The squared error is symmetric.")


# step_two_optimizers


@answers.right("step_two_optimizers")
def clears_at_the_start_of_each_group(model, fast, slow, loss_fn, batches, every):
    for i, (x, y) in enumerate(batches):
        fast.zero_grad()
        if i % every == 0:
            slow.zero_grad()
        loss_fn(model(x), y).backward()
        if i % every == every - 1:
            slow.step()
        fast.step()


@answers.right("step_two_optimizers")
def loops_over_groups(model, fast, slow, loss_fn, batches, every):
    for start in range(0, len(batches), every):
        model.zero_grad()
        for x, y in batches[start : start + every]:
            loss = loss_fn(model(x), y)
            fast.zero_grad(set_to_none=False)
            loss.backward()
            fast.step()
        if start + every <= len(batches):
            slow.step()


def _two_rates(model, fast, slow, loss_fn, batches, every, due=lambda count, every, total: count % every == 0):
    for count, (x, y) in enumerate(batches, start=1):
        fast.zero_grad()
        loss_fn(model(x), y).backward()
        fast.step()
        if due(count, every, len(batches)):
            slow.step()
            slow.zero_grad()


for _mistake, _due in {
    "steps-too-early": lambda count, every, total: (count - 1) % every == 0,
    "leftovers-stepped": lambda count, every, total: count % every == 0 or count == total,
    "steps-mistimed": lambda count, every, total: count % every == 0 and count > 1,
    "steps-every-batch": lambda count, every, total: True,
}.items():
    answers.wrong("step_two_optimizers", _mistake)(partial(_two_rates, due=_due))


@answers.wrong("step_two_optimizers", "ran-again")
def runs_each_batch_twice(model, fast, slow, loss_fn, batches, every):
    for x, _ in batches:
        model(x)
    _two_rates(model, fast, slow, loss_fn, batches, every)


@answers.wrong("step_two_optimizers", "loss-fn-not-used")
def two_rates_with_a_fixed_loss(model, fast, slow, loss_fn, batches, every):
    _two_rates(model, fast, slow, F.mse_loss, batches, every)


answers.equivalent(
    "step_two_optimizers", "swap fast.zero_grad() <-> if", reason="The optimizers hold different parameters."
)


# accumulate


@answers.right("accumulate")
def divides_the_gradients_at_the_end(model, loss_fn, micro_batches):
    model.zero_grad(set_to_none=False)
    total = samples = 0
    for x, y in micro_batches:
        loss = loss_fn(model(x), y) * x.shape[0]
        loss.backward()
        total, samples = total + loss.item(), samples + x.shape[0]
    for parameter in model.parameters():
        parameter.grad /= samples
    return total / samples


@answers.right("accumulate")
def passes_the_weight_to_backward(model, loss_fn, micro_batches):
    model.zero_grad()
    sizes = torch.tensor([len(y) for _, y in micro_batches])
    total = 0.0
    for share, (x, y) in zip(sizes / sizes.sum(), micro_batches, strict=True):
        loss = loss_fn(model(x), y)
        loss.backward(share.to(loss))
        total += share.item() * loss.item()
    return total


def _accumulating(model, loss_fn, micro_batches, weight="share", clear="once", **options):
    if clear == "once":
        model.zero_grad()
    samples, total = sum(len(x) for x, _ in micro_batches), 0.0
    for x, y in micro_batches:
        if clear == "each":
            model.zero_grad()
        factors = {
            "share": len(x) / samples,
            "equal": 1 / len(micro_batches),
            "one": 1,
            "size": len(x),
            "per sample": 1 / samples,
        }
        loss = loss_fn(model(x), y) * factors[weight]
        loss.backward(**options)
        total += loss.item()
    if clear == "last":
        model.zero_grad()
    return total


answers.wrong("accumulate", "only-last-counts")(partial(_accumulating, clear="each"))
answers.wrong("accumulate", "not-cleared-first")(partial(_accumulating, clear="never"))
answers.wrong("accumulate", "not-averaged")(partial(_accumulating, weight="one"))
answers.wrong("accumulate", "mean-of-means")(partial(_accumulating, weight="equal"))
answers.wrong("accumulate", "sum-over-samples")(partial(_accumulating, weight="size"))
answers.wrong("accumulate", "divided-twice")(partial(_accumulating, weight="per sample"))
answers.wrong("accumulate", "graph-retained")(partial(_accumulating, retain_graph=True))
answers.wrong("accumulate", "no-gradient-left")(partial(_accumulating, clear="last"))


@answers.wrong("accumulate", "only-first-counts")
def returns_inside_the_loop(model, loss_fn, micro_batches):
    model.zero_grad()
    for x, y in micro_batches:
        loss = loss_fn(model(x), y) * len(x) / sum(len(x) for x, _ in micro_batches)
        loss.backward()
        return loss.item()


@answers.wrong("accumulate", "loss-divided-again")
def averages_the_weighted_losses(model, loss_fn, micro_batches):
    return _accumulating(model, loss_fn, micro_batches) / len(micro_batches)


@answers.wrong("accumulate", "loss-mean-of-means")
def weights_only_the_gradient(model, loss_fn, micro_batches):
    _accumulating(model, loss_fn, micro_batches)
    with torch.no_grad():
        return sum(loss_fn(model(x), y).item() for x, y in micro_batches) / len(micro_batches)


@answers.wrong("accumulate", "loss-fn-not-used")
def accumulates_a_fixed_loss(model, loss_fn, micro_batches):
    return _accumulating(model, F.mse_loss, micro_batches)


@answers.wrong("accumulate", "loss-arguments-swapped")
def passes_the_target_first(model, loss_fn, micro_batches):
    return _accumulating(model, lambda output, y: loss_fn(y, output), micro_batches)


@answers.wrong("accumulate", "all-at-once")
def one_backward_for_all(model, loss_fn, micro_batches):
    model.zero_grad()
    loss = sum(loss_fn(model(x), y) * len(x) for x, y in micro_batches) / sum(len(x) for x, _ in micro_batches)
    loss.backward()
    return loss.item()


@answers.wrong("accumulate", "all-at-once")
def joins_the_micro_batches(model, loss_fn, micro_batches):
    x, y = (torch.cat(column) for column in zip(*micro_batches, strict=True))
    return _accumulating(model, loss_fn, [(x, y)])


@answers.wrong("accumulate", "gradient-is-none")
def divides_gradients_that_are_none(model, loss_fn, micro_batches):
    model.zero_grad()
    return divides_the_gradients_at_the_end(model, loss_fn, micro_batches)


@answers.wrong("accumulate", "ran-in-other-mode")
def accumulates_in_evaluation_mode(model, loss_fn, micro_batches):
    return _accumulating(model.eval(), loss_fn, micro_batches)


@answers.wrong("accumulate", "loss-fn-options")
def asks_for_a_sum(model, loss_fn, micro_batches):
    return _accumulating(model, partial(loss_fn, reduction="sum"), micro_batches, weight="per sample")


answers.equivalent("accumulate", "swap model.zero_grad() <-> samples", reason="Counting does not touch `.grad`.")
answers.equivalent("accumulate", "swap loss.backward() <-> total", reason="`backward()` leaves the loss as it is.")


# train_epoch


def _epoch(model, optimizer, loss_fn, batches, window, max_norm, first=1, flush=True):
    for i, (x, y) in enumerate(batches):
        size = min(window, len(batches) - i // window * window)
        (loss_fn(model(x), y) / size).backward()
        if (i + first) % window == 0 or (flush and i + 1 == len(batches)):
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()


answers.right("train_epoch")(_epoch)
answers.wrong("train_epoch", "steps-too-early")(partial(_epoch, first=0))
answers.wrong("train_epoch", "last-window-lost")(partial(_epoch, flush=False))


@answers.wrong("train_epoch", "batches-joined")
def joins_each_group(model, optimizer, loss_fn, batches, window, max_norm):
    for start in range(0, len(batches), window):
        x, y = (torch.cat(column) for column in zip(*batches[start : start + window], strict=True))
        _epoch(model, optimizer, loss_fn, [(x, y)], 1, max_norm)


@answers.wrong("train_epoch", "input-changed")
def uses_up_the_list(model, optimizer, loss_fn, batches, window, max_norm):
    while batches:
        _epoch(model, optimizer, loss_fn, batches[:window], window, max_norm)
        del batches[:window]


@answers.wrong("train_epoch", "loss-fn-not-used")
def epoch_with_a_fixed_loss(model, optimizer, loss_fn, batches, window, max_norm):
    _epoch(model, optimizer, F.mse_loss, batches, window, max_norm)


@answers.wrong("train_epoch", "steps-every-batch")
def steps_after_every_batch(model, optimizer, loss_fn, batches, window, max_norm):
    _epoch(model, optimizer, loss_fn, batches, 1, max_norm)


@answers.right("train_epoch")
def accumulates_and_clips_by_hand(model, optimizer, loss_fn, batches, window, max_norm):
    while batches:
        _accumulating(model, loss_fn, batches[:window])
        norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= (max_norm / norm).clamp(max=1)
        optimizer.step()
        batches = batches[window:]


# gan_step


def _d_loss(discriminator, real, fake):
    return F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake)).mean()


def _update(optimizer, loss, clear="before", **options):
    if clear == "before":
        optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()
    if clear == "after":
        optimizer.zero_grad()


@answers.right("gan_step")
def does_not_detach_and_generates_again(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    _update(d_optimizer, _d_loss(discriminator, real, generator(noise)))
    _update(g_optimizer, F.softplus(-discriminator(generator(noise))).mean())


@answers.right("gan_step")
def freezes_the_discriminator(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    with torch.no_grad():
        fake = generator(noise)
    _update(d_optimizer, _d_loss(discriminator, real, fake), "after")
    discriminator.requires_grad_(False)
    _update(g_optimizer, F.softplus(-discriminator(generator(noise))).mean(), "after")
    discriminator.requires_grad_(True)


@answers.wrong("gan_step", "generator-cut-off")
def detaches_for_both(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    fake = generator(noise).detach()
    _update(d_optimizer, _d_loss(discriminator, real, fake))
    _update(g_optimizer, F.softplus(-discriminator(fake)).mean())


@answers.wrong("gan_step", "old-scores")
def scores_once(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    score = discriminator(generator(noise))
    _update(d_optimizer, F.softplus(-discriminator(real)).mean() + F.softplus(score).mean(), retain_graph=True)
    _update(g_optimizer, F.softplus(-score).mean())


@answers.wrong("gan_step", "old-scores")
def updates_the_generator_first(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    fake = generator(noise)
    _update(g_optimizer, F.softplus(-discriminator(fake)).mean())
    _update(d_optimizer, _d_loss(discriminator, real, fake.detach()))


@answers.wrong("gan_step", "graph-used-twice")
def shares_the_fakes(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    fake = generator(noise)
    _update(d_optimizer, _d_loss(discriminator, real, fake))
    _update(g_optimizer, F.softplus(-discriminator(fake)).mean())


@answers.wrong("gan_step", "no-graph")
def leaves_the_discriminator_frozen(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    freezes_the_discriminator(generator, discriminator, g_optimizer, d_optimizer, real, noise)
    discriminator.requires_grad_(False)


@answers.right("gan_step")
def uses_labels_and_two_backward_calls(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    def loss(samples, label):
        labels = torch.full((len(samples), 1), label, device=samples.device)
        return F.binary_cross_entropy_with_logits(discriminator(samples), labels)

    fake = generator(noise)
    discriminator.zero_grad()
    loss(real, 1.0).backward()
    _update(d_optimizer, loss(fake.detach(), 0.0), None)
    _update(g_optimizer, loss(fake, 1.0))


@answers.wrong("gan_step", "shapes-do-not-broadcast")
def takes_one_mean(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    fake = generator(noise)
    _update(d_optimizer, (F.softplus(-discriminator(real)) + F.softplus(discriminator(fake.detach()))).mean())
    _update(g_optimizer, F.softplus(-discriminator(fake)).mean())


@answers.wrong("gan_step", "batches-joined")
def scores_real_and_fake_together(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    fake = generator(noise)
    scores = discriminator(torch.cat([real, fake.detach()]))
    _update(d_optimizer, F.softplus(-scores[: len(real)]).mean() + F.softplus(scores[len(real) :]).mean())
    _update(g_optimizer, F.softplus(-discriminator(fake)).mean())


@answers.wrong("gan_step", "extra-steps")
def steps_for_each_term(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    fake = generator(noise)
    _update(d_optimizer, F.softplus(-discriminator(real)).mean())
    _update(d_optimizer, F.softplus(discriminator(fake.detach())).mean())
    _update(g_optimizer, F.softplus(-discriminator(fake)).mean())


@answers.wrong("gan_step", "input-altered")
def draws_its_own_noise(generator, discriminator, g_optimizer, d_optimizer, real, noise):
    freezes_the_discriminator(generator, discriminator, g_optimizer, d_optimizer, real, torch.randn_like(noise))


answers.equivalent(
    "gan_step",
    "swap fake = generator(noise) <-> d_optimizer.zero_grad()",
    "swap d_optimizer.zero_grad() <-> d_loss =",
    "swap g_optimizer.zero_grad() <-> g_loss =",
    reason=FORWARD,
)
answers.equivalent(
    "gan_step", "swap d_optimizer.step() <-> g_optimizer.zero_grad()", reason="They touch different parameters."
)
