"""The errors that this package raises on its own account."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lastgood.core import display
from lastgood.core.incident import Incident


class TrainingHalted(RuntimeError):
    """The guard stopped the run.

    Attributes:
        incident: The record of the halt.
        checkpoint: What `lastgood.latest` gave at that moment.
        outputs: From the Flax guard's `scan`, the stacked outputs of its attempts so far.

    Example:
        >>> import lastgood
        >>> from lastgood.flax import Guard
        >>> try:
        ...     with Guard("runs/a", policy=lastgood.Policy.halt()) as guard:
        ...         guard.wrap(lambda weight: (weight, float("nan")))(1.0)
        ... except lastgood.TrainingHalted as halt:
        ...     print(halt.incident.action, halt.incident.step)
        halt 0
    """

    outputs: Any = None

    def __init__(self, message: str, incident: Incident, checkpoint: str | None) -> None:
        super().__init__(display.lines(message))
        self.incident = incident
        self.checkpoint = checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.incident, self.checkpoint), vars(self)


class CorruptState(ValueError):
    """State that holds NaN was offered as a starting point, or for saving."""

    def __init__(self, message: str) -> None:
        super().__init__(display.line(message))


class CannotRerun(Exception):
    """A step is not run again, since that might leave a trace. The message is the reason."""


class DamagedCheckpoint(RuntimeError):
    """A checkpoint's files are not the ones that were committed."""


class FolderInUse(RuntimeError):
    """A run was started in a folder that another live run holds.

    Example:
        >>> import lastgood
        >>> from lastgood.flax import Guard
        >>> with Guard("runs/a"):
        ...     try:
        ...         Guard("runs/a")
        ...     except lastgood.FolderInUse:
        ...         print("Choose another folder.")
        Choose another folder.
    """

    def __str__(self) -> str:
        folder, holder = self.args
        advice = "Let that one end, or choose another `dirpath`."
        return display.line(f"{folder} is in use by {holder}. {advice}")


class LeaseLost(OSError):
    """Another run has taken this one for dead, and holds its folder."""


class SaveFailed(OSError):
    """A run's first or last checkpoint could not be written."""


class CannotResume(ValueError):
    """A checkpoint of this run would not bring its state back."""


class NewerFormat(RuntimeError):
    """Something was stored by a later release."""


def check_format(found: object, known: int, what: object) -> None:
    """Raises `NewerFormat` for a later version, and `ValueError` for what is no version."""
    if not isinstance(found, int) or found < 1:
        raise ValueError(f"{what} has no format version")
    if found > known:
        raise NewerFormat(
            f"{what} has format {found}, and this release of lastgood reads formats up to "
            f"{known}. Upgrade lastgood to open it."
        )


@contextmanager
def ending_with(error: BaseException | None) -> Iterator[None]:
    """A block for a run's last save, whose failure takes the place of no error but a clean exit."""
    try:
        yield
    except SaveFailed as failure:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            raise
        error.add_note(str(failure))


def system_error(error: BaseException) -> OSError | None:
    """The system's own error, which a library that meets a full disk may bury under another."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        if isinstance(cause, OSError) and cause.errno:
            return cause
        seen.add(id(cause))
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return error if isinstance(error, OSError) else None


def cause_of_failure(error: BaseException) -> str:
    return display.line(repr(system_error(error) or error))
