"""From settings to split texts and memory-mapped tokens, by way of the cache."""

import dataclasses
import json
import logging.handlers
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from heldout.data import hub, named, overlap, shuffling
from heldout.data.cache import cache_root, cached, content_hashes
from heldout.data.files import finding, text
from heldout.data.files.options import ReadOptions
from heldout.data.reading import sources
from heldout.data.settings import DataSettings
from heldout.data.splits import SPLIT_NAMES, write_splits
from heldout.data.tables import formats
from heldout.data.tokenizers import vocabulary
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import load_tokenizer
from heldout.support.errors import log, require
from heldout.support.files import sha256
from heldout.support.terminal import metered

_BYTES_OF_A_SUSPICIOUS_WORD = 30


@dataclass(frozen=True)
class Split:
    path: Path
    sha256: str

    @property
    def bytes(self) -> int:
        return self.path.stat().st_size

    def read(self) -> str:
        return self.path.read_bytes().decode()

    def tokens(self, tokenizer: Tokenizer) -> Ids:
        dtype = np.min_scalar_type(tokenizer.size - 1)

        def build(folder: Path) -> None:
            chunks = metered(text.read_verbatim(self.path), "Tokenizing", self.bytes)
            with (folder / "tokens").open("wb") as file:
                for ids in tokenizer.encode_stream(chunks):
                    file.write(ids.astype(dtype).tobytes())

        # Pretrained ones can have the same pieces and other rules.
        path = (
            cached("tokens", [self.sha256, sha256(tokenizer.to_json().encode())], build) / "tokens"
        )
        return (
            np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)
        )


@dataclass(frozen=True)
class Corpus:
    data_settings: DataSettings
    tokenizer_settings: vocabulary.TokenizerSettings  # only its kind, if it was learned elsewhere
    splits: Mapping[str, Split]
    tokenizer: Tokenizer
    train: Ids
    validation: Ids

    @property
    def label(self) -> str:
        return self.data_settings.label

    def overlaps(self) -> dict[str, float]:
        """For each held-out split, the share of it that also stands in the training split."""
        train = self.splits["train"]

        def build(split: Split, folder: Path) -> None:
            (folder / "share").write_text(repr(overlap.shared_share(train.path, split.path)))

        folders = {
            name: cached("overlap", [train.sha256, split.sha256], partial(build, split))
            for name, split in self.splits.items()
            if name != "train"
        }
        return {name: float((folder / "share").read_text()) for name, folder in folders.items()}

    def warn_of_flaws(self) -> None:
        for name, share in self.overlaps().items():
            if share >= overlap.HIGH_SHARE:
                log.warning(
                    "%.0f%% of the %s text also stands in the training text, so its perplexity "
                    "rewards memorising. Remove the duplicates, or name clean splits with "
                    "data.validation=FILE.",
                    100 * share,
                    name,
                )
        data = self.data_settings
        may_be_sorted = data.name in ("custom", "hub") and not data.shuffle
        if may_be_sorted and (in_order := shuffling.sorted_share(self.splits["train"].path)):
            log.warning(
                "The lines look sorted: %.0f%% follow the one before in alphabetical order. A net "
                "then predicts each from its neighbour, which flatters it. If they are separate "
                "items, add data.shuffle=true.",
                100 * in_order,
            )
        if self.tokenizer.kind == "word":
            self._warn_of_unfit_words()

    def _warn_of_unfit_words(self) -> None:
        share_of_words = float(np.mean(self.train[:1_000_000] != self.tokenizer.start_id))
        words = max(1.0, share_of_words * len(self.train))
        if self.splits["train"].bytes / words > _BYTES_OF_A_SUSPICIOUS_WORD:
            log.warning(
                "This text has few spaces, so the word tokenizer takes whole phrases for words. "
                "Use tokenizer=char or tokenizer=bpe."
            )


def prepare(data: DataSettings, tokenizer: vocabulary.TokenizerSettings | Tokenizer) -> Corpus:
    splits = split_texts(data)
    if isinstance(tokenizer, Tokenizer):
        settings = vocabulary.TokenizerSettings(tokenizer.kind)  # type: ignore[arg-type]
    else:
        settings, tokenizer = tokenizer, _learn(splits["train"], tokenizer)
    tokens = (splits[name].tokens(tokenizer) for name in ("train", "validation"))
    return Corpus(data, settings, splits, tokenizer, *tokens)


def _learn(train: Split, settings: vocabulary.TokenizerSettings) -> Tokenizer:
    if settings.kind == "pretrained":
        require(settings.name, "tokenizer=pretrained needs tokenizer.name=NAME_OR_FILE.")
        return load_tokenizer(str(settings.name))

    def build(folder: Path) -> None:
        vocabulary.learn(train.path, settings).save(str(folder / "tokenizer.json"), pretty=False)

    folder = cached("tokenizers", [train.sha256, dataclasses.asdict(settings)], build)
    return tokenizer_from_json((folder / "tokenizer.json").read_text("utf-8"))


