"""The table for a paper: a row for each arm, a column for each condition, and its LaTeX."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from heldout.analysis.comparison.compare import Comparison, Difference, Row
from heldout.analysis.comparison.grouping import grouped
from heldout.analysis.comparison.notes import all_notes, unequal_cost
from heldout.analysis.formatting import listed, number, one_line, override_value, settings_text

_MAX_LABEL = 48
# In ems at \scriptsize: the narrowest column of a two-column paper, and the least room for a name.
_LINE, _NAME, _GAP = 26, 6, 0.4
_SYMBOLS = {
    **{char: unicodedata.name(char).split()[-1].lower() for char in "αβγδεζηθικμνξπρστυφχψω"},
    **{char: unicodedata.name(char).split()[-1].title() for char in "ΓΔΘΞΠΣΦΨΩ"},
    **{"λ": "lambda", "Λ": "Lambda", "±": "pm", "×": "times", "≤": "leq", "≥": "geq"},
    **{"≈": "approx", "→": "to", "·": "cdot", "∞": "infty", "√": "surd"},
}
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': "''",
    "`": r"\`{}",
    **{char: f"${char}$" for char in "<>|"},
    **{char: f"{{{char}}}" for char in "[]*"},  # which a \\ before them would take as options
    **{char: char for char in "ßæœøłÆŒØŁ–—‘’“”…†"},
    **{char: f"$\\{name}$" for char, name in _SYMBOLS.items()},
    "−": "$-$",
}


class Entry(NamedTuple):
    """A number with what follows its ±, or else a word."""

    text: str
    margin: str = ""
    is_bold: bool = False
    mark: str = ""

    @property
    def is_number(self) -> bool:
        return self.text[-1].isdigit()


Rows = dict[str, list[list[Entry]]]  # for each arm and column, the loss and its difference


class PaperTable(NamedTuple):
    title: str  # of the columns
    columns: list[str]
    rows: Rows
    legend: str


def labels(comparison: Comparison) -> list[str]:
    """Name each row by its arm, else by its settings if its folder says little, else by that."""
    folders = _shortened([row.first.run.folder for row in comparison.rows])
    names = []
    for row, folder in zip(comparison.rows, folders, strict=True):
        settings, tuned = comparison.telling_settings(row), comparison.options.best_of
        text = settings_text({key: value for key, value in settings.items() if key not in tuned})
        if not text and comparison.has_baseline and row is comparison.reference:
            text = "baseline"
        is_from_sweep = len(row.runs) > 1 or row.first.run.folder.name.isdigit()
        # Only its settings name an arm alike under every condition.
        by_settings = comparison.by or (is_from_sweep and len(text) <= _MAX_LABEL)
        name = row.first.arm or (by_settings and text) or folder
        names.append(f"{name} (running)" if row.first.progress else name)
    counts = Counter(names)
    return [
        name if counts[name] == 1 or name == folder else f"{name} ({folder})"
        for name, folder in zip(names, folders, strict=True)
    ]


def _shortened(folders: Sequence[Path]) -> list[str]:
    """Leave out the start that the paths share, if they are too long for a legend."""
    if max(len(str(each)) for each in folders) <= _MAX_LABEL * 2 // 3:
        return list(map(str, folders))
    # A sweep's job keeps the sweep's name, since its own is only a number.
    parents = [each.parts[: -2 if each.name.isdigit() else -1] for each in folders]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))))
    return [str(Path(*each.parts[shared:])) for each in folders]


def paper_table(comparisons: Sequence[Comparison]) -> PaperTable:
    """Without conditions, the columns are the text's sources, or else the loss and difference."""
    first = comparisons[0]
    named = [dict(zip(labels(each), each.rows, strict=True)) for each in comparisons]
    places = [(each, rows, "") for each, rows in zip(comparisons, named, strict=True)]
    title = ", ".join(dict.fromkeys(key for each in comparisons for key in each.by))
    columns = [", ".join(map(override_value, each.by.values())) for each in comparisons]
    if len(short := {re.sub(r"\S*/", "", each): None for each in columns}) == len(columns):
        columns = [*short]  # a file's name says more than its folders
    if not first.by and (sources := [*first.reference.source_losses]):
        title, columns = "source", ["all", *sources]
        places += [(first, named[0], source) for source in sources]

    # The baseline comes first, and a study's changes follow in the order in which they were given.
    study = first.reference.first.study
    order = [each.arm for each in study.final_runs()] if study else []
    order += [name for name, row in named[0].items() if first.has_baseline and not row.difference]
    margins = [_margin(each) for own in comparisons for _, each in own.differences]
    digits = 4 if any(0 < each < 0.001 for each in margins) else 3
    cells: Rows = {}
    for index, (comparison, rows, source) in enumerate(places):
        own = {
            job.arm: [Entry("diverged" if job.record.failure else job.outcome)]
            for job, _ in comparison.unscored
            if job.arm
        }
        own |= {name: _entries(row, source, digits) for name, row in rows.items()}
        for name, entries in own.items():
            cells.setdefault(name, [[] for _ in places])[index] = entries
    cells = {name: cells[name] for name in [*order, *cells] if name in cells}
    if not title:
        columns = ["loss", "difference"] if first.differences else ["loss"]
        cells = {name: [own[:1], own[1:]][: len(columns)] for name, [own] in cells.items()}
    return PaperTable(title, columns, cells, " ".join(_legend(comparisons, named)))


