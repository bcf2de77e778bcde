"""The parent of a run: the saved run that `init_from` names, and the trained nets that it holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from heldout.data.corpus import Corpus
from heldout.runs.cost import spent_on
from heldout.runs.folder import Run
from heldout.support.files import sha256


@dataclass(frozen=True)
class ParentNet:
    """A trained net that a job starts from."""

    description: Mapping[str, Any]  # as in model.json
    weights: bytes
    run: Run | None  # the run that trained it, which a mixture may have outlived

    def training_so_far(self, corpus: Corpus) -> dict[str, Any]:
        """Return the tokens and epochs behind these weights, its own ancestors' included.

        `earlier_epochs` counts only the passes over the training text of `corpus`.
        """
        if self.run is None or not (rows := self.run.metrics()):
            return {"earlier_tokens": 0, "earlier_epochs": 0}
        best = min(rows, key=lambda row: row["val_loss"])
        before, config = self.run.meta().get("continuation", {}), self.run.config()
        sequences = config["batch_size"] * (config["trainer"].get("accumulate_grad_batches") or 1)
        context = self.description["arguments"].get("context", self.description["window"])
        epochs = before.get("earlier_epochs", 0) + best["epoch"]
        return {
            "earlier_tokens": before.get("earlier_tokens", 0) + best["step"] * sequences * context,
            "earlier_epochs": epochs if has_same_text(self.run, corpus, "train") else 0,
        }

    def record(self, corpus: Corpus) -> dict[str, Any]:
        """Return what a run keeps of this net in meta.json, and needs even if its parent goes."""
        return self.training_so_far(corpus) | {
            "parent_cost": spent_on(self.run),
            # With its parent's seed alone, a continued run would train on the same batches again.
            "batch_seed": int(sha256(self.weights)[:7], 16),
        }


def parent_run(init_from: str | None) -> Run | None:
    """Return the run that `init_from` names, or None for a pretrained model or a missing run."""
    run = Run(init_from) if init_from else None
    return run if run and run.exists else None


def has_same_text(run: Run, corpus: Corpus, split: str) -> bool:
    return bool(run.meta()["splits"].get(split) == corpus.splits[split].sha256)


def model_section(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `model` section of a configuration that builds the net in a model.json."""
    return {
        "_target_": description["class"],
        **description["arguments"],
        "head": dict(description["head"]),
    }


def nets_of(run: Run) -> list[ParentNet]:
    """Return a run's net, or each net of a mixture."""

    def load(description: Mapping[str, Any], content: bytes) -> list[ParentNet]:
        if description["kind"] != "mixture":
            return [ParentNet(description, content, run)]
        arrays, nets = safetensors.numpy.load(content), []
        for index, member in enumerate(description["members"]):
            if member["model"]["kind"] == "neural":
                weights = arrays[f"member.{index}"].tobytes()
                nets.append(ParentNet(member["model"], weights, _run_of(run, member, weights)))
        return nets

    return run.model(load)


def _run_of(mixture: Run, member: Mapping[str, Any], weights: bytes) -> Run | None:
    """Find the run that trained a mixture's member, which must still hold the same weights."""
    runs = (Run(folder) for folder in _places_of(mixture, Path(member["name"])))
    return next((e for e in runs if e.finished and e.weights_sha256() == sha256(weights)), None)


def _places_of(mixture: Run, name: Path) -> Iterator[Path]:
    yield mixture.members / name
    if directory := mixture.meta().get("working_directory"):  # `heldout mix` names them by path
        yield directory / name
        yield Run(directory / name.parent).members / name.name
    if parent := mixture.config().get("init_from"):  # it may have kept its parent's members
        yield Run(parent).members / name
