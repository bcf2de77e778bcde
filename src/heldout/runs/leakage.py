"""Checks a held-out text against every text that a run's weights were trained on.

Those are the run's own training split, its ancestors' (through `init_from`) and, after
`heldout mix`, its members'. A run folder keeps a sketch of each, and never the text.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from heldout.data import named
from heldout.data.cache import cached
from heldout.data.corpus import Corpus
from heldout.data.documents import sources_of
from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.data.overlap import SKETCH_SIZE, WARNING_FRACTION, Sketch, overlap_fraction
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.runs.folder import Run
from heldout.support import schema
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256

_FULL_SIZE_SKETCHES = 4  # more texts than this share the same room, so that the file is bounded


@dataclass(frozen=True)
class TrainingText:
    """One text that a run's weights were trained on."""

    origin: str | None  # the ancestor or member that trained on it; None for the run itself
    sha256: str | None = None  # None if nothing is known of the text, as for a pretrained model
    data: Mapping[str, Any] | None = None  # the data settings that it was read with
    sketch: Sketch | None = None


@dataclass(frozen=True)
class Leak:
    """A training text that holds much of a held-out text, or that could not be checked."""

    origin: str | None  # as in TrainingText
    fraction: float | None  # of the held-out text; None if unknown
    part: str | None = None  # the held-out text's named source, if the fraction is of that alone

    def share_of(self, text: str) -> str:
        """Return a phrase such as "40% of the source code in this text"."""
        return f"{self.fraction:.0%} of {f'the source {self.part} in ' if self.part else ''}{text}"

    @property
    def source(self) -> str:
        return f"the training text of {self.origin}" if self.origin else "the training text"


def record_and_check(run: Run, corpus: Corpus, parent: Run | None) -> None:
    """Save the sketches of a run that begins or resumes, and warn of leaks from its ancestors.

    `corpus_warnings.warn_of_flaws` warns of overlap with the run's own training text.
    """
    train = corpus.splits["train"]
    if not run.has_sketches:
        own = TrainingText(None, train.sha256, dataclasses.asdict(corpus.data_settings))
        own = dataclasses.replace(own, sketch=_cached_sketch(own, train.path))
        _write(run, [own, *(_inherited_from(parent) if parent else _ancestors_in_config(run))])
    ancestors = [text for text in run.sketches(_parse) if text.origin]
    unchecked: dict[str | None, None] = {}
    for name, split in corpus.splits.items():
        if name == "train" or not ancestors:
            continue
        source_ends = {source: end for source, (_, end) in split.sources.items()}
        for leak in _find(ancestors, split.path.read_bytes(), source_ends):
            if leak.fraction is None:
                unchecked[leak.origin] = None
            else:
                log.warning(
                    "%s is also in %s, which this run descends from, so its perplexity rewards "
                    "memorising. Keep that run's splits, or name clean text with %s.%s=FILE.",
                    *(leak.share_of(f"the {name} text"), leak.source),
                    *(f"+data.sources.{leak.part or 'NAME'}" if source_ends else "data", name),
                )
    for text in ancestors:
        if text.origin in unchecked and text.data and not text.sketch:
            del unchecked[text.origin]
            log.warning(
                "%s kept no record of its training text, and its files have changed or are gone. "
                "If this run holds out text from those files, the model may have trained on it "
                "already, and its perplexity is then too low. To be sure, validate on new text, "
                "with data.validation=FILE.",
                text.origin,
            )
    if unchecked:
        log.info("Leakage from the training text of %s is unknown.", ", ".join(map(str, unchecked)))


def find_leaks(run: Run, text: bytes, source_ends: Mapping[str, int] | None = None) -> list[Leak]:
    """Return the leaks into a scored text. If a sketch is too sparse, this rereads its source."""
    texts = _training_texts(run)
    if sha256(text) not in _held_out_hashes(run):
        return _find(texts, text, source_ends)
    # Training has checked this pair and warned, so its source is not read again.
    texts = [each if each.origin else dataclasses.replace(each, data=None) for each in texts]
    return [leak for leak in _find(texts, text, source_ends) if leak.origin or leak.fraction]


def warn_if_trained_on(run: Run, text: str, name: str = "this text") -> None:
    """Warn if the run's weights were trained on much of a text that is being evaluated."""
    texts, content = _training_texts(run), text.encode()
    if sha256(content) not in _held_out_hashes(run):
        texts = list(map(_with_sketch, texts))
    # Without the data settings, a short text never costs a pass over a long source.
    texts = [dataclasses.replace(each, data=None) for each in texts]
    for leak in _find(texts, content, sources_of(text)):
        if leak.fraction:
            log.warning(
                "%s is also in %s, so its perplexity rewards memorising. For a held-out result, "
                "score a text that the model never trained on.",
                *(leak.share_of(name), leak.source),
            )


def record_evaluation(out: Run, run: Run) -> None:
    """Give an `eval --out` folder the sketches of the run that it evaluated."""
    _write(out, _training_texts(run))


def record_mixture(mixture: Run, members: Sequence[Run]) -> None:
    """Give a mixture, whose meta.json is written, the sketches of all its members."""
    own_sha256 = mixture.meta()["splits"]["train"]
    texts = [text for member in members for text in _inherited_from(member)]
    own = [dataclasses.replace(text, origin=None) for text in texts if text.sha256 == own_sha256]
    _write(mixture, [*own, *texts])


def _held_out_hashes(run: Run) -> set[str]:
    return {digest for name, digest in run.meta()["splits"].items() if name != "train"}


