"""What heldout accepts of a user's own net, what it refuses, and how it generates from one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import shaken, tokenizer_for
from torch import nn

from heldout import HeldoutError, Net, Network, Transformer
from heldout.models.neural import NeuralModel
from heldout.models.predictor import IncrementalPredictor
from heldout.support.errors import log

TOKENIZER = tokenizer_for("abcdefghij")


def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


def network_with(function, recurrent=False, **attributes):
    """A net whose forward is `function(embedded tokens, state)`."""

    class Own(Net):
        def __init__(self, vocab_size: int):
            super().__init__()
            self.width, self.context, self.recurrent = 8, 40, recurrent
            self.embedding = nn.Embedding(vocab_size, 8)
            for name, value in attributes.items():
                setattr(self, name, value)

        def forward(self, tokens, state=None):
            return function(self.embedding(tokens), state)

    return Network(Own, TOKENIZER.size)


def summing(x, state):
    sums = x.cumsum(1) + (state[0][:, None] if state else 0)
    return sums, (sums[:, -1],)


STATES = {
    "none": lambda x, state: (running_mean(x), None),
    "given back": lambda x, state: (running_mean(x), state),
    "placeholder": lambda x, state: (running_mean(x), ()),
    "wrong": lambda x, state: (running_mean(x) + (state or 0), 1),
    "right": summing,
}


@pytest.mark.parametrize("kind", STATES)
def test_generation_follows_the_scored_distribution_whatever_the_state(kind):
    lengths = []
    network = shaken(network_with(lambda x, s: lengths.append(x.shape[1]) or STATES[kind](x, s)))
    network.require_causal()
    tokens = torch.randint(TOKENIZER.size, (70,)).tolist()
    predictor = IncrementalPredictor(NeuralModel(network, TOKENIZER), window=40, stride=20)
    predictor.feed([tokens[:4]])
    predictor = predictor.select([0, 0])
    for end in range(5, 71):
        _, found = predictor.feed([tokens[end - 1 : end]] * 2)
        read = lengths[-1]
        start = 0 if end <= 40 else 20 if end <= 60 else 40
        expected = network(torch.tensor([tokens[start:end]]))[0, -1].detach()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert read == (1 if kind == "right" else 30)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x, r"\(hidden, state\)"),
        (lambda x, _: (x[..., :5], None), r"\[2, 32, 5\].*\[2, 32, 8\]"),
        (lambda x, _: (x[:, -1:], None), r"\[2, 1, 8\]"),
        (lambda x, _: (x.log(), None), "NaN"),
        (lambda x, _: (F.dropout(x), None), "self.training"),
        (lambda x, _: (x + torch.zeros(32, 8)[: x.shape[1]], None), "own_nets.py, line"),
        (lambda x, _: (x.flip(1), None), "future"),
        (lambda x, _: (x.cumsum(0).flip(0), None), "batch_first"),
        (lambda x, _: (x / x.shape[1], None), "shape of the batch"),
        (lambda x, _: (x + x[:, 36:].sum(1, keepdim=True), None), "future"),
    ],
)
def test_a_broken_forward_is_refused(function, message):
    with pytest.raises(HeldoutError, match=message):
        network_with(function).require_causal()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: (x, None), "tuple of tensors"),
        (lambda x, _: (x, x[:, -1]), "tuple of tensors"),
        (lambda x, _: (x, (x[:, -1][None],)), "batch first"),
        (lambda x, _: (x, (x,)), "fixed size"),
        (lambda x, _: summing(x, None), "in pieces"),
    ],
)
def test_a_recurrent_net_needs_a_working_state(function, message):
    network_with(summing, recurrent=True).require_causal()
    with pytest.raises(HeldoutError, match=message):
        network_with(function, recurrent=True).require_causal()


@pytest.mark.parametrize("name", ["width", "context", "embedding"])
def test_a_missing_attribute_is_named(name):
    with pytest.raises(HeldoutError, match=f"must set self.{name}"):
        network_with(summing, **{name: None})


class TokensOnly(Transformer):
    def forward(self, tokens):
        return super().forward(tokens)


class TwoInputs(nn.Identity):
    def forward(self, x, mask):
        return x


class Pooled(nn.Identity):
    def forward(self, x):
        return x[..., :1]


class Pair(nn.Identity):
    def forward(self, x):
        return x, x.mean()


class LossForEachToken(nn.Identity):
    def auxiliary_loss(self):
        return torch.zeros(2, 32)


@pytest.mark.parametrize(
    ("net", "part", "message"),
    [
        (TokensOnly, None, r"forward\(self, tokens, state=None\)"),
        (Transformer, TwoInputs, "TwoInputs"),
        (Transformer, nn.LazyLinear, "lazy layer"),
        (Transformer, Pooled, r"model\.mlp.*\[2, 32, 1\]"),
        (Transformer, Pair, r"model\.mlp"),
        (Transformer, LossForEachToken, "auxiliary_loss"),
    ],
)
def test_a_wrong_interface_is_named(net, part, message):
    with pytest.raises(HeldoutError, match=message):
        Network(net, 20, width=12, mlp=part).require_causal()


@pytest.mark.parametrize("detached", [False, True])
def test_an_auxiliary_loss_without_a_gradient_draws_a_warning(detached, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda message, *_: warnings.append(message))

    def auxiliary_loss(net):
        loss = net.embedding.weight.square().mean()
        return loss.item() if detached else loss

    network = network_with(summing)
    type(network.net).auxiliary_loss = auxiliary_loss
    network.require_causal()
    assert ["no gradient" in each for each in warnings] == [True] * detached
