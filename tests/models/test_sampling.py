import io
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import chunked, prose, tokenizer_for

import heldout
from heldout.models.predictor import IncrementalPredictor
from heldout.models.sampling import (
    Sampler,
    decode_stream,
    decoding_context,
    sample_indices,
    until_stop,
)
from heldout.nets.tensors import extended, rows_of
from heldout.options import SamplingSettings
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_sequences

KINDS = ["transformer", "lstm", "ngram"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.2, 0.5, 0.0, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [4 / 38, 25 / 38, 0, 9 / 38]),
        ({"temperature": 1e-99}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 5 / 8, 0, 3 / 8]),
        ({"top_p": 0.75}, [0, 5 / 8, 0, 3 / 8]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, expected, monkeypatch):
    monkeypatch.setattr("heldout.models.sampling._BLOCK", 3)
    log_probs, random = (
        np.array([*np.log([0.2, 0.5]), -np.inf, np.log(0.3)]),
        np.random.default_rng(0),
    )
    samples = sample_indices(
        np.tile(log_probs, (4000, 1)), SamplingSettings(**settings), [random] * 4000
    )
    assert (np.bincount(samples, minlength=4) / 4000).tolist() == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_stream_never_splits_a_character(kind):
    tokenizer = tokenizer_for(prose(5), kind)
    ids = tokenizer.encode("a😀中é").tolist()
    assert list(decode_stream(tokenizer, ids[:1], ids)) == ["a", "😀", "中", "é"]
    assert (
        "".join(decode_stream(tokenizer, decoding_context(tokenizer, "😀", ids[1:5]), ids[:-1]))
        == "a😀中"
    )


def test_words_are_spaced():
    tokenizer = tokenizer_for("a b\n", "word")
    ids = tokenizer.encode("a b\n\nb a\n").tolist()
    assert "".join(decode_stream(tokenizer, ids[:1], ids[1:])) == " b\n\nb a\n"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prompt", ["", "the old", prose(9), "Ω中😀 ${x} --, =1"], ids=range(4))
def test_any_prompt_continues_and_a_seed_repeats(cli, trained, kind, prompt):
    outputs = [
        cli("generate", trained[kind], "--prompt", prompt, "--tokens", 40, "--seed", seed).out
        for seed in (1, 1, 2)
    ]
    assert outputs[0] == outputs[1] != outputs[2]
    assert outputs[0].startswith(prompt)


def test_a_large_cache_grows_in_place_and_its_branches_stay_apart():
    whole = torch.randn(4, 200, 256, generator=torch.Generator().manual_seed(0))
    cache, buffers = whole[:, :100], set()
    for time in range(100, 200):
        before, cache = cache, extended(cache, whole[:, time : time + 1])
        extended(before, torch.zeros(4, 1, 256))
        extended(rows_of(cache, torch.tensor([0, 1, 2, 3])), torch.zeros(4, 1, 256))
        buffers.add(cache.untyped_storage())
    assert torch.equal(cache, whole)
    assert len(buffers) < 10


@pytest.mark.parametrize("size", [255, 256, 257, 1000])
def test_each_row_is_sampled_as_a_plain_running_sum_would_be(size):
    probs = np.random.default_rng(0).dirichlet(np.full(size, 0.3), 50)
    randoms = [np.random.default_rng(seed) for seed in range(50)]
    draws = [np.random.default_rng(seed).random() for seed in range(50)]
    expected = [np.searchsorted(p.cumsum(), draw) for p, draw in zip(probs, draws, strict=True)]
    assert sample_indices(np.log(probs), SamplingSettings(), randoms) == expected


def test_the_kv_cache_is_reused_beyond_the_window(trained):
    model, fed = load_model(trained["transformer"]), []
    original = model.next_log_probs
    model.next_log_probs = lambda tokens, state: fed.append(tokens.size) or original(tokens, state)
    list(Sampler(model, SamplingSettings(tokens=200, seed=0)).generate())
    assert len(fed) == 200 < sum(fed) <= 400


@pytest.mark.parametrize("kind", [*KINDS, "mixture", "hf"])
def test_each_row_of_a_batch_gets_the_distribution_of_score(trained, request, kind):
    """The rows part, swap and multiply, on both sides of a full window."""
    name = trained.get(kind) or request.getfixturevalue("gpt2_folder" if kind == "hf" else "mixed")
    model, random = load_model(f"hf:{name}" if kind == "hf" else name), np.random.default_rng(0)
    texts, predictor = np.zeros((1, 0), int), IncrementalPredictor(model)
    predictor.feed([[model.tokenizer.start_id]])
    for rows, time in [([0], 12), ([0, 0, 0], 1), ([2, 0], 6), ([1, 1, 0], 1), ([2, 1, 0], 14)]:
        more = random.integers(25, size=(len(rows), time))
        texts, before, predictor = np.c_[texts[rows], more], predictor, predictor.select(rows)
        before.feed(np.ones_like(before.log_probs[:, :1], int))  # which must not reach the copy
        expected = score_sequences(
            model, [*np.insert(texts, texts.shape[1], 3, 1)], model.window, model.stride
        )
        assert predictor.feed(more)[:, 3] == pytest.approx([e[-1] for e in expected], abs=1e-4)


def test_a_sample_does_not_depend_on_the_others_and_takes_no_steps_of_its_own(mixed):
    model, steps = heldout.load(mixed), []
    original = model._model.next_log_probs
    model._model.next_log_probs = lambda *given: steps.append(1) or original(*given)
    many = model.samples("the", 34, tokens=20, seed=0, top_p=0.9)
    assert len(steps) <= 40
    assert len(set(many)) > 30
    assert many[:2] == model.samples("the", 2, tokens=20, seed=0, top_p=0.9)


def test_a_stream_leaves_torchs_settings_alone_between_pieces(trained):
    threads = torch.get_num_threads()
    for _ in heldout.load(trained["transformer"]).stream(tokens=3):
        assert (torch.is_grad_enabled(), torch.get_num_threads()) == (True, threads)


def test_chat_answers_each_line(cli, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cl\n\nthe qui\n"))
    lines = cli("chat", trained["ngram"], "--tokens", 2, "--temperature", 0).out.splitlines()
    assert (lines[0], lines[-1]) == ("the clev", "the quiet")


def test_impossible_settings_are_refused(cli, trained):
    assert cli("generate", trained["ngram"], "--top-p", 0).refused("--top-p")
    with pytest.raises(heldout.HeldoutError, match="temperature"):
        heldout.load(trained["ngram"]).generate(temperature=-1)


@given(
    st.text("ab", max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=4)),
    st.lists(st.integers()),
)
def test_a_stop_cuts_the_text_wherever_its_pieces_end(text, stops, cuts):
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    assert "".join(until_stop(stops, chunked(text, cuts))) == text[:end]


def test_samples_and_stops(cli, trained):
    options = ["--prompt", "the", "--seed", 1, "--samples", 3, "--stop", " .", "--json"]
    texts = [row["text"] for row in cli("generate", trained["ngram"], *options).rows()]
    model = heldout.load(trained["ngram"])
    assert texts == model.samples("the", 3, seed=1, stop=" .")
    assert len(set(texts)) == 3
    assert texts[0] == model.generate("the", seed=1).partition(" .")[0]
