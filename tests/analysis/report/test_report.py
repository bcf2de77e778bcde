import math
import re
import shlex
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support import prose

from heldout.analysis.report import differences, passages
from heldout.runs.folder import Run
from heldout.scoring.protocol import ScoringProtocol
from heldout.scoring.scores import Scores


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def scores_of(log_probs, text, window=None, stride=None):
    protocol = ScoringProtocol("", "", "char", window, stride, "float32")
    return Scores(text, np.array(log_probs, np.float32), np.ones(len(text), int), True, protocol)


def test_the_page_is_whole_offline_and_its_commands_work(cli, trained):
    assert cli("report", *trained.values(), "--out", "a/page.html").out == "a/page.html\n"
    page = Page("a/page.html")
    assert page.tags.count("svg") == 3
    assert all(link.startswith("#") for link in page.links)
    for folder in trained.values():
        assert f"{Run(folder).summary()['validation']['loss']:.4f}" in page.text
    commands = re.findall(r"(?<!`)heldout ((?:eval|compare) .*)", page.text)
    assert [cli(*shlex.split(command)).code for command in commands] == [0] * 4


@pytest.mark.slow
def test_the_commands_for_an_own_net_its_mixture_and_its_scores_run(cli, train, monkeypatch):
    def typed(*arguments):
        monkeypatch.setattr(sys, "argv", ["heldout", *arguments])
        return cli(*arguments).code

    monkeypatch.setattr("heldout.runs.writing.SAMPLE_TOKENS", 0)
    Path("report_net.py").write_text("import heldout\nclass Own(heldout.LSTM): pass\n")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("short.txt").write_text(prose(100))
    short = ["data.path=short.txt", "sample_tokens=0"]
    train(*short, "model._target_=report_net.Own", "budget.steps=1", "out=own", model="lstm")
    train(*short, "out=ngram", model="ngram")
    assert typed("mix", "own", "ngram", "--out=mixed", "--trust-code") == 0
    assert typed("eval", "mixed", "--out", "scores", "--trust-code") == 0
    assert cli("report", "own", "mixed", "scores").code == 0
    commands = re.findall(r"^ *heldout ((?:eval|mix|train) .*)", Page("report.html").text, re.M)
    assert not any("trust" in command for command in commands)  # the run may be a stranger's
    flags = ["trust_code=true" if e.startswith("train") else "--trust-code" for e in commands]
    assert [typed(*shlex.split(e), flag) for e, flag in zip(commands, flags, strict=True)] == [
        0
    ] * 5

    home = Path.cwd()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli("report", "../scores").code == 0
    assert f"(cd {home} && heldout eval mixed)" in Page("report.html").text


def test_the_headline_of_a_group_of_seeds_is_their_mean(cli, trained, undrawn):
    for seed, rise in enumerate([0, 0.2]):
        run = Run(shutil.copytree(trained["lstm"], f"seeds/{seed}"))
        run.write_config(run.config() | {"seed": seed})
        scores = run.scores("validation")
        scores.log_probs[:] -= rise
        run.write_scores("validation", scores)
    assert cli("report", "seeds").code == 0
    loss = Run(trained["lstm"]).summary()["validation"]["loss"] + 0.1
    text = Page("report.html").text
    assert "the mean of 2 seeds" in text
    headline = re.search(r"perplexity([\d.]+)\s+95% interval([\d.]+) to ([\d.]+)", text)
    perplexity, _, high = map(float, headline.groups())
    assert perplexity == pytest.approx(math.exp(loss), abs=6e-4)
    assert text.count(headline[1]) == 2  # there, and in the table
    assert math.log(high) - loss == pytest.approx(12.706 * 0.1, rel=0.1)  # Student's t, one degree


def test_the_worked_example_is_a_passage_of_the_text_with_its_own_probabilities():
    text = b"one two abcdef three four"
    probabilities = np.full(len(text), 0.25)
    probabilities[8:14] = [1 / 2, 1 / 8, 1 / 4, 1 / 4, 1, 1 / 16]
    example = passages.worked_example(scores_of(np.log(probabilities), text))
    assert example.before == "one two "
    assert example.tokens == list("abcdef")
    assert example.losses == pytest.approx(-np.log(probabilities[8:14]))


def test_the_page_explains_its_result_and_folds_hashes_away(cli, make_run, undrawn):
    for folder, code in [("old", "e1855048"), ("new", "0badc0de")]:
        with make_run(folder, 2.0).updating() as record:
            record.training.code = code
    assert cli("report", "old", "new").code == 0
    shown, _, folded = Page("report.html").text.partition("Methods")
    assert "A token here is one character." in shown
    assert "Lower is better" in shown
    [(loss, perplexity)] = re.findall(r"perplexity is e([\d.]+) = ([\d.]+)\.", shown)
    assert (float(loss), float(perplexity)) == pytest.approx((2, math.exp(2)), abs=0.01)
    assert "code=e1855048" in folded
    assert "e1855048" not in shown


@pytest.mark.parametrize("name", ["figure.pdf", "page.html.gz", "notes.docx", "page.bz2"])
def test_a_name_that_promises_another_format_is_refused(cli, trained, name):
    assert cli("report", trained["ngram"], "--out", name).refused(
        "HTML", f"--out {name.partition('.')[0]}.html. "
    )
    assert not Path(name).exists()


def test_a_report_replaces_only_its_own_page(cli, trained, undrawn):
    assert [cli("report", trained["ngram"]).code for _ in range(2)] == [0, 0]
    Path("report.html").write_text("<title>My report</title>")
    assert cli("report", trained["ngram"]).refused("--out")
    assert Path("report.html").read_text() == "<title>My report</title>"


def test_text_and_names_stay_text(train, cli, undrawn):
    Path("evil.txt").write_text(prose(50) + "<script>alert(1)</script>\x1b[2J\n" * 20)
    data = "data.path=evil.txt", "data.split_by=contiguous", "data.score_repeats=true"
    train(*data, "tokenizer=word", "out=run", model="ngram")
    shutil.copytree("run", "<img src=x>")
    cli("report", "<img src=x>", "run")
    page = Page("report.html")
    assert not {"script", "img"} & set(page.tags)
    assert "<script>alert(1)</script>\\x1b[2J" in page.text
    assert "<img src=x>" in page.text


def test_the_most_surprising_passage_is_found_in_whole_characters():
    text = ("é" * 500 + "!" + "é" * 500).encode()
    log_probs = np.where(np.frombuffer(text, np.uint8) == ord("!"), -50, -1)
    worst = passages.by_surprisal(scores_of(log_probs, text)).highest[0]
    assert max(worst.pieces, key=lambda piece: piece[1])[0] == "!"
    assert {piece for piece, _ in worst.pieces} == {"é", "!"}


def test_loss_by_position_by_hand():
    log_probs = [-9, -9, *[-2, -1] * 300]  # window 4, stride 2: the 3rd and 4th positions repeat
    assert differences.loss_by_position(scores_of(log_probs, b"a" * 602, 4, 2)) == [(3, 2), (4, 1)]
