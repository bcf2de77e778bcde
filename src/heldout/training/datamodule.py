"""The LightningDataModule."""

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
from heldout.support.errors import HeldoutError, require, require_not_negative, require_positive
from heldout.training.batches import Batch, Order, TrainingBatches
from heldout.training.validation import ScoringBatch, ScoringBatches


@dataclass(frozen=True)
class Reading:
    """How a module wants its text. This is all that the DataModule knows of it."""

    tokenizer_sha256: str
    context: int
    recurrent: bool
    window: int
    stride: int
    batch_tokens: int
    earlier_steps: int  # under other Trainers, whose batches are not to be repeated


class TextDataModule(lightning.LightningDataModule):
    """Serves a corpus to a `LanguageModule`, and shares it out among ranks by itself.

    `data` and `tokenizer` are a name, or the keys of that config group:
    `TextDataModule({"path": "my.txt"}, {"kind": "bpe", "vocab_size": 1000})`.
    `tokenizer` can also be a module's own. `batch_size` counts sequences over all ranks.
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
                schema.build(DataSettings, keys, "data.").settled(),
                tokenizer
                if isinstance(tokenizer, Tokenizer)
                else schema.build(TokenizerSettings, tokenizer, "tokenizer."),
            )
        self.corpus, self.tokenizer = data, data.tokenizer
        self.batch_size, self.seed = schema.plain([batch_size, seed])
        self.max_validation_tokens = max_validation_tokens

    def order(self, reading: Reading, parts: int) -> Order:
        seed = [self.seed, reading.earlier_steps] if reading.earlier_steps else [self.seed]
        sequences = self.batch_size * parts
        return Order(len(self.corpus.train), reading.context, sequences, reading.recurrent, seed)

    def train_dataloader(self) -> TrainingBatches:
        trainer, reading = self._attached()
        require(
            self.batch_size >= trainer.world_size,
            f"batch_size={self.batch_size} is less than the number of ranks.",
        )
        tokens, parts = self.corpus.train, trainer.accumulate_grad_batches
        order = self.order(reading, parts)

        def remaining() -> tuple[int, range]:
            epoch = 0 if trainer.overfit_batches else trainer.current_epoch
            return epoch, range(trainer.fit_loop.batch_idx + 1, order.steps_per_epoch * parts)

        return TrainingBatches(
            tokens, order, parts, trainer.global_rank, trainer.world_size, remaining
        )

    def val_dataloader(self) -> ScoringBatches:
        return self._scoring("validation", self.corpus.validation, self.max_validation_tokens)

    def test_dataloader(self) -> ScoringBatches:
        require(
            "test" in self.corpus.splits,
            f'{self.corpus.label} has no test split. For your own text, give the data "split": '
            '[0.8, 0.1, 0.1] or "test": FILE.',
        )
        return self._scoring("test", self.corpus.splits["test"].tokens(self.tokenizer), None)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Batch):
            pinned = device.type == "cuda"  # only a pinned copy lets the host run ahead
            batch.tokens = batch.tokens.pin_memory() if pinned else batch.tokens
            batch.tokens = batch.tokens.to(device, non_blocking=pinned)
            # For the callbacks that come before the step. Dropout has a stream of its own.
            module: Any = self.trainer and self.trainer.lightning_module
            batch.seed_torch(self.seed, module.earlier_steps, module.global_rank, stream=1)
        return batch

    def _scoring(self, split: str, tokens: Ids, max_tokens: int | None) -> ScoringBatches:
        trainer, reading = self._attached()
        require(len(tokens), f"The {split} split is empty. Give more text.")
        spans = thin_spans(plan_spans([len(tokens)], reading.window, reading.stride), max_tokens)
        ranks = trainer.world_size
        shares = [batch_spans(spans[rank::ranks], reading.batch_tokens) for rank in range(ranks)]
        # Empty batches even the ranks out, where Lightning's sampler would repeat spans.
        own = shares[trainer.global_rank]
        own += [spans[:0]] * (max(map(len, shares)) - len(own))
        text_sha256 = self.corpus.splits[split].sha256
        return ScoringBatches([ScoringBatch(tokens, text_sha256, each) for each in own])

    def _attached(self) -> tuple[Any, Reading]:
        if self.trainer is None:
            raise HeldoutError("Pass the DataModule itself, as in trainer.fit(module, data).")
        reading: Reading = self.trainer.lightning_module.reading()  # type: ignore[operator]
        require(
            reading.tokenizer_sha256 == self.tokenizer.sha256,
            "The module and the DataModule have different tokenizers, so their ids mean different "
            "things. Build it with the module's: TextDataModule(data, module.tokenizer).",
        )
        return self.trainer, reading
