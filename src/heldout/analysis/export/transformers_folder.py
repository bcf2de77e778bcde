"""Writes a net as a folder that `transformers` loads where heldout is not installed."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
from torch import Tensor

from heldout.analysis.export import standard
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.pretrained import Conventions, PretrainedTokenizer, rules_sha256
from heldout.models.neural import NeuralModel
from heldout.nets.head import Head
from heldout.nets.pretrained import Pretrained
from heldout.runs.base_model import copy_base_model_files
from heldout.runs.folder import Run
from heldout.support.errors import log, require

_PACKAGE = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^from heldout\.([\w.]+)\.(\w+) import", re.MULTILINE)
_START_TOKEN = "<|start|>"
_BASE_SETTINGS = "tokenizer and generation settings"
# An export has no replaced parts, so it need not depend on the libraries that check their settings.
_PARTS_MODULE = '''"""This model has the stock parts."""

PartConfig = dict


def build_part(key, stock, net_arguments, layer_index):
    return stock()
'''


def write(model: NeuralModel, path: Path, run: Run | None) -> None:
    """Create the folder `path`, with the model and its tokenizer."""
    if isinstance(model.network.net, Pretrained):
        return _write_fine_tuned(run, model, path)
    path.mkdir()
    if departures := standard.departures(model.network):
        log.warning(
            "transformers' own %s cannot express %s, so this export needs trust_remote_code=True.",
            *(type(model.network.net).__name__, ", ".join(departures)),
        )
    (_write_standard if departures == [] else _write_with_code)(model, path)


def _write_code(folder: Path) -> None:
    (folder / "parts.py").write_text(_PARTS_MODULE, "utf-8")
    _copy_source("analysis.export", "modeling_heldout", folder)
    modules = sorted({path.stem for path in folder.glob("*.py")} - {"modeling_heldout"})
    with (folder / "modeling_heldout.py").open("a", encoding="utf-8") as file:
        file.write("\n\n# transformers 5.0 finds only the modules that this file imports itself.\n")
        file.writelines(f"from .{module} import __name__ as _\n" for module in modules)


def _copy_source(package: str, module: str, folder: Path) -> None:
    """Copy a module and all of heldout's that it imports, side by side, with relative imports."""
    copy = folder / f"{module}.py"
    if not copy.exists():
        source = _PACKAGE.joinpath(*package.split("."), copy.name).read_text("utf-8")
        copy.write_text(_OWN_IMPORT.sub(r"from .\2 import", source), "utf-8")
        for imported_package, imported_module in _OWN_IMPORT.findall(source):
            _copy_source(imported_package, imported_module, folder)


def _write_with_code(model: NeuralModel, folder: Path) -> None:
    network, head = model.network, model.network.head
    assert isinstance(head, Head)
    classes = {"AutoConfig": "HeldoutConfig", "AutoModelForCausalLM": "HeldoutForCausalLM"}
    config = {
        "model_type": "heldout",
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"modeling_heldout.{ours}" for auto, ours in classes.items()},
        "dtype": "float32",
        "vocab_size": network.vocab_size + 1,
        "line_end_id": model.tokenizer.start_id,
        "max_seq_len": model.window,
        "stride": model.stride,
        "net": type(network.net).__name__,
        "arguments": network.arguments,
        "head": asdict(network.head_settings) | {"tied": False, "dropout": 0.0},
        "has_ranks": head.ranks is not None,
        "uncopied_id": model.tokenizer.uncopied_id,
    }
    weights = network.weights() | {"head.weight": head.table().detach().clone()}
    _write_code(folder)
    _write_with_start_token(model.tokenizer, network.vocab_size, folder)
    _write_model(config, weights, network.vocab_size, folder)


def _write_standard(model: NeuralModel, folder: Path) -> None:
    config, weights = standard.layout(model.network)
    start_id = line_end_id = model.tokenizer.start_id
    if (spare_id := standard.spare_id(model.tokenizer)) is not None:
        embedding = weights.get("model.embed_tokens.weight", weights.get("transformer.wte.weight"))
        assert embedding is not None
        # A tied output layer keeps the spare token's own row, and so every probability.
        weights.setdefault("lm_head.weight", embedding.clone())
        config["tie_word_embeddings"] = False
        start_id, embedding[spare_id] = spare_id, embedding[line_end_id]
    context = model.network.net.context  # these classes have no sliding window
    _write_with_start_token(model.tokenizer, start_id, folder, model_max_length=context)
    # Llama would never train the embedding of a pad token, which here is the start token too.
    _write_model(config | {"pad_token_id": None}, weights, start_id, folder, max_length=context)


