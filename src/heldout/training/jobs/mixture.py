"""`model=mixture`: trains each member as a run of its own inside the folder, and mixes them."""

import dataclasses
import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from heldout.data.corpus import Corpus
from heldout.models.mixture import Member, MixtureModel
from heldout.models.neural import import_net
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.folder import Run, model_label
from heldout.runs.record import flatten
from heldout.scoring.model import LogProbs
from heldout.support import schema
from heldout.support.errors import log, require
from heldout.training.budget import automatic
from heldout.training.budget.automatic import LSTM_PATH, TRANSFORMER_PATH
from heldout.training.budget.planner import Planner
from heldout.training.config.settings import NGRAM_PATH, Settings
from heldout.training.jobs import mix, run_folder
from heldout.training.jobs.neural import NeuralJob
from heldout.training.jobs.ngram import NgramJob
from heldout.training.signals import stopping_at_once

_NAMES = {"lstm": LSTM_PATH, "transformer": TRANSFORMER_PATH}
_CUTOFFS = [512, 1000, 2000, 4000, 8000, 16000, 24000]  # as in configs/model/
_MOST_NETS = 8
# Once each net can have this many epochs, another net brings more than a longer run of one.
_EPOCHS_FOR_EACH = 16
_CLOSING_SECONDS, _SECONDS_PER_NET = 2.0, 0.6  # to fit the gates, to sample and to write


@dataclass(frozen=True)
class MixtureSettings:
    nets: Literal["auto"] | list[str] = "auto"
    order: Literal["auto"] | int = "auto"
    net: dict[str, Any] = field(default_factory=dict)
    # heldout writes what it chose for each net, and in `until` the share of the time by its end.
    members: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        require(self.nets, "model.nets is empty. Name a net, as in [lstm], or use model=ngram.")
        if self.order != "auto":
            NgramSettings(self.order)


