"""Warns of whatever in a corpus or its tokenizer would make a perplexity mislead."""

from heldout.data.cache import sample_blocks
from heldout.data.corpus import Corpus
from heldout.data.reading import text
from heldout.data.texts import Split
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.support.errors import log

_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 1 << 19, 1 << 15  # what the warnings look at
_LENGTH_OF_A_SUSPICIOUS_WORD = 30  # in bytes, on average


def warn_of_flaws(corpus: Corpus) -> None:
    train, tokenizer = corpus.splits["train"], corpus.tokenizer
    if tokenizer.kind == "word":
        sample = "".join(_sample(train))
        if len(sample.encode()) > _LENGTH_OF_A_SUSPICIOUS_WORD * max(1, len(sample.split())):
            log.warning(
                "This text has few spaces, so the word tokenizer takes whole phrases for words. "
                "Use tokenizer=char or tokenizer=bpe."
            )
    if isinstance(tokenizer, PretrainedTokenizer):
        for name in ("train", "validation"):  # their tokens may have come from the cache
            tokenizer.warn_of_markers(text.read_verbatim(corpus.splits[name].path))
        sample = _sample(train)[0]
        tokenizer.is_lossless(sample, tokenizer.encode(sample))  # it warns if text is lost


def _sample(split: Split) -> list[str]:
    blocks = sample_blocks(split.path, _SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES)
    return [block.decode(errors="ignore") for block in blocks]
