"""The embedding of the word so far, and attention in bfloat16."""

import re

import torch
from support import tokenizer_for

from heldout import Attention, LanguageModule, Network, Transformer

TEXT = (
    "the cat's hat, then\nthe 2cats (at) the hat; naïve naïvety intercontinental transcontinental"
)


def test_two_positions_share_a_row_exactly_if_they_end_the_same_word_so_far():
    tokenizer = tokenizer_for(TEXT)
    network = Network(Transformer, tokenizer.size, width=2, heads=1, word_rows=100_003)
    LanguageModule(network, tokenizer)
    embedding, rows = network.net.embedding, []
    embedding.words.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs[0][0].tolist()))
    state = None
    for part in torch.tensor(tokenizer.encode(TEXT)).long()[None].split(5, 1):
        state = embedding.embed(part, state)[1]
    words = [(re.search(r"[\w']*\Z", TEXT[:i])[0] + TEXT[i])[-8:] for i in range(len(TEXT))]
    assert len(set(words)) == len(set(rows)) == len(set(zip(words, rows, strict=True))) < len(TEXT)


def test_attention_in_bfloat16_agrees_with_float32_with_and_without_a_cache():
    queries, keys, values = torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    attend = Attention(16, 2, 0.0).attend
    exact = attend(queries, keys, values)
    for first in (0, 6):
        rounded = (each.bfloat16() for each in (queries[:, :, first:], keys, values))
        found = attend(*rounded).float()
        torch.testing.assert_close(found, exact[:, :, first:], atol=0.03, rtol=0)