class MixtureJob:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._own = own = schema.build(MixtureSettings, settings.model_arguments, "model.")
        usual = ["lstm"] * bool(settings.budget.minutes) + ["lstm", "transformer"]
        listed = usual if own.nets == "auto" else own.nets
        self._kinds = [_NAMES.get(name, name) for name in listed]
        for name in self._kinds:
            require("." in name, f"model.nets takes lstm, transformer or a class, not {name}.")
        known = {key for kind in self._kinds for key in _arguments_of(kind)}
        for key in own.net:
            require(key in known, schema.unknown_key(key, sorted(known), "model.net."))
        self._checked, *_ = [NeuralJob(self._net(index)) for index in range(len(self._kinds))]
        self.ranks, self._chosen = self._checked.ranks, [*(own.members or [])]
        self._trained: list[tuple[Run, Member, LogProbs]] = []

    def prepare(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._checked.prepare(corpus)  # for what it checks
        mix.require_weighable(corpus.validation, 1 + len(self._kinds))

    def together(self) -> AbstractContextManager[None]:
        return self._checked.meeting.held(early=True)

    def fit(self, run: Run | None) -> tuple[MixtureModel | None, LogProbs | None]:
        """Every rank trains each net. The one that has a `run` does the rest."""
        planner, index = Planner(self._corpus, self._checked, run), 0
        if run:
            self.settings = self.settings.with_choices({"out": str(run.folder)})
            self._count_ngrams(Run(run.members / "0-ngram"))
        while index < len(self._chosen) or self._choose_another(planner):
            self._write_config(run)
            self._train_net(index, planner, run)
            index += 1
        self._checked.meeting.part()
        if run is None:
            return None, None
        log.info("Weighing the %d members.", len(self._trained))
        runs, members, readings = zip(*self._trained, strict=True)
        with stopping_at_once():
            model, log_probs, shares = mix.fit_mixture(members, readings, self._corpus.validation)
        run.update_meta(training=mix.training_record(runs), members=shares)
        run.write_model(model.description(), model.weights())
        self.settings = self.settings.with_choices({"budget.by_steps": True})
        self._write_config(run)
        planner.clock.save()
        return model, log_probs

    def _count_ngrams(self, member: Run) -> None:
        if not member.finished:
            text = automatic.Text.of(self._corpus)
            model = automatic.ngram_for(text, self.settings.budget.minutes)
            model |= {} if self._own.order == "auto" else {"order": self._own.order}
            own = {"model": {"_target_": NGRAM_PATH, **model}, "out": str(member.folder)}
            job = NgramJob(self.settings.with_choices(own | {"sample_tokens": 0}))
            job.prepare(self._corpus)
            run_folder.write_whole(member, self._corpus, job.settings, job.fit)
        self._add(member)

    def _net(self, index: int) -> Settings:
        """The mixture's settings as those of one of its nets."""
        settings, kind = self.settings, self._kinds[index % len(self._kinds)]
        given = {key: value for key, value in self._own.net.items() if key in _arguments_of(kind)}
        kept = {key for key in settings.invocation.kept if not key.startswith("model.")}
        return dataclasses.replace(
            settings,
            model={
                "_target_": kind,
                **given,
                "head": {"cutoffs": _CUTOFFS} | given.get("head", {}),
            },
            seed=(settings.seed * 64 + index) % 2**32,
            out=None,
            resume=False,
            sample_tokens=0,
            invocation=dataclasses.replace(
                settings.invocation, kept=frozenset({*kept, *flatten(given, "model.")})
            ),
        )

    def _choose_another(self, planner: Planner) -> bool:
        index, budget = len(self._chosen), self.settings.budget
        settings, nets = self._net(index), len(self._kinds) - index
        if budget.by_steps:
            return False
        if not budget.minutes or settings.trainer.fast_dev_run:
            self._chosen += [automatic.for_short_text(settings, planner.text)] if nets else []
            return bool(nets)
        left = planner.seconds_left()
        seconds = left - _CLOSING_SECONDS - _SECONDS_PER_NET * (index + 1)
        if self._own.nets == "auto":
            if index == _MOST_NETS or (index and seconds < 0.1 * planner.clock.allowed):
                return False
            fitting = (
                count
                for count in range(2, _MOST_NETS - index + 1)
                if planner.epochs_in(settings, seconds / count) >= _EPOCHS_FOR_EACH
            )
            nets = max(fitting, default=1)
        if nets:
            choices = planner.plan(settings, seconds / nets, rereads=1)
            until = 1 - (left - seconds / nets) / planner.clock.allowed
            self._chosen.append(choices | {"until": round(until, 4)})
        return bool(nets)

    def _train_net(self, index: int, planner: Planner, run: Run | None) -> None:
        settings = self._net(index)
        choices = {
            key: value
            for key, value in self._chosen[index].items()
            if key != "until" and key not in settings.invocation.kept
        }
        name = f"{index + 1}-{model_label(settings.model['_target_'])}"
        out = self.settings.out
        member = Run(Run(Path(out).expanduser()).members / name) if out else None
        if member and not settings.trainer.fast_dev_run:
            settings = settings.with_choices({"out": str(member.folder), "resume": True})
        if not (member and member.finished and settings.resume):
            automatic.announce(f"member {name}", choices)
            settings = settings.with_choices(choices)
            spare = (1 - self._chosen[index].get("until", 1)) * planner.clock.allowed
            job = planner.paced_job(settings, spare, rereads=1)
            if run and member:
                run_folder.write_whole(member, self._corpus, settings, job.fit)
            else:
                job.fit(None)
        if run and member:
            if ends := member.config()["budget"]["ends"]:
                self._chosen[index]["budget.ends"] = ends
            self._add(member)
            planner.clock.save()

    def _add(self, run: Run) -> None:
        [member] = mix.members_of(run, run.folder.name, str(self._checked.device), True)
        self._trained.append((run, member, mix.score_member(member, self._corpus.validation)))

    def _write_config(self, run: Run | None) -> None:
        if run:
            run.write_config(
                self.settings.with_choices({"model.members": self._chosen}).to_config()
            )


def _arguments_of(kind: str) -> set[str]:
    return {*inspect.signature(import_net(kind, trust_code=True)).parameters, "head"}
