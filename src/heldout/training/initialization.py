"""The weights that training starts from: a pretrained model's, a saved net's, or new ones."""

import numpy as np
import safetensors.torch
import torch

from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_PREFIX, HfModel
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.nets.embedding import TokenEmbedding
from heldout.nets.head import Head
from heldout.nets.network import Network
from heldout.runs.migrations.model import accept_stored_names
from heldout.support.errors import require

_TOKENS_FOR_UNIGRAM_COUNTS = 10_000_000


def initialize_weights(
    network: Network, corpus: Corpus, init_from: str | None, saved_weights: bytes | None
) -> None:
    if saved_weights is not None:
        accept_stored_names(network)
        weights, own = safetensors.torch.load(saved_weights), network.state_dict()
        if (name := "net.positions.weight") in own.keys() & weights.keys():
            # model.context may have changed. Any further positions keep their random start.
            weights[name] = torch.cat(
                [weights[name][: len(own[name])], own[name][len(weights[name]) :]]
            )
        network.load_weights(weights)
    elif init_from:
        _load_pretrained(network, corpus, init_from)
    elif isinstance(network.head, Head):  # the net keeps its random weights
        counts = torch.from_numpy(_unigram_counts(corpus, network.vocab_size))
        ids_follow_frequency = corpus.tokenizer.kind != "pretrained"
        network.head.init_from_unigram_counts(counts, ids_follow_frequency)


def mark_word_characters(network: Network, tokenizer: Tokenizer) -> None:
    """Tell an embedding of the word so far which tokens continue a word."""
    for each in network.modules():
        if isinstance(each, TokenEmbedding) and each.words is not None and tokenizer.kind != "word":
            texts = tokenizer.decode_each([[token] for token in range(tokenizer.size)])
            marks = [
                text.isalnum() or text in ("'", "\N{RIGHT SINGLE QUOTATION MARK}") for text in texts
            ]
            each.is_in_word[: len(marks)] = torch.tensor(marks)


def _unigram_counts(corpus: Corpus, vocab_size: int) -> Ids:
    """Count the tokens at the start of the text, or of each source in proportion to its weight."""
    total = min(len(corpus.train), _TOKENS_FOR_UNIGRAM_COUNTS)
    if not corpus.is_weighted:
        return np.bincount(corpus.train[:total], minlength=vocab_size)
    counts = np.zeros(vocab_size)
    for name, (start, end) in corpus.train_sources.items():
        tokens = corpus.train[start:end][:total]
        scale = corpus.shares[name] * total / max(1, len(tokens))
        counts += scale * np.bincount(tokens, minlength=vocab_size)
    return counts.round().astype(np.int64)


def _load_pretrained(network: Network, corpus: Corpus, init_from: str) -> None:
    from heldout.nets.pretrained import is_causal

    hf_model = HfModel(init_from.removeprefix(PRETRAINED_PREFIX))
    loaded = hf_model.model()
    require(is_causal(loaded), hf_model.not_causal_message)
    require(
        max(corpus.train.max(), corpus.validation.max()) < network.net.width,
        f"The tokenizer of {init_from} gives this text ids that its model does not have.",
    )
    inner, weights = network.net.get_submodule("model"), loaded.state_dict()
    inner.load_state_dict(weights)
    require(
        all(torch.equal(weights[name], own) for name, own in inner.state_dict().items()),
        f"The config.json of {init_from} ties weights that differ. Set tie_word_embeddings to "
        "false in a copy of it.",
    )
