"""Turns data settings into the text of each split, as a file in the cache."""

import dataclasses
import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from heldout.data import hub, named
from heldout.data.cache import cache_root, cached, content_hashes, is_intact
from heldout.data.documents import DocumentText, document_unit, read_documents
from heldout.data.reading import sources, text
from heldout.data.reading.files import file_identity, find_files, ready_made_splits, split_named_by
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.tables import format_of
from heldout.data.reading.text import read_characters
from heldout.data.settings import DEFAULT_RATIOS, DataSettings
from heldout.data.splitting import SPLIT_NAMES, Layout, write_splits
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256
from heldout.support.terminal import metered

# How each table was read, by the split that it was given as, such as "train" or "SOURCE/test".
Tables = Mapping[str, sources.Layouts]


@dataclass(frozen=True)
class Split:
    """One split's text, as a file in the cache."""

    path: Path
    sha256: str
    # A text of named sources is theirs end to end. These hold the start and end of each source in
    # UTF-8 bytes, and its own split. They are empty for a single text.
    sources: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    by_source: Mapping[str, "Split"] = field(default_factory=dict)
    files: tuple[Path, ...] = field(default=(), repr=False)  # that it was cut from, unless shuffled
    tables: Tables = field(default_factory=dict)  # none if it was cut from the training text

    @property
    def bytes(self) -> int:
        return self.path.stat().st_size

    @property
    def document_ends(self) -> Ids:
        """The character offsets at which its documents end."""
        return _numbers(self.path, ".ends")

    @property
    def file_lengths(self) -> Ids:
        """How many of its characters came from each of `files`."""
        return _numbers(self.path, ".files")

    def read(self) -> str:
        content, ends = self.path.read_bytes().decode(), self.document_ends
        source_ends = {name: end for name, (_, end) in self.sources.items()}
        return DocumentText(content, ends, source_ends) if len(ends) or source_ends else content

    def tokens(self, tokenizer: Tokenizer) -> Ids:
        """Return its token ids, memory-mapped from the cache."""
        return self._tokenize(tokenizer, [])[0]

    def tokens_by_source(self, tokenizer: Tokenizer) -> tuple[Ids, dict[str, tuple[int, int]]]:
        """Tokenize each source apart. Return all token ids, and each source's start and end."""
        tokens, ends = self._tokenize(tokenizer, _numbers(self.path, ".characters").tolist()[:-1])
        return tokens, dict(zip(self.sources, pairwise([0, *ends]), strict=False))

    def _tokenize(self, tokenizer: Tokenizer, cuts: list[int]) -> tuple[Ids, list[int]]:
        """Return the token ids, and where each stretch between the cuts ends among them."""
        dtype = np.min_scalar_type(tokenizer.size - 1)

        def build(folder: Path) -> None:
            ends = []
            with (folder / "tokens").open("wb") as file:
                for stretch in self._encode(tokenizer, cuts):
                    file.writelines(ids.astype(dtype).tobytes() for ids in stretch)
                    ends.append(file.tell() // dtype.itemsize)
            _save_numbers(folder / "tokens", ".ends", ends)

        key: list[object] = [self.sha256, sha256(tokenizer.to_json().encode()), *cuts]
        if tokenizer.closes_documents:
            key.append(sha256(self.document_ends.tobytes()))
        path = cached("tokens", key, build) / "tokens"
        ids = np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)
        return ids, _numbers(path, ".ends").tolist()

    def _encode(self, tokenizer: Tokenizer, cuts: list[int]) -> Iterator[Iterator[Ids]]:
        """Yield a stream of token ids for each stretch between the cuts, which count characters."""
        with self.path.open(encoding="utf-8", newline="") as file:
            rest = iter(partial(file.read, text.CHUNK_SIZE), "")
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.closes_documents:
                    ends = self.document_ends  # each cut is one of them
                    ends = ends[(ends > start) & (ends <= (end or math.inf))]
                    lengths = np.diff(ends, prepend=start).tolist()
                    finished = ((read_characters(file, each), each) for each in lengths)
                    unfinished = [] if end else [(rest, None)]
                    yield (e for e, _ in tokenizer.encode_documents(chain(finished, unfinished)))
                else:
                    chunks = read_characters(file, end - start) if end else rest
                    size = end - start if end else self.bytes - start
                    yield tokenizer.encode_stream(metered(chunks, "Tokenizing", size))


def _numbers(path: Path, suffix: str) -> Ids:
    """Return the numbers that are saved beside a file, if there are any."""
    path = path.with_suffix(suffix)
    return np.fromfile(path, np.int64) if path.exists() else np.zeros(0, np.int64)


