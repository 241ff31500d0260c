"""Answers to 04_gather whose verdict is known. They were written to test the checks."""

import torch
import torch.nn.functional as F

from autograder.proving import Answers

answers = Answers()


def count_to(a):
    """0, 1, ... for each cell on the diagonal of the last two axes."""
    return torch.arange(min(a.shape[-2:]), device=a.device)


def right(exercise, **functions):
    for label, function in functions.items():
        function.__name__ = label
        answers.right(exercise)(function)


def wrong(exercise, mistake, **functions):
    for label, function in functions.items():
        function.__name__ = label
        answers.wrong(exercise, mistake)(function)


# diagonal_2d

right(
    "diagonal_2d",
    along_the_rows=lambda a: torch.gather(a, 0, count_to(a)[None])[0],
    from_the_flat_matrix=lambda a: a.flatten().gather(0, count_to(a) * (a.shape[1] + 1)),
    one_row_at_a_time=lambda a: torch.cat([a[i].gather(0, torch.tensor([i]).to(a.device)) for i in count_to(a)]),
    with_take_along_dim=lambda a: a[: min(a.shape)].take_along_dim(count_to(a)[:, None], 1).view(-1),
    with_keywords=lambda a: torch.gather(input=a, dim=-1, index=count_to(a).int().view(-1, 1)).flatten(),
)
wrong(
    "diagonal_2d",
    "one-row-or-column",
    index_is_a_row=lambda a: a.gather(1, count_to(a)[None])[0],
    column_on_dim_zero=lambda a: a.gather(0, count_to(a)[:, None]),
)
wrong("diagonal_2d", "index-rank", flat_index=lambda a: a.gather(1, count_to(a)))
wrong("diagonal_2d", "index-dtype", float_index=lambda a: a.gather(1, count_to(a).to(a)[:, None])[:, 0])
wrong("diagonal_2d", "extra-axis", keeps_the_column=lambda a: a.gather(1, count_to(a)[:, None]))
wrong("diagonal_2d", "squeezed-too-much", bare_squeeze=lambda a: a.gather(1, count_to(a)[:, None]).squeeze())
wrong(
    "diagonal_2d",
    "index-out-of-range",
    counts_the_rows=lambda a: a.gather(1, torch.arange(len(a), device=a.device)[:, None])[:, 0],
)
wrong(
    "diagonal_2d",
    "index-too-long",
    counts_the_columns=lambda a: a.gather(1, torch.arange(a.shape[1], device=a.device)[:, None])[:, 0],
)
wrong(
    "diagonal_2d",
    "no-gather",
    built_in=lambda a: a.diagonal(),
    ignores_its_gather=lambda a: (a.gather(1, count_to(a)[:, None]), a.diagonal())[1],
)
wrong("diagonal_2d", "wrong-device", cpu_index=lambda a: a.gather(1, torch.arange(min(a.shape))[:, None])[:, 0])
wrong(
    "diagonal_2d", "flat-step-from-height", steps_by_height=lambda a: a.flatten().gather(0, count_to(a) * (len(a) + 1))
)
wrong("diagonal_2d", "other-diagonal", other_diagonal=lambda a: a.flip(1).gather(1, count_to(a)[:, None])[:, 0])
wrong("diagonal_2d", "picks-reduced", adds_them_up=lambda a: a.gather(1, count_to(a)[:, None]).sum())
wrong("diagonal_2d", "no-gather", gathers_afterwards=lambda a: a.diagonal().gather(0, count_to(a)))
wrong("diagonal_2d", "wrong-dtype", as_floats=lambda a: a.float().gather(1, count_to(a)[:, None])[:, 0])
wrong("diagonal_2d", "cannot-expand", expands_a_vector=lambda a: a.gather(1, count_to(a).expand_as(a.T).T)[:, 0])
wrong("diagonal_2d", None, reverses_them=lambda a: a.gather(1, count_to(a)[:, None])[:, 0].flip(0))


# diagonal_3d


def columns(a):
    return count_to(a).view(1, -1, 1).expand(len(a), -1, 1)


def diagonals(a):
    return a.gather(2, columns(a)).squeeze(2)


def flat_positions(a):
    return (count_to(a) * (a.shape[2] + 1)).repeat(len(a), 1)


right(
    "diagonal_3d",
    along_the_rows=lambda a: torch.gather(a, 1, count_to(a).repeat(len(a), 1, 1))[:, 0],
    from_flat_channels=lambda a: a.reshape(len(a), -1).gather(1, flat_positions(a)),
    one_channel_at_a_time=lambda a: torch.stack([m.gather(1, count_to(a)[:, None])[:, 0] for m in a]),
    with_take_along_dim=lambda a: a[:, : min(a.shape[1:])].take_along_dim(count_to(a).view(1, -1, 1), 2)[..., 0],
    with_vmap=lambda a: torch.vmap(lambda m: m.gather(1, count_to(a)[:, None]))(a)[..., 0],
    with_a_sparse_gradient=lambda a: a.gather(2, columns(a), sparse_grad=True).squeeze(2),
)


