"""The search for repeats, against a brute-force loop, and its estimate from a sketch."""

import random
import textwrap
from pathlib import Path

import numpy as np
import pytest

from heldout.data import repeats
from heldout.data.repeats import Sketch, search


def words(count, seed):
    generator = random.Random(seed)
    return " ".join(generator.randbytes(generator.randint(1, 4)).hex() for _ in range(count))


def saved(text):
    Path("train").write_bytes(text.encode())
    return Path("train")


def marked(train, held_out):
    content = held_out.encode()
    return bytes(np.frombuffer(content, np.uint8)[search(saved(train), content)]).decode()


@pytest.mark.parametrize("seed", range(5))
def test_every_shared_span_is_marked_and_nothing_else(seed, monkeypatch):
    monkeypatch.setattr(repeats, "_TRAINING_BLOCK_BYTES", 100)
    pick, train = random.Random(seed), textwrap.fill(words(600, seed), 50)
    starts = [0, len(train) - 58, *(pick.randrange(len(train)) for _ in range(30))]
    held_out = "".join(train[at:][: pick.randint(50, 70)] + words(3, at) for at in starts)
    held_out = held_out.replace("\n", " ")
    dense, known = "".join(held_out.split()), "".join(train.split())
    expected = np.zeros(len(dense), bool)
    for start in range(len(dense) - 47):
        expected[start : start + 48] |= dense[start : start + 48] in known
    found = search(saved(train), held_out.encode())[[each != " " for each in held_out]]
    assert 0.2 < expected.mean() < 0.9
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("space", ["\t", "  ", "\r\n", "\u00a0", "\u3000", ""])
def test_white_space_hides_no_repeat(space):
    copy = words(100, 0).replace(" ", space)
    assert marked(textwrap.fill(words(200, 0), 30), f"NEW {copy}") == copy
    assert marked(copy, words(100, 0)) == words(100, 0)


def test_whole_lines_are_repeats_unless_they_are_trivial():
    train = "ROMEO:\nAy me.\n\nJULIET:\nGood night, good night.\nNURSE:\n"
    assert (
        marked(train, "ROMEO:\nHark.\n\nGood night,  good night.\nO")
        == "Good night,  good night.\n"
    )
    assert (
        marked(train, "NURSE:\nAy me.\n\nJULIET:\nAnon.\nROMEO:") == "NURSE:\nAy me.\n\nJULIET:\n"
    )
    assert marked(train, "") == marked("", train) == ""


@pytest.mark.parametrize("every", [1, 7, 100])
def test_each_line_of_a_list_is_a_repeat_wherever_its_blank_lines_are(every):
    held_out = "".join(f"{n}\n" + "\n" * (n % every == 0) for n in range(50))
    assert marked("7\n42\n", held_out).split() == ["7", "42"]


def test_a_sketch_of_a_short_text_is_exact():
    train = textwrap.fill(words(2000, 0))
    held_out = f"{words(50, 1)} {train[500:900]}\n\n{train.splitlines()[3]}".encode()
    assert (
        Sketch.of(saved(train)).repeats_in(held_out).tolist()
        == search(saved(train), held_out).tolist()
    )


@pytest.mark.parametrize("copied", [0, 20_000, 100_000])
def test_a_sparse_sketch_locates_a_planted_passage(copied):
    train, fresh = (random.Random(seed).randbytes(500_000).hex() for seed in "ab")
    sketch = Sketch.of(saved(train), 8192)
    found = sketch.repeats_in((train[60_001:][:copied] + fresh[: 100_000 - copied]).encode())
    assert np.mean(found == (np.arange(100_000) < copied)) > 0.99
    assert sketch.repeats_in(fresh[:100].encode()) is None


def test_a_sparse_sketch_estimates_the_share_of_a_lists_lines():
    lines = [f"{number * 7919 % 100_003}\n" for number in range(20_000)]
    held_out = random.Random(0).sample([*lines[:1000], *(f"x{e}" for e in lines[:3000])], 4000)
    found = Sketch.of(saved("".join(lines)), 4096).repeats_in("".join(held_out).encode())
    assert found.mean() == pytest.approx(0.22, abs=0.05)


def test_the_hashes_that_run_folders_store_never_change():
    text = "The quick brown fox jumps over the lazy dog, again and again and again."
    sketch = Sketch.of(saved(text), 1)
    assert (sketch.spans.tolist(), sketch.lines.tolist()) == (
        [801720862360059456],
        [16467003995752007812],
    )
    version_2 = np.array([2545583540413158864, 2**64 - 1], np.uint64)
    assert Sketch(version_2, version_2, 64, False).repeats_in(text.encode()).sum() == 64
