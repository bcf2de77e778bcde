"""What the transformer and the LSTM share: the input embedding, and variational dropout."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.tensors import constant
from heldout.support.errors import require_fraction, require_not_negative

NgramRows = int | Literal["auto"]

# The weights are stored at the small scale that a tied head needs, and scaled up for the input.
_INIT_STD, _INPUT_SCALE = 0.05, 10.0
_SMALL_VOCABULARY = 512  # in a larger one, n-grams are too rare to learn
_LONGEST_WORD = 8  # of a longer word, only the last so many characters count
_PRIME = 2_147_483_647


class TokenEmbedding(nn.Embedding):
    """Sums the embeddings of a token, and of the 2-gram, the 3-gram and the word that end in it.

    The n-grams are hashed into `ngram_rows` rows, and the word so far into `word_rows`. A look-up
    costs almost nothing, and spares the layers above from learning spelling. `ngram_dropout` drops
    single look-ups in those two tables, which would otherwise memorise the training text.
    """

    # 1 for each id that is a letter, a digit or an apostrophe. Training sets this from the
    # tokenizer. It is a float, because Lightning's WeightAveraging also averages buffers.
    is_in_word: Tensor

    def __init__(
        self,
        vocab_size: int,
        width: int,
        dropout: float,
        ngram_rows: NgramRows,
        word_rows: NgramRows = 0,
        ngram_dropout: float = 0.0,
    ) -> None:
        super().__init__(vocab_size, width, _weight=torch.randn(vocab_size, width) * _INIT_STD)
        self.dropout, self.ngram_dropout = dropout, ngram_dropout
        if ngram_rows == "auto":
            ngram_rows = 8192 if vocab_size <= _SMALL_VOCABULARY else 0
        if word_rows == "auto":
            word_rows = 16384 if vocab_size <= _SMALL_VOCABULARY else 0
        require_not_negative("model.", ngram_rows=ngram_rows, word_rows=word_rows)
        require_fraction("model.", embedding_dropout=dropout, ngram_dropout=ngram_dropout)
        self.ngrams, self.words = _table(ngram_rows, width), _table(word_rows, width)
        self.history = _LONGEST_WORD - 1 if word_rows else 2  # the earlier tokens that it needs
        if word_rows:
            self.register_buffer("is_in_word", torch.zeros(vocab_size + 1))

    def embed(self, tokens: Tensor, last_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return vectors [batch, time, width], and the `last_tokens` for the next call."""
        if last_tokens is None:  # an id outside the vocabulary stands for the start of the text
            text = F.pad(tokens, (self.history, 0), value=self.num_embeddings)
        else:
            text = torch.cat([last_tokens, tokens], dim=1)
        vectors, ngrams, words = self(tokens), self.ngrams, self.words
        if ngrams is not None or words is not None:
            hashes = self._hashes(text.unfold(1, self.history + 1, 1).flip(-1))
        if ngrams is not None:
            vectors = vectors + self._look_up(ngrams, hashes[:2]).sum(0)
        if words is not None:
            vectors = vectors + self._look_up(words, hashes[2])
        scale: Tensor | float = _INPUT_SCALE
        if self.training and self.dropout:  # embedding dropout drops every occurrence of an id
            kept = F.dropout(self.weight.new_ones(self.num_embeddings, 1), self.dropout)
            scale = kept[tokens] * _INPUT_SCALE
        return vectors * scale, text[:, -self.history :]

    def _hashes(self, recent: Tensor) -> Tensor:
        """Map ids [batch, time, tokens back] to hashes [2-gram, 3-gram or word, batch, time]."""
        offsets, factors, thresholds = _hash_constants(recent.shape[-1], recent.device)
        terms = torch.addcmul(offsets, recent, factors)  # [3, batch, time, tokens back]
        if self.words is not None:  # a word is a token with the run of word characters before it
            terms.mul_((self.is_in_word[recent] > thresholds).cumprod(-1))
        return terms.sum(-1) % _PRIME

    def _look_up(self, table: nn.Embedding, hashes: Tensor) -> Tensor:
        vectors: Tensor = table(hashes % table.num_embeddings)
        if self.training and self.ngram_dropout:
            return vectors * F.dropout(vectors.new_ones(*hashes.shape, 1), self.ngram_dropout)
        return vectors


@constant
def _hash_constants(length: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the offset and the factor of each of the last ids, and the `is_in_word` that it needs.

    Each is [2-gram, 3-gram or word, 1, 1, length].
    """
    bigram = [7_919, 1_000_003, *[0] * (length - 2)]
    trigram = [*bigram[:2], 998_244_353, *bigram[3:]]
    word = [pow(48_271, power, _PRIME) for power in range(1, length + 1)]
    factors = torch.tensor([bigram, trigram, word], device=device)
    is_earlier = torch.arange(length, device=device) > 0
    is_word = torch.arange(3, device=device)[:, None] == 2
    thresholds = torch.where(is_word & is_earlier, 0.5, -1.0)
    return tuple(each[:, None, None] for each in (factors * is_earlier, factors, thresholds))


def _table(rows: int, width: int) -> nn.Embedding | None:
    return nn.Embedding(rows, width, _weight=torch.zeros(rows, width)) if rows else None


def locked_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Drop the same channels of [batch, time, channels] at all times (Gal and Ghahramani, 2016)."""
    if not training or not p:
        return x
    return x * F.dropout(x.new_ones(x.shape[0], 1, x.shape[2]), p)
