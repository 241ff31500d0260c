"""Text for the small GPT: short stories that a program writes. A token is a word."""

import random

import torch
from torch import Tensor, nn

from autograder.lessons.gpt import PAD

_HOMES = {"fox": "forest", "frog": "pond", "goat": "hill", "crab": "beach", "owl": "barn", "bee": "garden"}
_LOOKS = ["old", "young", "tired", "happy", "hungry"]
_THINGS = ["key", "hat", "drum", "boat", "lamp", "book", "kite", "shoe"]
_EVENTS = [
    "the {hero} shows the {thing} to a {other} .",
    "a {other} asks for the {thing} .",
    "it rains in the {home} .",
    "the {hero} hides the {thing} and sleeps .",
]
_FIRST, _LAST = "the {look} {hero} finds a {thing} in the {home} .", "at last the {hero} takes the {thing} home ."
_PLAIN = [word for word in " ".join([_FIRST, *_EVENTS, _LAST]).split() if "{" not in word]
WORDS = ["<pad>", "<end>", *dict.fromkeys([*_PLAIN, *_HOMES, *_HOMES.values(), *_LOOKS, *_THINGS])]
END = 1


def as_ids(text: str) -> Tensor:
    return torch.tensor([WORDS.index(word) for word in text.split()], device="cpu")


def as_text(ids: Tensor) -> str:
    return " ".join(WORDS[one] for one in ids.tolist() if one not in (PAD, END)).replace(" .", ".")


def stories(count: int, seed: int = 0) -> list[Tensor]:
    """The ids of each story, 20 to 45 of them. The same seed gives the same stories."""
    chance, made = random.Random(seed), []
    for _ in range(count):
        hero, other = chance.sample(list(_HOMES), 2)
        parts = {"look": chance.choice(_LOOKS), "thing": chance.choice(_THINGS), "home": _HOMES[hero]}
        text = " ".join([_FIRST, *chance.sample(_EVENTS, chance.randint(0, 3)), _LAST, "<end>"])
        made.append(as_ids(text.format(hero=hero, other=other, **parts)))
    return made


def story_batches(count: int, size: int, device: torch.device | str = "cpu", seed: int = 0) -> list[Tensor]:
    """`count` batches of `size` stories. Each is padded at the end, to the length of its longest story."""
    rows = stories(count * size, seed)
    batches = (rows[start : start + size] for start in range(0, len(rows), size))
    return [nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=PAD).to(device) for batch in batches]


@torch.no_grad()
def tell(model: nn.Module, start: str = "the old fox") -> str:
    """The story that the model finds most likely, word by word. Put the model in evaluation mode first."""
    ids = as_ids(start).to(next(model.parameters()).device)
    while len(ids) < 45 and ids[-1] != END:
        ids = torch.cat([ids, model(ids[None])[0, -1:].argmax(dim=-1)])
    return as_text(ids)
