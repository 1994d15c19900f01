"""A hidden twin of a user's file or folder, which a saver writes in place of the real one."""

import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from lastgood.storage import atomic, layout, owned
from lastgood.storage.owned import Owned

# A copy is made older than its original, so that a rewrite shows on a coarse clock too.
_BACKDATED_NS = 10**10
_PROCESS_BEGAN = time.time()

_Stamp = tuple[int, int, int]


class Twin:
    """Has the name of `target`, and lies in a hidden folder beside it.

    Only what the saver has changed is published, and what it has deleted goes after that. Paths
    count from the target's parent, since a saver may add a suffix or a second file.

    Args:
        token: Processes with the same one share the twin. By default it is this one's alone.
        beside: Another place for the hidden folder, on the same filesystem.

    Attributes:
        path: What the saver is given.
        is_mine: This process has made the hidden folder, and so is the one to fill and publish it.
    """

    def __init__(self, target: Path, token: str | None = None, beside: Path | None = None) -> None:
        self.target = Path(os.path.realpath(target))
        parent = self.target.parent
        has_room = os.access(parent, os.W_OK) and not os.path.ismount(self.target)
        beside = beside or (self.target if self.target.is_dir() and not has_room else parent)
        atomic.make_folder(beside)
        name = layout.agreed_temp_file(token, str(self.target)) if token else layout.new_temp_file()
        self._holder = Owned(beside / name)
        self._seeded: dict[Path, _Stamp | None] = {}
        self.path = self._holder.path / self.target.name
        try:
            self._holder.path.mkdir()
            self.is_mine = True
        except FileExistsError:
            self.is_mine = False
        self._clear_debris()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.is_mine:
            self._holder.remove()

    def seed(self, files: Iterable[Path], budget: float) -> list[Path]:
        """Fills the twin with these files of the target's, for a saver that reads or lists them.

        Returns those that did not fit in `budget` bytes. They are hard links, so a saver that
        opens one to write changes the real one.
        """
        linked = []
        if self.target.is_dir():
            self.path.mkdir()
        for real in files:
            name = real.relative_to(self.target.parent)
            seed = self._holder.path / name
            seed.parent.mkdir(parents=True, exist_ok=True)
            # Another process may be rotating its own files in there.
            with suppress(FileNotFoundError):
                status = real.lstat()
                stamp: _Stamp | None
                if stat.S_ISDIR(status.st_mode):
                    seed.mkdir(exist_ok=True)
                    stamp = None
                elif stat.S_ISLNK(status.st_mode):
                    seed.symlink_to(real.parent / real.readlink())
                    stamp = _stamp(seed)
                elif status.st_size > budget and _link(real, seed):
                    linked.append(real)
                    stamp = _stamp(seed)
                else:
                    budget -= status.st_size
                    stamp = _copy(real, seed)
                self._seeded[name] = stamp
        return linked

    def supersede(self, files: Iterable[Path]) -> None:
        """Has `publish` delete these files of the target's, as the saver would have."""
        self._seeded |= dict.fromkeys(path.relative_to(self.target.parent) for path in files)

    def changes(self) -> list[Path]:
        """What the saver has made, rewritten or deleted in the twin."""
        holder = self._holder.path
        new, gone = self._compare()
        return [holder / name for name in (*new, *gone)]

    def publish(self, alone: bool = True) -> None:
        """Makes the saver's changes real, and durable.

        A folder changes at one stroke where it can, and otherwise each of its files does.

        Args:
            alone: No other process is publishing a twin of its own for this target.
        """
        new, gone = self._compare()
        for name in new:
            self._make_durable(name)
        if not (alone and len(new) + len(gone) > 1 and self._swap(new, gone)):
            self._move_in(new)
            for name in sorted(gone, reverse=True):
                self._drop(name)

    def _compare(self) -> tuple[list[Path], set[Path]]:
        holder = self._holder.path
        found = [path.relative_to(holder) for path in _below(holder)]
        return [name for name in found if self._is_new(name)], self._seeded.keys() - found

    def _is_new(self, name: Path) -> bool:
        path = self._holder.path / name
        if _is_folder(path):
            return not (self.target.parent / name).is_dir()
        return self._seeded.get(name) != _stamp(path)

    def _make_durable(self, name: Path) -> None:
        staged = self._holder / name
        if not staged.path.is_symlink():
            # There may be no old file, and a mounted bucket has no modes.
            with suppress(OSError):
                shutil.copymode(self.target.parent / name, staged.path)
            atomic.sync(staged.path)
        elif (leads_to := staged.path.readlink()).is_relative_to(self._holder.path):
            staged.remove()
            staged.path.symlink_to(self.target.parent / leads_to.relative_to(self._holder.path))

    def _swap(self, new: list[Path], gone: set[Path]) -> bool:
        """Files that the saver left alone come along as hard links, so a log that is open goes on.

        Those in a subfolder might be another writer's, and rule a swap out.
        """
        parent = self.target.parent
        inside = all(name.parts[0] == self.target.name for name in new)
        is_movable = self.target.is_dir() and not self._holder.path.is_relative_to(self.target)
        if not (inside and is_movable) or Path.cwd().is_relative_to(self.target):
            return False
        changed = {*new, *gone}
        left_alone = []
        for real in _below(self.target):
            name = real.relative_to(parent)
            if name in changed or (_is_folder(real) and (self._holder.path / name).is_dir()):
                continue
            if real.parent != self.target or _is_folder(real):
                return False
            left_alone.append(name)
        for name in left_alone:
            (self._holder / name).remove()
            if not _link(parent / name, self._holder.path / name):
                return False
        for folder in (self.path, *filter(_is_folder, _below(self.path))):
            with suppress(OSError):
                shutil.copymode(parent / folder.relative_to(self._holder.path), folder)
            atomic.sync(folder)
        return Owned(self.path).swap_with(self.target)

    def _move_in(self, new: list[Path]) -> None:
        """If that fails half way, the old files come back."""
        parent = self.target.parent
        undo = Owned.temporary(self._holder.path)
        undo.path.mkdir()
        replaced: list[tuple[Owned, Path]] = []
        try:
            for number, name in enumerate(new):
                staged, real = self._holder / name, parent / name
                if _is_folder(staged.path):
                    try:
                        staged.move_to(real)
                    except OSError:  # on a mounted bucket, or another process was quicker
                        atomic.make_folder(real)
                elif os.path.lexists(staged.path):  # or it has moved with its folder
                    old = undo / str(number)
                    if _link(real, old.path):
                        replaced.append((old, real))
                    staged.move_to(real)
        except BaseException:
            for old, real in replaced:
                with suppress(OSError):
                    old.move_to(real)
            raise

    def _drop(self, name: Path) -> None:
        """A folder stays if it holds something that the saver never saw."""
        real = self.target.parent / name
        if not (_is_folder(real) and any(real.iterdir())):
            with Owned.temporary(self._holder.path) as dropped:
                dropped.take_in(real)

    def _clear_debris(self) -> None:
        """Removes what kills of earlier processes have left of this target's twins."""
        own = self._holder.path
        for holder in own.parent.glob(f".*{layout.TEMP_SUFFIX}"):
            with suppress(OSError, ValueError):
                # By the filesystem's own clock, which on a server may not be this machine's.
                age = own.stat().st_ctime - (holder / self.target.name).lstat().st_ctime
                if holder != own and age > time.time() - _PROCESS_BEGAN:
                    Owned(holder).remove()


