"""Writes a text of any size that is about as varied as Wikipedia's, for measuring time and memory.

A repeated text would have too few distinct n-grams, and shuffled words too many. This one is a
random walk through WikiText-2: it copies a few words, and then jumps to another occurrence of the
last word or to anywhere. Invented words replace the rarest ones, so that the vocabulary grows to
about the size of WikiText-103's. A perplexity on this text says nothing about real text.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from heldout.data.named import read_split

INVENTED_WORDS = 240_000
RARE_COUNT = 6  # a word that occurs at most so often is replaced, like <unk>
SAME_WORD_JUMPS, FREE_JUMPS = 0.6, 0.2  # probabilities after each word
WALKS, STEPS = 1024, 512  # of one block


def blocks(seed: int) -> Iterator[bytes]:
    """Yield blocks of about 3 MB without end."""
    random = np.random.default_rng(seed)
    lines = read_split("wikitext-2", "train").split(b"\n")
    index: dict[bytes, int] = {}
    paragraphs = ([*line.split(), b"\n"] for line in lines if len(line) > 100)
    text = np.array([index.setdefault(word, len(index)) for each in paragraphs for word in each])
    words, counts = list(index), np.bincount(text)
    by_word, firsts = np.argsort(text, kind="stable"), np.cumsum(counts) - counts
    is_replaced = counts <= RARE_COUNT
    is_replaced[index[b"<unk>"]] = True

    # An invented word joins the beginning of one real word to the end of another.
    stems = [word for word in words if word.isalpha() and len(word) > 4]
    pairs = random.integers(len(stems), size=(INVENTED_WORDS, 2)).tolist()
    words += [stems[a][: len(stems[a]) * 2 // 3] + stems[b][-3:] for a, b in pairs]
    spelled = np.array([word if word == b"\n" else word + b" " for word in words], object)
    zipf = np.cumsum((np.arange(INVENTED_WORDS) + 20_000.0) ** -1.5)

    at = random.integers(len(text), size=WALKS)
    while True:
        ids = np.empty((STEPS, WALKS), np.int64)
        for step in range(STEPS):
            ids[step] = word = text[at]
            choice, place = random.random((2, WALKS))
            same_word = by_word[firsts[word] + (place * counts[word]).astype(int)]
            anywhere = (place * len(text)).astype(int)
            is_jump = [choice < SAME_WORD_JUMPS, choice > 1 - FREE_JUMPS]
            at = (np.select(is_jump, [same_word, anywhere], at) + 1) % len(text)
        rare = is_replaced[ids]
        ids[rare] = len(index) + np.searchsorted(zipf, random.random(rare.sum()) * zipf[-1])
        yield b"".join(spelled[ids.T.ravel()].tolist())


def write(path: Path, megabytes: float, seed: int = 0) -> Path:
    """Write whole lines up to the size. With one seed, a shorter text is the start of a longer."""
    left = int(megabytes * 1e6)
    with path.open("xb") as file:
        for block in blocks(seed):
            if len(block) >= left:
                file.write(block[: block.rfind(b" ", 0, left - 1) + 1] + b"\n")
                break
            left -= file.write(block)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float)
    parser.add_argument("path", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    write(options.path, options.megabytes, options.seed)
