"""Which text to use, how to split it, and which tokenizer to read it with."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from heldout.data.reading.files import expand_home, short_names
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.sources import cached_copy, compile_separator
from heldout.support import schema
from heldout.support.errors import HeldoutError, require

DEFAULT_RATIOS = [0.9, 0.1]
MAX_VALIDATION_BYTES = 1_500_000  # more would cost time, and narrow an interval but little
_LOCATION_KEYS = ("path", "validation", "test", "dataset")
# These keys change the tokens, and leave the text and its hash as they are.
TOKENIZING_KEYS = ("special_tokens", "end_token")
_WHOLE_CORPUS_KEYS = ("sources", "score_repeats", *TOKENIZING_KEYS)  # which a source cannot have
_SPLITTING_KEYS = {"split", "split_by", "separator", "shuffle", "split_version"}
_READING_KEYS = set(vars(ReadOptions()))
_KEYS_BY_NAME = {
    "custom": {"path", "validation", "test", *_SPLITTING_KEYS, *_READING_KEYS},
    "hub": {"dataset", "configuration", "revision", "column", *_SPLITTING_KEYS},
}


class DataSettings(schema.Section):
    """The `data` section of a configuration. configs/data/custom.yaml describes its keys."""

    name: Literal[
        "tinyshakespeare",
        "wikitext-2",
        "wikitext-2-raw",
        "wikitext-103",
        "text8",
        "ptb",
        "python-docs",
        "custom",
        "hub",
    ] = "custom"
    path: str | list[str] | None = None
    validation: str | None = None
    test: str | None = None
    split: list[schema.NonNegativeFloat] | None = None
    split_by: Literal["auto", "contiguous", "document", "line", "sentence"] = "auto"
    split_version: Literal[1, 2] = 2  # of the rules that find the files and split them
    separator: str | None = None
    column: str | None = None
    encoding: str | None = None
    dataset: str | None = None
    configuration: str | None = None
    revision: str | None = None
    shuffle: bool = False
    delimiter: str | None = None
    header_row: schema.NonNegativeInt | None = None
    sheet: str | None = None
    special_tokens: bool = False
    end_token: bool = False
    score_repeats: bool = False
    sources: dict[str, Any] = Field(default={})  # each one's keys and weight, by its name

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        require(
            len(self.ratios) in (2, 3) and math.isclose(sum(self.ratios), 1),
            "data.split must be two or three ratios that sum to 1, such as [0.9,0.1] or "
            f"[0.8,0.1,0.1]. {self.ratios} sums to {sum(self.ratios):g}.",
        )
        require(
            all(self.ratios) or self.only_trains,
            "A ratio of 0 is only for a source that is not validated on, as in "
            "+data.sources.NAME.split=[1,0]. For no test split, give two ratios.",
        )
        require(
            self.name != "custom" or self.path or self.sources, "data=custom needs data.path=FILE."
        )
        require(self.name != "hub" or self.dataset, "data=hub needs data.dataset=OWNER/NAME.")
        usable = {"name", "split_version", *_WHOLE_CORPUS_KEYS, *_KEYS_BY_NAME.get(self.name, ())}
        for key in self.model_dump(exclude_defaults=True):
            require(
                key in usable or (key == "split" and self.only_trains),
                f"data.{key} does not apply to data={self.name}. For your text, use data=custom.",
            )
        if self.separator is not None:
            compile_separator(self.separator)
            require(self.split_by == "document", "data.separator needs data.split_by=document.")
        sources = self.named_sources()
        require(
            not self._has_own_text or all(sources[name].only_trains for name in self.sources),
            "Beside data.path or a data set, a source can only be trained on, with "
            "+data.sources.NAME.split=[1,0]. To validate on each text, leave data out, and write "
            "each as +data.sources.NAME.path=PATH or +data.sources.NAME.name=CORPUS.",
        )
        require(
            not (sources and (self.validation or self.test)) or isinstance(self.path, str),
            "With several sources, each ready-made split belongs to one of them. Write "
            "+data.sources.NAME.path=PATH +data.sources.NAME.validation=FILE.",
        )
        return self

    @property
    def ratios(self) -> list[float]:
        return DEFAULT_RATIOS if self.split is None else self.split

    @property
    def only_trains(self) -> bool:
        return not any(self.ratios[1:])

    @property
    def has_one_text(self) -> bool:
        """Whether all held-out text is from one text, to which sources may add training text."""
        return self._has_own_text and not isinstance(self.path, list)

    @property
    def _has_own_text(self) -> bool:
        return bool(self.path) or self.name != "custom"

    @property
    def leaves_out_repeats(self) -> bool:
        """Named corpora are scored whole, so that their results compare with published ones."""
        return (self.name in _KEYS_BY_NAME or bool(self.sources)) and not self.score_repeats

    @property
    def max_validation_bytes(self) -> int | None:
        """The cap on the validation text, which stated ratios or a contiguous split lift."""
        is_capped = self.split is None and self.split_by != "contiguous"
        return MAX_VALIDATION_BYTES if is_capped else None

    @property
    def label(self) -> str:
        if self.name == "python-docs":
            return "Python's documentation (pydoc_data.topics)"
        if names := list(self.named_sources()):
            return " + ".join(names) if len(names) <= 4 else f"{len(names)} sources"
        return self.dataset or (Path(str(self.path)).name if self.path else self.name)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each source that has one."""
        stated = {name: keys.get("weight") for name, keys in self.sources.items()}
        return {name: weight for name, weight in stated.items() if weight is not None}

    @property
    def locations(self) -> list[str]:
        """Every path and data set that the settings name, those of the sources included."""
        if sources := self.named_sources():
            return [place for source in sources.values() for place in source.locations]
        return [getattr(self, key) for key in _LOCATION_KEYS if getattr(self, key)]

    def named_sources(self) -> dict[str, "DataSettings"]:
        """Return the settings of each source, in the order of the text, or {} for a single text.

        Named sources are sorted, so that the order of the overrides does not change the text.
        """
        own: dict[str, Any] = {}
        if isinstance(paths := self.path, list):
            require(len(set(paths)) == len(paths), "data.path lists a path twice. Leave one out.")
            own = {k: {"path": v} for k, v in zip(short_names(paths), paths, strict=True)}
        elif self.sources and self._has_own_text:
            keys = self.model_dump(exclude_defaults=True, exclude=set(_WHOLE_CORPUS_KEYS))
            own = {short_names([paths or self.dataset or self.name])[0]: keys}
        for name in own.keys() & self.sources.keys():
            raise HeldoutError(f"Two sources are called {name}. Rename data.sources.{name}.")
        sources = own | dict(sorted(self.sources.items()))
        return {name: self._source(name, keys) for name, keys in sources.items()}

    def with_absolute_paths(self) -> "DataSettings":
        """Return these settings with absolute paths, and with a saved copy in place of a pipe."""

        def absolute(location: Any) -> Any:
            if not isinstance(location, str):
                return location and [absolute(each) for each in location]
            if location == "-" or Path(location).is_fifo():
                return str(cached_copy(location, ReadOptions.of(self)).absolute())
            return str(expand_home(location).absolute())

        sources = {}
        for name, keys in self.sources.items():
            source = self._source(name, keys).with_absolute_paths()
            sources[name] = keys | {k: getattr(source, k) for k in _LOCATION_KEYS if k in keys}
        local = self.dataset is not None and expand_home(self.dataset).exists()
        return self.replace(
            path=absolute(self.path),
            validation=absolute(self.validation),
            test=absolute(self.test),
            dataset=absolute(self.dataset) if local else self.dataset,
            sources=sources,
        )

    def _source(self, name: str, keys: Any) -> "DataSettings":
        """Check one source's keys. Those of `data` that say how to read and split are defaults."""
        section = f"data.sources.{name}"
        own = dict(keys) if isinstance(keys, Mapping) else {}
        require(
            name and isinstance(own.get("path") or own.get("dataset") or own.get("name"), str),
            f"{section} names no text. Give it one file, folder or glob as +{section}.path=PATH, "
            f"or add +{section}.dataset=OWNER/NAME.",
        )
        schema.check(own.pop("weight", None), schema.PositiveFloat | None, f"{section}.weight")
        known = [key for key in DataSettings.model_fields if key not in _WHOLE_CORPUS_KEYS]
        for key in own.keys() - known:
            raise HeldoutError(schema.unknown_key(key, [*known, "weight"], f"{section}."))
        kind = own.setdefault("name", "hub" if own.get("dataset") else "custom")
        shared = (_SPLITTING_KEYS | _READING_KEYS) & _KEYS_BY_NAME.get(str(kind), set())
        if own.get("split_by", "document") != "document":
            shared -= {"separator"}
        values = {key: getattr(self, key) for key in {*shared, "end_token"}} | own
        try:
            return schema.build(DataSettings, values, f"{section}.")
        except HeldoutError as error:
            raise HeldoutError(f"In the source {name}: {error}") from None


class TokenizerSettings(schema.Section):
    """The `tokenizer` section of a configuration."""

    kind: Literal["char", "word", "bpe", "pretrained"] = "char"
    min_count: schema.PositiveInt = 1
    vocab_size: int | None = None
    name: str | None = None  # a pretrained tokenizer's Hub name, folder or file
    # How BPE splits a text: as Qwen 3.5 and llama.cpp do, or in heldout's own way.
    pattern: Literal["qwen35"] | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        unused = ["min_count", "vocab_size"] if self.kind == "pretrained" else ["name"]
        unused += [] if self.kind == "bpe" else ["pattern"]
        for key in self.model_dump(exclude_defaults=True).keys() & unused:
            raise HeldoutError(f"tokenizer.{key} does not apply to tokenizer={self.kind}.")
        smallest = 3 if self.kind == "word" else 256
        require(
            self.vocab_size is None or self.vocab_size >= smallest,
            f"tokenizer.vocab_size must be at least {smallest} for {self.kind}.",
        )
        return self
