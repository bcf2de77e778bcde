"""Which members `model=mixture` has, and their settings: new ones, or those of its parent."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from heldout.data.corpus import Corpus
from heldout.models.neural import import_net, require_trust
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.folder import Run, model_label
from heldout.runs.record import flatten
from heldout.support import schema
from heldout.support.errors import require
from heldout.training.budget import automatic
from heldout.training.config.defaults import DEFAULT_NET, defaults_in
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Origins, Overrides, Settings
from heldout.training.config.subclasses import completed_section
from heldout.training.jobs import continuation
from heldout.training.parent import ParentNet, has_same_text, model_section, nets_of, parent_run

_SHIPPED_NETS = ("lstm", "transformer")
# The LSTM needs about this many times the transformer's training tokens to reach the same loss.
_LSTM_TOKENS_FOR_EQUAL_LOSS = 4


@dataclass(frozen=True)
class MixtureSettings:
    nets: Literal["auto"] | list[str] = "auto"
    order: Literal["auto"] | int = "auto"
    net: dict[str, Any] = field(default_factory=dict)
    # heldout writes its choices for each net here. `net` is the `model` section that they change.
    # With a time budget, `until` is the fraction of the time by which that net has to end.
    members: list[Overrides] | None = None

    def __post_init__(self) -> None:
        require(self.nets, "model.nets is empty. Name a net, as in [lstm], or use model=ngram.")
        if self.order != "auto":
            NgramSettings(self.order)


class MemberSettings:
    """Checks a mixture's `model` section, and derives the settings of each member from it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._mixture = schema.build(MixtureSettings, settings.model_arguments, "model.")
        self.choices = [*(self._mixture.members or [])]  # the job appends each further net's
        self._parent = _open_parent(settings)
        self._parent_nets = nets_of(self._parent) if self._parent else []
        self._net_sections = self._sections_of_parent() or self._new_sections()
        self.net_count = len(self._net_sections)  # unless the time budget chooses another
        known = {key for section in self._net_sections for key in _keys_of(section)}
        for key in self._mixture.net:
            require(key in known, schema.unknown_key(key, sorted(known), "model.net."))

    def parent_net(self, index: int) -> ParentNet | None:
        return self._parent_nets[index] if self._parent_nets else None

    @property
    def budget_chooses_nets(self) -> bool:
        """Whether the time budget decides how many nets there are."""
        is_open = self._mixture.nets == "auto" and not self._parent_nets
        return is_open and bool(self._settings.length.minutes)

    def keep_better_kind(self, tokens_per_second: Callable[[Settings], float]) -> None:
        """Make all further nets of the kind that this machine trains to the lower loss."""
        sections = self._net_sections
        # A key of model.net that only one kind has is a request for that kind.
        sections = [e for e in sections if self._mixture.net.keys() <= _keys_of(e)] or sections
        if len(sections) == 2:
            lstm, transformer = (
                tokens_per_second(self._net_settings(each, 0, self._settings)) for each in sections
            )
            sections = [sections[0 if lstm > _LSTM_TOKENS_FOR_EQUAL_LOSS * transformer else 1]]
        self._net_sections = sections

    def section(self, index: int) -> dict[str, Any]:
        """Return a net's `model` section, before `model.net` and any automatic choice."""
        section = self._net_sections[index % len(self._net_sections)]
        if self._parent_nets or index >= len(self.choices):
            return section
        saved: dict[str, Any] = self.choices[index].get("net") or self._older_section(index)
        is_replaced = self._mixture.nets != "auto" and saved["_target_"] != section["_target_"]
        return section if is_replaced else saved

    def _older_section(self, index: int) -> dict[str, Any]:
        """Return the section that a mixture used, from the time when none were recorded."""
        automatic_nets = ["lstm"] * bool(self._settings.length.minutes) + ["lstm", "transformer"]
        names = automatic_nets if self._mixture.nets == "auto" else self._mixture.nets
        section = _default_section(names[index % len(names)])
        return {"_target_": section["_target_"], "head": section["head"] | {"pointer": False}}

    def of_net(self, index: int, settings: Settings) -> Settings:
        """Return one net's settings before any automatic choice, given the mixture's."""
        return self._net_settings(self.section(index), index, settings)

    def _net_settings(self, section: dict[str, Any], index: int, settings: Settings) -> Settings:
        is_older = index < len(self.choices) and "net" not in self.choices[index]
        given = {k: v for k, v in self._mixture.net.items() if k in _keys_of(section)}
        typed = {key for key in settings.origins.typed if not key.startswith("model.")}
        parent = self.parent_net(index)
        start = str(parent.run.folder) if parent and parent.run else settings.init_from
        return dataclasses.replace(
            settings,
            init_from=start if parent else None,
            model=section | given | {"head": section["head"] | given.get("head", {})},
            seed=(settings.seed * 64 + index) % 2**32,
            out=None,
            resume=False,
            sample_tokens=0,
            context_mixing=False,  # the mixture itself holds the counts
            origins=Origins(
                typed=frozenset({*typed, *flatten(given, "model.")}),
                is_inherited=is_older and not parent,
            ),
        )

    def ngram_arguments(self, corpus: Corpus) -> list[dict[str, Any]]:
        """Return the settings of each n-gram: those of the parent's, or else of a new one."""
        chosen = automatic.ngram_settings(corpus, self._settings.length.minutes)
        typed = {} if self._mixture.order == "auto" else {"order": self._mixture.order}
        members = self._parent.model_description()["members"] if self._parent else []
        ngrams = [e["model"]["arguments"] for e in members if e["model"]["kind"] == "ngram"]
        is_same_text = self._parent and has_same_text(self._parent, corpus, "train")
        result = []
        for saved in ngrams:
            # A shorter budget must not count less of the text than the parent did.
            limit, earlier = chosen["max_tokens"], saved.get("max_tokens")
            if limit and (earlier or is_same_text):
                limit = earlier and max(limit, earlier)
            result.append(saved | {"max_tokens": limit} | typed)
        return result[: 1 if typed else None] or [chosen | typed]

    def _new_sections(self) -> list[dict[str, Any]]:
        names = _SHIPPED_NETS if self._mixture.nets == "auto" else self._mixture.nets
        return [_default_section(name) for name in names]

    def _sections_of_parent(self) -> list[dict[str, Any]]:
        """Return the `model` section of each net that goes on, and refuse a change of its shape."""
        sections = [model_section(net.description) for net in self._parent_nets]
        for section in sections:
            require_trust(section["_target_"], section, self._settings.trust_code)
            saved = flatten(section)
            for key, value in flatten(self._mixture.net).items():
                is_of_a_part = key.startswith(("mlp.", "attention."))  # absent unless replaced
                is_same = saved.get(key, None if is_of_a_part else value) == value
                require(
                    is_same or key.endswith(("dropout", "context")),
                    f"init_from keeps its mixture's nets, where {key} is {saved.get(key)}, not "
                    f"{value}. Only dropout and context can change: leave that override out.",
                )
        if sections and self._mixture.nets != "auto":
            classes = [section["_target_"] for section in sections]
            require(
                [section["_target_"] for section in self._new_sections()] == classes,
                f"init_from keeps its mixture's nets, {', '.join(map(model_label, classes))}. "
                "Leave model.nets out, and add any others with `heldout mix`.",
            )
        return sections


def _open_parent(settings: Settings) -> Run | None:
    """Return the mixture that this one continues, which it needs until it has finished."""
    if not settings.init_from:
        return None
    resumed = resumed_run(settings.out, settings.resume)
    if resumed and "continuation" in resumed.meta():
        require(
            continuation.is_parent(parent_run(settings.init_from), resumed),
            f"{resumed.folder} continues the mixture in {settings.init_from}, which is gone or has "
            "changed. Put it back there until this run has finished.",
        )
    return Run.open(settings.init_from)


def _default_section(name: str) -> dict[str, Any]:
    """Return the `model` section for an entry of `model.nets`: a shipped net's name, or a class."""
    if name in _SHIPPED_NETS:
        return defaults_in(f"model/{name}")
    require("." in name, f"model.nets takes lstm, transformer or a class, not {name}.")
    section = {"_target_": name, "head": defaults_in(f"model/{DEFAULT_NET}")["head"]}
    return completed_section(section, import_net(name, trust_code=True))


def _keys_of(section: dict[str, Any]) -> set[str]:
    return {*schema.parameters_of(import_net(section["_target_"], trust_code=True)), "head"}
