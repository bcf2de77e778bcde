"""Fine-tuning never takes a precision that ruins a model's gradients without saying so."""

from pathlib import Path

import pytest
from support import prose


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "warnings"), [("bf16-mixed", 1), ("32-true", 0)])
def test_only_half_precision_gets_a_warning(cli, gpt2_folder, precision, warnings):
    Path("a.txt").write_text(prose(40))
    job = ["train", "data=custom", "data.path=a.txt", "trainer=cpu", "trainer.max_steps=2"]
    job += [f"init_from=hf:{gpt2_folder}", f"trainer.precision={precision}", "sample_tokens=1"]
    result = cli(*job)
    assert (result.code, result.err.count("trainer.precision=32-true")) == (0, warnings)
