"""heldout's GPU code, run on the simulated GPU and compared with the CPU."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from gpu.simulated_gpu import simulated_gpu
from support import ROOT, TINY, TINY_MIXTURE, finish, losses, prose, snapshot, weight_gap
from training.test_datamodule import Bigram

import heldout
from heldout.runs.folder import Run

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="has a real GPU"
)
NETS = ["transformer", "lstm"]
slow = partial(pytest.param, marks=pytest.mark.slow)
SHORT = ["data=custom", "data.path=short.txt", "trainer.max_steps=4"]
ON_THE_GPU = [*SHORT, "trainer.accelerator=gpu"]
DROPOUT = ["model.dropout=0.3", "model.embedding_dropout=0.1"]
ADAPTIVE_SOFTMAX = ["tokenizer=word", "model.head.tied=true", "model.head.cutoffs=[4,12]"]
STANDARD = [e for e in TINY["transformer"] if "_rows" not in e and "embedding_dropout" not in e]
SIZES = {net: [*TINY[net], *DROPOUT] for net in NETS}
SIZES |= {net: [*STANDARD, f"model={net}", "model.dropout=0.3"] for net in ("llama", "gpt2")}


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(120))
    Path("lines.txt").write_text(prose(3, seed=1))


def validation_loss(folder):
    return Run(folder).summary()["validation"]["loss"]


def loss_on_the_cpu(cli, folder):
    return cli("eval", folder, "--json", "--device", "cpu").json()["loss"]


@pytest.mark.parametrize(
    ("net", "kind", "precision", "dtype", "options"),
    [
        ("transformer", "hopper", "bf16-mixed", torch.bfloat16, []),
        ("lstm", "turing", "16-mixed", torch.float16, ADAPTIVE_SOFTMAX),
        slow("lstm", "hopper", "bf16-mixed", torch.bfloat16, []),
        slow("llama", "hopper", "bf16-mixed", torch.bfloat16, []),
        slow("gpt2", "turing", "16-mixed", torch.float16, []),
        slow("transformer", "turing", "16-mixed", torch.float16, ADAPTIVE_SOFTMAX),
    ],
)
def test_training_takes_the_gpu_by_itself_and_the_cpu_agrees_with_its_result(
    cli, net, kind, precision, dtype, options
):
    extras = ["trainer.accelerator=auto", "trainer.gradient_clip_val=1", "optimizer.average=0.9"]
    job = [*SIZES[net], *SHORT, "trainer.max_steps=12", *extras, *options, "out=run"]
    with simulated_gpu(kind) as gpu:
        result = cli("train", *job)
    assert result.code == 0, result.err
    assert dtype in gpu.dtypes
    assert Run("run").record.training.precision == precision
    assert "simulated" in Run("run").record.training.device
    assert loss_on_the_cpu(cli, "run") == pytest.approx(validation_loss("run"), abs=1e-5)


class WithGRU(heldout.Transformer):
    """Its GRU follows a linear layer, so autocast hands it half precision."""

    def __init__(self, vocab_size, **settings):
        super().__init__(vocab_size, **settings)
        self.linear, self.gru = torch.nn.Linear(16, 16), torch.nn.GRU(16, 16, batch_first=True)

    def forward(self, tokens, state=None):
        return self.gru(self.linear(super().forward(tokens)[0]))[0].float(), None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "cudnn", "hip", "precision", "in_bfloat16"),
    [
        ("lstm", 92000, None, "bf16-mixed", True),
        ("lstm", 91002, None, "bf16-mixed", False),
        ("lstm", 3005001, "7.2", "bf16-mixed", False),  # the version is MIOpen's
        ("torch's", 91002, None, "16-mixed", False),
    ],
)
def test_a_recurrent_layer_gets_bfloat16_only_where_its_kernels_take_that(
    cli, monkeypatch, net, cudnn, hip, precision, in_bfloat16
):
    monkeypatch.setattr(torch.version, "hip", hip)
    own = [*TINY["transformer"], f"model._target_={__name__}.WithGRU"]
    with simulated_gpu(cudnn=cudnn) as gpu:
        result = cli("train", *TINY.get(net, own), *ON_THE_GPU, "out=run")
    assert result.code == 0, result.err
    assert Run("run").record.training.precision == precision
    assert gpu.rnn_dtypes
    assert (torch.bfloat16 in gpu.rnn_dtypes) == in_bfloat16


@pytest.mark.parametrize("net", [slow("lstm"), "transformer"])
@pytest.mark.parametrize("kind", ["hopper", slow("mps")])
def test_in_float32_the_gpu_learns_what_the_cpu_learns(train, net, kind):
    job = [*SHORT, *ADAPTIVE_SOFTMAX, "trainer.precision=32-true"]
    train(*job, "out=cpu", model=net)
    with simulated_gpu(kind) as gpu:
        train(*job, "trainer.accelerator=gpu", "out=gpu", model=net)
    assert "embedding" in gpu.operations
    assert validation_loss("gpu") == pytest.approx(validation_loss("cpu"), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "net"), [slow("hopper", "transformer"), ("turing", "lstm"), slow("mps", "transformer")]
)
def test_dropout_follows_the_seed_so_a_stopped_run_resumes_bit_identical(
    train, signal_at, kind, net
):
    """Each `simulated_gpu` starts its random generator from a different state."""
    job = [*ON_THE_GPU, *DROPOUT, "resume=true"]
    with simulated_gpu(kind) as gpu:
        train(*job, "out=unbroken", model=net)
    assert any("dropout" in name or "rand" in name for name in gpu.operations)
    with simulated_gpu(kind), signal_at(2):
        assert train(*job, "out=stopped", model=net, ok=False).code == 128 + signal.SIGTERM
    with simulated_gpu(kind):
        train(*job, "out=stopped", model=net)
    assert weight_gap("stopped", "unbroken") == 0


@pytest.mark.slow
def test_a_mixture_trains_within_a_time_budget(cli):
    job = ["data=custom", "data.path=short.txt", *TINY_MIXTURE, "model.nets=[lstm,transformer]"]
    with simulated_gpu() as gpu:
        result = cli("train", *job, "trainer.accelerator=gpu", "budget.minutes=0.1", "out=run")
    assert result.code == 0, result.err
    assert {"lstm", "scaled_dot_product_attention"} <= gpu.operations
    assert torch.bfloat16 in gpu.dtypes
    assert loss_on_the_cpu(cli, "run") == pytest.approx(validation_loss("run"), abs=1e-4)


@pytest.mark.slow
def test_two_ranks_each_take_a_gpu_and_learn_what_one_learns(train):
    job = [*ON_THE_GPU, "trainer.precision=32-true"]
    with simulated_gpu():
        train(*job, "out=one")
    script = [sys.executable, ROOT / "tests/gpu/simulated_gpu.py"]
    command = [*script, "train", "trainer=ddp", *TINY["transformer"], *job, "out=two"]
    output = finish(command, env=os.environ | {"SIMULATED_GPUS": "2"})
    assert all(f"functions ran on cuda:{index}" in output for index in (0, 1))
    assert Run("two").record.training.ranks == 2
    assert losses("two")[-1] == pytest.approx(losses("one")[-1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["a run", "a pretrained model"])
def test_fine_tuning_lowers_the_loss(cli, trained, request, start):
    model = trained["lstm"] if start == "a run" else f"hf:{request.getfixturevalue('gpt2_folder')}"
    Path("short.txt").write_text("so the sea rose, and she sailed on it\n" * 100)
    with simulated_gpu() as gpu:
        job = [f"init_from={model}", *ON_THE_GPU, "batch_size=4", "sample_tokens=5", "out=run"]
        job += ["data.score_repeats=true"]
        result = cli("train", *job)
    assert result.code == 0, result.err
    assert "embedding" in gpu.operations
    before, after = (
        cli("eval", each, "--text", "short.txt", "--json").json()["loss"] for each in (model, "run")
    )
    assert after < before
    # Half precision ruins the gradients of some pretrained models.
    assert Run("run").record.training.precision == ("bf16-mixed" if start == "a run" else "32-true")
    assert loss_on_the_cpu(cli, "run") == pytest.approx(validation_loss("run"), abs=1e-4)
    with simulated_gpu():
        assert cli("train", *job, "init_from=run", "out=again").code == 0
    assert Run("again").record.training.precision == Run("run").record.training.precision


@pytest.mark.parametrize("model", [*NETS, slow("mixture"), slow("pretrained")])
@pytest.mark.parametrize("kind", ["hopper", slow("mps")])
def test_eval_score_and_generate_give_what_the_cpu_gives(cli, trained, mixed, request, kind, model):
    folder = (trained | {"mixture": mixed}).get(model)
    folder = folder or f"hf:{request.getfixturevalue('gpt2_folder')}"
    evaluate = ["eval", folder, "--text", "lines.txt", "--json"]
    commands = [
        (evaluate, lambda result: result.json()["loss"]),
        (
            ["score", folder, "lines.txt"],
            lambda result: [row["perplexity"] for row in result.rows()],
        ),
        (["generate", folder, "--tokens", "20", "--seed", "1"], lambda result: result.out),
    ]
    if model != "pretrained":
        commands += [([*evaluate, "--adapt"], lambda result: result.json()["loss"])]
    for command, read in commands:
        expected = read(cli(*command, "--device", "cpu"))
        with simulated_gpu(kind) as gpu:
            result = cli(*command, "--device", "mps" if kind == "mps" else "auto")
        assert result.code == 0, result.err
        assert "embedding" in gpu.operations
        assert read(result) == pytest.approx(expected, abs=1e-4), command


@pytest.mark.parametrize("net", NETS)
def test_scoring_retries_smaller_when_the_gpus_memory_runs_out(cli, trained, net):
    with simulated_gpu() as gpu:
        expected = cli("eval", trained[net], "--json").json()["loss"]
        gpu.largest_tensor = gpu.largest_so_far // 3
        assert cli("eval", trained[net], "--json").json()["loss"] == pytest.approx(
            expected, abs=1e-5
        )
        gpu.largest_tensor = 100
        assert cli("eval", trained[net]).refused("memory", "--device cpu")


@pytest.mark.slow
@pytest.mark.parametrize("net", NETS)
def test_export_writes_the_same_files_on_a_machine_with_a_gpu(cli, trained, net):
    pytest.importorskip("transformers")
    command = ["export", trained[net], "--format", "transformers", "--out", "exported"]
    assert cli(*command).code == 0
    expected = snapshot("exported")
    Path("exported").rename("from the CPU")
    with simulated_gpu():
        assert cli(*command).code == 0
    assert snapshot("exported") == expected


class Scaled(heldout.Transformer):
    """A transformer that makes a tensor in its forward pass, and moves it to the right device."""

    def scale(self, hidden):
        return torch.ones(hidden.shape[-1]).to(hidden.device)

    def forward(self, *args, **kwargs):
        hidden, state = super().forward(*args, **kwargs)
        return hidden * self.scale(hidden), state


@pytest.mark.slow
def test_a_planted_missing_to_device_passes_on_the_cpu_and_fails_on_the_simulated_gpu(monkeypatch):
    def train(accelerator, out):
        job = [*TINY["transformer"], *SHORT, f"model._target_={__name__}.Scaled"]
        return heldout.train(*job, f"trainer.accelerator={accelerator}", f"out={out}")

    with simulated_gpu():
        assert train("gpu", "correct")
    monkeypatch.setattr(Scaled, "scale", lambda self, hidden: torch.ones(hidden.shape[-1]))
    assert train("cpu", "unnoticed")
    with simulated_gpu(), pytest.raises(RuntimeError, match="on the same device"):
        train("gpu", "caught")


def test_a_batch_that_heldout_left_on_the_cpu_would_be_caught(train, monkeypatch):
    monkeypatch.setattr(
        heldout.TextDataModule, "transfer_batch_to_device", lambda self, batch, *_: batch
    )
    with simulated_gpu(), pytest.raises(RuntimeError, match="on the same device"):
        train(*ON_THE_GPU)


@pytest.mark.parametrize(
    ("kind", "mistake", "message"),
    [
        ("hopper", lambda x: x.numpy(), "to numpy"),
        ("hopper", lambda x: x + x.to("cuda:1"), "same device"),
        ("hopper", lambda x: torch.arange(3)[x.long()], "same device"),
        ("hopper", lambda x: x.normal_(generator=torch.Generator()), "generator"),
        ("hopper", lambda x: torch.nn.LSTM(2, 2).to(x.device).eval()(x), "training mode"),
        ("mps", lambda x: x.double(), "float64"),
    ],
)
def test_the_simulated_gpu_refuses_what_a_real_one_does(kind, mistake, message):
    with simulated_gpu(kind) as gpu, pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(2, 2, device=gpu.type))


def test_a_plain_module_gets_its_batches_on_the_gpu():
    data = heldout.TextDataModule(Path("short.txt"), batch_size=4, context=16)
    module = Bigram(data.tokenizer.size)
    with simulated_gpu() as gpu:
        options = {"max_steps": 2, "val_check_interval": 2, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="gpu", logger=False, **options)
        trainer.fit(module, data)
        found = trainer.callback_metrics["val_loss"].item()
    assert "embedding" in gpu.operations
    assert found == pytest.approx(module.loss_by_hand(data), abs=1e-5)
