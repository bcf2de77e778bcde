"""Searches for the likeliest completions of a prompt to the end of a word, for `next --words`.

The search works on the bytes that tokens spell, so all the ways to spell a completion add up, and
a token may hold part of a character. docs/scoring.md defines a word and its probability.
"""

import codecs
import heapq
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from heldout.data.reading.chats import RenderedChat
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.learned import BYTE_OF_SYMBOL
from heldout.models.gate import Floats
from heldout.models.predictor import IncrementalPredictor, PromptCache, many_steps
from heldout.models.sampling import encode_prompt
from heldout.scoring.model import LogProbs
from heldout.scoring.scorer import require_no_nan
from heldout.scoring.token_text import REPLACEMENT_CHARACTER, decode_mid_text, decode_vocabulary
from heldout.support.errors import log, require

# A word, in the classes of `_class_of`. It has ended once a character follows that cannot join it.
_WORD = re.compile("a[am']*|tm*|h")
_JOINS = {"a": "am'", "t": "m"}
_ALONE = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "BOPOMOFO", "YI ")
_WITH_MARKS = ("THAI", "LAO ", "KHMER", "MYANMAR")
_MAX_RESPELLED_BYTES = 24
_MAX_TOKENS = 64  # of a completion, with the part of the prompt that is spelled again
_ROWS, _ROWS_PER_WORD = 4000, 400  # a search's limit, since text such as DNA has no likely word
# A sequence of subwords must have this share of the last listed word's probability to bring a new
# word into the list, and this share of a listed word's to be added to it.
_TO_ENTER, _TO_COUNT = 0.1, 1e-4
_SPELLINGS = 16  # of one beginning of the prompt, since a row of dashes has millions
_BEAM_RANGE = 0.02  # what is less likely than this share of a beam's best waits for another beam


@cache
def _class_of(character: str) -> str:
    """Return a letter for what a character does in a word, or a space if it is in none.

    `a` is a letter or digit, and `m` a combining mark. `h` and `t` are letters of scripts without
    spaces, such as Han and Thai.
    """
    category, name = unicodedata.category(character)[0], unicodedata.name(character, "")
    if category in "LN":
        return "h" if name.startswith(_ALONE) else "t" if name.startswith(_WITH_MARKS) else "a"
    if category == "M" or name in ("ZERO WIDTH JOINER", "ZERO WIDTH NON-JOINER"):
        return "m"
    return "'" if character in "'\N{RIGHT SINGLE QUOTATION MARK}" else " "


def _whole_characters(content: bytes) -> str:
    """Decode the bytes, and leave out a last character that further bytes could complete."""
    return codecs.utf_8_decode(content, "replace", False)[0]


