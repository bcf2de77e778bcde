"""Writes a net as a folder that `transformers` loads where heldout is not installed."""

import json
import re
from pathlib import Path

import safetensors.torch
import tokenizers

from heldout.analysis.export.fine_tuned import write_fine_tuned
from heldout.analysis.export.model_card import model_card
from heldout.data.hf_models import PRETRAINED_NET
from heldout.models.neural import NeuralModel
from heldout.nets.head import Head
from heldout.nets.parts import PART_KEYS
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.support.errors import require

_PACKAGE = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^from heldout\.([\w.]+)\.(\w+) import", re.MULTILINE)
_START_TOKEN = "<|start|>"
# An export has no replaced parts, so it need not depend on the libraries that check their settings.
_PARTS_MODULE = '''"""This model has the stock attention and MLP."""

PartConfig = dict


def build_part(key, config, build_stock, net_arguments, layer_index):
    return build_stock()
'''


def write(run: Run, path: Path) -> None:
    """Create the folder `path`, with the model, its tokenizer and a model card."""
    description = run.model_description()
    net = description["class"]
    require(
        net.startswith("heldout.nets."),
        f"{net} is a net from outside heldout. Only the transformer, the LSTM and fine-tuned "
        "models can be exported. To share this one, copy its run folder.",
    )
    for key in PART_KEYS:
        require(
            not description["arguments"].get(key),
            f"This transformer has a replaced part, model.{key}, which cannot be exported. To "
            "share it, copy the run folder, which holds the part's code.",
        )
    model = load_model(run.folder, "cpu")
    assert isinstance(model, NeuralModel)
    if net == PRETRAINED_NET:
        write_fine_tuned(run, model, path)
    else:
        path.mkdir()
        _write_code(path)
        _write_tokenizer(model, path)
        _write_model(model, path)
    (path / "README.md").write_text(model_card(run, model, net == PRETRAINED_NET), "utf-8")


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


def _write_tokenizer(model: NeuralModel, folder: Path) -> None:
    # Other tools want a start token. It is one more id, which the net reads as a line end.
    # The tokenizer does not add it, since lm-evaluation-harness would then score it.
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.to_json())
    start_token = _START_TOKEN
    while start_token in model.tokenizer.vocabulary:
        start_token = f"<{start_token}>"
    backend.add_special_tokens([start_token])
    require(
        backend.token_to_id(start_token) == model.network.vocab_size,
        "This tokenizer's ids have gaps, so transformers cannot give the start token the next "
        "free id. Train with another tokenizer.",
    )
    backend.save(str(folder / "tokenizer.json"))
    config = {f"{kind}_token": start_token for kind in ("bos", "eos", "pad")} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "split_special_tokens": not model.tokenizer.special_tokens,
        "clean_up_tokenization_spaces": False,
        "padding_side": "right",  # so that a start token put before a batch stands next to the text
    }
    _write_json(folder / "tokenizer_config.json", config)


def _write_model(model: NeuralModel, folder: Path) -> None:
    network, head = model.network, model.network.head
    assert isinstance(head, Head)
    weights = network.weights() | {"head.weight": head.table().detach().clone()}
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    special_ids = {f"{kind}_token_id": network.vocab_size for kind in ("bos", "eos", "pad")}
    classes = {"AutoConfig": "HeldoutConfig", "AutoModelForCausalLM": "HeldoutForCausalLM"}
    config = special_ids | {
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
        "cutoffs": list(network.head_settings.cutoffs),
        "has_ranks": head.ranks is not None,
        "has_pointer": head.pointer is not None,
    }
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", special_ids)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
