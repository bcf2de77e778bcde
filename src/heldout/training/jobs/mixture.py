"""`model=mixture`: trains each member as a run of its own inside the folder, and mixes them."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from heldout.data.corpus import Corpus
from heldout.models.mixture import Member
from heldout.models.neural import import_net
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.folder import Run, model_label
from heldout.runs.record import flatten, requested_config
from heldout.scoring.model import LogProbs
from heldout.support import schema
from heldout.support.errors import log, require
from heldout.training.budget import automatic
from heldout.training.config.defaults import DEFAULT_NET, defaults_in
from heldout.training.config.settings import NGRAM_PATH, Origins, Overrides, Settings
from heldout.training.jobs import mix_runs, run_folder
from heldout.training.jobs.base import Job, TrainedModel
from heldout.training.jobs.neural import NeuralJob
from heldout.training.jobs.ngram import NgramJob
from heldout.training.signals import stopping_at_once

_SHIPPED_NETS = ("lstm", "transformer")
_MAX_NETS = 8
# Once each net can have this many epochs, another net gains more than a longer run of one.
_EPOCHS_FOR_EACH_NET = 16
_CLOSING_SECONDS, _CLOSING_SECONDS_PER_NET = 2.0, 0.6  # to fit the gates, to sample and to write


@dataclass(frozen=True)
class MixtureSettings:
    nets: Literal["auto"] | list[str] = "auto"
    order: Literal["auto"] | int = "auto"
    net: dict[str, Any] = field(default_factory=dict)
    # heldout writes its choices for each net here. With a time budget, `until` is the fraction of
    # the time by which that net has to end.
    members: list[Overrides] | None = None

    def __post_init__(self) -> None:
        require(self.nets, "model.nets is empty. Name a net, as in [lstm], or use model=ngram.")
        if self.order != "auto":
            NgramSettings(self.order)


class MixtureJob(Job):
    """Every rank trains each net. The first rank also counts the n-gram and fits the gates."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._mixture = schema.build(MixtureSettings, settings.model_arguments, "model.")
        automatic_nets = ["lstm"] * bool(settings.length.minutes) + ["lstm", "transformer"]
        names = automatic_nets if self._mixture.nets == "auto" else self._mixture.nets
        self._net_sections = [_default_section(name) for name in names]
        known = {key for section in self._net_sections for key in _keys_of(section)}
        for key in self._mixture.net:
            require(key in known, schema.unknown_key(key, sorted(known), "model.net."))
        # Constructing each job checks its settings. All nets share the first job's process group.
        self._first_job, *_ = [NeuralJob(self._net_settings(index)) for index in range(len(names))]
        self.process_group = self._first_job.process_group
        self.world_size = self._first_job.world_size
        self._choices_per_net = [*(self._mixture.members or [])]
        self._trained: list[tuple[Run, Member, LogProbs]] = []

    def build(self, corpus: Corpus) -> None:
        self._corpus = corpus
        mix_runs.require_mixable_text(corpus.validation, 1 + len(self._net_sections))
        self._planner = self._first_job.make_planner(corpus, self.settings)

    def fit(self, run: Run | None) -> TrainedModel | None:
        if run:
            self._planner.time_budget.record_in(run)
            self._count_ngrams(Run(run.members / "0-ngram"))
        index = 0
        while index < len(self._choices_per_net) or self._plan_another_net():
            self._write_config(run)
            self._train_net(index, run)
            self._write_config(run)
            index += 1
        self.process_group.leave()
        if run is None:
            return None

        log.info("Fitting the weights of the %d members.", len(self._trained))
        runs, members, scores = zip(*self._trained, strict=True)
        with stopping_at_once():
            model, log_probs, contributions = mix_runs.fit_mixture(
                members, scores, self._corpus.validation, self._corpus.splits["validation"].read()
            )
        run.update_meta(training=mix_runs.training_record(runs), members=contributions)
        run.write_model(model.description(), model.weights())
        self.settings = self.settings.with_values({"budget.by_steps": True})
        self._write_config(run)
        self._planner.time_budget.save()
        return TrainedModel(model, log_probs)

    def _net_settings(self, index: int) -> Settings:
        """Return the settings of one net, before any automatic choice."""
        settings, section = self.settings, self._net_sections[index % len(self._net_sections)]
        given = {k: v for k, v in self._mixture.net.items() if k in _keys_of(section)}
        typed = {key for key in settings.origins.typed if not key.startswith("model.")}
        return dataclasses.replace(
            settings,
            model=section | given | {"head": section["head"] | given.get("head", {})},
            seed=(settings.seed * 64 + index) % 2**32,
            out=None,
            resume=False,
            sample_tokens=0,
            origins=Origins(typed=frozenset({*typed, *flatten(given, "model.")})),
        )

    def _plan_another_net(self) -> bool:
        """Append the choices for the next net, and return whether there is to be one."""
        index, planner = len(self._choices_per_net), self._planner
        settings, nets_left = self._net_settings(index), len(self._net_sections) - index
        if self.settings.budget.by_steps:  # `model.members` lists every net of this finished run
            return False
        if not settings.length.minutes or settings.trainer.fast_dev_run:
            if nets_left:
                net_class = import_net(settings.model["_target_"], trust_code=True)
                choices = automatic.for_short_text(settings, net_class, self._corpus)
                self._choices_per_net.append(choices)
            return bool(nets_left)

        seconds_left, allowed = planner.seconds_left(), planner.time_budget.allowed_seconds
        seconds = seconds_left - _CLOSING_SECONDS - _CLOSING_SECONDS_PER_NET * (index + 1)
        if self._mixture.nets == "auto":
            if index == _MAX_NETS or (index and seconds < 0.1 * allowed):
                return False
            affordable_counts = (
                count
                for count in range(2, _MAX_NETS - index + 1)
                if planner.epochs_within(settings, seconds / count) >= _EPOCHS_FOR_EACH_NET
            )
            nets_left = max(affordable_counts, default=1)
        if nets_left:
            choices = planner.plan(settings, seconds / nets_left, extra_scoring_passes=1)
            until = 1 - (seconds_left - seconds / nets_left) / allowed
            self._choices_per_net.append(choices | {"until": round(until, 4)})
        return bool(nets_left)

    def _train_net(self, index: int, run: Run | None) -> None:
        settings, planned = self._net_settings(index), self._choices_per_net[index]
        name = f"{index + 1}-{model_label(settings.model['_target_'])}"
        folder = None if settings.trainer.fast_dev_run else self.settings.requested_run
        member = folder and Run(folder.members / name)

        if not (member and member.finished):
            typed = settings.origins.typed
            choices = {k: v for k, v in planned.items() if k != "until" and k not in typed}
            automatic.announce(f"member {name}", choices)
            settings = settings.with_choices(choices)
            if member:
                settings = settings.with_values({"out": str(member.folder), "resume": True})
            if member and member.has_config:  # it resumes, and the defaults may have changed
                model = requested_config(member)["model"]
                settings = settings.with_values({"model": model, "origins.is_inherited": True})
            job = NeuralJob(settings, self.process_group)
            is_latest = index == len(self._choices_per_net) - 1  # the others' time has passed
            if settings.length.follows_clock and settings.length.planned_ends and is_latest:
                reserved = (1 - planned["until"]) * self._planner.time_budget.allowed_seconds
                job.deadline = self._planner.deadline(settings, reserved, extra_scoring_passes=1)
            self._run_member(job, member if run else None)

        if run and member:
            if ends := member.config()["budget"]["ends"]:
                # If this member is ever trained again, it takes these steps, whatever the time.
                planned |= {"budget.ends": ends, "budget.by_steps": True}
            self._add_member(member)
            self._planner.time_budget.save()

    def _count_ngrams(self, member: Run) -> None:
        if not member.finished:
            model = automatic.ngram_settings(self._corpus, self.settings.length.minutes)
            model |= {} if self._mixture.order == "auto" else {"order": self._mixture.order}
            own = {"model": {"_target_": NGRAM_PATH, **model}, "out": str(member.folder)}
            settings = self.settings.with_values(own | {"sample_tokens": 0})
            self._run_member(NgramJob(settings), member)
        self._add_member(member)

    def _run_member(self, job: Job, member: Run | None) -> None:
        job.build(self._corpus)
        if member is None:
            job.fit(None)
            return
        with run_folder.writing(member, job.settings, self._corpus):
            run_folder.save_results(member, job.settings, self._corpus, job.fit(member))

    def _add_member(self, run: Run) -> None:
        [member] = mix_runs.members_of(run, run.folder.name, str(self.process_group.device), True)
        self._trained.append((run, member, mix_runs.score_member(member, self._corpus.validation)))

    def _write_config(self, run: Run | None) -> None:
        if run:
            settings = self.settings.with_values({"model.members": self._choices_per_net})
            run.write_config(settings.to_config())


def _default_section(name: str) -> dict[str, Any]:
    """Return the `model` section for an entry of `model.nets`: a shipped net's name, or a class."""
    if name in _SHIPPED_NETS:
        return defaults_in(f"model/{name}")
    require("." in name, f"model.nets takes lstm, transformer or a class, not {name}.")
    return {"_target_": name, "head": defaults_in(f"model/{DEFAULT_NET}")["head"]}


def _keys_of(section: dict[str, Any]) -> set[str]:
    return {*schema.parameters_of(import_net(section["_target_"], trust_code=True)), "head"}