class _Vocabulary:
    """The bytes that each token spells."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._has_words, texts = tokenizer.kind == "word", decode_vocabulary(tokenizer, size)
        self.has_subwords = tokenizer.kind not in ("char", "word")
        self.spellings = [text.encode() for text in texts]
        # These end a word, and no completion goes through them.
        barred = {*tokenizer.special_ids, *tokenizer.end_ids, tokenizer.unknown_id}
        for piece, token in tokenizer.vocabulary.items():
            is_partial = token < size and REPLACEMENT_CHARACTER in texts[token]
            if token < size and (token in barred or (is_partial and tokenizer.kind == "char")):
                self.spellings[token] = b""
            elif self._has_words:
                self.spellings[token] = b" " + piece.encode()
            elif is_partial and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                self.spellings[token] = bytes.fromhex(piece[3:5])
            elif is_partial and set(piece) <= BYTE_OF_SYMBOL.keys():
                self.spellings[token] = bytes(map(BYTE_OF_SYMBOL.__getitem__, piece))
        self.is_text = np.array([bool(each) for each in self.spellings])
        self._order = sorted(np.flatnonzero(self.is_text).tolist(), key=self.spellings.__getitem__)
        self._sorted = [self.spellings[token] for token in self._order]
        # For each kind of word, the tokens whose first character ends it, [vocabulary].
        firsts = [
            self.classes(_whole_characters(each)[:1]) if each else " " for each in self.spellings
        ]
        self.ending = {k: np.array([e not in joins for e in firsts]) for k, joins in _JOINS.items()}
        self.ending["partial"] = np.array([not b"\x80" <= e < b"\xc0" for e in self.spellings])
        self.is_partial = np.array([REPLACEMENT_CHARACTER in text for text in texts])

    def classes(self, text: str) -> str:
        if self._has_words:  # its own words stay whole
            return re.sub(r"\s", " ", re.sub(r"\S", "a", text))
        return "".join(map(_class_of, text))

    def matching(self, rest: bytes) -> list[int]:
        """Return the tokens that spell a beginning of `rest`, or all of it and perhaps more."""
        bounds = [(rest[:end], rest[:end] + b"\0") for end in range(1, len(rest))]
        bounds.append((rest, rest + b"\xff" * 4))
        spans = ([bisect_left(self._sorted, each) for each in pair] for pair in bounds)
        return [token for low, high in spans for token in self._order[low:high]]


_vocabulary_of = lru_cache(maxsize=2)(_Vocabulary)


class _Node(NamedTuple):
    text: bytes
    probability: float
    kind: str = ""  # the class of the first letter of its unfinished word, if it has one
    tokens: tuple[int, ...] = ()


class _Search:
    """A beam search that backtracks, so that it misses no sequence above a rising threshold.

    Every text begins with `prompt`, or is a beginning of it. If there are `listed` texts, only they
    are followed, each down to the probability that is given with it.
    """

    def __init__(
        self,
        start: IncrementalPredictor,
        vocabulary: _Vocabulary,
        prompt: bytes,
        top: int,
        listed: dict[bytes, float],
    ) -> None:
        self.start, self.vocabulary, self.prompt = start, vocabulary, prompt
        self.top, self.listed, self.characters = top, listed, len(_whole_characters(prompt))
        self.rows_left = _ROWS + _ROWS_PER_WORD * top
        self.found = defaultdict[bytes, float](float)  # each whole text's probability
        self.total = self.threshold = 0.0  # `total` is that of all the texts that have the prompt
        self._next_ranking: float = top
        # For each length of a beginning of the prompt, its likeliest spellings' probabilities.
        self._spellings = defaultdict[int, list[float]](lambda: [0.0] * _SPELLINGS)
        self._last, self._last_rows = start, dict[tuple[int, ...], int]()

    def best(self, number: int) -> list[bytes]:
        return heapq.nlargest(number, self.found, key=self.found.__getitem__)

    def explore(self, beam: list[_Node]) -> None:
        """Follow these texts, which have equally many tokens."""
        children = np.exp(require_no_nan(self._read(beam)), dtype=float)  # [rows, vocabulary]
        children *= np.array([[node.probability] for node in beam])
        for node, own in zip(beam, children, strict=True):
            self._settle(node, own)
        if not self.listed and len(self.found) >= self._next_ranking:
            share = _TO_ENTER if self.vocabulary.has_subwords else 1
            self.threshold = share * self.found[self.best(self.top)[-1]]
            self._next_ranking = 1.02 * len(self.found)  # an earlier threshold is still safe
        children *= self.vocabulary.is_text
        rows, tokens = (children > self.threshold).nonzero()
        order, depth = np.argsort(children[rows, tokens]), len(beam[0].tokens)
        waiting = list(zip(rows[order].tolist(), tokens[order].tolist(), strict=True))
        while longer := self._next_beam(
            beam, children, waiting, self.start.rows_at_once(depth + 1)
        ):
            if depth == _MAX_TOKENS or self.rows_left <= 0:
                return
            self.rows_left -= len(longer)
            self.explore(longer)

    def _read(self, beam: list[_Node]) -> LogProbs:
        """Return the log-probabilities [rows, vocabulary] after each text.

        A KV cache can be large, so only the last beam's is kept. Backtracking reads anew.
        """
        if not beam[0].tokens:
            return self.start.log_probs
        if all(node.tokens[:-1] in self._last_rows for node in beam):
            self._last = self._last.select([self._last_rows[node.tokens[:-1]] for node in beam])
            unread = [node.tokens[-1:] for node in beam]
        else:
            self._last, unread = self.start.select([0] * len(beam)), [e.tokens for e in beam]
        self._last_rows = {node.tokens: row for row, node in enumerate(beam)}
        return self._last.feed(unread)

    def _next_beam(
        self, beam: list[_Node], children: Floats, waiting: list[tuple[int, int]], size: int
    ) -> list[_Node]:
        """Take the likeliest (row, token) off `waiting`, and count those that end a word."""
        longer: list[_Node] = []
        least = self.threshold
        while waiting and len(longer) < size and (probability := children[waiting[-1]]) > least:
            row, token = waiting.pop()
            text = beam[row].text + self.vocabulary.spellings[token]
            characters = _whole_characters(text)
            classes = self.vocabulary.classes(characters)
            # The first word that reaches past the prompt.
            word = next((e for e in _WORD.finditer(classes) if e.end() > self.characters), None)
            if REPLACEMENT_CHARACTER in characters[self.characters : word.end() if word else None]:
                continue
            if word and (word.end() < len(classes) or word[0] == "h"):
                self.found[characters[: word.end()].encode()] += probability
            else:
                kind = word[0][0] if word else ""
                longer.append(_Node(text, probability, kind, (*beam[row].tokens, token)))
                least = max(least, probability * _BEAM_RANGE)
        return longer

    def _settle(self, node: _Node, children: Floats) -> None:
        """Count the next tokens that end a word at once. Zero those, and all that lead nowhere."""
        vocabulary, text, targets = self.vocabulary, node.text, self.listed
        if len(text) < len(self.prompt):
            for token in vocabulary.matching(self.prompt[len(text) :]):
                length = len(text) + len(vocabulary.spellings[token])
                if length <= len(self.prompt):
                    # Spellings of one text go on much alike, so the likeliest stand for all.
                    heap = self._spellings[length]
                    children[token] *= heapq.heappushpop(heap, children[token]) < children[token]
                self.total += children[token] * (length >= len(self.prompt))
            targets = targets or {self.prompt: 0.0}
        elif node.kind:
            whole = _whole_characters(text).encode()
            # After part of a character, all but its further bytes leave an invalid one.
            ends = vocabulary.ending[node.kind if whole == text else "partial"]
            if probability := children @ ends:
                self.found[whole] += probability
            children[ends] = 0
        if targets:
            is_kept = np.zeros(len(children), bool)
            for target, least in targets.items():
                if text.startswith(target):  # a split character may yet end it
                    is_kept |= vocabulary.is_partial & (children > least)
                elif target.startswith(text):
                    tokens = vocabulary.matching(target[len(text) :])
                    is_kept[tokens] |= children[tokens] > least
            children *= is_kept


def likeliest_words(
    prompts: PromptCache, prompt: str, top: int, heals: bool = True
) -> dict[str, Any]:
    """Return the likeliest completions as `words`, and whether the search was `cut_short`."""
    tokenizer = prompts.model.tokenizer
    with many_steps(prompts.model):
        ids, tail = _split(tokenizer, prompt, heals)
        start = prompts.after([tokenizer.start_id, *ids])
        vocabulary = _vocabulary_of(tokenizer, start.log_probs.shape[1])
        before = re.split(r"\s", tokenizer.decode(ids[-_MAX_TOKENS:]))[-1].encode()
        search = _Search(start, vocabulary, before + tail, top, {})
        search.explore([_Node(before, 1.0)])
        listed, is_cut_short = search.best(2 * top), search.rows_left <= 0
        if listed and vocabulary.has_subwords:  # add up the less likely spellings too
            floors = {text: _TO_COUNT * search.found[text] for text in listed}
            search = _Search(start, vocabulary, before + tail, top, floors)
            search.explore([_Node(before, 1.0)])
    if heals and not listed:  # as when no word of a word model begins like the prompt's last
        return likeliest_words(prompts, prompt, top, heals=False)
    require(listed, "This model finds no word after that prompt. Try another.")
    if is_cut_short := is_cut_short or search.rows_left <= 0:
        log.warning(
            "The search was cut short: it may miss words, and part of a word's probability."
        )
    # Any token of a word model can follow a space, even one that stands for an unknown word.
    is_open = not tail or (tokenizer.kind == "word" and tail == b" ")
    total, words = 1.0 if is_open else search.total, []
    for text in sorted(filter(search.found.get, listed), key=lambda e: -search.found[e])[:top]:
        *_, word = _WORD.finditer(vocabulary.classes(text.decode()))
        added = text.decode()[search.characters :]
        if tokenizer.kind == "word":  # which writes no space beside a line end
            added = added.replace(" \n", "\n").replace("\n ", "\n")
        found = {"text": added, "word": text.decode()[word.start() :]}
        words.append(found | {"probability": float(search.found[text] / total)})
    return {"words": words, "cut_short": is_cut_short}


def _split(tokenizer: Tokenizer, prompt: str, heals: bool) -> tuple[list[int], bytes]:
    """Return the prompt's tokens that stay as they are, and the rest, which is spelled again."""
    if tokenizer.kind == "word":
        last = prompt.split()[-1] if prompt[-1:].strip() else ""
        if heals or not last:
            return encode_prompt(tokenizer, prompt.removesuffix(last)), b" " + last.encode()
    ids = encode_prompt(tokenizer, prompt)
    if not heals or tokenizer.kind == "char" or isinstance(prompt, RenderedChat):
        return ids, b""
    kept, tail = len(ids), ""
    while kept and ids[kept - 1] not in {*tokenizer.special_ids, tokenizer.unknown_id}:
        kept -= 1
        [tail] = decode_mid_text(tokenizer, [ids[kept:]])
        is_enough = tail[:1].isspace() or len(tail.encode()) >= _MAX_RESPELLED_BYTES
        if is_enough and not tail.startswith(REPLACEMENT_CHARACTER):
            break
    if prompt[-1:].isspace() and tail[-1:].strip():  # the tokenizer drops a last space
        return ids, b" "
    return ids[:kept], tail.encode()
