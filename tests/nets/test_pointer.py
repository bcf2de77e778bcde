"""The head's pointer, against a loop that follows its definition."""

import math

import numpy as np
import pytest
import torch
from support import shaken, tokenizer_for
from torch.utils._python_dispatch import TorchDispatchMode

from heldout import LSTM, HeldoutError, Network, Transformer
from heldout.models.neural import NeuralModel
from heldout.nets.pointer import Pointer
from heldout.nets.tensors import SCORES_AT_ONCE

TOKENIZER = tokenizer_for(" ".join(f"w{index}" for index in range(18)), "word")
TOKENS = torch.randint(TOKENIZER.size, (2, 12), generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=["full", "adaptive", "ranked", "chunked"])
def network(request, monkeypatch):
    if request.param == "chunked":  # two positions at a time
        monkeypatch.setattr("heldout.nets.tensors.SCORES_AT_ONCE", 96)
    head = {"pointer": True, "tied": True, "cutoffs": [] if request.param == "full" else [5, 11]}
    network = Network(Transformer, TOKENIZER.size, head, width=8, heads=2, context=12, ngram_rows=0)
    if request.param == "ranked":
        network.head.init_from_unigram_counts(torch.arange(TOKENIZER.size) * 7 % 11, False)
    network.head.pointer.sentinel_bias.data.fill_(2.0)  # so that copying has a large share
    return shaken(network).eval().requires_grad_(False)


def by_definition(network, row):
    pointer, hidden = network.head.pointer, network.hidden_states(row[None])[0]
    result = network.head.distribution(hidden).exp()
    for now in range(len(row)):
        query = pointer.query @ hidden[now] * 8 / network.net.width
        sentinel = math.exp(query @ pointer.sentinel + pointer.sentinel_bias[0])
        result[now] *= sentinel
        for position in range(1, now + 1):
            nearness = (now - position + 10) ** -pointer.recency.item()
            result[now, row[position]] += math.exp(query @ hidden[position - 1]) * nearness
    return result / result.sum(-1, keepdim=True)


def test_the_distribution_is_the_defined_one_and_sums_to_one(network):
    probs = network(TOKENS).exp()
    torch.testing.assert_close(probs, torch.stack([by_definition(network, row) for row in TOKENS]))
    torch.testing.assert_close(probs.sum(-1), torch.ones(TOKENS.shape))
    softmax_alone = network.head.distribution(network.hidden_states(TOKENS)[0]).exp()
    assert (probs[0] - softmax_alone).abs().max() > 0.1


def test_it_never_sees_a_later_token(network):
    whole = network(TOKENS)
    for length in range(1, TOKENS.shape[1]):
        torch.testing.assert_close(network(TOKENS[:, :length]), whole[:, :length])


def test_scoring_and_generation_give_that_distribution_and_the_same_features(network, monkeypatch):
    monkeypatch.setattr("heldout.models.neural._LOGITS_AT_ONCE", 800)  # a few rows at a time
    model, ids = NeuralModel(network, TOKENIZER), TOKENS.numpy()
    scored = np.arange(11) >= np.array([[3], [0]])
    found = model.log_probs_and_features(ids[:, :-1], ids[:, 1:], scored)
    expected = network(TOKENS[:, :-1]).gather(2, TOKENS[:, 1:, None])[..., 0].numpy()
    np.testing.assert_allclose(found[:, 0], expected[scored], atol=1e-5)

    state, read = None, 0
    for end in (4, 5, 6, 9):
        log_probs, state = model.next_log_probs(ids[:1, read:end], state)
        generated = [log_probs[0, ids[0, end]], *model.next_features(log_probs, state)[0]]
        np.testing.assert_allclose(generated, found[end - 4], atol=1e-5)
        read = end


def test_a_target_that_is_not_in_the_window_leaves_the_gradient_finite(network):
    tokens = torch.arange(12)[None]
    hidden = network.requires_grad_().hidden_states(tokens)
    network.head(hidden[0], tokens[0] + 1, network.copying(hidden, tokens)).sum().backward()
    assert all(each.grad.isfinite().all() for each in network.parameters())


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("half", [False, True])
def test_a_long_window_never_holds_the_square_of_its_length(monkeypatch, half):
    network = shaken(Network(Transformer, 9, width=4, heads=1, layers=1, ngram_rows=0, word_rows=0))
    tokens = torch.randint(9, (2, 257), generator=torch.Generator().manual_seed(0))

    def step():
        kept = {}  # the bytes that wait for the backward pass

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with LargestTensor() as largest:
            hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
            with hooks, torch.autocast("cpu", enabled=half):
                hidden = network.hidden_states(tokens[:, :-1])
                copying = network.copying(hidden, tokens[:, :-1])
                loss = network.head(hidden.flatten(0, 1), tokens[:, 1:].flatten(), copying).mean()
            gradients = torch.autograd.grad(loss, list(network.parameters()))
        return (loss, gradients), largest.size, sum(kept.values())

    whole, largest, kept = step()
    assert (largest, kept > 8 * 256**2) == (2 * 256**2, True)
    for module in "tensors", "layers":
        monkeypatch.setattr(f"heldout.nets.{module}.SCORES_AT_ONCE", 256**2)
    chunked, largest, kept = step()
    assert (largest, kept < 4 * 256**2) == (256**2 // 2, True)  # the two features of distances
    torch.testing.assert_close(chunked, whole, atol=2e-2 if half else 1e-6, rtol=1e-4)


def test_the_estimate_of_memory_counts_what_grows_with_the_square_of_the_window():
    def values(time, pointer=False, **arguments):
        network = Network(Transformer, 9, {"pointer": pointer}, ngram_rows=0, **arguments)
        return network.activations(8, time, on_cpu=True)

    assert values(256, pointer=True) - values(256) == 8 * 256**2
    assert values(1 << 16, pointer=True) - values(1 << 16) == SCORES_AT_ONCE
    assert values(4096, attention_dropout=0.1) - values(4096) == 2 * 3 * 8 * 4096**2


def test_a_recurrent_net_has_no_pointer():
    assert Network(LSTM, 9, {"pointer": "auto"}).description()["head"]["pointer"] is False
    assert Network(Transformer, 9, {"pointer": "auto"}).description()["head"]["pointer"] is True
    with pytest.raises(HeldoutError, match="LSTM is recurrent"):
        Network(LSTM, 9, {"pointer": True})


def test_a_pointer_runs_in_half_precision_without_autocast():
    pointer = Pointer(8).to(torch.bfloat16)
    copying = pointer(torch.randn(2, 5, 8).bfloat16(), torch.arange(10).view(2, 5))
    torch.testing.assert_close(copying.weights.sum(-1), torch.ones(2, 5))
