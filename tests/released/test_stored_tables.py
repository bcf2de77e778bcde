"""The layouts of a run that recorded none are found from the hashes of its text."""

import json
from pathlib import Path

import pytest
from support import prose

from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.runs.migrations import tables as migration
from heldout.runs.record import RunRecord

LINES = [f"sentence {n} of the table is here" for n in range(30)]
ROWS = "".join(f"{n},{line}\n" for n, line in enumerate(LINES))
COLUMN = "".join(f"{line}\n" for line in LINES)
PLAIN, TITLED = f"id,text\n{ROWS}", f"My export\ntext\n{COLUMN}"


def hashes(data, tables=None):
    return {name: split.sha256 for name, split in split_texts(data, tables).items()}


def stored(data, **then):
    """The record of a run that read the text as the settings in `then` do."""
    splits = hashes(data.replace(**then))
    return RunRecord(status="finished", kind="training", data=data.label, splits=splits)


def table(content, name="a.csv"):
    Path(name).write_text(content)
    return DataSettings(path=name, split_version=1)


@pytest.mark.parametrize(
    ("name", "content", "then"),
    [
        ("a.csv", TITLED, {"header_row": 2}),
        ("a.csv", f"Source,shop\nid,review\n{ROWS}", {"header_row": 1, "column": "shop"}),
        ("a.csv", PLAIN, {"header_row": 3, "delimiter": "none", "column": f"1,{LINES[1]}"}),
        ("a.json", json.dumps({"page": {"body": prose(30)}}), {"column": "page.body"}),
    ],
    ids=["title", "notes", "misread", "nested"],
)
def test_a_table_is_read_as_it_was(name, content, then):
    data = table(content, name)
    record = stored(data, **then)
    found = migration.recover_tables(record, data)
    assert found
    assert hashes(data, found) == record.splits


def test_so_is_one_table_among_others_in_a_named_source():
    table(TITLED), table(PLAIN, "b.csv")
    data = DataSettings(sources={"a": {"path": "a.csv"}, "b": {"path": "b.csv"}}, split_version=1)
    record = stored(data, column="text")
    assert hashes(data, migration.recover_tables(record, data)) == record.splits


@pytest.mark.slow
def test_so_are_two_tables_that_each_need_a_guess_of_their_own():
    table(TITLED), table(f"Source,shop\nMonth,May\nid,review\n{ROWS}", "b.csv")
    data = DataSettings(sources={"a": {"path": "a.csv"}, "b": {"path": "b.csv"}}, split_version=1)
    then = {"a": {"path": "a.csv", "header_row": 2}, "b": {"path": "b.csv", "header_row": 3}}
    record = stored(data, sources=DataSettings(sources=then).sources)
    assert hashes(data, migration.recover_tables(record, data)) == record.splits


def test_a_run_that_recorded_them_keeps_its_layouts_unless_a_setting_says_otherwise():
    data = table(TITLED)
    record = stored(data, header_row=2)
    record.tables = dict(migration.recover_tables(record, data))
    assert migration.recover_tables(record, data) == record.tables != {}
    assert migration.recover_tables(record, data.replace(header_row=1)) == {}


@pytest.mark.parametrize(("added", "most_trials"), [("", 1), ("30,one more row\n", 7)])
def test_little_is_tried_for_a_large_table_that_is_usual_or_changed(
    monkeypatch, added, most_trials
):
    record, trials = stored(table(PLAIN)), []
    monkeypatch.setattr(migration, "_MAX_BYTES", 0)
    monkeypatch.setattr(migration, "split_texts", lambda *e: trials.append(e) or split_texts(*e))
    assert migration.recover_tables(record, table(PLAIN + added)) == {}
    assert len(trials) == most_trials
