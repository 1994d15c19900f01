"""`lastgood scan PATH...`"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lastgood.cli import terminal
from lastgood.core import display
from lastgood.core.incident import BadTensor
from lastgood.report.text import counted
from lastgood.scan import newest
from lastgood.scan.location import Location, locate
from lastgood.scan.search import search
from lastgood.scan.verdict import ScanResult, Status, cause_of, judge

# The first that any checkpoint has is the status of the whole scan.
_EXIT: dict[Status, int] = {"corrupt": 1, "unreadable": 2, "finite": 0}

_SHOWN_BAD = 20
_SHOWN_HEALTHY = 3


def run(arguments: Namespace) -> int:
    say = (lambda *lines: None) if arguments.json else terminal.say
    verdicts: list[ScanResult] = []
    folders = []

    def add(verdict: ScanResult) -> None:
        """Each result is printed as it comes."""
        verdicts.append(verdict)
        say(*_verdict_lines(verdict))

    for text in dict.fromkeys(arguments.paths):
        try:
            root = locate(text)
            readers, unfinished, searched = search(root)
        # Each of fsspec's filesystems has errors of its own.
        except Exception as error:
            shown = display.url_without_credentials(text)
            add(ScanResult(shown, cause=cause_of(error, "it cannot be opened: {error}")))
            continue
        judged = {}
        for number, (path, read) in enumerate(readers.items(), 1):
            with terminal.progress(f"{number}/{len(readers)} {path.name}") as show:
                judged[path] = verdict = judge(path, read, arguments.ignore, show)
            if verdict.format:
                verdict.step = newest.step_of(path, verdict.step)
            add(verdict)
        if not judged:
            add(ScanResult(str(root), cause="there are no checkpoints in this folder"))
        if searched:
            best = newest.newest_finite(root, judged, set(unfinished))
            passed_over = list(map(str, unfinished))
            folders.append({"path": str(root), "newest_finite": best, "unfinished": passed_over})
            say(*_folder_lines(root, best, passed_over, list(judged.values())))
    status = next(status for status in _EXIT if any(v.status == status for v in verdicts))
    if arguments.json:
        checkpoints = list(map(_verdict_entry, verdicts))
        terminal.say_json({"status": status, "checkpoints": checkpoints, "folders": folders})
    return _EXIT[status]


def _verdict_lines(verdict: ScanResult) -> Iterator[str]:
    start = f"{verdict.status:<10}  {verdict.path}"
    if verdict.status == "unreadable":
        yield f"{start}: {verdict.cause}"
        return
    facts = [
        verdict.format,
        f"step {verdict.step}" if verdict.step is not None else None,
        counted(verdict.checked, "tensor"),
        f"{verdict.ignored} ignored" if verdict.ignored else None,
    ]
    yield f"{start} ({', '.join(filter(None, facts))})"
    yield from _shortened("bad", [_tensor(bad) for bad in verdict.bad], _SHOWN_BAD)
    notes = [f"{_tensor(tensor)}, healthy: {reason}" for tensor, reason in verdict.healthy]
    yield from _shortened("note", notes, _SHOWN_HEALTHY)
    if verdict.cause:
        yield f"  {'also':<8}  {verdict.cause}"


def _verdict_entry(verdict: ScanResult) -> dict[str, Any]:
    return {
        "path": verdict.path,
        "status": verdict.status,
        "kind": verdict.format,
        "step": verdict.step,
        "checked": verdict.checked,
        "ignored": verdict.ignored,
        "bad": [asdict(tensor) for tensor in verdict.bad],
        "healthy": [asdict(tensor) | {"reason": reason} for tensor, reason in verdict.healthy],
        "cause": verdict.cause,
    }


def _folder_lines(
    root: Location, best: str | None, unfinished: list[str], verdicts: list[ScanResult]
) -> Iterator[str]:
    for path in unfinished:
        yield f"{'unfinished':<10}  {path}: passed over"
    if verdicts:
        counts = Counter(verdict.status for verdict in verdicts)
        tallied = ", ".join(f"{n} {status}" for status, n in counts.items())
        yield f"{counted(len(verdicts), 'checkpoint')} in {root}: {tallied}"
        yield f"newest finite checkpoint: {best or 'none'}"


def _shortened(label: str, lines: list[str], most: int) -> Iterator[str]:
    if len(lines) > most + 1:
        lines = [*lines[:most], f"and {len(lines) - most} more, which --json lists"]
    return (f"  {label:<8}  {line}" for line in lines)


def _tensor(tensor: BadTensor) -> str:
    counts = {"NaN": tensor.nan_count, "Inf": tensor.inf_count}
    held = ", ".join(f"{n:,} {kind}" if tensor.shape else kind for kind, n in counts.items() if n)
    where = f" in {tensor.dtype}{list(tensor.shape)}" if tensor.shape else ""
    return f"{tensor.name}: {held}{where}"
