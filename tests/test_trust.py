"""Nothing that is stored runs code unasked, whichever command or function reads it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import TINY, TINY_MIXTURE, prose

import heldout
from heldout.cli import main
from heldout.runs.folder import Run

STRANGER = """
import pathlib
import lightning, torch, heldout

pathlib.Path("marker").touch()

class Net(heldout.Transformer): ...
class MLP(heldout.MLP): ...
class SGD(torch.optim.SGD): ...
class Callback(lightning.Callback): ...
class Logger(lightning.pytorch.loggers.CSVLogger): ...
"""
SHORT = ["budget.steps=2", "sample_tokens=0", "context_mixing=false"]
RESUME = "train out=run resume=true"
REPEAT = "train --config-path run --config-name config out=again resume=false"

FROM_FOLDER = "train --config-dir run --config-name config out=again resume=false"


def forget():
    for name in [each for each in sys.modules if each.endswith("stranger")]:
        del sys.modules[name]
    Path("marker").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def originals(tmp_path_factory, isolated_environment):
    """A study whose change is the stranger's part, a run with a stock net, and their text."""
    folder = tmp_path_factory.mktemp("stranger")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr("heldout.analysis.report.page.write_report", lambda *_, **__: None)
        Path("stranger.py").write_text(STRANGER)
        Path("text.txt").write_text(prose(700))
        job = ["data=custom", "data.path=text.txt", "data.split=[0.6,0.2,0.2]"]
        job += ["data.score_repeats=true", *TINY["transformer"], *SHORT]
        change = ["--change", "+model.mlp._target_=stranger.MLP", "--tune=none", "--seeds=1"]
        assert main.run(["study", *job, *change, "out=study"]) == 0
        shutil.copytree(next(Path("study").glob("MLP*/*/seed-1")), "own")
        shutil.copytree("study/baseline/default/seed-1", "run")
        forget()
    return folder


@pytest.fixture(autouse=True)
def received(originals, work_in_a_temporary_folder, monkeypatch, undrawn):
    shutil.copytree(originals, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__py*"))
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget()


def edit(path, **values):
    content = yaml.safe_load(Path(path).read_text()) if path.endswith("yaml") else read(path)
    for key, value in values.items():
        *sections, name = key.split(".")
        target = content
        for section in sections:
            target[section] = target = target.get(section) or {}
        target[name] = value
    Path(path).write_text((yaml.safe_dump if path.endswith("yaml") else json.dumps)(content))


def read(path):
    return json.loads(Path(path).read_text())


def stop(folder):
    edit(f"{folder}/meta.json", status="interrupted")


def status(cli, use):
    if isinstance(use, str):
        result = cli(*use.split())
        assert result.code == 0 or result.refused("trust"), result.err
        return result.code
    try:
        use()
    except heldout.HeldoutError as error:
        return 2 if "trust" in str(error) else error
    return 0


def from_checkpoint(folder, **keywords):
    return heldout.LanguageModule.load_from_checkpoint(Run(folder).checkpoint, **keywords)


FUNCTIONS = {
    "load()": lambda: heldout.load("own"),
    "train()": lambda: heldout.train("init_from=own"),
    "study()": lambda: heldout.study("study", test=True),
    "compare()": lambda: heldout.compare("own", "run"),
    "load_from_checkpoint()": lambda: from_checkpoint("own"),
}
REFUSED = [
    *("eval own", "eval own --adapt", "score own text.txt", "generate own", "next own"),
    *("mix own run --out new", "eval study --split test", "train init_from=own"),
    *("study study --test", "study study --seeds 2", "study study/study.yaml out=new"),
    "study init_from=own --change lr_scale=2",
    *("train out=stopped resume=true", "demo out=stopped resume=true experiment=null"),
    "train --config-path own --config-name config out=new resume=false",
    *("load()", "train()", "study()", "load_from_checkpoint()"),
]
ALLOWED = [
    *("compare own run", "compare study", "compare()", "report own run", "study study"),
    *("eval run --data own", "data init_from=own", "train out=own resume=true"),
    "export own --format heldout --out new",
]


@pytest.mark.parametrize("name", [*REFUSED, *ALLOWED])
def test_a_file_with_a_modules_name_lets_no_command_run_the_saved_one(cli, name):
    Path("stranger.py").write_text("unrelated = True\n")
    stop(shutil.copytree("own", "stopped"))
    assert status(cli, FUNCTIONS.get(name, name)) == (2 if name in REFUSED else 0)
    assert not Path("marker").exists()
    assert not list(Path("study").rglob("test.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["next own --trust-code", "study study --test trust_code=true", f"{RESUME} trust_code=true"],
)
def test_on_trust_the_saved_code_runs(cli, command):
    Path("stranger.py").unlink()
    shutil.rmtree("run")
    stop(shutil.copytree("own", "run"))
    assert status(cli, command) == 0
    assert Path("marker").exists()


CALL = {"_target_": "builtins.open", "_args_": ["marker", "w"]}
PLANTED = {
    "model._target_": "stranger.Net",
    "model.mlp._target_": "stranger.MLP",
    "optimizer._target_": "stranger.SGD",
    "callbacks.theirs._target_": "stranger.Callback",
    "logger._target_": "stranger.Logger",
    "trainer.plugins": [CALL],
    "callbacks.timer": {"_target_": "lightning.pytorch.callbacks.Timer", "duration": CALL},
    "trainer.profiler": {"_target_": "heldout.runs.writing.subprocess.Popen"},
}


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [
        *((RESUME, *each) for each in PLANTED.items()),
        (REPEAT, "callbacks.theirs._target_", "stranger.Callback"),
        (REPEAT, "hydra.callbacks.theirs", CALL),
        (REPEAT, "hydra.searchpath", ["pkg://stranger"]),
        (REPEAT, "data.path", "${oc.env:HOME}"),
        (FROM_FOLDER, "model.mlp._target_", "stranger.MLP"),
        (FROM_FOLDER, "hydra.callbacks.theirs", CALL),
        ("train -cd . -cn run/config out=again", "data.path", "${oc.env:HOME}"),
    ],
)
def test_a_stored_config_imports_nothing_even_if_it_asks_to_be_trusted(cli, command, key, value):
    stop("run")
    edit("run/config.yaml", **{key: value, "trust_code": True})
    assert status(cli, command) == 2
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("route", "content"),
    [
        ("--config-dir study", "# @package _global_\nmodel: {mlp: {_target_: stranger.MLP}}"),
        ("hydra.searchpath=[run]", "# @package _global_\nmodel: {_target_: stranger.Net}"),
        ("--config-dir run", f"# @package hydra.callbacks.theirs\n{json.dumps(CALL)}"),
    ],
)
def test_nor_does_a_groups_file_in_a_run_or_a_study(cli, route, content):
    for folder in ("run/experiment", "study/experiment"):
        Path(folder).mkdir()
        Path(folder, "theirs.yaml").write_text(content + "\ntrust_code: true" * ("_gl" in content))
    assert status(cli, f"train experiment=theirs data=custom data.path=text.txt {route}") == 2
    assert not Path("marker").exists()


