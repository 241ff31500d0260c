"""Answers to 12_language_model whose verdict is known. They were written to test the checks."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from autograder.proving import Answers

answers = Answers()
APART = "Neither line reads what the other writes."


def states_of(output):
    return output if torch.is_tensor(output) else output[0]


def like(output, states):
    return states if torch.is_tensor(output) else (states, *output[1:])


# score_continuations


@answers.right("score_continuations")
def moves_the_padding_to_the_right(model, ids, mask, prompt_lengths):
    ids = ids.gather(1, mask.argsort(dim=1, descending=True, stable=True))
    log_probs = model(ids).logits.log_softmax(-1)
    spans = [torch.arange(start, stop) for start, stop in zip(prompt_lengths, mask.sum(1), strict=True)]
    return torch.stack([log_probs[row, span - 1, ids[row, span]].sum() for row, span in enumerate(spans)])


@answers.right("score_continuations")
def uses_cross_entropy(model, ids, mask, prompt_lengths):
    seen = mask.cumsum(1)
    labels = ids.masked_fill((mask == 0) | (seen <= prompt_lengths[:, None]), -100)
    output = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1].bool(), position_ids=(seen - mask)[:, :-1])
    return -F.cross_entropy(output["logits"].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)


@answers.wrong("score_continuations", "graph-cut")
@torch.no_grad()
def scores_without_a_graph(model, ids, mask, prompt_lengths):
    return uses_cross_entropy(model, ids, mask, prompt_lengths)


@answers.wrong("score_continuations", "no-such-embedding")
def gives_padding_a_negative_position(model, ids, mask, prompt_lengths):
    return model(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1).logits


answers.equivalent("score_continuations", "-> mask & (", reason="`&` also works on a mask of 0 and 1.")


# preference_loss


@answers.right("preference_loss")
def compares_the_two_leads(chosen, rejected, old_chosen, old_rejected, beta):
    return F.softplus(beta * ((old_chosen - old_rejected).detach() - (chosen - rejected))).mean()


@answers.right("preference_loss")
def classifies_each_pair(chosen, rejected, old_chosen, old_rejected, beta):
    gains = torch.stack([chosen - old_chosen.data, rejected - old_rejected.data], dim=1)
    return F.cross_entropy(beta * gains, torch.zeros_like(chosen, dtype=torch.long))


@answers.wrong("preference_loss", "reference-scores-trained")
def trains_the_reference(chosen, rejected, old_chosen, old_rejected, beta):
    return F.softplus(beta * (old_chosen - old_rejected - chosen + rejected)).mean()


@answers.wrong("preference_loss", "values-right-gradient-wrong")
def has_a_corner_at_zero(chosen, rejected, old_chosen, old_rejected, beta):
    margin = beta * (chosen - rejected - (old_chosen - old_rejected).detach())
    return ((-margin).relu() + (-margin.abs()).exp().log1p()).mean()


# logit_lens


@answers.right("logit_lens")
@torch.inference_mode()
def reads_hidden_states(model, ids):
    output = model(ids, output_hidden_states=True)
    early = [model.lm_head(model.transformer.ln_f(states)) for states in output.hidden_states[1:-1]]
    return torch.stack([*early, output.logits])


@answers.right("logit_lens")
def calls_the_blocks(model, ids):
    inner, found = model.transformer, []
    x = inner.wte(ids) + inner.wpe(torch.arange(ids.shape[1], device=ids.device))
    for block in inner.h:
        x = states_of(block(x))
        found.append(model.lm_head(inner.ln_f(x)))
    return torch.stack(found).detach()


@answers.wrong("logit_lens", "hooks-left")
@torch.no_grad()
def lens_without_finally(model, ids):
    found = []
    handles = [block.register_forward_hook(lambda *a: found.append(states_of(a[2]))) for block in model.transformer.h]
    model(ids)
    for handle in handles:
        handle.remove()
    return model.lm_head(model.transformer.ln_f(torch.stack(found)))


# patch_activation


def swapping(position):
    def swap(module, args, output):
        source, target = states_of(output).chunk(2)
        target = target.clone()
        target[:, position] = source[:, position]
        return like(output, torch.cat([source, target]))

    return swap


@answers.right("patch_activation")
def runs_both_in_one_batch(model, source, target, block, position):
    with model.transformer.h[block].register_forward_hook(swapping(position)):
        return model(torch.cat([source, target])).logits[len(source) :]


@answers.right("patch_activation")
def one_hook_for_both_runs(model, source, target, block, position):
    kept = {}

    def hook(module, args, output):
        states = states_of(output).clone()
        states[:, position] = kept.setdefault("state", states[:, position].clone())
        return like(output, states)

    handle = model.transformer.h[block].register_forward_hook(hook)
    try:
        model.transformer(source)
        return model(target)[0]
    finally:
        handle.remove()


@answers.wrong("patch_activation", "hooks-left")
def patch_without_finally(model, source, target, block, position):
    handle = model.transformer.h[block].register_forward_hook(swapping(position))
    logits = model(torch.cat([source, target])).logits
    handle.remove()
    return logits[len(source) :]


answers.equivalent("patch_activation", "unwrap with torch.no_grad", reason="The result may require a gradient.")


# steer


def pushing(direction, last):
    def push(module, args, output):
        states = states_of(output)
        return like(output, torch.cat([states[:, :-last], states[:, -last:] + direction], dim=1))

    return push


@answers.right("steer")
def a_new_hook_for_each_pass(model, prompt, block, direction, count):
    new = []
    for step in range(count):
        with model.transformer.h[block].register_forward_hook(pushing(direction, step + 1)):
            new.append(model(torch.cat([prompt, *new], dim=1), use_cache=False).logits[:, -1:].softmax(-1).argmax(-1))
    return torch.cat(new, dim=1)


@answers.right("steer")
def steers_the_next_input(model, prompt, block, direction, count):
    def push(module, args):
        is_steered = torch.arange(args[0].shape[1], device=prompt.device) >= prompt.shape[1] - 1
        return (args[0] + is_steered[:, None] * direction, *args[1:])

    ids = prompt
    with [*model.transformer.h, model.transformer.ln_f][block + 1].register_forward_pre_hook(push):
        for _ in range(count):
            ids = torch.hstack([ids, model(ids, logits_to_keep=1).logits.argmax(-1)])
    return ids[:, -count:]


@answers.wrong("steer", "hooks-left")
def steer_without_finally(model, prompt, block, direction, count):
    for step in range(count):
        handle = model.transformer.h[block].register_forward_hook(pushing(direction, step + 1))
        prompt = torch.hstack([prompt, model(prompt).logits[:, -1:].argmax(-1)])
        handle.remove()
    return prompt[:, -count:]


# add_lora


class Adapter(nn.Module):
    def __init__(self, base, rank, alpha, fill):
        super().__init__()
        is_linear = isinstance(base, nn.Linear)
        inputs, outputs = (base.in_features, base.out_features) if is_linear else (base.nx, base.nf)
        self.base, self.scale = base, alpha / rank
        self.A = nn.Parameter(fill(torch.empty(rank, inputs)).to(base.weight))
        self.B = nn.Parameter(torch.zeros(outputs, rank, dtype=base.weight.dtype, device=base.weight.device))

    def forward(self, x):
        return F.linear(x, self.scale * self.B @ self.A) + self.base(x)


@answers.right("add_lora")
def starts_like_a_linear_layer(model, names, rank, alpha):
    for parameter in model.parameters():
        parameter.requires_grad = False
    for name in names:
        parent, _, child = name.rpartition(".")
        adapter = Adapter(model.get_submodule(name), rank, alpha, lambda a: nn.init.kaiming_uniform_(a, a=5**0.5))
        setattr(model.get_submodule(parent), child, adapter)


@answers.right("add_lora")
def freezes_last(model, names, rank, alpha):
    for name in names:
        model.set_submodule(name, Adapter(model.get_submodule(name), rank, alpha, nn.init.kaiming_normal_))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith((".A", ".B")))


answers.equivalent("add_lora", "swap outputs, inputs", "swap self.base", "swap self.A", reason=APART)


# merge_lora


@answers.right("merge_lora")
@torch.no_grad()
def writes_into_a_copy(model, names):
    for name in reversed(names):
        adapter = model.get_submodule(name)
        adapter.base.weight = nn.Parameter(adapter.base.weight.clone(), requires_grad=False)
        weight = adapter.base.weight if isinstance(adapter.base, nn.Linear) else adapter.base.weight.T
        weight.addmm_(adapter.B, adapter.A, alpha=adapter.scale)
        model.set_submodule(name, adapter.base)


@answers.right("merge_lora")
def ends_every_tie_first(model, names):
    for module in model.modules():
        if hasattr(module, "weight"):
            module.weight = nn.Parameter(module.weight.clone(), requires_grad=False)
    for name in names:
        adapter = model.get_submodule(name)
        order = "oi" if isinstance(adapter.base, nn.Linear) else "io"
        adapter.base.weight.data += adapter.scale * torch.einsum(f"or,ri->{order}", adapter.B.data, adapter.A.data)
        model.set_submodule(name, adapter.base)


@answers.wrong("merge_lora", "merge-changes-tied-weight")
def unties_only_the_head(model, names):
    model.transformer.wte.weight = nn.Parameter(model.transformer.wte.weight.clone(), requires_grad=False)
    for name in names:
        adapter = model.get_submodule(name)
        change = (adapter.scale * adapter.B @ adapter.A).detach()
        adapter.base.weight += change if isinstance(adapter.base, nn.Linear) else change.T
        model.set_submodule(name, adapter.base)


answers.equivalent("merge_lora", "swap base.weight", reason=APART)


# adamw_groups


@answers.wrong("merge_lora", "precision-lost")
def merges_through_float32(model, names):
    for name in names:
        adapter = model.get_submodule(name)
        base, change = adapter.base, adapter.scale * (adapter.B @ adapter.A)
        merged = (base.weight + (change if isinstance(base, nn.Linear) else change.T)).float()
        base.weight = nn.Parameter(merged.to(base.weight.dtype), requires_grad=False)
        model.set_submodule(name, base)


@answers.wrong("merge_lora", "parameter-dtype-changed")
def merges_in_float32(model, names):
    for name in names:
        adapter = model.get_submodule(name)
        wide = torch.promote_types(adapter.A.dtype, torch.float32)
        change = adapter.scale * (adapter.B.to(wide) @ adapter.A.to(wide))
        change = change if isinstance(adapter.base, nn.Linear) else change.T
        adapter.base.weight = nn.Parameter(adapter.base.weight + change, requires_grad=False)
        model.set_submodule(name, adapter.base)


@answers.right("adamw_groups")
def one_group_for_each_parameter(model, decay):
    trained = filter(lambda p: p.requires_grad, model.parameters())
    return [{"params": p, "weight_decay": decay * (p.ndim == 2)} for p in trained]


@answers.right("adamw_groups")
def asks_for_the_class(model, decay):
    norms = {p for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()}
    groups = {True: [], False: []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[parameter in norms or name.split(".")[-1] == "bias"].append(parameter)
    return [{"params": held, "weight_decay": 0 if is_spared else decay} for is_spared, held in groups.items()]


@answers.wrong("adamw_groups", None)
def gives_names_beside_an_empty_group(model, decay):
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return [{"params": [one for one in trained if one[1].dim() == n], "weight_decay": decay * (n - 1)} for n in (1, 2)]


@answers.wrong("adamw_groups", "norm-decays")
def knows_the_names_of_gpt2(model, decay):
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return [{"params": [p], "weight_decay": 0 if "bias" in name or "ln_" in name else decay} for name, p in trained]


# fine_tune


@answers.right("fine_tune")
def uses_the_models_loss(model, optimizer, groups, path):
    trained, losses = [p for group in optimizer.param_groups for p in group["params"]], [None] * len(groups)
    if path.is_file():
        values, state, losses, random_state = torch.load(path)
        for parameter, value in zip(trained, values, strict=True):
            parameter.data.copy_(value)
        optimizer.load_state_dict(state)
        torch.set_rng_state(random_state)
    for number, group in enumerate(groups):
        if losses[number] is not None:
            continue
        counts = [int((labels[:, 1:] >= 0).sum()) for _, labels in group]
        means = [model.train()(ids, labels=labels).loss for ids, labels in group]
        loss = sum(mean * count for mean, count in zip(means, counts, strict=True) if count) / sum(counts)
        loss.backward()
        losses[number] = math.nan
        if nn.utils.get_total_norm([p.grad for p in trained], math.inf).isfinite():
            optimizer.step()
            losses[number] = loss.item()
        model.zero_grad()
        unfinished = path.with_suffix(".part")
        torch.save(([p.data for p in trained], optimizer.state_dict(), losses, torch.get_rng_state()), unfinished)
        unfinished.replace(path)
    return losses


@answers.right("fine_tune")
def divides_the_gradients_last(model, optimizer, groups, path):
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    saved = torch.load(path, map_location="cpu") if path.exists() else {"losses": []}
    if saved["losses"]:
        optimizer.load_state_dict(saved["optimizer"])
        model.load_state_dict(model.state_dict() | saved["model"])
    model.train()
    while len(saved["losses"]) < len(groups):
        total, count = 0.0, 0
        for ids, labels in groups[len(saved["losses"])]:
            loss = model(ids, labels=labels, num_items_in_batch=1).loss
            loss.backward()
            total, count = total + loss.item(), count + labels[:, 1:].ne(-100).sum().item()
        is_finite = [model.get_parameter(name).grad.div_(count).isfinite().all() for name in names]
        if all(is_finite):
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        saved["losses"].append(total / count if all(is_finite) else float("nan"))
        state = {name: value for name, value in model.state_dict().items() if name in names}
        torch.save(saved | {"model": state, "optimizer": optimizer.state_dict()}, str(path))
    return saved["losses"]


@answers.wrong("fine_tune", "input-changed")
def empties_the_list(model, optimizer, groups, path):
    return uses_the_models_loss(model, optimizer, [groups.pop(0) for _ in range(len(groups))], path)


answers.equivalent(
    "fine_tune",
    "swap if path.exists()",
    "swap model.load_state_dict",
    "swap optimizer.zero_grad()",
    "swap loss.backward()",
    "swap if is_finite:",
    reason=APART,
)


# teach_answers


def train_with(loss_of, model, optimizer, batches, held_out):
    history = []
    for pairs in batches:
        model.train()
        loss_of(pairs).backward()
        optimizer.step()
        model.zero_grad()
        model.eval()
        history.append(loss_of(held_out).item())
    return history


@answers.repair("teach_answers")
@answers.right("teach_answers")
def takes_one_pair_at_a_time(model, optimizer, batches, held_out, end):
    def loss_of(pairs):
        logits = [model(torch.tensor([q + a], device=model.device)).logits[0, len(q) - 1 :] for q, a in pairs]
        wanted = torch.tensor([token for _, a in pairs for token in [*a, end]], device=model.device)
        return F.cross_entropy(torch.cat(logits), wanted)

    return train_with(loss_of, model, optimizer, batches, held_out)


@answers.right("teach_answers")
def pads_on_the_left_and_shifts_by_hand(model, optimizer, batches, held_out, end):
    def loss_of(pairs):
        def padded(rows, value):
            rows = [torch.tensor(row, device=model.device) for row in rows]
            return nn.utils.rnn.pad_sequence(rows, True, value, padding_side="left")

        ids, labels = padded([q + a for q, a in pairs], -1), [[-100] * (len(q) - 1) + a + [end] for q, a in pairs]
        mask = (ids >= 0).long()
        logits = model(ids * mask, attention_mask=mask, position_ids=mask.cumsum(1) - mask).logits
        return F.cross_entropy(logits.transpose(1, 2), padded(labels, -100))

    return train_with(loss_of, model, optimizer, batches, held_out)


answers.equivalent("teach_answers", "swap labels[row", "swap model.train()", "swap optimizer.step()", reason=APART)
answers.equivalent("teach_answers", "(texts, batch_first=True)", reason="Nothing reads the padding on the right.")
answers.equivalent("teach_answers", "unwrap with torch.no_grad", reason="It only saves memory.")
