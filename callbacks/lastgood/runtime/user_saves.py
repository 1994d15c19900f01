"""Makes a user's own save to a local file or folder atomic, whatever function writes it."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from typing import Any

from lastgood.runtime import _compat
from lastgood.runtime.destinations import Destinations
from lastgood.runtime.distributed import Communicator
from lastgood.storage import layout, twin
from lastgood.storage.owned import Owned
from lastgood.storage.twin import Twin

_MAX_FILES = 10_000  # in a folder that a saver is given
# What is copied of such a folder: so many times the state's size, and some more bytes.
_COPIED_STATES = 4
_COPIED_BYTES = 2**30
_THREAD_TIMEOUT_S = 600.0  # after which a thread that a saver has started is taken for a service
_FAILED_TIMEOUT_S = 2.0  # the same, once the saver has raised

log = logging.getLogger("lastgood")


def save_atomically(
    save: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    comm: Communicator,
    together: bool,
    state_bytes: Callable[[], int],
    only_writes: Collection[int | str] = (),
) -> Any:
    """Calls `save`, so that each file or folder that it is given ends up whole or as it was.

    Args:
        together: All ranks make this call, and so can share one twin of each path.
        only_writes: The position and the name of its path, if the saver is known to write that and
            to do nothing else. Any other is sent elsewhere only if the path exists, since a string
            need not be one.
    """
    savers = comm if together else Communicator()
    is_alone = together or comm.world_size == 1
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    paths = {k: Path(given[k]) for k in only_writes or given if _is_local_path(given.get(k))}
    destinations = Destinations(save, paths)
    token, written = savers.on_rank_zero(lambda: (secrets.token_hex(8), destinations.choose()))
    learns = savers.is_rank_zero and not only_writes
    twins: dict[Any, Twin] = {}
    made: list[Owned] = []

    def stage() -> None:
        for key, path in paths.items():
            if only_writes and (path.is_file() or (not path.exists() and path.parent.is_dir())):
                files: list[Path] | None = []
            elif key in written and (path.is_file() or path.is_dir()):
                files = twin.contents(path.resolve(), _MAX_FILES)
            else:
                made.extend([] if os.path.lexists(path) else [Owned(path)])
                continue
            if files is None:
                log.warning("%s holds over %d files, so it is written in place.", path, _MAX_FILES)
            elif path.is_dir() or os.access(path.resolve().parent, os.W_OK):
                twins[key] = staged = cleanup.enter_context(Twin(path, token))
                if staged.is_mine:
                    _seed(staged, files, _COPIED_BYTES + _COPIED_STATES * state_bytes())

    def call() -> Any:
        sent = given | {key: _like(given[key], staged.path) for key, staged in twins.items()}
        threads = set(threading.enumerate())
        if learns:
            destinations.watch(k for k, p in paths.items() if k not in written or not p.exists())
        try:
            result = save(*(sent[i] for i in range(len(args))), **{k: sent[k] for k in kwargs})
            if twins:
                _await(result, set(threading.enumerate()) - threads)
        except BaseException:
            if twins or made:
                _await_failed(save, set(threading.enumerate()) - threads)
            for half_written in made:
                # Another rank may be writing in the same new folder.
                if is_alone or not half_written.path.is_dir():
                    half_written.remove()
            raise
        real = {str(staged.path): given[key] for key, staged in twins.items()}
        return _with_real_path(result, real)

    def publish() -> None:
        if learns:
            destinations.learn(twins)
        for staged in twins.values():
            if staged.is_mine:
                staged.publish(is_alone)

    with ExitStack() as cleanup:
        savers.on_all_ranks(stage)
        result = savers.on_each_rank(call)
        savers.on_all_ranks(publish)
    return result


def _is_local_path(value: object) -> bool:
    """One in a twin is not, since a protected saver may call another."""
    if not isinstance(value, str | PurePath) or "://" in str(value):
        return False
    if layout.TEMP_SUFFIX in str(value):
        return False
    try:
        os.lstat(value)
    except FileNotFoundError:
        return value != ""
    except (OSError, ValueError):  # it is text that can be no path
        return False
    return True


def _seed(staged: Twin, files: list[Path], budget: int) -> None:
    if linked := staged.seed(files, budget):
        log.warning(
            "%s is too large to copy for a save. If the saver rewrites %s or one of the %d files "
            "like it, it does so in place.",
            staged.target,
            linked[0].name,
            len(linked),
        )


def _like(original: str | PurePath, path: Path) -> str | PurePath:
    """A saver may add a file's name to a folder's text."""
    if isinstance(original, PurePath):
        return type(original)(path)
    return str(path) + os.sep * original.endswith(("/", os.sep))


def _await(result: object, new_threads: set[threading.Thread]) -> None:
    """A saver that works in the background starts a thread, or has a future in its result."""
    _join(new_threads, _THREAD_TIMEOUT_S)
    for part in (result, *getattr(result, "__dict__", {}).values()):
        if isinstance(part, Future):
            part.result()


def _await_failed(save: Callable[..., Any], new_threads: set[threading.Thread]) -> None:
    """If a folder went while Orbax still wrote to it, the saver's next call would raise."""
    _join(new_threads, _FAILED_TIMEOUT_S)
    saver: Any = getattr(save, "__self__", None)
    with suppress(Exception):  # most have no such method
        saver.wait_until_finished()


def _join(threads: set[threading.Thread], timeout_s: float) -> None:
    for thread in threads:
        # One that is not yet alive is being started by some other thread, and cannot be joined.
        if thread.is_alive() and not (thread.daemon or _compat.is_pool_worker(thread)):
            thread.join(timeout_s)


def _with_real_path(result: Any, real: dict[str, str | Path]) -> Any:
    """A saver may return the path that it was given, or that of a file which it has made there."""
    if not isinstance(result, str | Path):
        return result
    for staged, original in real.items():
        if str(result).startswith(staged):
            rest = str(result).removeprefix(staged)
            if not rest:
                return original
            text = str(original).rstrip("/" + os.sep) + rest
            return text if isinstance(result, str) else Path(text)
    return result
