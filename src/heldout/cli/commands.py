"""The commands that do not use Hydra, whose grammar would mangle free text.

cyclopts makes a command's flags from its signature, and its help from its docstring. Each command
imports its own code, so that none pays for another's libraries, and --help pays for none.
"""

# ruff: noqa: B008  (the defaults are frozen)

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import cyclopts
from cyclopts import App, Group, Parameter, Token

from heldout.data.reading.layouts import ReadOptions
from heldout.options import (
    CompareOptions,
    DeviceOptions,
    EvalOptions,
    ModelOptions,
    NextOptions,
    RowOptions,
    SamplingSettings,
    Split,
    StudyOptions,
)
from heldout.support.errors import HeldoutError, log, require, require_positive
from heldout.support.limits import require_within_limits

if TYPE_CHECKING:
    from heldout.scoring.model import LanguageModel

T = TypeVar("T")

# Each field of T is a flag. Its value may be any text, such as `--stop ---`.
Flags = Annotated[T, Parameter(name="*", allow_leading_hyphen=True)]
Loading = Annotated[Flags[ModelOptions], Parameter(group="Loading the model")]
Reading = Annotated[Flags[ReadOptions], Parameter(group="Reading files")]

ModelName = Annotated[
    str, Parameter(help="A run folder, a .ckpt file, or a Hugging Face model as hf:NAME_OR_FOLDER.")
]
Paths = Annotated[str, Parameter(required=True)]
Runs = Annotated[
    Paths, Parameter(help="Folders with runs at any depth, or ones saved by eval --out.")
]
RunSplit = Annotated[
    Split | None, Parameter(help="Which held-out split to use, by default validation.")
]
Prompt = Annotated[str, Parameter(help="The text to continue.", allow_leading_hyphen=True)]
Adapt = Annotated[
    bool, Parameter(help="Let the model learn from the text as it reads it (dynamic evaluation).")
]
Note = Annotated[str, Parameter(help="What this attempt tries.", allow_leading_hyphen=True)]
Json = Annotated[bool, Parameter(help="Print JSON.")]
_FORMATS = Group("Output format", validator=cyclopts.validators.mutually_exclusive)
Format = Annotated[bool, Parameter(group=_FORMATS)]
ExportFormat = Literal["heldout", "transformers", "gguf", "arpa"]
Verdict = Literal["better", "worse", "equivalent", "no clear difference"]


def eval(
    model: ModelName,
    /,
    *,
    options: Flags[EvalOptions] = EvalOptions(),
    adapt: Adapt = False,
    json: Json = False,
    out: str | None = None,
    loading: Loading = ModelOptions(),
    reading: Reading = ReadOptions(),
) -> None:
    """Measure the perplexity of a split or a file.

    Args:
        out: Save the scores in this folder, which compare and report accept like a run.
    """
    from heldout.analysis.evaluation import EvalRequest, evaluate, evaluate_together, runs_in
    from heldout.cli import attempt, printing

    request = EvalRequest(model, options, loading, reading, adapt, out, _command_line())
    split = f"the {options.split_name} split" + (f" of {options.data}" if options.data else "")
    title = f"{model} on {options.text or split}"
    if attempt.is_loop(model):
        return attempt.evaluate_loop(request, title, json)
    runs = runs_in(model)
    result = {"runs": evaluate_together(request, runs)} if runs else evaluate(request)
    if json:
        printing.as_json(result)
    elif runs:
        printing.metrics_of_runs(title, result["runs"])
    else:
        printing.metrics(title, result)


def score(
    model: ModelName,
    /,
    *files: Paths,
    options: Flags[RowOptions] = RowOptions(),
    adapt: Adapt = False,
    json: Format = False,
    csv: Format = False,
    loading: Loading = ModelOptions(),
    reading: Reading = ReadOptions(),
) -> None:
    """Score each line, document, word or token.

    Args:
        files: The text to score: files, folders, globs, or - for standard input.
        json: Print JSON lines even for --per token on a terminal, instead of coloured text.
        csv: Print CSV instead of JSON lines.
    """
    from heldout.analysis.rows import RowScorer
    from heldout.cli.model_output import print_rows
    from heldout.data.reading.segments import Inputs
    from heldout.support.machine import keep_freed_memory

    keep_freed_memory()
    inputs = Inputs.of(files, options, reading)
    print_rows(RowScorer(_load(model, loading, adapt), options, warned=set()), inputs, json, csv)


def study(
    *overrides: str, options: Flags[StudyOptions] = StudyOptions(), json: Json = False
) -> None:
    """Test whether a change helps, by tuning and training with and without it.

    Example: heldout study budget.steps=300 --change "model.layers=4" out=runs/depth

    Args:
        overrides: The baseline's settings, as for heldout train, with out=DIR for the study's
            folder. The first may be an earlier study's folder or study.yaml.
    """
    from heldout.cli.study import print_study, run_study

    print_study(run_study(overrides, options), json)


