"""Lines on stdout, and a progress bar on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def say(line: str = "") -> None:
    """Prints one line, which may hold names from a stranger's file."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
        task = bar.add_task(printable(label), total=1)
        yield lambda fraction: bar.update(task, completed=fraction)
