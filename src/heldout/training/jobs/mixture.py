"""`model=mixture`: trains each member as a run of its own inside the folder, and mixes them."""

from functools import partial
from typing import Any, cast

from heldout.data.corpus import Corpus
from heldout.models.mixture import Member
from heldout.models.neural import import_net
from heldout.nets.base import Net
from heldout.nets.presets import Presets
from heldout.runs.cost import mixture_cost, record_cost
from heldout.runs.folder import Run, model_label
from heldout.runs.record import requested_config
from heldout.scoring.model import LogProbs, SpanModel
from heldout.support.errors import log
from heldout.training.budget import automatic, continuing
from heldout.training.config.settings import NGRAM_PATH, Overrides, Settings
from heldout.training.jobs import mix_runs, run_folder
from heldout.training.jobs.base import Job, TrainedModel
from heldout.training.jobs.mixture_members import MemberSettings
from heldout.training.jobs.neural import NeuralJob
from heldout.training.jobs.ngram import NgramJob
from heldout.training.signals import stopping_at_once

_MAX_NETS = 8
_LEAST_TOKENS_TO_JUDGE_A_NET = 20_000  # on less validation text, a small gain is lost in the noise
_LEAST_GAIN = 0.0005  # nats per token; a net that adds less would only slow the mixture down
_NGRAM_SHARE = 0.1  # of a time budget


