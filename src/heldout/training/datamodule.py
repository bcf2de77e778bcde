"""The LightningDataModule: it prepares a corpus, and serves it for training and evaluation."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning
import torch

from heldout.data import corpus as corpora
from heldout.data.settings import DataSettings
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.scoring.windows import batch_spans, plan_spans, thin_spans
from heldout.support import schema
from heldout.support.errors import require, require_not_negative, require_positive
from heldout.training.batches import (
    Batch,
    BatchOrder,
    RandomStream,
    ResumableTrainingLoader,
    TrainingLoader,
)
from heldout.training.resume import loop
from heldout.training.validation import ScoringBatch, ScoringLoader, source_blocks
from heldout.training.weighted_order import WeightedBatchOrder

_CONTEXT_WITHOUT_TRAINER = 64


@dataclass(frozen=True)
class BatchSpec:
    """What the DataModule needs to know about a `LanguageModule` to build its batches."""

    tokenizer: Tokenizer
    context: int  # tokens in a training sequence
    recurrent: bool
    window: int  # tokens in a validation window
    stride: int
    scoring_batch_tokens: int
    earlier_steps: int = 0  # optimizer steps of earlier fits; it reseeds the batch order


class TextDataModule(lightning.LightningDataModule):
    """Serves a corpus to a `LanguageModule`, and shards it among the ranks by itself.

    `data` and `tokenizer` are each a name, or the keys of that config group, as in
    `TextDataModule({"path": "my.txt"}, {"kind": "bpe", "vocab_size": 1000})`. `tokenizer` can also
    be a module's own. `batch_size` counts sequences over all ranks.

    Under a Trainer, sequences are as long as the module's context. Without one, they have
    64 tokens, and each pass over the training loader is the next epoch.
    """

    def __init__(
        self,
        data: str | Mapping[str, Any] | corpora.Corpus = "tinyshakespeare",
        tokenizer: str | Mapping[str, Any] | Tokenizer = "char",
        batch_size: int = 16,
        seed: int = 0,
        max_validation_tokens: int | None = None,
    ) -> None:
        super().__init__()
        require_positive("", batch_size=batch_size, max_validation_tokens=max_validation_tokens)
        require_not_negative("", seed=seed)
        if not isinstance(data, corpora.Corpus):
            keys = {"name": data} if isinstance(data, str) else data
            tokenizer = {"kind": tokenizer} if isinstance(tokenizer, str) else tokenizer
            # Here and not in prepare_data: the net needs the vocabulary, and the cache has a lock.
            data = corpora.prepare(
                schema.build(DataSettings, keys, "data.").with_absolute_paths(),
                tokenizer
                if isinstance(tokenizer, Tokenizer)
                else schema.build(TokenizerSettings, tokenizer, "tokenizer."),
            )
        self.corpus, self.tokenizer = data, data.tokenizer
        self.batch_size, self.seed = schema.plain([batch_size, seed])
        self.max_validation_tokens = max_validation_tokens

    def train_dataloader(self) -> TrainingLoader:
        trainer, spec, tokens = self._running_trainer(), self._batch_spec(), self.corpus.train
        if trainer is None:
            order, epochs = self.batch_order(spec, 1), itertools.count()
            return TrainingLoader(tokens, order, 1, 0, 1, lambda: (next(epochs), 0))
        require(
            self.batch_size >= trainer.world_size,
            f"batch_size={self.batch_size} is less than the number of ranks. It is the total over "
            "all ranks, so raise it or use fewer ranks.",
        )

        def position() -> tuple[int, int]:
            epoch = 0 if trainer.overfit_batches else trainer.current_epoch
            return epoch, loop.batch_index(trainer) + 1

        accumulation_steps = trainer.accumulate_grad_batches
        order = self.batch_order(spec, accumulation_steps)
        return ResumableTrainingLoader(
            tokens, order, accumulation_steps, trainer.global_rank, trainer.world_size, position
        )

    def val_dataloader(self) -> ScoringLoader:
        return self._scoring_loader(
            "validation", self.corpus.validation, self.max_validation_tokens
        )

    def test_dataloader(self) -> ScoringLoader:
        require(
            "test" in self.corpus.splits,
            f'{self.corpus.label} has no test split. For your own text, give the data "split": '
            '[0.8, 0.1, 0.1] or "test": FILE.',
        )
        return self._scoring_loader("test", self.corpus.splits["test"].tokens(self.tokenizer), None)

    def predict_dataloader(self) -> ScoringLoader:
        """Serve the whole validation split, since the test set is only for `trainer.test`."""
        return self._scoring_loader("validation", self.corpus.validation, None)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, ScoringBatch):  # the model copies each window to its device itself
            return batch
        if not isinstance(batch, Batch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        pinned = device.type == "cuda"  # only a copy from pinned memory lets the host run ahead
        batch.tokens = batch.tokens.pin_memory() if pinned else batch.tokens
        batch.tokens = batch.tokens.to(device, non_blocking=pinned)
        module: Any = self.trainer and self.trainer.lightning_module
        steps, rank = module.earlier_steps, module.global_rank
        batch.seed_torch(self.seed, steps, rank, RandomStream.CALLBACKS)
        return batch

    def batch_order(self, spec: BatchSpec, accumulation_steps: int) -> BatchOrder:
        seed = [self.seed, spec.earlier_steps] if spec.earlier_steps else [self.seed]
        corpus, sequences = self.corpus, self.batch_size * accumulation_steps
        if corpus.is_weighted:
            return WeightedBatchOrder(
                corpus.train_sources, corpus.shares, spec.context, sequences, spec.recurrent, seed
            )
        return BatchOrder(len(corpus.train), spec.context, sequences, spec.recurrent, seed)

    def _scoring_loader(self, split: str, tokens: Ids, max_tokens: int | None) -> ScoringLoader:
        trainer, spec = self._running_trainer(), self._batch_spec()
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        require(len(tokens), f"The {split} split is empty. Give more text.")
        spans = thin_spans(plan_spans([len(tokens)], spec.window, spec.stride), max_tokens)
        shards = [
            batch_spans(spans[each::world_size], spec.scoring_batch_tokens)
            for each in range(world_size)
        ]
        # Empty batches even out the ranks, where Lightning's sampler would score some text twice.
        padding = [spans[:0]] * (max(map(len, shards)) - len(shards[rank]))
        windowing, text = (spec.window, spec.stride), self.corpus.splits[split]
        blocks = source_blocks(text.read(), tokens, self.tokenizer) if text.sources else {}
        return ScoringLoader(
            [
                ScoringBatch(tokens, each, windowing, text.sha256, blocks)
                for each in shards[rank] + padding
            ]
        )

    def _running_trainer(self) -> Any:
        """Return the Trainer while it runs. One that has finished stays attached."""
        is_running = self.trainer is not None and self.trainer.state.status == "running"
        return self.trainer if is_running else None

    def _batch_spec(self) -> BatchSpec:
        if self.trainer is None:
            context = _CONTEXT_WITHOUT_TRAINER
            batch_tokens = self.batch_size * context
            return BatchSpec(self.tokenizer, context, False, context, context // 2, batch_tokens)
        spec: BatchSpec = self.trainer.lightning_module.batch_spec()  # type: ignore[operator]
        require(
            _identity(spec.tokenizer) == _identity(self.tokenizer),
            "The module and the DataModule have different tokenizers, so their ids mean different "
            "things. Build it with the module's: TextDataModule(data, module.tokenizer).",
        )
        return spec


def _identity(tokenizer: Tokenizer) -> tuple[object, ...]:
    return tokenizer.sha256, tokenizer.rules_sha256, tokenizer.special_tokens
