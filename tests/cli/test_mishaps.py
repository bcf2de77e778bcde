import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import CASES, HELDOUT, ROOT, TINY, finish, prose

from heldout.runs.folder import Run


@pytest.mark.parametrize("kind", ["ngram", pytest.param("transformer", marks=pytest.mark.slow)])
def test_training_finishes_when_nobody_reads_its_log(text_file, kind):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*HELDOUT, "train", "data=custom", f"data.path={text_file}", *TINY[kind], "out=run"]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert Run("run").finished


def test_rows_are_all_written_when_only_the_log_is_closed(trained):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*HELDOUT, "score", trained["ngram"], CASES / "nan.jsonl"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer)
    os.close(writer)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2)


@pytest.mark.slow
def test_absurd_numbers_are_refused_or_harmless(text_file):
    """In a process of its own, whose memory and time are capped."""
    program = [sys.executable, ROOT / "tests/cli/absurd.py", text_file]
    assert int(finish(program).split()[-1]) > 100


def test_a_test_text_that_differs_is_refused_and_validation_still_works(train, cli):
    Path("a.jsonl").write_text("".join(json.dumps(e) + "\n" for e in prose(100).splitlines()))
    train("data.path=a.jsonl", "data.split=[0.8,0.1,0.1]", "out=run", model="ngram")
    with Run("run").updating() as record:
        record.splits["test"] = "another"
    assert cli("eval", "run", "--split", "test").refused("has changed")
    assert cli("eval", "run").code == 0


@pytest.mark.parametrize("content", ["", "text\n", "id,text\n1,\n"])
def test_a_file_with_no_text_says_so(cli, trained, content):
    Path("a.csv").write_text(content)
    assert cli("score", trained["ngram"], "a.csv").refused("holds no text")
    assert cli("eval", trained["ngram"], "--text", "a.csv").refused("holds no text")
    assert cli("data", "data=custom", "data.path=a.csv").refused("holds no text")


def test_only_heldouts_own_leftovers_are_cleared_from_a_folder(train):
    Path("run").mkdir()
    for name in (".thesis.partial", ".meta.json.0123abcd.partial"):
        Path("run", name).touch()
    train("out=run", model="ngram")
    assert [each.name for each in Path("run").glob(".*.partial")] == [".thesis.partial"]


@pytest.mark.slow
def test_the_command_to_continue_is_quoted_and_runs(train, cli, signal_at):
    name = "my 'run'; touch x $(y),é"
    with signal_at(3):
        printed = train(f"out={name}", ok=False).err.partition("To continue: ")[2].splitlines()[0]
    words = finish(["sh", "-c", f"printf '%s\\n' {printed}"]).splitlines()
    assert cli(*words[1:]).code == 0
    assert Run(name).finished
    assert not Path("x").exists()
