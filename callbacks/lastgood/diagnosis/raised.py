"""Reads from a traceback where a step raised, and which values the failing statement used."""

import dis
from collections.abc import Iterator
from types import CodeType, TracebackType
from typing import NamedTuple

from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import Origin
from lastgood.diagnosis import frames
from lastgood.diagnosis.frames import Frame

ABOUT_VALUES = (ValueError, RuntimeError, ArithmeticError, AssertionError)
LARGE = 1e4  # stands in for an infinity. It fits float16, and still works as a mask

_NEVER = (MemoryError, RecursionError, NotImplementedError, TrainingHalted)
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_LONGEST_MESSAGE = 160


class ErrorSite(NamedTuple):
    """An error's type and the user's line. It is the same when a replay raises the error again."""

    kind: type[BaseException]
    code: CodeType | None
    line: int | None


class RaisedError(NamedTuple):
    """What is kept of an error that a bad value caused. Its traceback would keep a graph alive.

    Attributes:
        origin: Where the bad value was met, for a step that cannot be replayed.
        diverged: The cause was no bad value, but finite weights that have diverged.
    """

    site: ErrorSite
    summary: str
    origin: Origin
    diverged: bool = False

    def from_divergence(self, sound_step: int) -> "RaisedError":
        """For one that does not come with the weights from before `sound_step`."""
        summary = f"{self.summary}; with the weights from before step {sound_step} it does not"
        return self._replace(summary=summary, diverged=True)


def may_be_tested(error: BaseException) -> bool:
    """False for an interrupt, and for the errors that no number is the cause of."""
    return isinstance(error, Exception) and not isinstance(error, _NEVER)


def describe(error: BaseException) -> RaisedError:
    name = type(error).__name__
    message = next(iter(str(error).splitlines()), "")
    if len(message) > _LONGEST_MESSAGE:
        message = message[:_LONGEST_MESSAGE] + "..."
    hint = f"This line raised {name} on a NaN or Inf that was made there or earlier in the step."
    frame = _users_frame(error)
    origin = Origin("forward", hint=hint)
    if frame:
        file = frame.code.co_filename
        origin = Origin("forward", frame.callee, file, frame.line, frame.source, hint=hint)
    return RaisedError(site_of(error), f"it raised {name}: {message}".rstrip(": "), origin)


def site_of(error: BaseException) -> ErrorSite:
    frame = _users_frame(error)
    return ErrorSite(type(error), frame.code if frame else None, frame.line if frame else None)


def operands(error: BaseException, depth: int) -> dict[str, object]:
    """The variables that the failing statements name, in the innermost `depth` frames."""
    found: dict[str, object] = {}
    for entry in _entries(error)[:depth]:
        variables = entry.tb_frame.f_globals | dict(entry.tb_frame.f_locals)
        for name in _names_in_statement(entry):
            if name in variables:
                found.setdefault(name, variables[name])
    return found


def local_values(error: BaseException) -> Iterator[object]:
    """The local variables of every frame between the guard and the error."""
    for entry in _entries(error):
        yield from entry.tb_frame.f_locals.values()


def came_from_a_call(error: BaseException) -> bool:
    """Whether compiled code raised it, on operands that no variable need hold."""
    entries = _entries(error)
    return bool(entries) and _instructions_up_to(entries[0])[-1].opname != "RAISE_VARARGS"


def _entries(error: BaseException) -> list[TracebackType]:
    """Innermost first, and without this package's own."""
    entries = []
    entry = error.__traceback__
    while entry:
        if not frames.is_ours(entry.tb_frame.f_code.co_filename):
            entries.append(entry)
        entry = entry.tb_next
    return entries[::-1]


def _users_frame(error: BaseException) -> Frame | None:
    return frames.users_frame([Frame(e.tb_frame.f_code, e.tb_lasti) for e in _entries(error)])


def _instructions_up_to(entry: TracebackType) -> list[dis.Instruction]:
    every = dis.get_instructions(entry.tb_frame.f_code)
    return [instruction for instruction in every if instruction.offset <= max(entry.tb_lasti, 0)]


def _names_in_statement(entry: TracebackType) -> Iterator[str]:
    """Those on the failing lines, and for a `raise` also those in the test that led to it."""
    instructions = _instructions_up_to(entry)
    statements = instructions[-1:]
    if statements[0].opname == "RAISE_VARARGS":
        statements += [i for i in instructions if "JUMP" in i.opname and "IF" in i.opname][-1:]
    lines = {line for statement in statements for line in _lines(statement)}
    for instruction in instructions:
        if instruction.opname.startswith(_LOADS) and not lines.isdisjoint(_lines(instruction)):
            names = instruction.argval
            yield from names if isinstance(names, tuple) else [names]


def _lines(instruction: dis.Instruction) -> range:
    where = instruction.positions
    if where is None or where.lineno is None:
        return range(0)
    return range(where.lineno, (where.end_lineno or where.lineno) + 1)
