"""The private parts of the standard library that this package uses."""

import concurrent.futures.thread
import dis
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

# The instructions that drop an iterator: at a `break` or a `return`, and as an `islice` ends.
_LEAVING = ("POP_TOP", "POP_ITER", "END_FOR", "FOR_ITER")


def before_threads_end(action: Callable[[], None]) -> None:
    """`atexit` is too late: by then, thread pools such as Orbax's refuse new work."""
    threading._register_atexit(action)  # type: ignore[attr-defined]


def is_pool_worker(thread: threading.Thread) -> bool:
    """Whether it belongs to a `ThreadPoolExecutor`, and so outlives its task."""
    return thread in concurrent.futures.thread._threads_queues


def frames_of_other_threads() -> list[FrameType]:
    tops = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    return [frame for top in tops for frame, _ in traceback.walk_stack(top)]


def place_of_leaving() -> tuple[int, int] | None:
    """In a generator that is being closed: the frame and the instruction that have dropped it.

    None if that is not the way in which a loop is left on purpose, as when an exception unwinds it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    frame = next((f for f in frames if not f.f_code.co_flags & inspect.CO_GENERATOR), None)
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _LEAVING:
        return None
    return id(frame), frame.f_lasti


def came_through(error: BaseException, place: tuple[int, int]) -> bool:
    """Whether that instruction is in the error's traceback."""
    entry = error.__traceback__
    while entry and (id(entry.tb_frame), entry.tb_lasti) != place:
        entry = entry.tb_next
    return entry is not None
