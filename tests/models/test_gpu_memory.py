"""Scoring keeps no KV cache, and survives running out of memory."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import prose, tokenizer_for

from heldout import LSTM, Network, Transformer
from heldout.models import devices
from heldout.models.neural import NeuralModel
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

TOKENIZER = tokenizer_for(prose(50))
SIZES = {"context": 64, "ngram_rows": 16, "word_rows": 16}
CUDA_ERROR = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
MPS_ERROR = RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")


@pytest.fixture
def limit_rows():
    """Makes both nets fail on more than so many rows in scoring. Returns the rows they got."""

    def limit(most, error=CUDA_ERROR):
        seen = []

        def check(module, arguments):
            if isinstance(module, Transformer | LSTM) and is_scoring():
                seen.append(len(arguments[0]))
                if seen[-1] > most:
                    raise type(error)(*error.args)

        hooks.append(torch.nn.modules.module.register_module_forward_pre_hook(check))
        return seen

    def is_scoring():  # only `exact_float32` sets this
        return torch.backends.cudnn.rnn.fp32_precision == "ieee"

    hooks = []
    yield limit
    for hook in hooks:
        hook.remove()


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


def test_the_peak_memory_does_not_grow_with_depth():
    ids, peaks = np.zeros((32, 64), np.int64), []
    for layers in (2, 6):
        model = NeuralModel(Network(Transformer, TOKENIZER.size, layers=layers, **SIZES), TOKENIZER)
        peaks.append(peak_bytes(lambda model=model: model.log_probs(ids, ids, ids == 0)))
    assert peaks[1] < 1.02 * peaks[0]


@pytest.mark.parametrize(("kind", "error"), [("lstm", MPS_ERROR), ("mixture", CUDA_ERROR)])
def test_running_out_changes_no_score(trained, mixed, limit_rows, kind, error):
    model, text = load_model(mixed if kind == "mixture" else trained[kind], "cpu"), prose(30)
    expected = score_text(model, text, window=16).log_probs
    seen = limit_rows(5, error)
    np.testing.assert_allclose(score_text(model, text, window=16).log_probs, expected, atol=1e-5)
    assert max(seen) > 5
    seen.clear()
    score_text(model, text, window=16)
    assert 2 < max(seen) <= 5, "a later batch starts at the size that worked"


def test_a_failed_attempt_is_freed_before_the_next():
    tensors = []

    def log_probs(inputs, targets, scored):
        assert all(each() is None for each in tensors)
        activations = torch.zeros(1)
        tensors.append(weakref.ref(activations))
        if len(inputs) > 1:
            raise torch.OutOfMemoryError
        return inputs[scored]

    ids = np.arange(12).reshape(4, 3)
    result = devices.BatchSplitter().score(log_probs, ids, ids, ids % 2 == 0)
    assert result.tolist() == [0, 2, 4, 6, 8, 10]


def test_other_errors_are_not_retried(trained, limit_rows):
    seen = limit_rows(1, RuntimeError("shapes cannot be multiplied"))
    with pytest.raises(RuntimeError, match="shapes"):
        score_text(load_model(trained["transformer"], "cpu"), prose(5))
    assert len(seen) == 1


def test_validation_survives_running_out(train, limit_rows):
    train("out=whole")
    seen = limit_rows(100)
    train("out=split")
    assert max(seen) > 100
    whole, split = (Run(each).scores("validation").log_probs for each in ("whole", "split"))
    np.testing.assert_allclose(split, whole, atol=1e-5)


def test_a_window_that_does_not_fit_gets_advice_that_applies(train, cli, trained, limit_rows):
    limit_rows(0)
    result = train("out=run", ok=False)
    assert result.refused("model.context", "trainer=cpu")
    assert "batch_size" not in result.err
    assert cli("eval", trained["transformer"]).refused("--device cpu", "--window")


def test_running_out_where_no_batch_can_be_split_is_an_error(cli, trained, limit_rows):
    limit_rows(0)
    Path("a.txt").write_text(prose(10))
    assert cli("generate", trained["lstm"]).refused("--device cpu")
    assert cli("eval", trained["lstm"], "--text", "a.txt", "--adapt").refused("--device cpu")


def test_running_out_of_host_memory_is_an_error(cli, trained, limit_rows):
    limit_rows(0, MemoryError())
    assert cli("eval", trained["lstm"]).refused("memory")


def test_weights_that_do_not_fit_are_an_error(cli, trained, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.nn.Module, "to", out_of_memory)
    assert cli("eval", trained["lstm"]).refused("--device cpu")
