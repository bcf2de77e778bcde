"""The arguments of the commands that do not use Hydra, whose grammar would mangle free text."""

import argparse
from typing import Any

from heldout.support.errors import log

HYDRA_COMMANDS = {
    "demo": "train a small transformer on TinyShakespeare, and explain its score",
    "train": "train a model, with KEY=VALUE settings such as data=wikitext-2 model=lstm",
    "data": "download, split and tokenize a corpus, and describe it without training",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"heldout {version('heldout')}")
        parser.exit()


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = make_parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and hasattr(options, "files") and not any(each.startswith("--") for each in rest):
        options.files += rest  # files on both sides of a flag
        return options
    if hasattr(options, "changes"):
        _warn_of_unquoted_changes(arguments)
    if rest and hasattr(options, "overrides") and not any(each.startswith("-") for each in rest):
        options.overrides += rest
        return options
    return parser.parse_args(arguments) if rest else options


def _warn_of_unquoted_changes(arguments: list[str]) -> None:
    """The shell gives --change one word, so a second override would silently join the baseline."""
    for flag, change, after in zip(arguments, arguments[1:], arguments[2:], strict=False):
        is_setting = "=" in after and not after.startswith(("-", "out=", "resume=", "hydra"))
        if flag == "--change" and is_setting:
            log.warning(
                "%s is outside --change, so it applies to the baseline too. If it is part of the "
                'change, write --change "%s %s".',
                *(after, change, after),
            )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="heldout",
        description="Train small language models, and get a perplexity that can be trusted.",
        epilog="Start with `heldout demo`. Every command takes --help.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in HYDRA_COMMANDS.items():
        commands.add_parser(name, help=summary)

    def command(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a flag added later would break the scripts that used them.
        sub = commands.add_parser(
            name, help=summary, description=summary.replace("%%", "%"), allow_abbrev=False
        )
        sub.set_defaults(handler=handler)
        return sub

    _add_eval_options(
        command("eval", "evaluate:run", "measure the perplexity of a split or a file")
    )
    _add_score_options(command("score", "score:run", "score each line, document, word or token"))
    _add_study_options(
        command(
            "study",
            "study:run",
            "test whether a change helps, by tuning and training with and without it",
        )
    )
    _add_compare_options(
        command(
            "compare",
            "compare:run",
            "rank runs by loss, with a 95%% confidence interval for each difference",
        )
    )
    _add_report_options(
        command(
            "report",
            "report:run",
            "write an HTML page with the results and charts of one or more runs",
        )
    )
    _add_mix_options(
        command(
            "mix", "mix:run", "combine saved runs into a mixture (an ensemble) of their predictions"
        )
    )
    _add_export_options(
        command(
            "export", "export:run", "export a run's model for Hugging Face transformers or KenLM"
        )
    )
    generate = command("generate", "generate:generate", "continue a prompt")
    generate.add_argument(
        "--prompt", default="", metavar="TEXT", help="the text to continue (default: none)"
    )
    generate.add_argument(
        "--samples", type=int, default=1, metavar="N", help="how many samples to print (default: 1)"
    )
    generate.add_argument("--json", action="store_true", help="print a JSON line for each text")
    _add_sampling_options(generate)
    _add_prompt_adaptation(generate)
    _add_next_options(command("next", "next_token:run", "show the likeliest next tokens"))
    chat = command("chat", "generate:chat", "continue each line that you type")
    _add_sampling_options(chat)
    chat.set_defaults(adapt=False)
    return parser


def _add_model_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "model", metavar="MODEL", help="a run folder, or a Hugging Face model as hf:NAME_OR_FOLDER"
    )
    _add_device_options(sub)
    sub.add_argument(
        "--start-token",
        choices=["auto", "every", "first"],
        default="auto",
        help="put a pretrained model's start (BOS) token before every window, or only the first "
        "(default: auto, as the model expects)",
    )
    sub.add_argument(
        "--start-token-text",
        metavar="TEXT",
        help="put this token before each text, instead of a pretrained model's own start token",
    )
    sub.add_argument(
        "--special-tokens",
        action="store_true",
        help="read markers such as <|endoftext|> as a pretrained tokenizer's special tokens",
    )


def _add_device_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--device",
        default="auto",
        help="a torch device, such as cpu or cuda (default: a CUDA GPU if there is one)",
    )
    sub.add_argument(
        "--trust-code",
        action="store_true",
        help="allow running Python code that comes with the model",
    )


def window(value: str) -> int | str:
    """Parse --window. argparse shows this function's name in its message for a bad value."""
    return value if value == "all" else int(value)


