"""The files that `heldout score` was given, as groups of segments to score together."""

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

_MAX_GROUP_SEGMENTS, _SEGMENTS_PER_SIZE_CHECK = 1 << 13, 128


@dataclass(frozen=True)
class Inputs:
    """The files to score, how to cut them into segments, and which shard of those to take."""

    sources: Sequence[sources.Files]
    segmentation: Segmentation
    shard: tuple[int, int] = (1, 1)  # its number, from 1, and the number of shards

    @staticmethod
    def of(
        locations: Sequence[str],
        options: ReadOptions,
        segmentation: Segmentation,
        shard: str | None = None,
    ) -> "Inputs":
        """Finds the files at each location. `shard` is the text of --shard, such as "2/8"."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", (shard or "1/1").strip())
        index, total = map(int, match.groups()) if match else (0, 0)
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
        """The approximate number of characters to score, or None if only reading can tell."""
        files = [path for source in self.sources for path in source.files]
        if self.has_tables or any(not p.is_file() or formats.is_compressed(p) for p in files):
            return None
        return sum(path.stat().st_size for path in files) // self.shard[1]

    def groups(self, characters: int) -> Iterator[list[Segment]]:
        """Yields the segments in groups of about this many characters.

        A bad record raises only after the segments before it have been yielded.
        """
        (index, total), group, size = self.shard, list[Segment](), 0
        segments_read, has_text = 0, False
        try:
            for source in self.sources:
                is_piped = source.files == (STDIN,) and source.is_one_text
                is_interactive = is_piped and self.segmentation.unit == "line"  # score each at once
                for batch in segments.segment_groups(source, self.segmentation):
                    has_text = has_text or any(each.text for each in batch)
                    in_shard = batch[(index - 1 - segments_read) % total :: total]
                    segments_read += len(batch)
                    for start in range(0, len(in_shard), _SEGMENTS_PER_SIZE_CHECK):
                        added = in_shard[start : start + _SEGMENTS_PER_SIZE_CHECK]
                        group += added
                        size += sum([len(e.text or "") + len(e.prefix) for e in added])
                        size += len(str(added[0].kept or ""))  # the lines of a record share it
                        if size >= characters or len(group) >= _MAX_GROUP_SEGMENTS:
                            yield group
                            group, size = [], 0
                    if is_interactive:
                        yield group
                        group, size = [], 0
        except HeldoutError:
            yield group
            raise
        yield group
        if not has_text:  # an empty text file may be one part of a corpus, so it only warns
            first = display_name(self.sources[0].files[0])
            require(not self.has_tables, f"{first} holds no text, so nothing was scored.")
            log.warning("%s holds no text.", first)
