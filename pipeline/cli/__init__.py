"""The command line. Each command is a module with `configure(parser)` and `run(args) -> exit status`.

A module may also have `EXAMPLES`, which ends its `--help`: a dict from what an example does to the words that follow
the command's name.

Command modules import nothing heavy at the top, so that `--help` is instant. Library code reports through
`logging.getLogger("pipeline")`, which is printed to stderr here.
"""

import argparse
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from pipeline.cli.arguments import as_flag
from pipeline.errors import PipelineError, command, naming, options_spelled

COMMANDS = {
    "export": "turn a checkpoint or a foreign ONNX file into an end-to-end ONNX detector",
    "build": "build a TensorRT engine from an ONNX file",
    "detect": "find objects in images and video",
    "serve": "answer HTTP requests: an image in, its objects out",
    "eval": "measure COCO mAP on a labelled dataset",
    "bench": "measure speed",
    "inspect": "describe a model, an engine or this machine",
}
_CLEAN_UP_SECONDS = 10  # for which a repeated SIGTERM or SIGHUP counts as the same request


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0: all done. 1: finished, but some inputs failed. 2: could not do the job."""
    _fill_closed_streams()
    log = logging.getLogger("pipeline")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    previous_level = log.level
    log.setLevel(logging.INFO)
    log.propagate = False
    previous_handlers = _unwind_on_signals()
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        log.setLevel(args.log_level)
        with options_spelled(as_flag):
            status = int(import_module(f"pipeline.cli.{args.command}").run(args))
        with naming("stdout"):
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 2
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130
    except MemoryError:
        log.error("error: out of memory. Free some, or use a smaller batch or image size.")
        return 2
    except OSError as error:
        log.error("error: %s", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 2
    except PipelineError as error:
        log.error("error: %s", error)
        return 2
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = True
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush complains again
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


def _unwind_on_signals() -> dict[signal.Signals, Any]:
    """Treat a request to stop, or a closed terminal, like Ctrl-C, so that files are finished or removed.

    One request often comes as two signals, as from `timeout`, and the second must not interrupt the clean-up.

    Returns the handlers that were replaced. A signal that is ignored, as under nohup, stays so.
    """
    requested_at = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal requested_at
        now = time.monotonic()
        if now - requested_at > _CLEAN_UP_SECONDS:
            requested_at = now
            raise KeyboardInterrupt

    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    return {number: signal.signal(number, interrupt) for number in heeded}


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="pipeline",
        description="YOLO detectors on TensorRT and ONNX Runtime.",
        epilog=f"For a command's options and examples: {command('COMMAND', '--help')}",
    )
    _add_common_arguments(parser)
    parser.set_defaults(log_level=logging.INFO)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            module = import_module(f"pipeline.cli.{name}")
            module.configure(subparser)
            _add_common_arguments(subparser)
            subparser.epilog = _epilog(name, getattr(module, "EXAMPLES", {}))
    return parser.parse_args(words)


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that may come before or after any command's name."""
    group = parser.add_argument_group("messages")
    levels = group.add_mutually_exclusive_group()
    add_level = partial(levels.add_argument, action="store_const", dest="log_level", default=argparse.SUPPRESS)
    add_level("-q", "--quiet", const=logging.WARNING, help="print only results, warnings and errors")
    add_level("-v", "--verbose", const=logging.DEBUG, help="also print details, and TensorRT's log")
    group.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version and exit")


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, which argparse's own action cannot do."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"pipeline {import_module('pipeline').__version__}")
        parser.exit()


def _epilog(name: str, examples: dict[str, str]) -> str | None:
    if not examples:
        return None
    lines = ["examples:"]
    for purpose, arguments in examples.items():
        lines += [f"  # {purpose}", f"  {command(name)} {arguments}"]
    return "\n".join(lines)


def _fill_closed_streams() -> None:
    """Else an output file could take a closed stream's number, and with it whatever libraries print there.

    Writing to stdout keeps failing, so that results cannot vanish unnoticed.
    """
    for name, flags, mode in (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode, errors="backslashreplace"))
