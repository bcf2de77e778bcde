"""The code hash follows what the training code does, wherever that code lives."""

import importlib
import shutil
import sys
from pathlib import Path

import lightning
import pytest
from support import HELDOUT, ROOT, TINY, finish, prose

import heldout
from heldout.runs.code_hashes import hash_code
from heldout.runs.folder import Run

PLAIN = "def scale(x):\n    return max(x, 2, key=None)\nclass Own:\n    def f(self): scale(1)\n"
COMMENTED = '''"""A module."""
# a comment
def scale(x):
    """Scales."""
    return max(
        x, 2, key=None
    )  # another
class Own:
    """A class."""
    def f(self):
        """A method."""
        scale(1)
'''


@pytest.mark.parametrize("in_a_file", [True, False])
def test_comments_and_docstrings_do_not_count_and_edits_do(in_a_file, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def hashes(source):
        if not in_a_file:
            exec(source, namespace := {"__name__": "__main__"})
            return hash_code([namespace["Own"]])
        Path("edited.py").write_text(source)
        try:
            return hash_code([importlib.import_module("edited").Own])
        finally:
            del sys.modules["edited"]

    assert hashes(PLAIN) == hashes(COMMENTED)
    for old, new in [("x, 2", "x, 3"), ("x, 2", "2, x"), ("max", "min"), ("key", "default")]:
        assert hashes(PLAIN) != hashes(PLAIN.replace(old, new))


class ModulesThatRun(lightning.Callback):
    """Collects the modules of heldout that run from the second step to the fourth.

    What heldout's callbacks do between two steps, such as drawing the progress bar, is left out.
    """

    def __init__(self):
        self.names, ModulesThatRun.last = set(), self

    def on_train_batch_end(self, trainer, *_):
        sys.setprofile(self.note if trainer.global_step < 4 else None)

    def note(self, frame, event, _):
        name = frame.f_globals.get("__name__", "")
        if event == "call" and name.startswith("heldout."):
            while frame and frame.f_code.co_name != "_call_callback_hooks":
                frame = frame.f_back
            if frame is None:
                self.names.add(name)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("transformer", ["optimizer.average=0.9", "tokenizer=word", "model.head.cutoffs=[4]"]),
        ("lstm", ["optimizer=sgd", "scheduler=cosine", "trainer.accumulate_grad_batches=2"]),
    ],
)
def test_every_module_that_runs_in_a_training_step_is_hashed(train, monkeypatch, model, overrides):
    monkeypatch.setattr("support.ModulesThatRun", ModulesThatRun, raising=False)
    train("+callbacks.a._target_=support.ModulesThatRun", *overrides, "out=run", model=model)
    ran = ModulesThatRun.last.names
    assert {heldout.LanguageModule.__module__, f"heldout.nets.{model}"} <= ran
    assert ran - Run("run").meta()["training"]["code_files"].keys() == set()


@pytest.mark.slow
def test_a_moved_optimizer_still_counts_and_a_comment_in_it_does_not(monkeypatch):
    shutil.copytree(ROOT / "src/heldout", "src/heldout")
    shutil.copytree(ROOT / "configs", "configs")
    [muon] = Path("src").rglob("muon.py")
    old_name = ".".join(muon.with_suffix("").parts[1:])
    moved = muon.rename("src/heldout/moved.py")
    for path in Path("src").rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace(old_name, "heldout.moved"), "utf-8")
    monkeypatch.setenv("PYTHONPATH", "src")
    Path("a.txt").write_text(prose(15))
    source = moved.read_text("utf-8")
    for seed, edited in enumerate(
        [source, "# a comment\n" + source, source.replace("3.4445", "3")]
    ):
        moved.write_text(edited, "utf-8")
        job = ["data=custom", "data.path=a.txt", *TINY["lstm"], f"seed={seed}", f"out=runs/{seed}"]
        finish([*HELDOUT, "train", *job])
    groups = {tuple(row["seeds"]): row["settings"] for row in heldout.compare("runs")["runs"]}
    assert groups.keys() == {(0, 1), (2,)}
    assert groups[2,].keys() == {"code", "code.heldout.moved"}
