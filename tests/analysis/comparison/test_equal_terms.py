"""Results are ranked only if they scored the same tokens, and judged only if scored alike."""

import dataclasses
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import prose

from heldout.cli import main
from heldout.runs.folder import Run

RECORDS = list(filter(None, prose(60).splitlines()))
HELD_OUT = RECORDS[-6:]
SLOW = pytest.mark.slow


def write_records(path, records):
    Path(path).write_text("".join(json.dumps({"text": each}) + "\n" for each in records))


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory, gpt2_folder):
    """A run on records, whose learning rate is too low to change the base model's weights."""
    folder = tmp_path_factory.mktemp("fine_tuned")
    parts = {"path": RECORDS[:-12], "test": RECORDS[-12:-6], "validation": HELD_OUT}
    for key, records in parts.items():
        write_records(folder / f"{key}.jsonl", records)
    data = ["data=custom", *(f"data.{key}={folder / key}.jsonl" for key in parts)]
    steps = ["trainer.max_steps=1", "optimizer.lr=1e-20", "sample_tokens=0"]
    assert main.run(["train", f"init_from=hf:{gpt2_folder}", *data, *steps, f"out={folder}/r"]) == 0
    return folder / "r"


@pytest.fixture
def shell(cli, monkeypatch, fine_tuned, gpt2_folder, undrawn):
    """Runs a command line, so that --out records it. BASE is the base model of the run `run`."""
    shutil.copytree(fine_tuned, "run")
    write_records("held.jsonl", HELD_OUT)
    write_records("test.jsonl", RECORDS[-12:-6])

    def run(line):
        words = shlex.split(line.replace("BASE", f"hf:{gpt2_folder}").removeprefix("heldout "))
        monkeypatch.setattr(sys, "argv", ["heldout", *words])
        return cli(*words)

    return run


def change_scores(folder, drop_tokens=0, **protocol):
    scores = Run(folder).scores("text")
    changed = dataclasses.replace(
        scores,
        log_probs=scores.log_probs[drop_tokens:],
        byte_lengths=scores.byte_lengths[drop_tokens:],
        protocol=dataclasses.replace(scores.protocol, **protocol),
    )
    Run(folder).write_scores("text", changed)


@pytest.mark.parametrize(
    ("tuned", "base", "compared"),
    [
        pytest.param("--text held.jsonl --out a", "--text held.jsonl", "a b", marks=SLOW),
        ("", "--text held.jsonl --window 8", "run b"),
        pytest.param("--split test", "--text test.jsonl", "run b --split test", marks=SLOW),
    ],
)
def test_the_commands_of_the_refusal_make_equal_weights_tie(shell, tuned, base, compared):
    assert shell(f"eval run {tuned}").code == shell(f"eval BASE {base} --out b").code == 0
    summary = Run("run").summary()
    assert shell(f"report {compared}").refused("end token")
    result = shell(f"compare {compared}")
    assert result.refused("end token", "scored none")
    *evaluations, comparison = map(str.strip, result.err.partition("run:\n")[2].splitlines())
    assert [shell(each).code for each in evaluations] == [0] * len(evaluations)
    found = shell(f"{comparison} --json").json()
    assert found["unit"] == "nats per token"
    assert found["differences"][0]["difference"] == pytest.approx(0, abs=1e-5)
    assert {row["settings"].get("end_token") for row in found["runs"]} == {False, None}
    assert Run("run").summary() == summary
    assert shell(comparison.replace("compare", "report", 1)).code == 0
    assert "--no-end-token" in Path("report.html").read_text().rpartition("heldout compare")[2]


def test_a_fine_tuned_models_cost_is_said_to_leave_out_pretraining(shell, trained):
    shutil.copytree(trained["lstm"], "scratch")
    Path("held.txt").write_text("\n".join(HELD_OUT).upper())
    for run in ("run", "scratch"):
        assert shell(f"eval {run} --text held.txt --no-end-token --out {run}-scores").code == 0
    notes = " ".join(shell("compare run-scores scratch-scores --json").json()["notes"])
    assert "The cost of run-scores leaves out pretraining" in notes


def test_end_tokens_at_other_places_are_refused(shell):
    write_records("joined.jsonl", ["\n".join(HELD_OUT)])
    assert shell("eval run --text joined.jsonl --out a").code == 0
    assert shell("compare run a").refused("at other places")


def test_the_hf_protocol_adds_no_end_tokens_and_ranks_only_equal_tokens(shell):
    tuned = shell("eval run --protocol hf --json --text held.jsonl --out a").json()
    base = shell("eval BASE --protocol hf --json --text held.jsonl --out b").json()
    assert (tuned["tokens"], tuned["nats"]) == (base["tokens"], pytest.approx(base["nats"]))
    assert shell("eval BASE --protocol hf --text held.jsonl --window 5 --out c").code == 0
    result = shell("compare b c --json").json()
    assert (result["unit"], result["differences"][0]["verdict"]) == (
        "nats per token",
        "not comparable",
    )
    change_scores("b", drop_tokens=3, special_tokens=False)
    assert shell("eval BASE --protocol hf --text held.jsonl --out d").code == 0
    assert shell("compare d b").refused("--protocol hf")


def test_tokens_that_differ_by_an_option_meet_in_bits_per_byte(shell):
    assert shell("eval BASE --text held.jsonl --out a").code == 0
    assert shell("eval BASE --text held.jsonl --per line --out b").code == 0
    assert shell("compare a b --json").json()["unit"] == "nats per token"
    change_scores("b", drop_tokens=1)
    result = shell("compare a b --json").json()
    assert result["unit"] == "bits per byte"
    assert "--per" in result["differences"][0]["obstacle"]


def test_an_option_of_eval_that_differs_bars_the_verdict(shell):
    def obstacle(drop_tokens=0, **protocol):
        shutil.copytree("a", "b", dirs_exist_ok=True)
        change_scores("b", drop_tokens, **protocol)
        [found] = shell("compare a b --json").json()["differences"]
        assert (found["verdict"] == "not comparable") == bool(found["obstacle"])
        return found["obstacle"] or ""

    Path("marked.txt").write_text(prose(5) + "<|endoftext|>")
    assert shell("eval BASE --text marked.txt --out a").code == 0
    assert obstacle() == obstacle(special_tokens=True) == ""  # the same tokens
    assert "--special-tokens" in obstacle(drop_tokens=1, special_tokens=True)
    assert "--adapt" in obstacle(adapt="counts")
    assert "--start-token" in obstacle(start_token_text="<s>")
    assert "--start-token" in obstacle(start_token_text=None)


def test_the_command_for_a_shared_window_replaces_the_one_that_was_typed(shell):
    for window in (4, 8):
        assert shell(f"eval BASE --text held.jsonl --window {window} --out w{window}").code == 0
    [found] = shell("compare w4 w8 --json").json()["differences"]
    command = found["obstacle"].split("`")[1]
    assert (command.count("--window"), shell(command).code) == (1, 0)
    [found] = shell("compare w4 w8-2 --json").json()["differences"]
    assert (found["obstacle"], found["difference"]) == (None, 0)