@answers.right("diagonal_3d")
def fills_a_new_tensor(a):
    result = a.new_empty(len(a), min(a.shape[1:]))
    for channel, matrix in enumerate(a):
        result[channel] = matrix.gather(0, torch.tensor([list(range(result.shape[1]))], device=a.device))[0]
    return result


@answers.wrong("diagonal_3d", "wrong-device")
def fills_a_cpu_tensor(a):
    result = torch.zeros(len(a), min(a.shape[1:]), dtype=a.dtype)
    result[:] = diagonals(a)
    return result


@answers.wrong("diagonal_3d", "input-changed")
def clears_its_input(a):
    result = diagonals(a)
    a.zero_()
    return result


wrong("diagonal_3d", "index-not-expanded", one_channel=lambda a: a.gather(2, count_to(a).view(1, -1, 1))[..., 0])
wrong(
    "diagonal_3d",
    "one-row-or-column",
    index_is_a_row=lambda a: a.gather(2, count_to(a).repeat(len(a), 1, 1))[:, 0],
    column_on_dim_one=lambda a: a.gather(1, columns(a))[..., 0],
)
wrong("diagonal_3d", "index-not-expanded", expands_the_result=lambda a: diagonals(a[:1]).expand(len(a), -1))
wrong("diagonal_3d", "flat-step-from-height", steps_by_height=lambda a: a.flatten(1).gather(1, flat_positions(a.mT)))
wrong("diagonal_3d", "extra-axis", keeps_the_column=lambda a: a.gather(2, columns(a)))
wrong("diagonal_3d", "squeezed-too-much", bare_squeeze=lambda a: a.gather(2, columns(a)).squeeze())
wrong("diagonal_3d", "view-needs-contiguous", views=lambda a: a.view(len(a), -1).gather(1, flat_positions(a)))
wrong("diagonal_3d", "wrong-dtype", returns_floats=lambda a: diagonals(a).float())
wrong("diagonal_3d", "graph-cut", detaches=lambda a: diagonals(a.detach()))
wrong("diagonal_3d", "no-gather", indexes=lambda a: a[:, count_to(a), count_to(a)])
wrong(
    "diagonal_3d",
    "wrong-device",
    cpu_index=lambda a: a.gather(2, columns(a).cpu())[..., 0],
    cpu_by_type=lambda a: a.gather(2, columns(a).type(torch.LongTensor))[..., 0],
)
wrong(
    "diagonal_3d",
    "index-out-of-range",
    assumes_square=lambda a: a.gather(2, torch.arange(a.shape[1], device=a.device).repeat(len(a), 1)[..., None])[
        ..., 0
    ],
)
wrong("diagonal_3d", "right-only-for-float32", detour_through_float=lambda a: diagonals(a.float()).to(a.dtype))
wrong("diagonal_3d", "diagonals-as-columns", transposes_the_result=lambda a: diagonals(a).T)
wrong("diagonal_3d", "diagonal-cut-short", counts_the_channels=lambda a: diagonals(a)[:, : min(a.shape)])
wrong(
    "diagonal_3d",
    "right-only-if-contiguous",
    steps_by_stride=lambda a: diagonals(a.as_strided(a.shape, (a[0].numel(), a.shape[2], 1))),
)
wrong("diagonal_3d", "right-only-for-one-channel", interleaves=lambda a: diagonals(a).T.reshape(len(a), -1))
wrong(
    "diagonal_3d",
    "dtype-not-supported",
    counts_in_its_dtype=lambda a: a.gather(
        2, torch.arange(min(a.shape[1:]), dtype=a.dtype, device=a.device).long().repeat(len(a), 1)[..., None]
    )[..., 0],
)
answers.equivalent("diagonal_3d", "min(width, height)", reason="The smaller of two sizes is the same in either order.")


# pick_labels


def validated(pick, too_low=0, too_high=0):
    """`pick` behind a range test, whose two ends can be moved."""

    def answer(scores, labels):
        if labels.min() < too_low or labels.max() >= scores.shape[1] + too_high:
            raise ValueError("a label is out of range")
        return pick(scores, labels)

    return answer


def picks(scores, labels):
    return scores.gather(1, labels[:, None])[:, 0]


