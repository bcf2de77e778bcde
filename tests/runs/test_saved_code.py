"""A run keeps the user's own source files, and always computes with that copy."""

import inspect
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
from support import HELDOUT, TINY, finish, losses, prose, skip_the_sample_of_mix

import heldout
from heldout.runs.folder import Run
from heldout.support import user_code
from heldout.support.importing import import_class

PART = """
import torch
import my_lib.deep.factor

class Scaled(torch.nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        from my_late import shift
        return self.linear(x) * my_lib.deep.factor.FACTOR + shift
"""
FILES = {
    "my_parts.py": "from my_scaled import Scaled\n",
    "my_scaled.py": PART,
    "my_late.py": "shift = 0.0\n",
    "my_lib/__init__.py": "",
    "my_lib/deep/factor.py": "from ..base import ONE\nFACTOR = ONE\n",
    "my_lib/base.py": "ONE = 1.0\n",
}
JOB = ["+model.mlp._target_=my_parts.Scaled", "budget.steps=3", "validation.max_tokens=200"]
TEXT = prose(3)


def forget():
    for name in [each for each in sys.modules if each.startswith("my_")]:
        del sys.modules[name]


def write(files):
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    forget()


def loss(folder):
    return heldout.load(folder, device="cpu", trust_code=True).evaluate(TEXT)["loss"]


@pytest.fixture(autouse=True)
def own_files(work_in_a_temporary_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(FILES | {"my_unused.py": "", "my_lib/unused.py": ""})
    yield
    forget()


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "prose.txt").write_text(prose(60))
    return path


def test_two_versions_load_together_whatever_becomes_of_the_originals(train, cli, monkeypatch):
    train(*JOB, "out=first")
    first = loss("first")
    assert user_code.changed_files({p: Path("first/code", p).read_text() for p in FILES}) == []
    assert len(list(Path("first/code").rglob("*.*"))) == len(FILES)
    write({"my_lib/base.py": "ONE = 30.0\n", "my_late.py": "shift = 0.5\n"})
    train(*JOB, "out=second")
    second = loss("second")
    assert (loss("first"), loss("second")) == (first, second)
    assert first != second

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for name in ("first", "second"):
        shutil.move(f"../{name}", name)
    forget()
    assert (loss("first"), loss("second")) == (first, second)
    assert not [name for name in sys.modules if name.startswith("my_")]
    assert cli("eval", "first").refused("my_parts.Scaled", "--trust-code")
    assert cli("export", "first", "--format=transformers", "--out=x").refused("model.mlp")
    assert cli("train", "init_from=first").refused("trust_code=true")
    Path("first/code/my_late.py").write_text("shift = 1\n")
    assert cli("eval", "first", "--trust-code").refused("my_late.py", "not the file")


@pytest.mark.slow
def test_a_requeued_job_needs_no_trust_after_an_edit(train, signal_at, monkeypatch):
    monkeypatch.setattr("heldout.cli.hydra_app._submitit_job", lambda: "7_0")
    with signal_at(1, signal.SIGINT):
        train(*JOB, "out=run", ok=False)
    write({"my_lib/base.py": "raise RuntimeError\n"})
    train(*JOB, "out=run")
    assert Run("run").finished


@pytest.mark.slow
def test_a_resumed_run_ignores_an_edit_and_stays_a_seed(train, signal_at, cli, monkeypatch):
    train(*JOB, "out=unbroken")
    with signal_at(1):
        train(*JOB, "out=run", ok=False)
    write({"my_lib/base.py": "ONE = 30.0\n"})
    assert cli("train", "out=run", "resume=true").refused("my_lib/base.py", "trust_code=true")
    assert "copy of my_lib/base.py" in cli("train", "out=run", "resume=true", "trust_code=true").err
    assert losses("run")[-1] == losses("unbroken")[-1]
    training = [Run(name).record.training for name in ("run", "unbroken")]
    assert training[0].code_files == training[1].code_files
    assert "my_lib.base" in training[0].code_files
    assert not training[0].resumes


