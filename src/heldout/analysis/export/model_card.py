"""An export's README.md: the results, their protocol, and what the model shows of its text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout.analysis.formatting import number, protocol_details_text, repeats_text
from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.data.named import CORPORA
from heldout.runs.folder import Run, model_label
from heldout.runs.saved_code import models_of
from heldout.support import trust

_CARD = """---
library_name: {library}
pipeline_tag: text-generation
---

# A language model from heldout

{origin} on {data}. It has {size}a {tokenizer} tokenizer.

| split | tokens | loss (nats per token) | perplexity | bits per byte | SHA-256 of the text |
|---|---:|---:|---:|---:|---|
{rows}

{repeats}Protocol: each token is scored once, in float32{conditions}.
The model was chosen on the validation split.
Compare this perplexity only with results on the same text and with the same tokenizer.

{disclosures}{usage}```
"""
_USAGES = {
    "heldout": """This folder is used like a run:

```sh
heldout generate FOLDER --prompt "The"{flag}
heldout eval FOLDER --text FILE{flag}
""",
    "transformers": """The first token is predicted after the token with the id {start_id}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER{keyword})
model = AutoModelForCausalLM.from_pretrained(FOLDER{keyword})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=50, do_sample=True)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
""",
}
_NAMES = {"lstm": "LSTM", "llama": "Llama", "gpt2": "GPT-2", "ngram": "n-gram model"}
_VOCABULARIES = {
    "word": "The vocabulary lists the words of the training text in order of frequency. That "
    "includes names, addresses and anything else that is written without spaces.",
    "bpe": "The vocabulary lists frequent words of the training text, and parts of them.",
}


def write(run: Run, folder: Path, library: str, notes: list[str]) -> None:
    """Write the card into `folder`. It names no text and no model that is a local one."""
    config, summary, description = run.config(), run.summary(), run.model_description()
    label = model_label(config["model"]["_target_"])
    origin = f"This {_NAMES.get(label, label)} was trained"
    start_id, has_code = "`tokenizer.bos_token_id`", (folder / "modeling_heldout.py").exists()
    keyword = ", trust_remote_code=True" if has_code else ""
    if description.get("class") == PRETRAINED_NET:
        origin = f"This is {public_base_model(run) or 'a pretrained model'}, fine-tuned"
        start_id = description["arguments"]["start_id"]
    flag = " --trust-code" if trust.outside(trust.names_in(description)) else ""
    rows, repeats = [], ""
    for split, result in summary.items():
        digest = result["protocol"]["text_sha256"][:16]
        rows.append(_row(split, result, digest))
        if result.get("repeated_tokens"):
            rows.append(_row(f"{split}, with repeats", result["with_repeats"], digest))
        none = "no repeats of training text were found"
        usual = none if "repeated_tokens" in result else "any repeats of training text count"
        repeats += f"In the {split} text, {repeats_text(result) or usual}.\n"
    protocol, data = summary["validation"]["protocol"], config["data"].get("name")
    window = ", with window {window} and stride {stride}" if protocol["window"] else ""
    parameters = description["kind"] != "ngram" and run.record.cost.parameters
    card = _CARD.format(
        library=library,
        origin=origin,
        data=data if data in CORPORA else "a custom text",
        size=f"{parameters:,} parameters, and " if parameters else "",
        tokenizer=protocol["tokenizer"],
        rows="\n".join(rows),
        repeats=repeats,
        conditions=window.format(**protocol) + protocol_details_text(protocol),
        disclosures="".join(f"{each}\n\n" for each in notes),
        usage=_USAGES[library].format(start_id=start_id, keyword=keyword, flag=flag),
    )
    (folder / "README.md").write_text(card, "utf-8")


def _row(name: str, result: Mapping[str, Any], digest: str) -> str:
    return (
        f"| {name} | {result['tokens']:,} | {number(result['loss'], 4)} "
        f"| {number(result['perplexity'])} | {number(result['bits_per_byte'], 4)} | {digest} |"
    )


def disclosures(description: dict[str, Any], tokenizer_kind: str, export: Path) -> list[str]:
    """Return a sentence for each part of the model that shows some of its text, or its code."""
    models, notes = models_of(description), []
    if orders := [each["arguments"]["order"] for each in models if each["kind"] == "ngram"]:
        notes.append(
            "An n-gram model is itself made of short pieces of its training text, here of up to "
            f"{max(orders)} tokens, from which passages can be put together again."
        )
    if note := _VOCABULARIES.get(tokenizer_kind):
        notes.append(note)
    code = sorted(each.relative_to(export).as_posix() for each in Run(export).code.rglob("*.py"))
    if code:
        notes.append(f"These source files are copied whole: {', '.join(code)}.")
    return notes


def public_base_model(run: Run) -> str | None:
    """Return the name on the Hub of the model or the tokenizer that the run began with, if any."""
    name = str(run.config()["tokenizer"].get("name") or "").removeprefix(PRETRAINED_PREFIX)
    is_local = name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists()
    return None if is_local or name.endswith(".json") else name
