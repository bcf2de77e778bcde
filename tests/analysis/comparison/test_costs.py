"""What a run records of its cost, and what `compare` makes of it."""

import pytest
from safetensors.numpy import load
from support import prose

from heldout.runs.folder import Run
from heldout.runs.record import Cost

ROUND = {"parameters": 10_000, "embedding_parameters": 8000, "train_tokens": 1000}
ROUND |= {"train_flops": 1_000_000, "train_seconds": 100.0}


def rows_of(cli, *runs):
    return {row["name"]: row for row in cli("compare", *runs, "--json").json()["runs"]}


def test_the_recorded_cost_is_that_of_a_count_by_hand(cli, trained, mixed):
    rows = rows_of(cli, *trained.values(), mixed)
    transformer, lstm, ngram = (rows[str(trained[k])] for k in ("transformer", "lstm", "ngram"))
    width, context, hidden, tokens = 16, 16, 24, 120 * 6 * 16  # steps, batch size and context
    head = width * 256  # a character tokenizer falls back on bytes
    # A weight costs 2 FLOPs forward and 4 backward. Attention has two products over the context.
    block = 4 * width**2 + 2 * 3 * width**2 + 2 * context * width
    pointer = width**2 + context * width  # its queries, and their products with the keys
    assert transformer["train_tokens"] == lstm["train_tokens"] == tokens
    assert transformer["train_flops"] == 6 * (block + pointer + head) * tokens
    assert (
        lstm["train_flops"] == 6 * (4 * hidden * (width + hidden) + hidden * width + head) * tokens
    )
    weights = Run(trained["transformer"]).model(lambda _, content: load(content))
    del weights["net.embedding.is_in_word"]  # a buffer
    assert transformer["parameters"] == sum(each.size for each in weights.values())
    assert transformer["embedding_parameters"] == 2 * head + (64 + 32) * width  # hashed tables

    assert ngram["train_tokens"] == pytest.approx(0.8 * len(prose(2500)), abs=300)
    assert ngram["train_flops"] is None
    mixture = rows[str(mixed)]
    assert mixture["train_flops"] == transformer["train_flops"] + lstm["train_flops"]
    seconds = sum(row["train_seconds"] for row in (transformer, lstm, ngram))
    assert mixture["train_seconds"] == pytest.approx(seconds, abs=2e-3)


def test_a_cost_that_is_not_known_is_null_and_draws_no_note(cli, make_run):
    make_run("known", 2.0)
    make_run("unknown", 2.1, {"model.layers": 2}, cost=dict.fromkeys(Cost.model_fields))
    row = rows_of(cli, "known", "unknown")["unknown"]
    assert [key for key in Cost.model_fields if row[key] is not None] == ["parameters"]
    assert "costs differ" not in cli("compare", "known", "unknown").out


@pytest.mark.parametrize(
    ("cost", "phrase"),
    [
        ({"train_flops": 1_090_000, "train_tokens": 905, "train_seconds": 109.0}, None),
        ({"train_flops": 1_110_000}, "with 11% more FLOPs"),
        ({"train_tokens": 890}, "with 11% fewer training tokens"),
        ({"parameters": 30_000}, "with 3.0 times the parameters"),
        ({"parameters": 10_500}, "with 25% more non-embedding parameters"),
        ({"train_seconds": 120.0}, "with 20% more training time"),
    ],
)
def test_a_note_names_each_cost_that_differs_by_over_a_tenth(cli, make_seeds, cost, phrase):
    make_seeds("s/base", [2.0, 2.0], cost=ROUND)
    make_seeds("s/deep", [1.9, 1.9], {"model.layers": 2}, cost=ROUND | cost)
    notes = cli("compare", "s", "--baseline", "s/base0", "--json").json()["notes"]
    found = [note.partition(": ")[2].partition(". ")[0] for note in notes if "costs differ" in note]
    assert found == ([f"s/deep0 was trained {phrase}"] if phrase else [])


def test_times_that_overlap_between_seeds_are_not_called_unequal(cli, make_run):
    for name, layers, seconds in [("base", 1, (100.0, 150.0)), ("deep", 2, (140.0, 190.0))]:
        for seed, each in enumerate(seconds):
            cost = {"train_seconds": each}
            make_run(f"s/{name}{seed}", 3 - layers, {"model.layers": layers}, seed, cost=cost)
    assert rows_of(cli, "s")["s/deep0"]["train_seconds"] == 165
    assert "costs differ" not in cli("compare", "s").out
