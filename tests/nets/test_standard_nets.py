"""Llama and GPT-2 are the standard architectures, with nothing added."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import prose, shaken

from heldout import GPT2, HeldoutError, Llama, Network
from heldout.runs.folder import Run

SIZES = {"layers": 2, "width": 32, "heads": 4, "context": 16}
TOKENS = torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(1))


def build(net, vocab_size=50, **arguments):
    torch.manual_seed(0)
    return Network(net, vocab_size, **SIZES | arguments).eval()


def logits(network):
    return network.head.logits(network.hidden_states(TOKENS).flatten(0, 1)).view(2, 16, -1)


def in_halves(rows):
    """Reorder each head's 8 rows from neighbouring pairs to transformers' two halves."""
    return rows.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)


def llama_weights(network):
    net = network.net
    weights = {"model.embed_tokens": net.embedding.weight, "model.norm": net.last_norm.weight}
    weights["lm_head"] = network.head.weight
    for index, block in enumerate(net.blocks):
        attention, both = block.attention, in_halves(block.attention.query_key.weight)
        layer = {
            "input_layernorm": block.attention_norm.weight,
            "post_attention_layernorm": block.mlp_norm.weight,
            "self_attn.q_proj": both[:32],
            "self_attn.k_proj": both[32:],
            "self_attn.v_proj": attention.value.weight,
            "self_attn.o_proj": attention.out.weight,
        } | {f"mlp.{name}_proj": each.weight for name, each in block.mlp.named_children()}
        if hasattr(attention, "query_norm"):
            layer["self_attn.q_norm"] = in_halves(attention.query_norm.weight)
            layer["self_attn.k_norm"] = in_halves(attention.key_norm.weight)
        weights |= {f"model.layers.{index}.{name}": each for name, each in layer.items()}
    return {f"{name}.weight": each for name, each in weights.items()}


def gpt2_weights(network):
    net = network.net
    weights = {"wte.weight": net.embedding.weight, "wpe.weight": net.positions.weight}
    layers = {"ln_f": [net.last_norm]}
    for index, block in enumerate(net.blocks):
        layers |= {
            f"h.{index}.ln_1": [block.attention_norm],
            f"h.{index}.attn.c_attn": [block.attention.query_key, block.attention.value],
            f"h.{index}.attn.c_proj": [block.attention.out],
            f"h.{index}.ln_2": [block.mlp_norm],
            f"h.{index}.mlp.c_fc": [block.mlp.up],
            f"h.{index}.mlp.c_proj": [block.mlp.down],
        }
    for name, joined in layers.items():
        weights[f"{name}.weight"] = torch.cat([each.weight for each in joined]).t()
        weights[f"{name}.bias"] = torch.cat([each.bias for each in joined])
    weights = {f"transformer.{name}": each for name, each in weights.items()}
    return weights | {"lm_head.weight": network.head.weight}


def reference(name, kv_heads=4, **_):
    transformers = pytest.importorskip("transformers")
    if name == "GPT2":
        config = transformers.GPT2Config(
            vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=4
        )
        return transformers.GPT2LMHeadModel(config).eval(), gpt2_weights
    config = getattr(transformers, f"{name}Config")(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=88,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        head_dim=8,
    )
    return getattr(transformers, f"{name}ForCausalLM")(config).eval(), llama_weights


@pytest.mark.slow  # importing these classes takes seconds
@pytest.mark.parametrize(
    ("net", "name", "switches"),
    [
        (GPT2, "GPT2", {}),
        (Llama, "Llama", {}),
        (Llama, "Llama", {"kv_heads": 2}),
        (Llama, "Qwen3", {"kv_heads": 1, "qk_norm": True}),
    ],
)
def test_it_starts_like_transformers_class_and_gives_its_logits(net, name, switches):
    network, (theirs, weights_of) = build(net, **switches), reference(name, **switches)
    assert sum(each.numel() for each in network.parameters()) == theirs.num_parameters()
    for key, ours in weights_of(network).items():
        expected = theirs.state_dict()[key]
        assert ours.std().item() == pytest.approx(expected.std().item(), rel=0.25), key
        assert ours.mean().item() == pytest.approx(expected.mean().item(), abs=0.005), key
    theirs.load_state_dict(weights_of(shaken(network)))
    torch.testing.assert_close(logits(network), theirs(TOKENS).logits, atol=1e-5, rtol=0)


SWITCHES = [{"positions": "none"}, {"post_norm": True}, {"kv_heads": 2}, {"qk_norm": True}]


@pytest.mark.parametrize(
    ("net", "switches"),
    [
        *((net, each) for net in (Llama, GPT2) for each in [{}, *SWITCHES]),
        *((Llama, each) for each in [{"positions": "learned"}, {"norm": "layer"}]),
        *((GPT2, each) for each in [{"positions": "rope"}, {"norm": "rms"}, {"bias": False}]),
    ],
)
def test_each_switch_changes_the_net_and_keeps_its_kv_cache(net, switches):
    changed, state, steps = shaken(build(net, **switches)).net, None, []
    for tokens in TOKENS.split([3, 1, 1, 11], dim=1):
        hidden, state = changed(tokens, state)
        steps.append(hidden)
    whole = changed(TOKENS)[0]
    torch.testing.assert_close(torch.cat(steps, 1), whole, atol=1e-4, rtol=1e-4)
    assert state[1][0]["keys"].shape == (2, switches.get("kv_heads", 4), 16, 8)
    assert torch.allclose(whole, shaken(build(net)).net(TOKENS)[0], atol=1e-3) == (not switches)


@pytest.mark.parametrize("net", [Llama, GPT2])
def test_without_positions_one_layer_ignores_the_order_of_earlier_tokens(net):
    reordered = torch.cat([TOKENS[:, :-1].flip(1), TOKENS[:, -1:]], 1)
    for positions in "none", "rope", "learned":
        network = shaken(build(net, layers=1, positions=positions))
        first, second = network(TOKENS)[:, -1], network(reordered)[:, -1]
        assert torch.allclose(first, second, atol=1e-4) == (positions == "none")


@pytest.mark.parametrize(
    "wrong", [{"kv_heads": 3}, {"kv_heads": 0}, {"positions": "alibi"}, {"rope_base": 0}]
)
def test_a_wrong_switch_is_named(wrong):
    with pytest.raises(HeldoutError, match=f"model.{next(iter(wrong))}"):
        build(Llama, **wrong)


class Capped(Llama):
    def transform_logits(self, logits):
        return 0.5 * torch.tanh(logits / 0.5)


class Standardised(Llama):
    def transform_logits(self, logits):
        return logits / logits.std()


def test_a_net_can_transform_its_logits_but_only_row_by_row():
    capped, plain = shaken(build(Capped)), shaken(build(Llama))
    capped.require_causal()
    torch.testing.assert_close(capped(TOKENS), (0.5 * (logits(plain) / 0.5).tanh()).log_softmax(-1))
    with pytest.raises(HeldoutError, match="transform_logits"):
        build(Standardised).require_causal()


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        "model=llama tokenizer=word budget.epochs=40 trainer.max_steps=2",
        "model=gpt2 budget.minutes=5 trainer.max_steps=2",
        "model=gpt2 experiment=shakespeare-sprint optimizer=adamw trainer.max_steps=2",
    ],
)
def test_no_plan_adds_anything_and_the_run_works_with_other_commands(cli, job):
    words = " ".join(f"word{number}" for number in range(600))  # enough for an adaptive softmax
    Path("a.txt").write_text(f"{words}\n{prose(150)}{words}\n{prose(30)}")
    text = ["data=custom", "data.path=a.txt", "data.split_by=contiguous", "data.score_repeats=true"]
    text += ["sample_tokens=2", "model.context=16", "validation.stride=8"]
    assert cli("train", *job.split(), *text, "out=run").code == 0
    weights = safetensors.torch.load_file("run/model.safetensors")
    outside_blocks = {name for name in weights if not name.startswith(("net.blocks", "net.last"))}
    own = "head.weight" if "llama" in job else "net.positions.weight"
    assert outside_blocks == {"net.embedding.weight", own}
    assert Run("run").config()["model"]["head"]["dropout"] == 0
    assert cli("eval", "run", "--adapt").code == 0

    for context in 8, 24:
        frozen = ["lr_scale=1e-9", "trainer.max_steps=1", f"model.context={context}"]
        assert cli("train", "init_from=run", *text[:4], *frozen, f"out=at-{context}").code == 0
        continued = safetensors.torch.load_file(f"at-{context}/model.safetensors")
        torch.testing.assert_close(continued[own][:8], weights[own][:8])
