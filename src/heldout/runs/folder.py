"""Reads and writes a run folder. docs/run-folder.md describes its files."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml
from safetensors import SafetensorError

from heldout.runs.migrations.config import upgrade_config
from heldout.runs.migrations.model import upgrade_description
from heldout.runs.migrations.record import upgrade_record
from heldout.runs.record import FORMAT_VERSION, RunRecord
from heldout.runs.saved_code import convert_code, read_checked_code, write_code
from heldout.scoring.scores import Scores
from heldout.support import files, schema
from heldout.support.errors import HeldoutError, require
from heldout.support.terminal import heldout_command

T = TypeVar("T")

SCORES_SO_FAR = "best-so-far"  # the name of the scores that a job keeps until it has finished
_META, _CONFIG, _LOCK = "meta.json", "config.yaml", ".lock"
SKETCHES, CONTEXT_MODEL = "training_texts.safetensors", "context_model.safetensors"
_FILES = (
    *(_CONFIG, "model.json", "model.safetensors", "tokenizer.json", "metrics.jsonl"),
    *("summary.json", "samples.txt", "loss_curve.jsonl", "scores", SKETCHES, CONTEXT_MODEL),
)


class Run:
    """The folder of a training run, a mixture, an export, or the scores from `eval --out`."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.checkpoint = self.folder / "checkpoints" / "last.ckpt"
        self.report = self.folder / "report.html"
        self.baselines = self.folder / "baselines"
        self.members = self.folder / "members"  # of model=mixture
        self.base_model = self.folder / "base_model"  # a fine-tuned model's original settings
        self.code = self.folder / "code"  # the source files of a user's own net or part
        self.mixture = self.folder / "mixture"  # of the demo

    @staticmethod
    def new(parent: Path, label: str) -> "Run":
        """Create an empty folder in `parent`, named after the current time and `label`."""
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
        parent.mkdir(parents=True, exist_ok=True)
        folder, attempt = parent / stem, 1
        while True:  # mkdir decides between jobs that start in the same second
            with suppress(FileExistsError):
                folder.mkdir()
                return Run(folder)
            attempt += 1
            folder = parent / f"{stem}-{attempt}"

    @staticmethod
    def open(folder: str | Path) -> "Run":
        run = Run(Path(folder).expanduser())
        require(run.folder.exists(), f"There is no run folder {folder}.")
        require(run.exists, f"{folder} is not a run folder: it has no {_META}.")
        _ = run.record  # refuses one that is damaged or too new
        return run

    @staticmethod
    def all_in(folder: Path) -> list["Run"]:
        """Return the runs in a sweep's folder, with numbered ones in numerical order."""
        children = (meta.parent for meta in folder.glob(f"*/{_META}"))
        return [Run(child) for child in sorted(children, key=lambda c: (len(c.name), c.name))]

    @property
    def exists(self) -> bool:
        return self.has(_META)

    @property
    def finished(self) -> bool:
        return self.exists and self.record.status == "finished"

    @property
    def is_evaluation(self) -> bool:
        return self.record.kind == "evaluation"

    @property
    def is_export(self) -> bool:
        """Whether this is a model alone, from `export --format heldout`."""
        return self.exists and self.record.kind == "model"

    def require_whole(self, fix: str) -> None:
        """Refuse an export, for a command that needs more than the model."""
        require(
            not self.is_export,
            f"{self.folder} is an exported model, without its text, its scores or its training "
            f"settings. {fix}",
        )

    @property
    def is_restartable(self) -> bool:
        """Whether this is an unfinished `mix` or `eval --out`, which has nothing to resume."""
        return self.exists and self.record.command is not None and not self.finished

    def require_finished(self) -> None:
        require(
            self.finished,
            f"{self.folder} is unfinished (status: {self.record.status}). Wait for it, or "
            f"{self.how_to_finish()}.",
        )

    def how_to_finish(self) -> str:
        """Return the advice for an unfinished folder, which depends on what was writing it."""
        record = self.record
        if record.command is not None:
            words = shlex.split(record.command)[1:]
            command = heldout_command(*words, directory=record.working_directory)
            return f"run its command again: `{command}`"
        if record.own_trainer:
            return "continue it in your own Trainer, with fit(ckpt_path=...)"
        return "continue it with its own train command and resume=true"

    def require_unused(self, others_may_stay: bool = False) -> None:
        """Refuse a folder that holds anything but hidden files, or what `locked` will discard.

        With `others_may_stay`, only a file that a run would replace is in the way.
        """
        require(not self.folder.is_file(), f"{self.folder} is a file. Name a new folder.")
        if self.is_restartable:
            return
        require(
            not self.finished,
            f"{self.folder} holds a finished run, which is never overwritten. Name a new folder.",
        )
        if self.exists:
            fix = f"Name a new folder, or {self.how_to_finish()}."
            raise HeldoutError(f"{self.folder} holds an unfinished run. {fix}")
        names = [p.name for p in self.folder.glob("*") if not p.name.startswith(".")]
        names = [name for name in names if name in _FILES or not others_may_stay]
        require(not names, f"{self.folder} is not empty (it holds {names[:3]}). Name a new folder.")

    @contextmanager
    def locked(self, wait_seconds: float = 0) -> Iterator[None]:
        """Hold the folder's write lock, and first clear what an interrupted writer left."""
        with write_lock(self.folder, wait_seconds):
            for leftover in list(self.folder.rglob(f".*{files.PARTIAL_SUFFIX}")):
                files.remove_leftover(leftover)
            if self.is_restartable:
                for name in (*_FILES, _META):  # meta.json goes last, in case this is stopped too
                    files.remove(self.folder / name)
            yield

    @property
    def record(self) -> RunRecord:
        """The run's meta.json as it is now. To change it, use `updating`."""
        return self.read(_META, lambda content: RunRecord(**self._upgraded_meta(content)))

    def _upgraded_meta(self, content: bytes) -> dict[str, Any]:
        meta: dict[str, Any] = json.loads(content)
        require(
            meta["format_version"] <= FORMAT_VERSION,
            f"{self.folder} has format version {meta['format_version']}, and this heldout "
            f"reads up to {FORMAT_VERSION}. Upgrade heldout.",
        )
        if meta["format_version"] == FORMAT_VERSION:
            return meta
        return upgrade_record(meta, self.read(_CONFIG, _parse_yaml) if self.has_config else {})

    def write_record(self, record: RunRecord) -> None:
        self.write_json(_META, record.model_dump())

    @contextmanager
    def updating(self) -> Iterator[RunRecord]:
        """Yield the record, and save it with the changes that the block has made."""
        record = self.record
        yield record
        self.write_record(record)

    def config(self) -> dict[str, Any]:
        return self.read(_CONFIG, lambda content: upgrade_config(_parse_yaml(content)))

    @property
    def has_config(self) -> bool:
        return self.has(_CONFIG)

    def write_config(self, config: Mapping[str, Any], heading: str = "") -> None:
        if self.has_config and self.exists:  # upgrading the record may need the file that goes
            self.write_record(self.record)
        values = {"format_version": FORMAT_VERSION} | schema.plain(config)
        self.write(_CONFIG, heading + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def model(self, load: Callable[[dict[str, Any], bytes], T], map_ngrams: bool = False) -> T:
        """Call `load` with the model's description and its weights, which may be memory-mapped."""
        description = convert_code(self.model_description(), self.code, read_checked_code)
        is_mapped = map_ngrams and description["kind"] == "ngram"
        read: Any = partial(np.memmap, mode="r") if is_mapped else Path.read_bytes
        return self.read("model.safetensors", partial(load, description), read)

    def weights_sha256(self) -> str:
        return files.sha256(self.folder / "model.safetensors")

    def model_description(self) -> dict[str, Any]:
        return self.read("model.json", lambda content: upgrade_description(json.loads(content)))

    def write_model(
        self, description: Mapping[str, Any], weights: bytes | list[memoryview]
    ) -> None:
        self.write_json("model.json", convert_code(description, self.code, write_code))
        self.write("model.safetensors", weights)

    def tokenizer(self, load: Callable[[str], T]) -> T:
        return self.read("tokenizer.json", lambda content: load(content.decode()))

    def write_tokenizer(self, content: str) -> None:
        self.write("tokenizer.json", content)

    @property
    def has_context_model(self) -> bool:
        return self.has(CONTEXT_MODEL)

    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of metrics.jsonl, one for each validation during training."""
        return self._read_lines("metrics.jsonl")

    def write_metrics(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._write_lines("metrics.jsonl", rows)

    def loss_curve(self) -> list[dict[str, Any]]:
        """Return the mean training loss of each stretch of steps."""
        return self._read_lines("loss_curve.jsonl")

    def write_loss_curve(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._write_lines("loss_curve.jsonl", rows)

    def summary(self) -> dict[str, Any]:
        return self.read("summary.json", lambda content: dict(json.loads(content)))

    def write_summary(self, results: Mapping[str, Any]) -> None:
        self.write_json("summary.json", results)

    def has_scores(self, split: str) -> bool:
        return self.has(f"scores/{split}.safetensors")

    def scores(self, split: str) -> Scores:
        return self.read(f"scores/{split}.safetensors", Scores.from_bytes)

    def write_scores(self, split: str, scores: Scores) -> dict[str, Any]:
        """Save a split's scores under the run's own protocol, and return their summary."""
        summary = scores.summary()
        before = self.summary() if self.has("summary.json") else {}
        self.write_summary(before | {split: summary})
        self.write_other_scores(split, scores)
        return summary

    def other_scores(self, split: str) -> list[str]:
        """Return the names, for `scores`, of a split's scores under other protocols."""
        return sorted(each.stem for each in self.folder.glob(f"scores/{split}.*.safetensors"))

    def write_other_scores(self, name: str, scores: Scores) -> None:
        self.write(f"scores/{name}.safetensors", scores.to_bytes())

    def scores_so_far(self) -> Scores | None:
        """Return the validation scores of an unfinished run's best model, if it has saved any."""
        for name in (SCORES_SO_FAR, "validation"):  # the job may be finishing just now
            with suppress(HeldoutError):
                return self.scores(name)
        return None

    def delete_scores_so_far(self) -> None:
        (self.folder / "scores" / f"{SCORES_SO_FAR}.safetensors").unlink(missing_ok=True)

    def samples(self) -> str:
        return self.read("samples.txt", bytes.decode) if self.has("samples.txt") else ""

    def write_samples(self, text: str) -> None:
        self.write("samples.txt", text)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, files.to_json(value, indent=2) + "\n")

    def _write_lines(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self.write(name, "".join(files.to_json(row) + "\n" for row in rows))

    def _read_lines(self, name: str) -> list[dict[str, Any]]:
        if not self.has(name):
            return []
        return self.read(name, lambda text: list(map(json.loads, text.splitlines())))

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def write(self, name: str, content: str | bytes | list[memoryview]) -> None:
        files.write(self.folder / name, content)

    def read(
        self, name: str, parse: Callable[[bytes], T], read: Callable[[Path], Any] = Path.read_bytes
    ) -> T:
        """Parse one of the folder's files, and say what to do if it is missing or damaged."""
        path = self.folder / name
        try:
            return parse(read(path))
        except FileNotFoundError:
            problem = "is missing"
        except (ValueError, KeyError, TypeError, SafetensorError, yaml.YAMLError) as error:
            problem = f"is damaged ({type(error).__name__}: {str(error)[:100]})"
        fix = "The folder was changed or not copied whole. Copy it again, or repeat its command."
        if name in ("model.json", "tokenizer.json") and self.exists and self.is_evaluation:
            raise HeldoutError(f"{self.folder} holds scores from `eval --out`, and no model.")
        # The status cannot be read without these two.
        if name not in (_META, _CONFIG) and self.exists and not self.finished:
            fix = f"The run is unfinished. Wait for it, or {self.how_to_finish()}."
        raise HeldoutError(f"{path} {problem}. {fix}")


def write_lock(folder: Path, wait_seconds: float = 0) -> AbstractContextManager[object]:
    """The system drops this lock when its holder dies, so a killed job leaves none behind."""
    from filelock import FileLock, Timeout

    try:
        return FileLock(folder / _LOCK).acquire(timeout=wait_seconds)  # it makes the folder
    except Timeout:
        raise HeldoutError(
            f"Another job is writing {folder}. Wait for it, or name another folder."
        ) from None


def _parse_yaml(content: bytes) -> dict[str, Any]:
    config = dict(yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return config | {"model": dict(config["model"])}


def model_label(target: str) -> str:
    """Return a short name for a `model._target_`, such as transformer, ngram or hf:NAME."""
    name = target.rpartition(".")[2].lower()
    return target if target.startswith("hf:") else name.removesuffix("model") or name
