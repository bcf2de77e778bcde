"""A net as a folder that `transformers` loads where heldout is not installed."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers

from heldout.analysis.export.card import model_card
from heldout.data.hf_models import PRETRAINED_NET, library
from heldout.data.tokenizers.pretrained import starting_with
from heldout.models.neural import NeuralModel
from heldout.nets.head import Head
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.support.errors import require

_PACKAGE = Path(__file__).parents[2]
# The definitions that heldout itself runs, and the file that fits them to transformers.
_SOURCES = (
    *(
        f"nets/{name}.py"
        for name in ("base", "dropout", "embedding", "head", "lstm", "presets", "transformer")
    ),
    *("support/errors.py", "analysis/export/modeling_heldout.py"),
)
_START = "<|start|>"


def write(run: Run, path: Path) -> None:
    net = run.model(lambda description, _: description["class"])
    require(
        net.startswith("heldout.nets."),
        f"{net} is a net from outside heldout, and its code cannot be copied with all that it "
        "imports. Only the transformer, the LSTM and fine-tuned models can be exported.",
    )
    model = load_model(run.folder, "cpu")
    assert isinstance(model, NeuralModel)
    path.mkdir()
    (_write_fine_tuned if net == PRETRAINED_NET else _write_own)(model, path)
    (path / "README.md").write_text(model_card(run, net != PRETRAINED_NET), "utf-8")


def _write_fine_tuned(model: NeuralModel, folder: Path) -> None:
    inner: Any = model.network.net.get_submodule("model")
    inner.save_pretrained(folder)
    backend, start = model.tokenizer.backend, model.tokenizer.start_id
    backend.post_processor = starting_with(backend, start if model.starts_every_window else None)
    end = inner.config.get_text_config().eos_token_id
    ids = {"bos_token": start, "eos_token": end[0] if isinstance(end, list) else end}
    added = backend.get_added_tokens_decoder()  # naming any other token would change the cuts
    special: dict[str, Any] = {
        key: added[token].content for key, token in ids.items() if token in added
    }
    special["split_special_tokens"] = True  # as in the run, a typed <|endoftext|> is text
    library().PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def _write_own(model: NeuralModel, folder: Path) -> None:
    for name in _SOURCES:
        source = (_PACKAGE / name).read_text("utf-8")
        source = re.sub(r"^from heldout\.\w+\.(\w+) ", r"from .\1 ", source, flags=re.MULTILINE)
        (folder / Path(name).name).write_text(source, "utf-8")
    network, head = model.network, model.network.head
    assert isinstance(head, Head)
    weights = network.weights() | {"head.weight": head.table().detach().clone()}
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))

    # Other tools want a start token. It is one more id, which the net reads as a line end.
    # The tokenizer does not add it, since lm-evaluation-harness would then score it.
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.to_json())
    name = _START
    while name in model.tokenizer.vocabulary:
        name = f"<{name}>"
    backend.add_special_tokens([name])
    start = network.vocab_size
    require(
        backend.token_to_id(name) == start, "This tokenizer's ids have gaps, which cannot stay."
    )
    backend.save(str(folder / "tokenizer.json"))
    classes = {"AutoConfig": "HeldoutConfig", "AutoModelForCausalLM": "HeldoutForCausalLM"}
    ids = {f"{kind}_token_id": start for kind in ("bos", "eos", "pad")}
    files = {
        "tokenizer_config": {f"{kind}_token": name for kind in ("bos", "eos", "pad")}
        | {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}
        | {"clean_up_tokenization_spaces": False, "padding_side": "left"},
        "generation_config": ids,
        "config": ids
        | {
            "model_type": "heldout",
            "architectures": [classes["AutoModelForCausalLM"]],
            "auto_map": {auto: f"modeling_heldout.{ours}" for auto, ours in classes.items()},
            "dtype": "float32",
            "vocab_size": start + 1,
            "line_end_id": model.tokenizer.start_id,
            "max_position_embeddings": model.window,
            "stride": model.stride,
            "net": type(network.net).__name__,
            "arguments": network.arguments,
            "cutoffs": list(network.head_settings.cutoffs),
            "has_ranks": head.ranks is not None,
        },
    }
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=2) + "\n")
