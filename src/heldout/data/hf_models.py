"""Opens a model on the Hub, or in a folder, through `transformers`."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from heldout.data import hub
from heldout.support.errors import HeldoutError, require

PRETRAINED_PREFIX = "hf:"
PRETRAINED_NET = "heldout.nets.pretrained.Pretrained"  # the net of a fine-tuned run
# They need it, though some of their tokenizers do not add it.
_FAMILIES_WITH_A_START_TOKEN = ("gemma", "recurrent_gemma", "llama", "mistral", "mixtral")


def library() -> Any:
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
    name: str
    trust_code: bool = False

    @property
    def not_causal(self) -> str:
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

    def _load(self, kind: str, **options: Any) -> Any:
        folder = Path(self.name).expanduser()
        try:
            return getattr(library(), kind).from_pretrained(
                str(folder) if folder.exists() else self.name,
                trust_remote_code=self.trust_code,
                local_files_only=folder.exists() or not _hub_answers(),
                **options,
            )
        except (OSError, ValueError) as error:
            raise HeldoutError(
                f"Cannot load hf:{self.name}: {str(error).strip().splitlines()[0]}\nGive a model's "
                "name on the Hub or a folder that holds one. A model with its own code needs "
                "--trust-code, and cannot be fine-tuned."
            ) from None


_hub_answers = cache(hub.is_reachable)


def start_id_of(tokenizer: Any) -> int:
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return int(tokenizer("\n", add_special_tokens=False).input_ids[-1] if start is None else start)


def expects_start_token(config: Any, tokenizer: Any) -> bool:
    """Whether the model saw it at the head of every training sequence. GPT-2 did not."""
    start = tokenizer.bos_token_id
    if start is None or config.model_type == "heldout":
        return False
    is_own_token = start != tokenizer.eos_token_id  # and not just what parts documents
    is_of_family = config.model_type.startswith(_FAMILIES_WITH_A_START_TOKEN)
    return bool(tokenizer("a").input_ids[0] == start) or (is_of_family and is_own_token)


def positions_of(config: Any) -> int | None:
    positions: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions
