"""What a GPU's speed and memory depend on, as far as a CPU can show it."""

import warnings
from functools import partial

import pytest
import torch
from support import shaken, weight_gap

from heldout import LSTM, Network, Transformer
from heldout.config import OptimizerSettings
from heldout.nets import head
from heldout.plan import optimizer_for
from heldout.training.loss import loss_function

HEAD = {"cutoffs": [8, 20], "tied": True}
PENALTIES = {"activation_penalty": 0.1, "temporal_penalty": 0.1}
SETTINGS = OptimizerSettings.of(optimizer_for(PENALTIES, Transformer, 40))


def gradients(network, compile, tokens):
    network.zero_grad()
    torch.manual_seed(0)
    loss, penalty, _ = loss_function(network, compile)(network, SETTINGS, tokens, None)
    (loss + penalty).backward()
    return [loss.detach(), *(p.grad for p in network.parameters())]


@pytest.fixture
def tokens():
    return torch.randint(40, (3, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def graphs(monkeypatch):
    """Those that torch.compile traces. It must trace each function whole."""

    def backend(graph, inputs):
        found.append(graph)
        return graph

    found = []
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=backend))
    return found


@pytest.mark.parametrize("logits_at_once", [1 << 27, 400])
def test_the_transformers_loss_is_one_graph_of_real_numbers(
    graphs, tokens, monkeypatch, logits_at_once
):
    sizes = {"width": 12, "context": 8, "dropout": 0.1, "embedding_dropout": 0.1}
    network = shaken(Network(Transformer, 40, HEAD, **sizes, attention_dropout=0.1))
    expected = gradients(network, False, tokens)
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", logits_at_once)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch.testing.assert_close(gradients(network, True, tokens), expected)
        for only in 0, 10, 30:  # each cluster is empty once, and holds all targets once
            gradients(network, True, torch.full_like(tokens, only))
    [graph] = graphs
    assert "complex" not in graph.code


def test_cuda_graphs_get_one_shape(graphs, tokens, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, dynamic=False))
    network = shaken(Network(LSTM, 40, HEAD, width=12, hidden=8))
    for batch in tokens, torch.full_like(tokens, 30):
        found = gradients(network, "reduce-overhead", batch)
        torch.testing.assert_close(found, gradients(network, False, batch))
    [graph] = graphs
    assert "Sym" not in graph.print_readable(print_output=False)


def test_the_lstm_stays_out_of_the_graph(graphs, tokens):
    network = shaken(Network(LSTM, 40, HEAD, width=12, hidden=8))
    torch.testing.assert_close(gradients(network, True, tokens), gradients(network, False, tokens))
    [graph] = graphs
    assert "cross_entropy" in graph.code
    assert "lstm" not in graph.code


@pytest.mark.parametrize("cutoffs", [[], [100, 400]])
def test_a_large_vocabularys_logits_are_never_all_kept(monkeypatch, cutoffs):
    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            found = network.head(hidden, targets)
        return sum(t.numel() for t in kept), [found, *torch.autograd.grad(found.sum(), inputs)]

    network = shaken(Network(LSTM, 1000, {"cutoffs": cutoffs}, width=4, hidden=4))
    hidden, targets = torch.randn(200, 4, requires_grad=True), torch.randint(1000, (200,))
    inputs = [hidden, *network.head.parameters()]
    whole, expected = run()
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 10_000)
    chunked, found = run()
    assert chunked < 30_000 < 80_000 < whole
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_machine_with_no_compiler_is_told_what_to_do(train, monkeypatch):
    def no_compiler(*_):
        raise OSError("no working C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    assert train("compile=true", ok=False).refused("compile=false", "no working C++ compiler")


@pytest.mark.slow
def test_attention_dropout_is_a_setting_of_its_own(train):
    train("out=without")
    train("out=with", "model.attention_dropout=0.3")
    assert weight_gap("with", "without") > 0
