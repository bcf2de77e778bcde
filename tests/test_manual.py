"""The README and the manual stay true: their commands run, and their links lead somewhere."""

import argparse
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT, prose

from heldout.cli.arguments import make_parser

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
MANUAL = "\n".join(PAGES.values())
SHORT_JOB = ["data=custom", "data.path=my.txt", "trainer=cpu", "budget.steps=2", "batch_size=4"]
SHORT_JOB += ["sample_tokens=2"]
FEW_RUNS = ["--seeds=2", "--tune=none"]


def commands(page):
    """Return the arguments of each `./run.sh` command in a page's shell blocks."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", PAGES[ROOT / page], re.S))
    lines = [shlex.split(line, comments=True) for line in blocks.replace("\\\n", "").splitlines()]
    return [line[1:] for line in lines if line[:1] == ["./run.sh"]]


def shortened(command):
    """Return a command that trains for a few steps on a small text, with fewer runs."""
    if command[0] not in ("train", "data", "study"):
        return command
    replaced = r"data=|data\.path=|budget\.|trainer\.max_steps="
    kept = [each for each in command if not re.match(replaced, each)]
    kept = [each.replace("24,48,96", "12,24") for each in kept]
    return [kept[0], *SHORT_JOB, *kept[1:], *(FEW_RUNS if command[0] == "study" else [])]


@pytest.fixture
def texts(monkeypatch, own_cache):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("my.txt").write_text(prose(1500))
    Path("other.txt").write_text(prose(5, seed=1))


@pytest.mark.slow
def test_the_readmes_commands_run(cli, texts):
    pytest.importorskip("transformers")
    for command in commands("README.md"):
        # The demo has tests of its own, and tests download nothing.
        if command[0] not in ("demo", "test") and not command[1].startswith("hf:"):
            result = cli(*shortened(command))
            assert result.code == 0, result.err


@pytest.mark.slow
def test_the_tutorial_ends_with_its_table_and_its_plot(cli, texts):
    [module] = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/test-a-change.md"], re.S)
    Path("swiglu.py").write_text(module)
    results = [cli(*shortened(command)) for command in commands("docs/test-a-change.md")]
    sys.modules.pop("swiglu", None)
    assert [each.code for each in results] == [0, 0], [each.err for each in results]
    assert "SwiGLU" in results[0].out.splitlines()[-1]
    table = Path("runs/swiglu/table.tex").read_text()
    assert "swiglu.SwiGLU &" in table  # with no hash of its code after it
    assert any("compute" in path.name for path in Path("figures").glob("*.pdf"))


def test_the_bigram_by_hand_prints_what_its_tutorial_shows(cli, own_cache):
    page = PAGES[ROOT / "docs/ngrams.md"]
    for text, name in re.findall(r"^printf '(.*)' > (\S+)$", page, re.M):
        Path(name).write_text(text.replace("\\n", "\n"))
    [command] = [each for each in commands("docs/ngrams.md") if "out=runs/bigram" in each]
    [shown] = re.findall(r"```\n(Validation on valid.txt.*?)```", page, re.S)
    assert shown in cli(*command).out


def test_a_run_folder_holds_the_files_that_its_page_lists(cli, texts):
    assert cli(*shortened(commands("docs/run-folder.md")[0])).code == 0
    [shown] = re.findall(r"ls -F .*?```\n\n```\n(.*?)```", PAGES[ROOT / "docs/run-folder.md"], re.S)
    found = [each.name + "/" * each.is_dir() for each in Path("runs/lstm").glob("[!.]*")]
    assert sorted(found) == shown.split()


def anchors(text):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(
            r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"```.*?```", "", text, flags=re.S)
        ):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    index = PAGES[ROOT / "README.md"]
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in index]


def test_every_flag_is_in_the_manual():
    [subcommands] = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    flags = {
        action.option_strings[0]
        for parser in subcommands.choices.values()
        for action in parser._actions
        if action.option_strings and action.dest != "help"
    }
    assert len(flags) > 40
    assert not [flag for flag in sorted(flags) if not re.search(rf"{flag}(?![\w-])", MANUAL)]


def leaf_keys(section):
    for key, value in section.items():
        yield from leaf_keys(value) if isinstance(value, dict) else [key]


def test_every_config_key_is_in_the_manual():
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.S))
    missing = set()
    for path in ROOT.glob("configs/**/*.yaml"):
        config = yaml.safe_load(path.read_text("utf-8")) or {}
        # Hydra, Lightning's loggers and torch document their own arguments.
        if not {"hydra", "logger"} & set(path.relative_to(ROOT).parts):
            own = {key: value for key, value in config.items() if key not in ("defaults", "hydra")}
            missing |= {key for key in leaf_keys(own) if not re.search(rf"\b{key}\b", code)}
    assert not missing
