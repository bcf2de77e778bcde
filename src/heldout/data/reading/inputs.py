"""The files that `heldout score` was given, as groups of entries to score together."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from heldout.data.files.finding import find_files
from heldout.data.files.options import ReadOptions
from heldout.data.files.text import STDIN, display_name
from heldout.data.reading import segments, sources
from heldout.data.reading.segments import Segment, Segmentation
from heldout.data.tables import formats
from heldout.support.errors import HeldoutError, log, require

_GROUP_ENTRIES, _ENTRIES_AT_ONCE = 1 << 13, 128


@dataclass(frozen=True)
class Inputs:
    sources: Sequence[sources.Files]
    segmentation: Segmentation
    shard: tuple[int, int] = (1, 1)

    @staticmethod
    def of(
        locations: Sequence[str],
        options: ReadOptions,
        segmentation: Segmentation,
        shard: str | None = None,
    ) -> "Inputs":
        parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (shard or "1/1").strip())
        index, total = map(int, parts.groups()) if parts else (0, 0)
        require(1 <= index <= total, f"--shard is I/N with I from 1 to N, as in 2/8, not {shard}.")
        found = [find_files(location) for location in locations]
        sources.Files(tuple(chain.from_iterable(found)), options).require_tables()
        return Inputs(
            [sources.Files(files, options) for files in found], segmentation, (index, total)
        )

    @property
    def has_tables(self) -> bool:
        return any(source.is_table(path) for source in self.sources for path in source.files)

    @property
    def size(self) -> int | None:
        """About how many characters of text there are, where that is known beforehand."""
        files = [path for source in self.sources for path in source.files]
        if self.has_tables or any(not p.is_file() or formats.is_compressed(p) for p in files):
            return None
        return sum(path.stat().st_size for path in files) // self.shard[1]

    def groups(self, characters: int) -> Iterator[list[Segment]]:
        """A bad record ends them, after all that came before it."""
        (index, total), group, size = self.shard, list[Segment](), 0
        read, has_text = 0, False
        try:
            for source in self.sources:
                is_piped = source.files == (STDIN,) and source.is_one_text
                is_live = is_piped and self.segmentation.unit == "line"  # someone awaits each line
                for batch in segments.segment_groups(source, self.segmentation):
                    has_text = has_text or any(each.text for each in batch)
                    own = batch[(index - 1 - read) % total :: total]
                    read += len(batch)
                    for start in range(0, len(own), _ENTRIES_AT_ONCE):
                        some = own[start : start + _ENTRIES_AT_ONCE]
                        group += some
                        size += sum([len(e.text or "") + len(e.prefix) for e in some])
                        size += len(str(some[0].kept or ""))  # the lines of a record share it
                        if size >= characters or len(group) >= _GROUP_ENTRIES:
                            yield group
                            group, size = [], 0
                    if is_live:
                        yield group
                        group, size = [], 0
        except HeldoutError:
            yield group
            raise
        yield group
        if not has_text:  # an empty part of a corpus is no mistake, and a table has been warned of
            first = display_name(self.sources[0].files[0])
            require(not self.has_tables, f"{first} holds no text, so nothing was scored.")
            log.warning("%s holds no text.", first)
