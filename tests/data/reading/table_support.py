"""Writes small tables and reads their text, for the tests in this folder."""

import json
from pathlib import Path

from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.tables import Table

RECORDS = ["one, two; three\n", 'say "hi"\nagain\n', "a\u2028b\n"]
RECORDS_AS_CSV = 'id,body\n1,"one, two; three"\n2,"say ""hi""\nagain"\n3,a\u2028b\n'


def texts(path, column=None, **options):
    """Returns the text of each record that has any."""
    return [e.text for e in Table(Path(path), ReadOptions(column, **options)).records() if e.text]


def read(name, content, column=None, **options):
    """Writes a file, and returns the text of its records."""
    Path(name).write_bytes(content.encode())
    return texts(name, column, **options)


def lines(*each):
    return [line + "\n" for line in each]


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)
