"""The breakdowns of a difference, against plain loops over the tokens."""

import math
import random
import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from heldout.analysis.report import passages
from heldout.analysis.report.differences import TextDifference
from heldout.scoring.protocol import ScoringProtocol
from heldout.scoring.scorer import plan_spans
from heldout.scoring.scores import Scores
from heldout.scoring.statistics import SeedLosses

WORDS = ["the", "the", "the", "The", "cat", "sat", "on", "42", ",", "+", "\n", "rare"]


def text_of(words, seed=0):
    pick = random.Random(seed)
    weights = [1 / (rank + 1) ** 1.5 for rank in range(len(WORDS))]
    return " ".join(pick.choices(WORDS, weights, k=words)) + " once"


def scores_of(tokens, losses, window=None, stride=None, tokenizer="char"):
    tokens = [each if isinstance(each, bytes) else each.encode() for each in tokens]
    protocol = ScoringProtocol("", "", tokenizer, window, stride, "float32")
    lengths = np.array([len(each) for each in tokens])
    return Scores(b"".join(tokens), -np.array(losses, np.float32), lengths, True, protocol)


def between(change, baseline, per_byte=False):
    blocks = ([each.blocks()[:2] for each in side] for side in (change, baseline))
    seeds = [SeedLosses.of(each, seed_matters=False) for each in blocks]
    return TextDifference(change, baseline, tuple(seeds), per_byte)


def random_seeds(tokens, count, rng, **protocol):
    return [scores_of(tokens, rng.exponential(2, len(tokens)), **protocol) for _ in range(count)]


def kind_by_hand(character, before):
    if character.isupper():
        return "capital letter"
    if character.isalpha():
        return "later letter of a word" if before.isalpha() else "first letter of a word"
    others = {" ": "space", "\n": "line break", ",": "punctuation", "+": "other symbol"}
    return others.get(character, "digit")


def holds(name, value):
    bounds = [int(each.replace(",", "")) for each in name.split(" to ")]
    return bounds[0] <= value <= bounds[-1]


@pytest.mark.parametrize(("window", "stride"), [(20, 10), (12, 12), (64, 63)])
def test_every_breakdown_equals_a_loop_over_the_tokens(window, stride):
    text, rng = text_of(3000), np.random.default_rng(0)
    change = random_seeds(text, 3, rng, window=window, stride=stride)
    baseline = random_seeds(text, 2, rng, window=window, stride=stride)
    gaps = [
        sum(-float(each.log_probs[i]) for each in change) / 3
        - sum(-float(each.log_probs[i]) for each in baseline) / 2
        for i in range(len(text))
    ]
    spans, counts = plan_spans([len(text)], window, stride), Counter(text)
    positions = [i - start + 1 for start, first, end in spans for i in range(first, end)]
    difference = between(change, baseline)
    for categories, belongs in [
        (difference.by_frequency(), lambda name, i: holds(name, counts[text[i]])),
        (difference.by_position(), lambda name, i: holds(name, positions[i])),
        (difference.by_kind(), lambda name, i: name == kind_by_hand(text[i], text[i - 1 : i])),
    ]:
        assert len(categories) > 2
        for category in categories:
            own = [gap for i, gap in enumerate(gaps) if belongs(category.x, i)]
            assert category.more["tokens"] == len(own)
            assert category.y == pytest.approx(sum(own) / len(own))
            assert (category.interval is None) == (len(own) < 100)
        assert sum(each.more["tokens"] for each in categories) == len(text)
        assert sum(each.more["contribution"] for each in categories) == pytest.approx(np.mean(gaps))


def test_a_word_is_counted_without_the_space_before_it():
    tokens = ["a", " b", " a", "\n", "a", " Ünï", " 7"]
    change, baseline = (scores_of(tokens, e, tokenizer="word") for e in (range(7), [0] * 7))
    difference = between([change], [baseline])
    by_frequency = [(each.x, each.y) for each in difference.by_frequency()]
    assert by_frequency == [("1", (1 + 3 + 5 + 6) / 4), ("2 to 9", (0 + 2 + 4) / 3)]
    by_kind = {each.x: each.more["tokens"] for each in difference.by_kind()}
    assert by_kind == {
        "capital letter": 1,
        "first letter of a word": 4,
        "digit": 1,
        "line break": 1,
    }
    assert difference.by_position() == []


def test_two_tokenizers_are_cut_where_both_end_a_token_and_a_character():
    change = scores_of([b"a", b"b", b"\xc3", b"\xa9", b"c", b"d", b""], [1, 2, 3, 4, 5, 6, 7])
    baseline = scores_of([b"ab", b"\xc3", b"\xa9c", b"d", b""], [10, 20, 30, 40, 50])
    difference = between([change], [baseline], per_byte=True)
    assert list(difference.texts()) == ["ab", "éc", "d"]
    assert difference.values * math.log(2) == pytest.approx([3 - 10, 12 - 50, 13 - 90])
    assert difference.sizes.tolist() == [2, 3, 1]


def test_the_intervals_cover_the_truth_together_and_find_a_planted_gain():
    text, rng = text_of(3000), np.random.default_rng(1)
    gain = np.array([-0.3 * (each == " ") for each in text])
    covered, found, trials = 0, 0, 100
    for _ in range(trials):
        # The noise is shared by stretches of tokens, as it is by a passage on one topic.
        noise = (
            rng.normal(0, 0.3, len(text))
            + rng.normal(0, 0.2, len(text) // 50 + 1).repeat(50)[: len(text)]
        )
        difference = between(
            [scores_of(text, 5 + gain + noise)], [scores_of(text, [5] * len(text))]
        )
        intervals = {each.x: each.interval for each in difference.by_kind() if each.interval}
        truth = defaultdict(float, space=-0.3)
        covered += all(low <= truth[name] <= high for name, (low, high) in intervals.items())
        found += intervals["space"][1] < 0
    assert covered >= 0.92 * trials
    assert found == trials


def test_the_passages_that_gain_and_lose_most_are_the_planted_ones():
    text = text_of(400) + " GAIN " + text_of(400, 1) + " LOSS " + text_of(400, 2)
    losses = np.full(len(text), 3.0)
    for word, loss in [("GAIN", 0), ("LOSS", 9)]:
        losses[slice(*re.search(word, text).span())] = loss
    difference = between([scores_of(text, losses)], [scores_of(text, [3] * len(text))])
    found = passages.ChangeText(difference)
    [gain], [loss] = found.lowest, found.highest
    for passage, word, total in [(gain, "GAIN", -12), (loss, "LOSS", 24)]:
        shown = "".join(piece for piece, _ in passage.pieces)
        assert text[passage.offset :].startswith(shown)
        assert "".join(piece for piece, value in passage.pieces if value) == word
        assert passage.mean == pytest.approx(total / len(shown))
