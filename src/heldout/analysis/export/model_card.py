"""An export's model card: the results and their protocol, and none of the user's text."""

from pathlib import Path

from heldout.analysis.formatting import number, protocol_details_text
from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.data.named import CORPORA
from heldout.models.neural import NeuralModel
from heldout.runs.folder import Run, model_label

_TEMPLATE = """---
library_name: transformers
pipeline_tag: text-generation
---

# A language model from heldout

{origin} on {data}. It has {parameters:,} parameters, and a {tokenizer} tokenizer.

| split | tokens | loss (nats per token) | perplexity | bits per byte | SHA-256 of the text |
|---|---:|---:|---:|---:|---|
{rows}

Protocol: every token is scored once, in float32, with window {window} and
stride {stride}{conditions}. The model was chosen on the validation split.
The first token is predicted after {start_token}.
Compare this perplexity only with results on the same text and with the same tokenizer.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})
model = AutoModelForCausalLM.from_pretrained(FOLDER{trust})
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=50, do_sample=True)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
"""


def model_card(run: Run, model: NeuralModel, is_fine_tuned: bool) -> str:
    """Return the README.md of an export."""
    config, summary = run.config(), run.summary()
    origin = f"This {model_label(config['model']['_target_']).replace('lstm', 'LSTM')} was trained"
    start_token = "`tokenizer.bos_token_id`"
    if is_fine_tuned:
        start_id = model.tokenizer.start_id
        start_token = f"`{model.tokenizer.backend.id_to_token(start_id)}` (id {start_id})"
        base = str(config["tokenizer"]["name"]).removeprefix(PRETRAINED_PREFIX)
        origin = f"This is {Path(base).name if Path(base).is_absolute() else base}, fine-tuned"
    rows = [
        f"| {split} | {result['tokens']:,} | {number(result['loss'], 4)} "
        f"| {number(result['perplexity'])} | {number(result['bits_per_byte'], 4)} "
        f"| {result['protocol']['text_sha256'][:16]} |"
        for split, result in summary.items()
    ]
    protocol, data = summary["validation"]["protocol"], config["data"]["name"]
    return _TEMPLATE.format(
        origin=origin,
        data=data if data in CORPORA else "a custom text",
        parameters=run.meta()["training"]["parameters"],
        tokenizer=protocol["tokenizer"],
        rows="\n".join(rows),
        window=protocol["window"],
        stride=protocol["stride"],
        conditions=protocol_details_text(protocol),
        start_token=start_token,
        trust="" if is_fine_tuned else ", trust_remote_code=True",
    )