def _add_scoring_options(sub: argparse.ArgumentParser) -> None:
    _add_model_options(sub)
    add = sub.add_argument
    add(
        "--window",
        type=window,
        metavar="N|all",
        help="the sliding window's length in tokens; `all` lets an LSTM carry its state through "
        "the whole text (default: the model's own)",
    )
    add(
        "--stride",
        type=int,
        metavar="N",
        help="how many tokens the window moves each time; a smaller stride gives more context and "
        "takes longer (default: the model's own, or half of a different --window)",
    )
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="how many windows to score at once; affects speed and memory, but not the result",
    )
    add(
        "--adapt",
        action="store_true",
        help="let the model learn from each part of the text after scoring it (dynamic evaluation)",
    )
    add(
        "--separator",
        metavar="REGEX",
        help="with --per document, the pattern that ends a document (default: blank lines)",
    )
    add = sub.add_argument_group("reading files").add_argument
    add(
        "--column",
        metavar="NAME",
        help="the column of a table that holds the text; write a nested JSON key as meta.body",
    )
    add(
        "--delimiter",
        metavar="MARK",
        help="a table's delimiter: comma, semicolon, tab, bar, any single character, or none for a "
        "file of one column (default: detected)",
    )
    add(
        "--header-row",
        type=int,
        metavar="N",
        help="the number of a table's header row, counting from 1, or 0 if it has no header",
    )
    add("--sheet", metavar="NAME", help="the sheet to read from an Excel workbook")
    add(
        "--encoding",
        metavar="NAME",
        help="the text encoding, such as cp1252, if it is not UTF-8 or UTF-16",
    )


def _add_eval_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--split",
        choices=["validation", "test"],
        help="which held-out split to use (default: validation)",
    )
    text = sub.add_mutually_exclusive_group()
    text.add_argument(
        "--data",
        metavar="NAME|RUN",
        help="score a split of this corpus, such as wikitext-2, or of this other run",
    )
    text.add_argument(
        "--text",
        metavar="FILE",
        help="the text to score: a file, a folder, a glob, or - for standard input",
    )
    _add_scoring_options(sub)
    add = sub.add_argument
    add(
        "--protocol",
        choices=["heldout", "hf"],
        default="heldout",
        help="`hf` follows Hugging Face's perplexity recipe, to reproduce published results "
        "(default: heldout, which scores every token once)",
    )
    add(
        "--per",
        choices=["line", "document"],
        help="score each line or document without the text before it, and add up the results",
    )
    add(
        "--no-end-token",
        action="store_true",
        help="do not score the end (EOS) token after each document, so that a fine-tuned run can "
        "be compared with other models",
    )
    add("--json", action="store_true", help="print JSON")
    add("--out", metavar="DIR", help="save the scores in a folder that compare and report accept")


def _add_score_options(sub: argparse.ArgumentParser) -> None:
    _add_scoring_options(sub)
    add = sub.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="the text to score: a file, a folder, a glob, or - for standard input",
    )
    units = ["line", "document", "word", "token"]
    add(
        "--per",
        choices=units,
        default="line",
        help="print one result for each line (the default), document, word or token",
    )
    add("--no-newline", action="store_true", help="do not score the newline that ends each text")
    add(
        "--trailing-space",
        action="store_true",
        help="with --per word, count the probability of each space with the word before it (Oh and "
        "Schuler, 2024)",
    )
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMNS|all",
        help="copy these comma-separated columns of a table into the output",
    )
    add(
        "--shard",
        metavar="I/N",
        help="split the work among N jobs, and do the part of job I (from 1 to N)",
    )
    add = sub.add_mutually_exclusive_group().add_argument
    add(
        "--prefix",
        default="",
        metavar="TEXT",
        help="put this context before each text, without scoring it",
    )
    add("--prefix-column", metavar="NAME", help="the column that holds each text's prefix")
    add = sub.add_mutually_exclusive_group().add_argument
    add(
        "--json",
        action="store_true",
        help="print JSON lines even for --per token on a terminal, instead of coloured text",
    )
    add("--csv", action="store_true", help="print CSV instead of JSON lines")


def _add_next_options(sub: argparse.ArgumentParser) -> None:
    _add_model_options(sub)
    add = sub.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: none)")
    add("--top", type=int, default=10, metavar="N", help="how many tokens to show (default: 10)")
    add(
        "--token-healing",
        action="store_true",
        help="show the tokens that could replace and complete the prompt's last token",
    )
    _add_prompt_adaptation(sub)
    add("--json", action="store_true", help="print JSON")


def _add_prompt_adaptation(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--adapt",
        action="store_true",
        help="let the model learn from a long prompt before it continues it (dynamic evaluation)",
    )


