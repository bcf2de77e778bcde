"""Writes a Llama or a GPT-2 as one file for llama.cpp, in float32, from transformers' layout."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
import torch.nn.functional as F

from heldout.analysis.export import standard
from heldout.data.tokenizers.base import Tokenizer, byte_piece
from heldout.data.tokenizers.learned import QWEN35_PRE_TOKEN, CharTokenizer
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.models.neural import NeuralModel
from heldout.nets.pretrained import Pretrained
from heldout.support.errors import log, require

_BLOCK = 32  # llama-quantize needs rows of a multiple of this length
# The values that llama.cpp computes as transformers does. The first is transformers' default.
_SUPPORTED = {
    "model_type": ("llama", "gpt2"),
    "hidden_act": ("silu",),
    "rope_type": ("default", "linear", "llama3"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}
# A file cannot hold a pre-tokenizer. It names one that is built into llama.cpp, by these steps.
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "qwen35": [{"pattern": {"Regex": QWEN35_PRE_TOKEN}}, _BYTES | {"use_regex": False}],
    "llama-bpe": [{"pattern": {"Regex": _LLAMA_3}}, _BYTES | {"use_regex": False}],
}


def write(model: NeuralModel, path: Path) -> None:
    """Create the file `path`."""
    config, weights = _layout(model)
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_tokenizer(writer, model.tokenizer, config["vocab_size"])
    if config["model_type"] == "llama":
        architecture, units = gguf.MODEL_ARCH.LLAMA, config["intermediate_size"]
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        architecture, units = gguf.MODEL_ARCH.GPT2, config["n_inner"] or 4 * config["n_embd"]
        layers, width = config["n_layer"], config["n_embd"]
        writer.add_context_length(config["n_positions"])
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    if width % _BLOCK:
        log.warning("llama-quantize needs model.width to be a multiple of %d. F16 works.", _BLOCK)
    idle = -units % _BLOCK  # units with weights of zero, which fill an MLP's last block
    writer.add_feed_forward_length(units + idle)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, tensor in weights.items():
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbouring channels
            halves = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        elif ".c_" in name:  # GPT-2's Conv1D
            tensor = tensor.t()
        name = names.get_name(name, (".weight", ".bias")) or name
        if ".ffn_down.weight" in name:
            tensor = F.pad(tensor, (0, idle))
        elif ".ffn_up." in name or ".ffn_gate." in name:
            tensor = F.pad(tensor.t(), (0, idle)).t()
        writer.add_tensor(name, tensor.contiguous().numpy())
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _layout(model: NeuralModel) -> standard.Layout:
    if not isinstance(net := model.network.net, Pretrained):
        departures = standard.departures(model.network)
        reason = ", ".join(departures) if departures else f"the net {type(net).__name__}"
        require(
            departures == [],
            f"llama.cpp cannot express {reason}. Train a standard model=llama or model=gpt2, or "
            "export this one with --format transformers.",
        )
        return standard.layout(model.network)
    config = net.model.config.to_dict()
    config |= config.get("rope_parameters") or {}
    for key, values in _SUPPORTED.items():
        require(
            config.get(key, values[0]) in values,
            f"--format gguf needs {key} to be {' or '.join(map(str, values))}, and this model has "
            f"{config.get(key)}. Use --format transformers, and llama.cpp's convert_hf_to_gguf.py.",
        )
    weights = {name: each.detach().cpu().float() for name, each in net.model.named_parameters()}
    if config.get("rope_type", "default") != "default":  # llama.cpp divides the frequencies by this
        exponents = torch.arange(0, config["head_dim"], 2) / -config["head_dim"]
        scaled = net.model.model.rotary_emb.inv_freq.cpu()
        weights["rope_freqs.weight"] = config["rope_theta"] ** exponents / scaled
    return config, weights


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    tokens = {index: piece for piece, index in tokenizer.vocabulary.items()}
    types = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for index, added in tokenizer.backend.get_added_tokens_decoder().items():
        types[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    if isinstance(tokenizer, CharTokenizer):
        writer.add_tokenizer_model("llama")  # SentencePiece, here with no pair to merge
        writer.add_add_space_prefix(False)
        for index, content in enumerate(tokenizer.token_bytes):
            # It reads a space as ▁, unless they are tokens that it takes out of the text first.
            if content in (b" ", "▁".encode()):
                tokens[index], types[index] = content.decode(), gguf.TokenType.USER_DEFINED
            elif len(tokens[index]) > 1 or content == b"\0":  # a NUL would end a C string
                tokens[index], types[index] = byte_piece(content[0]), gguf.TokenType.BYTE
    else:
        rules = json.loads(tokenizer.to_json())
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(rules))
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    writer.add_token_list([tokens.get(i, f"<unused {i}>") for i in range(vocab_size)])
    writer.add_token_types([types.get(i, gguf.TokenType.UNUSED) for i in range(vocab_size)])

    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_add_bos_token(True)  # heldout reads this token before every prompt
    end_ids = tokenizer.conventions.end_ids if isinstance(tokenizer, PretrainedTokenizer) else ()
    if not end_ids:  # llama.cpp would stop at the id 11
        spare = standard.spare_id(tokenizer) or vocab_size - 1
        end_ids = (min(tokenizer.special_ids - {tokenizer.unknown_id}, default=spare),)
    roles = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end_id in zip(roles, end_ids, strict=False):
        add(end_id)
    if tokenizer.chat_template:
        writer.add_chat_template(json.loads(tokenizer.chat_template)["chat_template"])


def _pre_tokenizer_name(rules: dict[str, Any]) -> str:
    """Return llama.cpp's name for the byte-level BPE that a tokenizer.json describes."""
    splitter, model = rules["pre_tokenizer"] or {}, rules["model"]
    steps = splitter.get("pretokenizers", [splitter])
    names = [
        name
        for name, known in _PRE_TOKENIZERS.items()
        if len(known) == len(steps)
        and all(ours.items() <= theirs.items() for ours, theirs in zip(known, steps, strict=True))
        and model.get("ignore_merges") == (name == "llama-bpe")
    ]
    require(
        names and not rules["normalizer"],
        "llama.cpp would cut a text into other tokens than this model's tokenizer does. Train with "
        "tokenizer=char, or with tokenizer=bpe tokenizer.pattern=qwen35. Of pretrained tokenizers, "
        "those of GPT-2, SmolLM and Llama 3 can be exported.",
    )
    return names[0]
