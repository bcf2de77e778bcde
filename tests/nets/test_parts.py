"""`model.mlp`, `model.attention` and `model.block` replace their part, and nothing else."""

import inspect
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from support import losses, shaken
from torch import nn

from heldout import (
    GPT2,
    MLP,
    Attention,
    Block,
    HeldoutError,
    Llama,
    Network,
    RotaryEmbedding,
    Transformer,
)
from heldout.nets.parts import settings_that_miss_a_part
from heldout.runs.folder import Run
from heldout.training.optimizers import parameter_groups

SIZES = {"width": 12, "heads": 2, "layers": 2, "context": 16, "ngram_rows": 16}
TOKENS = torch.randint(20, (2, 9), generator=torch.Generator().manual_seed(1))


class Wide(nn.Module):
    def __init__(self, dim: int, hidden: int = 100, dropout: float = 0.5):
        super().__init__()
        self.up, self.down = nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class RunningMean(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.out = nn.Linear(width, width)

    def forward(self, x):
        return self.out(x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None])


class Unmasked(Attention):
    def attend(self, queries, keys, values):
        return F.scaled_dot_product_attention(queries, keys, values)


class LateSummary(nn.Module):
    """From the second chunk of 32 on, it adds the mean of a position's own chunk by mistake."""

    def __init__(self, width: int):
        super().__init__()

    def forward(self, x):
        first, *later = x.split(32, dim=1)
        return torch.cat([first, *(each + each.mean(1, keepdim=True) for each in later)], 1)


class Told(nn.Module):
    def __init__(self, width, heads, layer_index, mlp_ratio=7, **settings):
        super().__init__()
        self.got = width, heads, layer_index, mlp_ratio, settings


class Forgetful(MLP):
    def __init__(self, width):
        super().__init__(width)


class SameAttention(Attention):
    pass


class SameMLP(MLP):
    def __init__(self, width, **settings):
        super().__init__(width, **settings)


class SwiGLU(nn.Module):
    def __init__(self, width, starts_at_zero=False):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 32, False), nn.Linear(width, 32, False)
        self.down = nn.Linear(32, width, False)
        if starts_at_zero:
            nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PreNorm(nn.Module):
    def __init__(self, attention: nn.Module, mlp: nn.Module, attention_norm, mlp_norm):
        super().__init__()
        self.attention_norm, self.mlp_norm = attention_norm, mlp_norm
        self.attention, self.mlp = attention, mlp

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class PostNorm(Block):
    def forward(self, x):
        x = self.attention_norm(x + self.attention(x))
        return self.mlp_norm(x + self.mlp(x))


class Halved(Block):
    def __init__(self, width, **settings):
        super().__init__(width, **settings)
        self.extra = nn.Linear(width, width)
        self.mlp.up.weight.data /= 2


def part(cls, **settings):
    return {"_target_": f"{__name__}.{cls.__name__}", **settings}


def build(seed=0, **arguments):
    torch.manual_seed(seed)
    return Network(Transformer, 20, **SIZES | arguments)


def in_training(net, **arguments):
    """Return the log-probabilities with dropout, whose masks are the same for the same calls."""
    torch.manual_seed(0)
    sizes = {key: value for key, value in SIZES.items() if key != "ngram_rows"}
    network = shaken(Network(net, 20, **sizes, dropout=0.3, **arguments))
    network.require_causal()
    return network(TOKENS)


@pytest.mark.parametrize("net", [Transformer, Llama, GPT2])
def test_parts_that_change_nothing_give_the_stock_result(net):
    switches = {} if net is Transformer else {"kv_heads": 1, "qk_norm": True}
    same = {"attention": SameAttention, "mlp": SameMLP, "block": PreNorm}
    assert torch.equal(in_training(net, **switches, **same), in_training(net, **switches))


class ListingAttention(Attention):
    def __init__(self, width, heads, attention_dropout):
        super().__init__(width, heads, attention_dropout)


class ListingMLP(MLP):
    def __init__(self, width, mlp_ratio):
        super().__init__(width, mlp_ratio)


class Swallowing(Attention):
    def __init__(self, width, heads, attention_dropout, **unused):
        super().__init__(width, heads, attention_dropout)


class ListingBlock(Block):
    def __init__(self, width, attention, mlp, attention_norm, mlp_norm):
        super().__init__(width, attention, mlp, attention_norm, mlp_norm)


class Ungated(MLP):
    def __init__(self, width, mlp_ratio):
        super().__init__(width, mlp_ratio, gated=False)