def _add_study_options(sub: argparse.ArgumentParser) -> None:
    sub.epilog = 'Example: heldout study budget.steps=300 --change "model.layers=4" out=runs/depth'
    add = sub.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="the baseline's settings, as for `heldout train`, with out=DIR for the study's "
        "folder; or an earlier study's folder or study.yaml",
    )
    add(
        "--change",
        dest="changes",
        action="append",
        metavar='"OVERRIDE ..."',
        help="the overrides to test against the baseline; repeat it to test several changes",
    )
    add(
        "--across",
        action="append",
        metavar="KEY=A,B",
        help="repeat the study at each of these values, as in model.width=48,96",
    )
    add(
        "--seeds",
        type=int,
        metavar="N",
        help="how many seeds to train for the baseline and each change, after tuning (default: 3)",
    )
    add(
        "--tune",
        metavar="KEY|none",
        help="the setting to tune separately for the baseline and each change (default: lr_scale, "
        "a factor on all learning rates)",
    )
    add(
        "--min-effect",
        type=float,
        metavar="X",
        help="give the verdict `equivalent` if a loss difference's interval is within -X to X",
    )
    add(
        "--test",
        action="store_true",
        default=None,
        help="take the final results from the test split; tuning still uses validation",
    )
    add("--config-dir", metavar="DIR", help="a folder with your own YAML files")
    add("--json", action="store_true", help="print JSON")


def _add_runs(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="the folder of a run, a sweep or a study, or one saved by eval --out",
    )
    sub.add_argument(
        "--split",
        choices=["validation", "test"],
        help="which held-out split to use (default: validation)",
    )


def _add_comparison_options(sub: argparse.ArgumentParser) -> None:
    """Add the flags that `compare` and `report` share."""
    add = sub.add_argument
    add(
        "--baseline",
        metavar="RUN|KEY=VALUE",
        help="the run to compare the others with, named by its folder or by a setting; KEY=null "
        "names the run that lacks KEY (default: the run with the lowest loss)",
    )
    repeatable: dict[str, Any] = {"action": "append", "default": [], "metavar": "KEY"}
    add(
        "--by",
        **repeatable,
        help="make a separate comparison for each value of this setting; repeatable",
    )
    add(
        "--best-of",
        **repeatable,
        help="treat this setting, such as lr_scale, as tuned, and compare each variant at its best "
        "value; repeatable",
    )
    add(
        "--min-effect",
        type=float,
        metavar="X",
        help="give the verdict `equivalent` if a loss difference's interval is within -X to X",
    )


def _add_compare_options(sub: argparse.ArgumentParser) -> None:
    _add_runs(sub)
    _add_comparison_options(sub)
    sub.add_argument(
        "--require",
        action="append",
        default=[],
        choices=["better", "worse", "equivalent", "no clear difference"],
        metavar="VERDICT",
        help="exit with status 1 unless every difference has this verdict: better, worse, "
        "equivalent or 'no clear difference'; repeat it to accept several",
    )
    formats = sub.add_mutually_exclusive_group()
    for name in ("JSON", "CSV", "Markdown", "LaTeX"):
        formats.add_argument(
            f"--{name.lower()}",
            dest="format",
            action="store_const",
            const=name.lower(),
            help=f"print {name}",
        )


def _add_report_options(sub: argparse.ArgumentParser) -> None:
    _add_runs(sub)
    _add_comparison_options(sub)
    sub.add_argument("--out", metavar="FILE", help="the page to write (default: report.html)")
    sub.add_argument(
        "--figures", metavar="DIR", help="also write each chart as PDF and SVG, with a CSV file"
    )


def _add_mix_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run or a sweep")
    sub.add_argument("--out", metavar="DIR", required=True, help="a new folder for the mixture")
    _add_device_options(sub)


def _add_export_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument
    add("run", metavar="RUN", help="the folder of a finished run")
    formats = ["transformers", "arpa"]
    add(
        "--format",
        choices=formats,
        required=True,
        help="transformers for a neural net, or arpa for an n-gram model",
    )
    add(
        "--out",
        metavar="PATH",
        required=True,
        help="the folder to create, or with --format arpa the file",
    )


def _add_sampling_options(sub: argparse.ArgumentParser) -> None:
    _add_model_options(sub)
    add = sub.add_argument
    add(
        "--tokens",
        type=int,
        default=200,
        metavar="N",
        help="generate at most this many tokens (default: 200)",
    )
    add(
        "--temperature",
        type=float,
        default=1.0,
        metavar="T",
        help="lower values favour the likelier tokens, and 0 always takes the likeliest "
        "(default: 1)",
    )
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample from the likeliest tokens whose probabilities add up to P (nucleus sampling)",
    )
    add("--seed", type=int, metavar="N", help="the random seed, to repeat a sample")
    add(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="end the sample just before this text; repeatable",
    )
    add("--ignore-eos", action="store_true", help="go on past a pretrained model's end (EOS) token")
    add(
        "--no-token-healing",
        dest="token_healing",
        action="store_false",
        help="keep the prompt's last token as it is; by default the model may choose it again, in "
        "case the prompt ends inside a word",
    )
