"""A tiny model with the module names, the arguments and the arithmetic of `transformers.GPT2LMHeadModel`.

It has no `generate` and no cache. tests/test_language_model.py holds it to the real class.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autograder.lessons.awkward import SteadyDropout

IGNORED = -100


class Output(SimpleNamespace):
    def __getitem__(self, key: str | int | slice) -> Any:
        if not isinstance(key, str | int | slice):
            raise TypeError("the output of a model cannot be indexed like a tensor")
        present = {name: value for name, value in vars(self).items() if value is not None}
        return present[key] if isinstance(key, str) else list(present.values())[key]


class Conv1D(nn.Module):
    """A linear layer from `nx` to `nf` features. Its weight is the transpose of an `nn.Linear`'s."""

    def __init__(self, nf: int, nx: int) -> None:
        super().__init__()
        self.nf, self.nx = nf, nx
        self.weight = nn.Parameter(0.02 * torch.randn(nx, nf))
        self.bias = nn.Parameter(torch.zeros(nf))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads
        self.c_attn, self.c_proj = Conv1D(3 * width, width), Conv1D(width, width)

    def forward(self, x: Tensor, allowed: Tensor | None) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, allowed, is_causal=allowed is None)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc, self.c_proj = Conv1D(4 * width, width), Conv1D(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, tuples: bool) -> None:
        super().__init__()
        self.tuples = tuples
        self.ln_1, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.ln_2, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor | tuple[Tensor]:
        x = hidden_states + self.attn(self.ln_1(hidden_states), attention_mask)
        x = x + self.mlp(self.ln_2(x))
        return (x,) if self.tuples else x


class Transformer(nn.Module):
    def __init__(self, config: SimpleNamespace, tuples: bool, dropout: bool) -> None:
        super().__init__()
        self.tuples = tuples
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = SteadyDropout(0.25) if dropout else nn.Dropout(0.0)
        self.h = nn.ModuleList(Block(config.n_embd, config.n_head, tuples) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(
        self,
        input_ids: Any = None,
        *,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        use_cache: bool = False,
        return_dict: bool = True,
    ) -> Output:
        embedded = self.wte(input_ids) if inputs_embeds is None else inputs_embeds
        rows = embedded.reshape(-1, *embedded.shape[-2:])
        place, allowed = torch.arange(rows.shape[1], device=rows.device), None
        if attention_mask is not None:
            is_real = attention_mask.reshape(len(rows), 1, 1, -1).bool()
            allowed = ((place[:, None] > place) & is_real) | (place[:, None] == place)
        x = self.drop(rows + self.wpe(place if position_ids is None else position_ids))
        states = []
        for block in self.h:
            states.append(x)
            output = block(x, allowed)
            if not isinstance(output, tuple if self.tuples else Tensor):
                kind = "tuple" if self.tuples else "tensor"
                raise TypeError(f"This model needs a {kind} from each block, and got a {type(output).__name__}")
            x = output[0] if self.tuples else output
        x = self.ln_f(x).reshape(embedded.shape)
        return Output(last_hidden_state=x, hidden_states=(*states, x) if output_hidden_states else None)


class TinyGPT2(nn.Module):
    """With `tuples`, a block returns a tuple, as in transformers 4."""

    def __init__(
        self, vocabulary: int, width: int = 8, depth: int = 2, *, tuples: bool = False, dropout: bool = True
    ) -> None:
        super().__init__()
        self.config = SimpleNamespace(vocab_size=vocabulary, n_embd=width, n_layer=depth, n_head=2, n_positions=32)
        vars(self.config).update(hidden_size=width, num_hidden_layers=depth, tie_word_embeddings=True)
        vars(self.config).update(eos_token_id=vocabulary - 1, pad_token_id=None)
        self.transformer = Transformer(self.config, tuples, dropout)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.wte

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | int | None = None,
        **options: Any,
    ) -> Output:
        inner = self.transformer(input_ids, **options)
        logits, loss = self.lm_head(inner.last_hidden_state[..., -logits_to_keep:, :]), None
        if labels is not None:
            following = F.pad(labels, (0, 1), value=IGNORED)[..., 1:].flatten()
            reduction = "mean" if num_items_in_batch is None else "sum"
            loss = F.cross_entropy(logits.flatten(0, -2), following, reduction=reduction) / (num_items_in_batch or 1)
        return Output(loss=loss, logits=logits, hidden_states=inner.hidden_states)