class MixtureJob(Job):
    """Every rank trains each net. The first rank also counts the n-gram and fits the gates."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._members = MemberSettings(settings)
        # Constructing each job checks its settings. All nets share the first job's process group.
        self._first_job, *_ = [
            NeuralJob(
                self._members.of_net(index, self.settings), parent=self._members.parent_net(index)
            )
            for index in range(self._members.net_count)
        ]
        self.process_group = self._first_job.process_group
        self.world_size = self._first_job.world_size
        self._choices_per_net = self._members.choices
        self._trained: list[tuple[Run, Member, LogProbs]] = []

    def build(self, corpus: Corpus) -> None:
        self._corpus = corpus
        mix_runs.require_mixable_text(corpus.validation, 1 + self._members.net_count)
        self._planner = self._first_job.make_planner(corpus, self.settings)

    def fit(self, run: Run | None) -> TrainedModel | None:
        if self.settings.length.follows_clock and self._members.budget_chooses_nets:
            self._members.keep_better_kind(self._planner.tokens_per_second)
        if self.settings.length.follows_clock and not self._choices_per_net:
            self._warn_if_too_short()
        if run:
            self._planner.time_budget.record_in(run)
            for number, arguments in enumerate(self._members.ngram_arguments(self._corpus), 1):
                name = "0-ngram" if number == 1 else f"0-ngram-{number}"
                self._count_ngrams(Run(run.members / name), arguments)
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
        with stopping_at_once():
            text = self._corpus.splits["validation"].read()
            while True:
                runs, members, scores = zip(*self._trained, strict=True)
                model, log_probs, contributions = mix_runs.fit_mixture(
                    members, scores, self._corpus.validation, text
                )
                if not self._drop_useless_net(contributions, -log_probs.mean(dtype="float64")):
                    break
        run.update_meta(training=mix_runs.training_record(runs), members=contributions)
        # The parent mixture knows its cost even if its members' folders have been deleted.
        record_cost(run, **mixture_cost(runs, with_parents=False))
        run.write_model(model.description(), model.weights())
        self.settings = self.settings.with_values({"budget.by_steps": True})
        self._write_config(run)
        self._planner.time_budget.save()
        return TrainedModel(model, log_probs)

    def _settings_to_plan(self, index: int) -> tuple[Settings, Overrides]:
        """Return a net's settings with the values that it keeps from its parent, and those."""
        settings, kept = self._members.of_net(index, self.settings), Overrides()
        if parent := self._members.parent_net(index):
            kept = continuing.inherited(settings, _net_class(settings), self._corpus, parent)
        return settings.with_choices(kept), kept

    def _warn_if_too_short(self) -> None:
        count, planner = (
            1 if self._members.budget_chooses_nets else self._members.net_count,
            self._planner,
        )
        # A continued mixture counts as much text as its parent did, which may not fit in its share.
        fitting = automatic.ngram_settings(self._corpus, self.settings.length.minutes)
        counted, affordable = (
            sum(each["max_tokens"] or len(self._corpus.train) for each in ngrams)
            for ngrams in (self._members.ngram_arguments(self._corpus), [fitting])
        )
        counting = _NGRAM_SHARE * planner.time_budget.allowed_seconds * counted / max(1, affordable)
        nets = [self._settings_to_plan(index)[0] for index in range(count)]
        planner.warn_if_too_short(nets, counting + planner.closing_seconds(1 + count))

    def _plan_another_net(self) -> bool:
        """Append the choices for the next net, and return whether there is to be one."""
        index = len(self._choices_per_net)
        is_timed = self.settings.length.minutes and not self.settings.trainer.fast_dev_run
        limit = (
            _MAX_NETS if is_timed and self._members.budget_chooses_nets else self._members.net_count
        )
        # With `by_steps`, `model.members` lists every net of a finished run.
        if self.settings.budget.by_steps or index == limit:
            return False
        settings, kept = self._settings_to_plan(index)
        net_class, share = _net_class(settings), {}
        if not is_timed:
            choices = automatic.without_time_budget(settings, net_class, self._corpus)
        elif planned := self._plan_within_budget(index, settings):
            choices, share = planned[0], {"until": planned[1]}
        else:
            return False
        if parent := self._members.parent_net(index):
            settings = settings.with_choices(choices)
            choices |= continuing.for_length(settings, net_class, self._corpus, parent)
        own = {} if parent else {"net": self._members.section(index)}
        self._choices_per_net.append(own | kept | choices | share)
        return True

    def _plan_within_budget(self, index: int, settings: Settings) -> tuple[Overrides, float] | None:
        """Return a net's choices and its `until`, or None if it would not pay for its time."""
        planner, nets_left = self._planner, self._members.net_count - index
        seconds_left, allowed = planner.seconds_left(), planner.time_budget.allowed_seconds
        # Only the first rank holds the members, and every rank has to make the same plan.
        member_bytes = planner.largest(sum(len(member.weights) for _, member, _ in self._trained))
        seconds = seconds_left - planner.closing_seconds(index + 2, member_bytes)
        for earlier in range(index if self._members.parent_net(index) else 0):
            seconds -= planner.seconds_for_parent_text(self._settings_to_plan(earlier)[0])
        if self._members.budget_chooses_nets:
            epochs = (_net_class(settings).presets or Presets).epochs_in_mixture
            # With fewer epochs, a net that is added in time left over lags too far behind.
            least_epochs = epochs / 2 if index else 0
            if index and seconds < 0.1 * allowed:
                return None
            if not planner.is_worth_training(settings, seconds, least_epochs):
                if not index:
                    log.warning("There is no time to train a net, so the n-gram stands alone.")
                return None
            affordable_counts = (
                count
                for count in range(2, _MAX_NETS - index + 1)
                if planner.epochs_within(settings, seconds / count) >= epochs
            )
            nets_left = max(affordable_counts, default=1)
        choices = planner.plan(settings, seconds / nets_left, extra_scoring_passes=1)
        return choices, round(1 - (seconds_left - seconds / nets_left) / allowed, 4)

    def _train_net(self, index: int, run: Run | None) -> None:
        settings, planned = self._members.of_net(index, self.settings), self._choices_per_net[index]
        name = f"{index + 1}-{model_label(settings.model['_target_'])}"
        folder = None if settings.trainer.fast_dev_run else self.settings.requested_run
        member = folder and Run(folder.members / name)

        if not (member and member.finished):
            typed = settings.origins.typed
            choices = {k: v for k, v in planned.items() if k not in {"net", "until", *typed}}
            automatic.announce(f"Chosen for member {name}", choices)
            settings = settings.with_choices(choices)
            if member:
                settings = settings.with_values({"out": str(member.folder), "resume": True})
            if member and member.has_config:  # it resumes, and the defaults may have changed
                model = requested_config(member)["model"]
                settings = settings.with_values({"model": model, "origins.is_inherited": True})
            job = NeuralJob(settings, self.process_group, self._members.parent_net(index))
            is_latest = index == len(self._choices_per_net) - 1  # the others' time has passed
            if settings.length.follows_clock and settings.length.planned_ends and is_latest:
                reserved = (1 - planned["until"]) * self._planner.time_budget.allowed_seconds
                job.deadline = self._planner.deadline(settings, reserved, extra_scoring_passes=1)
            self._run_member(job, member if run else None)
        elif run:
            self._load_member(member)

        if run and member:
            if ends := member.config()["budget"]["ends"]:
                # If this member is ever trained again, it takes these steps, whatever the time.
                planned |= {"budget.ends": ends, "budget.by_steps": True}
            self._planner.time_budget.save()

    def _count_ngrams(self, member: Run, arguments: dict[str, Any]) -> None:
        if member.finished:
            self._load_member(member)
            return
        own: Overrides = {"model": {"_target_": NGRAM_PATH, **arguments}, "out": str(member.folder)}
        own |= {"sample_tokens": 0, "init_from": None, "context_mixing": False}
        settings = self.settings.with_values(own)
        self._run_member(NgramJob(settings), member)

    def _run_member(self, job: Job, run: Run | None) -> None:
        job.build(self._corpus)
        if run is None:
            job.fit(None)
            return
        with run_folder.writing(run, job.settings, self._corpus):
            trained = job.fit(run)
            assert trained is not None
            model = cast(SpanModel, trained.model)
            with stopping_at_once():
                outputs = self._add_member(run, run.model(partial(Member, run.folder.name, model)))
            if trained.validation_log_probs is None:  # one pass serves the gate and the member
                trained = TrainedModel(model, outputs[:, 0].copy())
            run_folder.save_results(run, job.settings, self._corpus, trained)

    def _load_member(self, run: Run) -> None:
        [member] = mix_runs.members_of(run, run.folder.name, str(self.process_group.device), True)
        self._add_member(run, member)

    def _add_member(self, run: Run, member: Member) -> LogProbs:
        outputs = mix_runs.score_member(member, self._corpus.validation)
        self._trained.append((run, member, outputs))
        return outputs

    def _drop_useless_net(self, contributions: list[dict[str, Any]], loss: float) -> bool:
        """Leave out the net that adds least, if it adds nothing and heldout chose the nets."""
        if (
            not self._members.budget_chooses_nets
            or len(self._corpus.validation) < _LEAST_TOKENS_TO_JUDGE_A_NET
        ):
            return False
        nets = [i for i, each in enumerate(self._trained) if each[1].description["kind"] != "ngram"]
        worst = min(nets, key=lambda index: contributions[index]["loss_without"], default=None)
        if worst is None or contributions[worst]["loss_without"] >= loss + _LEAST_GAIN:
            return False
        log.info(
            "Leaving out %s, which does not improve the mixture. A net needs more minutes to help.",
            contributions[worst]["name"],
        )
        del self._trained[worst]
        return True

    def _write_config(self, run: Run | None) -> None:
        if run:
            settings = self.settings.with_values({"model.members": self._choices_per_net})
            run.write_config(settings.to_config())


def _net_class(settings: Settings) -> type[Net]:
    return import_net(settings.model["_target_"], trust_code=True)  # the constructor has checked it
