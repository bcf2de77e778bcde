"""Turns data settings into the text of each split, as a file in the cache."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from heldout.data import hub, named
from heldout.data.cache import cache_root, cached, content_hashes, is_intact
from heldout.data.documents import DocumentText
from heldout.data.reading import sources, text
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.tables import format_of
from heldout.data.settings import DEFAULT_RATIOS, DataSettings
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.data.units import Text, append_numbers, numbers_beside
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256
from heldout.support.terminal import metered

SPLIT_NAMES: tuple[str, ...] = ("train", "validation", "test")
# The module that has the rules `files_by_split` and `plan`, for each `data.split_version`.
_RULES = {1: "heldout.runs.migrations.splits", 2: "heldout.data.splitting"}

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
    files: tuple[Path, ...] = field(default=(), repr=False)  # that it was cut from
    tables: Tables = field(default_factory=dict)  # none if it was cut from the training text

    @property
    def bytes(self) -> int:
        return self.path.stat().st_size

    @property
    def document_ends(self) -> Ids:
        """The byte offsets at which its documents end."""
        return numbers_beside(self.path, ".ends")

    @property
    def unit_ends(self) -> Ids:
        """The byte offsets at which its documents and passages end."""
        return numbers_beside(self.path, ".units")

    @property
    def file_bytes(self) -> Ids:
        """How many of its bytes came from each of `files`."""
        return numbers_beside(self.path, ".files")

    def read(self) -> DocumentText:
        content, source_ends = self.path.read_bytes(), {k: v[1] for k, v in self.sources.items()}
        lengths = [len(content[a:b].decode()) for a, b in pairwise([0, *self.document_ends])]
        return DocumentText(content.decode(), np.cumsum(lengths), source_ends, self.unit_ends)

    def tokens(self, tokenizer: Tokenizer) -> Ids:
        """Return its token ids, memory-mapped from the cache."""
        return self._tokenize(tokenizer, [(0, self.bytes)])[0]

    def tokens_by_source(self, tokenizer: Tokenizer) -> tuple[Ids, dict[str, tuple[int, int]]]:
        """Tokenize each source apart. Return all token ids, and each source's start and end."""
        tokens, ends = self._tokenize(tokenizer, [*self.sources.values()] or [(0, self.bytes)])
        return tokens, dict(zip(self.sources, pairwise([0, *ends]), strict=False))

    def _tokenize(
        self, tokenizer: Tokenizer, spans: list[tuple[int, int]]
    ) -> tuple[Ids, list[int]]:
        """Return the token ids, and where each span of bytes ends among them."""
        dtype = np.min_scalar_type(tokenizer.size - 1)

        def build(folder: Path) -> None:
            ends = []
            with (folder / "tokens").open("wb") as file:
                for span in spans:
                    file.writelines(
                        e.astype(dtype).tobytes() for e in self._encode(tokenizer, *span)
                    )
                    ends.append(file.tell() // dtype.itemsize)
            append_numbers(folder / "tokens", ".ends", ends)

        key: list[object] = [self.sha256, sha256(tokenizer.to_json().encode()), spans]
        if tokenizer.closes_documents:
            key.append(sha256(self.document_ends.tobytes()))
        path = cached("tokens", key, build) / "tokens"
        ids = np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)
        return ids, numbers_beside(path, ".ends").tolist()

    def _encode(self, tokenizer: Tokenizer, start: int, end: int) -> Iterator[Ids]:
        read = partial(text.read_verbatim, self.path)
        if not (isinstance(tokenizer, PretrainedTokenizer) and tokenizer.closes_documents):
            return tokenizer.encode_stream(metered(read(start, end), "Tokenizing", end - start))
        ends = self.document_ends
        edges = [start, *ends[(ends > start) & (ends <= end)].tolist()]
        finished = ((read(low, high), high - low) for low, high in pairwise(edges))
        documents = chain(finished, [(read(edges[-1], end), None)])
        return (ids for ids, _ in tokenizer.encode_documents(documents))


def split_texts(
    data: DataSettings, tables: Tables | None = None, chat_template: str | None = None
) -> dict[str, Split]:
    """Return the text of each split, which depends on neither the tokenizer nor the seed.

    With the `tables` that a run recorded, each table is read as it was then, without a guess.
    Otherwise chats are written with the `chat_template` of the model to fine-tune, if it has one.
    """
    tables = tables or {}
    if named_sources := data.named_sources():
        by_source = {
            k: _split_source(k, v, tables, chat_template) for k, v in named_sources.items()
        }
        splits = _join_sources(by_source)
        if data.has_one_text:  # its held-out text is then exactly as it is without the sources
            splits |= {k: v for k, v in next(iter(by_source.values())).items() if k != "train"}
    else:
        splits = _split_text(data, tables, chat_template)
    require(
        "validation" in splits,
        "With split=[1,0] a text is only trained on, so there is nothing to validate on. Add "
        "data.validation=FILE, or keep that split for a source beside another text.",
    )
    return splits


