import json
from pathlib import Path

import pytest
from support import prose

from heldout import HeldoutError
from heldout.data.in_memory import is_in_memory, settings_for
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts

DOCUMENTS = [*prose(200).splitlines(), "", "cafe\u0301\r\nand a second line\u2028too"]


def contents(settings):
    return {k: (v.read(), v.document_ends.tolist()) for k, v in split_texts(settings).items()}


@pytest.mark.parametrize("keys", [{}, {"split": [0.8, 0.1, 0.1], "split_by": "document"}])
def test_records_in_memory_are_split_as_the_same_records_in_a_file(keys):
    datasets = pytest.importorskip("datasets")
    rows = [{"body": each, "title": "Some other words"} for each in DOCUMENTS]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = contents(DataSettings(path="a.jsonl", column="body", **keys))
    assert contents(settings_for(DOCUMENTS, **keys)) == expected
    for records in rows, datasets.Dataset.from_list(rows):
        assert is_in_memory(records)
        assert contents(settings_for(records, column="body", **keys)) == expected


def test_a_dictionary_of_splits_keeps_them():
    datasets = pytest.importorskip("datasets")
    texts = {"train": ["a b"], "dev": ["c"], "test": ["d"]}
    tables = {name: datasets.Dataset.from_dict({"text": each}) for name, each in texts.items()}
    for splits in texts, datasets.DatasetDict(tables):
        assert is_in_memory(splits)
        found = {name: text for name, (text, _) in contents(settings_for(splits)).items()}
        assert found == {"train": "a b\n", "validation": "c\n", "test": "d\n"}


def test_the_saved_copy_is_found_by_its_content():
    first = settings_for(DOCUMENTS)
    assert settings_for(tuple(DOCUMENTS)) == first != settings_for(DOCUMENTS[1:])


def test_names_and_settings_are_not_text_in_memory():
    assert not any(map(is_in_memory, ["ptb", {}, {"path": ["a", "b"]}, {"name": "ptb"}]))


@pytest.mark.parametrize("records", [[], [""], [[1, 2]], [b"bytes"], {"test": ["a"]}])
def test_records_without_text_are_refused(records):
    with pytest.raises(HeldoutError):
        settings_for(records)


def test_chats_in_memory_are_read_through_a_template_as_those_in_a_file():
    pytest.importorskip("transformers")
    template = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}"
    template = json.dumps({"chat_template": template})
    rows = [{"messages": [{"role": "user", "content": each}]} for each in DOCUMENTS if each]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for each in None, template:
        ours, theirs = (
            split_texts(data, None, each)["train"].read()
            for data in (settings_for(rows), DataSettings(path="a.jsonl"))
        )
        assert ours == theirs
        assert ours.startswith("[user]") == bool(each)
