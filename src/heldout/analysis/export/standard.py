"""Puts heldout's Llama and GPT-2 in the layout of transformers' classes of those names."""

from typing import Any

import torch
from tokenizers.models import BPE
from torch import Tensor

from heldout.data.tokenizers.base import Tokenizer, byte_piece
from heldout.nets.gpt2 import GPT2
from heldout.nets.head import Head
from heldout.nets.llama import Llama
from heldout.nets.network import Network

Layout = tuple[dict[str, Any], dict[str, Tensor]]  # config.json, and the weights by name

_SHARED = {"post_norm": False, "qk_norm": False}
_SWITCHES = {
    Llama: _SHARED | {"positions": "rope", "norm": "rms"},
    GPT2: _SHARED | {"positions": "learned", "norm": "layer"},
}


def departures(network: Network) -> list[str] | None:
    """Return the settings that the standard class cannot express, or None for any other net."""
    if type(network.net) not in _SWITCHES:
        return None
    arguments, head = network.arguments, network.head
    assert isinstance(head, Head)
    differs = {key: arguments[key] != v for key, v in _SWITCHES[type(network.net)].items()}
    if type(network.net) is GPT2:
        differs["kv_heads"] = arguments["kv_heads"] not in (None, arguments["heads"])
    differs |= {"head.cutoffs": len(head.sizes) > 1, "head.bias": head.has_bias}
    differs["head.pointer"] = head.pointer is not None
    return [f"model.{key}" for key, is_different in differs.items() if is_different]


def spare_id(tokenizer: Tokenizer) -> int | None:
    """Return a token that no text holds, which can be the start or end token that tools want.

    A new id will not do: without a bias, the output layer could not give it a probability of zero.
    """
    markers = tokenizer.special_ids - {tokenizer.unknown_id}
    if markers and not (tokenizer.special_tokens or tokenizer.chat_template):
        return min(markers)
    # UTF-8 never uses the byte 0xFF, which a BPE spells in one of two ways.
    ids = (tokenizer.vocabulary[e] for e in ("\xff", byte_piece(0xFF)) if e in tokenizer.vocabulary)
    is_bpe = isinstance(tokenizer.backend.model, BPE)
    return next((each for each in ids if is_bpe and tokenizer.decode([each]) == "\ufffd"), None)


def layout(network: Network) -> Layout:
    """Return a net that has no `departures` as transformers stores it."""
    config, weights = _llama(network) if type(network.net) is Llama else _gpt2(network)
    is_tied = network.head_settings.tied
    if not is_tied:
        weights["lm_head.weight"] = network.head.get_parameter("weight")
    config |= {"vocab_size": network.vocab_size, "tie_word_embeddings": is_tied, "dtype": "float32"}
    copies = {k: v.detach().to("cpu", torch.float32, copy=True) for k, v in weights.items()}
    return config, {name: each.contiguous() for name, each in copies.items()}


def _llama(network: Network) -> Layout:
    net: Any = network.net
    arguments = network.arguments
    head_width = net.width // arguments["heads"]
    layers = {"embed_tokens": net.embedding.weight, "norm": net.last_norm.weight}
    for index, block in enumerate(net.blocks):
        # heldout rotates neighbouring channels together, and transformers a head's two halves.
        pairs = block.attention.query_key.weight.unflatten(0, (-1, head_width // 2, 2))
        halves = pairs.transpose(1, 2).flatten(0, 2)
        layer = {
            "input_layernorm": block.attention_norm.weight,
            "self_attn.q_proj": halves[: net.width],
            "self_attn.k_proj": halves[net.width :],
            "self_attn.v_proj": block.attention.value.weight,
            "self_attn.o_proj": block.attention.out.weight,
            "post_attention_layernorm": block.mlp_norm.weight,
        } | {f"mlp.{name}_proj": each.weight for name, each in block.mlp.named_children()}
        layers |= {f"layers.{index}.{name}": each for name, each in layer.items()}
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": net.context,
        "num_hidden_layers": len(net.blocks),
        "hidden_size": net.width,
        "intermediate_size": net.blocks[0].mlp.up.out_features,
        "num_attention_heads": arguments["heads"],
        "num_key_value_heads": arguments["kv_heads"] or arguments["heads"],
        "head_dim": head_width,
        "rms_norm_eps": net.last_norm.eps,
        "rope_theta": float(arguments["rope_base"]),
        "attention_dropout": arguments["attention_dropout"],
    }
    return config, {f"model.{name}.weight": each for name, each in layers.items()}


def _gpt2(network: Network) -> Layout:
    net: Any = network.net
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
    weights = {"wte.weight": net.embedding.weight, "wpe.weight": net.positions.weight}
    for name, joined in layers.items():
        weight = torch.cat([each.weight for each in joined])
        weights[f"{name}.weight"] = weight.t()  # GPT-2's Conv1D has [inputs, outputs]
        biases = [each.bias for each in joined if each.bias is not None]
        weights[f"{name}.bias"] = torch.cat(biases) if biases else torch.zeros(len(weight))
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": net.context,
        "n_layer": len(net.blocks),
        "n_embd": net.width,
        "n_inner": net.blocks[0].mlp.up.out_features,
        "n_head": network.arguments["heads"],
        "layer_norm_epsilon": net.last_norm.eps,
        "embd_pdrop": net.dropout,
        "resid_pdrop": net.dropout,
        "attn_pdrop": network.arguments["attention_dropout"],
    }
    return config, {f"transformer.{name}": each for name, each in weights.items()}
