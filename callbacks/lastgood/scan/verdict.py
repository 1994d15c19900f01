"""Reads one checkpoint, and judges it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lastgood.core.incident import BadTensor
from lastgood.detection.finite import FiniteChecker
from lastgood.scan import intended
from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Contents, StoredTensor, Unreadable
from lastgood.scan.readers.handles import OpenFiles
from lastgood.scan.search import Candidate

Status = Literal["finite", "corrupt", "unreadable"]

_LONGEST_CAUSE = 300


class IntendedValues(NamedTuple):
    """Non-finite values that are there on purpose, and the reason to think so."""

    tensor: BadTensor
    reason: str


@dataclass
class ScanResult:
    """`cause` says why a checkpoint could not be read to its end. It may be corrupt besides."""

    path: str
    format: str | None = None
    step: int | None = None
    checked: int = 0
    ignored: int = 0
    has_floats: bool = False
    bad: list[BadTensor] = field(default_factory=list)
    healthy: list[IntendedValues] = field(default_factory=list)
    cause: str | None = None

    @property
    def status(self) -> Status:
        return "corrupt" if self.bad else "unreadable" if self.cause else "finite"


def judge(
    candidate: Candidate, checker: FiniteChecker, show: Callable[[float], None]
) -> ScanResult:
    verdict = ScanResult(str(candidate.path))
    try:
        with OpenFiles() as opened:
            contents = candidate.read(candidate.path, opened)
            verdict.format = contents.format
            verdict.step = contents.step
            _CheckpointCheck(contents, verdict, show).run(checker)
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


class _CheckpointCheck:
    """Reads the tensors of one open checkpoint into its `ScanResult`."""

    def __init__(
        self, contents: Contents, verdict: ScanResult, show: Callable[[float], None]
    ) -> None:
        self._contents = contents
        self._verdict = verdict
        self._show = show
        self._names = {tensor.name for tensor in contents.tensors}
        self._total = max(1, sum(tensor.size for tensor in contents.tensors))
        self._done = 0
        self._guard = contents.guard or {}

    def run(self, checker: FiniteChecker) -> None:
        verdict = self._verdict
        own = FiniteChecker(tuple(self._guard.get("ignore", ())))
        for tensor in self._contents.tensors:
            verdict.has_floats |= arrays.can_be_bad(tensor.dtype) and not tensor.plain
            if any(checker.ignores(n) or own.ignores(n) for n in intended.names_of(tensor)):
                verdict.ignored += 1
            else:
                self._judge(tensor)
                verdict.checked += not tensor.plain
            self._done += tensor.size
        for check in self._contents.checks:
            check()

    def _judge(self, tensor: StoredTensor) -> None:
        recorded = self._guard.get("infinities")
        start = intended.start_of(tensor, recorded or {})
        counts = intended.ValueCounts()
        try:
            for block in tensor.blocks():
                counts.add(block, start.signs)
                self._show((self._done + counts.finite) / self._total)
                # A view would keep the whole of one Orbax chunk alive while the next is read.
                del block
        except Unreadable as error:
            self._verdict.cause = self._verdict.cause or cause_of(error)
        if not (counts.nan or counts.inf):
            return
        if not counts.nan and counts.exempt == counts.inf:
            reason: str | None = "there from the start"
        elif start.certain:
            reason = None
        else:
            # A guard would have recorded a mask, so there is then no need to guess.
            reason = intended.excuse(tensor, counts, self._names, guess_masks=recorded is None)
        inf = counts.inf if reason else counts.inf - counts.exempt
        found = BadTensor(tensor.name, tensor.shape, tensor.dtype, counts.nan, inf)
        if reason:
            self._verdict.healthy.append(IntendedValues(found, reason))
        else:
            self._verdict.bad.append(found)
