"""A causal model from `transformers` as a `LanguageModel`."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from heldout.data.hf_models import HfModel, context_limit_of, expects_start_token, require_in_table
from heldout.data.tokenizers.pretrained import TransformersTokenizer
from heldout.models.devices import BatchSplitter, choose_device, exact_float32
from heldout.nets.pretrained import forward_with_cache, fuse_gelu, is_causal
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support.errors import require

_LONGEST_DEFAULT_WINDOW = 2048


class PretrainedModel:
    """The model behind `hf:NAME`, which runs in float32."""

    ignores_window = False
    precision = "float32"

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
        return log_probs[:0]  # it is never a mixture's member, so it has no gate features

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        require_in_table(max(tokens), self._table_size, "A token of this text")
        with exact_float32(self.device):
            logits, state = self._logits(np.array([tokens]), state, keep=1, use_cache=True)
            return logits[0, -1].log_softmax(-1).cpu().numpy(), state

    def _logits(self, ids: Ids, state: Any, keep: int, use_cache: bool) -> tuple[torch.Tensor, Any]:
        """Return the last `keep` positions' logits, [batch, keep, vocabulary], and the state."""
        start_id = self.tokenizer.start_id if self.starts_every_window else None
        options = {"logits_to_keep": keep} if self._takes_logits_to_keep else {}
        tokens = torch.from_numpy(ids).to(self.device)
        logits, state = forward_with_cache(
            self.model, tokens, state, start_id, use_cache, **options
        )
        return logits[:, -keep:], state
