"""Where a text's documents end, so that a fine-tuned model's end token can close each of them.

The ends are character offsets, kept beside the text. So the text of a split, and its hash, are
the same for every tokenizer.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise, repeat

import numpy as np
from numpy.typing import ArrayLike

from heldout.data.reading import sources

MARKED_DOCUMENT = "marked document"  # a file, or what an explicit marker ends in one


class DocumentText(str):
    """A text with the offsets at which its documents end. What follows the last is unfinished.

    `unit_ends` holds the UTF-8 byte offset at which each document or held-out passage ends, and
    `sources` that at which each named source ends, in their order. Only a tokenizer that closes
    documents looks at `ends`, and only the scorer at the others. To all other code it is a string.
    """

    ends: Sequence[int]
    unit_ends: Sequence[int]
    sources: Mapping[str, int]

    def __new__(
        cls,
        text: str,
        ends: ArrayLike = (),
        sources: Mapping[str, int] | None = None,
        unit_ends: ArrayLike = (),
    ) -> "DocumentText":
        self = super().__new__(cls, text)
        self.ends, self.sources = np.asarray(ends, np.int64).tolist(), dict(sources or {})
        self.unit_ends = np.asarray(unit_ends, np.int64).tolist()
        return self

    @staticmethod
    def of(text: str) -> "DocumentText":
        return text if isinstance(text, DocumentText) else DocumentText(text)

    def without_ends(self) -> "DocumentText":
        return DocumentText(self, (), self.sources, self.unit_ends)

    def by_source(self) -> dict[str, "DocumentText"]:
        """Return each source's own text, with the ends of its documents."""
        content, parts, start = self.encode(), {}, 0
        spans = pairwise([0, *self.sources.values()])
        for name, (low, high) in zip(self.sources, spans, strict=True):
            text = content[low:high].decode()
            first, last = (bisect_right(self.ends, at) for at in (start, start + len(text)))
            parts[name] = DocumentText(text, [end - start for end in self.ends[first:last]])
            start += len(text)
        return parts

    def documents(self) -> Iterator[tuple[str, bool]]:
        """Yield each document, and whether it is finished."""
        for index, (start, end) in enumerate(pairwise([0, *self.ends, len(self)])):
            yield self[start:end], index < len(self.ends)


def document_unit(split_by: str, shuffle: bool) -> str | None:
    """Return the unit that these data settings make a document, or None for records and files."""
    if shuffle:  # shuffled units are separate items, so each is a document
        return "line" if split_by in ("auto", "contiguous") else split_by
    return "document" if split_by == "document" else None


def marked(
    chunks: Iterable[str], unit: str | None, separator: str | None, is_one_text: bool
) -> Iterator[sources.MarkedChunk]:
    """Mark where the units of one file or record end. Without a unit, mark nothing."""
    if unit == MARKED_DOCUMENT:
        first = next(chunks := iter(chunks), "")
        separator, chunks = sources.document_marker(first), chain([first], chunks)
        unit = separator and "document"
    if unit:
        return sources.unit_chunks(chunks, unit, separator, is_one_text)
    return zip(chunks, repeat(False))