right(
    "pick_labels",
    with_a_cpu_row_index=validated(lambda s, y: s[torch.arange(len(y)), y]),
    with_take_along_dim=validated(lambda s, y: s.take_along_dim(y[:, None], dim=1).flatten()),
    with_a_mask=validated(lambda s, y: s[F.one_hot(y, s.shape[1]).bool()]),
    with_nll_loss=validated(lambda s, y: -F.nll_loss(s, y, reduction="none")),
    with_a_loop=validated(lambda s, y: torch.stack([row[label] for row, label in zip(s, y, strict=True)])),
)
wrong("pick_labels", "other-scores-spoil", with_one_hot=validated(lambda s, y: (s * F.one_hot(y, s.shape[1])).sum(1)))
wrong("pick_labels", "all-pairs", slices_columns=validated(lambda s, y: s[:, y]))
wrong(
    "pick_labels",
    "row-zero-only",
    index_is_a_row=validated(lambda s, y: s.gather(1, y[None])),
    omits_dim=validated(lambda s, y: s.take_along_dim(y[:, None])),
)
wrong(
    "pick_labels",
    "wrong-dim",
    column_on_dim_zero=validated(lambda s, y: s.gather(0, y[:, None])[:, 0]),
    row_on_dim_zero=validated(lambda s, y: s.gather(0, y[None])[0]),
)
wrong(
    "pick_labels",
    "label-not-checked",
    leaves_it_to_gather=lambda s, y: picks(s, y),
    clamps=lambda s, y: picks(s, y.clamp(0, s.shape[1] - 1)),
    trusts_take_along_dim=lambda s, y: s.take_along_dim(y[:, None], dim=1)[:, 0],
    lets_negatives_wrap=validated(lambda s, y: s[range(len(y)), y], too_low=-999),
    off_by_one=validated(picks, too_high=1),
)
wrong("pick_labels", "extra-axis", keeps_the_column=validated(lambda s, y: s.gather(1, y[:, None])))
wrong("pick_labels", "squeezed-too-much", bare_squeeze=validated(lambda s, y: s.gather(1, y[:, None]).squeeze()))
wrong("pick_labels", "input-changed", in_place=validated(lambda s, y: s.gather(1, y.unsqueeze_(1))[:, 0]))
wrong("pick_labels", "graph-cut", through_a_list=validated(lambda s, y: s.new_tensor(picks(s, y).tolist())))
wrong("pick_labels", "wrong-device", cpu_identity=validated(lambda s, y: s[torch.eye(s.shape[1])[y].bool()]))
wrong(
    "pick_labels",
    "valid-label-refused",
    refuses_class_zero=validated(picks, too_low=1),
    refuses_the_last_class=validated(picks, too_high=-1),
    compares_with_the_rows=lambda s, y: validated(picks, too_high=len(s) - s.shape[1])(s, y),
)
wrong("pick_labels", "tensor-as-condition", no_any=lambda s, y: None if y < 0 else picks(s, y))
wrong("pick_labels", "largest-score", takes_the_largest=validated(lambda s, y: s.amax(1)))
wrong(
    "pick_labels",
    "view-needs-contiguous",
    flat_view=validated(lambda s, y: s.view(-1)[torch.arange(len(y), device=y.device) * s.size(1) + y]),
)
wrong(
    "pick_labels",
    "right-only-if-positive",
    largest_after_masking=validated(lambda s, y: (s * F.one_hot(y, s.shape[1])).amax(1)),
)
wrong("pick_labels", "shapes-do-not-broadcast", guesses_the_classes=validated(lambda s, y: (s * F.one_hot(y)).sum(1)))
wrong("pick_labels", "right-only-alone", first_label_for_all=validated(lambda s, y: s[:, y[0]]))
wrong("pick_labels", None, another_value_error=validated(lambda s, y: torch.tensor([row[y] for row in s])))
answers.equivalent(
    "pick_labels",
    "{classes + 1}",
    "{classes - 0}",
    reason="The exercise asks for a ValueError, and says nothing about its text.",
)


@answers.wrong("pick_labels", "label-used-before-test")
def tests_afterwards(scores, labels):
    picked = scores.take_along_dim(labels[:, None], dim=1)[:, 0]
    return validated(lambda s, y: picked)(scores, labels)


@answers.wrong("pick_labels", "label-checked-late")
def catches_the_error(scores, labels):
    try:
        return picks(scores, labels)
    except RuntimeError:
        raise ValueError("a label is out of range") from None


@answers.wrong("pick_labels", "label-not-checked")
def asserts(scores, labels):
    assert 0 <= labels.min() <= labels.max() < scores.shape[1]
    return picks(scores, labels)


# sequence_log_probs


def at(table, labels):
    return table.gather(2, labels.clamp(min=0)[..., None])[..., 0]


def total(table, labels):
    return (at(table, labels) * (labels != -100)).sum(1)


