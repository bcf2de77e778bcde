"""Warns, once each, of the ways in which a pretrained tokenizer can misread a user's text."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from tokenizers import AddedToken

from heldout.data.tokenizers.base import Ids
from heldout.support.errors import log


class TextChecks:
    def __init__(
        self, added_tokens: Mapping[int, AddedToken], unknown_id: int | None, special_tokens: bool
    ) -> None:
        """`special_tokens` says that markers are read as their tokens, which needs no warning."""
        self.markers = {i: each.content for i, each in sorted(added_tokens.items()) if each.special}
        self._unknown_id = unknown_id
        self._looks_for_markers = bool(self.markers) and not special_tokens
        self._looks_for_start_token = special_tokens
        self._looks_for_loss = True

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.markers.values())))

    def warn_of_markers(self, texts: Iterable[str]) -> None:
        """Warn if a text spells a special token, such as <|im_start|>, that is read as text."""
        if not self._looks_for_markers:
            return
        if found := next(filter(None, map(self._marker_pattern.search, texts)), None):
            self._looks_for_markers = False
            log.warning(
                "The text holds %s, one of this tokenizer's special tokens, and it is read as "
                "plain text. To read such markers as special tokens, add --special-tokens "
                "(data.special_tokens=true when training).",
                found[0],
            )

    def warn_of_second_start_token(self, texts: Iterable[str], start_token: str | None) -> None:
        """Warn if a text begins with the start token, as the output of a chat template may."""
        if not self._looks_for_start_token or start_token not in self.markers.values():
            return
        if any(text.startswith(str(start_token)) for text in texts):
            self._looks_for_start_token = False
            log.warning(
                "The text begins with %s, the start token that heldout puts before every text "
                "(except under --protocol hf). Remove it, or the model sees it twice.",
                start_token,
            )

    def check_round_trip(self, text: str, ids: Ids, decoded: str) -> bool:
        """Return whether `ids` decode to `text`, and warn if they lose a part of it."""
        # Llama's decoder strips the space that its encoder adds, and so a text's own first space.
        if text in (decoded, " " + decoded):
            return True
        adds_spaces = len(decoded) > len(text) and decoded.replace(" ", "") == text.replace(" ", "")
        has_unknown = self._unknown_id is not None and self._unknown_id in ids  # reported already
        if self._looks_for_loss and not adds_spaces and not has_unknown:
            self._looks_for_loss = False
            same = next((i for i, c in enumerate(text) if decoded[i : i + 1] != c), len(text))
            around = slice(max(0, same - 10), same + 10)
            log.warning(
                "This tokenizer drops or changes part of the text: %r is read as %r. What it "
                "loses is never predicted, so the perplexity is too low for the text as written, "
                "and there are no bits per byte.",
                text[around],
                decoded[around],
            )
        return False