def _write_model(
    config: dict[str, Any], weights: dict[str, Tensor], start_id: int, folder: Path, **limits: int
) -> None:
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    special_ids = {f"{kind}_token_id": start_id for kind in ("bos", "eos", "pad")}
    _write_json(folder / "config.json", special_ids | config)
    _write_json(folder / "generation_config.json", special_ids | limits)


def _write_with_start_token(own: Tokenizer, start_id: int, folder: Path, **limits: int) -> None:
    """Write the tokenizer with the start token that other tools want, which is read as a line end.

    The tokenizer does not add that token, since lm-evaluation-harness would then score it.
    """
    rules = json.loads(own.to_json())
    start_token = piece = own.backend.id_to_token(start_id)
    if start_id not in {own.start_id, *own.special_ids}:  # a new id, or a byte that no text holds
        start_token = _START_TOKEN
        while start_token in own.vocabulary:
            start_token = f"<{start_token}>"
        if piece:
            rules["model"]["vocab"][start_token] = rules["model"]["vocab"].pop(piece)
    backend = tokenizers.Tokenizer.from_str(json.dumps(rules))
    backend.add_special_tokens([start_token])
    has_that_id = backend.token_to_id(start_token) == start_id
    require(has_that_id, "This tokenizer's ids have gaps, so it cannot be given a start token.")
    settings = {f"{kind}_token": start_token for kind in ("bos", "eos", "pad")} | {
        "split_special_tokens": not own.special_tokens,
        "padding_side": "right",  # so that a start token put before a batch stands next to the text
    }
    _write_tokenizer(backend, settings | limits, folder)


def _write_tokenizer(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    backend.save(str(folder / "tokenizer.json"))
    usual = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        # transformers 4 would add token_type_ids, which GPT-2 embeds and Llama refuses.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    _write_json(folder / "tokenizer_config.json", usual | settings)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_fine_tuned(run: Run | None, model: NeuralModel, folder: Path) -> None:
    """Create `folder`, with the run's weights and its base model's tokenizer and settings."""
    own = model.tokenizer
    assert isinstance(own, PretrainedTokenizer)
    hf_model: Any = model.network.net.get_submodule("model")
    hf_model.save_pretrained(folder)
    base_files = folder / "base_model"
    if run:
        copy_base_model_files(str(run.folder.absolute()), base_files)
    # By now the base model's name may stand for another model.
    file = base_files / "tokenizer.json"
    base = tokenizers.Tokenizer.from_file(str(file)) if file.exists() else None
    if base and (base.get_vocab(), rules_sha256(base)) == (own.vocabulary, own.rules_sha256):
        shutil.copytree(base_files, folder, dirs_exist_ok=True)
        if run and not run.base_model.exists():
            log.warning("The export has the %s that the base model has now.", _BASE_SETTINGS)
    else:
        _write_own_tokenizer(model, hf_model.config.get_text_config(), folder)
        cause = "The base model is gone or has changed" if run else "Only a run keeps a base model"
        log.warning("%s, so the export lacks its %s.", cause, _BASE_SETTINGS)
    shutil.rmtree(base_files, ignore_errors=True)
    if own.closes_documents:
        _add_end_token(folder / "generation_config.json", own.conventions.end_ids[0])


def _add_end_token(file: Path, end_id: int) -> None:
    """Make `generate` stop at the token that closed each document in training, if it would not."""
    settings = json.loads(file.read_text("utf-8"))
    listed = settings.get("eos_token_id")
    ids = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if end_id not in ids:
        # With that flag, transformers may build these settings anew from config.json.
        settings.pop("_from_model_config", None)
        _write_json(file, settings | {"eos_token_id": [*ids, end_id]})


def _write_own_tokenizer(model: NeuralModel, config: Any, folder: Path) -> None:
    """Write a fine-tuned model's tokenizer, with its chat template and config.json's tokens."""
    own = model.tokenizer
    backend = tokenizers.Tokenizer.from_str(own.to_json())  # a copy, since the model stays in use
    conventions = Conventions(own.start_id if model.starts_every_window else None)
    backend.post_processor = conventions.post_processor(backend)
    end_id = getattr(config, "eos_token_id", None)
    end_id = end_id[0] if isinstance(end_id, list) else end_id
    ids = {"bos": own.start_id, "eos": end_id, "pad": getattr(config, "pad_token_id", None)}
    # Naming a token of the ordinary vocabulary would change how texts are cut.
    added = backend.get_added_tokens_decoder()
    special = {f"{role}_token": added[i].content for role, i in ids.items() if i in added}
    _write_tokenizer(backend, special | json.loads(own.chat_template or "{}"), folder)
