"""The record of how a text was scored."""

from dataclasses import dataclass, fields
from typing import Any

from heldout.support.files import sha256


@dataclass(frozen=True)
class ScoringProtocol:
    """Everything beside the model's weights that affects a result."""

    text_sha256: str
    tokenizer_sha256: str
    tokenizer: str
    window: int | None
    stride: int | None
    precision: str
    name: str = "heldout"
    mixing: str | None = None  # where a mixture's weights come from
    adapt: str | None = None  # how the model learned from the text that it had scored
    per: str | None = None  # "line" or "document", if each was scored alone
    # Where a pretrained model's start token stands: in "every window" or the "first window".
    start_token: str | None = None
    start_token_text: str | None = None  # that token, if it is known
    start_token_overridden: bool = False  # whether it is another one than the model's own
    special_tokens: bool = False  # whether markers such as <|endoftext|> were read as special
    end_token: bool = False  # whether the model's end token was scored after each document
    no_end_token: bool = False  # whether --no-end-token left out those that the run would score
    tokenizer_rules_sha256: str | None = None  # of a pretrained tokenizer's merges and normaliser
    revision: str | None = None  # the commit of a model on the Hub
    repeats_left_out: bool = False  # whether text that the model was trained on does not count

    @property
    def variant(self) -> tuple[str | None, ...]:
        """The options that change one model's result on one text, other than `name` and window."""
        start = self.start_token_text if self.start_token_overridden else None
        return (
            *(self.per, self.start_token, self.adapt),
            start and f"start-{sha256(start.encode())[:8]}",  # a token's text is no file name
            "special-tokens" if self.special_tokens else None,
            "no-end-token" if self.no_end_token else None,
        )

    @property
    def label(self) -> str:
        """A file name that tells apart the ways in which one model can score one text."""
        spans = self.window and f"window{self.window}-stride{self.stride}"
        parts = self.name, spans, *self.variant
        return "-".join(str(each).replace(" ", "-") for each in parts if each)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, without the optional ones that do not apply."""
        optional = {each.name for each in fields(self) if each.default in (None, False)}
        return {key: value for key, value in vars(self).items() if value or key not in optional}
