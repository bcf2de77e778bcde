"""What every net in configs/model must do. A new YAML file there is tested with no change here."""

import pytest
import safetensors.torch
import torch
import yaml
from support import ROOT, shaken, tokenizer_for

from heldout import HeldoutError, Net, Network, Transformer
from heldout.config import OptimizerSettings
from heldout.models.neural import NeuralModel, build_network
from heldout.plan import optimizer_for
from heldout.training.optimizers import MuonAdamW

TOKENIZER = tokenizer_for(" ".join(f"w{index}" for index in range(38)), "word")
CONFIGS = {p.stem: yaml.safe_load(p.read_text()) for p in sorted(ROOT.glob("configs/model/*.yaml"))}
NETS = sorted(CONFIGS.keys() - {"ngram", "mixture"})
HEADS = {"default": {}, "adaptive": {"tied": True, "cutoffs": [5, 20, 99]}}
SIZES = {"width": 24, "context": 16, "ngram_rows": 64}


@pytest.fixture(
    params=[
        *((name, "default") for name in NETS),
        ("transformer", "adaptive"),
        ("lstm", "adaptive"),
    ],
    ids=str,
)
def network(request):
    """GPT-2's default head is a tied full softmax."""
    name, kind = request.param
    torch.manual_seed(0)
    sizes = {key: value for key, value in (SIZES | {"hidden": 48}).items() if key in CONFIGS[name]}
    return Network(CONFIGS[name]["_target_"], TOKENIZER.size, HEADS[kind], **sizes).eval()


@pytest.fixture
def tokens():
    return torch.randint(TOKENIZER.size, (2, 13), generator=torch.Generator().manual_seed(1))


def test_causal(network, tokens):
    net, changed = shaken(network, 0.05).net, tokens.clone()
    changed[:, 7:] = (changed[:, 7:] + 1) % TOKENIZER.size
    before, after = net(tokens)[0], net(changed)[0]
    torch.testing.assert_close(before[:, :7], after[:, :7])
    assert not torch.allclose(before[:, 7], after[:, 7])
    network.require_causal()


def test_a_state_continues_the_text(network, tokens):
    net, state, parts = shaken(network, 0.05).net, None, []
    for part in tokens.split([5, 1, 4, 3], dim=1):
        hidden, state = net(part, state)
        parts.append(hidden)
    torch.testing.assert_close(torch.cat(parts, 1), net(tokens)[0], atol=1e-4, rtol=1e-4)


def test_normalised(network, tokens):
    hidden = shaken(network, 0.05).net(tokens)[0][0, -1:].expand(TOKENIZER.size, -1)
    one_by_one = network.head(hidden, torch.arange(TOKENIZER.size))
    assert one_by_one.exp().sum().item() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(one_by_one, network.head.distribution(hidden)[0])


def test_saves_and_loads(network, tokens):
    description = NeuralModel(shaken(network, 0.05), TOKENIZER).description()
    weights = safetensors.torch.load(safetensors.torch.save(network.weights()))
    assert ("head.weight" in weights) != network.head_settings.tied
    loaded = build_network(description, trust_code=True).eval()
    loaded.load_weights(weights)
    NeuralModel(loaded, TOKENIZER)  # which tells the pointer what it must not copy
    assert torch.equal(loaded(tokens), network(tokens))


@pytest.mark.parametrize("other", [{"width": 12}, {"layers": 1}, {"layers": 3}])
def test_weights_of_other_sizes_are_refused(other):
    weights = Network(Transformer, 9, **SIZES | other).weights()
    with pytest.raises(HeldoutError):
        Network(Transformer, 9, **SIZES).load_weights(weights)


def test_overfits_one_batch(network, tokens):
    settings = optimizer_for({}, type(network.net), TOKENIZER.size)
    optimizer = MuonAdamW(network, OptimizerSettings.of(settings))
    for _ in range(50):
        optimizer.zero_grad()
        loss = -network(tokens[:, :-1]).gather(-1, tokens[:, 1:, None]).mean()
        loss.backward()
        optimizer.step()
    assert loss.item() < 0.1
    assert all(p.grad is not None for p in network.parameters()), "DDP needs every gradient"


class Peeking(Net):
    """Leaks the next token through a projection that starts at zero."""

    def __init__(self, vocab_size: int):
        super().__init__()
        self.width, self.context = 8, 16
        self.embedding = torch.nn.Embedding(vocab_size, 8)
        self.leak = torch.nn.Parameter(torch.zeros(8))

    def forward(self, tokens, state=None):
        x = self.embedding(tokens)
        return x + self.leak * x.roll(-1, 1), None


def test_the_probe_finds_a_leak_that_initialisation_hides(monkeypatch):
    with pytest.raises(HeldoutError, match="sees the future"):
        Network(Peeking, 40).require_causal()
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda q, k, v, *_, **__: attend(q, k, v),
    )
    with pytest.raises(HeldoutError, match="sees the future"):
        Network(Transformer, 40).require_causal()
