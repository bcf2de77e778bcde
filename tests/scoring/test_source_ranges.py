import math
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prose, tokenizer_for

from heldout.data.documents import DocumentText
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.scoring.scorer import score_text
from heldout.scoring.scores import Scores, find_source_ranges

TRAINING = prose(200) + "é\n\n\n   x\n" * 30


def joined(texts):
    """The sources are named 0, 1, 2 and so on."""
    ends = accumulate(len(each.encode()) for each in texts)
    return DocumentText("".join(texts), (), {str(index): end for index, end in enumerate(ends)})


@pytest.fixture(scope="module", params=["char", "word", "bpe"])
def model(request):
    settings = {"vocab_size": 330} if request.param == "bpe" else {}
    tokenizer = tokenizer_for(TRAINING, request.param, **settings)
    return NgramModel.train(tokenizer.encode(TRAINING), tokenizer, NgramSettings(order=3))


WORDS = st.lists(st.sampled_from(["the", "cat", "yak", "é", "語", " ", "  ", "\n"]), max_size=8)


@given(st.lists(st.tuples(WORDS, WORDS), min_size=2, max_size=4))
def test_each_source_equals_a_loop_over_the_tokens(model, drawn):
    texts = ["".join([*before, "a dog", *after]) for before, after in drawn]
    text, tokenizer = joined(texts), model.tokenizer
    scores = Scores.from_bytes(score_text(model, text).to_bytes())

    source_of_byte = [str(index) for index, each in enumerate(texts) for _ in each.encode()]
    expected = {name: {"tokens": 0, "nats": 0.0, "unknown_tokens": 0} for name in text.sources}
    tokens, offset, previous, state = tokenizer.encode(text), 0, tokenizer.start_id, None
    for token, length in zip(tokens.tolist(), tokenizer.byte_lengths(text, tokens), strict=True):
        [log_probs], state = model.next_log_probs(np.array([[previous]]), state)
        offset, previous = offset + int(length), token
        own = expected[source_of_byte[offset - 1]]
        own["tokens"] += 1
        own["nats"] -= float(log_probs[token])
        own["unknown_tokens"] += token == tokenizer.unknown_id

    summary = scores.summary()
    assert [each.text.decode() for each in scores.by_source().values()] == texts
    for name, own in expected.items():
        assert {key: summary["sources"][name][key] for key in own} == pytest.approx(own, rel=1e-5)
    for key in ("tokens", "bytes", "words", "nats", "unknown_tokens"):
        total = sum(each[key] for each in summary["sources"].values())
        assert total == pytest.approx(summary[key], rel=1e-12)


def test_a_source_has_the_result_and_interval_that_it_has_alone_if_context_does_not_matter():
    tokenizer = tokenizer_for(TRAINING, "word")
    unigram = NgramModel.train(tokenizer.encode(TRAINING), tokenizer, NgramSettings(order=1))
    texts = [prose(300, seed=1), prose(200, seed=2).replace("cat", "yäk"), prose(3)]
    results = score_text(unigram, joined(texts)).summary()["sources"].values()
    alone = [score_text(unigram, each).summary() for each in texts]
    for key in ("loss", "perplexity_ci95", "perplexity_known", "unknown_rate", "protocol"):
        assert [each[key] for each in results] == [each[key] for each in alone]
    assert [each["perplexity_ci95"] is None for each in results] == [False, False, True]


def test_one_source_adds_nothing_to_the_summary(model):
    scores = score_text(model, "the cat\n")
    assert scores.by_source() == {}
    assert "sources" not in scores.summary()


def test_a_token_of_probability_zero_spoils_only_its_own_source():
    tokenizer = tokenizer_for("a b\n", "word")
    mle = NgramSettings(order=1, smoothing="mle")
    model = NgramModel.train(tokenizer.encode("a b\n"), tokenizer, mle)
    results = score_text(model, joined(["a c\n", "b\n"])).summary()["sources"]
    assert [each["perplexity"] for each in results.values()] == pytest.approx([math.inf, 3])


END, START = 1, 2


@pytest.mark.parametrize(
    ("tokens", "byte_lengths", "source_ends", "expected"),
    [
        ([0, 0, 0], [3, 2, 3], {"a": 4, "b": 8}, [("a", 0, 4, 0, 1), ("b", 4, 8, 1, 3)]),
        (
            [0, END, START, 0],
            [4, 0, 0, 4],
            {"a": 4, "b": 8},
            [("a", 0, 4, 0, 2), ("b", 4, 8, 2, 4)],
        ),
        ([0, 0, 0], [4, 0, 4], {"a": 4, "b": 8}, [("a", 0, 4, 0, 2), ("b", 4, 8, 2, 3)]),
        ([0, 0], [4, 4], {"a": 4, "empty": 4, "b": 8}, [("a", 0, 4, 0, 1), ("b", 4, 8, 1, 2)]),
        ([0, 0], [3, 5], {"a": 4, "inside": 5, "b": 8}, [("a", 0, 4, 0, 1), ("b", 4, 8, 1, 2)]),
        ([0, 0], [4, 2], {"a": 4, "b": 6, "spaces": 8}, [("a", 0, 4, 0, 1), ("b", 4, 8, 1, 2)]),
    ],
)
def test_tokens_at_a_boundary(tokens, byte_lengths, source_ends, expected):
    tokenizer = SimpleNamespace(start_id=START, end_ids={END})
    found = find_source_ranges(source_ends, np.array(tokens), np.array(byte_lengths), tokenizer)
    assert [tuple(vars(each).values())[:5] for each in found] == expected


def test_each_source_keeps_the_ends_of_its_own_documents():
    parts = DocumentText("é\nb\ncc\nd", [2, 4, 7], {"x": 5, "y": 9}).by_source()
    assert {name: (each, each.ends) for name, each in parts.items()} == {
        "x": ("é\nb\n", [2, 4]),
        "y": ("cc\nd", [3]),
    }
