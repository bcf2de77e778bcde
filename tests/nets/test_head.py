"""The output layer in training, where it pads rows and the vocabulary, against `distribution`."""

import pytest
import torch
from support import shaken

from heldout.nets import head
from heldout.nets.tensors import on_host, to_device


def make_head(cutoffs, transform=None, size=43):
    torch.manual_seed(0)
    settings = head.HeadSettings(cutoffs=cutoffs, pointer=False)
    return shaken(head.Head(torch.nn.Embedding(size, 8), 8, settings, transform))


def soft_cap(logits):
    return torch.tanh(logits)


@pytest.mark.parametrize("transform", [None, soft_cap])
@pytest.mark.parametrize("cutoffs", [[], [5, 20, 42]])
@pytest.mark.parametrize("is_half", [False, True])
def test_padding_takes_no_probability_and_no_gradient(cutoffs, transform, is_half):
    layer = make_head(cutoffs, transform)
    hidden, targets = torch.randn(60, 8), torch.randint(42, (60,))  # the last cluster stays empty
    expected = layer.distribution(hidden)[range(60), targets]
    with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
        found = layer(hidden, targets)
        every_token = layer(hidden[:1].expand(43, -1), torch.arange(43))
    assert every_token.exp().sum().item() == pytest.approx(1, abs=0.01 if is_half else 1e-5)
    torch.testing.assert_close(found, expected, atol=0.06 if is_half else 1e-5, rtol=0)
    ours, exact = (torch.autograd.grad(x.mean(), [*layer.parameters()]) for x in (found, expected))
    torch.testing.assert_close(ours, exact, atol=3e-3 if is_half else 1e-6, rtol=0)


def test_clusters_meet_few_shapes(monkeypatch):
    layer, rows, log_probs = make_head([5, 20, 42]), set(), head._log_probs
    monkeypatch.setattr(head, "_log_probs", lambda x, ids: rows.add(len(x)) or log_probs(x, ids))
    for targets in torch.randint(42, (10, 60)):
        layer(torch.randn(60, 8), targets)
    assert rows == {16, 32, 48, 60}


def test_loaded_ranks_replace_those_that_the_host_knew():
    layer, other = make_head([5, 20]), make_head([5, 20])
    layer.init_from_unigram_counts(torch.arange(43), are_ranked=False)
    other.init_from_unigram_counts(torch.arange(43) * 7 % 43, are_ranked=False)
    hidden, targets = torch.randn(43, 8), torch.arange(43)
    layer(hidden, targets)
    layer.load_state_dict(other.state_dict())
    torch.testing.assert_close(layer(hidden, targets), other.distribution(hidden).diagonal())


def test_logits_give_the_distribution_and_keep_their_scale():
    layer, hidden = make_head([5, 20]), torch.randn(4, 8)
    before = layer.logits(hidden)
    torch.testing.assert_close(before.log_softmax(-1), layer.distribution(hidden))
    with torch.no_grad():
        layer.bias[:5] += 3
        layer.gate_bias += 3
    torch.testing.assert_close(layer.logits(hidden), before + 3)


def test_the_hosts_copy_serves_only_while_the_tokens_are_unchanged():
    tokens = torch.arange(6).view(2, 3)
    sent = to_device(tokens, "meta")
    assert on_host(sent) is tokens
    sent[0, 0] = 5
    for changed in sent, to_device(tokens, "meta") + 1:
        with pytest.raises(NotImplementedError):  # a meta tensor has no values to read back
            on_host(changed)
