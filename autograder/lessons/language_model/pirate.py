"""The training text: everyday questions, and a pirate's answers. A program writes them."""

import random
import re

_WORD = re.compile(r"\w+|\S")
_THINGS = "hat key book phone coat cup pen bag shoe lamp map watch spoon ticket wallet ring letter sock ball clock"
_FOODS = "soup rice bread cheese fish cake pasta salad fruit chicken butter honey corn pie"
_PLACES = "school park station market library bank office museum hospital city church farm"
_TALK = [
    (_THINGS, "Where is my {}?", "Arr, yer {} be at the bottom of the sea, matey!"),
    (_FOODS, "Do you like {}?", "Aye, I would trade all me gold for {}, matey!"),
    (_PLACES, "How do I get to the {}?", "Arr, sail west till ye spy the {}, matey!"),
]


def pirate_talk(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Pairs of a question and its answer. The same seed gives the same pairs."""
    chance, pairs = random.Random(seed), []
    for number in range(count):
        words, question, answer = _TALK[number % len(_TALK)]
        word = chance.choice(words.split())
        pairs.append((question.format(word), answer.format(word)))
    return pairs


class WordTokenizer:
    """For the stand-in. Each word of the pirate's talk is a token, and the last id ends a text."""

    def __init__(self) -> None:
        texts = (text.format(word) for words, *pair in _TALK for text in pair for word in words.split())
        self.words = [*sorted({word for text in texts for word in _WORD.findall(text)}), "<|endoftext|>"]
        self.eos_token_id = len(self.words) - 1

    def encode(self, text: str) -> list[int]:
        return [self.words.index(word) for word in _WORD.findall(text)]

    def decode(self, ids: list[int]) -> str:
        return re.sub(r" (?=[,!?])", "", " ".join(self.words[one] for one in ids))