def _split_text(
    data: DataSettings, tables: Tables, template: str | None, prefix: str = ""
) -> dict[str, Split]:
    """Split one text, whose keys in `tables` begin with `prefix`."""
    if data.name not in ("custom", "hub"):
        splits = _cache_named_corpus(data.name)
        return {"train": splits["train"]} if data.only_trains else splits
    given = given_sources(data.with_absolute_paths())
    if data.only_trains:
        given = {k: v for k, v in given.items() if k == "train" or getattr(data, k)}
    elif "validation" in given:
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
    splits = {}
    for name, unread in given.items():
        source = replace(unread, chat_template=template).with_layouts(tables.get(prefix + name))
        to_cut = name == "train" and "validation" not in given and not data.only_trains
        names = SPLIT_NAMES[: len(data.ratios)] if to_cut else (name,)
        splits |= _cache_source(source, names, data)
        if source.layouts:
            splits[name] = replace(splits[name], tables={prefix + name: source.layouts})
    return {name: splits[name] for name in SPLIT_NAMES if name in splits}


def _split_source(
    name: str, data: DataSettings, tables: Tables, template: str | None
) -> dict[str, Split]:
    try:
        splits = _split_text(data, tables, template, f"{name}/")
    except HeldoutError as error:
        raise type(error)(f"In the source {name}: {error}") from None
    is_long_enough = all(split.bytes for split in splits.values())
    require(is_long_enough, f"The source {name} is too short to split. Give it more text.")
    return splits


def _join_sources(by_source: Mapping[str, Mapping[str, Split]]) -> dict[str, Split]:
    """Return each split as the sources' own, end to end. Not every source has every split."""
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
        ends = numbers_beside(joined[name].path, ".sources").tolist()
        spans = dict(zip(splits, pairwise([0, *ends]), strict=True))
        tables = {key: layouts for each in splits.values() for key, layouts in each.tables.items()}
        joined[name] = replace(joined[name], sources=spans, by_source=splits, tables=tables)
    return joined


def _concatenate(splits: Iterable[Split], output: Path) -> None:
    """Write the texts end to end, and beside them where their documents and they themselves end."""
    with output.open("wb") as file:
        for split in splits:
            start, chunk = file.tell(), ""
            for chunk in text.read_verbatim(split.path):
                file.write(chunk.encode())
            if not chunk[-1:].isspace():  # no word may span two sources
                file.write(b"\n")
            # A source's last document ends with it, even if the split cut that one short.
            for suffix in (".ends", ".units", ".sources"):
                ends = numbers_beside(split.path, suffix)
                append_numbers(output, suffix, np.r_[start + ends[ends < split.bytes], file.tell()])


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


def given_sources(data: DataSettings) -> Mapping[str, sources.Source]:
    """Return the source of the training text, and of each ready-made split."""
    if data.dataset:
        return hub.hub_splits(data.dataset, data.configuration, data.revision, data.column)
    locations = {"train": str(data.path), "validation": data.validation, "test": data.test}
    rules = import_module(_RULES[data.split_version])
    found = rules.files_by_split({name: place for name, place in locations.items() if place})
    require(found["train"], "data.path names only held-out files, so nothing is left to train on.")
    return {name: sources.Files(files, ReadOptions.of(data)) for name, files in found.items()}


def _cache_source(
    source: sources.Source, names: tuple[str, ...], data: DataSettings
) -> dict[str, Split]:
    is_cut = len(names) > 1
    max_bytes = data.max_validation_bytes if is_cut else None

    def write(outputs: list[Path]) -> None:
        folder = outputs[0].parent
        with TemporaryFile(dir=folder) as copy, TemporaryFile(dir=folder) as table:
            whole = Text(copy, table)
            units = import_module(_RULES[data.split_version]).plan(whole, source, names, data)
            require(whole.size, f"{data.dataset or source.files[0]} is empty, or holds no text.")
            whole.deal(units, outputs)

    reading = [vars(ReadOptions.of(data)), list(map(format_of, source.files)), source.layouts]
    splitting = [data.ratios, data.split_by, data.separator, data.shuffle, max_bytes]
    key = [content_hashes(source.files), reading, splitting, data.split_version]
    splits = _cached_splits(names, key, write)
    total = sum(split.bytes for split in splits.values())
    if max_bytes and total * data.ratios[1] > max_bytes:
        log.info(
            f"{data.label} has {total / 1e6:.0f} MB, so only "
            f"{splits['validation'].bytes / 1e6:.1f} MB of it is held out, which is enough for a "
            "tight interval. For a tenth, set data.split=[0.9,0.1]."
        )
    if is_cut and isinstance(source, sources.Files):
        return {name: replace(e, files=source.files) for name, e in splits.items()}
    return splits


def _cache_named_corpus(name: str) -> dict[str, Split]:
    spans = named.splits_of(name)

    def write(outputs: list[Path]) -> None:
        for path, span in zip(outputs, spans.values(), strict=True):
            with path.open("wb") as file:
                file.writelines(text.read_span(*span))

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
