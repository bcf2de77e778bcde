"""The input layer that both nets share."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.support.errors import require_not_negative

NgramRows = int | Literal["auto"]

# Tables are stored small, at the scale that a tied head needs, and enlarged on the way in.
_TABLE_STD, _INPUT_SCALE = 0.05, 10.0


class TokenEmbedding(nn.Embedding):
    """A vector for each token, plus one each for the 2-gram and 3-gram that end in it.

    The n-grams are hashed into `ngram_rows` rows. A look-up costs almost nothing, and spares the
    layers above from learning spelling.
    """

    def __init__(self, vocab_size: int, width: int, dropout: float, ngram_rows: NgramRows) -> None:
        super().__init__(vocab_size, width, _weight=torch.randn(vocab_size, width) * _TABLE_STD)
        self.dropout = dropout
        if ngram_rows == "auto":  # among words, n-grams are too rare to learn and only add noise
            ngram_rows = 8192 if vocab_size <= 512 else 0
        require_not_negative("model.", ngram_rows=ngram_rows)
        self.ngrams = None
        if ngram_rows:
            self.ngrams = nn.Embedding(ngram_rows, width, _weight=torch.zeros(ngram_rows, width))

    def read(self, tokens: Tensor, recent: Tensor | None) -> tuple[Tensor, Tensor]:
        """Vectors [batch, time, width], and the last two tokens [batch, 2] to give back later."""
        if recent is None:
            recent = tokens.new_full((len(tokens), 2), self.num_embeddings)  # "no token"
        history = torch.cat([recent, tokens], dim=1)
        vectors = self(tokens)
        if self.ngrams is not None:
            bigram = (history[:, 1:-1] + 1) * 1_000_003 + tokens * 7_919
            trigram = bigram + (history[:, :-2] + 1) * 998_244_353
            rows = torch.stack([bigram, trigram]) % 2_147_483_647 % self.ngrams.num_embeddings
            vectors = vectors + self.ngrams(rows).sum(0)
        scale: Tensor | float = _INPUT_SCALE
        if self.training and self.dropout:  # a dropped word is dropped wherever it stands
            kept = F.dropout(self.weight.new_ones(self.num_embeddings, 1), self.dropout)
            scale = kept[tokens] * _INPUT_SCALE
        return vectors * scale, history[:, -2:]
