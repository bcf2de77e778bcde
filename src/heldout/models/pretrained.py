"""A causal model from `transformers` as a `LanguageModel`."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from heldout.data import hub
from heldout.data.tokenizer import code_points
from heldout.models.devices import choose_device
from heldout.models.precision import exact_float32
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support.errors import HeldoutError, require
from heldout.support.files import sha256

_LONGEST_DEFAULT_WINDOW = 2048


class PretrainedTokenizer:
    kind = "pretrained"

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        start = backend.eos_token_id if backend.bos_token_id is None else backend.bos_token_id
        self.start_id = int(self.encode("\n")[-1] if start is None else start)
        # GPT-2 names its end token as its unknown one, and never produces it.
        unknown = backend.unk_token_id
        self.unknown_id = None if unknown in (backend.eos_token_id, start) else unknown

    @cached_property
    def sha256(self) -> str:
        vocabulary = self.backend.get_vocab()
        return sha256("\0".join(sorted(vocabulary, key=vocabulary.get)).encode())

    def _tokenize(self, text: str, **options: bool) -> Any:
        # split_special_tokens: a literal <|endoftext|> in a user's text is text.
        return self.backend(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False, **options
        )

    def encode(self, text: str) -> Ids:
        return np.array(self._tokenize(text)["input_ids"], np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), clean_up_tokenization_spaces=False))

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        # Offsets count characters, so tokens that share one give all its bytes to the first.
        offsets = self._tokenize(text, return_offsets_mapping=True)["offset_mapping"]
        ends = np.maximum.accumulate([end for _, end in offsets])
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], code_points(text), side="right")
        return np.diff(np.append(0, np.cumsum(widths))[ends], prepend=0)

    def is_lossless(self, text: str, ids: Ids) -> bool:
        return self.decode(ids.tolist()) == text


class PretrainedModel:
    ignores_window = False
    precision = "float32"

    def __init__(self, name: str, device: str = "auto", trust_code: bool = False) -> None:
        self.device = choose_device(device)
        backend, model = _load(name, trust_code)
        self.model = model.to(self.device).eval().requires_grad_(False)
        self.tokenizer = PretrainedTokenizer(backend)
        self.max_window: int | None = getattr(model.config, "max_position_embeddings", None)
        self.window = min(self.max_window or _LONGEST_DEFAULT_WINDOW, _LONGEST_DEFAULT_WINDOW)
        self.stride = max(1, self.window // 2)
        self.batch_tokens = 512 if self.device.type == "cpu" else 4096
        accepted = inspect.signature(model.forward).parameters
        self._keeps_logits = "logits_to_keep" in accepted
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        _fuse_gelu(model)
        self._require_causal(name)

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        # The head is nearly half of a small model's work, so it skips the unscored left part.
        keep = inputs.shape[1] - int(scored.any(0).argmax())
        with exact_float32(self.device):
            logits = self._logits(torch.from_numpy(inputs), keep, use_cache=False).logits[:, -keep:]
            wanted = torch.from_numpy(targets[:, -keep:]).to(self.device).flatten()
            # In slices, so that no second array of the logits' size is made.
            pairs = zip(logits.flatten(0, 1).split(32), wanted.split(32), strict=True)
            nats = torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs])
        return np.asarray(-nats.cpu().numpy()[scored[:, -keep:].ravel()])

    def cued_log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self.log_probs(inputs, targets, scored)[:, None]

    def next_cues(self, log_probs: LogProbs, state: Any) -> LogProbs:
        return log_probs[:0]

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        seen, cache = state or ([], None)
        seen = [*seen, *tokens]
        with exact_float32(self.device):
            # A model that keeps no key-value cache reads everything again.
            unread = torch.tensor([seen if cache is None else tokens])
            output = self._logits(unread, 1, use_cache=True, **{self._cache_name: cache})
            log_probs = output.logits[0, -1].log_softmax(-1).cpu().numpy()
        return log_probs, (seen, output.get("cache", output.get("past_key_values")))

    def _logits(self, tokens: torch.Tensor, keep: int, **options: Any) -> Any:
        if self._keeps_logits:
            options["logits_to_keep"] = keep
        return self.model(input_ids=tokens.to(self.device), **options)

    def _require_causal(self, name: str) -> None:
        """In a causal model the first position's gradient is exactly zero at every later one."""
        tokens = torch.arange(5, 9, device=self.device)[None]
        with torch.enable_grad():
            inputs = self.model.get_input_embeddings()(tokens).requires_grad_()
            logit = self.model(inputs_embeds=inputs.clone(), use_cache=False).logits[0, 0, 5]
            [gradient] = torch.autograd.grad(logit, inputs)
        require(not gradient[0, 1:].any(), _not_causal(name))


def _not_causal(name: str) -> str:
    return (
        f"hf:{name} is not a causal (left-to-right) language model, so it has no perplexity. "
        "Use one such as hf:openai-community/gpt2."
    )


def _load(name: str, trust_code: bool) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise HeldoutError(
            "hf: models need transformers. Use ./run.sh, which installs it, or "
            "`pip install transformers`."
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = Path(name).expanduser()
    options: dict[str, Any] = {
        "trust_remote_code": trust_code,
        "local_files_only": folder.exists() or not hub.is_reachable(),
    }
    location = str(folder) if folder.exists() else name
    try:
        config = transformers.AutoConfig.from_pretrained(location, **options)
        causal = trust_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        require(causal and not getattr(config, "is_encoder_decoder", False), _not_causal(name))
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            location, dtype=torch.float32, output_loading_info=True, **options
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, **options)
    except (OSError, ValueError) as error:
        raise HeldoutError(
            f"Cannot load hf:{name}: {str(error).strip().splitlines()[0]}\nGive a model's name on "
            "the Hub or a folder that holds one. A model with its own code needs --trust-code."
        ) from None
    # transformers makes up random weights, or an empty tokenizer, for any that are missing.
    require(not report["missing_keys"], f"{_not_causal(name)} (Some weights are missing.)")
    require(len(tokenizer) > 16, f"hf:{name} has no tokenizer. Save one into the same folder.")
    return tokenizer, model


def _fuse_gelu(model: torch.nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations. torch has the same function as one."""
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, torch.nn.GELU("tanh"))
