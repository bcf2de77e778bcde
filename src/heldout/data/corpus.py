"""A corpus that is ready for training: its splits, its tokenizer and its tokens, all cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from heldout.data.cache import cached_bytes, sample_blocks
from heldout.data.reading.sources import Layouts
from heldout.data.reading.text import read_verbatim
from heldout.data.repeats import Mask, TrainingText, find_repeats
from heldout.data.settings import DataSettings, TokenizerSettings
from heldout.data.texts import Split, Tables, split_texts
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.learned import learn
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import PretrainedTokenizer, load_tokenizer
from heldout.support.errors import log, require

_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 1 << 19, 1 << 15  # what the warnings look at
_LENGTH_OF_A_SUSPICIOUS_WORD = 30  # in bytes, on average


@dataclass(frozen=True)
class Corpus:
    """The splits of a text, its tokenizer, and the token ids of the two splits used in training."""

    data_settings: DataSettings
    tokenizer_settings: TokenizerSettings  # only its kind, if it was learned elsewhere
    splits: Mapping[str, Split]
    tokenizer: Tokenizer
    train: Ids
    validation: Ids
    # The start and end of each named source in `train`. It is empty for a single text.
    train_sources: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    ancestors: Sequence[TrainingText] = ()  # what the starting weights were trained on

    @property
    def is_weighted(self) -> bool:
        return len(self.train_sources) > 1 and bool(self.data_settings.weights)

    @property
    def shares(self) -> dict[str, float]:
        """Each named source's share of training. Its weight defaults to its share of the text."""
        total = max(1, len(self.train))
        sizes = {name: (end - start) / total for name, (start, end) in self.train_sources.items()}
        weights = {name: self.data_settings.weights.get(name, e) for name, e in sizes.items()}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    @property
    def label(self) -> str:
        return self.data_settings.label

    @property
    def tables(self) -> dict[str, Layouts]:
        """How each table was read, for the run's record."""
        return {key: each for split in self.splits.values() for key, each in split.tables.items()}

    @property
    def training_text(self) -> TrainingText:
        data = self.data_settings.model_dump()
        return TrainingText(None, self.splits["train"].sha256, data, tables=self.tables)

    @property
    def training_texts(self) -> list[TrainingText]:
        own = self.training_text
        return [own, *(each for each in self.ancestors if each.sha256 != own.sha256)]

    def repeats(self, split: str) -> Mask | None:
        """Mark the bytes of a held-out split that do not count, or return None if all do."""
        texts = texts_that_do_not_count(self.training_texts, self.data_settings)
        return find_repeats(self.splits[split].path.read_bytes(), texts) if texts else None

    def warn_of_flaws(self) -> None:
        """Warn of a tokenizer that does not suit the text, which makes a perplexity mislead."""
        tokenizer = self.tokenizer
        blocks = list(sample_blocks(self.splits["train"].path, _SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES))
        if tokenizer.kind == "word":
            words = len(b"".join(blocks).decode(errors="ignore").split())
            if sum(map(len, blocks)) > _LENGTH_OF_A_SUSPICIOUS_WORD * max(1, words):
                log.warning(
                    "This text has few spaces, so the word tokenizer takes whole phrases for "
                    "words. Use tokenizer=char or tokenizer=bpe."
                )
        if isinstance(tokenizer, PretrainedTokenizer):
            for name in ("train", "validation"):  # their tokens may have come from the cache
                tokenizer.warn_of_markers(read_verbatim(self.splits[name].path))
            sample = blocks[0].decode(errors="ignore")
            tokenizer.is_lossless(sample, tokenizer.encode(sample))  # it warns if text is lost


def texts_that_do_not_count(texts: list[TrainingText], data: DataSettings) -> list[TrainingText]:
    """Return the training texts whose repeats are left out of the held-out splits of `data`.

    A named corpus is scored whole, unless an ancestor saw its held-out text in another corpus.
    """
    if data.score_repeats:
        return []
    return texts if data.leaves_out_repeats else [each for each in texts if each.origin]


def prepare(
    data: DataSettings, tokenizer: TokenizerSettings | Tokenizer, tables: Tables | None = None
) -> Corpus:
    """Split and tokenize a text, with the given tokenizer or one built from the given settings.

    `tables` is the `Corpus.tables` of a run whose text is prepared again.
    """
    template = tokenizer.chat_template if isinstance(tokenizer, Tokenizer) else None
    splits = split_texts(data, tables, template)
    if isinstance(tokenizer, Tokenizer):
        settings = TokenizerSettings(kind=tokenizer.kind)  # type: ignore[arg-type]
    else:
        settings, tokenizer = tokenizer, _build_tokenizer(splits["train"], tokenizer)
    tokenizer = _with_special_token_settings(tokenizer, data, splits["train"])
    train, train_sources = splits["train"].tokens_by_source(tokenizer)
    # Held-out text is tokenized whole, as `heldout eval` tokenizes any text.
    validation = splits["validation"].tokens(tokenizer)
    return Corpus(data, settings, splits, tokenizer, train, validation, train_sources)


def _with_special_token_settings(
    tokenizer: Tokenizer, data: DataSettings, train: Split
) -> Tokenizer:
    """Apply data.special_tokens and data.end_token, which a run stores in its tokenizer."""
    require(
        tokenizer.start_token_text is not None or not data.end_token,
        "data.end_token is for fine-tuning, with init_from=hf:NAME. A model that is trained from "
        "scratch has no end token. Leave it out.",
    )
    if not isinstance(tokenizer, PretrainedTokenizer):
        require(
            not data.special_tokens,
            f"data.special_tokens is for pretrained tokenizers, and a {tokenizer.kind} tokenizer "
            "has no special tokens. Leave it out, or use tokenizer=pretrained.",
        )
        return tokenizer
    closes_documents = data.end_token and len(train.document_ends) > 0
    if closes_documents and not tokenizer.end_ids:
        log.warning("This model has no end (EOS) token, so none is added after its documents.")
        closes_documents = False
    return tokenizer.with_conventions(
        special_tokens=data.special_tokens, closes_documents=closes_documents
    )


def _build_tokenizer(train: Split, settings: TokenizerSettings) -> Tokenizer:
    if settings.kind == "pretrained":
        require(settings.name, "tokenizer=pretrained needs tokenizer.name=NAME_OR_FILE.")
        return load_tokenizer(str(settings.name))
    key = [train.sha256, settings.model_dump()]
    content = cached_bytes("tokenizers", key, lambda: learn(train.path, settings).to_str().encode())
    return tokenizer_from_json(content.decode())
