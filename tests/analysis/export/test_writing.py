import shutil
import sys
from pathlib import Path

import pytest
from support import finish

from heldout.analysis.export import arpa
from heldout.runs.folder import Run

KILLED_WHILE_WRITING = """
import os, signal, sys
from heldout.analysis.export import arpa
import heldout
arpa.metered = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
heldout.load("run").export("arpa", "run/a.arpa")
"""


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_left(train, cli, trained, mixed):
    def export(run, format="arpa", out="out"):
        return cli("export", run, "--format", format, "--out", out)

    assert export(mixed).refused("--format heldout")
    assert export(trained["lstm"]).refused("--format transformers")
    assert export(trained["ngram"], "transformers").refused("--format arpa")
    train("model.smoothing=add-k", "out=run", model="ngram")
    assert export("run").refused("kneser-ney")
    Path("mine").write_text("mine")
    assert export(trained["ngram"], out="mine").refused("mine")
    assert sorted(each.name for each in Path().iterdir()) == ["mine", "run"]
    assert Path("mine").read_text() == "mine"


@pytest.mark.parametrize(
    ("kind", "format", "names"),
    [
        ("ngram", "arpa", ["a.bin", "a.KLM", "a.arpa.zst", "a.zip", "a.tar.gz", "a.gz.gz"]),
        ("lstm", "transformers", ["a.safetensors", "a.tar.gz", "a.gguf", "a.arpa"]),
    ],
)
def test_a_name_that_promises_another_type_of_file_is_refused(cli, trained, kind, format, names):
    for name in names:
        result = cli("export", trained[kind], "--format", format, "--out", name)
        assert result.refused(name)
    assert not any(Path().iterdir())
    assert cli("export", trained[kind], "--format", format, "--out", "model-0.5b").code == 0


def test_what_a_killed_export_left_is_cleared(cli, trained):
    shutil.copytree(trained["ngram"], "run")
    finish([sys.executable, "-c", KILLED_WHILE_WRITING], code=-9)
    [leftover] = Path("run").glob(".a.arpa.*")
    shutil.copytree(leftover, leftover.name)
    assert cli("eval", "run", "--split", "test").code == 0
    assert Run("run").has_scores("test")
    assert not leftover.exists()
    # Outside a run's folder, the next export to the same name clears it.
    assert cli("export", "run", "--format", "arpa", "--out", "a.arpa").code == 0
    assert sorted(each.name for each in Path().iterdir()) == ["a.arpa", "run"]


def test_an_export_that_is_still_running_is_not_cleared(cli, trained, monkeypatch):
    def write_and_lock_the_run(model, path, write=arpa.write):
        write(model, path)
        with Run("run").locked():
            pass

    shutil.copytree(trained["ngram"], "run")
    monkeypatch.setattr(arpa, "write", write_and_lock_the_run)
    assert cli("export", "run", "--format", "arpa", "--out", "run/a.arpa").code == 0
    assert Path("run/a.arpa").read_text("utf-8").endswith("\\end\\\n")
