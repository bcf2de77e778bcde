"""The arguments of the commands that do not use Hydra, whose grammar would mangle free text."""

import argparse
from typing import Any

HYDRA_COMMANDS = {
    "demo": "train a small transformer on TinyShakespeare, and explain its score",
    "train": "train a model; takes Hydra overrides, such as data=wikitext-2 model=lstm",
    "data": "fetch, split and describe a corpus without training",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"heldout {version('heldout')}")
        parser.exit()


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

    _eval(command("eval", "evaluate:run", "give one figure for a split or a file"))
    _score(command("score", "score:run", "score each line, document or token, as JSON lines"))
    _compare(command("compare", "compare:run", "rank runs, with paired 95%% intervals"))
    _report(command("report", "compare:report", "write one self-contained HTML page about runs"))
    _mix(command("mix", "mix:run", "make one better model of saved runs"))
    generate = command("generate", "generate:generate", "continue a prompt")
    generate.add_argument("--prompt", default="", metavar="TEXT", help="default: a line's start")
    _sampling(generate)
    _sampling(command("chat", "generate:chat", "continue each line that you type"))
    return parser


def _model(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("model", metavar="MODEL", help="a run folder, or hf:NAME_OR_FOLDER")
    _loading(sub)


def _loading(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--device", default="auto", help="cpu, cuda, ... (default: a GPU if any)")
    sub.add_argument("--trust-code", action="store_true", help="let the model import its own code")


def window(value: str) -> int | str:
    return value if value == "all" else int(value)


def _scoring(sub: argparse.ArgumentParser) -> None:
    _model(sub)
    add = sub.add_argument
    add("--window", type=window, metavar="N|all", help="the most tokens that the model sees")
    add("--stride", type=int, metavar="N", help="how far the window moves")
    add("--batch-size", type=int, metavar="N", help="windows at once; changes only the speed")
    add("--adapt", action="store_true", help="let the model learn from the text that it has scored")
    add("--column", metavar="NAME", help="the text column of a table")
    add("--encoding", metavar="NAME", help="of a file that is not UTF-8 or UTF-16")


def _eval(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--split", choices=["validation", "test"], help="default: validation")
    text = sub.add_mutually_exclusive_group()
    text.add_argument("--data", metavar="NAME", help="tinyshakespeare, wikitext-2, wikitext-2-raw")
    text.add_argument("--text", metavar="FILE", help="a file, folder or glob; - for standard input")
    _scoring(sub)
    add = sub.add_argument
    add(
        "--protocol", choices=["heldout", "hf"], default="heldout", help="hf: Hugging Face's recipe"
    )
    add("--json", action="store_true", help="print JSON")
    add("--out", metavar="DIR", help="save the scores, for compare and report")


def _score(sub: argparse.ArgumentParser) -> None:
    _scoring(sub)
    add = sub.add_argument
    add("file", metavar="FILE", help="a file, folder or glob; - for standard input")
    add("--per", choices=["line", "document", "token"], default="line", help="default: line")
    add("--separator", metavar="REGEX", help="what ends a document (default: blank lines)")
    add("--json", action="store_true", help="JSON for --per token on a terminal too, not colours")


def _runs(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("runs", nargs="+", metavar="RUN", help="a run, a sweep, or an eval --out")
    sub.add_argument("--split", choices=["validation", "test"], help="default: validation")


def _compare(sub: argparse.ArgumentParser) -> None:
    _runs(sub)
    formats = sub.add_mutually_exclusive_group()
    for name in ("json", "csv", "markdown"):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"print {name}"
        )


def _report(sub: argparse.ArgumentParser) -> None:
    _runs(sub)
    sub.add_argument("--out", metavar="FILE", help="default: report.html")


def _mix(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("runs", nargs="+", metavar="RUN", help="a run or a sweep")
    sub.add_argument("--out", metavar="DIR", required=True, help="a new folder for the mixture")
    _loading(sub)


def _sampling(sub: argparse.ArgumentParser) -> None:
    _model(sub)
    add = sub.add_argument
    add("--tokens", type=int, default=200, metavar="N", help="how many to draw (default: 200)")
    add("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the top P of probability")
    add("--seed", type=int, metavar="N", help="repeat the same draws")
