"""Reads one checkpoint, and judges it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from lastgood.core.incident import BadTensor
from lastgood.scan import intended
from lastgood.scan.location import Location
from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Contents, Unreadable
from lastgood.scan.readers.handles import OpenFiles
from lastgood.scan.search import Reader

Status = Literal["finite", "corrupt", "unreadable"]

_LONGEST_CAUSE = 300


@dataclass
class ScanResult:
    """One checkpoint.

    Attributes:
        healthy: Non-finite values that are there on purpose, and the reason to think so.
        cause: Why it could not be read to its end. It may be corrupt besides.
    """

    path: str
    format: str | None = None
    step: int | None = None
    checked: int = 0
    ignored: int = 0
    has_floats: bool = False
    bad: list[BadTensor] = field(default_factory=list)
    healthy: list[tuple[BadTensor, str]] = field(default_factory=list)
    cause: str | None = None

    @property
    def status(self) -> Status:
        return "corrupt" if self.bad else "unreadable" if self.cause else "finite"


def judge(
    path: Location, read: Reader, ignore: Sequence[str], show: Callable[[float], None]
) -> ScanResult:
    verdict = ScanResult(str(path))
    try:
        with OpenFiles() as opened:
            contents = read(path, opened)
            verdict.format = contents.format
            verdict.step = contents.step
            _check(contents, verdict, ignore, show)
    # Damaged bytes can make a parser raise anything, and the other checkpoints are still due.
    except Exception as error:
        verdict.cause = cause_of(error)
    return verdict


def cause_of(error: Exception, otherwise: str = "it is damaged: {kind}: {error}") -> str:
    if isinstance(error, Unreadable):
        text = str(error)
    elif isinstance(error, OSError):
        text = f"it cannot be read: {error.strerror or error}"
    elif isinstance(error, MemoryError):
        text = "reading it needs more memory than there is"
    else:
        text = otherwise.format(kind=type(error).__name__, error=error)
    return " ".join(text.split())[:_LONGEST_CAUSE]


def _check(
    contents: Contents, verdict: ScanResult, ignore: Sequence[str], show: Callable[[float], None]
) -> None:
    """Reads the tensors into `verdict`, which so keeps what was found ahead of an error."""
    guard = contents.guard or {}
    patterns = [*ignore, *guard.get("ignore", ())]
    names = {tensor.name for tensor in contents.tensors}
    total = max(1, sum(tensor.size for tensor in contents.tensors))
    done = 0
    for tensor in contents.tensors:
        verdict.has_floats |= arrays.can_be_bad(tensor.dtype) and not tensor.plain
        if any(fnmatchcase(name, p) for name in intended.names_of(tensor) for p in patterns):
            verdict.ignored += 1
            done += tensor.size
            continue
        counts = intended.ValueCounts(tensor, guard.get("infinities"))
        try:
            for block in tensor.blocks():
                counts.add(block)
                show((done + counts.finite) / total)
                # A view would keep the whole of one Orbax chunk alive while the next is read.
                del block
        except Unreadable as error:
            verdict.cause = verdict.cause or cause_of(error)
        if counts.nan or counts.inf:
            found = BadTensor(tensor.name, tensor.shape, tensor.dtype, counts.nan, counts.inf)
            if reason := intended.excuse(tensor, counts, names):
                verdict.healthy.append((found, reason))
            else:
                verdict.bad.append(replace(found, inf_count=counts.inf - counts.exempt))
        verdict.checked += not tensor.plain
        done += tensor.size
    for check in contents.checks:
        check()
