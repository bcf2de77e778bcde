"""`model=mixture`: a list of plans, each trained as a run inside the folder, followed by `mix`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, cast

from pydantic import Field

from heldout import sizing
from heldout.config import AUTO, NGRAM_PATH, Auto, Config, defaults_in
from heldout.data.corpus import Corpus
from heldout.job import Job
from heldout.models.mixture import Member
from heldout.models.ngram_counts import NgramSettings
from heldout.nets.network import net_class
from heldout.parent import ParentNet, continued_section, has_same_text, nets_of
from heldout.plan import Parent, Plan, plan, steps_per_epoch
from heldout.runs.folder import Run, model_label
from heldout.runs.record import Contribution, MemberPlan, mixture_cost
from heldout.scoring.held_out import HeldOut
from heldout.scoring.model import LogProbs, SpanModel
from heldout.support import machine as host
from heldout.support import schema
from heldout.support.errors import log, require
from heldout.support.schema import flatten, updated
from heldout.training.environment.process_state import stopping_at_once
from heldout.training.environment.ranks import gather
from heldout.training.jobs import mix, run_folder
from heldout.training.jobs.net import NetFit
from heldout.training.jobs.ngram import NgramFit
from heldout.training.jobs.run_folder import Trained
from heldout.training.jobs.time_budget import Planner

_STOCK_NETS = ("lstm", "transformer")
_MAX_NETS = 8
# The LSTM needs about this many times the transformer's training tokens to reach the same loss.
_LSTM_TOKENS_FOR_EQUAL_LOSS = 4
# Once each net can have this many epochs, another net gains more than longer training does.
_TRANSFORMER_EPOCHS, _LSTM_EPOCHS = 5, 16
_LEAST_TOKENS_TO_JUDGE_A_NET = 20_000  # on less validation text, a small gain is lost in the noise
_LEAST_GAIN = 0.0005  # nats per token; a net that adds less would only slow the mixture down
_NGRAM_SHARE = 0.1  # of a time budget
# The n-gram's order, and the seconds and bytes that it takes for each training token. Both are
# about twice what English takes, since a text with more distinct n-grams takes more.
_CHARACTER_NGRAM, _WORD_NGRAM = (7, 0.25e-6, 40), (4, 1.5e-6, 200)


class MixtureSettings(schema.Section):
    nets: Auto | Annotated[list[str], Field(min_length=1)] = AUTO
    order: Auto | int = AUTO
    net: dict[str, Any] = Field(default_factory=dict)


class Nets:
    """The nets that a mixture's settings name, or those of its parent, before any is planned."""

    def __init__(self, job: Job) -> None:
        self._config = config = job.config
        self.settings = settings = schema.build(MixtureSettings, config.model_arguments, "model.")
        if settings.order != AUTO:
            schema.build(NgramSettings, {"order": settings.order}, "model.")
        self.parent = Run.open(config.init_from) if config.init_from else None
        self.trained = nets_of(self.parent) if self.parent else []
        named = [_section_of(e) for e in (_STOCK_NETS if settings.nets == AUTO else settings.nets)]
        self.sections = [net.section for net in self.trained] or named
        classes = [section["_target_"] for section in self.sections]
        require(
            settings.nets == AUTO or classes == [section["_target_"] for section in named],
            f"init_from keeps its mixture's nets, {', '.join(map(model_label, classes))}. Leave "
            "model.nets out, and add any others with `heldout mix`.",
        )
        known = sorted({key for section in self.sections for key in _keys_of(section)})
        for key in settings.net:
            require(key in known, schema.unknown_key(key, known, "model.net."))
        self.configs = [self.config(index, each) for index, each in enumerate(self.sections)]
        # Whether the time budget decides the kind of the nets and their number.
        self.are_open = bool(settings.nets == AUTO and not self.trained and config.budget.minutes)

    def config(self, index: int, section: dict[str, Any]) -> Config:
        """Return the config of the net in this place, with the keys of `model.net` that it has."""
        own = flatten({k: v for k, v in self.settings.net.items() if k in _keys_of(section)})
        model, init_from = updated(section, own), None
        if parent := self.parent_net(index):
            model = continued_section(parent.section, flatten(own, "model.net."), "model.net.")
            init_from = str(parent.run.folder) if parent.run else self._config.init_from
        seed = (self._config.seed * 64 + index) % 2**32
        return _member_config(self._config, model, init_from=init_from, seed=seed)

    def parent_net(self, index: int) -> ParentNet | None:
        return self.trained[index] if self.trained else None


