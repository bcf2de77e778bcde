"""Hashes that say whether two pretrained tokenizers are the same.

The vocabulary and the rules are hashed apart, since older runs recorded only the vocabulary's hash.
"""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from heldout.support.files import sha256

# These settings change no token id. heldout turns BPE dropout off.
_IGNORED = ("trim_offsets", "dropout")


def vocabulary_sha256(vocabulary: Mapping[str, int]) -> str:
    return sha256("\0".join(sorted(vocabulary, key=vocabulary.__getitem__)).encode())


def rules_sha256(backend: tokenizers.Tokenizer) -> str:
    """Hash what turns a text into tokens: normalizer, pre-tokenizer, merges and added tokens."""
    content = json.loads(backend.to_str())
    model = content["model"]
    # A Unigram model's vocabulary holds the scores by which it segments a text.
    scores = [round(score, 6) for _, score in model["vocab"]] if model["type"] == "Unigram" else []
    rules = {
        "normalizer": _steps(content["normalizer"]),
        "pre_tokenizer": _steps(content["pre_tokenizer"]),
        "model": _without_defaults(model | {"vocab": scores}),
        "added": [_without_defaults(e) for e in content["added_tokens"] if not e["special"]],
    }
    return sha256(json.dumps(rules, sort_keys=True).encode())


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List a normalizer's or pre-tokenizer's steps, however its Sequences are nested."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [_without_defaults(component)]
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the unset settings, which one library writes as null and another as "" or false."""
    return {key: value for key, value in settings.items() if value and key not in _IGNORED}