def _margin(difference: Difference) -> float:
    return difference.interval[1] - difference.value if difference.interval else 0


def _entries(row: Row, source: str, digits: int) -> list[Entry]:
    losses = row.source_losses[source] if source else row.losses
    entries = [Entry(number(losses.mean, digits), number(losses.spread, digits))]
    if own := row.difference and (row.difference.sources[source] if source else row.difference):
        text, mark = f"{own.value:+.{digits}f}", "†" * own.verdict.startswith("equivalent")
        entry = Entry(text, number(_margin(own), digits), own.is_significant, mark)
        entries.append(entry if own.interval else Entry(own.verdict))
    return entries


def _legend(comparisons: Sequence[Comparison], named: Sequence[dict[str, Row]]) -> Iterator[str]:
    first, rows = comparisons[0], [row for each in comparisons for row in each.rows]
    by_unit = grouped(comparisons, lambda each: each.unit)
    units = [f"{unit} at {listed(e.condition for e in own)}" for unit, own in by_unit.items()]
    seeds = listed((str(len(row.runs)) for row in rows if row.runs[1:]), " or ")
    yield (
        f"Loss in {' and '.join(units) if units[1:] else first.unit}, on "
        f"{listed((each.text_name for each in comparisons), ' and ')}"
        + (f" (mean ± standard deviation of {seeds} seeds)." if seeds else ".")
    )
    if differences := [row.difference for row in rows if row.difference]:
        yield (
            "Signed numbers are differences from the "
            f"{'baseline' if first.has_baseline else 'best'} ± a 95% margin"
            f"{' (Bonferroni)' * (first.intervals > 1)}, in bold if they exceed it."
        )
    if any(each.verdict.startswith("equivalent") for each in differences):
        yield f"† Within ±{first.options.min_effect:g}."
    if not all(each.counts_seeds for each in differences):
        yield "A margin from one seed includes an allowance for others."
    costs = {
        name: f"{name} was trained {phrase}{f' at {each.condition}' * bool(each.by)}."
        for each, own in zip(comparisons, named, strict=True)
        for name, row in own.items()
        if (phrase := unequal_cost(row, each.reference, timed=False))
    }
    yield from costs.values()


