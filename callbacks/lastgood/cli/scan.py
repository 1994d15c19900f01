"""`lastgood scan PATH...`"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from lastgood.cli import terminal
from lastgood.core import display
from lastgood.core.incident import BadTensor
from lastgood.detection.finite import FiniteChecker
from lastgood.report.text import counted
from lastgood.scan import newest
from lastgood.scan.location import Location, locate
from lastgood.scan.search import Candidate, search
from lastgood.scan.verdict import ScanResult, Status, cause_of, judge

# The first that any checkpoint has is the status of the whole scan.
_EXIT: dict[Status, int] = {"corrupt": 1, "unreadable": 2, "finite": 0}

FORMAT = 1
_SHOWN_BAD = 20
_SHOWN_HEALTHY = 3


class _FolderResult(NamedTuple):
    """What a search found in one folder."""

    path: str
    verdicts: list[ScanResult]
    unfinished: list[str]
    newest_finite: str | None


def run(arguments: Namespace) -> int:
    scan = _Scan(FiniteChecker(tuple(arguments.ignore)), quiet=arguments.json)
    for path in dict.fromkeys(arguments.paths):
        scan.visit(path)
    statuses = {verdict.status for verdict in scan.verdicts}
    status = next(status for status in _EXIT if status in statuses)
    if arguments.json:
        terminal.say_json(_document(status, scan.verdicts, scan.folders))
    return _EXIT[status]


class _Scan:
    """One run of the command, which prints each result as it comes."""

    def __init__(self, checker: FiniteChecker, quiet: bool) -> None:
        self._checker = checker
        self._quiet = quiet
        self.verdicts: list[ScanResult] = []
        self.folders: list[_FolderResult] = []

    def visit(self, text: str) -> None:
        try:
            root = locate(text)
            found = search(root)
        # Each of fsspec's filesystems has errors of its own.
        except Exception as error:
            shown = display.url_without_credentials(text)
            self._add(ScanResult(shown, cause=cause_of(error, "it cannot be opened: {error}")))
            return
        judged: list[tuple[Location, ScanResult]] = []
        for number, candidate in enumerate(found.candidates, 1):
            verdict = self._judge(candidate, f"{number}/{len(found.candidates)}")
            judged.append((candidate.path, verdict))
        if not judged:
            self._add(ScanResult(str(root), cause="there are no checkpoints in this folder"))
        if found.searched:
            best = newest.newest_finite(root, judged, set(found.unfinished))
            folder = _FolderResult(
                str(root),
                [verdict for _, verdict in judged],
                list(map(str, found.unfinished)),
                str(best) if best else None,
            )
            self.folders.append(folder)
            self._say(_folder_lines(folder))

    def _judge(self, candidate: Candidate, place: str) -> ScanResult:
        with terminal.progress(f"{place} {candidate.path.name}") as show:
            verdict = judge(candidate, self._checker, show)
        if verdict.format:
            verdict.step = newest.step_of(candidate.path, verdict.step)
        self._add(verdict)
        return verdict

    def _add(self, verdict: ScanResult) -> None:
        self.verdicts.append(verdict)
        self._say(_verdict_lines(verdict))

    def _say(self, lines: Iterable[str]) -> None:
        if not self._quiet:
            terminal.say(*lines)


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


def _folder_lines(folder: _FolderResult) -> Iterator[str]:
    for path in folder.unfinished:
        yield f"{'unfinished':<10}  {path}: passed over"
    if folder.verdicts:
        counts = Counter(verdict.status for verdict in folder.verdicts)
        tallied = ", ".join(f"{n} {status}" for status, n in counts.items())
        yield f"{counted(len(folder.verdicts), 'checkpoint')} in {folder.path}: {tallied}"
        yield f"newest finite checkpoint: {folder.newest_finite or 'none'}"


def _document(
    status: Status, verdicts: Sequence[ScanResult], folders: Sequence[_FolderResult]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "status": status,
        "checkpoints": [
            {
                "path": verdict.path,
                "status": verdict.status,
                "kind": verdict.format,
                "step": verdict.step,
                "checked": verdict.checked,
                "ignored": verdict.ignored,
                "bad": [asdict(bad) for bad in verdict.bad],
                "healthy": [asdict(h.tensor) | {"reason": h.reason} for h in verdict.healthy],
                "cause": verdict.cause,
            }
            for verdict in verdicts
        ],
        "folders": [
            {"path": f.path, "newest_finite": f.newest_finite, "unfinished": f.unfinished}
            for f in folders
        ],
    }


def _shortened(label: str, lines: list[str], most: int) -> Iterator[str]:
    if len(lines) > most + 1:
        lines = [*lines[:most], f"and {len(lines) - most} more, which --json lists"]
    return (f"  {label:<8}  {line}" for line in lines)


def _tensor(tensor: BadTensor) -> str:
    counts = {"NaN": tensor.nan_count, "Inf": tensor.inf_count}
    held = ", ".join(f"{n:,} {kind}" if tensor.shape else kind for kind, n in counts.items() if n)
    where = f" in {tensor.dtype}{list(tensor.shape)}" if tensor.shape else ""
    return f"{tensor.name}: {held}{where}"
