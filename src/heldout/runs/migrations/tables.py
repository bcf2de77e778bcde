"""Finds how a run read its tables. Before version 3, it recorded only the hashes of their text.

The rules that guessed a layout then are gone. So plausible layouts are tried until the hashes
match, which proves that the text is the run's own.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain, islice, product
from pathlib import Path

from heldout.data.reading.layouts import DELIMITERS, ReadOptions, TableLayout
from heldout.data.reading.records import flatten
from heldout.data.reading.sources import Files
from heldout.data.reading.tables import Table
from heldout.data.settings import DataSettings
from heldout.data.texts import Tables, given_sources, split_texts
from heldout.runs.record import RunRecord
from heldout.support.errors import HeldoutError
from heldout.support.terminal import silenced

# A header's row, a column's rank by its amount of text, and a delimiter. The likeliest come first.
_GUESSES = sorted(product(range(1, 21), range(4), [None, *DELIMITERS]), key=lambda e: e[0] << e[1])
# Each trial reads all the tables and leaves their text in the cache, so large ones get fewer.
_MIN_TRIALS, _MAX_TRIALS, _MAX_BYTES = 6, 300, 20_000_000
_SAMPLE_ROWS = 200
_MAX_COMBINATIONS = 50_000  # of the layouts of several tables, which are sorted in memory

# Each table's source and path, by its two keys in `Tables`.
_Places = dict[tuple[str, str], tuple[Files, Path]]


def recover_tables(record: RunRecord, data: DataSettings, split: str | None = None) -> Tables:
    """Return layouts with which `data` gives the run's text, or at least that of one `split`.

    The result is empty if the usual rules give that text, or if no trial does.
    """
    if not (record.tables or data.split_version == 1) or record.data != data.label:
        return {}
    wanted = {name: each for name, each in record.splits.items() if split in (None, name)}

    def matches(tables: Tables) -> bool:
        with suppress(HeldoutError):
            found = {name: each.sha256 for name, each in split_texts(data, tables).items()}
            return found.items() >= wanted.items()
        return False

    with silenced():
        if not (places := _find_tables(data)) or matches({}):
            return {}
        size = sum(path.stat().st_size for _, path in places.values())
        limit = min(_MAX_TRIALS, _MIN_TRIALS + _MAX_BYTES // (size + 1))
        known = [TableLayout(**e) for each in record.tables.values() for e in each.values()]
        searches = (islice(each(places, known), limit) for each in (_trials, _combinations))
        return next(filter(matches, chain.from_iterable(searches)), {})


def _find_tables(data: DataSettings) -> _Places:
    texts = {f"{name}/": each for name, each in data.named_sources().items()} or {"": data}
    return {
        (prefix + split, name): (source, path)
        for prefix, text in texts.items()
        if text.name == "custom"
        for split, source in given_sources(text.with_absolute_paths()).items()
        if isinstance(source, Files)
        for path, name in source.table_names.items()
    }


def _trials(places: _Places, known: list[TableLayout]) -> Iterator[Tables]:
    """Apply each guess to the tables that are now refused, then to all, then to one more of them.

    A run that repeats or resumes an older one has its `known` layouts, and gets no others.
    """
    usual, seen, layouts_of = {}, [], cache(_layouts)
    for key, (source, path) in places.items():
        with suppress(HeldoutError):
            usual[key] = source.table(path).layout
    refused = [key for key in places if key not in usual]
    for group in filter(None, [refused, list(places), *([*refused, key] for key in usual)]):
        for row, rank, delimiter in _GUESSES:
            guessed = {}
            for key in group:
                source, path = places[key]
                ranked = layouts_of(path, _with_guess(source.options, row, delimiter))
                if rank >= len(ranked) or (known and ranked[rank] not in known):
                    break
                guessed[key] = ranked[rank]
            if len(guessed) == len(group) and guessed not in seen:
                seen.append(guessed)
                yield _as_tables(usual | guessed)


def _combinations(places: _Places, known: list[TableLayout]) -> Iterator[Tables]:
    """Give each of a few tables a guess of its own, the likeliest combinations first."""
    per_table = int(_MAX_COMBINATIONS ** (1 / len(places)))
    if len(places) < 2 or per_table < 2:
        return
    # Another delimiter often gives the same text again, so those guesses come later.
    guesses = sorted(_GUESSES, key=lambda each: (each[0] << each[1]) * (4 if each[2] else 1))
    choices, layouts_of = [], cache(_layouts)
    for source, path in places.values():
        layouts = []
        with suppress(HeldoutError):
            layouts.append(source.table(path).layout)
        for row, rank, delimiter in guesses:
            ranked = layouts_of(path, _with_guess(source.options, row, delimiter))
            layouts += [each for each in ranked[rank : rank + 1] if each not in layouts]
        choices.append([each for each in layouts if not known or each in known][:per_table])
    # By the product of the ranks, one unlikely guess comes before several that are less unlikely.
    ranks = product(*(range(1, len(each) + 1) for each in choices))
    for chosen in sorted(ranks, key=math.prod):
        layouts = [each[rank - 1] for each, rank in zip(choices, chosen, strict=True)]
        yield _as_tables(dict(zip(places, layouts, strict=True)))


def _as_tables(layouts: dict[tuple[str, str], TableLayout]) -> Tables:
    tables: dict[str, dict[str, dict[str, object]]] = {}
    for (split, name), layout in layouts.items():
        tables.setdefault(split, {})[name] = layout.fields()
    return tables


def _with_guess(options: ReadOptions, row: int, delimiter: str | None) -> ReadOptions:
    header_row = row if options.header_row is None else options.header_row
    return replace(options, header_row=header_row, delimiter=options.delimiter or delimiter)


def _layouts(path: Path, options: ReadOptions) -> list[TableLayout]:
    """Return the layout that these options give with each column, from the most text down."""
    sizes = Counter[str]()
    with suppress(HeldoutError):
        table = Table(path, options, TableLayout(encoding=options.encoding, sheet=options.sheet))
        table.layout = table.find_layout(options)
        for _, row in islice(table.preview(), _SAMPLE_ROWS):
            sizes.update({k: len(v) for k, v in flatten(row) if isinstance(v, str | list)})
        columns = [options.column] if options.column else [k for k, _ in sizes.most_common()]
        return [replace(table.layout, column=column) for column in columns]
    return []