def latex(comparisons: Sequence[Comparison]) -> str:
    """Return the table, which needs only booktabs, with the notes as comments."""
    title, columns, rows, legend = paper_table(comparisons)
    numbers = [e for row in rows.values() for cell in row for e in cell if e.is_number]
    ems = max(
        5.5,
        *(0.57 * len(each.text + each.margin) - _GAP for each in numbers),
        *(min(8, _ems(word)) for word in " ".join(columns).split()),
    )
    # Columns that do not fit continue below, in blocks of one size.
    count = math.ceil(len(columns) / math.ceil(len(columns) / (_LINE // (ems + _GAP))))
    taken = count * (ems + _GAP)
    is_beside, font = _LINE - taken >= _NAME, r"\footnotesize" if taken < 15 else r"\scriptsize"
    # The unit is the width of two digits, since a paper's text font may be narrower than its math.
    em = r"\unitlength"
    name_width, cell_width = rf"\dimexpr\linewidth-{taken + 0.01:.2f}{em}", f"{ems:.2f}{em}"
    if not is_beside:
        name_width, cell_width = r"\linewidth", rf"\dimexpr\linewidth/{count}-{_GAP}{em}"

    def across(content: str, span: int = count + is_beside) -> str:
        return rf"\multicolumn{{{span}}}{{@{{}}r@{{}}}}{{{content}}} \\"

    def line(name: str, cells: Sequence[str]) -> str:
        label = name and rf"\Name{{{_escaped(name, max(_NAME, 20 - taken))}}}"
        own = " & ".join(rf"\Cell{{{each}}}" for each in [*cells, *[""] * (count - len(cells))])
        return rf"{label} & {own} \\" if is_beside else f"{label and across(label)} {own} \\\\"

    lines = [r"\toprule"]
    if title:
        centred = rf"\parbox{{{taken - _GAP:.2f}{em}}}{{\centering {_escaped(title, taken)}}}"
        lines.append("& " * is_beside + across(centred, count))
    for start in range(0, len(columns), count):
        header = [_escaped(each, ems) for each in columns[start : start + count]]
        lines += [r"\midrule"] * (start > 0) + [line("", header), r"\midrule"]
        body = [
            line(name, [r"\\ ".join(map(_as_math, cell)) for cell in cells[start : start + count]])
            for name, cells in rows.items()
        ]
        lines.append(("\n\\addlinespace[2pt]\n" if title else "\n").join(body))
    notes = [f"{f'{e.condition}: ' * bool(e.by)}{n}" for e in comparisons for n in all_notes(e)]
    return "\n".join(
        [
            r"% Put this in a table environment, with a caption. It needs \usepackage{booktabs}.",
            *(f"% {one_line(each)}" for each in notes),
            rf"{{{font}\settowidth{em}{{$00$}}%",
            rf"\tabcolsep={_GAP / 2}{em}\ifdim\linewidth>33{em}\linewidth=33{em}\fi",
            rf"\def\Name#1{{\parbox[t]{{{name_width}}}{{\raggedright\strut#1\strut}}}}%",
            rf"\def\Cell#1{{\parbox[t]{{{cell_width}}}{{\raggedleft\strut#1\strut}}}}%",
            rf"\begin{{tabular}}{{@{{}}{'l' * is_beside}{'r' * count}@{{}}}}",
            *lines,
            r"\bottomrule\addlinespace",
            across(rf"\parbox{{\linewidth}}{{\raggedright\scriptsize {_escaped(legend, 20)}}}"),
            "\\end{tabular}}\n",
        ]
    )


def _ems(text: str) -> float:
    return sum(0.55 if char.islower() or char in "._/- " else 1 for char in text)


def _as_math(entry: Entry) -> str:
    if not entry.is_number:
        return _escaped(entry.text, 10)
    text = entry.text.replace(",", "{,}")
    text = rf"\mathbf{{{text}}}" if entry.is_bold else text
    margin = entry.margin and rf"_{{\pm {entry.margin.removeprefix('0')}}}"
    return "$" + text + r"^\dagger" * bool(entry.mark) + margin + "$"


def _escaped(text: str, ems: float) -> str:
    """Return a user's text as LaTeX, in which a word can break if it may be wider than `ems`."""

    def character(char: str) -> str:
        parts = unicodedata.normalize("NFD", char)
        # pdfLaTeX's default fonts have Latin accents, except the ogonek. LuaLaTeX may have more.
        if char in _LATEX or (char < "ƀ" and parts[0].isascii() and "\u0328" not in parts):
            return _LATEX.get(char, char)
        return rf"\ifdefined\Umathchar {char}\else{{[U+{ord(char):X}]}}\fi\allowbreak{{}}"

    def word(match: re.Match[str]) -> str:
        if _ems(match[0]) <= ems:
            return "".join(map(character, match[0]))
        pieces = re.findall(r"[a-z]{1,7}[._/=]?|.{1,3}", match[0])
        # TeX takes a break with this penalty only where nothing else will do.
        return r"\penalty9999{}".join("".join(map(character, each)) for each in pieces)

    words = re.sub(r"\S+", word, unicodedata.normalize("NFKC", one_line(text)))
    return re.sub("-(?=-)", "-{}", words)  # two would make a dash
