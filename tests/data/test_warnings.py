"""Warnings about a corpus whose perplexity would mislead."""

from pathlib import Path

import pytest
from support import CASES, prose


def warnings(cli, path, tokenizer="word"):
    result = cli("data", "data=custom", f"data.path={path}", f"tokenizer={tokenizer}")
    assert result.code == 0, result.err
    return result.err


def test_sentence_markers_that_count_as_words_are_named(cli):
    assert "marked with <s> and </s>" in warnings(cli, CASES / "sentence-markers.txt")
    assert "marked with" not in warnings(cli, CASES / "sentence-markers.txt", "char")


@pytest.mark.parametrize(
    ("line", "warns"), [("{} <eos>\n\n", True), ("<s> {}\n", True), ("a <s> {} </s> b\n", False)]
)
def test_a_marker_counts_only_at_the_edges_of_lines(cli, line, warns):
    Path("a.txt").write_text("".join(map(line.format, prose(40).splitlines())))
    assert ("marked with" in warnings(cli, "a.txt")) == warns


@pytest.mark.parametrize("markers", [("<BOS>", "<EOS>"), ("<start>", "<end>"), ("[CLS]", "[SEP]")])
def test_markers_are_found_in_any_spelling(cli, markers):
    lines = filter(None, prose(40).splitlines())
    Path("a.txt").write_text("".join(f" {line} ".join(markers) + "\n" for line in lines))
    assert f"marked with {' and '.join(markers)}," in warnings(cli, "a.txt")
