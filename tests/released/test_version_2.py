"""What format version 2 saved and documented. The files in v2/ never change.

Commit 181d7ba wrote them. Their paths were then made relative, and the checkpoints and members
that a finished run does not need were deleted.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file
from support import ROOT, losses, own_trainer, snapshot, weight_gap

import heldout
from heldout.runs.folder import Run

TIMED = ["timed", "timed-mixture"]
TRAINED = ["transformer", "lstm", "ngram", "mixture", *TIMED, "fine-tuned"]
TRAINED += ["tiny-text", "short-text", "continued"]
# Another processor rounds in another order, and the differences grow with the number of steps.
CLOSE, CLOSE_AFTER_TRAINING = 1e-5, 1e-4


@pytest.fixture(autouse=True)
def version_2(work_in_a_temporary_folder):
    shutil.copytree(ROOT / "tests/released/v2", ".", dirs_exist_ok=True)
    for name, start in [("fine-tuned", "tiny-gpt2"), ("continued", "lstm")]:
        config = Path(name, "config.yaml")  # it was saved with an absolute path
        config.write_text(re.sub(f"{start}\n", f"{Path(start).absolute()}\n", config.read_text()))


def largest_gap(first, second):
    """Compares two runs' weights, or for mixtures, whose members are stored as bytes, losses."""
    if "members" not in Run(first).meta():
        return weight_gap(first, second)
    return abs(losses(first)[-1][2] - losses(second)[-1][2])


@pytest.mark.parametrize("name", [*TRAINED, "mixed", "own-trainer"])
def test_a_run_opens_with_the_same_results(cli, name):
    saved, before = json.loads(Path(name, "summary.json").read_text())["validation"], snapshot(name)
    found = cli("eval", name, "--json").json()
    assert found.keys() >= saved.keys()
    assert found["protocol"].items() >= saved["protocol"].items()
    assert found["loss"] == pytest.approx(saved["loss"], abs=CLOSE)
    assert cli("generate", name, "--tokens", 3).code == 0
    if name in TRAINED:
        assert "already finished" in cli("train", f"out={name}", "resume=true").err
    assert snapshot(name) == before


def clear_key_bias(folder):
    """Zeroes GPT-2's bias of the attention keys, which changes no prediction.

    Its true gradient is zero, so Adam fills it with rounding errors that differ between processors.
    """
    path = Path(folder, "model.safetensors")
    weights = load(path.read_bytes())
    _query, key, _value = weights["net.model.transformer.h.0.attn.c_attn.bias"].chunk(3)
    key.zero_()
    save_file(weights, path)


def train_again(cli, name, *overrides):
    saved = ["--config-path", Path(name).absolute(), "--config-name", "config"]
    result = cli("train", *saved, *overrides, "out=again")
    assert result.code == 0, result.err
    assert [row[0] for row in losses("again")] == [row[0] for row in losses(name)]


@pytest.mark.parametrize("name", [name for name in TRAINED if name not in TIMED])
def test_its_configuration_trains_the_same_weights_again(cli, name):
    train_again(cli, name)
    if name == "fine-tuned":
        clear_key_bias(name)
        clear_key_bias("again")
    assert largest_gap(name, "again") < CLOSE_AFTER_TRAINING


@pytest.mark.parametrize("name", TIMED)
def test_a_timed_runs_configuration_trains_the_same_steps_to_the_same_loss(cli, name):
    # These were trained in float32. For a timed LSTM, `auto` is bfloat16 on some processors.
    train_again(cli, name, "trainer.precision=32-true")
    # Over hundreds of steps, rounding alone moves a weight by 0.06 between AVX2 and AVX-512. So the
    # first validation is compared closely, and the later ones within what rounding explains.
    ours, theirs = ([row[2] for row in losses(folder)] for folder in ("again", name))
    assert ours[0] == pytest.approx(theirs[0], abs=1e-3)
    assert ours == pytest.approx(theirs, abs=0.01)


def test_saved_seeds_still_pool_and_every_kind_of_folder_reports(cli):
    rows = cli("compare", "lstm", "lstm-seed-1", "timed", "mixture", "mixed", "--json").json()[
        "runs"
    ]
    assert sorted(len(row["members"]) for row in rows) == [1, 1, 1, 2]
    assert cli("report", "lstm", "ngram", "mixture", "continued").code == 0
    assert cli("report", "evaluation").code == 0
    assert cli("eval", "fine-tuned", "--split", "test").code == 0


@pytest.mark.parametrize(
    ("stopped", "unbroken"),
    [
        ("stopped-transformer", "unbroken-transformer"),  # with early_stopping.patience
        ("stopped-lstm", "unbroken-lstm"),  # with Lightning's EarlyStopping
        ("stopped-mixture", "mixture"),  # stopped in its second net
    ],
)
def test_a_stopped_run_resumes_to_where_the_unbroken_one_ended(cli, stopped, unbroken):
    result = cli("train", f"out={stopped}", "resume=true")
    assert "Resuming from step" in result.err
    for ours, theirs in zip(losses(stopped), losses(unbroken), strict=True):
        assert ours == pytest.approx(theirs, abs=CLOSE)
    assert largest_gap(stopped, unbroken) < CLOSE_AFTER_TRAINING
    [resume] = Run(stopped).meta()["training"]["resumes"]
    assert {key.partition(".")[0] for key in resume["changes"]} == {"code"}


def test_a_stopped_run_with_a_time_budget_keeps_the_steps_that_it_had_planned(cli):
    checkpoint = torch.load("stopped-timed/checkpoints/last.ckpt")
    planned = checkpoint["callbacks"]["Pace"]["ends"]
    assert "Resuming from step 31" in cli("train", "out=stopped-timed", "resume=true").err
    assert Run("stopped-timed").config()["budget"]["ends"][: len(planned)] == planned


def test_a_checkpoint_of_a_users_own_trainer_resumes():
    module = heldout.LanguageModule.load_from_checkpoint("own-trainer.ckpt")
    data = heldout.TextDataModule({"path": "prose.txt"}, module.tokenizer, batch_size=4)
    trainer = own_trainer(heldout.RunWriter("again"), max_steps=30)
    trainer.fit(module, data, ckpt_path="own-trainer.ckpt")
    assert weight_gap("again", "own-trainer") < CLOSE_AFTER_TRAINING


@pytest.mark.slow
def test_the_python_guides_examples_still_run():
    shutil.copytree("transformer", "runs/my-run")
    Path("my.txt").write_text(Path("prose.txt").read_text() * 4)
    examples = re.findall(r"```python\n(.*?)```", Path("python.md").read_text("utf-8"), re.S)
    for example in examples:
        exec(example, names := {})
    assert names["trainer"].callback_metrics["test_loss"] > 0


def test_the_guides_own_net_callback_and_optimizer_still_train(cli, monkeypatch):
    guides = (Path(f"{name}.md").read_text("utf-8") for name in ("architectures", "contributing"))
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", "".join(guides), re.S)
    names = ["gru.py", "my_configs/model/gru.yaml", "freeze.py", "sign_descent.py"]
    for name, content in zip([*names, "my_configs/optimizer/sign.yaml"], blocks, strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.syspath_prepend(Path.cwd())
    own = ["--config-dir", "my_configs", "model=gru", "model.width=8", "optimizer=sign"]
    own += ["+callbacks.freeze._target_=freeze.FreezeEmbedding", "+callbacks.freeze.epoch=2"]
    result = cli("train", *own, "data=custom", "data.path=prose.txt", "budget.epochs=3", "out=run")
    assert "Froze the embedding" in result.out
    assert cli("eval", "run", "--trust-code").code == 0