def test_a_module_that_came_with_a_run_is_not_the_users_own(cli):
    Path("stranger.py").rename(Path("download").mkdir() or "download/stranger.py")
    stop(shutil.move("run", "download"))
    Path("download/run/code/download").mkdir(parents=True)
    shutil.copy("download/stranger.py", "download/run/code/download")
    edit("download/run/config.yaml", **{"model._target_": "download.stranger.Net"})
    assert status(cli, "train out=download/run resume=true") == 2
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "override",
    [
        "+callbacks={theirs:{_target_:builtins.open,_args_:[marker,w]}}",
        "++hydra.callbacks.theirs._target_=stranger.Callback",
        "hydra.launcher._target_=stranger.Callback",
        "hydra.launcher.setup=['touch marker']",
        "hydra.searchpath=[pkg://stranger]",
        "model.nets=[stranger.Net]",
        "data.path=${oc.env:HOME}",
        "experiment=../../elsewhere",
    ],
)
def test_nor_does_a_stored_study(cli, override):
    saved = yaml.safe_load(Path("study/study.yaml").read_text())["overrides"]
    Path("stranger.py").write_text(STRANGER + "edited = True\n")
    shutil.rmtree(next(Path("study").glob("MLP*")))
    overrides = [*saved, override, "trust_code=true"]
    edit("study/study.yaml", overrides=overrides, changes=["lr_scale=2"])
    assert status(cli, "study study") == 2
    assert not Path("marker").exists()


@pytest.mark.parametrize("gives_network", [False, True])
def test_nor_does_a_checkpoint(cli, gives_network):
    keywords = {"network": from_checkpoint("run").network} if gives_network else {}
    checkpoint = torch.load(Run("run").checkpoint)
    checkpoint["hyper_parameters"]["optimizer"]["_target_"] = "stranger.SGD"
    checkpoint["hyper_parameters"]["trust_code"] = True
    torch.save(checkpoint, Run("run").checkpoint)
    assert status(cli, lambda: from_checkpoint("run", **keywords)) == 2


def test_choices_from_takes_only_what_heldout_chooses(cli):
    planted = {"model.mlp._target_": "stranger.MLP", "model.attention_dropout": 0.5}
    edit("run/meta.json", auto=[*read("run/meta.json")["auto"], *planted], chosen=planted)
    edit("run/config.yaml", **planted)
    job = ["data=custom", "data.path=text.txt", *TINY["transformer"], *SHORT]
    assert cli("train", *job, "choices_from=run", "out=new").code == 0
    assert Run("new").config()["model"]["attention_dropout"] == 0
    assert not Run("new").record.chosen.keys() & planted.keys()
    assert not Path("marker").exists()


@pytest.mark.slow
def test_so_does_a_mixtures_and_its_seeds_pool(cli):
    job = ["train", "data=custom", "data.path=text.txt", *TINY_MIXTURE, *SHORT]
    assert cli(*job, "out=first").code == 0
    assert cli(*job, "seed=1", "choices_from=first", "out=second").code == 0
    assert len(cli("compare", "first", "second", "--json").json()["runs"]) == 1
    lstm, plan = read("first/meta.json")["member_plans"]
    plan["config"]["model"]["mlp"] = {"_target_": "stranger.MLP"}
    edit("first/meta.json", member_plans=[lstm, plan])
    assert cli(*job, "choices_from=first", "out=third").code == 0
    plan["config"]["model"]["_target_"] = "stranger.Net"
    edit("first/meta.json", member_plans=[lstm, plan])
    assert cli(*job, "choices_from=first", "out=fourth").refused("stranger.Net")
    assert not Path("marker").exists()