@pytest.mark.slow
def test_the_copy_goes_into_checkpoints_mixtures_and_continued_runs(train, cli, monkeypatch):
    skip_the_sample_of_mix(monkeypatch)
    train(*JOB, "out=first")
    write({"my_lib/base.py": "ONE = 30.0\n"})
    train(*JOB, "out=second")
    assert cli("mix", "first", "second", "--out=mixed", "--trust-code").code == 0
    train("init_from=first", "trust_code=true", "out=continued")
    assert Path("continued/code/my_lib/base.py").read_text() == FILES["my_lib/base.py"]

    load = heldout.LanguageModule.load_from_checkpoint
    __import__("my_parts")
    with pytest.raises(heldout.HeldoutError, match=r"another version of my_lib/base\.py"):
        load(Run("first").checkpoint)
    module = load(Run("first").checkpoint, trust_code=True)
    assert module.network.code == FILES

    mixed = loss("mixed")
    for each in ("first", "second", "my_lib"):
        shutil.rmtree(each)
    forget()
    assert loss("mixed") == mixed


def test_a_module_imported_before_its_edit_is_not_taken_for_the_saved_one(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("my_net.py").write_text("class Own: version = 1\n")
    __import__("my_net")
    Path("my_net.py").write_text(edited := "class Own: version = 2\n")
    with user_code.using({"my_net.py": edited}):
        assert import_class("my_net.Own", "").version == 2
    assert import_class("my_net.Own", "").version == 1


def test_saved_code_shows_its_own_lines():
    source = "def fail():\n    return 1 / 0\n"
    with user_code.using({"my_gone/deep.py": source}):
        fail = import_class("my_gone.deep.fail", "")
    assert inspect.getsource(fail) == source
    with pytest.raises(ZeroDivisionError) as raised:
        fail()
    assert "return 1 / 0" in "".join(traceback.format_exception(raised.value))


def test_saved_code_stays_inside_its_folder():
    with pytest.raises(heldout.HeldoutError, match=r"outside\.py"):
        Run("run").write_model({"code": {"../outside.py": ""}}, b"")


def test_a_file_with_a_librarys_name_is_not_taken_for_it():
    Path("random.py").write_text("class Own: ...\n")
    import_class("my_parts.Scaled", "")
    with pytest.raises(heldout.HeldoutError, match="'random' has no"):
        import_class("random.Own", "")


SCRIPT = """
import heldout, my_late

class Own(heldout.Transformer):
    def forward(self, tokens, state=None):
        hidden, state = super().forward(tokens, state)
        return -hidden + my_late.shift, state

if __name__ == "__main__":
    import sys
    heldout.train(*sys.argv[1:], "model._target_=__main__.Own", "out=run")
"""


@pytest.mark.slow
def test_a_net_from_a_script_loads_without_running_the_script(text_file, cli):
    Path("script.py").write_text(SCRIPT)
    finish(
        [sys.executable, "script.py", "data=custom", f"data.path={text_file}", *TINY["transformer"]]
    )
    os.remove("script.py")
    os.remove("my_late.py")
    result = cli("eval", "run", "--trust-code", "--json").json()
    assert result["loss"] == pytest.approx(Run("run").summary()["validation"]["loss"], abs=1e-6)


@pytest.mark.slow
def test_the_command_finds_a_part_beside_files_that_are_named_like_libraries(text_file):
    write(dict.fromkeys(["numpy.py", "torch.py", "yaml.py", "argparse.py"], "raise SystemExit(7)"))
    job = ["data=custom", f"data.path={text_file}", *TINY["transformer"], *JOB, "out=run"]
    finish([*HELDOUT, "train", *job])


def test_a_module_that_only_passes_a_stock_part_on_stays_out_of_later_nets(monkeypatch):
    Path("my_alias.py").write_text("from heldout import MLP\n")
    monkeypatch.syspath_prepend(Path.cwd())
    aliased = heldout.Network(heldout.Transformer, 9, mlp={"_target_": "my_alias.MLP"})
    assert list(aliased.code) == ["my_alias.py"]
    assert heldout.Network(heldout.Transformer, 9).code == {}
