"""What each release stored still opens, gives the same results, resumes and trains again.

The files in v1/, v2/ and v2-2e8557a/ never change. Commit 181d7ba wrote v2/. After a release had
written them, their paths were made relative, and most checkpoints and members that a finished run
does not need were deleted. In v2-2e8557a/, commands.json has the command that made each folder,
and results.json has what that release printed for further commands. The exception is titled/,
which was made like ngram/, from titled.csv.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import ROOT, losses, own_trainer, prose, snapshot

import heldout

RELEASED = ROOT / "tests/released"
LAST = "v2-2e8557a"
COMMANDS = json.loads((RELEASED / LAST / "commands.json").read_text())
RESULTS = json.loads((RELEASED / LAST / "results.json").read_text())
FINISHED = [path.parent.parts[-2:] for path in sorted(RELEASED.glob("v*/*/samples.txt"))]
# Another processor rounds in another order, and the differences grow with the number of steps.
CLOSE, CLOSE_AFTER_TRAINING = 1e-5, 1e-3


def stored(release, quick="", slow=""):
    """Parameters that name a release's folders."""
    return [
        *(pytest.param(release, name) for name in quick.split()),
        *(pytest.param(release, name, marks=pytest.mark.slow) for name in slow.split()),
    ]


def read_json(*path):
    return json.loads(Path(*path).read_text("utf-8"))


@pytest.fixture
def release():
    """The release of a test that names no other."""
    return LAST


@pytest.fixture(autouse=True)
def unpacked(release, work_in_a_temporary_folder, request):
    """The release's files, in the current directory, with the absolute paths that it had saved."""
    left_out = [] if "study" in request.node.name else ["*study"]
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(RELEASED / release, ".", ignore=ignore, dirs_exist_ok=True)
    here = Path.cwd().as_posix()
    for config in Path().rglob("config.yaml"):
        saved = config.read_text("utf-8")
        if release == "v2" and config.parent.name in ("fine-tuned", "continued"):
            saved = re.sub(r"(tiny-gpt2|lstm)\n", r"./\1\n", saved)
        config.write_text(saved.replace("./", f"{here}/"), "utf-8")
    own_modules = [path.stem for path in Path().glob("*.py")]
    yield
    for name in own_modules:
        sys.modules.pop(name, None)


def succeed(cli, *arguments):
    result = cli(*arguments)
    assert result.code == 0, result.err
    return result


def assert_same_result(found, saved):
    assert found.keys() >= saved.keys()
    assert found["protocol"].items() >= saved["protocol"].items()
    assert found["tokens"] == saved["tokens"]
    assert found["loss"] == pytest.approx(saved["loss"], abs=CLOSE)


def assert_same_training(ours, theirs):
    """Compares the losses on the way, and each token's final log-probability.

    The weights' files are not compared, since a later format may name the weights differently.
    """
    # Whether a trained net is also validated before its first step has no effect on its training.
    steps = ([row for row in losses(each) if row[0]] for each in (ours, theirs))
    for our_row, their_row in zip(*steps, strict=True):
        assert our_row == pytest.approx(their_row, abs=CLOSE_AFTER_TRAINING / 10)
    first, second = (load_file(f"{each}/scores/validation.safetensors") for each in (ours, theirs))
    np.testing.assert_allclose(
        first["log_probs"], second["log_probs"], rtol=0, atol=CLOSE_AFTER_TRAINING
    )


def train_again(cli, folder, *overrides):
    saved = ["--config-path", Path(folder).absolute(), "--config-name", "config"]
    succeed(cli, "train", *saved, *overrides, "out=again", "resume=false")


def assert_same_long_training(ours, theirs):
    assert [row[0] for row in losses(ours)] == [row[0] for row in losses(theirs)]
    # Over hundreds of steps, rounding alone moves a weight by 0.06 between AVX2 and AVX-512. So the
    # first validation is compared closely, and the later ones within what rounding explains.
    first, second = ([row[2] for row in losses(folder)] for folder in (ours, theirs))
    assert first[0] == pytest.approx(second[0], abs=1e-3)
    assert first == pytest.approx(second, abs=0.01)


