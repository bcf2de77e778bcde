"""`next --words` against a search through every sequence of tokens."""

import copy
import json
import math
import re
from collections import Counter
from functools import cache

import numpy as np
import pytest
import tokenizers
import torch
from support import shaken, tokenizer_for
from tokenizers import decoders, models, pre_tokenizers

import heldout
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.models.neural import NeuralModel
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.models.predictor import PromptCache
from heldout.scoring.scorer import score_sequences

# These byte-level symbols spell a newline, a space, some ASCII, and the halves of é and of 中.
PIECES = ["Ċ", "Ġ", "a", "b", "ab", "Ġa", "b,", "Ã", "©", "ä¸", "Ń"]


@cache
def subword_model(kind):
    merges = [("Ġ", "a"), ("a", "b")]
    backend = tokenizers.Tokenizer(models.BPE({e: i for i, e in enumerate(PIECES)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = tokenizer_from_json(backend.to_str())
    if kind == "net":
        network = heldout.Network(heldout.Transformer, len(PIECES), width=8, heads=1, context=8)
        network.head.bias.data = torch.tensor([-3.0, 2, 1, 2, 1, 2, 0, -5, -5, -5, -5])
        return NeuralModel(shaken(network), tokenizer)
    # Several spellings of each word are likely.
    parts = [[1, 2, 3], [5, 3], [1, 4], [5, 6], [5], [1, 3, 7, 8], [9, 10], [0], [1, 3, 2]]
    ids = np.concatenate([parts[i] for i in np.random.default_rng(0).integers(9, size=300)])
    return NgramModel.train(ids, tokenizer, NgramSettings(order=3))


def exhaustive(model, kept, tail):
    """Add up all sequences that spell `tail` and then end a word, each scored as a whole text.

    Only those whose probability is too small to matter are left unfinished.
    """
    kept_ids, spellings = model.tokenizer.encode(kept).tolist(), model.tokenizer.token_bytes
    found, total, tail, sequences = Counter(), 0, tail.encode(), [[]]
    while sequences:
        spell = lambda ids: b"".join(spellings[each] for each in ids)  # noqa: E731
        longer = [[*ids, token] for ids in sequences for token in range(len(spellings))]
        longer = [e for e in longer if spell(e)[: len(tail)] == tail[: len(spell(e))]]
        whole = [np.array(kept_ids + ids) for ids in longer]
        scores, sequences = (
            score_sequences(model, whole, model.window, model.stride) if whole else [],
            [],
        )
        for ids, log_probs in zip(longer, scores, strict=True):
            probability, content = math.exp(log_probs[len(kept_ids) :].sum()), spell(ids)
            total += probability * (len(spell(ids[:-1])) < len(tail) <= len(content))
            rest = re.sub(rb"(\xc3|\xe4\xb8)\Z", b"", content[len(tail) :]).decode(errors="replace")
            if word := re.match("[ ,\\n]*([中丩]|[abéí]+(?=[^abéí]))", rest):
                found[word[0]] += probability
            elif probability > 1e-5 * total and "\ufffd" not in rest:
                sequences.append(ids)
    return {text: probability / total for text, probability in found.most_common()}


@pytest.mark.parametrize(
    ("kind", "kept", "tail"),
    [
        ("ngram", "ab", " "),
        ("ngram", "a", " a"),
        ("ngram", "", "bé"),
        pytest.param("net", "ab a b ba", " ab", marks=pytest.mark.slow),
    ],
)
def test_all_spellings_of_a_word_add_up(kind, kept, tail):
    expected = exhaustive(subword_model(kind), kept, tail)
    words = heldout.Model(subword_model(kind)).next(kept + tail, words=True, top=6)["words"]
    found = {each["text"]: each["probability"] for each in words}
    assert found == pytest.approx(dict([*expected.items()][:6]), rel=3e-3)


def counted(text, kind):
    """A model whose probabilities are those of the text's lines."""
    tokenizer = tokenizer_for(text, kind)
    settings = NgramSettings(order=12, smoothing="mle")
    return heldout.Model(NgramModel.train(tokenizer.encode(text), tokenizer, settings))


@pytest.mark.parametrize(
    ("kind", "prompt", "expected"),
    [
        ("word", "the ki", [("ng", "king", 3 / 4), ("n", "kin", 1 / 4)]),
        ("word", "the kin", [("g", "king", 3 / 4)]),
        ("word", "the ", [("king", "king", 3 / 6), ("cat's,", "cat's,", 2 / 6)]),
        ("word", "", [("the", "the", 1)]),
    ],
)
def test_a_word_model_completes_its_own_words(kind, prompt, expected):
    model = counted("the king\n" * 3 + "the cat's,\n" * 2 + "the kin\n", kind)
    words = model.next(prompt, words=True, top=len(expected))["words"]
    assert [tuple(each.values()) for each in words] == [pytest.approx(e) for e in expected]


@pytest.mark.parametrize(
    ("line", "prompt", "text", "word"),
    [
        ("I don't, no", "I do", "n't", "don't"),
        ("to be, or not", "to be", ", or", "or"),
        ("我们的家", "我们", "的", "的"),
        ("ไม่มี", "ไ", "ม่", "ม่"),
        ("यह हिंदी है", "यह ह", "िंदी", "हिंदी"),
    ],
)
def test_where_a_word_ends(line, prompt, text, word):
    [found] = counted(f"{line}\n" * 9, "char").next(prompt, words=True)["words"]
    assert found == {"text": text, "word": word, "probability": pytest.approx(1)}


@pytest.mark.parametrize("kind", ["transformer", "lstm", "ngram", "mixture"])
def test_a_word_of_characters_has_the_probability_of_score(cli, trained, mixed, kind):
    run = trained.get(kind, mixed)
    words = cli("next", run, "--prompt", "the old q", "--words", "--top", 2, "--json").json()
    model, text = heldout.load(run), words["words"][0]["text"]
    rows = model.score(
        [text + end for end in (" ", ".", "\n\n")], prefix="the old q", newline=False
    )
    expected = sum(math.exp(-row["nats"]) for row in rows)
    assert expected * 0.9999 < words["words"][0]["probability"] < expected * 1.2
    assert json.dumps(words) == json.dumps(model.next("the old q", words=True, top=2))


def test_a_prompt_that_only_grew_is_not_read_again(cli, trained):
    model, lengths = heldout.load(trained["lstm"]), []
    original = model._model.next_log_probs
    model._model.next_log_probs = lambda ids, state: (
        lengths.append(ids.shape[1]) or original(ids, state)
    )
    model.next("the old king sees a", words=True, top=1)
    lengths.clear()
    [grown] = model.next("the old king sees a qu", words=True, top=1)["words"]
    assert max(lengths) == 3
    [fresh] = heldout.load(trained["lstm"]).next("the old king sees a qu", words=True, top=1)[
        "words"
    ]
    assert grown == fresh | {"probability": pytest.approx(fresh["probability"], rel=1e-4)}
    assert "uiet" in cli("next", trained["ngram"], "--prompt", "the q", "--words").out


@pytest.mark.parametrize("words", [True, False])
def test_typing_and_deleting_read_only_the_end_of_a_prompt(words):
    model, lengths = heldout.Model(copy.copy(subword_model("ngram"))), []
    model._prompts, original = PromptCache(model._model), model._model.next_log_probs
    model._model.next_log_probs = lambda ids, state: (
        lengths.append(ids.shape[1]) or original(ids, state)
    )
    text = "ab a b, ba ab " * 30
    for end in [200, *range(201, 300), *range(299, 280, -1)]:
        found = model.next(text[:end], words=words, top=2)
        assert found == heldout.Model(subword_model("ngram")).next(text[:end], words=words, top=2)
    # The first prompt, and the second if it changes the first one's last token.
    assert sum(length > 70 for length in lengths) <= 2


def test_a_prompt_with_millions_of_spellings_gives_true_probabilities():
    """In a unigram model, the prompt does not matter."""
    pieces = ["-", "--", "---", "a", "b", "Ġ", "Ċ"]
    backend = tokenizers.Tokenizer(models.BPE({e: i for i, e in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    ids = np.repeat(np.arange(7), [4, 4, 4, 40, 20, 20, 8])
    settings = NgramSettings(order=1, smoothing="mle")
    model = heldout.Model(NgramModel.train(ids, tokenizer_from_json(backend.to_str()), settings))
    found = model.next("-" * 30 + "a", words=True, top=2)
    assert not found["cut_short"]
    # The letter, and then anything but a letter.
    assert found["words"][0] == {"text": "a", "word": "aa", "probability": pytest.approx(0.4 * 0.4)}


def test_unknown_words_keep_their_share_after_a_space():
    text = "the king\n" * 3 + "the cat\n" + "the dog\n"
    tokenizer, settings = (
        tokenizer_for(text, "word", min_count=2),
        NgramSettings(order=2, smoothing="mle"),
    )
    model = heldout.Model(NgramModel.train(tokenizer.encode(text), tokenizer, settings))
    [found] = model.next("the ", words=True, top=1)["words"]
    assert (found["text"], found["probability"]) == ("king", pytest.approx(3 / 5))
    assert model.next("the ", top=1)["tokens"][0]["text"] == "king"
    assert model.generate("the ", tokens=1, temperature=0) == "king"
    assert model.generate("the", tokens=1, temperature=0) == " king"


def test_absurd_options_are_refused():
    model = counted("the king\n", "word")
    with pytest.raises(heldout.HeldoutError, match="--top"):
        model.next("the", words=True, top=10**6)
    with pytest.raises(heldout.HeldoutError, match="max_tokens"):
        model.generate("the", max_tokens=3)
