"""Gives every numeric setting a huge value, and sweeps and studies absurd ones, and counts them.

Beyond its limit each must be refused by name. At its limit a draw of the sizes must train or be
refused. Only a length of training or of a sample may then take long.
"""

import contextlib
import io
import random
import resource
import signal
import sys
from pathlib import Path

import hydra
from omegaconf import OmegaConf

sys.path.append(str(Path(__file__).parents[1]))
from support import TINY

from heldout.cli import main
from heldout.config import Config, config_folder
from heldout.support import limits, schema
from heldout.support.errors import HeldoutError

[text] = sys.argv[1:]
draw, tried = random.Random(0), 0
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))


def attempt(*words):
    global tried
    tried += 1
    print(*(str(each)[:80] for each in words), flush=True)
    signal.alarm(60)
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        return main.run(list(map(str, words))), said.getvalue()


def absurd():
    return draw.choice([10**12, 10**12 + 2, 10**30, 10**400])


data = ["data=custom", f"data.path={text}"]
settings = {}
for kind in TINY:
    with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
        composed = hydra.compose("train", [*data, f"model={kind}", "tokenizer=bpe"])
    config = OmegaConf.to_container(composed)
    settings = dict.fromkeys(schema.flatten(config), kind) | settings
    for key, value in schema.flatten(config).items():
        if value is None or type(value) in (int, float) or value == "auto":
            tried, said = tried + 1, ""
            try:
                schema.build(Config, schema.updated(config, {key: absurd()}))
            except HeldoutError as error:
                said = str(error)
            assert key in said, f"{key} has no limit"

sizes = [key for keys in limits.LIMITS.values() for key in keys if key in settings]
sizes = [key for key in sizes if key.startswith(("model.", "tokenizer.", "batch", "trainer.dev"))]
for key in sizes:
    [limit] = [limit for limit, keys in limits.LIMITS.items() if key in keys]
    words = [*data, *TINY[settings[key]], "tokenizer=bpe", "budget.steps=1", "sample_tokens=0"]
    code, said = attempt("train", *words, f"{key}={draw.choice([limit + 2, absurd()])}")
    assert (code, key in said) == (2, True), said
    if key not in ("model.layers", "model.mlp_ratio", "model.context", "batch_size"):  # they fit
        code, said = attempt("train", *words, f"{key}={limit}")
        assert code in (0, 2), said

study = ["study", *data, "model=ngram", "--change", "model.order=2"]
nested = ["+a=" + "[" * 3000 + "]" * 3000, "+a=" + "{a:" * 3000, "+" + "a." * 3000 + "a=1"]
for override in [*nested, "model.order=" + "9" * 5000, f"model.order={absurd()}"]:
    for words in (["train"], study, [*study, "--change"], [*study, "--across"]):
        assert attempt(*words, override)[0] == 2
for values in ["1,100000000", "0,1,1e-30", "0,1,0", "0,inf", "5,1"]:
    for words in (["train", "--multirun"], [*study, "--across"]):
        code, said = attempt(*words, f"batch_size=range({values})")
        assert (code, "jobs" in said) == (2, True), said
axes = [f"{key}=range(1,1000)" for key in ("lr_scale", "batch_size", "budget.steps")]
assert attempt("train", "--multirun", *axes)[0] == 2
assert attempt(*study, "--tune", "none", *(f"--across={each}" for each in axes))[0] == 2
print(tried)
