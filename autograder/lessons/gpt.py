"""The small GPT of lessons 9 to 11. It reads a batch of token ids, and scores the token that comes after each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PAD = 0  # The id that fills a short row up to the length of its batch.


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        # Each is (batch, heads, length, width / heads).
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        weights = self.dropout(scores.masked_fill(~allowed, -math.inf).softmax(dim=-1))
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
        )

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), allowed)
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, width: int = 32, depth: int = 2, heads: int = 2, context: int = 64, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight  # Tied: one table both reads and scores the tokens.
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.5 / math.sqrt(width))

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """What the first block gets: a vector for each token, and which tokens each one may look at."""
        place = torch.arange(ids.shape[1], device=ids.device)
        earlier, itself = place[:, None] > place, place[:, None] == place
        allowed = (earlier & (ids != PAD)[:, None, None, :]) | itself
        return self.tokens(ids) + self.places(place), allowed

    def features(self, ids: Tensor) -> Tensor:
        x, allowed = self.embed(ids)
        for block in self.blocks:
            x = block(x, allowed)
        return self.norm(x)

    def forward(self, ids: Tensor) -> Tensor:
        """From ids of shape (batch, length) to logits of shape (batch, length, vocabulary)."""
        return self.head(self.features(ids))


def next_token_loss(model: nn.Module, ids: Tensor, reduction: str = "mean") -> Tensor:
    """Each token is predicted from the ones before it. Padding is not counted."""
    logits = model(ids[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PAD, reduction=reduction)