def seeds_per_row(cli, *folders):
    return sorted(len(row["members"]) for row in cli("compare", *folders, "--json").json()["runs"])


@pytest.mark.parametrize(("release", "name"), FINISHED)
def test_a_run_opens_with_the_same_results(cli, name):
    found = cli("eval", name, "--json", "--trust-code").json()
    assert_same_result(found, read_json(name, "summary.json")["validation"])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), FINISHED)
def test_using_or_resuming_a_finished_run_leaves_its_files_alone(cli, name):
    before = snapshot(name)
    succeed(cli, "eval", name, "--trust-code")
    succeed(cli, "generate", name, "--tokens", 3, "--trust-code")
    if name not in ("mixed", "own-trainer"):
        succeed(cli, "train", f"out={name}", "resume=true")
    assert snapshot(name) == before


@pytest.mark.parametrize("command", RESULTS)
def test_a_rebuilt_test_split_and_adapting_give_the_same_results(cli, command):
    assert_same_result(cli(*command.split(), "--json").json(), RESULTS[command])


def test_a_test_split_is_rebuilt_from_a_table_that_is_now_refused(cli):
    assert cli("data", "data=custom", "data.path=titled.csv").refused("header_row")
    found = cli("eval", "titled", "--split", "test", "--json").json()
    assert (found["tokens"], found["loss"]) == (111, pytest.approx(1.6291662))  # as it was then
    Path("titled.csv").write_text(Path("titled.csv").read_text() + "one more row\n")
    assert cli("eval", "titled", "--split", "test").refused("titled.csv")


def test_a_run_on_such_a_table_trains_again_and_so_does_the_new_run(cli):
    train_again(cli, "titled")
    Path("again").rename("second")
    train_again(cli, "second")
    assert_same_training("again", "titled")


def test_a_run_on_such_a_table_resumes_and_records_the_layout(cli):
    Path("titled/summary.json").unlink()
    record = read_json("titled/meta.json")
    Path("titled/meta.json").write_text(json.dumps(record | {"status": "running"}))
    succeed(cli, "train", "data=custom", "data.path=titled.csv", "out=titled", "resume=true")
    assert read_json("titled/meta.json")["tables"]["train"]["titled.csv"]["header_row"] == 2


@pytest.mark.parametrize(
    ("release", "name"), stored("v1", "transformer lstm ngram") + stored("v2", "fine-tuned")
)
def test_an_earlier_runs_test_split_is_rebuilt(cli, name):
    assert cli("eval", name, "--split", "test", "--json").json()["tokens"] > 0


@pytest.mark.parametrize(
    ("release", "name"),
    stored("v1", "transformer", slow="lstm ngram")
    + stored("v2", "continued", slow="lstm transformer ngram mixture fine-tuned")
    + stored("v2", slow="tiny-text short-text")
    + stored(
        LAST, "transformer weights-only explicit-subclass", slow="ngram weighted table own-net"
    )
    + stored(LAST, slow="lstm averaged automatic folder continued own-mlp own-attention")
    + stored(LAST, slow="kwargs-subclass timed mixture timed-mixture continued-mixture"),
)
def test_its_configuration_trains_the_same_model_again(cli, release, name):
    if release == "v1":
        pytest.importorskip("tensorboard")
    train_again(cli, name)
    assert_same_training("again", name)


@pytest.mark.parametrize(
    ("release", "name"),
    stored(LAST, "timed", slow="transformer automatic continued weights-only own-mlp own-net")
    + stored(LAST, slow="explicit-subclass kwargs-subclass")
    + stored("v2", slow="transformer continued"),
)
def test_so_does_a_copy_of_the_file_alone(cli, name):
    Path("elsewhere").mkdir()
    shutil.copy(f"{name}/config.yaml", "elsewhere")
    train_again(cli, "elsewhere")
    assert_same_training("again", name)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), stored("v2", "timed timed-mixture"))