def split_texts(data: DataSettings) -> dict[str, Split]:
    if data.name in named.CORPORA:
        names = SPLIT_NAMES[:2] if data.name == "tinyshakespeare" else SPLIT_NAMES
        return _store_contents({name: named.read_split(data.name, name) for name in names})
    if data.name == "python-docs":
        return _store_contents(_python_docs())
    given = _given_sources(data.settled())
    if "validation" in given:
        require(
            tuple(data.split) == DataSettings.split
            and (data.shuffle or data.split_by == DataSettings.split_by),
            f"{data.label} comes with ready-made splits, so data.split and data.split_by do not "
            "apply. Leave them out, or give only the training file as data.path.",
        )
    elif "test" in given:
        require(len(data.split) == 2, "There is a ready-made test split: give data.split 2 ratios.")
        log.info("There is no ready-made validation split, so one is cut from the training text.")
    splits: dict[str, Split] = {}
    for name, source in given.items():
        to_cut = name == "train" and "validation" not in given
        names = SPLIT_NAMES[: len(data.split)] if to_cut else (name,)
        splits |= _store_source(source, names, data)
    return {name: splits[name] for name in SPLIT_NAMES if name in splits}


def cached_test_hashes() -> set[str]:
    """Return the SHA-256 of every test split in the cache."""
    found = set()
    for path in cache_root().glob("texts/*/facts.json"):
        with suppress(OSError, ValueError, KeyError):  # no test split, or a damaged entry
            found.add(json.loads(path.read_bytes())[0]["test"])
    return found


def _given_sources(data: DataSettings) -> Mapping[str, sources.Source]:
    if data.dataset:
        return hub.hub_splits(data.dataset, data.configuration, data.revision, data.column)
    locations = {"train": data.path, "validation": data.validation, "test": data.test}
    found = {} if data.validation or data.test else finding.ready_made_splits(str(data.path))
    if found:
        log.info("Taking the files in %s as ready-made splits: %s.", data.path, ", ".join(found))
    else:
        found = {name: finding.find_files(place) for name, place in locations.items() if place}
    # A held-out file may well lie in the folder that trains.
    held_out = {finding.identity(f) for name in SPLIT_NAMES[1:] for f in found.get(name, ())}
    found["train"] = tuple(f for f in found["train"] if finding.identity(f) not in held_out)
    require(found["train"], "data.path names only held-out files. Give a separate one.")
    for file in found["train"] if data.validation or data.test else ():
        if finding.split_named_by(file.stem) in SPLIT_NAMES[1:]:
            log.warning("%s is named like held-out text, but data.path trains on it.", file)
    return {name: sources.Files(files, ReadOptions.of(data)) for name, files in found.items()}


def _store_source(
    source: sources.Source, names: tuple[str, ...], data: DataSettings
) -> dict[str, Split]:
    def write(outputs: list[Path]) -> None:
        if len(outputs) > 1 or data.shuffle:
            ratios = data.split if len(outputs) > 1 else [1.0]
            write_splits(source, outputs, ratios, data.split_by, data.separator, data.shuffle)
        else:
            with outputs[0].open("w", encoding="utf-8", newline="") as file:
                file.writelines(metered(sources.chunks_of(source), "Reading", None))
        require(
            any(path.stat().st_size for path in outputs),
            f"{data.dataset or source.files[0]} is empty, or holds no text. Give another.",
        )

    table_formats = [formats.format_of(path) for path in source.files]
    settings = [vars(ReadOptions.of(data)), data.split, data.split_by, data.separator, data.shuffle]
    return _store(names, [content_hashes(source.files), table_formats, settings], write)


def _store_contents(contents: Mapping[str, bytes]) -> dict[str, Split]:
    def write(outputs: list[Path]) -> None:
        for path, content in zip(outputs, contents.values(), strict=True):
            path.write_bytes(content)

    return _store(tuple(contents), [sha256(content) for content in contents.values()], write)


def _store(
    names: Iterable[str], key: object, write: Callable[[list[Path]], None]
) -> dict[str, Split]:
    built = []

    def build(folder: Path) -> None:
        notices = logging.handlers.BufferingHandler(sys.maxsize)
        log.addHandler(notices)
        try:
            write([folder / f"{name}.txt" for name in names])
        finally:
            log.removeHandler(notices)
        hashes = {name: sha256(folder / f"{name}.txt") for name in names}
        warnings = [each.getMessage() for each in notices.buffer if each.levelno >= logging.WARNING]
        (folder / "facts.json").write_text(json.dumps([hashes, warnings]))
        built.append(folder)

    folder = cached("texts", [names, key], build)
    hashes, warnings = json.loads((folder / "facts.json").read_text())
    for warning in () if built else warnings:  # text that was left out is still left out
        log.warning("%s", warning)
    return {name: Split(folder / f"{name}.txt", digest) for name, digest in hashes.items()}


def _python_docs() -> dict[str, bytes]:
    from pydoc_data.topics import topics

    # Many topics quote others whole, which would leak validation text into training.
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    unique = [text.normalise(each) + "\n" for each in dict.fromkeys(paragraphs)]
    cut = len(unique) * 9 // 10
    return {"train": "".join(unique[:cut]).encode(), "validation": "".join(unique[cut:]).encode()}
