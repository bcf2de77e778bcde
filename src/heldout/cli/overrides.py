"""Protects paths and other free text from Hydra's override grammar."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

_PATH_KEYS = {"data.path", "data.validation", "data.test", "data.dataset", "out", "init_from"}
_TEXT_KEYS = {
    "data.column",
    "data.separator",
    "data.encoding",
    "data.configuration",
    "data.revision",
}
_OVERRIDE = re.compile(r"~[\w./@]+|[+~]*[\w./@]+=.*", re.DOTALL)


def for_hydra(arguments: list[str]) -> list[str]:
    """Overrides first, quoted where they need it, then flags: Hydra cannot take them mixed."""
    sweeping = "--multirun" in arguments or "-m" in arguments
    overrides = [_protect(each, sweeping) for each in arguments if _OVERRIDE.fullmatch(each)]
    # Hydra cannot set a group to null, which these two are by default.
    overrides = [each for each in overrides if each not in ("logger=null", "experiment=null")]
    return overrides + [each for each in arguments if not _OVERRIDE.fullmatch(each)]


def _protect(override: str, sweeping: bool) -> str:
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals or name not in _PATH_KEYS | _TEXT_KEYS:
        return override
    if name == "out" and value.startswith("~/"):  # Hydra makes a sweep's folder itself
        value = os.path.expanduser(value)
    if name in _PATH_KEYS and os.path.exists(os.path.expanduser(value)):
        return f"{key}={_quoted(value)}"
    hydra_syntax = value == "null" or "${" in value or re.fullmatch(r"(['\"]).*\1", value)
    if hydra_syntax:
        return override
    choices = value.split(",") if sweeping and name not in ("out", "data.separator") else [value]
    return f"{key}={','.join(map(_quoted, choices))}"


def _quoted(text: str) -> str:
    # ${...} would expand even in quotes. Backslashes before it are doubled to stay themselves.
    escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()