right(
    "sequence_log_probs",
    with_cross_entropy=lambda x, y: -F.cross_entropy(x.transpose(1, 2), y, reduction="none").sum(1),
    with_logsumexp=lambda x, y: torch.where(y >= 0, at(x, y) - x.logsumexp(2), 0.0).sum(-1),
    one_sequence_at_a_time=lambda x, y: torch.stack(
        [F.log_softmax(a[b >= 0], 1).gather(1, b[b >= 0][:, None]).sum() for a, b in zip(x, y, strict=True)]
    ),
)
wrong(
    "sequence_log_probs",
    "padding-as-index",
    gathers_the_marker=lambda x, y: (x.log_softmax(2).gather(2, y[..., None])[..., 0] * (y >= 0)).sum(1),
)
wrong("sequence_log_probs", "padding-counted", clamps_only=lambda x, y: at(x.log_softmax(2), y).sum(1))
wrong(
    "sequence_log_probs",
    "normalised-after-gather",
    over_one_logit=lambda x, y: (at(x, y)[..., None].log_softmax(-1)[..., 0] * (y >= 0)).sum(1),
    over_the_positions=lambda x, y: (at(x, y).log_softmax(-1) * (y >= 0)).sum(1),
)
wrong("sequence_log_probs", "not-normalised", raw_logits=lambda x, y: total(x, y))
wrong("sequence_log_probs", "softmax-wrong-axis", over_axis_one=lambda x, y: total(x.log_softmax(1), y))
wrong("sequence_log_probs", "no-logarithm", probabilities=lambda x, y: total(x.softmax(2), y))
wrong("sequence_log_probs", "wrong-sign", loss=lambda x, y: F.cross_entropy(x.mT, y, reduction="none").sum(1))
wrong("sequence_log_probs", "mean-not-sum", mean=lambda x, y: total(x.log_softmax(2), y) / (y >= 0).sum(1))
wrong("sequence_log_probs", "token-zero-dropped", above_zero=lambda x, y: (at(x.log_softmax(2), y) * (y > 0)).sum(1))
wrong(
    "sequence_log_probs",
    "summed-over-batch",
    no_dim=lambda x, y: total(x.log_softmax(2), y).sum(),
    axis_zero=lambda x, y: (at(x.log_softmax(2), y) * (y >= 0)).sum(0),
)
wrong("sequence_log_probs", "not-finite", log_of_softmax=lambda x, y: total(x.softmax(2).log(), y))
wrong("sequence_log_probs", "graph-cut", detaches=lambda x, y: total(x.detach().log_softmax(2), y))
wrong("sequence_log_probs", "squeezed-too-much", bare_squeeze=lambda x, y: total(x.log_softmax(2), y).squeeze())
wrong(
    "sequence_log_probs",
    "wrong-device",
    cpu_zeros=lambda x, y: torch.where(y >= 0, at(x.log_softmax(2), y), torch.zeros(y.shape)).sum(1),
)
TOTAL = "sequence_log_probs"
wrong(TOTAL, "mask-inverted", keeps_only_the_padding=lambda x, y: (at(x.log_softmax(2), y) * (y == -100)).sum(1))
wrong(TOTAL, "mean-over-sequences", mean_of_the_totals=lambda x, y: total(x.log_softmax(2), y).mean())
wrong(TOTAL, "labels-shifted", shifts_the_labels=lambda x, y: total(x[:, :-1].log_softmax(2), y[:, 1:]))
wrong(TOTAL, "right-only-for-small-logits", adds_an_epsilon=lambda x, y: total((x.softmax(2) + 1e-12).log(), y))
wrong(TOTAL, "not-finite", trusts_float64=lambda x, y: total(x.double().softmax(2).log(), y).float())
wrong(
    TOTAL,
    "values-right-gradient-wrong",
    constant_normaliser=lambda x, y: total(x - x.logsumexp(2, keepdim=True).detach(), y),
)
wrong(
    TOTAL,
    "padding-assumed-at-end",
    stops_at_the_padding=lambda x, y: (at(x.log_softmax(2), y) * (y >= 0).cumprod(1)).sum(1),
)
wrong(
    TOTAL,
    "right-only-without-padding",
    zeroes_the_logits=lambda x, y: at((x * (y >= 0)[..., None]).log_softmax(2), y).sum(1),
)
wrong(
    TOTAL,
    "all-padding-not-zero",
    mean_times_count=lambda x, y: total(x.log_softmax(2), y) / (y >= 0).sum(1) * (y >= 0).sum(1),
)
wrong(TOTAL, "class-axis-not-second", tokens_last=lambda x, y: -F.cross_entropy(x, y, reduction="none").sum(1))
wrong(TOTAL, None, base_two=lambda x, y: total(x.log_softmax(2), y) / 0.6931472)
answers.equivalent(
    TOTAL, "labels.masked_fill(padding, 1)", reason="V is at least 2, and what the padding reads is dropped."
)


@answers.wrong("sequence_log_probs", "input-changed")
def overwrites_the_labels(logits, labels):
    padding = labels == -100
    labels[padding] = 0
    return at(logits.log_softmax(2), labels).masked_fill(padding, 0).sum(1)


