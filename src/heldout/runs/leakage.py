"""Checks a held-out text against every text that a run's weights were trained on.

Those are the run's own training split, its ancestors' (through `init_from`) and, after
`heldout mix`, its members'. A run folder keeps a sketch of each, and never the text.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import safetensors.numpy

from heldout.data.corpus import Corpus
from heldout.data.documents import sources_of
from heldout.data.overlap import SKETCH_SIZE, Leak, Sketch, TrainingText, cached_sketch, leaks_into
from heldout.runs.folder import Run
from heldout.runs.migrations.data import training_texts
from heldout.support.errors import log
from heldout.support.files import sha256

_FULL_SIZE_SKETCHES = 4  # more texts than this share the same room, so that the file is bounded


def record_and_check(run: Run, corpus: Corpus, parent: Run | None) -> None:
    """Save the sketches of a run that begins or resumes, and warn of leaks from its ancestors.

    `overlap.warn_of_leaks` warns of overlap with the run's own training text.
    """
    if not run.has_sketches:
        train = corpus.splits["train"]
        sketch = cached_sketch(train.sha256, lambda: train.path)
        data = corpus.data_settings.model_dump()
        texts = [TrainingText(None, train.sha256, data, sketch, corpus.tables)]
        if parent:
            texts += _inherited_from(parent)
        elif name := run.config().get("init_from"):
            texts.append(TrainingText(name))
        _write(run, texts)
    ancestors = [text for text in run.sketches(_parse) if text.origin]
    unchecked = set()
    for name, split in corpus.splits.items():
        if name == "train" or not ancestors:
            continue
        source_ends = {source: end for source, (_, end) in split.sources.items()}
        for leak in leaks_into(split.path.read_bytes(), source_ends, ancestors):
            if leak.fraction is None:
                unchecked.add(leak.origin)
            else:
                log.warning(
                    f"{leak.share_of(f'the {name} text')} is also in {leak.source}, which this run "
                    "descends from, so its perplexity rewards memorising. Keep that run's splits, "
                    "or hold out new text."
                )
    for text in (each for each in ancestors if each.origin in unchecked):
        # A run's text is likely to be used again, and a pretrained model's is never known.
        say = log.warning if text.data and not text.sketch else log.info
        say(f"Leakage from the training text of {text.origin} is unknown.")


def find_leaks(run: Run, text: bytes, source_ends: Mapping[str, int] | None = None) -> list[Leak]:
    """Return the leaks into a scored text. If a sketch is too sparse, this rereads its source."""
    texts, ends = _training_texts(run), source_ends or {}
    own_held_out = {digest for name, digest in run.record.splits.items() if name != "train"}
    if sha256(text) not in own_held_out:
        return leaks_into(text, ends, texts)
    # Training has checked this pair and warned, so its source is not read again.
    texts = [each if each.origin else dataclasses.replace(each, data=None) for each in texts]
    return [leak for leak in leaks_into(text, ends, texts) if leak.origin or leak.fraction]


def warn_if_trained_on(run: Run, text: str, name: str = "this text") -> None:
    """Warn if the run's weights were trained on much of a text that is being evaluated."""
    # Without the data settings, a short text never costs a pass over a long source.
    texts = [dataclasses.replace(each, data=None) for each in _training_texts(run)]
    for leak in leaks_into(text.encode(), sources_of(text), texts):
        if leak.fraction:
            log.warning(
                f"{leak.share_of(name)} is also in {leak.source}, so its perplexity rewards "
                "memorising. For a held-out result, score a text that the model never trained on."
            )


def record_evaluation(out: Run, run: Run) -> None:
    """Give an `eval --out` folder the sketches of the run that it evaluated."""
    _write(out, _training_texts(run))


def record_mixture(mixture: Run, members: Sequence[Run]) -> None:
    """Give a mixture, whose record is written, the sketches of all its members."""
    own_sha256 = mixture.record.splits["train"]
    texts = [text for member in members for text in _inherited_from(member)]
    own = [dataclasses.replace(text, origin=None) for text in texts if text.sha256 == own_sha256]
    _write(mixture, [*own, *texts])


def _training_texts(run: Run) -> list[TrainingText]:
    record, folder = run.record, run.folder.absolute()
    if run.has_sketches:
        texts = run.sketches(_parse)
    elif (mixture := Run(folder.parent.parent)).members == folder.parent and mixture.exists:
        # A member keeps no copy of the mixture's sketches, and has its ancestors if it has any.
        has_parent = run.config().get("init_from")
        texts = [text for text in _training_texts(mixture) if has_parent or not text.origin]
    elif "train" not in record.splits:  # `eval hf:NAME --out`
        texts = [TrainingText(record.model)]
    else:
        texts = training_texts(run, _training_texts)
    # A user's Trainer records that it began from trained weights, but not where they came from.
    if record.own_trainer and record.training.start:
        texts.append(TrainingText("the initial weights"))
    return _distinct(texts)


def _inherited_from(parent: Run) -> list[TrainingText]:
    return [text.inherited_from(str(parent.folder)) for text in _training_texts(parent)]


def _distinct(texts: Iterable[TrainingText]) -> list[TrainingText]:
    first: dict[str | None, TrainingText] = {}
    for text in texts:
        first.setdefault(text.sha256 or text.origin, text)
    return list(first.values())


def _write(run: Run, texts: Iterable[TrainingText]) -> None:
    texts = _distinct(texts)
    size = SKETCH_SIZE * _FULL_SIZE_SKETCHES // max(_FULL_SIZE_SKETCHES, len(texts))
    listed = [{k: v for k, v in vars(text).items() if k != "sketch"} for text in texts]
    arrays = {"texts": np.frombuffer(json.dumps(listed).encode(), np.uint8)}
    for index, text in enumerate(texts):
        if text.sketch:
            arrays |= {f"{index}.{k}": v for k, v in vars(text.sketch.truncated(size)).items()}
    run.write_sketches(safetensors.numpy.save(arrays))


def _parse(content: bytes) -> list[TrainingText]:
    arrays = safetensors.numpy.load(content)
    texts = []
    for index, listed in enumerate(json.loads(arrays["texts"].tobytes())):
        spans, lines = arrays.get(f"{index}.spans"), arrays.get(f"{index}.lines")
        sketch = None if spans is None or lines is None else Sketch(spans, lines)
        texts.append(TrainingText(**listed, sketch=sketch))
    return texts
