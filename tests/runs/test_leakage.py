from pathlib import Path

from support import prose

from heldout.data.corpus import prepare
from heldout.data.settings import DataSettings
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.runs import leakage
from heldout.runs.folder import Run


def test_first(train, cli):
    Path("a.txt").write_text(prose(500, 1))
    train("data.path=a.txt", "out=a")
    train("data.path=a.txt", "out=b", "init_from=a", "data.split=[0.8,0.1,0.1]")
    text = Run("b").scores("validation").text
    assert leakage.find_leaks(Run("b"), text)[0].fraction > 0.95
    corpus = prepare(DataSettings(**Run("b").config()["data"]), TokenizerSettings())
    leakage.record_and_check(Run("b"), corpus, Run("a"))
    Path("a.txt").unlink()
    assert leakage.find_leaks(Run("b"), text)[0].fraction > 0.95
