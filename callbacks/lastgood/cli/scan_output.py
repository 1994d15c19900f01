"""The results of a scan, as lines of text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from lastgood.core.incident import BadTensor
from lastgood.report.wording import counted
from lastgood.scan.verdict import ScanResult, Status

FORMAT = 1
_SHOWN_BAD = 20
_SHOWN_HEALTHY = 3


class FolderResult(NamedTuple):
    """What a search found in one folder."""

    path: str
    verdicts: list[ScanResult]
    unfinished: list[str]
    newest_finite: str | None


def verdict_lines(verdict: ScanResult) -> Iterator[str]:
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


def folder_lines(folder: FolderResult) -> Iterator[str]:
    for path in folder.unfinished:
        yield f"{'unfinished':<10}  {path}: passed over"
    if folder.verdicts:
        counts = Counter(verdict.status for verdict in folder.verdicts)
        tallied = ", ".join(f"{n} {status}" for status, n in counts.items())
        yield f"{counted(len(folder.verdicts), 'checkpoint')} in {folder.path}: {tallied}"
        yield f"newest finite checkpoint: {folder.newest_finite or 'none'}"


def document(
    status: Status, verdicts: Sequence[ScanResult], folders: Sequence[FolderResult]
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
