"""An export's model card: the figures and their protocol, and none of the user's text."""

from pathlib import Path

from heldout.analysis.formatting import conditions_text, number
from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.data.named import CORPORA
from heldout.runs.folder import Run, model_label

_CARD = """---
library_name: transformers
pipeline_tag: text-generation
---

# A language model from heldout

{origin} on {data}. It has {parameters:,} parameters, and a {tokens} tokenizer.

| split | tokens | loss (nats per token) | perplexity | bits per byte | SHA-256 of the text |
|---|---:|---:|---:|---:|---|
{rows}

Protocol: every token is scored once, in float32, with window {window} and
stride {stride}{conditions}. The model was chosen on the validation split.
The first token is predicted after `tokenizer.bos_token_id`.
A perplexity compares only with one for the same text and tokens.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})
model = AutoModelForCausalLM.from_pretrained(FOLDER{trust})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=50, do_sample=True)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
"""


def model_card(run: Run, has_own_code: bool) -> str:
    config, summary = run.config(), run.summary()
    origin = f"This {model_label(config['model']['_target_']).replace('lstm', 'LSTM')} was trained"
    if not has_own_code:
        base = str(config["tokenizer"]["name"]).removeprefix(PRETRAINED_PREFIX)
        origin = f"This is {Path(base).name if Path(base).is_absolute() else base}, fine-tuned"
    rows = [
        f"| {split} | {e['tokens']:,} | {number(e['loss'], 4)} | {number(e['perplexity'])} "
        f"| {number(e['bits_per_byte'], 4)} | {e['protocol']['text_sha256'][:16]} |"
        for split, e in summary.items()
    ]
    protocol, data = summary["validation"]["protocol"], config["data"]["name"]
    return _CARD.format(
        origin=origin,
        data=data if data in CORPORA else "its owner's text",
        parameters=run.meta()["training"]["parameters"],
        tokens=protocol["tokenizer"],
        rows="\n".join(rows),
        window=protocol["window"],
        stride=protocol["stride"],
        conditions=conditions_text(protocol),
        trust=", trust_remote_code=True" * has_own_code,
    )
