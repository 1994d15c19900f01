"""Keeps storage that does not answer from holding training up."""

import logging
import threading
from collections.abc import Callable

PATIENCE_S = 4.0

log = logging.getLogger("lastgood")


class BoundedIO:
    """Runs one small piece of I/O at a time in a thread, and waits only a few seconds for it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    @property
    def stalled(self) -> bool:
        """Whether an action has outlasted the wait, and is still under way."""
        return self._thread is not None and self._thread.is_alive()

    def run(
        self, action: Callable[[], object], on_error: Callable[[Exception], object] = log.exception
    ) -> bool:
        """Says whether `action` was started, which it is not while an earlier one is stalled.

        Its error goes to `on_error` whenever it comes, which may be long after this has returned.
        """

        def attempt() -> None:
            try:
                action()
            except Exception as error:
                on_error(error)

        if self.stalled:
            return False
        self._thread = threading.Thread(target=attempt, name="lastgood-io", daemon=True)
        self._thread.start()
        self._thread.join(PATIENCE_S)
        if self.stalled:
            log.warning("The storage is slow to answer. Training goes on, and writes follow later.")
        return True

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