# last_token


def read(hidden, positions):
    return hidden[torch.arange(len(hidden)), positions]


def last(mask):
    return mask.cumsum(1).argmax(1)


right(
    "last_token",
    with_cumsum=lambda h, m: read(h, last(m)),
    from_the_end=lambda h, m: h.take_along_dim((m.shape[1] - 1 - m.flip(1).argmax(1)).view(-1, 1, 1), 1)[:, 0],
    with_a_loop=lambda h, m: torch.stack([row[real.bool()][-1] for row, real in zip(h, m, strict=True)]),
)
wrong("last_token", "counted-the-mask", counts=lambda h, m: read(h, m.sum(1) - 1))
wrong("last_token", "last-column", ignores_the_mask=lambda h, m: h[:, -1])
wrong("last_token", "first-token", argmax_of_the_mask=lambda h, m: read(h, m.argmax(1)))
wrong("last_token", "index-not-expanded", one_feature=lambda h, m: h.gather(1, last(m).view(-1, 1, 1))[:, 0])
wrong("last_token", "all-pairs", slices=lambda h, m: h[:, last(m)])
wrong("last_token", "index-out-of-range", one_too_far=lambda h, m: read(h, m.sum(1)))
wrong("last_token", "squeezed-too-much", bare_squeeze=lambda h, m: read(h, last(m)).squeeze())
wrong("last_token", "graph-cut", detaches=lambda h, m: read(h.data, last(m)))
wrong("last_token", "wrong-device", cpu_positions=lambda h, m: read(h, (m * torch.arange(m.shape[1])).argmax(1)))
wrong("last_token", "gap-missed", assumes_no_gap=lambda h, m: read(h, m.argmax(1) + m.sum(1) - 1))
wrong("last_token", "right-only-alone", latest_of_the_batch=lambda h, m: h[:, last(m).max()])
wrong(
    "last_token",
    "right-only-if-positive",
    largest_after_masking=lambda h, m: (h * F.one_hot(last(m), m.shape[1])[..., None]).amax(1),
)
wrong(
    "last_token", "mask-as-positions", int_mask=lambda h, m: torch.stack([a[b][-1] for a, b in zip(h, m, strict=True)])
)
wrong("last_token", "earlier-token", one_too_early=lambda h, m: read(h, (last(m) - 1).clamp(min=0)))
wrong("last_token", "padding-read", one_too_late=lambda h, m: read(h, (last(m) + 1) % m.shape[1]))
wrong("last_token", None, first_sequence_only=lambda h, m: h[0, last(m)[0]])


# top_k_and_back


def places(x, k):
    return x.topk(k).indices.sort().values


def through(index, x, layer):
    return x.scatter(1, index, layer(x.gather(1, index)))


def output(x, k, layer):
    return layer(x.gather(1, places(x, k)))


@answers.right("top_k_and_back")
def with_a_mask(x, k, layer):
    chosen = x >= x.sort(descending=True).values[:, k - 1 : k]
    result = x.clone()
    result[chosen] = layer(x[chosen].view(-1, k)).flatten()
    return result


@answers.right("top_k_and_back")
def with_the_inverse_permutation(x, k, layer):
    values, index = x.topk(k, dim=-1)
    order = index.argsort()
    return x.clone().scatter_(1, index, layer(values.gather(1, order)).gather(1, order.argsort()))


@answers.wrong("top_k_and_back", "order-not-restored")
def gathers_twice(x, k, layer):
    values, index = x.topk(k)
    order = index.argsort()
    return x.scatter(1, index, layer(values.gather(1, order)).gather(1, order))


@answers.wrong("top_k_and_back", "nothing-written")
def drops_the_result(x, k, layer):
    result = x.clone()
    result.scatter(1, places(x, k), output(x, k, layer))
    return result


