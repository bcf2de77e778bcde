import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chunked, prose, tokenizer_for

from heldout.data.tokenizers import learned

TRAIN = prose(50) + "é 中文 <unk> <eos> <0x41>\n"
TOKENIZERS = {kind: tokenizer_for(TRAIN, kind) for kind in ("char", "word", "bpe")}
FRAGMENTS = [
    "the",
    " cat",
    " ",
    "  ",
    "\n",
    "<unk>",
    "<eos>",
    "<0x41>",
    "<s> ",
    " </s>",
    "中文",
    "\x1c",
    "😀",
    "12345",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=60).map("".join)


@given(TEXTS, st.sampled_from(["char", "bpe"]))
def test_lossless_tokenizers_give_back_any_text(text, kind):
    tokenizer = TOKENIZERS[kind]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids.tolist()) == text
    assert tokenizer.byte_lengths(text, ids).sum() == len(text.encode())


@given(TEXTS, st.lists(st.integers(0)), st.sampled_from(list(TOKENIZERS)), st.integers(1, 9))
def test_streaming_equals_the_library_on_the_whole_text(text, cuts, kind, copies):
    tokenizer, text = TOKENIZERS[kind], text * copies
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learned, "_SEGMENT_CHARACTERS", 60)
        patch.setattr(learned, "_MAX_CACHED_BYTES", 2000)
        streamed = [i for ids in tokenizer.encode_stream(chunked(text, cuts)) for i in ids]
    assert streamed == tokenizer.backend.encode(text).ids == tokenizer.encode(text).tolist()


@pytest.mark.parametrize("unit", ["中文字，", "ACGT", " ", "0"])
def test_bpe_cuts_long_text_without_spaces_safely(unit):
    text = unit * 5000
    tokenizer = tokenizer_for(text, "bpe")
    assert tokenizer.encode(text).tolist() == tokenizer.backend.encode(text).ids


def test_words_by_hand():
    tokenizer = tokenizer_for("b a b\n\nb <unk> c <eos>\n", "word")
    assert tokenizer.pieces == ["\n", "b", "<eos>", "<unk>", "a", "c"]
    text = " b  zé\n\n<eos> <unk>\n"
    ids = tokenizer.encode(text)
    assert ids.tolist() == [1, 3, 0, 0, 2, 3, 0]
    assert tokenizer.byte_lengths(text, ids).tolist() == [2, 5, 1, 1, 5, 6, 1]
    assert not tokenizer.is_lossless(text, ids)
    assert tokenizer.is_lossless("b a\n", tokenizer.encode("b a\n"))
    assert not tokenizer.is_lossless("b  a\n", tokenizer.encode("b  a\n"))


def test_minimum_count_and_size_cap():
    text = "a a a b b c\n"
    assert set(tokenizer_for(text, "word", min_count=2).pieces) == {"a", "b", "\n", "<unk>"}
    assert set(tokenizer_for(text, "word", vocab_size=3).pieces) == {"a", "\n", "<unk>"}
    many = " ".join(f"w{i}" for i in range(31_000))
    assert tokenizer_for(many, "word").size == 31_002


@pytest.mark.parametrize(
    "marked", ["<s> {} </s>", "<s> <s>\t{} </s> ", "{} </s>", "<BOS> {} <EOS>", "[CLS] {} [SEP]"]
)
def test_sentence_markers_are_the_bounds_of_a_line(marked):
    plain = prose(20)
    text = "".join(marked.format(e) + "\n" if e else "\n" for e in plain.splitlines())
    tokenizer, expected = tokenizer_for(text, "word"), tokenizer_for(plain, "word")
    assert tokenizer.sha256 == expected.sha256
    ids = tokenizer.encode(text)
    assert ids.tolist() == expected.encode(plain).tolist() == tokenizer.backend.encode(text).ids
    assert tokenizer.encode_for_scoring(text.splitlines(True))[0].values.tolist() == ids.tolist()
    assert tokenizer.byte_lengths(text, ids).sum() == len(text)
    assert not tokenizer.is_lossless(text, ids)


def test_a_marker_inside_a_line_is_a_word():
    tokenizer = tokenizer_for("a b\n", "word")
    assert tokenizer.decode(tokenizer.encode("<s> a <s> </s> b </s>\n")) == "a <unk> <unk> b\n"
    assert tokenizer.decode(tokenizer.encode("<s>a b <eos>\n")) == "<unk> b <unk>\n"


def test_an_unknown_word_is_one_of_as_many_as_training_had():
    tokenizer = tokenizer_for("a a b c <unk> d\n", "word", min_count=2)
    text = "<s> a zebra <unk> b\n"
    penalties = tokenizer.unknown_penalties(text, tokenizer.encode(text))
    assert np.exp(penalties) == pytest.approx([1, 1 / 4, 1, 1 / 4, 1])
    assert tokenizer.unknown_penalties("a <unk>", tokenizer.encode("a <unk>")) is None
    tokenizer = tokenizer_for("a b\n", "word")
    assert tokenizer.unknown_penalties(text, tokenizer.encode(text)) is None


def test_an_unseen_character_becomes_its_bytes():
    tokenizer = TOKENIZERS["char"]
    pieces = np.array(tokenizer.pieces)[tokenizer.encode("é€Z")]
    assert pieces.tolist() == ["é", "<0xE2>", "<0x82>", "<0xAC>", "<0x5A>"]


def test_bpe_learns_from_a_sample_of_the_whole_text(monkeypatch):
    monkeypatch.setattr(learned, "_BPE_SAMPLE_BYTES", 1000)
    monkeypatch.setattr(learned, "_SAMPLE_BLOCK_BYTES", 100)
    text = ("aa\n" * 100 + "xx\n" * 100).ljust(5000, "\n") + "bb\n" * 1666
    pieces = set(tokenizer_for(text, "bpe").pieces)
    assert pieces & {"aa", "xx", "bb"} == {"aa", "bb"}  # xx lies between two blocks


KNOWN = " ".join("a" * n + end for n in range(20) for end in ("b", "é", "ab\n"))
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))


@given(st.lists(st.text("ab\n \0\u200b\u180e" + SPACES, max_size=30)))
def test_many_texts_get_the_words_of_each_alone(texts):
    tokenizer, texts = tokenizer_for(KNOWN, "word"), [*texts, KNOWN * 9, SPACES.join("ab")]
    texts += [KNOWN.replace(" ", "b "), KNOWN.replace(" ", "\0 ")]
    expected = [tokenizer.encode(text).tolist() for text in texts]
    assert [ids.tolist() for ids in tokenizer.encode_for_scoring(texts)[0]] == expected


@given(st.lists(TEXTS | st.text("a \t\n\xa0", max_size=6), min_size=1, max_size=5))
def test_many_texts_are_as_lossless_as_each_alone(texts):
    tokenizer = tokenizer_for("a aa the cat <unk>\n", "word")
    sequences, is_lossless, _ = tokenizer.encode_for_scoring(texts)
    expected = [tokenizer.encode(text) for text in texts]
    assert [ids.tolist() for ids in sequences] == [ids.tolist() for ids in expected]
    assert is_lossless == [*map(tokenizer.is_lossless, texts, expected)]
