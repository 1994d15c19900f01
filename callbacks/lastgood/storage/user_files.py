"""Makes a user's own save to a local file atomic, whatever function writes it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lastgood.storage import atomic, layout


def save_atomically(
    save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], only_writes: bool
) -> Any:
    """Calls `save`, so that the file that it is given ends up whole or as it was.

    `only_writes` is set for a saver that is known to write that file and to do nothing else.
    Any other is sent elsewhere only if the file exists, since a string need not be a path.
    """
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    paths = {key: Path(value) for key, value in given.items() if _is_local_path(value)}
    existing = [key for key, path in paths.items() if os.path.isfile(path)]
    absent = [key for key, path in paths.items() if not os.path.lexists(path)]
    targets = existing or (absent if only_writes else [])
    staged = _stage(paths[targets[0]], seed=not only_writes) if len(targets) == 1 else None
    if staged is None:
        return _call_and_clean_up(save, args, kwargs, [paths[key] for key in absent])

    (key,) = targets
    original = given[key]
    given[key] = str(staged) if isinstance(original, str) else staged
    try:
        before = _stamp(staged)
        result = save(*(given[i] for i in range(len(args))), **{k: given[k] for k in kwargs})
        # Another rank may be the one that writes, and this copy must not take its file's place.
        if before and _stamp(staged) == before:
            staged.unlink()
        publish(staged.parent)
    finally:
        shutil.rmtree(staged.parent, ignore_errors=True)
    return original if isinstance(result, str | Path) and str(result) == str(staged) else result


@contextmanager
def saving_into(folder: Path) -> Iterator[Path]:
    """A hidden folder to write in. If the block succeeds, its content is moved into `folder`."""
    staged = folder / layout.new_temp_file()
    atomic.make_folder(staged)
    try:
        yield staged
        publish(staged)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def publish(staged: Path) -> None:
    """Moves a folder's content up, durably. A new subfolder appears whole, or else each file does.

    The saver may have added a suffix to its path, or a second file.
    """
    for path in filter(lambda path: not path.is_symlink(), staged.rglob("*")):
        atomic.sync(path)
    for path in sorted(filter(Path.is_dir, staged.rglob("*"))):
        target = staged.parent / path.relative_to(staged)
        # This fails on a mounted bucket.
        with suppress(OSError):
            if not target.exists():
                atomic.rename(path, target)
    for path in sorted(path for path in staged.rglob("*") if not path.is_dir()):
        target = staged.parent / path.relative_to(staged)
        atomic.make_folder(target.parent)
        # There may be no old file, and a mounted bucket has no modes.
        with suppress(OSError):
            if not path.is_symlink():
                shutil.copymode(target, path)
        atomic.move_file(path, target)


def clear_staged(folder: Path) -> None:
    """Removes what kills have left of saves into `folder`."""
    for path in folder.glob(f".*{layout.TEMP_SUFFIX}"):
        shutil.rmtree(path, ignore_errors=True)


def _is_local_path(value: object) -> bool:
    return isinstance(value, str | Path) and "://" not in str(value) and "\0" not in str(value)


def _stage(path: Path, seed: bool) -> Path | None:
    """A path of the same name in a new hidden folder beside it. None if there can be none.

    With `seed` it holds a copy of the old file, for a saver that reads that or appends to it.
    """
    target = path.resolve()
    staged = target.with_name(layout.new_temp_file()) / target.name
    try:
        staged.parent.mkdir()
        if seed:
            shutil.copy2(target, staged)
    except OSError:
        shutil.rmtree(staged.parent, ignore_errors=True)
        return None
    return staged


def _stamp(path: Path) -> tuple[int, int, int] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _call_and_clean_up(
    save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], absent: list[Path]
) -> Any:
    """Calls `save` as it is. If it fails, the half-written file that it has made is removed."""
    try:
        return save(*args, **kwargs)
    except BaseException:
        for path in filter(os.path.isfile, absent):
            with suppress(OSError):
                path.unlink()
        raise