TOP = "top_k_and_back"
wrong(TOP, "order-not-restored", unsorted_positions=lambda x, k, f: x.scatter(1, x.topk(k)[1], output(x, k, f)))
wrong(TOP, "ordered-by-size", as_topk_gives_them=lambda x, k, f: through(x.topk(k).indices, x, f))
wrong(TOP, "ordered-by-size", backwards=lambda x, k, f: through(places(x, k).flip(1), x, f))
wrong(TOP, "smallest-selected", ascending=lambda x, k, f: through(x.argsort()[:, :k].sort().values, x, f))
wrong(TOP, "pair-as-tensor", no_values=lambda x, k, f: through(x.topk(k).indices.sort(), x, f))
wrong(TOP, "ranks-as-positions", argsort=lambda x, k, f: through(x.topk(k).indices.argsort(), x, f))
wrong(TOP, "rest-lost", into_zeros=lambda x, k, f: torch.zeros_like(x).scatter(1, places(x, k), output(x, k, f)))
wrong(TOP, "added-not-replaced", adds=lambda x, k, f: x.scatter_add(1, places(x, k), output(x, k, f)))
wrong(TOP, "input-changed", in_place=lambda x, k, f: x.scatter_(1, places(x, k), output(x, k, f)))
wrong(TOP, "graph-cut", detaches=lambda x, k, f: through(places(x, k), x.detach(), f))
wrong(TOP, "wrong-device", through_a_list=lambda x, k, f: through(torch.tensor(places(x, k).tolist()), x, f))
wrong(TOP, "right-only-if-positive", by_magnitude=lambda x, k, f: through(places(x.abs(), k), x, f))
wrong(
    TOP,
    "values-right-gradient-wrong",
    detaches_the_rest=lambda x, k, f: x.detach().scatter(1, places(x, k), output(x, k, f)),
)
wrong(TOP, "close-values-confused", compares_in_float32=lambda x, k, f: through(places(x.float(), k), x, f))
wrong(
    TOP,
    "layer-not-called-once",
    row_by_row=lambda x, k, f: torch.cat([through(places(row, k), row, f) for row in x.split(1)]),
)
wrong(TOP, "rest-changed", writes_at_the_ranks=lambda x, k, f: x.scatter(1, places(x, k).argsort(), output(x, k, f)))
wrong(TOP, "layer-input-shape", whole_rows=lambda x, k, f: x.scatter(1, places(x, k), f(x).gather(1, places(x, k))))
wrong(TOP, "right-only-alone", first_row_for_all=lambda x, k, f: through(places(x, k)[:1].expand(len(x), k), x, f))
wrong(
    TOP, "largest-not-selected", sorts_across_the_rows=lambda x, k, f: through(x.topk(k).indices.sort(0).values, x, f)
)
answers.equivalent(
    TOP, "indices.sort().values", "x.topk(k).indices", reason="The default is the last axis, which is axis 1."
)


# gather_backward


def coordinates(dim, index):
    cells = list(torch.meshgrid(*(torch.arange(n, device=index.device) for n in index.shape), indexing="ij"))
    cells[dim] = index
    return tuple(cells)


@answers.right("gather_backward")
def with_a_loop(grad_output, dim, index, shape):
    result = torch.zeros(shape, dtype=grad_output.dtype)
    for cell in torch.ones(index.shape).nonzero().tolist():
        source = list(cell)
        source[dim] = int(index[tuple(cell)])
        result[tuple(source)] += grad_output[tuple(cell)].item()
    return result.to(grad_output.device)


@answers.wrong("gather_backward", "repeats-overwritten")
def indexed_plus_equals(grad_output, dim, index, shape):
    result = grad_output.new_zeros(shape)
    result[coordinates(dim, index)] += grad_output
    return result


@answers.wrong("gather_backward", "nothing-written")
def drops_the_sum(grad_output, dim, index, shape):
    result = grad_output.new_zeros(shape)
    result.scatter_add(dim, index, grad_output)
    return result


@answers.wrong("gather_backward", "used-autograd")
def calls_backward(grad_output, dim, index, shape):
    x = grad_output.new_zeros(shape, requires_grad=True)
    x.gather(dim, index).backward(grad_output)
    return x.grad


@answers.wrong("gather_backward", "used-autograd")
def calls_grad(grad_output, dim, index, shape):
    x = grad_output.new_zeros(shape, requires_grad=True)
    return torch.autograd.grad(x.gather(dim, index), x, grad_output)[0]


@answers.wrong("gather_backward", "shape-not-used")
def guesses_the_shape(grad_output, dim, index, shape):
    sizes = list(index.shape)
    sizes[dim] = shape[dim]
    return grad_output.new_zeros(sizes).scatter_add(dim, index, grad_output)


