"""The input embedding of the transformer and the LSTM."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.support.errors import require_not_negative

NgramRows = int | Literal["auto"]

# The weights are stored at the small scale that a tied head needs, and scaled up for the input.
_INIT_STD, _INPUT_SCALE = 0.05, 10.0


class TokenEmbedding(nn.Embedding):
    """Sums the embeddings of a token and of the 2-gram and 3-gram that end in it.

    The n-grams are hashed into `ngram_rows` rows. A look-up costs almost nothing, and spares the
    layers above from learning spelling.
    """

    def __init__(self, vocab_size: int, width: int, dropout: float, ngram_rows: NgramRows) -> None:
        super().__init__(vocab_size, width, _weight=torch.randn(vocab_size, width) * _INIT_STD)
        self.dropout = dropout
        if ngram_rows == "auto":  # in a large vocabulary, n-grams are too rare to learn
            ngram_rows = 8192 if vocab_size <= 512 else 0
        require_not_negative("model.", ngram_rows=ngram_rows)
        self.ngrams = None
        if ngram_rows:
            self.ngrams = nn.Embedding(ngram_rows, width, _weight=torch.zeros(ngram_rows, width))

    def embed(self, tokens: Tensor, last_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return vectors [batch, time, width], and `last_tokens` [batch, 2] for the next call."""
        if last_tokens is None:  # an id outside the vocabulary stands for the start of the text
            last_tokens = tokens.new_full((len(tokens), 2), self.num_embeddings)
        history = torch.cat([last_tokens, tokens], dim=1)
        vectors = self(tokens)
        if self.ngrams is not None:
            bigram = (history[:, 1:-1] + 1) * 1_000_003 + tokens * 7_919
            trigram = bigram + (history[:, :-2] + 1) * 998_244_353
            rows = torch.stack([bigram, trigram]) % 2_147_483_647 % self.ngrams.num_embeddings
            vectors = vectors + self.ngrams(rows).sum(0)
        scale: Tensor | float = _INPUT_SCALE
        if self.training and self.dropout:  # embedding dropout drops every occurrence of an id
            kept = F.dropout(self.weight.new_ones(self.num_embeddings, 1), self.dropout)
            scale = kept[tokens] * _INPUT_SCALE
        return vectors * scale, history[:, -2:]
