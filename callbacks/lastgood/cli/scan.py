"""`lastgood scan PATH...`"""

from argparse import Namespace
from collections.abc import Iterable

from lastgood.cli import scan_output, terminal
from lastgood.core import display
from lastgood.detection.finite import FiniteChecker
from lastgood.scan import newest
from lastgood.scan.location import Location, locate
from lastgood.scan.search import Candidate, search
from lastgood.scan.verdict import ScanResult, Status, cause_of, judge

# The first that any checkpoint has is the status of the whole scan.
_EXIT: dict[Status, int] = {"corrupt": 1, "unreadable": 2, "finite": 0}


def run(arguments: Namespace) -> int:
    scan = _Scan(FiniteChecker(tuple(arguments.ignore)), quiet=arguments.json)
    for path in dict.fromkeys(arguments.paths):
        scan.visit(path)
    statuses = {verdict.status for verdict in scan.verdicts}
    status = next(status for status in _EXIT if status in statuses)
    if arguments.json:
        terminal.say_json(scan_output.document(status, scan.verdicts, scan.folders))
    return _EXIT[status]


class _Scan:
    """One run of the command, which prints each result as it comes."""

    def __init__(self, checker: FiniteChecker, quiet: bool) -> None:
        self._checker = checker
        self._quiet = quiet
        self.verdicts: list[ScanResult] = []
        self.folders: list[scan_output.FolderResult] = []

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
            folder = scan_output.FolderResult(
                str(root),
                [verdict for _, verdict in judged],
                list(map(str, found.unfinished)),
                str(best) if best else None,
            )
            self.folders.append(folder)
            self._say(scan_output.folder_lines(folder))

    def _judge(self, candidate: Candidate, place: str) -> ScanResult:
        with terminal.progress(f"{place} {candidate.path.name}") as show:
            verdict = judge(candidate, self._checker, show)
        if verdict.format:
            verdict.step = newest.step_of(candidate.path, verdict.step)
        self._add(verdict)
        return verdict

    def _add(self, verdict: ScanResult) -> None:
        self.verdicts.append(verdict)
        self._say(scan_output.verdict_lines(verdict))

    def _say(self, lines: Iterable[str]) -> None:
        if not self._quiet:
            for line in lines:
                terminal.say(line)