BACK = "gather_backward"
right(
    BACK,
    with_index_put=lambda g, d, i, s: g.new_zeros(s).index_put_(coordinates(d, i), g, accumulate=True),
    with_scatter_reduce=lambda g, d, i, s: torch.zeros(*s).to(g).scatter_reduce_(d, i, g, "sum"),
)
wrong(
    BACK,
    "used-autograd",
    with_vjp=lambda g, d, i, s: torch.func.vjp(lambda x: x.gather(d, i), g.new_zeros(s))[1](g)[0],
)
wrong(BACK, "repeats-overwritten", scatters=lambda g, d, i, s: g.new_zeros(s).scatter(d, i, g))
wrong(
    BACK,
    "other-axis",
    always_dim_one=lambda g, d, i, s: g.new_zeros(s).scatter_add(1, i, g),
    drops_the_sign=lambda g, d, i, s: g.new_zeros(s).scatter_add(abs(d), i, g),
)
wrong(BACK, "counted-reads", sends_ones=lambda g, d, i, s: g.new_zeros(s).scatter_add(d, i, torch.ones_like(g)))
wrong(BACK, "destination-dtype", float32=lambda g, d, i, s: torch.zeros(s, device=g.device).scatter_add(d, i, g))
wrong(BACK, "index-out-of-range", always_dim_zero=lambda g, d, i, s: g.new_zeros(s).scatter_add(0, i, g))
wrong(
    BACK,
    "wrong-device",
    cpu_zeros=lambda g, d, i, s: torch.zeros(s, dtype=g.dtype).scatter_add(d, i, g),
    cpu_zeros_in_place=lambda g, d, i, s: torch.zeros(s, dtype=g.dtype).scatter_add_(d, i, g),
)
wrong(
    BACK,
    "right-only-for-float32",
    adds_in_float32=lambda g, d, i, s: g.new_zeros(s).float().scatter_add(d, i, g.float()).to(g),
)
wrong(BACK, "gradients-rescaled", takes_a_mean=lambda g, d, i, s: g.new_zeros(s).scatter_add(d, i, g / g.numel()))
wrong(BACK, "memory-never-filled", starts_empty=lambda g, d, i, s: g.new_empty(s).scatter_add(d, i, g))
wrong(
    BACK,
    "repeats-averaged",
    averages=lambda g, d, i, s: g.new_zeros(s).scatter_reduce(d, i, g, "mean", include_self=False),
)


# segment_mean


def reduced(values, segments, count, how="mean", include_self=False):
    index = segments[:, None].expand_as(values)
    return values.new_zeros(count, values.shape[1]).scatter_reduce(0, index, values, how, include_self=include_self)


def real(values, segments):
    return values[segments >= 0], segments[segments >= 0]


def sizes(segments, count):
    return torch.bincount(segments[segments >= 0], minlength=count)[:, None]


def membership(values, segments, count):
    return (torch.arange(count, device=values.device)[:, None] == segments).to(values)


@answers.right("segment_mean")
def segment_by_segment(values, segments, count):
    result = values.new_zeros(count, values.shape[1])
    for segment in range(count):
        if (segments == segment).any():
            result[segment] = values[segments == segment].mean(0)
    return result


@answers.wrong("segment_mean", "index-not-expanded")
def one_column(values, segments, count):
    values, segments = real(values, segments)
    zeros = values.new_zeros(count, values.shape[1])
    return zeros.scatter_reduce(0, segments[:, None], values, "mean", include_self=False)


@answers.wrong("segment_mean", "nothing-written")
def drops_the_means(values, segments, count):
    result = values.new_zeros(count, values.shape[1])
    values, segments = real(values, segments)
    result.scatter_reduce(0, segments[:, None].expand_as(values), values, "mean", include_self=False)
    return result


@answers.wrong("segment_mean", "wrong-device")
def cpu_destination(values, segments, count):
    values, segments = real(values, segments)
    return torch.zeros(count, values.shape[1]).index_add_(0, segments, values) / sizes(segments, count).clamp(min=1)


MEAN = "segment_mean"
right(
    MEAN,
    with_a_spare_segment=lambda v, s, n: reduced(v, s + 1, n + 1)[1:],
    with_a_matrix=lambda v, s, n: F.normalize(membership(v, s, n), p=1) @ v,
    cleans_up_nan=lambda v, s, n: (reduced(*real(v, s), n, "sum") / sizes(s, n)).nan_to_num(),
)
wrong(MEAN, "zero-in-the-mean", the_default=lambda v, s, n: reduced(*real(v, s), n, include_self=True))
wrong(MEAN, "sum-not-mean", sums=lambda v, s, n: reduced(*real(v, s), n, "sum"))
wrong(MEAN, "group-zero-dropped", above_zero=lambda v, s, n: reduced(v[s > 0], s[s > 0], n))
wrong(MEAN, "empty-is-nan", divides_by_zero=lambda v, s, n: reduced(*real(v, s), n, "sum") / sizes(s, n))
wrong(MEAN, "padding-as-index", keeps_only_the_padding=lambda v, s, n: reduced(v[s < 0], s[s < 0], n))
wrong(MEAN, "padding-as-index", scatters_the_marker=lambda v, s, n: reduced(v, s, n))
wrong(
    MEAN,
    "padding-counted",
    clamps=lambda v, s, n: reduced(v, s.clamp(min=0), n),
    clamps_and_zeroes=lambda v, s, n: reduced(v * (s >= 0)[:, None], s.clamp(min=0), n),
    wraps=lambda v, s, n: reduced(v, s % n, n),
)
wrong(MEAN, "graph-cut", detaches=lambda v, s, n: reduced(*real(v.detach(), s), n))
wrong(MEAN, "wrong-divisor", by_all_rows=lambda v, s, n: reduced(*real(v, s), n, "sum") / len(v))
wrong(MEAN, "count-not-used", ignores_count=lambda v, s, n: reduced(*real(v, s), int(s.max()) + 1))
wrong(
    MEAN,
    "nan-gradient",
    nan_in_the_gradient=lambda v, s, n: (membership(v, s, n) @ v / sizes(s, n)).nan_to_num(),
)
wrong(MEAN, "groups-assumed-sorted", sorts_only_the_numbers=lambda v, s, n: reduced(*real(v, s.sort().values), n))
wrong(
    MEAN,
    "right-only-without-empty-groups",
    renumbers=lambda v, s, n: reduced(v[s >= 0], s[s >= 0].unique(return_inverse=True)[1], n),
)
wrong(
    MEAN,
    "right-only-if-positive",
    counts_what_is_not_zero=lambda v, s, n: (
        reduced(*real(v, s), n, "sum") / reduced(*real((v != 0).float(), s), n, "sum").clamp(min=1)
    ),
)


