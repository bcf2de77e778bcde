"""Finds the row that `--baseline` names in each comparison."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.partition import Part, require_known_key, text_hash
from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.analysis.comparison.settings import differing_keys, settings_to_show, varies_with
from heldout.analysis.formatting import override_value, settings_text
from heldout.support.errors import HeldoutError, require


class Baseline:
    """The meaning of `--baseline` among these runs: an arm, a folder, or values of settings."""

    def __init__(self, runs: Sequence[ScoredRun], options: CompareOptions) -> None:
        assert options.baseline is not None
        self._text, self._options = options.baseline, options
        self._values: dict[str, str] = {}
        folder = Path(self._text).expanduser().resolve()
        self._named = [each for each in runs if each.arm == self._text] or [
            each for each in runs if folder in (own := each.run.folder.resolve(), own.parent)
        ]
        if not self._named:
            self._values = _parse_values(self._text)
            for key in self._values:
                require_known_key(runs, key, "--baseline")
                require(
                    key not in options.best_of,
                    f"--best-of chooses the baseline's {key} too, so --baseline cannot set it. "
                    "Name the baseline by another setting, or by its folder.",
                )

    def with_shared_runs(self, parts: Sequence[Part]) -> list[Part]:
        """Add to each part a baseline that lacks the `--by` keys, as an n-gram lacks a width."""
        keys = self._options.by
        shared = [
            each
            for part in parts
            for each in part.runs
            if keys and self._names(each) and all(each.setting(key) is None for key in keys)
        ]
        names = {each.name for each in shared}
        extended = []
        for by, runs in parts:
            others = [each for each in runs if each.name not in names]
            if any(map(self._names, runs)) and others:
                extended.append(Part(by, runs))
            elif others:
                on_this_text = [each for each in shared if text_hash(each) == text_hash(runs[0])]
                extended.append(Part(by, [*runs, *on_this_text]))
        return extended or list(parts)

    def index_in(self, groups: Sequence[SeedGroup], by: dict[str, Any]) -> int:
        """Return the index of the baseline's row, or refuse if there is not exactly one."""
        found = [index for index, group in enumerate(groups) if any(map(self._names, group))]
        if not found and self._named and not self._named[0].arm:
            found = self._counterparts(groups, by)
        found = [index for index in found if not groups[index][0].is_running] or found
        if len(found) == 1:
            return found[0]
        place = f" with {settings_text(by)}" if by else ""
        rows = [groups[index][0] for index in found or range(len(groups))]
        shown = settings_to_show(rows)
        if not found and self._values:
            shown = [{key: each.setting(key) for key in self._values} for each in rows]
        listed = "".join(
            f"\n  {each.name} {settings_text(settings)}".rstrip()
            for each, settings in zip(rows[:10], shown, strict=False)
        )
        if not found:
            raise HeldoutError(f"No run{place} fits --baseline {self._text}. There are:{listed}")
        raise HeldoutError(
            f"--baseline {self._text} fits {len(found)} rows{place}:{listed}\nName one of them. "
            "If they differ in a setting, you can also keep its best value with --best-of KEY, or "
            "compare at each of its values with --by KEY."
        )

    def _names(self, run: ScoredRun) -> bool:
        if self._named:
            return any(run.name == each.name for each in self._named)
        return all(_equals(run.setting(key), text) for key, text in self._values.items())

    def _counterparts(self, groups: Sequence[SeedGroup], by: dict[str, Any]) -> list[int]:
        """Return the rows that differ from a named run only in the keys of --by and --best-of."""
        keys = [*by, *self._options.best_of]
        rows = [group[0] for group in groups]
        # What all rows here have in common belongs to the condition, and not to an arm.
        varying = {key for each in rows for key in differing_keys(rows[0], each)}
        return [
            index
            for index, row in enumerate(rows)
            for named in self._named[:1]
            if all(varies_with(k, keys, row, named) for k in differing_keys(row, named) & varying)
        ]


def _parse_values(text: str) -> dict[str, str]:
    """Parse one KEY=VALUE, or several with spaces between them."""
    pairs = [each.lstrip("+").partition("=") for each in re.split(r"\s+(?=\+*[\w.]+=)", text)]
    require(
        all(sign for _, sign, _ in pairs),
        f"--baseline {text} is neither one of these runs nor KEY=VALUE, such as model.layers=2.",
    )
    values = {key: value for key, _, value in pairs}
    require(
        "seed" not in values,
        "--baseline cannot be a seed, because seeds are averaged into one row. Name another "
        "setting, or a run's folder.",
    )
    return values


def _equals(value: Any, text: str) -> bool:
    """Tell whether a setting has the value that was typed, so that 1e-2 finds 0.01."""
    if type(value) in (int, float):
        with suppress(ValueError):
            return bool(value == float(text))
    if isinstance(value, str):  # a run keeps the absolute path of its text
        return text in (value, repr(value)) or value == str(Path(text).expanduser().absolute())
    return override_value(value).lower() == text.replace(" ", "").lower()