def _find(
    texts: Iterable[TrainingText], held_out: bytes, source_ends: Mapping[str, int] | None = None
) -> list[Leak]:
    """Return the leaks into `held_out`, whose named sources end at these byte offsets."""
    leaks, ends = [], source_ends or {}
    for text in texts:
        fraction = _overlap(text, held_out)
        if fraction is None or fraction >= WARNING_FRACTION:
            leaks.append(Leak(text.origin, fraction))
        elif text.sketch:  # a small source's leak is lost in the whole, yet spoils its own result
            for part, (start, end) in zip(ends, pairwise([0, *ends.values()]), strict=True):
                if (fraction := text.sketch.overlap(held_out[start:end]) or 0) >= WARNING_FRACTION:
                    leaks.append(Leak(text.origin, fraction, part))
    return leaks


def _overlap(text: TrainingText, held_out: bytes) -> float | None:
    if text.sha256 is None:
        return None
    if text.sketch and (fraction := text.sketch.overlap(held_out)) is not None:
        return fraction

    def build(folder: Path) -> None:
        (folder / "share").write_text(repr(overlap_fraction(_source(text), held_out)))

    if text.data:
        with suppress(HeldoutError, OSError):
            folder = cached("overlap", [text.sha256, sha256(held_out)], build)
            return float((folder / "share").read_text())
    return None


def _training_texts(run: Run) -> list[TrainingText]:
    """Return what the folder records. For an older one, return what its config says."""
    meta, enclosing = run.meta(), Run(run.folder.absolute().parent.parent)
    own_sha256 = meta["splits"].get("train")
    if run.has_sketches:
        texts = run.sketches(_parse)
    elif own_sha256 is None:  # `eval hf:NAME --out`
        texts = [TrainingText(meta["model"])]
    else:
        texts = [TrainingText(None, own_sha256, run.config()["data"]), *_ancestors_in_config(run)]
        if enclosing.members == run.folder.absolute().parent and enclosing.has_sketches:
            texts[:0] = [text for text in enclosing.sketches(_parse) if text.sha256 == own_sha256]
        if "members" in meta and "command" in meta:  # `heldout mix` kept no record of them
            texts.append(TrainingText("the members' ancestors"))
    # A user's Trainer records that it began from trained weights, but not where they came from.
    if meta.get("own_trainer") and meta["training"].get("start"):
        texts.append(TrainingText("the initial weights"))
    return _distinct(texts)


def _ancestors_in_config(run: Run) -> list[TrainingText]:
    name = run.config().get("init_from")
    if not name:
        return []
    if not name.startswith(PRETRAINED_PREFIX):
        with suppress(HeldoutError, OSError):
            parent, start = Run.open(name), run.meta()["training"].get("start")
            # Another run may have taken the parent's place, so its weights must match the record.
            is_parent = start and parent.weights_sha256().startswith(start)
            if is_parent and not parent.folder.samefile(run.folder):
                return _inherited_from(parent)
    return [TrainingText(name)]


def _inherited_from(parent: Run) -> list[TrainingText]:
    return [
        dataclasses.replace(_with_sketch(text), origin=text.origin or str(parent.folder))
        for text in _training_texts(parent)
    ]


def _with_sketch(text: TrainingText) -> TrainingText:
    if text.sketch is None and text.data:
        with suppress(HeldoutError, OSError):
            return dataclasses.replace(text, sketch=_cached_sketch(text))
    return text


def _cached_sketch(text: TrainingText, path: Path | None = None) -> Sketch:
    def build(folder: Path) -> None:
        (folder / "sketch").write_bytes(
            safetensors.numpy.save(vars(Sketch.of(path or _source(text))))
        )

    folder = cached("sketches", [text.sha256, SKETCH_SIZE], build)
    return Sketch(**safetensors.numpy.load((folder / "sketch").read_bytes()))


def _source(text: TrainingText) -> Path:
    """Read a training text from its source again, without a download, or raise HeldoutError."""
    data = schema.build(DataSettings, dict(text.data or {}), "data.")
    for each in data.named_sources().values() or [data]:
        is_local = (
            named.is_downloaded(each.name) if each.name in named.CORPORA else each.path != "-"
        )
        require(is_local and Path(each.dataset or ".").exists(), "The source is not a local file.")
    was_disabled, log.disabled = log.disabled, True  # its notices were for the run that trained
    try:
        train = split_texts(data)["train"]
    finally:
        log.disabled = was_disabled
    require(train.sha256 == text.sha256, "The source has changed.")
    return train.path


def _distinct(texts: Iterable[TrainingText]) -> list[TrainingText]:
    first: dict[str | None, TrainingText] = {}
    for text in texts:
        first.setdefault(text.sha256 or text.origin, text)
    return list(first.values())


def _write(run: Run, texts: Iterable[TrainingText]) -> None:
    texts = _distinct(texts)
    size = SKETCH_SIZE * _FULL_SIZE_SKETCHES // max(_FULL_SIZE_SKETCHES, len(texts))
    listed = [{"origin": text.origin, "sha256": text.sha256, "data": text.data} for text in texts]
    arrays = {"texts": np.frombuffer(json.dumps(listed).encode(), np.uint8)}
    for index, text in enumerate(texts):
        if text.sketch:
            arrays |= {f"{index}.{k}": v for k, v in vars(text.sketch.truncated(size)).items()}
    run.write_sketches(safetensors.numpy.save(arrays))


def _parse(content: bytes) -> list[TrainingText]:
    arrays = safetensors.numpy.load(content)
    return [
        TrainingText(
            **listed,
            sketch=Sketch(arrays[f"{index}.spans"], arrays[f"{index}.lines"])
            if f"{index}.spans" in arrays
            else None,
        )
        for index, listed in enumerate(json.loads(arrays["texts"].tobytes()))
    ]
