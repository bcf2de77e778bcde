import re
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from support import prose

from heldout.analysis.report import charts, passages
from heldout.runs.folder import Run
from heldout.scoring.scores import Scores, ScoringProtocol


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
    return Scores(text, np.array(log_probs, np.float32), np.ones(len(text), int), 0, True, protocol)


def test_the_page_is_whole_offline_and_its_commands_work(cli, trained):
    assert cli("report", *trained.values(), "--out", "a/page.html").out == "a/page.html\n"
    page = Page("a/page.html")
    assert page.tags.count("svg") == 3
    assert all(link.startswith("#") for link in page.links)
    for folder in trained.values():
        assert f"{Run(folder).summary()['validation']['loss']:.4f}" in page.text
    commands = re.findall(r"(?<!`)heldout ((?:eval|compare) .*)", page.text)
    assert [cli(*shlex.split(command)).code for command in commands] == [0] * 4


def test_text_and_names_stay_text(train, cli):
    Path("evil.txt").write_text(prose(50) + "<script>alert(1)</script>\x1b[2J\n" * 20)
    train("data.path=evil.txt", "tokenizer=word", "out=run", model="ngram")
    shutil.copytree("run", "<img src=x>")
    cli("report", "<img src=x>", "run")
    page = Page("report.html")
    assert not {"script", "img"} & set(page.tags)
    assert "<script>alert(1)</script>\\x1b[2J" in page.text
    assert "<img src=x>" in page.text


def test_the_most_surprising_passage_is_found_in_whole_characters():
    text = ("é" * 500 + "!" + "é" * 500).encode()
    log_probs = np.where(np.frombuffer(text, np.uint8) == ord("!"), -50, -1)
    worst = passages.most_surprising(scores_of(log_probs, text))[0]
    assert max(worst.pieces, key=lambda piece: piece[1])[0] == "!"
    assert {piece for piece, _ in worst.pieces} == {"é", "!"}


def test_loss_by_position_by_hand():
    log_probs = [-9, -9, *[-2, -1] * 300]  # window 4, stride 2: the 3rd and 4th positions repeat
    assert charts.loss_by_position(scores_of(log_probs, b"a" * 602, 4, 2)) == ([3, 4], [2, 1])
