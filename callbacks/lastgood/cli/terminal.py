"""Lines on stdout, and a progress bar on stderr."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from lastgood.core import display

_FORMAT = 1


def say(*lines: str) -> None:
    """Prints lines that may hold names from a stranger's file."""
    for line in lines:
        print(display.line(line), flush=True)


def say_json(document: Mapping[str, object]) -> None:
    print(display.without_credentials(json.dumps({"format": _FORMAT, **document}, indent=2)))


def complain(line: str) -> None:
    print(f"lastgood: {display.line(line)}", file=sys.stderr)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done. The bar leaves no trace."""
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(display.line(label), total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
