"""Fine-tuning never takes a precision that ruins a model's gradients without saying so."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
from support import prose


@pytest.fixture
def large_logits(gpt2_folder):
    """A confident model with a large constant added to every logit, as pythia-70m has."""
    shutil.copytree(gpt2_folder, "shifted")
    weights = safetensors.torch.load_file("shifted/model.safetensors")
    weights["transformer.wte.weight"][:, 0] = 1
    weights["transformer.ln_f.bias"][0] = 100_000
    weights["transformer.ln_f.weight"] *= 5
    weights["transformer.ln_f.weight"][0] = 0
    safetensors.torch.save_file(weights, "shifted/model.safetensors", {"format": "pt"})
    return "shifted"


@pytest.mark.slow
def test_a_typed_precision_gets_a_warning_only_if_it_ruins_the_gradients(
    cli, gpt2_folder, large_logits
):
    Path("a.txt").write_text(prose(40))
    job = ["train", "data=custom", "data.path=a.txt", "trainer=cpu", "trainer.max_steps=2"]
    for model, precision, is_ruined in [
        (gpt2_folder, "bf16-mixed", False),
        (large_logits, "bf16-mixed", True),
        (large_logits, "32-true", False),
    ]:
        result = cli(
            *job, f"init_from=hf:{model}", f"trainer.precision={precision}", "sample_tokens=1"
        )
        assert result.code == 0, result.err
        assert result.err.count("trainer.precision=32-true") == is_ruined
