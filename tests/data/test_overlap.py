import random
from pathlib import Path

import pytest

from heldout.data.overlap import Sketch


def random_lines(count, length, seed):
    generator = random.Random(seed)
    return [generator.randbytes(length).hex()[: length - 1].encode() + b"\n" for _ in range(count)]


def sketch_of(content, size):
    Path("train").write_bytes(content)
    return Sketch.of(Path("train"), size)


@pytest.mark.parametrize("copied", [0, 20_000, 100_000])
def test_a_sketch_estimates_the_size_of_a_planted_passage(copied):
    train, fresh = (random.Random(seed).randbytes(1_000_000).replace(b"\n", b" ") for seed in "ab")
    sketch = sketch_of(train, 8192)
    held_out = train[60_001:][:copied] + fresh[: 100_000 - copied]
    assert len(sketch.spans) == 8192
    assert sketch.overlap(held_out) == pytest.approx(copied / 100_000, abs=0.04)
    # About 12 spans of 1,500 bytes are in the sample.
    assert (sketch.overlap(fresh[:1500]), sketch.overlap(train[:1500])) == (None, 1)


def test_shuffled_short_lines_are_found_and_weighted_by_their_bytes():
    lines = random_lines(2000, 40, seed=0)
    copied = random.Random(1).sample(lines, 250)
    held_out = b"".join([*copied, *random_lines(250, 40, seed=2), *[b"too short\n"] * 2000])
    assert sketch_of(b"".join(lines), 4096).overlap(held_out) == pytest.approx(0.25)


def test_a_truncated_sketch_is_the_smaller_sketch():
    content = b"".join(random_lines(5000, 40, seed=0))
    truncated, small = sketch_of(content, 2048).truncated(100), sketch_of(content, 100)
    assert truncated.spans.tolist() == small.spans.tolist()
    assert truncated.lines.tolist() == small.lines.tolist()


def test_the_hashes_that_run_folders_store_never_change():
    sketch = sketch_of(
        b"The quick brown fox jumps over the lazy dog, again and again and again.", 1
    )
    assert (sketch.spans.tolist(), sketch.lines.tolist()) == (
        [2545583540413158864],
        [13282642103677140997],
    )
