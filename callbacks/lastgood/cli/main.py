"""The command line. A subcommand's module is imported only to run it, so that each starts fast."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from typing import cast

from lastgood import __version__

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_PIPE_CLOSED = 141
_FAILED = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        status = _run(argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except MemoryError:
        print("lastgood: this needs more memory than there is", file=sys.stderr)
        return _FAILED
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parser().parse_args(argv, argparse.Namespace(json=False))
    except SystemExit as stop:
        return int(stop.code or 0)
    return import_module(arguments.module).run(arguments)


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    # With a default, the subcommand's parser would undo a `--json` that came before it.
    shared.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document"
    )
    parser = argparse.ArgumentParser(
        "lastgood", description="Keeps a training run from being lost to NaN.", parents=[shared]
    )
    parser.add_argument("--version", action="version", version=f"lastgood {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        """The module of that name has a function `run(arguments) -> int`."""
        added = commands.add_parser(name, help=summary, description=summary, parents=[shared])
        added.set_defaults(module=f"lastgood.cli.{name}")
        return added

    folder = "a guard's dirpath, or the folder of one run; a path or a URL"

    status = command("status", "show whether runs are alive, what happened, and where to resume")
    status.epilog = "Exit status: 1 if anything is damaged, 2 if no run can be read, else 0."
    status.add_argument("folder", metavar="DIR", help=f"{folder}. Or a folder of many runs")
    status.add_argument(
        "--check", action="store_true", help="exit with status 3 if a run has halted or died"
    )
    status.add_argument(
        "--no-verify", action="store_true", help="read the checkpoints' manifests, not their files"
    )

    report = command("report", "write a run's story as one HTML page")
    report.epilog = "Exit status: 0 if the page was written, else 2."
    report.add_argument("folder", metavar="DIR", help=folder)
    report.add_argument(
        "-o", "--output", metavar="PATH", help="by default report.html in the run's folder"
    )

    scan = command("scan", "check checkpoints for NaN and Inf")
    scan.epilog = "Exit status: 1 if any is corrupt, else 2 if any is unreadable, else 0."
    scan.add_argument("paths", nargs="+", metavar="PATH", help="a checkpoint, or a folder of them")
    scan.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="pass over the tensors whose names match this fnmatch pattern; may be repeated",
    )
    return parser
