"""Runs pool across refactorings of heldout, and never across a change to what it learns."""

import shutil
from pathlib import Path

import pytest
import torch
from support import HELDOUT, ROOT, TINY, finish, losses, prose

import heldout
from heldout.runs.folder import Run
from heldout.training.records import code_version

ADVICE = "What heldout learns has changed. Raise TRAINING_VERSION, and update the expected values."
# Dropout stays off, since its masks depend on the processor. The probe covers it.
PINNED = [
    *("model.input_dropout=0", "model.head.tied=false", "model.head.dropout=0"),
    *("model.head.cutoffs=[8]", "optimizer.lr=0.03", "optimizer.embedding_lr=0.02"),
    *("optimizer.other_lr=0.01", "optimizer.momentum=0.9", "optimizer.beta2=0.99"),
    *("optimizer.epsilon=1e-4", "optimizer.weight_decay=0.1", "optimizer.warmup_steps=2"),
    *("optimizer.embedding_weight_decay=0.2", "optimizer.decay_share=0.5"),
    *("trainer.max_steps=8", "trainer.val_check_interval=1.0", "data.path=short.txt"),
    *("data.split_by=contiguous", "data.score_repeats=true"),
]
JOBS = {
    "transformer": ["tokenizer=char", "model.ngram_dropout=0", "model.head.pointer=true"],
    "lstm": [
        *("tokenizer=word", "scheduler=cosine", "optimizer.average=0.5"),
        "trainer.accumulate_grad_batches=2",
    ],
}
# The last training loss and validation loss of each job, by training version.
LOSSES = {1: {"transformer": (2.697767, 2.343687), "lstm": (2.720934, 2.48857)}}


@pytest.mark.parametrize("model", JOBS)
def test_a_job_learns_what_its_training_version_says(train, model):
    Path("short.txt").write_text(prose(200))
    train(*PINNED, *JOBS[model], "out=run", model=model)
    expected = LOSSES[code_version.TRAINING_VERSION][model]
    assert losses("run")[-1][1:] == pytest.approx(expected, abs=1e-4), ADVICE
    assert Run("run").record.training.code_files == {"heldout": str(code_version.TRAINING_VERSION)}


def test_the_probe_gives_the_versions_result_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    result = code_version.probe()
    assert torch.equal(torch.get_rng_state(), before)
    # The number of a net's settings may change without the version.
    assert result == pytest.approx(code_version.PROBE_RESULT, rel=5e-6), f"{ADVICE} Now: {result}"


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        ("heldout.training.optimizers._A", 3.44),
        ("heldout.nets.embedding._INIT_STD", 0.5),
        ("heldout.nets.lstm.locked_dropout", lambda x, *_: x),
        ("heldout.nets.transformer.MLP.forward", lambda self, x: x),
        ("heldout.nets.transformer.MLP.forward", lambda self, x: 1 / 0),
    ],
)
def test_an_edit_to_heldout_shows_in_the_version(monkeypatch, name, edited):
    monkeypatch.setattr(name, edited)
    monkeypatch.setattr(code_version, "_PACKAGE", Path())  # hashing the real source takes long
    assert code_version.training_version.__wrapped__().startswith(
        f"{code_version.TRAINING_VERSION}+"
    )


@pytest.mark.slow
def test_in_a_checkout_a_refactoring_pools_and_an_edit_does_not(monkeypatch):
    shutil.copytree(ROOT / "src/heldout", "src/heldout")
    shutil.copytree(ROOT / "configs", "configs")
    monkeypatch.setenv("PYTHONPATH", "src")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("a.txt").write_text(prose(15))
    file = Path("src/heldout/training/optimizers.py")
    source = file.read_text("utf-8")
    edits = [("", ""), ("_NEWTON_SCHULZ_STEPS", "_ITERATIONS"), ("3.4445", "3")]
    for seed, (old, new) in enumerate(edits):
        assert old in source
        file.write_text(source.replace(old, new), "utf-8")
        job = ["data=custom", "data.path=a.txt", *TINY["lstm"], f"seed={seed}", f"out=runs/{seed}"]
        finish([*HELDOUT, "train", *job])
    groups = {tuple(row["seeds"]): row["settings"] for row in heldout.compare("runs")["runs"]}
    assert groups.keys() == {(0, 1), (2,)}
    assert groups[2,].keys() == {"code", "code.heldout"}


def test_a_net_that_was_added_to_heldout_counts_by_its_file(monkeypatch):
    monkeypatch.setattr(code_version, "_PACKAGE", Path("heldout"))
    Path("heldout/nets").mkdir(parents=True)
    hashes = []
    for source in ("SIZE = 1", "SIZE = 1  # a comment", "SIZE = 2"):
        Path("heldout/nets/mine.py").write_text(source)
        hashes.append(code_version.heldouts_code(["heldout.nets.mine"])["heldout.nets.mine"])
    assert hashes[0] == hashes[1] != hashes[2]
