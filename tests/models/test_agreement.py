"""`next`, `score` and `generate` are three views of one distribution."""

import math

import pytest
from support import ROOT, prose

import heldout

KINDS = ["ngram", "transformer", "lstm", "mixture", "hf", "fine-tuned"]


@pytest.fixture(params=KINDS)
def model(request, trained):
    if request.param == "hf":
        return heldout.load(f"hf:{request.getfixturevalue('gpt2_folder')}")
    if request.param == "fine-tuned":
        pytest.importorskip("transformers")
        return heldout.load(ROOT / "tests/released/v2/fine-tuned")
    return heldout.load(trained.get(request.param) or request.getfixturevalue("mixed"))


def test_next_gives_the_probabilities_of_score_on_both_sides_of_a_full_window(model):
    rows = model.score_tokens(prose(4), newline=False)
    for index in (0, 15, 16, 17, 21, 31, 32, 37, 51):
        prompt, row = "".join(each["text"] for each in rows[:index]), rows[index]
        tokens = model.next(prompt, top=1000, token_healing=False)["tokens"]
        found = max(each["probability"] for each in tokens if each["text"] == row["text"])
        assert found == pytest.approx(math.exp(-row["nats"]), rel=1e-3)


def test_generate_draws_each_token_from_the_distribution_of_score(model, monkeypatch):
    """The sampler is made to draw a given text, which is longer than any net's window."""
    text, drawn = prose(3), []
    ids = iter(model._model.tokenizer.encode(text).tolist())

    def draw(log_probs, *_):
        drawn.append(-log_probs[0, token := next(ids)])
        return [token]

    monkeypatch.setattr("heldout.models.sampling.sample_indices", draw)
    expected = [row["nats"] for row in model.score_tokens(text)]
    assert model.generate(tokens=len(expected)) == text
    assert drawn == pytest.approx(expected, abs=1e-3)
