import re
from pathlib import Path

import pytest
from data.reading.table_support import lines, read, texts
from support import CASES

from heldout import HeldoutError


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", ",review\n0,first one\n1,second\n", None, ["first one", "second"]),
        ("a.csv", "id,review,note\n1,first one\n2,second\n", None, ["first one", "second"]),
        ("a.csv", "review\nGood, 5\nBad, 1\nplain\n", None, ["Good, 5", "Bad, 1", "plain"]),
        ("a.csv", "Reviews 2024\n\nYour comment\nIt was good\n", None, ["It was good"]),
        ("a.csv", "My reviews\n\nreview\nfirst\nsecond\n", None, ["first", "second"]),
        ("a.csv", "Title,,\nreview,,\nfirst,,\n", "review", ["first"]),
        ("a.csv", "n,review\n1,first\n2,second\nTotal,\n", None, ["first", "second"]),
        ("a.tsv", 'id\ttext\n1\t"I went.\n2\tI slept."\n', None, ['"I went.', 'I slept."']),
        ("a.csv", "Source,shop\nid,body\n0,first\n1,second\n", "body", ["first", "second"]),
    ],
    ids=range(9),
)
def test_no_record_is_taken_for_a_header_or_merged(name, content, column, expected):
    assert read(name, content, column) == [each + "\n" for each in expected]


def test_a_cell_that_says_text_is_not_taken_for_the_header():
    assert read("a.csv", "id,body\n1,first\n2,text\n3,last\n") == ["first\n", "text\n", "last\n"]
    assert read("a.csv", "body\nfirst\ntext\nlast\n") == ["first\n", "text\n", "last\n"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.tsv", "1\tfirst\n2\tsecond\n", None, "--header-row 0"),
        ("a.csv", "1,first\n2,second\n", None, "--header-row 0"),
        ("a.csv", "id,,score\n,review,\n1,good film,5\n2,bad,1\n", None, "--header-row"),
        ("a.csv", "1,first\nA2,second\n3,third\n4,fourth\n", None, "--header-row 0"),
        ("a.csv", "This is a sentence.\nSo is this one.\n", None, "--header-row 0"),
        ("a.csv", "score,review\nunrated,good\n4,bad\n", None, "--header-row"),
        ("a.csv", "names\n\nann\nbob\n", None, "--header-row"),
        ("a.csv", "Reviews, 2024\nid,text\n1,first\n", None, "--header-row 2"),
        ("a.csv", "My export\nreview\nIt was very good\n", None, "--header-row 2"),
        ("a.csv", "Reviews,,\n,,\nIt was a good film I think\nA bad one\nNo\n", None, "row 0"),
    ],
    ids=range(10),
)
def test_a_missing_or_ambiguous_header_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)


REVIEWS = "It was the best film of the year\nI would not go to see it again\n"


@pytest.mark.parametrize(
    ("content", "header_row", "count"),
    [
        ((CASES / "word-list.csv").read_text(), 0, 6),
        ("New York\nRome\nSan Francisco\n", 0, 3),
        ("get_name\nset_name\nto_json\n", 0, 3),
        (REVIEWS, 0, 2),
        ("Yes.\n" + REVIEWS, 0, 3),
        ("Ann,Loved it\nBob,Not for me\nCy,Too long\n", 0, 3),
        ("Customer reviews export\nreview text\n" + REVIEWS, 2, 2),
        ("Fruit that we sell\n\napple\nfig\n", 0, 3),
        ("Our survey\nYour opinion\n" + REVIEWS, 2, 2),
        ("Fruit that we sell\nword\napple\nfig\n", 2, 2),
    ],
    ids=range(10),
)
def test_a_top_row_that_is_like_the_records_or_a_title_is_asked_about(content, header_row, count):
    with pytest.raises(HeldoutError, match=f"--header-row {header_row}"):
        read("a.csv", content)
    assert (
        len(read("a.csv", content, "2" if "," in content else None, header_row=header_row)) == count
    )


SPEECH = ["We will go to the market.", "Yes.", "Is it far from here?", "No.", "It is a mile away."]


@pytest.mark.parametrize(
    ("header", "before", "cells"),
    [
        ("Word", "", ["apple", "fig"]),
        ("token", "", ["apple", "fig"]),
        ("Bewertung", "", REVIEWS.splitlines()),
        ("speaker,utterance", "Ann,", SPEECH),
        ("Product Category,What the vendor says of it", "Toys,", SPEECH),
        ("Avis du client", "", ["Super", *SPEECH]),
        ("Customer feedback", "", ["No comment", "Good", "", *SPEECH]),
        ("How was your stay with us?", "", ["Fine", "It was far too loud", "We all liked it"]),
        ("cognome", "", ["Rossi", "Bianchi"]),
        ("hanzi", "", ["山", "水"]),
        ("email", "", ["a@b.org", "c@d.org"]),
        ("fruit", "", (CASES / "word-list.csv").read_text().split()),
        ("说话人,台词", "悟空,", ["是。", "我们明天一起去山上看看。", "师父在前面等着我们呢。"]),
    ],
    ids=range(13),
)
def test_a_top_row_that_is_unlike_the_records_is_the_header(header, before, cells):
    content = "".join(lines(header, *(before + cell for cell in cells)))
    assert read("a.csv", content) == lines(*filter(None, cells))


