"""Opens a model on the Hub or in a folder through `transformers`, and reads its conventions."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from heldout.data import hub
from heldout.support.errors import HeldoutError, require

PRETRAINED_PREFIX = "hf:"
PRETRAINED_NET = "heldout.nets.pretrained.Pretrained"  # the net of a fine-tuned run
# These need their start token, though some of their tokenizers do not add it.
_FAMILIES_WITH_A_START_TOKEN = ("gemma", "recurrent_gemma", "llama", "mistral", "mixtral")
# What separated documents in pretraining, where a chat model has since renamed bos and eos.
_DOCUMENT_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<s>", "</s>")
_CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")  # known without a chat template too


def library() -> Any:
    """Import `transformers`, which is optional and slow to import, and silence its logging."""
    try:
        import transformers
    except ImportError:
        raise HeldoutError(
            "Pretrained models need transformers. Use ./run.sh, which installs it, or "
            "`pip install transformers`."
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@dataclass(frozen=True)
class HfModel:
    """A model's name on the Hub, or its folder. Each method loads one part of the model."""

    name: str
    trust_code: bool = False

    @property
    def not_causal(self) -> str:
        """The message that refuses a model which is not causal."""
        return (
            f"hf:{self.name} is not a causal (left-to-right) language model, so it has no "
            "perplexity. Use one such as hf:openai-community/gpt2."
        )

    def config(self) -> Any:
        config = self._load("AutoConfig")
        causal = self.trust_code or type(config) in library().MODEL_FOR_CAUSAL_LM_MAPPING
        require(causal and not getattr(config, "is_encoder_decoder", False), self.not_causal)
        return config

    def tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer")
        # transformers makes up an empty tokenizer, or random weights, for any that are missing.
        require(len(tokenizer) > 16, f"hf:{self.name} has no tokenizer. Save one in its folder.")
        return tokenizer

    def model(self) -> Any:
        self.config()
        model, report = self._load(
            "AutoModelForCausalLM", dtype="float32", output_loading_info=True
        )
        require(not report["missing_keys"], f"{self.not_causal} (Some weights are missing.)")
        return model

    def end_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Return the tokens at which generation stops. The first is the one to end a document."""
        configs = [self.config().get_text_config()]
        with suppress(OSError, ValueError):  # many models have no generation_config.json
            configs.insert(0, self._from_pretrained("GenerationConfig"))
        listed = valid_end_ids((getattr(e, "eos_token_id", None) for e in configs), len(tokenizer))
        # A configuration may keep its class's default id, which is then an ordinary token.
        special = [each for each in listed if each in tokenizer.added_tokens_decoder]
        own = tokenizer.eos_token_id
        first = [own] if own in listed or (own is not None and not special) else special[:1]
        return tuple(dict.fromkeys([*first, *listed]))

    def _load(self, auto_class: str, **options: Any) -> Any:
        try:
            return self._from_pretrained(auto_class, trust_remote_code=self.trust_code, **options)
        except (OSError, ValueError) as error:
            raise HeldoutError(
                f"Cannot load hf:{self.name}: {str(error).strip().splitlines()[0]}\nGive a model's "
                "name on the Hub or a folder that holds one. A model with its own code needs "
                "--trust-code, and cannot be fine-tuned."
            ) from None

    def _from_pretrained(self, class_name: str, **options: Any) -> Any:
        folder = Path(self.name).expanduser()
        return getattr(library(), class_name).from_pretrained(
            str(folder) if folder.exists() else self.name,
            local_files_only=folder.exists() or not _hub_is_reachable(),
            **options,
        )


_hub_is_reachable = cache(hub.is_reachable)


def valid_end_ids(values: Iterable[int | list[int] | None], vocab_size: int) -> list[int]:
    """Flatten `eos_token_id` settings, and leave out any id that the tokenizer does not have."""
    ids = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return [each for each in ids if each is not None and 0 <= each < vocab_size]


def start_id_of(tokenizer: Any) -> int:
    """Return the token that preceded a document when the model was pretrained.

    That is the token which the tokenizer adds by itself (Llama), else its bos token (GPT-2), else
    its eos token (Qwen). A chat model may have renamed these to the markers of its turns, which
    never precede plain text. Its base model's separator then serves. The last resort is a newline.
    """
    if _adds_bos_token(tokenizer):
        return int(tokenizer.bos_token_id)
    named = [each for each in (tokenizer.bos_token_id, tokenizer.eos_token_id) if each is not None]
    added = tokenizer.get_added_vocab()
    separators = [added[name] for name in _DOCUMENT_SEPARATORS if name in added]
    markers = _turn_markers(tokenizer)
    candidates = [each for each in named + separators if each not in markers] + named
    if candidates:
        return int(candidates[0])
    encoded = tokenizer(["\n", "."], add_special_tokens=False).input_ids  # some drop a newline
    return int(next(filter(None, encoded), [0])[-1])


def _adds_bos_token(tokenizer: Any) -> bool:
    return bool(tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id])


def _turn_markers(tokenizer: Any) -> set[int]:
    """Return the added tokens that the chat template writes for every turn of some role."""
    conversation = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    rendered = ""
    with suppress(Exception):  # there may be no template, and a template may raise anything
        rendered = tokenizer.apply_chat_template(conversation, tokenize=False)
    return {
        index
        for token, index in tokenizer.get_added_vocab().items()
        if token in _CHATML_MARKERS or rendered.count(token) > 1
    }


def expects_start_token(config: Any, tokenizer: Any) -> bool:
    """Return whether every pretraining sequence began with the start token. GPT-2's did not."""
    bos = tokenizer.bos_token_id
    if bos is None or config.model_type == "heldout" or start_id_of(tokenizer) != bos:
        return False
    is_own_token = bos != tokenizer.eos_token_id  # and not just what separates documents
    is_of_family = config.model_type.startswith(_FAMILIES_WITH_A_START_TOKEN)
    return _adds_bos_token(tokenizer) or (is_of_family and is_own_token)


def positions_of(config: Any) -> int | None:
    positions: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions
