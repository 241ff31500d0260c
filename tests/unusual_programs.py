"""Correct programs that do odd things on purpose. Each comes after the first lines of docs/diagnose.md."""

PROGRAMS = {
    "SAM": """
for _ in range(5):
    optimizer.zero_grad(); loss().backward()
    nudges = [0.05 * p.grad for p in model.parameters()]
    for p, nudge in zip(model.parameters(), nudges): p.data.add_(nudge)
    optimizer.zero_grad(); loss().backward()
    for p, nudge in zip(model.parameters(), nudges): p.data.sub_(nudge)
    optimizer.step()""",
    "LBFGS": """
search = torch.optim.LBFGS(model.parameters(), max_iter=4)
def closure():
    search.zero_grad(); value = loss(); value.backward(); return value
for _ in range(3): search.step(closure)""",
    "step within backward": """
own = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
def update(p): own[p].step(); own[p].zero_grad()
for p in own: p.register_post_accumulate_grad_hook(update)
for _ in range(8): loss().backward()""",
    "by hand": """
for _ in range(8):
    loss().backward()
    for p in model.parameters(): p.data -= 0.1 * p.grad; p.grad.data.zero_()""",
    "heads on one trunk": """
heads = [nn.Linear(3, 1), nn.Linear(3, 1)]
own = [torch.optim.SGD(head.parameters(), lr=0.1) for head in heads]
for _ in range(5):
    optimizer.zero_grad()
    own[0].zero_grad(); heads[0](model(x)).square().mean().backward(); own[0].step()
    own[1].zero_grad(); heads[1](model(x)).abs().mean().backward(); own[1].step()
    optimizer.step()""",
    "mean teacher": """
teacher = copy.deepcopy(model).requires_grad_(False)
for _ in range(8):
    with torch.no_grad(): target = teacher(x)
    train(lambda: loss() + F.mse_loss(model(x), target), steps=1)
    for slow, fast in zip(teacher.parameters(), model.parameters()): slow.data.lerp_(fast.data, 0.1)""",
    "gradient penalty": """
def penalised():
    given = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(given).sum(), given, create_graph=True)
    return loss() + (slope.norm(dim=1) - 1).square().mean()
train(penalised)""",
    "pairs": "train(lambda: (1 - (model(x)[:, 0][:, None] - model(-x)[:, 1])).relu().mean())",
    "straight through": "train(lambda: loss(lambda x: (out := model(x)) + (out.round() - out).detach()))",
    "checkpoints": """
from torch.utils.checkpoint import checkpoint
for reentrant in (True, False):
    train(lambda: loss(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant)))""",
    "Monte Carlo dropout": """
train()
with torch.no_grad():
    accuracy = (torch.stack([model(x) for _ in range(5)]).mean(0).argmax(1) == y).float().mean().item()""",
    "cross-validation": """
start = copy.deepcopy(model.state_dict())
for fold in range(4):
    model.load_state_dict(start); train(optimizer=torch.optim.Adam(model.parameters()), steps=3)""",
    "skipped NaN": """
for batch in range(9):
    optimizer.zero_grad(); value = loss() / (batch % 4); value.backward()
    if value.isfinite(): optimizer.step()""",
    "fused attention as a fixed encoder": """
encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval().requires_grad_(False)
def encode(x):
    with torch.no_grad(): return encoder(x[:, None].expand(16, 3, 4))[:, 0]
train(lambda: loss(lambda x: model(encode(x))))""",
    "mixed precision": """
def reduced():
    with torch.autocast("cpu"): return loss()
train(reduced)""",
    "a step in a block of its own": """
for _ in range(5):
    with torch.autocast("cpu"): value = loss()
    optimizer.zero_grad(); value.backward()
    with torch.autocast("cpu"): optimizer.step()""",
    "a penalty within the block": """
@torch.autocast("cpu")
def penalised():
    value = loss()
    return value + torch.autograd.grad(value, model[0].weight, create_graph=True)[0].square().sum()
train(penalised)""",
    "bfloat16 with large steps": "model, x = model.bfloat16(), x.bfloat16(); train()",
    "checkpoints within checkpoints": """
inner = lambda x: checkpoint(model[2:], model[1](x), use_reentrant=False)
train(lambda: loss(lambda x: checkpoint(inner, model[0](x), use_reentrant=True)))
train(lambda: loss(lambda x: model[1:](checkpoint(model[0], x, use_reentrant=False, preserve_rng_state=False))))""",
    "a sign that is only a factor": "train(lambda: loss(lambda x: (out := model(x)).sign() * out.abs().add(1).log()))",
    "a masked language model, and a model that predicts two tokens": """
ids, model = torch.randint(1, 9, (4, 12)), nn.Embedding(9, 9)
hidden, optimizer = torch.rand(4, 12) < 0.3, torch.optim.Adam(model.parameters())
train(lambda: F.cross_entropy(model(ids.masked_fill(hidden, 0)).mT, ids.masked_fill(~hidden, -100)), optimizer)
train(lambda: sum(F.cross_entropy(model(ids[:, :-2]).mT, ids[:, n : 10 + n]) for n in (1, 2)), optimizer)""",
    "an autoencoder of sequences whose padding is masked by hand": """
ids, model = nn.utils.rnn.pad_sequence([torch.randint(1, 9, (n,)) for n in (12, 4, 7)]), nn.Embedding(9, 9)
def masked():
    logits = (model(ids[1:]).mean(0) + model(ids[:-1])).flatten(0, 1)
    return (F.cross_entropy(logits, ids[1:].flatten(), reduction="none") * ids[1:].flatten().bool()).mean()
train(masked, torch.optim.Adam(model.parameters()))""",
    "two layers of zeros that their biases wake": """
model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))
nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias), nn.init.zeros_(model[1].weight)
train(lambda: loss(lambda x: model[1](h := model[0](x)) + h), torch.optim.Adam(model.parameters()))""",
    "a validation sampler that is never told the epoch": """
sampler = torch.utils.data.DistributedSampler(x, num_replicas=2, rank=0)
for epoch in range(3):
    train(steps=3)
    rows = list(sampler)""",
    "a run so long that it is only sampled": "train(steps=130); model.eval(); loss().item(); model.train(); train()",
    "a soft prompt, whose last place predicts the first token": """
ids, model = torch.randint(9, (4, 12)), nn.Embedding(9, 9)
prompted = lambda: torch.cat([model.weight[:2].expand(4, 2, 9), model(ids)], 1)[:, 1:-1]
train(lambda: F.cross_entropy(prompted().mT, ids), torch.optim.Adam(model.parameters()))""",
    "sorting, where the largest id ends every row": """
given, model = torch.randint(4, (16, 6)), nn.Embedding(4, 4)
ids = torch.cat([given, given.sort().values], 1)
targets = ids[:, 1:].masked_fill(torch.arange(11) < 5, -100)
train(lambda: F.cross_entropy(model(ids[:, :-1]).mT, targets), torch.optim.Adam(model.parameters()))""",
    "compiled": "fast = torch.compile(model, backend='aot_eager'); train(lambda: loss(fast))",
}