def try_(folder: str, /, *overrides: str, note: Note = "", json: Json = False) -> None:
    """Train the code that is on disk now, and keep it if it beats the best attempt so far.

    Example: heldout try runs/loop model.layers=3 --note "deeper"

    Args:
        folder: The loop's folder. The first call makes it, and records the baseline.
        overrides: Settings as for heldout train, which are added to those of the best attempt.
    """
    from heldout.cli.attempt import print_attempt, run_attempt

    print_attempt(run_attempt(folder, overrides, note), json)


def compare(
    *runs: Runs,
    split: RunSplit = None,
    options: Flags[CompareOptions] = CompareOptions(),
    require: Sequence[Verdict] = (),
    json: Format = False,
    csv: Format = False,
    markdown: Format = False,
    latex: Format = False,
    trust_code: bool = False,
) -> None:
    """Rank runs by loss, with a 95% confidence interval for each difference.

    Args:
        require: Exit with status 1 unless every difference has this verdict. Repeat it to accept
            several.
        trust_code: Allow training the code in somebody else's folder of heldout try.
    """
    from heldout.analysis.comparison.compare import compare_folders
    from heldout.cli.attempt import with_fresh_seeds
    from heldout.cli.compare import print_comparisons

    formats = {"json": json, "csv": csv, "markdown": markdown, "latex": latex}
    chosen = next((name for name, is_given in formats.items() if is_given), None)
    folders = [with_fresh_seeds(each, split, trust_code) for each in runs]
    print_comparisons(compare_folders(folders, split, options), chosen, require)


def report(
    *runs: Runs,
    split: RunSplit = None,
    options: Flags[CompareOptions] = CompareOptions(),
    out: str = "report.html",
    figures: str | None = None,
) -> None:
    """Write an HTML page with the results and charts of one or more runs.

    Args:
        out: The page to write.
        figures: Also write each chart to this folder as PDF and SVG, with a CSV file.
    """
    from heldout.analysis.report.page import write_report
    from heldout.cli import printing

    page, folder = Path(out).expanduser(), Path(figures).expanduser() if figures else None
    write_report(runs, page, split, options, folder)
    for written in filter(None, [page, folder]):
        printing.say(str(written))


def mix(*runs: Paths, out: str, options: Flags[DeviceOptions] = DeviceOptions()) -> None:
    """Combine saved runs into a mixture (an ensemble) of their predictions.

    Args:
        runs: Folders of runs or sweeps.
        out: A new folder for the mixture.
    """
    from heldout.cli import printing
    from heldout.training.jobs.mix import mix

    printing.saved_run(mix(runs, out, options.device, options.trust_code, _command_line()))


def export(run: str, /, *, format: ExportFormat, out: str, trust_code: bool = False) -> None:
    """Export a run's model, to share it without its text or to use it in other tools.

    Args:
        run: The folder of a finished run, or a .ckpt file.
        format: heldout for any model, transformers for a neural net, gguf for a Llama or a GPT-2
            that llama.cpp is to run, or arpa for an n-gram model.
        out: The folder to create, or with --format gguf or arpa the file.
        trust_code: Allow reading a checkpoint that can run code.
    """
    from heldout.analysis.export import export
    from heldout.cli import printing
    from heldout.runs.loading import load_model, run_of

    require(not run.startswith("hf:"), "Only a model that heldout trained is exported.")
    model = None if (saved := run_of(run)) else load_model(run, "cpu", trust_code)
    printing.say(str(export(model, saved, format, out)))


def generate(
    model: ModelName,
    /,
    *,
    prompt: Prompt = "",
    samples: int = 1,
    sampling: Flags[SamplingSettings] = SamplingSettings(),
    adapt: Adapt = False,
    json: bool = False,
    loading: Loading = ModelOptions(),
) -> None:
    """Continue a prompt.

    Args:
        samples: How many samples to print.
        json: Print a JSON line for each sample.
    """
    from heldout.analysis.prompts import continuations
    from heldout.cli.model_output import print_samples

    require_positive("--", samples=samples)
    texts = continuations(_load(model, loading, adapt), prompt, sampling, samples)
    print_samples(prompt, texts, json)


def next_token(
    model: ModelName,
    /,
    *,
    prompt: Prompt = "",
    options: Flags[NextOptions] = NextOptions(),
    adapt: Adapt = False,
    json: Json = False,
    loading: Loading = ModelOptions(),
) -> None:
    """Show the likeliest next tokens or words."""
    from heldout.analysis.prompts import predict_next
    from heldout.cli.model_output import print_next
    from heldout.models.predictor import PromptCache

    cache = PromptCache(_load(model, loading, adapt))
    print_next(prompt, predict_next(cache, prompt, options), json)


