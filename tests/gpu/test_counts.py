"""What a step asks of a GPU, as scripts/count_step.py counts it. docs/benchmarks.md has more."""

import runpy

import pytest
from support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/count_step.py"))


@pytest.mark.parametrize(
    ("case", "launches", "gigabytes"),
    [
        ("shakespeare-gpu", 400, 9),
        ("wikitext2-gpu", 600, 38),
        ("wikitext2-gpu model=lstm", 250, 15),
        ("wikitext103-gpu", 800, 95),
        ("shakespeare-gpu model.context=8192 batch_size=3", 1200, 200),  # the pointer's chunks
        ("default data=wikitext-2 model=llama", 400, 2),
    ],
)
def test_a_recipe_keeps_its_counts(script, case, launches, gigabytes):
    recipe, *overrides = case.split()
    counts = script["count"](recipe, overrides)
    assert counts["syncs"] == counts["unaligned_share"] == 0
    assert counts["launches"] <= launches
    assert counts["traffic_bytes"] <= gigabytes * 1e9


def test_the_count_notices_what_it_guards_against(script, monkeypatch):
    monkeypatch.setattr("heldout.nets.lstm.has_bfloat16_rnn", lambda: True)
    monkeypatch.setattr("heldout.nets.head._ALIGNMENT", 1)
    monkeypatch.setattr("heldout.nets.head.to_device", lambda tensor, device: tensor.to(device))
    counts = script["count"]("default", ["data=wikitext-2", "model=lstm", "model.context=32"])
    assert counts["launches_by_operator"]["_thnn_fused_lstm_cell"] == 32
    assert counts["syncs"] == 15  # the first softmax's entries, and two copies for each of 7 tails
    assert counts["unaligned_share"] > 0.1