def _save_numbers(path: Path, suffix: str, numbers: ArrayLike) -> None:
    np.asarray(numbers, np.int64).tofile(path.with_suffix(suffix))


def split_texts(data: DataSettings, tables: Tables | None = None) -> dict[str, Split]:
    """Return the text of each split, which depends on neither the tokenizer nor the seed.

    With the `tables` that a run recorded, each table is read as it was then, without a guess.
    """
    tables = tables or {}
    if named_sources := data.named_sources():
        return _join_sources({k: _split_source(k, v, tables) for k, v in named_sources.items()})
    if data.name not in ("custom", "hub"):
        return _cache_named_corpus(data.name)
    given = given_sources(data.with_absolute_paths())
    if "validation" in given:
        # Both shuffling and end tokens have a use for data.split_by, though nothing is split.
        uses_units = data.shuffle or (data.end_token and data.split_by == "document")
        require(
            data.ratios == DEFAULT_RATIOS
            and (uses_units or data.split_by in ("auto", "contiguous")),
            f"{data.label} comes with ready-made splits, so data.split and data.split_by do not "
            "apply. Leave them out, or give only the training file as data.path.",
        )
    elif "test" in given:
        require(len(data.ratios) == 2, "With a ready-made test split, data.split takes 2 ratios.")
    splits: dict[str, Split] = {}
    for name, unread in given.items():
        source = unread.with_layouts(tables.get(name))
        to_cut = name == "train" and "validation" not in given
        names = SPLIT_NAMES[: len(data.ratios)] if to_cut else (name,)
        splits |= _cache_source(source, names, data)
        if source.layouts:
            splits[name] = dataclasses.replace(splits[name], tables={name: source.layouts})
    return {name: splits[name] for name in SPLIT_NAMES if name in splits}


def _split_source(name: str, data: DataSettings, tables: Tables) -> dict[str, Split]:
    own = {split: tables.get(f"{name}/{split}", {}) for split in SPLIT_NAMES}
    try:
        splits = split_texts(data, own)
    except HeldoutError as error:
        raise type(error)(f"In the source {name}: {error}") from None
    is_long_enough = all(split.bytes for split in splits.values())
    require(is_long_enough, f"The source {name} is too short to split. Give it more text.")
    return splits


def _join_sources(by_source: Mapping[str, Mapping[str, Split]]) -> dict[str, Split]:
    """Return each split as the sources' own, end to end. Not every source needs a test split."""
    members = {
        name: {source: splits[name] for source, splits in by_source.items() if name in splits}
        for name in SPLIT_NAMES
    }
    members = {name: each for name, each in members.items() if each}

    def write(outputs: list[Path]) -> None:
        for path, splits in zip(outputs, members.values(), strict=True):
            _concatenate(splits.values(), path)

    key = [[each.path.parent.name for each in splits.values()] for splits in members.values()]
    joined = _cached_splits(tuple(members), ["sources", key], write)
    for name, splits in members.items():
        ends = _numbers(joined[name].path, ".bytes").tolist()
        spans = dict(zip(splits, pairwise([0, *ends]), strict=True))
        tables = {f"{k}/{name}": each.tables[name] for k, each in splits.items() if each.tables}
        joined[name] = dataclasses.replace(
            joined[name], sources=spans, by_source=splits, tables=tables
        )
    return joined


def _concatenate(splits: Iterable[Split], output: Path) -> None:
    """Write the texts end to end, and beside them where their documents and they themselves end."""
    start, document_ends, byte_ends = 0, [], []
    with output.open("wb") as file:
        for split in splits:
            length, chunk = 0, ""
            for chunk in text.read_verbatim(split.path):
                file.write(chunk.encode())
                length += len(chunk)
            # A source's last document ends with it, even if the split cut that one short.
            inner = split.document_ends[split.document_ends < length]
            if not chunk[-1:].isspace():  # no word may span two sources
                length += file.write(b"\n")
            document_ends.append(start + np.append(inner, length))
            byte_ends.append(file.tell())
            start += length
    _save_numbers(output, ".ends", np.concatenate(document_ends))
    _save_numbers(output, ".characters", [each[-1] for each in document_ends])
    _save_numbers(output, ".bytes", byte_ends)


def cached_test_hashes() -> set[str]:
    """Return the SHA-256 of every test split in the cache."""
    return {digest for digest, _ in _in_cache("test")}


