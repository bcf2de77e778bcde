"""The weights that training starts from: a pretrained model's, a saved run's, or new ones."""

import numpy as np
import safetensors.torch
import torch

from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_PREFIX, HfModel
from heldout.nets.head import Head
from heldout.nets.network import Network
from heldout.runs.folder import Run
from heldout.support.errors import require

_TOKENS_FOR_UNIGRAM_COUNTS = 10_000_000


def initialize_weights(network: Network, corpus: Corpus, init_from: str | None) -> None:
    if init_from and init_from.startswith(PRETRAINED_PREFIX):
        _load_pretrained(network, corpus, init_from)
    elif init_from:
        network.load_weights(Run.open(init_from).model(lambda _, raw: safetensors.torch.load(raw)))
    elif isinstance(network.head, Head):  # the net keeps its random weights
        tokens = corpus.train[:_TOKENS_FOR_UNIGRAM_COUNTS]
        counts = torch.from_numpy(np.bincount(tokens, minlength=network.vocab_size))
        ids_follow_frequency = corpus.tokenizer.kind != "pretrained"
        network.head.init_from_unigram_counts(counts, ids_follow_frequency)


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
