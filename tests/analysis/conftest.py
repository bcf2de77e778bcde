import dataclasses
import shutil
import zlib

import numpy as np
import pytest

from heldout.runs.folder import Run
from heldout.scoring.scores import ScoredSource
from heldout.support.files import sha256

TEXT_BYTES = 12_000  # enough for an interval on each of two sources


@pytest.fixture
def make_run(trained):
    """Writes a run whose loss is exactly `loss`. A dict gives the loss on each of two sources."""
    template = Run(trained["transformer"])
    original, saved_config = template.scores("validation"), template.config()
    unused = shutil.ignore_patterns("checkpoints", "scores", "summary.json", "model.safetensors")

    def make(folder, loss, settings=None, seed=0, noise=0.1, text="prose", cost=None):
        shutil.copytree(template.folder, folder, ignore=unused)
        run, config = Run(folder), saved_config | {"seed": seed}
        for key, value in ({"data.path": f"/{text}.txt"} | (settings or {})).items():
            section, _, name = key.rpartition(".")
            config |= {section: config[section] | {name: value}} if section else {name: value}
        run.write_config(config)
        training = template.meta()["training"]
        costs = training["cost"] | {"train_seconds": 60.0} | (cost or {})
        training |= {"cost": costs, "parameters": costs.pop("parameters", training["parameters"])}
        run.update_meta(training=training, data=f"{text}.txt")

        content = (text.encode() * TEXT_BYTES)[:TEXT_BYTES]
        parts = loss if isinstance(loss, dict) else {None: loss}
        random, size = (
            np.random.default_rng(zlib.crc32(folder.encode())),
            len(content) // len(parts),
        )
        losses, sources = [], []
        for index, (name, mean) in enumerate(parts.items()):
            errors = random.normal(0, noise, size)
            losses.append(mean + errors - errors.mean())
            start, end = index * size, (index + 1) * size
            ranges = {"byte_start": start, "byte_end": end, "token_start": start, "token_end": end}
            sources += [ScoredSource(name, **ranges, unknown_tokens=0, known_nats=None)] * bool(
                name
            )
        scores = dataclasses.replace(
            original,
            text=content,
            log_probs=-np.concatenate(losses).astype(np.float32),
            byte_lengths=np.ones(len(content), int),
            protocol=dataclasses.replace(original.protocol, text_sha256=sha256(content)),
            sources=sources,
        )
        run.write_scores("validation", scores)
        return run

    return make


@pytest.fixture
def make_seeds(make_run):
    """Writes a run for each loss, with the seeds 0, 1, ... unless `seeds` names others."""

    def make(prefix, losses, settings=None, seeds=None, **options):
        for seed, loss in zip(seeds or range(len(losses)), losses, strict=True):
            make_run(f"{prefix}{seed}", loss, settings, seed, **options)

    return make
