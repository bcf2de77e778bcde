"""What `train` and `demo` do with a job, and what they print."""

import shlex
import shutil
import sys
from dataclasses import replace

from heldout.analysis.formatting import number
from heldout.cli import advice, printing
from heldout.cli.printing import say
from heldout.config import NGRAM_PATH
from heldout.data import named
from heldout.data.settings import DataSettings
from heldout.job import Job
from heldout.runs.folder import Run, model_label
from heldout.runs.writing import SAMPLE_TOP_P
from heldout.support.errors import log
from heldout.support.terminal import heldout_command, silenced
from heldout.training.jobs import train as training
from heldout.training.jobs.mix import mix

_NAMES, _HIGHEST_ORDER = {1: "unigram", 2: "bigram", 3: "trigram"}, 10


def train(job: Job) -> Run | None:
    run = training.train(job)
    if run is not None:
        printing.saved_run(run)
        sys.stdout.flush()
        for line in advice.suggestions(run):
            log.info("%s", line)
    return run


def demo(job: Job) -> Run | None:
    try:
        run = training.train(job)
    except named.Unavailable as error:
        if job.config.data.name != "tinyshakespeare":
            raise
        job = replace(job, config=job.config.replace(data=DataSettings(name="python-docs")))
        log.warning("%s\nSo this demo runs on %s instead.", error, job.config.data.label)
        run = training.train(job)
    if run is None:
        return None
    log.info("Counting n-gram baselines and writing the report.")
    baselines = _baselines(job, run)
    label = model_label(job.config.model["_target_"])
    models = {**baselines, label: run}
    names = list(models)
    if job.config.model_kind == "neural":
        ngram_name, ngram = [*baselines.items()][-1]
        with job.trusting():
            models[f"{ngram_name.split()[0]} + {label}"] = _mixed(run, ngram)
        names.append("mixture")  # the report describes a mixture's members itself

    from heldout.analysis.report.page import write_report

    named_runs = {each.folder: name for each, name in zip(models.values(), names, strict=True)}
    write_report([*named_runs], run.report, names=named_runs, headline=run.folder)
    printing.heading(f"A sample, learned from {job.config.data.label}")
    say(run.samples().strip("\n"))
    printing.heading("Compared with n-gram models, which only count (lower is better)")
    results = {name: each.summary()["validation"] for name, each in models.items()}
    rows = [[name, number(r["loss"], 4), number(r["perplexity"])] for name, r in results.items()]
    printing.table(["model", "loss", "perplexity"], rows, right=(1, 2))
    if job.config.model_kind == "neural":
        say("The last row is a mixture: a weighted average of those two models' predictions.")

    summary = printing.run_result(run)
    unit = {"char": "character", "word": "word"}.get(job.config.tokenizer.kind, "token")
    say(
        f"\nOn text it never trained on, the model is as unsure of each next {unit} as if it\n"
        f"were choosing among {number(summary['perplexity'], 1)} equally likely ones. The 95% "
        "interval shows how far\nthat number might move on another text of the same kind."
    )
    if summary["bits_per_byte"]:
        say("Bits per byte is the size to which this model could compress each byte of the text.")
    say(f"\nReport: {run.report}")
    printing.heading("Try next")
    sampling = ["--tokens", "500", "--top-p", str(SAMPLE_TOP_P)]
    say("  " + heldout_command("generate", run.folder, *sampling))
    say("  " + heldout_command("compare", run.folder, run.baselines))
    say("  " + heldout_command("next", run.folder, "--prompt", "What is th"))
    say("\nTo train on your own text, put its path in the place of FILE:")
    own_text = ["data=custom", "data.path=FILE", "model=mixture", "budget.minutes=3"]
    say("  " + heldout_command("train", *own_text))
    return run


def _baselines(job: Job, run: Run) -> dict[str, Run]:
    """Train a unigram, bigram, trigram and the best Kneser-Ney order, inside `run`'s folder."""
    kept: dict[int, Run] = {}
    lowest = float("inf")
    with silenced():  # each would repeat what the main run said of the data
        for order in range(1, _HIGHEST_ORDER + 1):
            config = job.config.replace(
                model={"_target_": NGRAM_PATH, "order": order},
                out=str(run.baselines / f"{order}-gram"),
                resume=True,
                context_mixing=False,
                sample_tokens=min(200, job.config.sample_tokens),
            )
            baseline = training.train(replace(job, config=config))
            assert baseline is not None
            loss = baseline.summary()["validation"]["loss"]
            if order > 3 and loss >= lowest:
                shutil.rmtree(baseline.folder)
                break
            if order > 4:
                shutil.rmtree(kept.pop(order - 1).folder)
            kept[order], lowest = baseline, min(lowest, loss)
    return {_NAMES.get(n, f"{n}-gram (the best order)"): each for n, each in kept.items()}


def _mixed(net: Run, ngram: Run) -> Run:
    result, paths = Run(net.mixture), [str(net.folder), str(ngram.folder)]
    if not result.finished:
        typed = shlex.join(["heldout", "mix", *paths, "--out", str(result.folder)])
        device = "cpu" if str(net.record.training.device).startswith("cpu") else "auto"
        mix(paths, str(result.folder), device, trust_code=True, command=typed)
    return result
