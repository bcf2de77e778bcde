"""The LightningDataModule: it prepares a corpus, and serves it for training and evaluation."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import lightning
import torch
from lightning_utilities import apply_to_collection

from heldout.config import default_tokenizer, defaults_in
from heldout.data import in_memory
from heldout.data.corpus import Corpus, prepare
from heldout.data.settings import DataSettings, TokenizerSettings
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.runs.record import SourceUse
from heldout.scoring.held_out import HeldOut
from heldout.scoring.scorer import plan_spans, scored_count, thin_spans
from heldout.sizing import VALIDATION_TOKENS, default_batch_size
from heldout.support import schema
from heldout.support.errors import require
from heldout.training import lightning_internals as internals
from heldout.training.batches import (
    Batch,
    BatchOrder,
    HeldOutText,
    RandomStream,
    ResumableTrainingLoader,
    ScoringLoader,
    TrainingLoader,
    WeightedBatchOrder,
    shard_spans,
)
from heldout.training.module import LanguageModule

_DEFAULT_CONTEXT = 64


class _Sizes(schema.Section):
    batch_size: schema.PositiveInt | Literal["auto"]
    max_validation_tokens: schema.PositiveInt | None
    context: schema.PositiveInt | None


class TextDataModule(lightning.LightningDataModule):
    """Serves a text to any LightningModule, and shards it among the ranks by itself.

    Every batch has `inputs` and `targets`, which are ids [batch, time]. Held-out text is read in
    overlapping windows, in which a target that is not scored is -100. Nor is a repeat of the
    training text scored.

    Args:
        data: A corpus's name, a `Path`, a list of strings, a `datasets.Dataset`, or the keys of
            the `data` config group. Further keywords, such as `split`, are added to those keys.
        tokenizer: A kind such as "bpe", the keys of that config group, or a module's tokenizer.
        batch_size: The number of sequences, over all ranks. "auto" makes about 2,048 tokens.
        seed: Fixes the order of the batches.
        max_validation_tokens: Validation scores an even sample of a text that is longer.
        context: The length of a sequence. By default it is that of a `LanguageModule`'s net, or 64.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | Any = "tinyshakespeare",
        tokenizer: str | Mapping[str, Any] | Tokenizer = "auto",
        batch_size: int | Literal["auto"] = "auto",
        seed: int = 0,
        max_validation_tokens: int | None = VALIDATION_TOKENS,
        *,
        context: int | None = None,
        **data_keys: Any,
    ) -> None:
        super().__init__()
        given = {"batch_size": batch_size, "context": context}
        sizes = schema.build(_Sizes, given | {"max_validation_tokens": max_validation_tokens})
        self._batch_size, self.context = sizes.batch_size, sizes.context
        self.seed: int = schema.plain(seed)  # of any size, since a continued run's includes a hash
        require(type(self.seed) is int and seed >= 0, "seed must be a whole number, 0 or more.")
        self.max_validation_tokens = sizes.max_validation_tokens

        if isinstance(data, Corpus):
            self.corpus, settings = data, data.data_settings
            tokenizer_or_settings: Tokenizer | TokenizerSettings = data.tokenizer
        else:
            settings = _data_settings(data, data_keys)
            tokenizer_or_settings = _tokenizer_or_settings(tokenizer, settings.name)
            # Here and not in prepare_data: the net needs the vocabulary, and the cache has a lock.
            self.corpus = prepare(settings, tokenizer_or_settings)
        self.tokenizer, self._ancestors = self.corpus.tokenizer, self.corpus.ancestors
        self._held_out: dict[tuple[str | None, ...], HeldOut] = {}
        text = {
            "data": settings.model_dump(exclude_defaults=True),
            "tokenizer": tokenizer_or_settings.model_dump()
            if isinstance(tokenizer_or_settings, TokenizerSettings)
            else self.tokenizer.to_json(),
        }
        self.save_hyperparameters(text | sizes.model_dump() | {"seed": self.seed})

    @property
    def hparams_initial(self) -> dict[str, Any]:  # type: ignore[override]
        """What loggers are given. Lightning would refuse a module with a `seed` of its own."""
        tokenizer = {"kind": self.tokenizer.kind, "size": self.tokenizer.size}
        return {"datamodule": dict(self.hparams) | {"tokenizer": tokenizer}}

    @property
    def batch_size(self) -> int:
        is_auto = self._batch_size == "auto"
        return default_batch_size(self._training_context()) if is_auto else int(self._batch_size)

    @batch_size.setter
    def batch_size(self, sequences: int) -> None:
        self._batch_size = sequences

    def setup(self, stage: str) -> None:
        self.hparams.update(batch_size=self.batch_size, context=self._training_context())
        self._add_the_texts_of_the_module()

    def follow_rules(self, rules: Mapping[str, Any], tokenizer_sha256: str | None) -> None:
        """Split the text by a checkpoint's rules, or its training text would be held out."""
        data = self.corpus.data_settings
        if data.split_version != rules["split_version"] and data.name in ("custom", "hub"):
            tokenizer = _tokenizer_or_settings(self.hparams["tokenizer"], data.name)
            self.corpus = prepare(data.replace(**rules), tokenizer)
        learned = self.corpus.tokenizer_settings
        if learned.pattern and self.corpus.tokenizer.sha256 != tokenizer_sha256:
            other = prepare(self.corpus.data_settings, learned.replace(pattern=None))
            if tokenizer_sha256 in (None, other.tokenizer.sha256):
                self.corpus = other  # the checkpoint's BPE has the other pattern
        self.tokenizer = self.corpus.tokenizer

    def held_out(self, split: str = "validation") -> HeldOut:
        self._add_the_texts_of_the_module()  # a checkpoint may have brought more since `setup`
        key = split, *(text.sha256 for text in self.corpus.training_texts)
        if key not in self._held_out:
            self._held_out[key] = HeldOut.of(self.corpus, split)
        return self._held_out[key]

    def _add_the_texts_of_the_module(self) -> None:
        earlier = module.training_texts if (module := self._language_module()) else {}
        known = {text.sha256 for text in (self.corpus.training_text, *self._ancestors)}
        new = [v.inherited_from("an earlier fit") for k, v in earlier.items() if k not in known]
        self.corpus = replace(self.corpus, ancestors=[*self._ancestors, *new])

    def train_dataloader(self) -> TrainingLoader:
        """Return the training batches. Without a Trainer, each pass over them is the next epoch."""
        trainer, tokens = self._running_trainer(), self.corpus.train
        if trainer is None:
            epochs = itertools.count()
            return TrainingLoader(tokens, self.batch_order(1), 1, 0, 1, lambda: (next(epochs), 0))
        require(
            self.batch_size >= trainer.world_size,
            f"batch_size={self.batch_size} is less than the number of ranks. It is the total over "
            "all ranks, so raise it or use fewer ranks.",
        )

        def position() -> tuple[int, int]:
            epoch = 0 if trainer.overfit_batches else trainer.current_epoch
            return epoch, internals.batch_index(trainer) + 1

        accumulation_steps = trainer.accumulate_grad_batches
        order = self.batch_order(accumulation_steps)
        return ResumableTrainingLoader(
            tokens, order, accumulation_steps, trainer.global_rank, trainer.world_size, position
        )

    def val_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("validation", self.held_out(), self.max_validation_tokens)

    def test_dataloader(self) -> ScoringLoader:
        require(
            "test" in self.corpus.splits,
            f"{self.corpus.label} has no test split. For your own text, pass "
            "split=[0.8, 0.1, 0.1] or test=FILE.",
        )
        return self._scoring_loader("test", self.held_out("test"))

    def predict_dataloader(self) -> ScoringLoader:
        """Serve the whole validation split, since the test set is only for `trainer.test`."""
        text = self.corpus.splits["validation"].read()
        return self._scoring_loader(
            "validation", HeldOut(text, self.corpus.validation, self.tokenizer, None)
        )

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        batch = super().transfer_batch_to_device(batch, device, dataloader_idx)
        if isinstance(batch, Batch) and self.trainer:
            rank = self.trainer.global_rank
            batch.seed_torch(self.seed, self._earlier_steps(), rank, RandomStream.CALLBACKS)
        return batch

    def batch_order(self, accumulation_steps: int) -> BatchOrder:
        corpus, module, context = self.corpus, self._language_module(), self._training_context()
        sequences = self.batch_size * accumulation_steps
        sequential = module is not None and module.network.net.recurrent
        # A second fit of a module reads the batches in a new order.
        seed = [self.seed, steps] if (steps := self._earlier_steps()) else [self.seed]
        if corpus.is_weighted:
            return WeightedBatchOrder(
                corpus.train_sources, corpus.shares, context, sequences, sequential, seed
            )
        return BatchOrder(len(corpus.train), context, sequences, sequential, seed)

    def source_use(self, steps: int) -> dict[str, SourceUse]:
        """Return each weighted source's share, tokens and epochs after `steps` steps of a fit."""
        if not self.corpus.is_weighted:
            return {}
        assert self.trainer
        order: Any = self.batch_order(self.trainer.accumulate_grad_batches)
        shares, tokens = self.corpus.shares, order.tokens_by_source(steps)
        return {
            name: SourceUse(
                share=shares[name], tokens=tokens[name], epochs=tokens[name] / (end - start)
            )
            for name, (start, end) in self.corpus.train_sources.items()
        }

    def _scoring_loader(self, name: str, split: HeldOut, limit: int | None = None) -> ScoringLoader:
        trainer, module = self._running_trainer(), self._language_module()
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        if module is not None:
            window, stride = module.model.window, module.model.stride
            rows = module.model.batch_tokens // window
        else:
            window, rows = self._training_context(), self.batch_size // world_size
            stride = max(1, window // 2)
        spans = split.counted_spans(plan_spans([len(split.tokens)], window, stride))
        spans = thin_spans(spans, limit)
        require(
            scored_count(spans) >= world_size,
            f"The {name} split has only {len(split.tokens)} tokens. Give more text.",
        )
        return ScoringLoader(
            HeldOutText(split, (window, stride), self.corpus.splits[name].sha256),
            shard_spans(spans, max(1, rows), rank, world_size),
            world_size,
        )

    def _running_trainer(self) -> Any:
        """Return the Trainer while it runs. One that has finished stays attached."""
        is_running = self.trainer is not None and self.trainer.state.status == "running"
        return self.trainer if is_running else None

    def _language_module(self) -> LanguageModule | None:
        """Return the Trainer's module if it is a `LanguageModule`, whose net shapes the batches."""
        module = self.trainer.lightning_module if self.trainer else None
        if not isinstance(module, LanguageModule):
            return None
        require(
            _identity(module.tokenizer) == _identity(self.tokenizer),
            "The module and the DataModule have different tokenizers, so their ids mean different "
            "things. Build it with the module's: TextDataModule(data, module.tokenizer).",
        )
        return module

    def _earlier_steps(self) -> int:
        return getattr(self.trainer and self.trainer.lightning_module, "earlier_steps", 0)

    def _training_context(self) -> int:
        if (module := self._language_module()) is None:
            return self.context or _DEFAULT_CONTEXT
        context, longest = self.context or module.network.net.context, module.model.max_window
        require(
            longest is None or context <= longest,
            f"The DataModule has context={context}, and the net reads at most {longest} tokens. "
            "Leave the DataModule's context out, or give the net a longer one.",
        )
        return context


def _data_settings(data: Any, keys: Mapping[str, Any]) -> DataSettings:
    if in_memory.is_in_memory(data):
        return in_memory.settings_for(data, **_with_paths_as_text(keys))
    if isinstance(data, str):
        require(
            not os.path.splitext(data)[1] and os.sep not in data and len(data.split()) == 1,
            'As a string, data names a corpus, such as "wikitext-2". For a file or a folder, pass '
            'a Path or {"path": ...}. For the text itself, pass a list of strings.',
        )
        data = {"name": data}
    elif isinstance(data, os.PathLike):
        data = {"path": data}
    require(
        isinstance(data, Mapping),
        f"data cannot be a {type(data).__name__}. Pass a corpus's name, a Path, a list of strings, "
        'a datasets.Dataset, or settings such as {"path": "my.txt"}.',
    )
    return schema.build(
        DataSettings, _with_paths_as_text({**data, **keys}), "data."
    ).with_absolute_paths()


def _with_paths_as_text(settings: Mapping[str, Any]) -> Any:
    return apply_to_collection(schema.plain(settings), os.PathLike, os.fspath)


def _tokenizer_or_settings(tokenizer: Any, data_name: str) -> Tokenizer | TokenizerSettings:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if isinstance(tokenizer, str):
        if tokenizer.startswith("{"):  # from a checkpoint
            return tokenizer_from_json(tokenizer)
        tokenizer = {} if tokenizer == "auto" else {"kind": tokenizer}
    require(
        isinstance(tokenizer, Mapping),
        f'tokenizer cannot be a {type(tokenizer).__name__}. Pass "char", "word", "bpe", a '
        'module\'s tokenizer, or for one from the Hub, {"kind": "pretrained", "name": NAME}.',
    )
    kind = tokenizer.get("kind", default_tokenizer(data_name))
    schema.check(kind, TokenizerSettings.model_fields["kind"].annotation, "tokenizer.kind")
    keys = defaults_in(f"tokenizer/{kind}") | dict(tokenizer)
    return schema.build(TokenizerSettings, keys, "tokenizer.")


def _identity(tokenizer: Tokenizer) -> tuple[object, ...]:
    return tokenizer.sha256, tokenizer.rules_sha256, tokenizer.special_tokens