def test_an_ambiguous_file_shows_both_layouts_with_options_that_work():
    given = (CASES / "bars-in-cells.csv").read_text()
    assert texts(CASES / "bars-in-cells.csv") == given.splitlines(keepends=True)[1:]
    path = Path("a.csv")
    path.write_text(given.replace("Town News", "Gazette", 1))
    with pytest.raises(HeldoutError) as asked:
        texts(path)
    offered = re.findall(r"--delimiter (\w+) --header-row (\d)", str(asked.value))
    assert offered == [("none", "1"), ("bar", "2")]
    whole = path.read_text().splitlines(keepends=True)[1:]
    assert texts(path, "headline") == texts(path, delimiter="none", header_row=1) == whole
    assert texts(path, "Gazette", delimiter="bar", header_row=2) == lines(*["Town News"] * 2)


def test_a_header_may_have_two_rows_or_be_absent():
    body = "1,good film,5\n2,bad,1\n"
    assert read("a.csv", "id,,score\n,review,\n" + body, "review") == lines("good film", "bad")
    assert read("a.csv", "Item,,Rating\nid,review,stars\n" + body) == lines("good film", "bad")
    assert read("a.csv", body, header_row=0) == read("a.csv", body, "2", header_row=0)
    assert read("a.csv", body, header_row=0) == lines("good film", "bad")


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ("My export\nid,text,2023,2024\n1,hello there,3,4\n", None, ["hello there"]),
        ("My export\nid,Tell us what you think.\n1,fine\n", None, ["fine"]),
        ("My export\n\nid,review\n1,Good, very\n2,Bad\n", None, "line 4 has 3 cells"),
        ("My export\n\n,review\n0,first\n1,second\n", None, ["first", "second"]),
        ("who,type,message\na,text,Is it open?\nb,image,A dog\n", "text", "no column 'text'"),
        (
            ",type,message\na,text,Is it open now?\nb,image,A big dog\n",
            None,
            ["Is it open now?", "A big dog"],
        ),
        ("who,quote\nAnn,Less is more\nBob,Well, no\nCy,Time flies fast\n", None, "line 3 has 3"),
        (",,\nwho,review,\nann,it was good,\n", None, ["it was good"]),
        ("review\nGood, five stars\nBad, 1\nMeh, 2\n", None, "--header-row"),
        (
            "review\nWell, it was good.\nNo, it was bad.\n",
            None,
            ["Well, it was good.", "No, it was bad."],
        ),
        ("who,review\nann,a b; c d\nbob,e f; g h\n", None, ["a b; c d", "e f; g h"]),
        ("Export, final\nid;price;review\n1;1,5;good\n2;2,5;bad\n", None, ["good", "bad"]),
        (",,\n,review,\n,good,\n,bad,\n", None, ["good", "bad"]),
        ("review\nfirst\n\nsecond\nthird\n", None, ["first", "second", "third"]),
        ("Review\nid,review\n1,good\n", "review", ["good"]),
        ("condition,sentence\namb,\nunamb,\n", None, "--column"),
        ("# From the shop\nreview\nIt was very good\n", None, "--header-row"),
        ("My export\ntext\nfirst\n", None, "--header-row 2"),
        ("type\ntext\nimage\n", None, ["text", "image"]),
        ("sep=;\nwhen;body\n5 January 2024;it was good\n", None, ["it was good"]),
        ("My export\nid,body\n1,\n2,\n3,\n4,at last\n", None, ["at last"]),
        ("Survey, March 2024\n\nid;body;n\n1;good;3,5\n2;bad;4,5\n", None, ["good", "bad"]),
        ("when,msg\nMon Apr 06 22:19:45 PDT 2009,ok thanks\n", None, ["ok thanks"]),
        ("Hello, how are you\nWell, I am fine\n", None, "--header-row 0"),
        ("text,Hi\ntext,I would not come\nimage,A dog on the stairs\n", None, "--header-row 0"),
        ("id,text\n1,a\nid,text\n1,b\n", None, ["a", "b"]),
        ("Text,text\nupper,lower\n", None, ["lower"]),
    ],
    ids=range(27),
)
def test_a_table_is_read_right_or_refused(content, column, expected):
    if isinstance(expected, str):
        with pytest.raises(HeldoutError, match=expected):
            read("a.csv", content, column)
    else:
        assert read("a.csv", content, column) == lines(*expected)


def test_with_no_header_the_commas_of_sentences_are_asked_about():
    with pytest.raises(HeldoutError, match="--delimiter none"):
        read("a.csv", "Well, yes\nNo\nOh, well, fine\n", "1", header_row=0)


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


def test_notes_that_look_like_a_table_are_asked_about_and_a_short_first_record_is_not():
    review = "It was the best film that I saw all year"
    body = f"Ann,{review}\n" * 5
    assert read("a.csv", "who,review\nCy,Fine\n" + body) == lines("Fine", *[review] * 5)
    with pytest.raises(HeldoutError, match="--header-row 4"):
        read("a.csv", "Source,shop\nDate,2024-01-05\n\nwho,review\n" + body)
    assert texts("a.csv", header_row=4) == texts("a.csv", "review") == lines(*[review] * 5)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("id, text\n1, one\n", {}, "one"),
        ("id,text\n1, one\n", {}, " one"),
        ("id,text\n1, one\n", {"delimiter": ", "}, "one"),
        ('id,text\n1, "one, two"\n', {}, "one, two"),
    ],
)
def test_a_space_after_the_delimiter_is_text_unless_the_table_shows_otherwise(
    content, options, expected
):
    assert read("a.csv", content, **options) == lines(expected)
