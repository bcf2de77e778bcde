"""`export --format heldout` gives the run's scores, and no export gives away text or paths."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, TINY, prose, snapshot

import heldout
from heldout.runs.folder import Run

RELEASED = ROOT / "tests/released"
NEW_TEXT = prose(3, seed=9) + "a zebra\n"
OWN_NET = """
import heldout

class Net(heldout.Transformer):
    def __init__(self, vocab_size, marks=(), **settings):
        super().__init__(vocab_size, **settings)
"""


def export(cli, run, format="heldout", out="out"):
    result = cli("export", run, "--format", format, "--out", out)
    assert result.code == 0, result.err
    return result


def leaks(folder, text, *names):
    """Return the files that hold 20 bytes of the text in a row, or any of the names."""
    text = text.encode()
    pieces = {text[at : at + 20] for at in range(len(text) - 19)}
    found = set()
    for path in filter(Path.is_file, [Path(folder), *Path(folder).rglob("*")]):
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        has_text = any(content[at : at + 20] in pieces for at in range(len(content) - 19))
        if has_text or any(str(name).encode() in content for name in names):
            found.add(path.name)
    return found


@pytest.mark.parametrize("kind", ["ngram", "lstm", "mixture"])
def test_an_export_scores_as_its_run_and_holds_no_text_or_path(
    cli, trained, mixed, text_file, tmp_path, kind
):
    run = (trained | {"mixture": mixed})[kind]
    notes, private = export(cli, run).err, [tmp_path.parent, text_file.name]
    names = {"README.md", "config.yaml", "meta.json", "summary.json", "tokenizer.json"}
    assert {p.name for p in Path("out").iterdir()} == names | {"model.json", "model.safetensors"}
    assert leaks("out", text_file.read_text(), *private) == set()
    assert leaks(run / "scores", text_file.read_text()) >= {"validation.safetensors"}
    assert leaks(run / "config.yaml", "", *private)
    for said in notes, Path("out/README.md").read_text():
        assert ("short pieces" in said) == (kind != "lstm")
    assert heldout.load("out").score_tokens(NEW_TEXT) == heldout.load(run).score_tokens(NEW_TEXT)


def test_each_command_takes_an_export_or_says_what_it_lacks(cli, trained):
    run, _ = trained["ngram"], Path("new.txt").write_text(NEW_TEXT * 20)
    export(cli, run)
    before = snapshot("out")
    for command, *flags in [
        ("score", "new.txt"),
        ("next", "--prompt", "the", "--json"),
        ("generate", "--seed", "0", "--tokens", "9"),
    ]:
        assert cli(command, "out", *flags).out == cli(command, run, *flags).out != ""
    on_split = cli("eval", "out", "--data", run, "--json").json()
    summary = Run(run).summary()["validation"]
    assert on_split.get("with_repeats", on_split)["nats"] == summary["with_repeats"]["nats"]
    export(cli, run, "arpa", "a.arpa"), export(cli, "out", "arpa", "b.arpa")
    assert Path("a.arpa").read_bytes() == Path("b.arpa").read_bytes()
    export(cli, "out", out="again")
    assert [*snapshot("again").values()] == [*before.values()]

    for name in "out", run:
        assert (
            cli("eval", name, "--text", "new.txt", "--out", f"scores/{Path(name).name}").code == 0
        )
    first, second = cli("compare", "scores", "--json").json()["runs"]
    assert first["loss"] == second["loss"]
    for command in [
        ("eval", "out"),
        ("eval", "out", "--split", "test"),
        ("eval", run, "--data", "out"),
        ("compare", "out", run),
        ("report", "out"),
        ("mix", run, "out", "--out", "mixed"),
        ("train", "out=out", "resume=true"),
        ("train", "model=ngram", "choices_from=out"),
    ]:
        assert cli(*command).refused("out is an exported model")
    assert cli("export", run, "--format", "heldout", "--out", "out").refused("exists")
    assert snapshot("out") == before


def test_damaged_weights_are_not_passed_on(cli, trained):
    weights = Path(shutil.copytree(trained["ngram"], "run"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-8])
    assert cli("export", "run", "--format", "heldout", "--out", "out").refused(str(weights))
    assert not Path("out").exists()


def test_the_card_gives_the_result_with_and_without_repeats_and_names_no_source(cli):
    lines = prose(300).splitlines(keepends=True)
    Path("diary.txt").write_text("".join(lines[:200]))
    Path("letters.txt").write_text("".join(lines[200:] + lines[:100]))
    sources = [f"+data.sources.{name}.path={name}.txt" for name in ("diary", "letters")]
    assert cli("train", *sources, *TINY["ngram"], "tokenizer=word", "out=run").code == 0
    result, notes = Run("run").summary()["validation"], export(cli, "run").err
    card = Path("out/README.md").read_text()
    assert f"{result['repeated_tokens']:,} tokens" in card
    assert all(f"| {each['loss']:.4f} |" in card for each in (result, result["with_repeats"]))
    assert "vocabulary lists the words" in notes
    assert "short pieces" in export(cli, "run", "arpa", "a.gz").err
    assert leaks("out", "", "diary", "letters") == leaks("a.gz", "", "diary", Path.cwd()) == set()


@pytest.mark.slow
def test_stored_models_are_exported_with_their_scores(cli, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "v2-2e8557a")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    names = ["v1/transformer", "v2/mixed", "v2/own-trainer", "v2-2e8557a/own-mlp"]
    for name in names:
        export(cli, RELEASED / name, out=name)
        text = (RELEASED / name).with_name("prose.txt").read_text()
        assert leaks(name, text, "prose.txt", ROOT) == set()
        ours, theirs = (heldout.load(each, trust_code=True) for each in (name, RELEASED / name))
        assert ours.score(NEW_TEXT) == theirs.score(NEW_TEXT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "mixture"])
def test_an_export_trains_further_on_a_text_that_is_named(cli, trained, mixed, kind):
    export(cli, (trained | {"mixture": mixed})[kind])
    Path("new.txt").write_text(prose(60, seed=5))
    job = ["train", "init_from=out", "trainer.max_steps=2", "sample_tokens=1", "out=run"]
    assert cli(*job).refused("out is an exported model")
    assert cli(*job, "data=custom", "data.path=new.txt").code == 0
    assert Run("run").summary()["validation"]["loss"] < 1.5  # an untrained net is near 3


@pytest.mark.slow
def test_ones_own_net_is_exported_with_its_code_and_settings_but_no_path(cli, train):
    Path("marked_net.py").write_text(OWN_NET)
    marks = ["/.,;/-", ".", "/", "~", "", "clients/acme/v.txt", "notes.txt"]
    train("model._target_=marked_net.Net", f"+model.marks={json.dumps(marks)}", "out=run")
    Path("marked_net.py").unlink()
    job = ["export", "run", "--format", "heldout", "--out", "out"]
    Path("clients").mkdir(), Path("notes.txt").touch()
    assert cli(*job).refused("model.marks.5=clients/acme/v.txt")
    Path("clients").rmdir()
    assert cli(*job).refused("notes.txt")
    Path("notes.txt").unlink()
    assert "code/marked_net.py" in export(cli, "run").err
    assert "code/marked_net.py" in Path("out/README.md").read_text()
    assert Run("out").model_description()["arguments"]["marks"] == marks
    assert leaks("out", "", Path.cwd().parent) == set()
    assert cli("next", "out").refused("--trust-code")
    assert cli("next", "out", "--trust-code").out == cli("next", "run", "--trust-code").out != ""


@pytest.mark.slow
@pytest.mark.parametrize("is_fine_tuned", [False, True])
def test_no_format_names_a_local_base_model(cli, gpt2_folder, tmp_path, is_fine_tuned):
    text = prose(40)
    Path("a.jsonl").write_text("".join(json.dumps({"text": e}) + "\n" for e in text.split("\n\n")))
    base = Path(shutil.copytree(gpt2_folder, "secret-base")).absolute()
    model = [*TINY["transformer"], "tokenizer=pretrained", f"tokenizer.name={base}"]
    model = [f"init_from=hf:{base}", "sample_tokens=1"] if is_fine_tuned else model
    data = ["data=custom", "data.path=a.jsonl", "trainer.max_steps=1"]
    assert cli("train", *data, *model, "out=run").code == 0
    shutil.rmtree(base)
    (
        export(cli, "run"),
        export(cli, "run", "transformers", "a"),
        export(cli, "out", "transformers", "b"),
    )
    for folder in "out", "a", "b":
        assert leaks(folder, text, tmp_path.parent, "secret-base", "a.jsonl", ROOT) == set()
    assert [*snapshot("a").values()] == [*snapshot("b").values()]
    ours, theirs = (cli("eval", e, "--text", "a.jsonl", "--json").json() for e in ("out", "run"))
    assert (ours["nats"], ours["protocol"]) == (theirs["nats"], theirs["protocol"])
    assert ours["protocol"].get("end_token", False) == is_fine_tuned
    assert cli("train", *data, "init_from=out", "sample_tokens=1", "out=next").code == 0
