"""Shows a staged checkpoint where a Trainer subclass expects to find it: in its `output_dir`."""

import os
import shutil
from pathlib import Path

from lastgood.storage import atomic, owned
from lastgood.storage.owned import Owned


class VisibleFolder:
    """A link at `visible` to the folder `staged`, until `close`.

    Where there can be none, since a checkpoint of that name exists or the filesystem has no links,
    `visible` is a real folder. What the subclass writes in there is then copied to `staged`.
    """

    def __init__(self, visible: Path, staged: Path) -> None:
        self._visible = visible
        self._staged = staged
        self._made = None if os.path.lexists(visible) else Owned(visible)
        atomic.make_folder(visible.parent)
        staged.mkdir(parents=True, exist_ok=True)
        try:
            visible.symlink_to(staged, target_is_directory=True)
            self.is_link = True
        except OSError:
            visible.mkdir(exist_ok=True)
            self.is_link = False
            self._before = self._files()

    def close(self) -> None:
        if self.is_link:
            owned.remove_link(self._visible)
            return
        try:
            for name, _ in self._files() - self._before:
                (self._staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._visible / name, self._staged / name)
        finally:
            if self._made:
                self._made.remove()

    def _files(self) -> set[tuple[Path, int]]:
        found = filter(Path.is_file, self._visible.rglob("*"))
        return {(path.relative_to(self._visible), path.stat().st_mtime_ns) for path in found}
