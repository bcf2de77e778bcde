"""The files and commands of docs/architectures.md work as they are written."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support import ROOT, prose

from heldout import Network

GUIDE = (ROOT / "docs/architectures.md").read_text("utf-8")
FILES = dict(re.findall(r"`([\w/]+\.(?:py|yaml))`:\n\n```\w+\n(.*?)```", GUIDE, re.S))
COMMANDS = re.findall(r"```sh\n(.*?)```", GUIDE, re.S)
SHORT_JOB = ["data=custom", "data.path=a.txt", "trainer.max_steps=2", "sample_tokens=2"]
SHORT_JOB += ["batch_size=4"]


@pytest.fixture(autouse=True)
def files_of_the_guide(work_in_a_temporary_folder, monkeypatch):
    assert len(FILES) == GUIDE.count("```python") + GUIDE.count("```yaml")
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    for path, text in (FILES | {"a.txt": prose(40)}).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    yield
    for path in FILES:
        sys.modules.pop(Path(path).stem, None)


@pytest.mark.parametrize(
    "commands",
    [COMMANDS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in COMMANDS[1:])],
    ids=lambda commands: re.search(r"out=runs/(\S+)", commands)[1],
)
def test_the_commands_run(commands, cli):
    for line in commands.splitlines():
        _, command, *arguments = shlex.split(line)
        result = cli(command, *arguments, *(SHORT_JOB if command == "train" else ()))
        assert result.code == 0, result.err


def test_training_refuses_a_net_that_sees_the_future(cli):
    Path("gru.py").write_text(FILES["gru.py"].replace("(tokens)", "(tokens.flip(1))"))
    assert cli("train", "--config-dir=my_configs", "model=gru", *SHORT_JOB).refused("the future")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("model.mlp._target_=swiglu.SwiGLU", "+model.mlp._target_="),
        ("model._target_=gpt.GPT", "--config-dir"),
        ("model._target_=swiglu.SwiGLU", "heldout.Net"),
    ],
)
def test_a_likely_slip_is_answered_with_its_fix(override, fix, cli):
    assert cli("train", override, *SHORT_JOB).refused(fix)


def test_what_a_net_prints_stays_out_of_the_results(capsys):
    talking = FILES["gru.py"].replace("super().__init__()", "super().__init__(); print('built')")
    Path("gru.py").write_text(f"{talking}print('imported')\n")
    Network("gru.GRU", 20)
    assert capsys.readouterr() == ("", "imported\nbuilt\n")
