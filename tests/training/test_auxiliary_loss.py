"""An auxiliary loss trains the net, and is no part of any loss or perplexity that is reported."""

import pytest
import torch
from support import losses, prose, weight_gap
from torch import nn

from heldout import MLP, Network, Transformer
from heldout.config import OptimizerSettings
from heldout.plan import optimizer_for
from heldout.runs.folder import Run
from heldout.training.loss import loss_function

SGD = ["optimizer=sgd", "scheduler=constant", "budget.steps=2", "model.layers=2"]


class Penalised(MLP):
    """Keeps its loss only in training, so that it still holds a graph when the net is copied."""

    def __init__(self, width: int, weight: float = 1.0, constant: float = 0.0, **settings):
        super().__init__(width, **settings)
        self.weight, self.constant = weight, constant

    def forward(self, x):
        output = super().forward(x)
        if self.training:
            self.loss = self.weight * output.square().mean() + self.constant
        return output

    def auxiliary_loss(self):
        return self.loss


class Nested(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.inner = Penalised(width, mlp_ratio=1)

    def forward(self, x):
        return self.inner(x)

    def auxiliary_loss(self):
        return 2 * self.inner.auxiliary_loss()


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "prose.txt").write_text(prose(60))
    return path


def penalised(**settings):
    section = {"_target_": f"{__name__}.Penalised"} | settings
    return [f"+model.mlp.{key}={value}" for key, value in section.items()]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_blocks_loss_counts_once(compiled):
    network, outputs = Network(Transformer, 20, width=12, mlp=Nested), []
    settings = OptimizerSettings.of(optimizer_for({}, Transformer, 20))
    arguments = network, settings, torch.randint(20, (2, 9)), None
    function = loss_function(network, compile=False)
    if compiled:
        function = torch.compile(function, backend="eager", fullgraph=True)
    penalty = function(*arguments)[1]
    for block in network.net.blocks:
        block.mlp.register_forward_hook(lambda *each: outputs.append(each[2]))
    network(arguments[2][:, :-1])
    torch.testing.assert_close(penalty, sum(2 * each.square().mean() for each in outputs))


@pytest.mark.slow
def test_it_is_never_reported_and_is_the_same_under_accumulation(train):
    train(*SGD, "out=plain")
    train(*SGD, *penalised(weight=0, constant=100), "out=constant")
    assert losses("constant") == losses("plain")
    assert Run("constant").summary() == Run("plain").summary()

    train(*SGD, *penalised(weight=10), "out=whole")
    halves = ["batch_size=3", "trainer.accumulate_grad_batches=2"]
    train(*SGD, *penalised(weight=10), *halves, "out=halves")
    assert weight_gap("whole", "halves") < 1e-6
    assert weight_gap("whole", "constant") > 1e-3
