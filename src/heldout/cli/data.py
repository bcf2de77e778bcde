"""`heldout data`, which describes a corpus and its splits."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from heldout import sizing
from heldout.cli import printing
from heldout.data.cache import cache_root
from heldout.data.corpus import Corpus
from heldout.data.repeats import Mask, find_repeats
from heldout.data.texts import Split
from heldout.job import Job
from heldout.support.errors import log
from heldout.training.jobs.train import with_corpus

_MAX_PARTS = 12


def describe(job: Job) -> None:
    _, corpus = with_corpus(job)
    held_out = {name: split.path for name, split in corpus.splits.items() if name != "train"}
    repeats = {k: find_repeats(v.read_bytes(), corpus.training_texts) for k, v in held_out.items()}
    _print_splits(corpus, repeats)
    _print_parts("What each split is made of", corpus.splits)
    by_source = {
        source: {k: v.by_source[source] for k, v in corpus.splits.items() if source in v.by_source}
        for source in corpus.splits["train"].by_source
    }
    if by_source:
        _print_sources(corpus.splits, by_source, repeats)
    if corpus.is_weighted:
        shares = ", ".join(f"{name} {share:.1%}" for name, share in corpus.shares.items())
        printing.say(f"With the weights, a net's training tokens are: {shares}.")
    for name, splits in by_source.items():
        _print_parts(f"What the splits of {name} are made of", splits)
    for split, layouts in corpus.tables.items():
        for file, layout in layouts.items():
            name = "The other tables" if file == "*" and len(layouts) > 1 else file
            name = "The tables" if name == "*" else name
            printing.say(f"{name} ({split}): {', '.join(f'{k}={v!r}' for k, v in layout.items())}")
    printing.say(f"GPUs that one run on this text can keep busy: {sizing.useful_gpus(corpus)}")
    devices, nodes = job.config.trainer.devices, job.config.trainer.num_nodes
    devices = len(devices) if isinstance(devices, list) else devices
    if job.config.trainer.accelerator != "cpu":
        gpus = math.prod(each for each in (devices, nodes) if isinstance(each, int) and each > 0)
        sizing.warn_of_idle_gpus(job.config, corpus, gpus)
    corpus.warn_of_flaws()
    log.info("The tokens are cached in %s.", cache_root())


def _share(repeats: Mask | None, start: int = 0, end: int | None = None) -> str:
    return "" if repeats is None or not len(repeats) else f"{repeats[start:end].mean():.1%}"


def _print_splits(corpus: Corpus, repeats: Mapping[str, Mask | None]) -> None:
    tokenizer, rows = corpus.tokenizer, []
    for name, split in corpus.splits.items():
        tokens = corpus.train if name == "train" else split.tokens(tokenizer)
        parts = np.array_split(tokens, math.ceil(len(tokens) / 1e7) or 1)
        unknown = 0
        if tokenizer.unknown_id is not None:
            unknown = sum(int(np.count_nonzero(part == tokenizer.unknown_id)) for part in parts)
        share = f"{unknown:,} ({unknown / max(1, len(tokens)):.2%})"
        overlap = _share(repeats.get(name))
        rows.append([name, f"{split.bytes:,}", f"{len(tokens):,}", share, overlap])
    printing.heading(corpus.label)
    header = ["split", "bytes", "tokens", "unknown", "also in training"]
    printing.table(header, rows, right=(1, 2, 3, 4))
    vocabulary = f"Vocabulary: {tokenizer.size:,} {tokenizer.kind} tokens"
    if tokenizer.kind == "char":
        seen = sum(len(piece) == 1 for piece in tokenizer.pieces)
        vocabulary += (
            f" ({seen:,} characters from the training text, and {tokenizer.size - seen} byte "
            "tokens for unseen characters)"
        )
    printing.say(vocabulary)


def _print_sources(
    whole: Mapping[str, Split],
    by_source: Mapping[str, Mapping[str, Split]],
    repeats: Mapping[str, Mask | None],
) -> None:
    rows = [
        [
            *(source, name, f"{split.bytes:,}", f"{split.bytes / whole[name].bytes:.1%}"),
            _share(repeats.get(name), *whole[name].sources[source]),
        ]
        for source, splits in by_source.items()
        for name, split in splits.items()
    ]
    printing.heading("What each split is made of")
    header = ["source", "split", "bytes", "share of the split", "also in training"]
    printing.table(header, rows, right=(2, 3, 4))


def _print_parts(title: str, splits: Mapping[str, Split]) -> None:
    """Print each file's or subfolder's share of each split, if they were cut from several files."""
    files = splits["train"].files
    if len(files) < 2 or "validation" not in splits:
        return
    lengths = {name: split.file_bytes for name, split in splits.items() if split.files}
    total = sum(lengths.values(), np.zeros(len(files), np.int64))  # [files]
    depth = len(Path(os.path.commonpath(files)).parts)
    parts: dict[str, list[int]] = {}
    for index, file in enumerate(files):
        parts.setdefault(file.parts[depth] + "/" * (len(file.parts) > depth + 1), []).append(index)
    ranked = sorted(parts.items(), key=lambda part: -total[part[1]].sum())
    if len(ranked) > _MAX_PARTS:
        large = [e for e in ranked[: _MAX_PARTS - 1] if total[e[1]].sum() >= total.sum() / 100]
        others = [index for _, part in ranked[len(large) :] for index in part]
        ranked = [*large, ("all others" if large else "all files", others)]
    rows = []
    for name, part in ranked:
        shares = [f"{each[part].sum() / max(1, each.sum()):.1%}" for each in lengths.values()]
        in_validation = np.count_nonzero(lengths["validation"][part])
        rows.append([name, *shares, f"{len(part):,}", f"{in_validation:,}"])
    header = ["part", *lengths, "files", "files in validation"]
    printing.heading(title)
    printing.table(header, rows, right=range(1, len(header)))
