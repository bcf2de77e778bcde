"""A character that is split over several tokens goes to the last of them, for every tokenizer."""

import codecs

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import tokenizer_for

from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.scoring.items import ScoredTexts
from heldout.scoring.token_text import token_texts

# 们 and 仪 differ in their last byte, so one token ends 我 and begins either of them.
TRAINING_TEXT = "我们 我仪 戒们 成们 é\n" * 5 + "我们明\n"


@pytest.fixture(scope="module", params=[259, 266])
def models(request, tmp_path_factory):
    """The same byte-level BPE as heldout's own tokenizer, and as a pretrained one."""
    own = tokenizer_for(TRAINING_TEXT, "bpe", vocab_size=request.param)
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(own.to_json(), "utf-8")
    return [
        NgramModel.train(each.encode(TRAINING_TEXT), each, NgramSettings(order=2))
        for each in (own, load_tokenizer(str(path)))
    ]


@settings(max_examples=20)
@given(
    st.text("我们仪戒明é😀 a", max_size=4), st.text("我们仪戒明é😀 a\ufffd", min_size=1, max_size=8)
)
@example("", "我们明天去")
@example("我", "们 我仪")
def test_a_tokens_text_is_what_it_completes(models, prefix, text):
    own, pretrained = (ScoredTexts(each, [text], [prefix]) for each in models)
    decode = codecs.getincrementaldecoder("utf-8")().decode
    completed = [decode(own.tokenizer.token_bytes[token]) for token in own.ids[0]]
    rows = own.token_rows(0, {})
    assert [row["text"] for row in rows] == completed[own.firsts[0] :]
    assert pretrained.token_rows(0, {}) == rows


def test_saved_scores_of_a_pretrained_tokenizer_follow_the_same_rule():
    assert list(token_texts("a我é".encode(), np.array([1, 3, 0, 0, 2]))) == ["a", "", "", "我", "é"]
