"""The `heldout` command. It imports a command's code only once that command is chosen."""

import signal
import sys
from importlib import import_module
from typing import NoReturn

from heldout.cli.arguments import HYDRA_COMMANDS, parse
from heldout.support.errors import (
    HeldoutError,
    Stopped,
    is_out_of_gpu_memory,
    is_out_of_host_memory,
    log,
)
from heldout.support.limits import require_within_limits
from heldout.support.streams import StdoutClosed, handle_broken_pipes
from heldout.support.terminal import set_up_logging


def main() -> NoReturn:
    handle_broken_pipes(only_prints=sys.argv[1:2] in (["score"], ["generate"], ["chat"]))
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command and return its exit code. An error that the user can mend gives 2."""
    set_up_logging()
    for stream in (sys.stdout, sys.stderr):  # a narrow locale must not crash the last line
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except HeldoutError as error:
        log.error("%s", error)
        return 2
    except Stopped as stop:
        name = signal.Signals(stop.signal_number).name
        saved = "" if stop.step is None else f", with a checkpoint at step {stop.step}"
        log.warning("Stopped by %s%s.", name, saved)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except StdoutClosed:
        return 0
    except (MemoryError, RuntimeError) as error:
        on_gpu = is_out_of_gpu_memory(error)
        if not (on_gpu or is_out_of_host_memory(error)):
            raise
        log.error("%s", _out_of_memory_message(arguments, error, on_gpu))
        return 2
    except OSError as error:
        if error.strerror is None:
            raise
        log.error(
            "%s: %s.\nCheck the path, its permissions and the free space. Nothing saved is lost.",
            *(error.filename or "A file could not be read or written", error.strerror),
        )
        return 2
    return 0


def _out_of_memory_message(arguments: list[str], error: Exception, on_gpu: bool) -> str:
    """Return a message whose advice names only options that this command has."""
    from heldout.runs.loading import WHILE_LOADING

    is_loading = WHILE_LOADING in getattr(error, "__notes__", ())
    command, adapts = arguments[0], "--adapt" in arguments
    fixes = ["stop other programs that use " + ("the GPU" if on_gpu else "much memory")]
    if command in ("train", "demo"):
        fixes += ["train a smaller model", *(["use trainer=cpu"] if on_gpu else ["use less text"])]
    elif on_gpu:
        fixes.append("use --device cpu")
    else:
        fixes.append("raise this job's memory limit")
    if is_loading and command not in ("train", "demo", "mix"):
        fixes.append("use a smaller model")
    elif command in ("eval", "score"):
        fixes += ["leave out --adapt"] if adapts else []
        fixes += ["use a shorter --window"] if on_gpu else ["score the text in smaller parts"]
        if not on_gpu and any(each.startswith(("--batch-size", "--window")) for each in arguments):
            fixes.append("lower --batch-size or --window")
    elif command in ("generate", "next", "chat"):
        fixes.append("give a shorter prompt")
    elif command == "mix":
        fixes.append("mix fewer runs")
    return (
        f"The {'GPU' if on_gpu else 'machine'} ran out of memory"
        f"{' for the weights' if is_loading else ''}. Nothing saved is lost.\n"
        f"You can {', '.join(fixes[:-1])}, or {fixes[-1]}."
    )


def _dispatch(arguments: list[str]) -> None:
    if arguments and arguments[0] in HYDRA_COMMANDS:
        import_module("heldout.cli.hydra_app").run(arguments[0], arguments[1:])
        return
    options = parse(arguments or ["--help"])
    require_within_limits({"--" + key.replace("_", "-"): v for key, v in vars(options).items()})
    module, function = options.handler.split(":")
    getattr(import_module(f"heldout.cli.{module}"), function)(options)
