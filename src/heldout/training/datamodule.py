"""The LightningDataModule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning
import torch

from heldout.data import corpus as corpora
from heldout.data.settings import DataSettings
from heldout.data.tokenizer import Ids
from heldout.data.vocabulary import TokenizerSettings
from heldout.scoring.windows import Spans, batch_spans, plan_spans, thin_spans
from heldout.support import schema
from heldout.support.errors import require
from heldout.training.batches import Batch, Order, TrainingBatches


@dataclass
class ValidationBatch:
    tokens: Ids  # the whole split
    spans: Spans


class TextDataModule(lightning.LightningDataModule):
    """Serves a corpus to a `LanguageModule`, and shares it out among ranks by itself.

    `data` and `tokenizer` are a name, or the keys of that config group:
    `TextDataModule({"path": "my.txt"}, {"kind": "bpe", "vocab_size": 1000})`.
    `batch_size` counts sequences over all ranks.
    """

    def __init__(
        self,
        data: str | Mapping[str, Any] | corpora.Corpus = "tinyshakespeare",
        tokenizer: str | Mapping[str, Any] = "char",
        batch_size: int = 16,
        seed: int = 0,
        max_validation_tokens: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(data, corpora.Corpus):
            data = {"name": data} if isinstance(data, str) else data
            tokenizer = {"kind": tokenizer} if isinstance(tokenizer, str) else tokenizer
            # Here and not in prepare_data: the net needs the vocabulary, and the cache has a lock.
            data = corpora.prepare(
                schema.build(DataSettings, data, "data."),
                schema.build(TokenizerSettings, tokenizer, "tokenizer."),
            )
        self.corpus, self.tokenizer = data, data.tokenizer
        self.batch_size, self.seed = batch_size, seed
        self.max_validation_tokens = max_validation_tokens
        # A Lightning epoch runs to the next validation: by default, to the end of a real epoch.
        self.validation_steps: list[int] = []

    @property
    def _module(self) -> Any:
        assert self.trainer is not None
        return self.trainer.lightning_module

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Batch):
            pinned = device.type == "cuda"  # only a pinned copy lets the host run ahead
            batch.tokens = batch.tokens.pin_memory() if pinned else batch.tokens
            batch.tokens = batch.tokens.to(device, non_blocking=pinned)
        return batch

    def train_dataloader(self) -> TrainingBatches:
        trainer, module = self._module.trainer, self._module
        require(
            self.batch_size >= trainer.world_size,
            f"batch_size={self.batch_size} is less than the number of ranks.",
        )
        net, parts = module.network.net, trainer.accumulate_grad_batches
        order = Order(
            len(self.corpus.train), net.context, self.batch_size * parts, net.recurrent, self.seed
        )

        def next_validation(step: int) -> int:
            end_of_epoch = (step // order.steps_per_epoch + 1) * order.steps_per_epoch
            return next((due for due in self.validation_steps if due > step), end_of_epoch)

        return TrainingBatches(
            self.corpus.train,
            order,
            parts,
            trainer.global_rank,
            trainer.world_size,
            lambda: module.steps_done,
            next_validation,
        )

    def val_dataloader(self) -> Any:
        trainer, model, tokens = self._module.trainer, self._module.model, self.corpus.validation
        spans = plan_spans([len(tokens)], model.window, model.stride)
        spans = thin_spans(spans, self.max_validation_tokens)
        batches = batch_spans(spans[trainer.global_rank :: trainer.world_size], model.batch_tokens)
        # Lightning hangs on a rank with no batch, so such a rank gets one with no spans.
        return _OneLoader([ValidationBatch(tokens, each) for each in batches or [spans[:0]]])


@dataclass
class _OneLoader:
    """Lightning would take a plain list for a list of loaders."""

    batches: list[ValidationBatch]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Any:
        return iter(self.batches)
