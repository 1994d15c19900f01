"""Keeps the guard's folder off the Hub. The Trainer uploads all of its `output_dir`."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lastgood.runtime.patching import Patches
from lastgood.storage import layout
from lastgood.storage.folder import LocalFolder
from lastgood.transformers import _compat

_RUNS = "run-[0-9][0-9][0-9][0-9]-*"

log = logging.getLogger("lastgood")


class _FilteringClient:
    """A Hub client whose uploads are those of `_upload`."""

    def __init__(self, private: Path | None, make_client: Callable[[], Any]) -> None:
        self._client = make_client()
        self.upload_folder = partial(_upload, private, self._client.upload_folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


def _upload(
    private: Path | None, upload: Callable[..., Any], *, folder_path: str, **options: Any
) -> Any:
    """Leaves out `private`, and saves that are under way."""
    patterns = [*options.pop("ignore_patterns", ()), f"*{layout.TEMP_SUFFIX}/*"]
    uploaded = Path(folder_path).resolve()
    private = private and private.resolve()
    if private == uploaded:
        patterns += [layout.LOCK, f"{_RUNS}/*"]
    elif private and private.is_relative_to(uploaded):
        patterns.append(f"{glob.escape(private.relative_to(uploaded).as_posix())}/*")
    return upload(folder_path=folder_path, ignore_patterns=patterns, **options)


@contextmanager
def leaving_out(private: Path | None) -> Iterator[None]:
    """A block for a push. The folder `private` has optimizer states, and batches of the data."""
    module = _compat.TRAINER_MODULE
    with Patches() as patches:
        if hasattr(module, _compat.UPLOAD.attribute):
            patches.wrap(module, _compat.UPLOAD, partial(_upload, private))
        else:
            patches.wrap(module, _compat.HUB_CLIENT, partial(_FilteringClient, private))
        yield


def ignore_for_good(output_dir: Path, private: Path | None) -> None:
    """Adds `private` to the `.gitignore` of `output_dir`, which the Hub heeds in any later push."""
    top = output_dir.resolve()
    if private is None or not private.resolve().is_relative_to(top):
        return
    inside = private.resolve().relative_to(top).as_posix()
    rule = f"/{_RUNS}/" if inside == "." else "/" + re.sub(r"([][*?\\])", r"\\\1", inside) + "/"
    line = os.fsencode(rule)
    path = top / layout.GIT_IGNORE
    try:
        if not (path.exists() and line in path.read_bytes().splitlines()):
            LocalFolder(top).append(layout.GIT_IGNORE, line + b"\n", durable=True)
    except OSError as error:
        log.warning("Could not add %s to %s, so keep it out of a push: %s", rule, path, error)
