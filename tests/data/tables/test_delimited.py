import pytest
from data.tables.table_support import read

from heldout import HeldoutError


def test_quotation_marks_in_a_plain_tsv_are_text():
    assert read("a.tsv", 'n\ttext\n1\t"No," she said\n2\t"open\n') == [
        '"No," she said\n',
        '"open\n',
    ]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b\n3,c, d\n", None, "line 4 has 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', None, "quoting"),
        ("a.csv", "text,text\na,b\n", None, "two columns"),
    ],
    ids=range(3),
)
def test_malformed_csv_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)


def test_a_given_delimiter_overrides_the_one_that_the_file_declares():
    content = "sep=;\nwho;text\nAnn;good\n"
    assert read("a.csv", content) == ["good\n"]
    assert read("a.csv", content, delimiter="none") == ["Ann;good\n"]