def _member_config(mixture: Config, model: dict[str, Any], **values: Any) -> Config:
    fixed = {"out": None, "resume": False, "sample_tokens": 0, "context_mixing": False}
    return mixture.with_values({"model": model} | fixed | values)


def _section_of(name: str) -> dict[str, Any]:
    require(
        name in sizing.NAMED_NETS or "." in name,
        f"model.nets takes {', '.join(sizing.NAMED_NETS)} or a class, not {name}.",
    )
    return {"_target_": name} if "." in name else defaults_in(f"model/{name}")


def _keys_of(section: dict[str, Any]) -> set[str]:
    return {*schema.parameters_of(net_class(section["_target_"])), "head"}


def new_ngram(corpus: Corpus, allowed_seconds: float) -> dict[str, Any]:
    """Choose the n-gram, which gets at most its share of any time budget and half the memory."""
    has_words = sizing.is_large(corpus.tokenizer.size)
    order, seconds_per_token, bytes_per_token = _WORD_NGRAM if has_words else _CHARACTER_NGRAM
    in_time = _NGRAM_SHARE * (allowed_seconds or math.inf) / seconds_per_token
    most = int(min(in_time, 0.5 * host.memory_bytes() / bytes_per_token))
    return {"order": order, "max_tokens": most if most < len(corpus.train) else None}


class _Scored(NamedTuple):
    run: Run
    member: Member
    outputs: LogProbs  # [validation tokens, 1 + the gate's features]


class MixtureFit:
    """Every rank trains each net. The first rank also counts the n-gram and fits the gates."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._machine = planner, planner.machine
        self._job, self._corpus = job, corpus = planner.job, planner.corpus
        self._nets = nets = Nets(job)
        self.plan = Plan(self._job.config)  # it keeps its `auto`s, which each net fills in anew
        self._plans = [each.model_copy() for each in self._job.earlier.member_plans]
        self._scored: list[_Scored] = []
        mix.require_mixable_text(corpus.validation, 1 + len(nets.sections))
        planner.start_ranks(nets.configs[0])
        self._new_ngram = new_ngram(corpus, job.allowed_seconds)

    def fit(self, run: Run | None) -> Trained | None:
        job, ngrams = self._job, self._ngram_sections()
        if job.follows_clock and not self._plans:
            self._warn_if_too_short(ngrams)
        if run:
            self._save_plans(run)
            for number, section in enumerate(ngrams, 1):
                member = Run(run.members / ("0-ngram" if number == 1 else f"0-ngram-{number}"))
                config = _member_config(job.config, section, init_from=None, out=str(member.folder))
                self._add(member, partial(NgramFit, config, self._corpus))
        index = 0
        while index < len(self._plans) or self._plan_another_net():
            self._train_net(index, run)
            index += 1
        self._machine.leave()
        return self._mix(run) if run else None

    def _ngram_sections(self) -> list[dict[str, Any]]:
        """Return the settings of each n-gram: those of the parent's, or else of a new one."""
        parent, order = self._nets.parent, self._nets.settings.order
        new, written = self._new_ngram, {} if order == AUTO else {"order": order}
        members = parent.model_description()["members"] if parent else []
        sections = []
        for saved in (e["model"]["arguments"] for e in members if e["model"]["kind"] == "ngram"):
            # A shorter budget must not count less of the text than the parent did.
            limit, earlier = new["max_tokens"], saved.get("max_tokens")
            if limit and parent and (earlier or has_same_text(parent, self._corpus, "train")):
                limit = earlier and max(limit, earlier)
            sections.append(saved | {"max_tokens": limit})
        sections = sections[: 1 if written else None] or [new]
        return [{"_target_": NGRAM_PATH} | each | written for each in sections]

    def _parent(self, index: int) -> Parent | None:
        return net.for_plan(self._corpus) if (net := self._nets.parent_net(index)) else None

    def _request(self, index: int) -> Config:
        """Return a net's config before it is planned. A time budget takes the better kind."""
        nets = self._nets
        if not nets.are_open:
            return nets.configs[index]
        # A key of model.net that only one kind has is a request for that kind.
        kinds = [each for each in nets.sections if nets.settings.net.keys() <= _keys_of(each)]
        if len(kinds) == 1:
            return nets.config(index, kinds[0])
        smallest = (self._planner.estimate(config, None, 0) for config in nets.configs)
        lstm, transformer = (each.tokens_per_step / each.seconds_per_step for each in smallest)
        is_lstm_better = lstm > _LSTM_TOKENS_FOR_EQUAL_LOSS * transformer
        return nets.config(index, nets.sections[0 if is_lstm_better else 1])

    def _warn_if_too_short(self, ngrams: list[dict[str, Any]]) -> None:
        planner, tokens = self._planner, len(self._corpus.train)
        count = 1 if self._nets.are_open else len(self._nets.sections)
        # A continued mixture counts as much text as its parent did, which may not fit in its share.
        counted = sum(each["max_tokens"] or tokens for each in ngrams)
        shares = counted / (self._new_ngram["max_tokens"] or tokens)
        counting = shares * _NGRAM_SHARE * self._job.allowed_seconds
        smallest = [planner.estimate(self._request(i), self._parent(i), 0) for i in range(count)]
        planner.warn_if_too_short(smallest, counting + planner.budget.closing_seconds(1 + count))

    def _plan_another_net(self) -> bool:
        """Append the plan of the next net, and return whether there is to be one."""
        job, index = self._job, len(self._plans)
        is_timed = job.config.budget.minutes and not job.config.trainer.fast_dev_run
        most = _MAX_NETS if is_timed and self._nets.are_open else len(self._nets.sections)
        if index >= most or (is_timed and job.replays):
            return False
        config, parent, until = self._request(index), self._parent(index), None
        if not is_timed:
            planned = self._planner.plan_without_budget(config, parent)
        else:
            seconds_left = self._planner.seconds_left()
            if (seconds := self._share_of_time(index, config, seconds_left)) is None:
                return False
            planned = self._planner.plan(config, parent, seconds)
            until = round(1 - (seconds_left - seconds) / job.allowed_seconds, 4)
        run_folder.announce(planned, f"member {_name_of(index, config)}")
        stored: dict[str, Any] = vars(planned) | {"config": planned.config.to_dict()}
        self._plans.append(MemberPlan(**stored, until=until))
        return True

    def _share_of_time(self, index: int, config: Config, seconds_left: float) -> float | None:
        """Return the seconds for the next net, or None if it would not pay for its time."""
        planner, budget = self._planner, self._planner.budget
        written = gather(sum(len(e.member.weights) for e in self._scored), self._machine.ranks)[0]
        seconds = seconds_left - budget.closing_seconds(index + 2, written)
        for earlier in range(index if budget.parent_tokens else 0):
            seconds -= budget.seconds_for_parent_text(self._planned(earlier).config)
        if not self._nets.are_open:
            return seconds / (len(self._nets.sections) - index)

        epochs = _LSTM_EPOCHS if config.net_class().recurrent else _TRANSFORMER_EPOCHS
        alone = planner.estimate(config, None, seconds)
        # A net has to train for longer than it takes to score. With less than half of those
        # epochs, one that is added in time left over lags too far behind.
        epoch = steps_per_epoch(len(self._corpus.train), alone.tokens_per_step)
        wanted = max(alone.scoring_steps, epochs / 2 * epoch if index else 0)
        is_too_late = index and seconds < 0.1 * self._job.allowed_seconds
        if is_too_late or not alone.reaches(wanted):
            if not index:
                log.warning("There is no time to train a net, so the n-gram stands alone.")
            return None
        shares = [seconds / count for count in range(2, _MAX_NETS - index + 1)]
        estimates = {share: planner.estimate(config, None, share) for share in shares}
        needed = epochs * len(self._corpus.train)
        enough = (s for s, each in estimates.items() if each.steps * each.tokens_per_step >= needed)
        return min(enough, default=seconds)

    def _planned(self, index: int) -> Plan:
        """Return a net's plan, with any setting that the user has changed on resuming."""
        saved, parent = self._plans[index], self._nets.parent_net(index)
        config = self._nets.config(index, parent.section if parent else saved.config["model"])
        values = flatten(parent.section if parent else {}, "model.") | flatten(saved.config)
        keys = [*config.open_keys(), "trainer.precision"]
        config = config.filled({key: values[key] for key in keys if key in values})
        config = plan(config, self._corpus, self._machine.ranks, self._parent(index)).config
        return Plan(config, saved.auto, saved.chosen, saved.ends)

    def _train_net(self, index: int, run: Run | None) -> None:
        job, planned, deadline = self._job, self._planned(index), None
        self._plans[index].config = planned.config.to_dict()  # choices_from gives only its sizes
        member = None
        if (out := self.plan.config.out) and not job.config.trainer.fast_dev_run:
            member = Run(Run(out).members.expanduser() / _name_of(index, planned.config))
            config = planned.config.with_values({"out": str(member.folder), "resume": True})
            planned = Plan(config, planned.auto, planned.chosen, planned.ends)
        until = self._plans[index].until
        is_latest = index == len(self._plans) - 1  # the others' time has passed
        is_finished = member is not None and member.finished
        if job.follows_clock and until is not None and is_latest and not is_finished:
            deadline = self._planner.deadline(planned, (1 - until) * job.allowed_seconds)
            deadline.run = run
        earlier = member.record.continuation if member and member.exists else None
        parent = self._nets.parent_net(index)
        build = partial(NetFit, self._planner, planned, parent, earlier, deadline)
        if run and member:
            self._save_plans(run)
            self._add(member, build)
            self._plans[index].ends = member.record.ends  # it takes these steps if it is repeated
            self._save_plans(run)
        elif not is_finished:
            build().fit(None)

    def _save_plans(self, run: Run) -> None:
        with run.updating() as record:
            record.member_plans = self._plans
        self._job.record_time_in(run)

    def _add(self, run: Run, build: Callable[[], NetFit | NgramFit]) -> None:
        """Train a member unless it has finished, and score the validation text with it."""
        name, corpus = run.folder.name, self._corpus
        if run.finished:
            [member] = mix.members_of(run, name, str(self._machine.device), True)
            self._scored.append(_Scored(run, member, mix.score_member(member, corpus.validation)))
            return
        ready = build()
        with run_folder.begun(run, ready.plan, corpus):
            trained = ready.fit(run)
            assert trained is not None
            member = run.model(partial(Member, name, cast(SpanModel, trained.model)))
            with stopping_at_once():
                outputs = mix.score_member(member, corpus.validation)
            if trained.validation_log_probs is None:  # one pass serves the gate and the member
                trained = Trained(trained.model, outputs[:, 0].copy())
            run_folder.finish(run, ready.plan.config, corpus, trained)
        self._scored.append(_Scored(run, member, outputs))

    def _mix(self, run: Run) -> Trained:
        log.info("Fitting the weights of the %d members.", len(self._scored))
        validation = HeldOut.of(self._corpus)
        with stopping_at_once():
            while True:
                runs, members, outputs = zip(*self._scored, strict=True)
                model, log_probs, contributions = mix.fit_mixture(members, outputs, validation)
                if not self._drop_useless_net(contributions, validation, log_probs):
                    break
        with run.updating() as record:
            record.training, record.members = mix.training_record(runs), contributions
            # The parent mixture knows its cost even if its members' folders have been deleted.
            record.set_cost(mixture_cost([each.record for each in runs], with_parents=False))
        run.write_model(model.description(), model.weights())
        return Trained(model, log_probs)

    def _drop_useless_net(
        self, contributions: list[Contribution], validation: HeldOut, log_probs: LogProbs
    ) -> bool:
        """Leave out the net that adds least, if it adds nothing and heldout chose the nets."""
        if not self._nets.are_open or validation.counted.sum() < _LEAST_TOKENS_TO_JUDGE_A_NET:
            return False
        losses_without = {
            index: contribution.loss_without or math.inf
            for index, contribution in enumerate(contributions)
            if self._scored[index].member.description["kind"] != "ngram"
        }
        worst = min(losses_without, key=losses_without.__getitem__, default=None)
        if worst is None or losses_without[worst] >= validation.loss(log_probs) + _LEAST_GAIN:
            return False
        log.info(
            "Leaving out %s, which does not improve the mixture. A net needs more minutes to help.",
            contributions[worst].name,
        )
        del self._scored[worst]
        return True


def _name_of(index: int, config: Config) -> str:
    return f"{index + 1}-{model_label(config.model['_target_'])}"
