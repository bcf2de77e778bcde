"""A causal model from `transformers` as a `LanguageModel`, with its tokenizer."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from heldout.data.hf_models import (
    HfModel,
    chat_template_of,
    context_limit_of,
    expects_start_token,
    require_in_table,
    start_id_of,
)
from heldout.data.tokenizers.pretrained import ForeignTokenizer, single_token_id
from heldout.models.devices import BatchSplitter, choose_device, exact_float32
from heldout.nets.pretrained import forward_with_cache, fuse_gelu, is_causal, select_from_cache
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support.errors import require

_LONGEST_DEFAULT_WINDOW = 2048


class TransformersTokenizer(ForeignTokenizer):
    """The tokenizer of an `hf:` model, called through `transformers` so that any class works."""

    def __init__(
        self,
        backend: Any,
        end_ids: Sequence[int] = (),
        start_token_text: str | None = None,
        special_tokens: bool = False,
    ) -> None:
        template = chat_template_of(backend)
        super().__init__(backend, backend.added_tokens_decoder, special_tokens, template)
        self.end_ids = frozenset(end_ids)
        self.start_id = own_start_id = start_id_of(backend)
        unknown = backend.unk_token_id
        if unknown is None and self._fast:  # its model may have one that is not special
            unknown = self.vocabulary.get(getattr(self._fast.model, "unk_token", ""))
        # GPT-2 names its end token as its unknown one, and never produces it.
        self.unknown_id = None if unknown in (backend.eos_token_id, self.start_id) else unknown
        if start_token_text is not None:
            self.start_id = single_token_id(self, start_token_text)
        self.start_token_overridden = self.start_id != own_start_id
        self.start_token_text = self.decode([self.start_id])

    def encode(self, text: str) -> Ids:
        return self.encode_each([text])[0]

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        self.warn_of_markers(texts)
        sequences = self._tokenize(list(texts))["input_ids"]
        return [np.array(ids[self._skipped(ids) :], np.int64) for ids in sequences]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), clean_up_tokenization_spaces=False))

    def _character_ends(self, text: str) -> Ids:
        require(
            self.backend.is_fast,
            "This model has no tokenizer.json, so its tokens cannot be located in a text. It works "
            "with `score --per line`, `next` and `generate`.",
        )
        found = self._tokenize(text, return_offsets_mapping=True)
        offsets = found["offset_mapping"][self._skipped(found["input_ids"]) :]
        return np.array([end for _, end in offsets], np.int64)

    def _tokenize(self, text: str | list[str], **options: bool) -> Any:
        options["split_special_tokens"] = self._spells_markers
        return self.backend(text, add_special_tokens=False, verbose=False, **options)


class PretrainedModel:
    """The model behind `hf:NAME`, which runs in float32."""

    ignores_window = False

    def __init__(
        self,
        name: str,
        device: str = "auto",
        trust_code: bool = False,
        start_token_text: str | None = None,
        special_tokens: bool = False,
    ) -> None:
        self.device = choose_device(device)
        source = HfModel(name, trust_code)
        source.config()  # its refusals say more than a missing tokenizer's
        backend = source.tokenizer()
        self.tokenizer = TransformersTokenizer(
            backend, source.end_ids(backend), start_token_text, special_tokens
        )
        self.tokenizer.revision = source.commit()
        model = source.model()
        self._table_size = model.config.get_text_config().vocab_size
        require_in_table(self.tokenizer.start_id, self._table_size, "The start token")
        self.starts_every_window: bool | None = expects_start_token(model.config, backend)
        self.model = model.to(self.device).eval().requires_grad_(False)
        self.max_window: int | None = context_limit_of(model.config)
        self.window = min(self.max_window or _LONGEST_DEFAULT_WINDOW, _LONGEST_DEFAULT_WINDOW)
        self.stride = max(1, self.window // 2)
        self.batch_tokens = 512 if self.device.type == "cpu" else 4096
        self._takes_logits_to_keep = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._splitter = BatchSplitter()
        fuse_gelu(model)
        require(is_causal(model), source.not_causal_message)

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        require_in_table(targets.max(), self._table_size, "A token of this text")
        return self._splitter.score(self._log_probs_of_rows, inputs, targets, scored)

    def _log_probs_of_rows(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        # The head is nearly half of a small model's work, so it skips the unscored left part.
        keep = inputs.shape[1] - int(scored.any(0).argmax())
        with exact_float32(self.device):
            logits, _ = self._logits(inputs, None, keep, use_cache=False)
            target_ids = torch.from_numpy(targets[:, -keep:]).to(self.device).flatten()
            # In slices, so that no second array of the logits' size is made.
            pairs = zip(logits.flatten(0, 1).split(32), target_ids.split(32), strict=True)
            nats = torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs])
        return np.asarray(-nats.cpu().numpy()[scored[:, -keep:].ravel()])

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self.log_probs(inputs, targets, scored)[:, None]

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        return log_probs[:, :0]  # it is never a mixture's member, so it has no gate features

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        require_in_table(tokens.max(), self._table_size, "A token of this text")
        with exact_float32(self.device):
            logits, state = self._logits(tokens, state, keep=1, use_cache=True)
            return logits[:, -1].log_softmax(-1).cpu().numpy(), state

    def select_rows(self, state: Any, rows: list[int]) -> Any:
        return select_from_cache(state, torch.tensor(rows, device=self.device))

    def _logits(self, ids: Ids, state: Any, keep: int, use_cache: bool) -> tuple[torch.Tensor, Any]:
        """Return the last `keep` positions' logits, [batch, keep, vocabulary], and the state."""
        start_id = self.tokenizer.start_id if self.starts_every_window else None
        options = {"logits_to_keep": keep} if self._takes_logits_to_keep else {}
        tokens = torch.from_numpy(ids).to(self.device)
        logits, state = forward_with_cache(
            self.model, tokens, state, start_id, use_cache, **options
        )
        return logits[:, -keep:], state
