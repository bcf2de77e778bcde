"""Tests that need a real CUDA GPU. tests/gpu/ has those that run on a simulated one."""

from pathlib import Path

import pytest
import torch
import torch._dynamo
from support import REHEARSAL, TINY, losses, metrics, prose

from heldout import LanguageModule
from heldout.models.neural import NeuralModel
from heldout.runs.folder import Run
from heldout.training.environment import hardware

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if REHEARSAL else "cuda"
only_on_a_gpu = pytest.mark.skipif(REHEARSAL, reason="the CPU has nothing like it")
GPU = [f"trainer.accelerator={DEVICE}", "out=run", "model.width=64", "model.dropout=0.1"]
GPU += ["trainer.precision=bf16-mixed"] * REHEARSAL
ADAPTIVE = ["tokenizer=word", "model.head.tied=true", "model.head.cutoffs=[4,12]"]
NETS = ["transformer", "lstm"]


@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize("options", [[], ["trainer.precision=16-mixed"], ADAPTIVE], ids=str)
def test_each_epoch_validates_on_the_gpu_and_the_cpu_agrees(train, cli, monkeypatch, kind, options):
    devices, log_probs = set(), NeuralModel.log_probs

    def spy(self, *arrays):
        devices.add(self.device.type)
        return log_probs(self, *arrays)

    monkeypatch.setattr(NeuralModel, "log_probs", spy)
    Path("short.txt").write_text(prose(300))
    train(
        *GPU, *options, "data.path=short.txt", "trainer.max_epochs=2", "batch_size=16", model=kind
    )
    assert devices == {DEVICE}
    assert [row["epoch"] for row in metrics("run")] == [1, 2]
    assert "16-mixed" in Run("run").record.training.precision
    best = min(loss for *_, loss in losses("run"))
    assert best < 2.2
    for device in (DEVICE, "cpu"):
        found = cli("eval", "run", "--json", "--device", device).json()["loss"]
        assert found == pytest.approx(best, abs=1e-5 if device == DEVICE else 1e-4)


@only_on_a_gpu
@pytest.mark.parametrize("kind", NETS)
def test_a_training_step_never_waits_for_the_gpu(train, monkeypatch, kind):
    watched = []

    def watch(self, batch, index):  # from step 3's start to step 10's, with all that lies between
        torch.cuda.set_sync_debug_mode("error" if 3 <= batch.step < 10 else "default")
        watched.append(torch.cuda.get_sync_debug_mode())

    monkeypatch.setattr(LanguageModule, "on_train_batch_start", watch)
    try:
        extras = ["trainer.gradient_clip_val=1", "optimizer.average=0.9", "logger=csv"]
        train(*GPU, *ADAPTIVE, *extras, model=kind)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert watched.count(2) == 7


@pytest.mark.parametrize(("kind", "mode"), [("transformer", "reduce-overhead"), ("lstm", "true")])
def test_a_compiled_model_saves_and_loads(train, cli, kind, mode):
    train(*GPU, *ADAPTIVE, f"compile={mode}", model=kind)
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(
        losses("run")[0][2], abs=1e-5
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_standard_net_is_compiled_by_default_once_that_pays(cli, text_file, monkeypatch, kind):
    monkeypatch.setattr(hardware, "COMPILE_SECONDS", 0)
    sizes = [e for e in TINY["transformer"][1:] if "_rows" not in e and "embedding_" not in e]
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    result = cli("train", "data=custom", f"data.path={text_file}", f"model={kind}", *sizes, *GPU)
    assert result.code == 0, result.err
    assert "without torch.compile" not in result.err
    assert (graphs["unique_graphs"] > 0) == (DEVICE == "cuda")
    found = cli("eval", "run", "--json", "--device", "cpu").json()["loss"]
    assert found == pytest.approx(losses("run")[0][2], abs=1e-4)


@only_on_a_gpu
@pytest.mark.parametrize(
    ("kind", "mode", "call"),
    [
        ("lstm", "false", "miopen_rnn_backward" if torch.version.hip else "_cudnn_rnn_backward"),
        ("transformer", "reduce-overhead", "cudaGraphLaunch"),
    ],
)
def test_cudnn_and_cuda_graphs_are_really_used(train, kind, mode, call):
    with torch.profiler.profile() as profile:
        train(*GPU, f"compile={mode}", model=kind)
    assert any(call in event.key for event in profile.key_averages())


@only_on_a_gpu
def test_running_out_of_memory_is_explained(train):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        2e8 / torch.cuda.get_device_properties(0).total_memory
    )
    try:
        result = train(*GPU, "model.width=512", "batch_size=4096", ok=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.refused("ran out of memory", "accumulate_grad_batches")