@pytest.mark.parametrize("net", [Llama, GPT2])
@pytest.mark.parametrize("attention", [ListingAttention, Swallowing])
def test_a_subclass_gets_the_switches_that_it_does_not_pass_on(net, attention):
    switches = {"kv_heads": 1, "qk_norm": True, "post_norm": True}
    own = in_training(net, **switches, attention=attention, mlp=ListingMLP, block=ListingBlock)
    assert torch.equal(own, in_training(net, **switches))


def test_a_switch_that_a_subclass_sets_itself_holds():
    assert not hasattr(Llama(10, mlp=Ungated).blocks[0].mlp, "gate")


class Narrow(Transformer):
    def __init__(
        self, vocab_size, layers=1, width=8, heads=3, context=16, ngram_rows=0, word_rows=0
    ):
        super().__init__(
            vocab_size, layers, width, heads, 3, context, ngram_rows, word_rows=word_rows
        )


def test_a_subclass_of_a_net_need_not_list_a_setting_that_has_its_default(train):
    job = f"model._target_={__name__}.Narrow", "model.heads=auto", "++trainer.fast_dev_run=true"
    train(*job)
    assert train(*job, "model.token_shift=false", ok=False).refused("token_shift")


def test_a_block_of_ones_own_gives_what_the_switch_does():
    assert torch.equal(in_training(Llama, block=PostNorm), in_training(Llama, post_norm=True))


def test_a_part_starts_as_the_nets_own_layers_do_unless_it_says_otherwise():
    assert torch.equal(in_training(Llama, mlp=SwiGLU), in_training(Llama))
    mlp = Network(GPT2, 20, mlp=part(SwiGLU, starts_at_zero=True)).net.blocks[0].mlp
    assert mlp.up.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert not mlp.down.weight.any()
    assert nn.Linear(4, 100).weight.std() > 0.1  # torch's own initialisation is back


def test_a_block_gets_the_baselines_weights_and_may_change_them():
    baseline, changed = build().weights(), build(block=Halved).weights()
    for name, weight in baseline.items():
        assert torch.equal(changed[name], weight / 2 if "mlp.up" in name else weight)


def test_without_token_shift_an_mlp_sees_only_its_own_position():
    for token_shift in True, False:
        network = build(attention=Wide, ngram_rows=0, word_rows=0, token_shift=token_shift)
        net = shaken(network).net
        alone, after_others = net(TOKENS[:, -1:])[0], net(TOKENS)[0][:, -1:]
        assert torch.allclose(alone, after_others, atol=1e-4) != token_shift


@pytest.mark.slow
def test_the_stock_parts_and_a_copy_of_their_file_train_bit_for_bit_the_same(train, cli):
    job = ["model.layers=2", "model.mlp_ratio=2", "model.attention_dropout=0.1", "budget.steps=4"]
    train(*job, "out=default")
    stock = ["+model.mlp._target_=heldout.MLP", "+model.attention._target_=heldout.Attention"]
    train(*job, *stock, "out=named")
    assert losses("named") == losses("default")
    assert cli("generate", "named", "--tokens", "3").code == 0  # with no --trust-code
    shutil.copy(inspect.getfile(Transformer), "copied_net.py")
    train(*job, "model._target_=copied_net.Transformer", "out=copied")
    del sys.modules["copied_net"]
    assert losses("copied") == losses("default")


@pytest.mark.parametrize("key", ["mlp", "attention"])
def test_all_other_weights_start_as_in_the_baseline(key):
    baseline, changed = build().weights(), build(**{key: part(Wide)}).weights()
    kept = {name for name in changed if f".{key}." not in name}
    assert len(baseline) - len(kept) == 2 * {"mlp": 2, "attention": 3}[key]
    assert all(torch.equal(changed[name], baseline[name]) for name in kept)
    # The part's own weights repeat no other layer's, and follow the seed.
    own = changed[f"net.blocks.0.{key}.up.weight"]
    assert not any(torch.isin(own, changed[name]).any() for name in kept)
    other_seed = build(1, **{key: part(Wide)}).weights()
    assert not torch.equal(own, other_seed[f"net.blocks.0.{key}.up.weight"])


@pytest.mark.parametrize("key", ["mlp", "attention", "block"])
def test_a_part_that_looks_back_needs_no_cache(key):
    net, state, steps = shaken(build(**{key: part(RunningMean)})).net.eval(), None, []
    for tokens in TOKENS.split([3, 1, 1, 4], dim=1):
        hidden, state = net(tokens, state)
        steps.append(hidden)
    torch.testing.assert_close(torch.cat(steps, 1), net(TOKENS)[0], atol=1e-5, rtol=1e-5)


