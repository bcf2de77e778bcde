import shlex
from pathlib import Path

import pytest
from support import TINY, metrics

from heldout.runs.folder import Run


@pytest.mark.slow
def test_the_demo_alone_falls_back_and_names_its_text(cli, own_cache):
    assert cli("train").refused("tinyshakespeare/input.txt", "HELDOUT_DATA")
    result = cli("demo", *TINY["transformer"], "out=run")
    assert result.code == 0
    assert "runs on Python's documentation" in result.err
    page = Path("run/report.html").read_text("utf-8")
    for output in (result.out, page):
        assert "pydoc_data.topics" in output
        assert "shakespeare" not in output.lower()
    for phrase in [
        "unigram",
        "bigram",
        "trigram",
        "the best order",
        "transformer",
        "-gram + transformer",
        "equally likely",
    ]:
        assert phrase in result.out
    assert f"{Run('run').summary()['validation']['loss']:.4f} nats" in result.out
    assert "in float32" in result.err
    for jargon in ["32-true", "word perplexity", "protocol", "stride"]:
        assert jargon not in result.out + result.err
    details = cli("eval", "run").out
    assert "word perplexity" in details
    assert "protocol         char tokens, window" in details
    assert len(cli("compare", "run", "run/baselines", "--json").json()["runs"]) == 5
    assert f"{Run('run').summary()['validation']['perplexity']:.3f}" in page
    suggested = result.out.partition("Try next\n")[2].partition("\n\n")[0].splitlines()
    assert [cli(*shlex.split(line)[1:]).code for line in suggested] == [0, 0, 0]


@pytest.mark.corpora
@pytest.mark.parametrize("kind", ["transformer", "lstm"])
@pytest.mark.slow
def test_both_nets_train_on_wikitext(cli, kind):
    quick = [*TINY[kind], "batch_size=32", "trainer.max_steps=40", "model.ngram_rows=0"]
    assert cli("train", "data=wikitext-2", *quick, "out=run").code == 0
    [row] = metrics("run")
    assert row["val_tokens"] == 217_646
    assert row["val_perplexity"] < 965.086, "the unigram model's"