# q_loss


def dqn(predict=picks, best=lambda next_q: next_q.detach().amax(1), going_on=torch.logical_not, loss=F.mse_loss):
    """The right loss, unless a part is replaced."""

    def answer(q, actions, rewards, next_q, done, gamma):
        return loss(predict(q, actions), rewards + gamma * best(next_q) * going_on(done))

    return answer


@answers.right("q_loss")
def with_columns(q, actions, rewards, next_q, done, gamma):
    with torch.no_grad():
        future = next_q.max(1, keepdim=True).values
        future[done] = 0
    return ((q.gather(1, actions[:, None]) - rewards[:, None] - gamma * future) ** 2).mean()


@answers.right("q_loss")
def row_by_row(q, actions, rewards, next_q, done, gamma):
    errors = 0
    for i in range(len(q)):
        errors += (q[i, actions[i]] - rewards[i] - (0 if done[i] else gamma * next_q[i].max().item())) ** 2
    return errors / len(q)


right("q_loss", with_indexing=dqn(predict=lambda q, a: q[range(len(q)), a], going_on=lambda done: 1 - done.float()))
wrong(
    "q_loss",
    "all-pairs-loss",
    column_prediction=dqn(predict=lambda q, a: q.gather(1, a[:, None])),
    column_maximum=dqn(best=lambda n: n.detach().amax(1, keepdim=True)),
    column_mask=dqn(going_on=lambda done: ~done[:, None]),
)
wrong("q_loss", "done-ignored", always_goes_on=dqn(going_on=lambda done: 1))
wrong("q_loss", "done-inverted", multiplies_by_done=dqn(going_on=lambda done: done))
wrong("q_loss", "last-reward-lost", masks_the_reward=lambda q, a, r, n, done, g: dqn()(q, a, r * ~done, n, done, g))
wrong("q_loss", "no-discount", forgets_gamma=lambda q, a, r, n, done, g: dqn()(q, a, r, n, done, 1.0))
wrong("q_loss", "position-as-value", argmax=dqn(best=lambda n: n.argmax(1)))
wrong("q_loss", "pair-as-tensor", no_values=dqn(best=lambda n: n.max(1).detach()))
wrong("q_loss", "tensor-as-condition", python_not=dqn(going_on=lambda done: not done))
wrong("q_loss", "best-not-taken", largest_q=dqn(predict=lambda q, a: q.amax(1)))
wrong("q_loss", "batch-maximum", no_dim=dqn(best=lambda n: n.detach().max()))
wrong("q_loss", "sum-not-mean", sums=dqn(loss=lambda a, b: (a - b).square().sum()))
wrong("q_loss", "target-not-detached", keeps_the_graph=dqn(best=lambda n: n.amax(1)))
wrong("q_loss", "graph-cut", detaches_the_prediction=dqn(predict=lambda q, a: picks(q, a).detach()))
wrong("q_loss", "wrong-device", cpu_ones=dqn(going_on=lambda done: torch.ones(len(done)) - done.float()))
wrong("q_loss", "future-never-negative", never_below_zero=dqn(best=lambda n: n.detach().amax(1).relu()))
wrong("q_loss", "result-is-python-value", returns_a_float=dqn(loss=lambda a, b: F.mse_loss(a, b).item()))
wrong("q_loss", "right-only-alone", index_is_a_row=dqn(predict=lambda q, a: q.gather(1, a[None])[0]))
wrong("q_loss", "not-squared-error", huber=dqn(loss=F.huber_loss))
wrong("q_loss", "input-changed", detaches_in_place=dqn(best=lambda n: n.detach_().amax(1)))
wrong("q_loss", "mask-dtype", one_minus_done=dqn(going_on=lambda done: 1 - done))
answers.equivalent(
    "q_loss",
    "F.mse_loss(rewards + gamma * future, prediction)",
    reason="The square is the same, and both arguments get a gradient.",
)
