"""`Network` builds the command's net by default, and subclasses of the shipped nets."""

from functools import partial

import hydra
import pytest
import torch
from support import shaken

from heldout import LSTM, MLP, HeldoutError, Net, Network, Transformer
from heldout.models.neural import build_network
from heldout.support.importing import class_path

SIZES = {"width": 12, "layers": 2, "context": 16, "ngram_rows": 16}
TOKENS = torch.randint(20, (2, 9), generator=torch.Generator().manual_seed(1))


def subclasses(base):
    class Named(base):
        def __init__(self, vocab_size: int, extra: int = 1, **kwargs):
            super().__init__(vocab_size, **kwargs)

    class Starred(base):
        def __init__(self, *args, extra: int = 1, **kwargs):
            super().__init__(*args, **kwargs)

    class KeywordsOnly(base):
        def __init__(self, extra: int = 1, **kwargs):
            super().__init__(**kwargs)

    return [(base, each) for each in (Named, Starred, KeywordsOnly)]


def build(net, **arguments):
    torch.manual_seed(0)
    return shaken(Network(net, 20, **SIZES | arguments)).eval()


@pytest.mark.parametrize(("base", "subclass"), [*subclasses(Transformer), *subclasses(LSTM)])
def test_a_subclass_with_kwargs_is_the_same_net(base, subclass):
    network = build(subclass, extra=3)
    assert torch.equal(network(TOKENS), build(base)(TOKENS))
    assert network.arguments == SIZES | {"extra": 3}
    with pytest.raises(HeldoutError, match=r"model\.layer\b"):
        build(subclass, layer=1)
    with pytest.raises(HeldoutError, match=r"model\.layers"):
        build(subclass, layers="two")


class Deep(Transformer):
    def __init__(self, vocab_size: int, **kwargs):
        kwargs.setdefault("width", 24)
        super().__init__(vocab_size, layers=3, **kwargs)


def test_a_subclass_keeps_the_values_that_it_sets_itself():
    description = Network(Deep, 20).description() | {"class": class_path(Deep)}
    net = build_network(description, trust_code=True).net
    assert (net.width, len(net.blocks)) == (24, 3)
    with pytest.raises(HeldoutError, match="layers"):
        Network(Deep, 20, layers=1)


class Chunked(Transformer):
    """Overrides forward(tokens, state), and needs the KV cache that its base class returns."""

    def forward(self, tokens, state=None):
        parts = []
        for chunk in tokens.split(4, dim=1):
            hidden, state = super().forward(chunk, state)
            parts.append(-hidden)
        return torch.cat(parts, 1), state


@pytest.mark.parametrize("head", [{}, {"tied": True, "cutoffs": [5]}], ids=["full", "adaptive"])
@pytest.mark.parametrize("net", [Transformer, LSTM, Chunked])
def test_forward_gives_what_the_net_gives_token_by_token(net, head):
    network, state, expected = build(net, head=head | {"pointer": False}), None, []
    for token in TOKENS.split(1, dim=1):
        hidden, state = network.net(token, state)
        expected.append(network.head.distribution(hidden[:, 0]))
    log_probs = network(TOKENS)
    torch.testing.assert_close(log_probs, torch.stack(expected, 1), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(TOKENS.shape))


class Own(Net):
    def __init__(self, vocab_size: int, recurrent: bool = False):
        super().__init__()
        self.width, self.context, self.recurrent = 8, 16, recurrent
        self.embedding = torch.nn.Embedding(vocab_size, 8)


def test_the_defaults_are_those_of_the_commands_net():
    network = Network(Transformer, 256)
    # `heldout train` prints this number of parameters.
    assert sum(each.numel() for each in network.parameters()) == 2_602_722
    assert network.net.context == 256
    assert Network(LSTM, 3000).head.sizes == [512, 488, 1000, 1000]


def test_a_net_of_ones_own_gets_the_stock_head_unless_told_otherwise():
    assert Network(Own, 3000).head_settings == Network(Transformer, 3000).head_settings
    assert Network(Own, 3000, recurrent=True).head_settings == Network(LSTM, 3000).head_settings
    plain = Network(Own, 3000, {"cutoffs": [], "pointer": False}).head
    assert (plain.sizes, plain.pointer) == ([3000], None)


@pytest.mark.parametrize(
    "net",
    [
        "heldout.Transformer",
        {"_target_": "hydra.utils.get_class", "path": "heldout.Transformer"},
        {"_target_": "heldout.Transformer", "_partial_": True},
    ],
    ids=["path", "class", "partial"],
)
def test_hydra_instantiates_it(net):
    mlp = {"_target_": "heldout.MLP", "_partial_": True, "mlp_ratio": 2}
    config = {"net": net, "vocab_size": 20, "head": {"cutoffs": [5]}, "mlp": mlp, **SIZES}
    found = hydra.utils.instantiate({"_target_": "heldout.Network", **config}).description()
    expected = build(Transformer, head={"cutoffs": [5]}, mlp=partial(MLP, mlp_ratio=2))
    assert found == expected.description()
    assert type(found["head"]["cutoffs"]) is list
    assert found["arguments"]["mlp"] == {"_target_": class_path(MLP), "mlp_ratio": 2}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((Own(20),), "instance of Own"),
        ((torch.nn.Linear, 20), "heldout.Net"),
        ((torch.nn.Linear(2, 2), 20), "heldout.Net"),
        ((20, Transformer), "heldout.Net"),
        (("transformer", 20), "MODULE.CLASS"),
        ((Transformer,), "vocab_size"),
        ((Transformer, 20, 2), "model.head"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(arguments, named):
    with pytest.raises(HeldoutError, match=named):
        Network(*arguments)


def test_a_state_can_be_continued_more_than_once():
    net = build(Transformer).net
    state = net(TOKENS[:, :4])[1]
    net(TOKENS[:, :2], state)
    torch.testing.assert_close(net(TOKENS[:, 4:], state)[0], net(TOKENS)[0][:, 4:])


def test_a_net_trains_after_it_has_run_in_inference_mode():
    net = build(Transformer, width=42).net  # a width whose rotations no other test has cached
    with torch.inference_mode():
        net(TOKENS)
    net(TOKENS)[0].square().sum().backward()
    assert net.blocks[0].attention.query_key.weight.grad.any()