def contents(target: Path, limit: int) -> list[Path] | None:
    """What a twin of `target` is seeded with, likeliest to be rewritten first. None if too many."""
    if not target.is_dir():
        return [target]
    found = []
    for path in _below(target, into_runs=False):
        with suppress(FileNotFoundError):
            status = path.lstat()
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                found.append((len(path.parts), -status.st_mtime, path))
        if len(found) > limit:
            return None
    return [path for *_, path in sorted(found)]


def clear_debris(folder: Path) -> None:
    """Removes what kills have left of saves into `folder`, and the links that lead there."""
    for path in folder.glob("*"):
        if layout.TEMP_FILE.fullmatch(path.name):
            Owned(path).remove()
        elif path.is_symlink() and any(map(layout.is_hidden, path.readlink().parts)):
            owned.remove_link(path)


def _below(folder: Path, into_runs: bool = True) -> Iterator[Path]:
    """Each folder comes ahead of its content. Links are not followed."""
    for parent, folders, files in os.walk(folder):
        if not into_runs:
            is_guards = (layout.RUN.fullmatch, layout.is_hidden)
            folders[:] = [name for name in folders if not any(test(name) for test in is_guards)]
        yield from (Path(parent, name) for name in sorted(folders) + sorted(files))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link(real: Path, link: Path) -> bool:
    try:
        os.link(real, link, follow_symlinks=False)
    except (NotImplementedError, OSError):
        return False
    return True


def _copy(real: Path, copy: Path) -> _Stamp | None:
    """None on a mount that keeps no times, where the copy has to count as rewritten."""
    status = real.stat()
    shutil.copyfile(real, copy)
    try:
        shutil.copymode(real, copy)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns - _BACKDATED_NS))
    except OSError:
        return None
    return _stamp(copy)


def _stamp(path: Path) -> _Stamp:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns
