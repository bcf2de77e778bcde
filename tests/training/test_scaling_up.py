"""What a time budget plans for 1, 8 and 32 GPUs. A model of their speed stands in for them."""

import math
import re
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from support import ROOT

from heldout import sizing
from heldout.cli import data
from heldout.plan import Parent
from heldout.training.environment.hardware import Hardware
from heldout.training.environment.launchers import Topology
from heldout.training.environment.ranks import Machine
from heldout.training.jobs import time_budget


def corpus_of(train, validation, vocab_size):
    tokenizer = SimpleNamespace(size=vocab_size, uncopied_id=None)
    return SimpleNamespace(train=range(train), validation=range(validation), tokenizer=tokenizer)


WIKITEXT_2 = corpus_of(2_088_628, 217_646, 33_278)
WIKITEXT_103 = corpus_of(103_227_021, 217_646, 267_735)
TEXT8 = corpus_of(90_000_000, 5_000_000, 27 + 256)
WEB = corpus_of(3_000_000_000, 5_000_000, 32_768)
# Roughly an H100 in a cluster with InfiniBand.
SECONDS_PER_LAUNCH, FLOPS, BYTES_PER_SECOND = 1e-5, 2.5e14, 5e10


def launching(config):
    return 0.002 + (100 + 60 * config.model["layers"]) * SECONDS_PER_LAUNCH


def arithmetic(config, corpus, gpus):
    network = config.meta_network(corpus.tokenizer.size)
    linear = (p for name, p in network.net.named_parameters() if "embedding" not in name)
    # By Zipf's law, each cluster's share of the targets goes with the logarithm of its bounds.
    bounds, whole = network.head.cutoffs[1:], math.log(corpus.tokenizer.size)
    tails = sum((high - low) * math.log(high / low) / whole for low, high in pairwise(bounds))
    weights = sum(p.numel() for p in linear) + network.net.width * (bounds[0] + tails)
    return 6 * weights * config.batch_size * network.net.context / gpus / FLOPS


def hardware(gpus, accelerator="cuda"):
    return Hardware(accelerator, Topology("slurm", 1, gpus), 0)


@pytest.fixture
def job_of(cli, monkeypatch):
    jobs = []
    monkeypatch.setattr(data, "describe", jobs.append)

    def compose(*overrides):
        assert cli("data", "trainer.precision=bf16-mixed", *overrides).code == 0
        return jobs.pop()

    return compose


@pytest.fixture
def planned(job_of, monkeypatch):
    """Plans with the real planner, whose timings come from the model."""
    monkeypatch.setattr(time_budget, "gather", lambda value, _: [value])

    def run(corpus, gpus, *overrides, minutes=30, bandwidth=BYTES_PER_SECOND, parent=None, **kind):
        def measure(planner, config, precisions):
            seconds = arithmetic(config, corpus, gpus)
            per_token = seconds * gpus / config.batch_size / config.context()
            return [2 * per_token, max(launching(config), seconds)]

        monkeypatch.setattr(time_budget.Planner, "_measure", measure)
        monkeypatch.setattr(time_budget, "seconds_to_all_reduce", lambda n, _: 8 * n / bandwidth)
        job = job_of(f"budget.minutes={minutes}", *overrides)
        config = job.config.with_values({"init_from": "parent"} if parent else {})
        machine = Machine(hardware(gpus, **kind), SimpleNamespace(root_device="cpu"), False)
        plan = time_budget.Planner(job, corpus, machine).plan(config, parent, 60 * minutes)
        config, network = plan.config, plan.config.meta_network(corpus.tokenizer.size)
        return SimpleNamespace(
            config=config,
            network=network,
            parameters=sum(each.numel() for each in network.net.parameters()),
            tokens=config.sequences_per_step * config.context(),
            lr=config.optimizer["lr"],
            steps=plan.ends[0][1],
        )

    return run


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("corpus", "model"),
    [(WIKITEXT_103, "transformer"), slow(TEXT8, "llama"), slow(WEB, "lstm")],
)
def test_more_gpus_buy_a_larger_net_batch_and_learning_rate(planned, corpus, model):
    plans = {gpus: planned(corpus, gpus, f"model={model}") for gpus in (1, 8, 32)}
    for fewer, more in pairwise(plans.values()):
        assert more.parameters > fewer.parameters
        assert more.tokens > 3 * fewer.tokens
        assert fewer.lr < more.lr < fewer.lr * (more.tokens / fewer.tokens) ** 0.5
    for gpus, plan in plans.items():
        assert plan.config.batch_size % gpus == 0
        assert plan.tokens / gpus >= 16_384
        assert arithmetic(plan.config, corpus, gpus) > 2 * launching(plan.config)
        assert plan.steps >= 2000
        assert plan.config.trainer.val_check_interval >= 100
        linear = (each for each in plan.network.net.modules() if isinstance(each, torch.nn.Linear))
        assert all(size % 8 == 0 for each in linear for size in each.weight.shape)
        assert model == "lstm" or plan.config.model["width"] == 64 * plan.config.model["heads"]
        if corpus is WIKITEXT_103:  # the manual shows these plans
            size = plan.config.model
            row = f"| {gpus} | {size['layers']} | {size['width']:,} | {plan.tokens:,} | "
            assert f"{row}{plan.lr:.3f} |" in (ROOT / "docs/gpus.md").read_text()


@pytest.mark.slow
def test_the_text_and_the_length_limit_the_batch(planned):
    few, many = (planned(WIKITEXT_2, gpus) for gpus in (8, 32))
    assert (many.parameters, many.lr) == (few.parameters, few.lr)
    assert len(WIKITEXT_2.train) / many.tokens >= 100
    assert planned(WIKITEXT_103, 32, "budget.epochs=1").steps >= 2000
    brief = planned(WEB, 32, minutes=1)
    assert brief.steps >= 2000
    assert brief.tokens > 32 * 2048


@pytest.mark.slow
def test_slow_links_and_the_time_to_compile_count(planned):
    assert planned(WEB, 8, bandwidth=1e9).parameters < planned(WEB, 8).parameters
    net = ["model.layers=8", "model.width=512", "model.context=512", "batch_size=64"]
    compiled, plain = (planned(WEB, 1, *net, f"compile={e}") for e in ("auto", "false"))
    assert compiled.steps / plain.steps == pytest.approx(1 - 60 / 1800, abs=0.002)


@pytest.mark.slow
def test_written_values_hold_and_the_rest_suits_a_gpu(planned):
    plan = planned(WEB, 8, "model.heads=5", "batch_size=40", "optimizer.lr=0.007")
    assert (plan.config.model["heads"], plan.config.batch_size, plan.lr) == (5, 40, 0.007)
    assert plan.config.model["width"] % 40 == 0
    wide = planned(WEB, 8, "model.width=768", "trainer.accumulate_grad_batches=4")
    assert (wide.config.model["heads"], wide.tokens) == (12, 8 * 32_768)
    assert planned(WEB, 1, "model=llama", "model.kv_heads=4").config.model["heads"] % 4 == 0


@pytest.mark.slow
def test_a_trained_net_keeps_its_size_and_gets_a_batch_for_its_gpus(planned):
    first = planned(TEXT8, 1)
    parent = Parent(first.config.values(), auto=["lr_scale"], tokens=10**9)
    sizes = [f"model.{key}={first.config.model[key]}" for key in ("layers", "width", "context")]
    more = planned(TEXT8, 8, *sizes, parent=parent)
    assert (more.parameters, more.tokens, more.lr) == (first.parameters, 8 * first.tokens, first.lr)


@pytest.mark.slow
def test_one_cpu_keeps_its_sizes_and_rates_however_fast_it_is(planned):
    one, four = (planned(WEB, ranks, minutes=6000, accelerator="cpu") for ranks in (1, 4))
    assert (one.config.model["width"], one.tokens, one.lr) == (768, 65_536, 0.02)
    assert four.tokens == 4 * one.tokens


def test_auto_compiles_only_a_long_run_on_a_gpu(job_of):
    config = job_of("experiment=text8-gpu", "compile=auto").config

    def setting(accelerator="cuda", nets=1, **values):
        return hardware(1, accelerator).compile_setting(config.with_values(values), TEXT8, nets)

    assert setting() == "auto"
    assert setting("cpu") is setting("mps") is setting(compile=False) is False
    assert setting(**{"budget.steps": 500}) is False
    assert setting(**{"budget.minutes": 2}) is False
    assert [setting(nets=each, **{"budget.minutes": 6}) for each in (1, 4)] == ["auto", False]
    assert setting(**{"trainer.max_time": "00:00:02:00"}) is False
    assert setting("cpu", compile=True) is True


def test_heldout_data_says_how_many_gpus_a_text_can_use(cli, text_file):
    job = ["data", "data=custom", f"data.path={text_file}"]
    result = cli(*job, "trainer.devices=4", "trainer.num_nodes=2")
    assert "can keep busy: 1\n" in result.out
    assert "cannot use 8 GPUs" in result.err


def test_a_recipes_batch_may_be_too_small_for_its_gpus(job_of, monkeypatch):
    warnings, config = [], job_of("experiment=wikitext103-gpu").config
    monkeypatch.setattr(sizing.log, "warning", lambda _, *values: warnings.append(values))
    for gpus in 1, 2, 32:
        sizing.warn_of_idle_gpus(config, WIKITEXT_103, gpus)
    assert warnings == [(32, "1,024")]


@pytest.mark.parametrize(
    ("recipe", "corpus"),
    [("text8-gpu", TEXT8), ("wikitext103-gpu", WIKITEXT_103), ("wikitext103-ddp", WIKITEXT_103)],
)
def test_the_manual_counts_a_recipes_parameters_rightly(job_of, recipe, corpus):
    network = job_of(f"experiment={recipe}").config.meta_network(corpus.tokenizer.size)
    millions = round(sum(each.numel() for each in network.parameters()) / 1e6)
    row = re.search(
        rf"\| `{recipe}` \|.*? (\d+) million", (ROOT / "docs/benchmarks.md").read_text()
    )
    comment = (ROOT / f"configs/experiment/{recipe}.yaml").read_text()
    assert {row[1], *re.findall(r"(\d+) million parameters", comment)} == {str(millions)}
