"""The README and the manual stay true: their commands run, and their links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT, prose

PAGES = {
    path: path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
}
MANUAL = "\n".join(text for path, text in PAGES.items() if path.parent.name == "docs")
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
    replaced = r"data=|data\.path=|budget\.|trainer\.max_steps=|batch_size="
    kept = [each for each in command if not re.match(replaced, each)]
    if "--seeds" in kept:  # a flag may be given only once
        del kept[kept.index("--seeds") : kept.index("--seeds") + 2]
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
def test_the_tutorials_five_changes_each_reach_the_table(cli, texts):
    page = PAGES[ROOT / "docs/test-a-change.md"]
    for name, code in re.findall(r"```python\n# (\w+)\.py\n(.*?)```", page, re.S):
        assert not re.search(r"\._[a-z]|heldout\.[a-z]", code)  # only public names
        Path(f"{name}.py").write_text(code)
    results = [cli(*shortened(command)) for command in commands("docs/test-a-change.md")]
    for name in ("scale", "more"):
        sys.modules.pop(name, None)
    assert [each.code for each in results] == [0, 0], [each.err for each in results]
    assert Path("runs/scale/loss-against-compute.pdf").exists()
    table = Path("runs/five/table.tex").read_text()
    labels = "baseline", "Residual scale", "Post-norm", "Z-loss", "Soft cap", "Lion"
    assert all(label in table for label in labels)
    # Each change does something: with the same seed, all arms learn different weights.
    weights = {each.read_bytes() for each in Path("runs/five").rglob("seed-1/model.safetensors")}
    assert len(weights) == len(labels)


def test_the_bigram_by_hand_prints_what_its_tutorial_shows(cli, own_cache):
    page = PAGES[ROOT / "docs/models.md"]
    for text, name in re.findall(r"^printf '(.*)' > (\S+)$", page, re.M):
        Path(name).write_text(text.replace("\\n", "\n"))
    [command] = [each for each in commands("docs/models.md") if "out=runs/bigram" in each]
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


def test_the_map_of_the_code_names_files_that_exist():
    page = PAGES[ROOT / "docs/contributing.md"].split("## Where to look")[1]
    paths = re.findall(r"`([\w/]+(?:\.py|\.sh|/))`", page)
    assert "plan.py" in paths
    found = [*ROOT.glob("src/heldout/**/*"), *(ROOT / path for path in paths)]
    assert not [
        path for path in paths if not any(each.match(path) and each.exists() for each in found)
    ]


def names_in_code(text):
    """Return the whole flags and dotted keys in a text's code, such as --top-k and model.width."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    return set(re.findall(r"[\w-]+(?:\.\w+)*", code))


PAGES_OF_COMMANDS = {
    "eval": ["perplexity", "scoring"],
    **{command: ["scoring"] for command in ("score", "next", "generate", "chat")},
    **{command: ["comparing"] for command in ("compare", "report")},
    "study": ["studies"],
    "mix": ["training"],
    "export": ["pretrained"],
}


def undocumented_flags(command, flags):
    pages = [PAGES[ROOT / f"docs/{name}.md"] for name in PAGES_OF_COMMANDS[command]]
    return set(flags) - names_in_code("\n".join(pages))


@pytest.mark.parametrize("command", PAGES_OF_COMMANDS)
def test_every_flag_is_on_its_commands_page(cli, command):
    flags = set(re.findall(r"^. [* ]{0,3}(--[a-z-]+)", cli(command, "--help").out, re.M))
    assert flags - {"--help"}
    assert not undocumented_flags(command, flags - {"--help"})


def test_a_flag_is_not_documented_by_a_longer_one_or_by_another_commands():
    flags = {"--temp", "--markdown"}
    assert undocumented_flags("generate", flags | {"--temperature"}) == flags


# The tables below these headings of configuration.md leave out the beginning of each key.
SECTIONS = {
    "The job": "",
    "The nets": "model.",
    "The optimizer": "optimizer.",
    "Trainer arguments": "trainer.",
}


def documented_keys():
    """Return the keys that the manual gives in full, or in the table of their own section."""
    keys = {name for name in names_in_code(MANUAL) if "." in name}
    for heading, prefix in SECTIONS.items():
        section = PAGES[ROOT / "docs/configuration.md"].split(f"\n## {heading}\n")[1]
        first_cells = re.findall(r"^\|(.*?)\|", section.split("\n#")[0], re.M)
        keys |= {prefix + name for name in names_in_code(" ".join(first_cells))}
    return keys


def dotted_keys(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from dotted_keys(value, f"{prefix}{key}.")
        elif key != "_target_":
            yield prefix + key


def config_keys():
    for path in ROOT.glob("configs/**/*.yaml"):
        text, group = path.read_text("utf-8"), path.relative_to(ROOT / "configs").parent
        if group.parts[:1] in [("hydra",), ("logger",)]:  # these libraries document their own
            continue
        own = {k: v for k, v in yaml.safe_load(text).items() if k not in ("defaults", "hydra")}
        is_global = group.parts[:1] in [(), ("experiment",)] or "@package _global_" in text
        yield from dotted_keys(own, "" if is_global else f"{group}.")


def test_every_config_key_is_in_the_manual():
    keys = set(config_keys())
    assert {"seed", "model.head.tied", "optimizer.lr", "data.column"} <= keys
    assert sorted(keys - documented_keys()) == []


@pytest.mark.parametrize("key", ["size", "model.size", "width", "optimizer.width", "data.col"])
def test_a_key_is_not_documented_by_a_word_or_by_another_sections_key(key):
    assert key not in documented_keys()
