"""Keeps track of every text that a run's weights were trained on, to find repeats of them.

Those are the run's own training split, its ancestors' (through `init_from`) and, after
`heldout mix`, its members'. A run folder keeps a sketch of each, and never the text.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.data.repeats import SKETCH_SIZE, Sketch, TrainingText, find_repeats
from heldout.runs import moved
from heldout.runs.folder import SKETCHES, Run
from heldout.runs.migrations.data import training_texts, upgrade_training_text
from heldout.support.errors import log

_FULL_SIZE_SKETCHES = 4  # more texts than this share the same room, so that the file is bounded
_NOTABLE_SHARE = 0.01


def with_ancestors(corpus: Corpus, resumed: Run | None, parent: Run | str | None) -> Corpus:
    """Return the corpus for a run that resumes, or starts from a run or a pretrained model."""
    if resumed and resumed.has(SKETCHES):
        texts = [text for text in resumed.read(SKETCHES, _parse) if text.origin]
    else:
        texts = _inherited_from(parent) if isinstance(parent, Run) else [TrainingText(parent)]
    return replace(corpus, ancestors=[text for text in texts if text.origin])


def record_training(run: Run, corpus: Corpus) -> None:
    """Save the sketches of a run that begins, and warn of the repeats that will count."""
    if not run.has(SKETCHES):
        write_texts(run, corpus.training_texts)
    if corpus.data_settings.score_repeats:
        seen = find_repeats(corpus.splits["validation"].path.read_bytes(), corpus.training_texts)
        if seen is not None and seen.mean() >= _NOTABLE_SHARE:
            log.warning(
                f"{seen.mean():.0%} of the validation text repeats training text. With "
                "data.score_repeats=true it counts, so the result rewards memorising."
            )
        return
    for text in corpus.ancestors:
        if not text.sha256:
            # A run's text is likely to be used again, and a pretrained model's is never known.
            say = log.info if str(text.origin).startswith(PRETRAINED_PREFIX) else log.warning
            say(f"The training text of {text.origin} is unknown, so its repeats stay in the loss.")
        elif not (text.sketch and text.sketch.is_whole) and not text.path():
            log.warning(
                f"The training text of {text.origin} is gone or has changed, so short repeats of "
                "it may stay in the loss. To find them all, put that text back."
            )


def record_mixture(mixture: Run, members: Sequence[Run]) -> None:
    """Give a mixture, whose record is written, the sketches of all its members."""
    own_sha256 = mixture.record.splits["train"]
    texts = [text for member in members for text in _inherited_from(member)]
    own = [replace(text, origin=None) for text in texts if text.sha256 == own_sha256]
    write_texts(mixture, [*own, *texts])


def texts_of(run: Run) -> list[TrainingText]:
    record, folder = run.record, run.folder.absolute()
    if run.has(SKETCHES):
        return run.read(SKETCHES, _parse)
    if (mixture := Run(folder.parent.parent)).members == folder.parent and mixture.exists:
        # A member keeps no copy of the mixture's sketches, and has its ancestors if it has any.
        has_parent = run.config().get("init_from")
        return [text for text in texts_of(mixture) if has_parent or not text.origin]
    if "train" not in record.splits:  # an exported model, or `eval hf:NAME --out`
        return [TrainingText(record.model or str(run.folder))]
    return _distinct(training_texts(run, texts_of))


def located_texts_of(run: Run) -> Iterator[TrainingText]:
    """Yield the run's texts, its own with the paths that give it now, if it was moved."""
    for text in texts_of(run):
        yield replace(text, data=moved.data_of(run)) if text.data and not text.origin else text


def _inherited_from(parent: Run) -> list[TrainingText]:
    return [text.inherited_from(str(parent.folder)) for text in located_texts_of(parent)]


def _distinct(texts: Iterable[TrainingText]) -> list[TrainingText]:
    first: dict[str | None, TrainingText] = {}
    for text in texts:
        first.setdefault(text.sha256 or text.origin, text)
    return list(first.values())


def write_texts(run: Run, texts: Iterable[TrainingText]) -> None:
    """Save the texts' sketches, and what is needed to find the texts again."""
    texts = [text.with_sketch() for text in _distinct(texts)]
    size = SKETCH_SIZE * _FULL_SIZE_SKETCHES // max(_FULL_SIZE_SKETCHES, len(texts))
    listed, arrays = [], dict[str, Any]()
    for index, text in enumerate(texts):
        own = text.sketch.arrays(size) if text.sketch else {}
        hashing = text.sketch and {k: v for k, v in vars(text.sketch).items() if k not in own}
        listed.append(vars(text) | {"sketch": hashing})
        arrays |= {f"{index}.{name}": hashes for name, hashes in own.items()}
    listing = np.frombuffer(json.dumps(listed).encode(), np.uint8)
    run.write(SKETCHES, safetensors.numpy.save({**arrays, "texts": listing}))


def _parse(content: bytes) -> list[TrainingText]:
    arrays, texts = safetensors.numpy.load(content), []
    for index, listed in enumerate(map(upgrade_training_text, json.loads(bytes(arrays["texts"])))):
        spans, lines = arrays.get(f"{index}.spans"), arrays.get(f"{index}.lines")
        sketch = (
            None if spans is None or lines is None else Sketch(spans, lines, **listed["sketch"])
        )
        texts.append(replace(TrainingText(**listed), sketch=sketch))
    return texts
