"""The one private function of the standard library that this package calls."""

import concurrent.futures.thread
import threading
from collections.abc import Callable


def before_threads_end(action: Callable[[], None]) -> None:
    """`atexit` is too late: by then, thread pools such as Orbax's refuse new work."""
    threading._register_atexit(action)  # type: ignore[attr-defined]


def is_pool_worker(thread: threading.Thread) -> bool:
    """Whether it belongs to a `ThreadPoolExecutor`, and so outlives its task."""
    return thread in concurrent.futures.thread._threads_queues
