import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chunked

from heldout.data.reading import sources


@given(st.text("ab-\n ", min_size=1), st.lists(st.integers(0)), st.sampled_from([r"\n\n+", "^-+$"]))
def test_chunks_do_not_move_the_ends_of_units(text, cuts, pattern):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_MAX_SEPARATOR_LENGTH", 4)
        pieces = list(sources.cut(chunked(text, cuts), pattern))
    assert "".join(piece for piece, _ in pieces) == text
    ends = [sum(len(p) for p, _ in pieces[: i + 1]) for i, (_, end) in enumerate(pieces) if end]
    assert ends == sorted({m.end() for m in re.finditer(pattern, text, re.M)} | {len(text)})


def test_documents_of_wikitext_are_its_articles():
    article = " \n = Title {0} = \n \n Text . \n \n = = Part = = \n \n More . \n"
    Path("wiki.tokens").write_text(article.format(1) + article.format(2))
    found = list(
        sources.join_units(sources.units(sources.Files((Path("wiki.tokens"),)), "document"))
    )
    assert found == [article.format(1), article.format(2)]


def test_an_end_of_text_marker_is_not_a_regular_expression():
    assert list(sources.cut(["a<b<|endoftext|>c"], "<|endoftext|>")) == [
        ("a<b<|endoftext|>", True),
        ("c", True),
    ]