def chat(
    model: ModelName,
    /,
    *,
    sampling: Flags[SamplingSettings] = SamplingSettings(),
    loading: Loading = ModelOptions(),
) -> None:
    """Continue each line that you type."""
    from heldout.analysis.prompts import make_sampler
    from heldout.cli.model_output import chat

    chat(make_sampler(_load(model, loading), sampling))


def _load(name: str, loading: ModelOptions, adapt: bool = False) -> "LanguageModel":
    from heldout.runs.loading import adapting, load_model, run_of

    model = load_model(name, **vars(loading))
    return adapting(model, run_of(name)) if adapt else model


def _command_line() -> str:
    return shlex.join(["heldout", *sys.argv[1:]])


# Parsing the command line.

_HYDRA_COMMANDS = {
    "demo": "Train a small transformer on TinyShakespeare, and explain its score.",
    "train": "Train a model, with KEY=VALUE settings such as data=wikitext-2 model=lstm.",
    "data": "Download, split and tokenize a corpus, and describe it without training.",
}
_MAY_BE_EMPTY = ("--prompt", "--prefix", "--note")
_COMMANDS: Any = eval, score, study, try_, compare, report, mix, export, generate, next_token, chat


def run(arguments: list[str]) -> None:
    """Parse a command line, and run its command."""
    try:
        command, bound, _ = _app().parse_args(arguments, print_error=False, exit_on_error=False)
    except cyclopts.CycloptsError as error:
        words = " ".join(["heldout", *(error.command_chain or ()), "--help"])
        raise HeldoutError(f"{error}\nSee `{words}`.") from None
    if command is study:
        _warn_of_unquoted_changes(arguments)
    command(*bound.args, **bound.kwargs)


def _app() -> App:
    app = App(
        name="heldout",
        help="Train small language models, and get a perplexity that can be trusted.\n\n"
        "Start with `heldout demo`. Every command takes --help.",
        help_format="plaintext",
        help_formatter=_print_help_panel,
        version=_version,
        # Text that looks like JSON stays text.
        default_parameter=Parameter(converter=_convert, json_list=False, json_dict=False),
    )
    # main.py hands these to Hydra, so they are here only to be listed.
    for place, (name, summary) in enumerate(_HYDRA_COMMANDS.items()):
        app.command(App(name=name, help=summary, sort_key=place))
    for place, command in enumerate(_COMMANDS, len(_HYDRA_COMMANDS)):
        name = "next" if command is next_token else command.__name__.rstrip("_")
        app.command(command, name=name, sort_key=place, version_flags=[])
    return app


def _convert(hint: Any, tokens: Sequence[Token]) -> Any:
    """Convert as cyclopts does, but do not round a fraction, and apply the flag's limit."""
    value, typed = cyclopts.convert(hint, tokens), tokens[-1]
    if type(value) is int and not re.fullmatch(r"[-+]?[\d_]+", typed.value):
        raise HeldoutError(f"{typed.keyword} must be a whole number, not {typed.value}.")
    require_within_limits(value, typed.keyword or "")
    # An unset shell variable gives an empty value, which would pass for a flag that was left out.
    for each in tokens:
        is_allowed = each.value or each.keyword in _MAY_BE_EMPTY or type(value) is bool
        require(is_allowed, f"{each.keyword or 'An argument'} is empty. Give it a value.")
    return value


def _print_help_panel(console: Any, options: Any, panel: Any) -> None:
    """Show of each switch only the form that changes something, and no empty default."""
    from cyclopts.help import DefaultFormatter

    def tidied(entry: Any) -> Any:
        hidden = "positive_names" if entry.default == "True" else "negative_names"
        default = None if entry.default in ("True", "False", '""', "()") else entry.default
        text = " ".join(entry.description.primary_renderable.plain.split())  # to wrap it anew
        return entry.copy(description=text, default=default, **{hidden: ()})

    DefaultFormatter()(console, options, panel.copy(entries=[*map(tidied, panel.entries)]))


def _version() -> str:
    from importlib.metadata import version

    return f"heldout {version('heldout')}"


def _warn_of_unquoted_changes(arguments: list[str]) -> None:
    """The shell gives --change one word, so a second override would silently join the baseline."""
    for flag, change, after in zip(arguments, arguments[1:], arguments[2:], strict=False):
        is_setting = "=" in after and not after.startswith(("-", "out=", "resume=", "hydra"))
        if flag == "--change" and is_setting:
            fix = f"If it is part of the change, write --change {shlex.quote(f'{change} {after}')}."
            log.warning("%s is outside --change, so it applies to the baseline too. %s", after, fix)
