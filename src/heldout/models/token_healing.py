"""Token healing: finds the tokens that could stand across the end of a prompt.

A prompt that stops inside a word, such as "this Licen", is tokenized in a way that the model never
saw before the rest of that word. So its end is cut off, and the model chooses a token that begins
with the text that was cut, such as " License".
"""

from typing import NamedTuple

from heldout.scoring.model import LanguageModel
from heldout.scoring.token_text import decode_mid_text, vocabulary_texts

_MAX_CUT_CHARACTERS = 32


class Cut(NamedTuple):
    """One place at which the last token of a prompt could begin."""

    kept_ids: tuple[int, ...]  # the prompt before that place
    removed_text: str  # the prompt after it
    candidates: list[int]  # the tokens whose text begins with `removed_text`


def find_cuts(model: LanguageModel, prompt: str) -> list[Cut]:
    """Return every cut of a prompt, or none if the prompt must be left as it is."""
    tokenizer = model.tokenizer
    if not prompt or tokenizer.kind in ("char", "word"):  # a prompt cannot end inside their tokens
        return []
    ids = tokenizer.encode(prompt).tolist()
    # A special token is never cut, and plain text is never completed to one.
    reserved = tokenizer.special_ids | {tokenizer.unknown_id}
    fixed = max((index + 1 for index, token in enumerate(ids) if token in reserved), default=0)
    ends = range(max(0, len(prompt) - _MAX_CUT_CHARACTERS), len(prompt))
    shorter = [each.tolist() for each in tokenizer.encode_each([prompt[:end] for end in ends])]
    beginnings = list(dict.fromkeys(map(tuple, [ids[:-1], *shorter])))
    # Decoded texts are compared, since a tokenizer may add a space or change the case.
    whole, *kept_texts = decode_mid_text(tokenizer, [ids, *beginnings])
    texts = vocabulary_texts(model)
    tokens = [i for i, text in enumerate(texts) if whole[-1:] in text and i not in reserved]
    cuts = []
    for kept_ids, kept_text in zip(beginnings, kept_texts, strict=True):
        removed = whole[len(kept_text) :]
        if removed and whole.startswith(kept_text) and kept_ids[:fixed] == tuple(ids[:fixed]):
            cuts.append(Cut(kept_ids, removed, [i for i in tokens if texts[i].startswith(removed)]))
    # The prompt's own tokens must remain a choice. They are not if the last is part of a character.
    has_own = ids and any(c.kept_ids == tuple(ids[:-1]) and ids[-1] in c.candidates for c in cuts)
    return [cut for cut in cuts if cut.candidates] if has_own else []