def test_a_part_gets_the_settings_for_which_it_has_no_default():
    blocks = build(mlp=part(Told, extra=1)).net.blocks
    assert [each.mlp.got for each in blocks] == [(12, 2, i, 7, {"extra": 1}) for i in (0, 1)]
    assert build(attention=part(Attention, heads=3)).net.blocks[0].attention.heads == 3
    assert build(mlp=Wide).arguments["mlp"] == part(Wide)
    assert not {"mlp", "attention"} & build().arguments.keys()


def test_a_parts_matrices_train_with_muon():
    network = build(mlp=part(Wide))
    groups, up = parameter_groups(network), network.net.blocks[1].mlp.up
    assert up.weight in set(groups["matrices"])
    assert up.bias in set(groups["other"])


def test_the_rotary_embedding_turns_each_pair_of_channels_by_its_angle():
    turned = RotaryEmbedding(base=100)(torch.tensor([1.0, 0, 0, 1]).expand(1, 1, 4, 4))
    fast, slow = torch.arange(4.0), torch.arange(4.0) / 10
    expected = torch.stack([fast.cos(), fast.sin(), -slow.sin(), slow.cos()], 1)
    torch.testing.assert_close(turned[0, 0], expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (part(Wide, hiden=3), r"model\.mlp.*hiden"),
        (part(Wide, hidden="x"), r"model\.mlp\.hidden"),
        (part(Wide, dim=3), r"model\.mlp\.dim"),
        (part(Forgetful), r"mlp_ratio.*test_parts\.py, line"),
        ({"hidden": 3}, "needs a class"),
        ("swiglu.SwiGLU", r"model\.mlp"),
        ({"_target_": "SwiGLU"}, r"MODULE\.CLASS"),
        ({"_target_": "nowhere.SwiGLU"}, "current directory"),
        ({"_target_": "os.getcwd"}, "subclass of Module"),
        (Wide(12), r"model\.mlp"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(HeldoutError, match=message):
        build(mlp=config)


def test_a_leaking_part_is_refused():
    with pytest.raises(HeldoutError, match="sees the future"):
        build(attention=part(Unmasked)).require_causal()
    with pytest.raises(HeldoutError, match="sees the future"):
        build(mlp=part(LateSummary), context=64).require_causal()


@pytest.mark.slow
def test_init_from_never_drops_a_part_or_its_settings(train, trained, cli):
    wide = f"+model.mlp._target_={part(Wide)['_target_']}"
    assert cli("train", f"init_from={trained['transformer']}", wide).refused("model.mlp")
    train(wide, "budget.steps=1", "out=first")
    again = ["train", "init_from=first", "trust_code=true", "budget.steps=1", "sample_tokens=0"]
    assert cli(*again, "+model.mlp.hidden=5").refused("model.mlp.hidden")
    assert cli(*again, "+model.mlp._target_=heldout.MLP").refused("model.mlp._target_")
    assert cli(*again, wide, "+model.mlp.dropout=0", "out=second").code == 0
    first, second = (Run(each).model_description()["arguments"] for each in ("first", "second"))
    assert second == first | {"mlp": part(Wide, dropout=0)}


@pytest.mark.parametrize(
    ("path", "is_missed"), [(f"{__name__}.Wide", True), ("heldout.MLP", False)]
)
def test_a_setting_that_misses_the_part_draws_a_warning(train, path, is_missed):
    target = f"+model.mlp._target_={path}"
    said = train(target, "model.mlp_ratio=2", "++trainer.fast_dev_run=true").err
    assert ("model.mlp_ratio" in said) == is_missed


class Unrotated(Attention):
    def project(self, x):
        return [x.unflatten(-1, (self.heads, -1)).transpose(1, 2)] * 3


@pytest.mark.parametrize(
    ("key", "own", "missed"),
    [
        ("block", PreNorm, ["post_norm"]),
        ("block", PostNorm, ["post_norm"]),
        ("block", Told, ["post_norm", "qk_norm", "rope_base"]),
        ("block", Halved, []),
        ("attention", Unrotated, ["qk_norm", "rope_base"]),
        ("attention", SameAttention, []),
        ("attention", Unmasked, []),
    ],
)
def test_a_switch_misses_a_subclass_that_replaces_its_code(key, own, missed):
    section = {key: part(own), "post_norm": True, "qk_norm": True, "rope_base": 100}
    assert settings_that_miss_a_part(section) == missed
