"""Writes a fine-tuned model as its own architecture, with the settings that it came with."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers

from heldout.data.hf_models import import_transformers
from heldout.data.tokenizers.identity import rules_sha256
from heldout.data.tokenizers.pretrained import PretrainedTokenizer, start_token_processor
from heldout.models.neural import NeuralModel
from heldout.runs.base_model import copy_base_model_files
from heldout.runs.folder import Run
from heldout.support.errors import log


def write_fine_tuned(run: Run, model: NeuralModel, folder: Path) -> None:
    """Create `folder`, with the run's weights and its base model's tokenizer and settings."""
    hf_model: Any = model.network.net.get_submodule("model")
    hf_model.save_pretrained(folder)
    base_files, base = folder / "base_model", run.config()["tokenizer"]["name"]
    copy_base_model_files(str(run.folder.absolute()), base_files)
    # By now the base model's name may stand for another model.
    if _is_same_tokenizer(base_files / "tokenizer.json", model.tokenizer.backend):
        shutil.copytree(base_files, folder, dirs_exist_ok=True)
        if not run.base_model.exists():
            log.info(
                "%s has no copy of its base model's tokenizer and generation settings, so the "
                "export has those that %s has now.",
                *(run.folder, base),
            )
    else:
        _write_tokenizer_from_config(model, hf_model.config.get_text_config(), folder)
        log.warning(
            "%s has no copy of its base model's tokenizer and generation settings, and %s is gone "
            "or has changed. The export has the start, end and pad tokens that config.json names, "
            "and no chat template or sampling settings.",
            *(run.folder, base),
        )
    shutil.rmtree(base_files, ignore_errors=True)
    assert isinstance(model.tokenizer, PretrainedTokenizer)
    if (conventions := model.tokenizer.conventions).closes_documents:
        _add_end_token(folder / "generation_config.json", conventions.end_ids[0])


def _add_end_token(file: Path, end_id: int) -> None:
    """Make `generate` stop at the token that closed each document in training, if it would not."""
    settings = json.loads(file.read_text("utf-8"))
    listed = settings.get("eos_token_id")
    ids = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if end_id not in ids:
        # With that flag, transformers may build these settings anew from config.json.
        settings.pop("_from_model_config", None)
        file.write_text(json.dumps(settings | {"eos_token_id": [*ids, end_id]}, indent=2) + "\n")


def _is_same_tokenizer(file: Path, backend: tokenizers.Tokenizer) -> bool:
    """Return whether the tokenizer in `file` cuts a text into the same ids as `backend`."""
    if not file.exists():
        return False
    other = tokenizers.Tokenizer.from_file(str(file))
    return other.get_vocab() == backend.get_vocab() and rules_sha256(other) == rules_sha256(backend)


def _write_tokenizer_from_config(model: NeuralModel, config: Any, folder: Path) -> None:
    backend, start_id = model.tokenizer.backend, model.tokenizer.start_id
    backend.post_processor = start_token_processor(
        backend, start_id if model.starts_every_window else None
    )
    end_id = getattr(config, "eos_token_id", None)
    ids = {
        "bos_token": start_id,
        "eos_token": end_id[0] if isinstance(end_id, list) else end_id,
        "pad_token": getattr(config, "pad_token_id", None),
    }
    # Naming a token of the ordinary vocabulary would change how texts are cut.
    added = backend.get_added_tokens_decoder()
    special = {role: added[token].content for role, token in ids.items() if token in added}
    import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend, **special
    ).save_pretrained(folder)