def cached_training_text(digest: str) -> Path | None:
    """Return the training split with this SHA-256, if the cache still holds it undamaged."""
    paths = (path for each, path in _in_cache("train") if each == digest)
    return next((path for path in paths if is_intact(path.parent)), None)


def _in_cache(split: str) -> Iterator[tuple[str, Path]]:
    for path in cache_root().glob("texts/*/hashes.json"):
        with suppress(OSError, ValueError, KeyError):  # no such split, or a damaged entry
            yield json.loads(path.read_bytes())[split], path.with_name(f"{split}.txt")


def given_sources(data: DataSettings) -> Mapping[str, sources.Origin]:
    """Return the source of the training text, and of each ready-made split."""
    if data.dataset:
        return hub.hub_splits(data.dataset, data.configuration, data.revision, data.column)
    locations = {"train": str(data.path), "validation": data.validation, "test": data.test}
    found = {} if data.validation or data.test else ready_made_splits(str(data.path))
    if found:
        log.info("Taking the files in %s as ready-made splits: %s.", data.path, ", ".join(found))
    else:
        found = {name: find_files(place) for name, place in locations.items() if place}
    # A validation or test file may be inside the training folder, so leave it out of training.
    held_out = {file_identity(f) for name in SPLIT_NAMES[1:] for f in found.get(name, ())}
    found["train"] = tuple(f for f in found["train"] if file_identity(f) not in held_out)
    require(found["train"], "data.path names only held-out files, so nothing is left to train on.")
    for file in found["train"] if held_out else ():
        if split_named_by(file.stem) in SPLIT_NAMES[1:]:
            log.warning("%s is named like held-out text, but data.path has it trained on.", file)
    return {name: sources.Files(files, ReadOptions.of(data)) for name, files in found.items()}


def _cache_source(
    source: sources.Origin, names: tuple[str, ...], data: DataSettings
) -> dict[str, Split]:
    is_cut = len(names) > 1
    max_bytes = data.max_validation_bytes if is_cut else None

    def write(outputs: list[Path]) -> None:
        if is_cut or data.shuffle:
            layouts = write_splits(source, outputs, data)
        else:
            layouts, unit = [Layout(array("q"), [])], document_unit(data.split_by, data.shuffle)
            chunks = read_documents(source, layouts[0].document_ends, unit, data.separator)
            with outputs[0].open("w", encoding="utf-8", newline="") as file:
                file.writelines(metered(chunks, "Reading", None))
        for path, layout in zip(outputs, layouts, strict=True):
            _save_numbers(path, ".ends", layout.document_ends)
            _save_numbers(path, ".files", layout.file_lengths)
        has_text = any(path.stat().st_size for path in outputs)
        require(has_text, f"{data.dataset or source.files[0]} is empty, or holds no text.")

    reading = [vars(ReadOptions.of(data)), list(map(format_of, source.files)), source.layouts]
    splitting = [data.ratios, data.split_by, data.separator, data.shuffle, max_bytes]
    key = [content_hashes(source.files), reading, splitting]
    splits = _cached_splits(names, key, write)
    total = sum(split.bytes for split in splits.values())
    if max_bytes and total * data.ratios[1] > max_bytes:
        log.info(
            f"{data.label} has {total / 1e6:.0f} MB, so only "
            f"{splits['validation'].bytes / 1e6:.1f} MB of it is held out, which is enough for a "
            "tight interval. For a tenth, set data.split=[0.9,0.1]."
        )
    if is_cut and not data.shuffle and isinstance(source, sources.Files):
        return {name: dataclasses.replace(e, files=source.files) for name, e in splits.items()}
    return splits


def _cache_named_corpus(name: str) -> dict[str, Split]:
    spans = named.splits_of(name)

    def write(outputs: list[Path]) -> None:
        for path, span in zip(outputs, spans.values(), strict=True):
            with path.open("wb") as file:
                file.writelines(named.read_span(*span))

    key = [[content_hashes([path]), start, end] for path, start, end in spans.values()]
    return _cached_splits(tuple(spans), key, write)


def _cached_splits(
    names: Iterable[str], key: object, write: Callable[[list[Path]], None]
) -> dict[str, Split]:
    """Return the cached splits for `key`, which `write` makes once."""

    def build(folder: Path) -> None:
        write([folder / f"{name}.txt" for name in names])
        hashes = {name: sha256(folder / f"{name}.txt") for name in names}
        (folder / "hashes.json").write_text(json.dumps(hashes))

    folder = cached("texts", [names, key], build)
    hashes = json.loads((folder / "hashes.json").read_text())
    return {name: Split(folder / f"{name}.txt", digest) for name, digest in hashes.items()}
