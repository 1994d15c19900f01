"""Keeps the guard's folder off the Hub. The Trainer uploads all of its `output_dir`."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lastgood.runtime.patching import Patches
from lastgood.storage import layout
from lastgood.transformers import _compat


class _FilteringClient:
    """A Hub client whose uploads leave out `private`, and saves that are under way."""

    def __init__(self, client: Any, private: Path | None) -> None:
        self._client = client
        self._private = private

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def upload_folder(self, *, folder_path: str, **options: Any) -> Any:
        patterns = [*options.pop("ignore_patterns", ()), f"*{layout.TEMP_SUFFIX}/*"]
        uploaded = Path(folder_path).resolve()
        private = self._private and self._private.resolve()
        if private == uploaded:
            patterns += [layout.LOCK, "run-[0-9][0-9][0-9][0-9]-*/*"]
        elif private and private.is_relative_to(uploaded):
            patterns.append(f"{glob.escape(private.relative_to(uploaded).as_posix())}/*")
        return self._client.upload_folder(
            folder_path=folder_path, ignore_patterns=patterns, **options
        )


@contextmanager
def leaving_out(private: Path | None) -> Iterator[None]:
    """A block for a push. The folder `private` has optimizer states, and batches of the data."""
    with Patches() as patches:
        patches.wrap(
            _compat.TRAINER_MODULE,
            _compat.HUB_CLIENT,
            lambda make_client: _FilteringClient(make_client(), private),
        )
        yield
