import datetime
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from data.reading.table_support import RECORDS, lines, texts
from openpyxl.styles import Font
from openpyxl.xml.constants import SHEET_MAIN_NS

from heldout import HeldoutError
from heldout.data.reading import text
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.tables import Table

PATH = Path("a.xlsx")
TWO_RECORDS = [["n", "text"], [1, "one"], [2, "two"]]


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def save(book, replacements=()):
    """Saves a workbook uncompressed, with its XML edited to what other programs write."""
    book.save(PATH)
    with zipfile.ZipFile(PATH) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in dict(replacements).items():
        files, before = {name: re.sub(old, new, xml) for name, xml in files.items()}, files
        assert files != before, old
    with zipfile.ZipFile(PATH, "w") as archive:
        for name, xml in files.items():
            archive.writestr(name, xml)


def records():
    return list(Table(PATH, ReadOptions()).records())


def test_the_header_is_found_below_a_title():
    save(workbook([["My export"], [], ["id", "Body"], *enumerate(RECORDS), [], [7, None]]))
    assert texts(PATH) == texts(PATH, "body") == RECORDS


def test_rows_and_columns_count_from_the_sheets_corner():
    save(workbook([[], [], [None, "first", "a"], [None, "second", "b"]]))
    assert texts(PATH, "2", header_row=0) == lines("first", "second")
    assert texts(PATH, "first", header_row=3) == lines("second")


def test_the_only_sheet_with_content_is_chosen_and_otherwise_one_must_be_named():
    book = workbook(TWO_RECORDS)
    notes = book.create_sheet("Notes", 0)
    book.create_chartsheet("Chart")
    save(book)
    assert texts(PATH) == lines("one", "two")
    notes.append(["note"])
    notes.append(["a remark"])
    save(book)
    for sheet in (None, "Chart"):
        with pytest.raises(HeldoutError, match=r"'Notes', 'Sheet'.*--sheet"):
            texts(PATH, sheet=sheet)
    assert texts(PATH, sheet="notes") == lines("a remark")


def test_values_keep_the_spelling_that_saved_runs_have_hashed():
    spellings = [
        (7, "7"),
        (-2.5, "-2.5"),
        (10**15, "1000000000000000"),
        (1e20, "1e+20"),
        (1e-7, "1e-07"),
        (True, "True"),
        (datetime.date(2024, 1, 5), "2024-01-05 00:00:00"),
        (datetime.datetime(2024, 1, 5, 10, 30, 15), "2024-01-05 10:30:15"),
        (datetime.time(10, 30), "10:30:00"),
        (datetime.timedelta(hours=30), "1 day, 6:00:00"),
        ("=1+2", "3"),
        ("#DIV/0!", ""),
        ("saved as a string", ""),
        (" 1.0 ", " 1.0 "),
    ]
    book = workbook([["text", "value"], *(["a", value] for value, _ in spellings)])
    save(book, {r"</f><v ?/>|</f><v></v>": "</f><v>3</v>", "saved as a string": "#N/A"})
    assert [each.row["value"] for each in records()] == [spelled for _, spelled in spellings]


@pytest.mark.parametrize(
    "replacements",
    [
        {"<fill>.*?</fill>": "<fill/>"},
        {'<color theme="1"': '<color rgb="#000000"'},
        {"<v>2</v>": "<v>NaN</v>"},
        {'<dimension ref="A1:B3"': '<dimension ref="A1"'},
        {
            "schemas.openxmlformats.org/spreadsheetml/2006": "purl.oclc.org/ooxml/spreadsheetml",
            "schemas.openxmlformats.org/officeDocument/2006": "purl.oclc.org/ooxml/officeDocument",
        },
    ],
    ids=["empty fill", "colour with #", "NaN", "wrong dimension", "Strict Open XML"],
)
def test_quirks_of_other_programs_do_not_hide_the_text(replacements):
    save(workbook(TWO_RECORDS), replacements)
    assert texts(PATH) == lines("one", "two")


@pytest.mark.parametrize(
    ("stored", "shown"),
    [("_xD83D__xDC4D_", "👍"), ("a_x005F_x0020_b", "a_x0020_b"), ("a_x000D_\nb", "a\nb")],
)
def test_escapes_are_decoded_once_in_inline_and_shared_strings(stored, shown):
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    replacements = {
        ">one<": f">{stored}<",
        '"inlineStr"><is><t>two</t></is>': '"s"><v>0</v>',
        "</Types>": f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>',
    }
    save(workbook(TWO_RECORDS), replacements)
    with zipfile.ZipFile(PATH, "a") as archive:
        strings = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{stored}</t></si></sst>'
        archive.writestr("xl/sharedStrings.xml", strings)
    assert texts(PATH) == lines(shown, shown)


def test_blank_rows_are_records_only_between_others():
    book = workbook([*TWO_RECORDS, [], [3, "three"], [None, "=A9"]])
    book.active["B1000"].font = Font(bold=True)
    save(book, {r"><f>A9</f>(<v ?/>|<v></v>)": ' t="str"><f>A9</f><v></v>'})
    assert [each.text for each in records()] == ["one\n", "two\n", None, "three\n"]


def test_a_note_beside_a_late_row_is_another_column():
    book = workbook([["n", "text"], *([number, f"line {number}"] for number in range(300))])
    book.active["D251"] = "check this one"
    save(book)
    assert texts(PATH) == [f"line {number}\n" for number in range(300)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"not a workbook",
        lambda content: content[:-200],
        lambda content: content.replace(b">two<", b">twa<"),
    ],
    ids=["text", "truncated", "one letter"],
)
def test_a_damaged_workbook_is_refused(damage):
    save(workbook(TWO_RECORDS))
    PATH.write_bytes(damage(PATH.read_bytes()))
    with pytest.raises(HeldoutError, match="not a whole Excel"):
        texts(PATH)


def test_a_workbook_that_would_fill_the_memory_is_refused(monkeypatch):
    book = workbook(TWO_RECORDS)
    book.active["XFD1048576"] = "the last cell"
    save(book)
    with pytest.raises(HeldoutError, match="Cell limit"):
        texts(PATH)
    monkeypatch.setattr(text, "EXPANSION_ALWAYS_ALLOWED", 0)
    with zipfile.ZipFile(PATH, "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("padding", bytes(20_000_000))
    with pytest.raises(HeldoutError, match="expands"):
        texts(PATH)
