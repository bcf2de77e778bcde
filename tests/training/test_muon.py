import copy

import numpy as np
import pytest
import torch
from support import shaken

from heldout import Network, Transformer
from heldout.config import OptimizerSettings
from heldout.plan import optimizer_for
from heldout.training.batches import BatchOrder
from heldout.training.optimizers import MuonAdamW, add_orthogonalised


def steps_for(updates, dtype=torch.float32):
    parameters = [torch.zeros_like(each) for each in updates]
    add_orthogonalised(parameters, updates, -1.0, dtype)
    return parameters


@pytest.fixture
def matrices():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 24), (24, 8), (8, 16), (8, 24), (5, 40), (12, 8)]
    return [torch.randn(shape, generator=generator) * 1000 for shape in shapes]


def test_a_step_keeps_singular_vectors_and_evens_out_the_values(matrices):
    for matrix, step in zip(matrices, steps_for(matrices), strict=True):
        u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
        core = u.T @ step @ vt.T / max(1, len(matrix) / matrix.shape[1]) ** 0.5
        torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
        assert 0.6 < core.diag().min() <= core.diag().max() < 1.25


def test_a_gpus_padded_batch_gives_each_matrixs_own_step(matrices, monkeypatch):
    expected = [steps_for([each])[0] for each in matrices]
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    torch.testing.assert_close(steps_for(matrices), expected)


def test_a_step_in_bfloat16_is_close(matrices):
    for half, exact in zip(steps_for(matrices, torch.bfloat16), steps_for(matrices), strict=True):
        assert 1e-4 < (half - exact).abs().max() < 0.06


def test_adamw_equals_torchs():
    ours = shaken(Network(Transformer, 20, width=6, layers=1))
    theirs = copy.deepcopy(ours)
    settings = dict.fromkeys(["lr", "embedding_lr", "other_lr"], 0.01)
    settings |= {"kind": "adamw", "weight_decay": 0, "embedding_weight_decay": 0, "momentum": 0.9}
    optimizers = {
        ours: MuonAdamW(ours, OptimizerSettings.of(optimizer_for(settings, Transformer, 20))),
        theirs: torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.99), 1e-5, 0),
    }
    for network, optimizer in optimizers.items():
        for _ in range(3):
            for parameter in network.parameters():
                parameter.grad = parameter.detach().sin()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("recurrent", [False, True])
def test_an_epoch_takes_each_token_once(recurrent):
    order = BatchOrder(tokens=120, context=5, sequences_per_step=4, sequential=recurrent, seed=[0])
    first, second = order.starts(0), order.starts(1)
    assert sorted(((first[..., None] + np.arange(5)) % 120).ravel()) == list(range(120))
    assert (first != second).any()
    assert (np.diff(first, axis=0) == 5).all() == recurrent
