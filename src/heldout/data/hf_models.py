"""Opens a model on the Hub or in a folder through `transformers`, and reads its conventions."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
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
# What configurations call their context limit. transformers maps only some of these to the first.
_CONTEXT_LIMIT_KEYS = (
    *("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions", "n_ctx"),
    *("max_sequence_length", "max_seq_length", "seq_length", "context_length", "model_max_length"),
)
# These number their positions from pad_token_id + 1, so the embeddings before that are unused.
_ROBERTA_FAMILY = ("roberta", "xlm-roberta", "camembert", "data2vec-text", "xmod")
# Older checkpoints hold these buffers, which the model now computes.
_UNLEARNED = re.compile(
    r"(masked_bias|\b(attn|attention)\.bias|causal_mask|inv_freq|position_ids)$"
)
# Some chat templates write today's date. With a fixed one, a result is the same tomorrow.
_TODAY, _FIXED_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)"""), date(2025, 1, 1)


def import_transformers() -> Any:
    """Import `transformers`, which is optional and slow to import, and silence its logging."""
    try:
        import transformers
    except ImportError:
        raise HeldoutError("hf: models need ./run.sh, or `pip install transformers`.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@dataclass(frozen=True)
class HfModel:
    """A model's folder, or NAME or NAME@REVISION on the Hub. Each method loads one part of it."""

    name: str
    trust_code: bool = False

    @property
    def not_causal_message(self) -> str:
        return (
            f"hf:{self.name} is not a causal (left-to-right) language model, so it has no "
            "perplexity. Use one such as hf:openai-community/gpt2."
        )

    def config(self) -> Any:
        """Load its configuration, and refuse a model that this shows not to be causal."""
        config, transformers = self._load("AutoConfig"), import_transformers()
        has_own_code = self.trust_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        has_causal_class = has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        # BERT and its kind have a causal class too, which masks nothing unless is_decoder is set.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
            has_own_code or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
        )
        has_encoder = is_encoder or getattr(config, "is_encoder_decoder", False)
        require(has_causal_class and not has_encoder, self.not_causal_message)
        return config

    def tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer")
        # transformers makes up an empty tokenizer, or random weights, for any that are missing.
        require(len(tokenizer) > 16, f"hf:{self.name} has no tokenizer. Save one in its folder.")
        return tokenizer

    def model(self) -> Any:
        """Load its weights in float32."""
        self.config()
        self._refuse_adapter()  # beside whole weights, it would be applied only with peft
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = self._load("AutoModelForCausalLM", dtype="float32", **options)
        # transformers would go on, with random weights in place of any that do not fit.
        unused = sorted(key for key in report["unexpected_keys"] if not _UNLEARNED.search(key))
        require(
            not any("_orig_mod." in key for key in unused),
            f"hf:{self.name} was saved from a compiled model, so its weights' names begin with "
            "_orig_mod. Save model._orig_mod instead, or take that prefix off the names.",
        )
        faults = [
            f"{key} has the shape {list(saved)}, where the configuration's sizes (such as "
            f"vocab_size) give {list(wanted)}"
            for key, saved, wanted in sorted(report["mismatched_keys"])[:1]
        ]
        for keys, fault in (sorted(report["missing_keys"]), "missing"), (unused, "unused"):
            faults += [f"{len(keys)} of them are {fault}, such as {key}" for key in keys[:1]]
        require(
            not faults,
            f"The weights of hf:{self.name} do not fit its config.json: {'; '.join(faults)}. Use "
            "the config.json that they were saved with, or save the causal language model alone.",
        )
        return model

    def commit(self) -> str | None:
        """Return the commit that the name and revision stand for, or None for a folder."""
        source, where = self._source()
        if "revision" not in where:
            return None
        self.config()
        find, where = import_transformers().utils.cached_file, where | {"local_files_only": True}
        return Path(find(source, "config.json", **where)).parent.name

    def generation_config(self) -> Any:
        try:
            return self._from_pretrained("GenerationConfig")
        except OSError:  # many models keep these settings in config.json
            options = {"config_file_name": "config.json", "_from_model_config": True}
            return self._from_pretrained("GenerationConfig", **options)

    def end_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Return the tokens at which generation stops. The first is the one to end a document."""
        configs = [self.config().get_text_config()]
        with suppress(OSError, ValueError):
            configs.insert(0, self.generation_config())
        listed: list[Any] = []
        for config in configs:
            ids = getattr(config, "eos_token_id", None)
            listed += ids if isinstance(ids, list) else [ids]
        listed = [each for each in listed if each in range(len(tokenizer))]
        # A configuration may keep its class's default id, which is then an ordinary token.
        special = [each for each in listed if each in tokenizer.added_tokens_decoder]
        own = tokenizer.eos_token_id
        first = [own] if own in listed or (own is not None and not special) else special[:1]
        return tuple(dict.fromkeys([*first, *listed]))

    def _load(self, auto_class: str, **options: Any) -> Any:
        try:
            return self._from_pretrained(auto_class, trust_remote_code=self.trust_code, **options)
        except (HeldoutError, MemoryError):
            raise
        except Exception as error:  # damaged files raise errors of many types
            self._refuse_adapter()
            cause = " ".join(str(error).strip().splitlines()[:2])
            raise HeldoutError(
                f"Cannot load hf:{self.name}: {cause}\nGive a model's folder, or NAME or "
                "NAME@REVISION on the Hub. A model with its own code needs --trust-code, and "
                "cannot be fine-tuned."
            ) from None

    def _from_pretrained(self, class_name: str, **options: Any) -> Any:
        source, where = self._source()
        loader = getattr(import_transformers(), class_name)
        return loader.from_pretrained(source, **where, **options)

    def _refuse_adapter(self) -> None:
        source, where = self._source()
        adapter = None
        with suppress(OSError, ValueError):
            adapter = import_transformers().utils.find_adapter_config_file(source, **where)
        require(
            adapter is None,
            f"hf:{self.name} holds a PEFT adapter, such as a LoRA. If it is merged already, remove "
            "adapter_config.json. Otherwise merge it with the peft package, and use hf:merged:\n"
            f"  model = peft.AutoPeftModelForCausalLM.from_pretrained({self.name!r})\n"
            "  model.merge_and_unload().save_pretrained('merged')\n"
            "  base = model.active_peft_config.base_model_name_or_path\n"
            "  transformers.AutoTokenizer.from_pretrained(base).save_pretrained('merged')\n"
            "If the adapter has a tokenizer of its own, save that one instead.",
        )

    def _source(self) -> tuple[str, dict[str, Any]]:
        """Return the name or path for `from_pretrained`, and its options on where to look."""
        if (folder := Path(self.name).expanduser()).exists():
            return str(folder), {"local_files_only": True}
        name, at, revision = self.name.partition("@")
        require(
            not at or (revision and not Path(name).expanduser().exists()),
            f"In hf:{self.name}, @ must stand between a name on the Hub and a branch, tag or "
            "commit. A folder has no revisions.",
        )
        return name, {"revision": revision or "main", "local_files_only": not hub.is_reachable()}


def require_in_table(token_id: int, size: int, what: str) -> None:
    require(
        token_id < size,
        f"{what} has the id {token_id}, but the model's vocab_size is {size}. Its tokenizer has "
        "tokens that it lacks: save the model's own tokenizer with it, or resize its embeddings.",
    )


def chat_template_of(tokenizer: Any) -> str | None:
    """Return a chat model's template with the variables that it may use, as JSON."""
    try:
        template = tokenizer.get_chat_template()
    except ValueError:
        return None
    template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)
    return json.dumps(tokenizer.special_tokens_map | {"chat_template": template}, sort_keys=True)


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


def context_limit_of(config: Any) -> int | None:
    """Return the most tokens that the model can attend to, or None if it has no limit."""
    config = config.get_text_config()
    if config.model_type == "bloom":  # ALiBi has no limit, whatever its seq_length says
        return None
    values = (getattr(config, key, None) for key in _CONTEXT_LIMIT_KEYS)
    limit = next((value for value in values if isinstance(value, int) and value > 0), None)
    if limit and config.model_type.startswith(_ROBERTA_FAMILY):
        return limit - int(config.pad_token_id) - 1
    return limit