def test_a_long_timed_run_trains_the_same_steps_to_the_same_loss(cli, name):
    train_again(cli, name)
    assert_same_long_training("again", name)


def resume(cli, stopped, *arguments):
    """Resumes a run, and checks that it went on from its checkpoint with no setting changed."""
    assert "from step" in succeed(cli, *arguments, f"out={stopped}", "resume=true").err
    assert read_json(stopped, "meta.json")["status"] == "finished"
    for each in read_json(stopped, "meta.json")["training"]["resumes"]:
        assert {key.partition(".")[0] for key in each["changes"]} <= {"code"}


@pytest.mark.parametrize(
    ("release", "stopped", "unbroken"),
    [
        ("v1", "stopped", "unbroken"),
        ("v2", "stopped-transformer", "unbroken-transformer"),  # with early_stopping.patience
        ("v2", "stopped-lstm", "unbroken-lstm"),  # with Lightning's EarlyStopping
        pytest.param("v2", "stopped-mixture", "mixture", marks=pytest.mark.slow),
        *((LAST, f"stopped-{name}", name) for name in ("averaged", "weighted", "own-mlp")),
        (LAST, "stopped-mixture", "mixture"),  # stopped in its second net
        pytest.param(LAST, "stopped-lstm", "lstm", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_to_where_the_unbroken_one_ended(cli, stopped, unbroken):
    resume(cli, stopped, "train")
    assert_same_training(stopped, unbroken)


@pytest.mark.parametrize(
    ("release", "name"), stored(LAST, "lstm", slow="averaged weighted own-mlp mixture timed")
)
def test_it_resumes_with_its_original_command_too(cli, name):
    *command, _out = COMMANDS[f"stopped-{name}"]
    resume(cli, f"stopped-{name}", *command)
    if name != "timed":  # a slow machine may shorten that
        assert_same_training(f"stopped-{name}", name)


@pytest.mark.parametrize("release", ["v1"])
def test_a_run_of_the_first_format_resumes_with_some_of_its_settings_typed(cli):
    resume(cli, "stopped", "train", "model=lstm", "data=custom", "data.path=prose.txt")
    assert_same_training("stopped", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["v2", LAST])
def test_a_stopped_timed_run_ends_like_one_that_took_the_same_steps_unbroken(cli):
    resume(cli, "stopped-timed", "train")
    train_again(cli, "stopped-timed")
    assert_same_long_training("again", "stopped-timed")


@pytest.mark.parametrize(
    ("release", "folders", "seeds"),
    [
        ("v1", "lstm unbroken", [1, 1]),
        ("v2", "lstm lstm-seed-1 timed mixture mixed", [1, 1, 1, 2]),
        (LAST, "transformer transformer-seed-1 continued weights-only mixed", [1, 1, 1, 2]),
    ],
)
def test_seeds_that_pooled_still_pool(cli, folders, seeds):
    assert seeds_per_row(cli, *folders.split()) == seeds


def test_a_new_seed_pools_with_the_stored_ones(cli):
    *command, _out = COMMANDS["transformer"]
    succeed(cli, *command, "seed=2", "+data.split_version=1", "data.score_repeats=true", "out=new")
    assert seeds_per_row(cli, "transformer", "transformer-seed-1", "new") == [3]


@pytest.mark.parametrize(
    ("release", "folders"),
    stored("v2", "evaluation")
    + stored(LAST, "evaluation", slow="weighted timed-mixture own-mlp own-trainer")
    + [
        pytest.param("v1", "lstm unbroken", marks=pytest.mark.slow),
        pytest.param("v2", "lstm ngram mixture continued", marks=pytest.mark.slow),
        pytest.param(LAST, "transformer ngram continued mixed", marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_folder_reports(cli, folders):
    succeed(cli, "report", *folders.split(), "--out", "stored.html")
    assert Path("stored.html").stat().st_size > 0


def runs_of(study):
    return {each.parent: snapshot(each.parent) for each in Path(study).rglob("meta.json")}


@pytest.mark.parametrize(
    "command", [["study", "study"], pytest.param(COMMANDS["study"], marks=pytest.mark.slow)]
)
def test_a_finished_study_trains_nothing_and_gives_the_same_results(cli, command):
    saved, before = read_json("study/results.json"), runs_of("study")
    found = cli(*command, "--json").json()
    assert runs_of("study") == before
    assert found["trials"] == saved["trials"]
    [ours], [theirs] = found["results"], saved["results"]
    assert ours["verdict"] == theirs["verdict"]
    assert ours["ci95"] == pytest.approx(theirs["ci95"])


def test_a_finished_study_compares(cli):
    assert seeds_per_row(cli, "study") == [2, 2]


@pytest.mark.slow
def test_a_finished_study_reports(cli):
    succeed(cli, "report", "study", "--out", "stored.html")
    assert Path("stored.html").stat().st_size > 0


@pytest.mark.slow
def test_a_stopped_study_ends_like_the_unbroken_one(cli):
    finished = {
        run: files for run, files in runs_of("stopped-study").items() if "default" in run.parts
    }
    [ours] = cli("study", "stopped-study", "--json").json()["results"]
    [theirs] = read_json("study/results.json")["results"]
    assert len(finished) == 2
    assert {run: snapshot(run) for run in finished} == finished
    assert ours["tuned"] == theirs["tuned"]
    assert ours["difference"] == pytest.approx(theirs["difference"], abs=CLOSE_AFTER_TRAINING)


def test_a_finished_runs_checkpoint_loads():
    module = heldout.LanguageModule.load_from_checkpoint("transformer/checkpoints/last.ckpt")
    text = prose(5, seed=1)
    saved = heldout.load("transformer").evaluate(text)["loss"]
    assert heldout.Model(module.model).evaluate(text)["loss"] == pytest.approx(saved, abs=CLOSE)


@pytest.mark.parametrize(("release", "steps"), [("v2", 30), (LAST, 12)])
def test_a_checkpoint_of_a_users_own_trainer_resumes(steps):
    module = heldout.LanguageModule.load_from_checkpoint("own-trainer.ckpt")
    data = heldout.TextDataModule({"path": "prose.txt"}, module.tokenizer, batch_size=4)
    trainer = own_trainer(heldout.RunWriter("again"), max_steps=steps)
    trainer.fit(module, data, ckpt_path="own-trainer.ckpt")
    text = prose(5, seed=1)
    ours, theirs = (heldout.load(run).evaluate(text)["loss"] for run in ("again", "own-trainer"))
    assert ours == pytest.approx(theirs, abs=CLOSE)


@pytest.mark.parametrize("release", ["v1"])
def test_a_checkpoint_of_the_first_format_resumes_when_it_is_given_its_net():
    data = heldout.TextDataModule({"path": "prose.txt"}, "char", batch_size=6)
    sizes = {"width": 8, "hidden": 8, "context": 16, "ngram_rows": 16}
    module = heldout.LanguageModule.load_from_checkpoint(
        "own-trainer.ckpt",
        network=heldout.Network(heldout.LSTM, data.tokenizer.size, **sizes),
        tokenizer=data.tokenizer,
    )
    saved = torch.load("own-trainer.ckpt")["state_dict"]
    torch.testing.assert_close(list(module.state_dict().values()), list(saved.values()))
    own_trainer(max_steps=12).fit(module, data, ckpt_path="own-trainer.ckpt")
    loss = heldout.Model(module.model).evaluate(prose(5, seed=1))["loss"]
    assert loss == pytest.approx(4.613828646100086, abs=CLOSE)  # where it ended, unbroken
