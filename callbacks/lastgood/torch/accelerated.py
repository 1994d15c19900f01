"""What a loop under Hugging Face's Accelerate needs: its accumulation, and its `save_state`."""

import inspect
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lastgood.core.errors import CannotRerun
from lastgood.runtime.inventory import Inventory
from lastgood.runtime.patching import Patches
from lastgood.storage.owned import Owned
from lastgood.storage.twin import Twin
from lastgood.torch import _compat
from lastgood.torch.window import RecordedCall

_AUTOMATIC_NAME = re.compile(r"checkpoint_(\d+)")


class Accumulation:
    """Follows the `optimizers` that Accelerate has prepared. With none, it does nothing."""

    def __init__(self, given: Iterable[object]) -> None:
        self.optimizers: list[Any] = list(filter(_compat.is_accelerated, given))
        self._accumulates = False
        self._is_resumed = False

    @property
    def scaler(self) -> Any:
        return self.optimizers[0].scaler if self.optimizers else None

    @property
    def ends_window(self) -> bool | None:
        """Whether the micro-batch just made is a window's last. None if `accumulate` is unused."""
        if not self.optimizers:
            return None
        syncs = bool(self.optimizers[0].gradient_state.sync_gradients)
        self._accumulates |= not syncs
        return syncs if self._accumulates else None

    def attach(self, patches: Patches) -> None:
        for optimizer in self.optimizers if self.scaler else ():
            around = partial(_compat.step_through_patches, optimizer)
            patches.wrap(optimizer, _compat.ACCELERATED_STEP, around)

    def restart_window(self) -> None:
        """Every checkpoint lies between two windows."""
        if self.optimizers and self.optimizers[0].gradient_state.num_steps > 1:
            self._is_resumed = True
            _compat.end_accumulation(self.optimizers[0])

    def in_step_with(self, call: RecordedCall, inventory: Inventory) -> RecordedCall:
        """The call that is about to be made, with `accumulate` deciding in a rerun as it does now.

        An optimizer has no way to its Accelerator, so that is found from the step function.
        """
        if self._is_resumed:
            self._is_resumed = False
            reached: Iterable[object] = ()
            with suppress(CannotRerun):
                reached = inventory.walk(call.roots()).objects.values()
            _compat.restart_accumulation(self.optimizers[0], reached)
        as_now = _compat.save_accumulation(self.optimizers[0])

        def run(batch: Any) -> Any:
            go_on = _compat.save_accumulation(self.optimizers[0])
            as_now()
            try:
                return call.run(batch)
            finally:
                go_on()

        return call._replace(run=run)


def is_save_state(save: object) -> bool:
    owner = getattr(save, "__self__", None)
    return getattr(save, "__name__", "") == "save_state" and hasattr(owner, "project_configuration")


def names_its_folders(save_state: Any) -> bool:
    """If so it waits for every rank."""
    return bool(save_state.__self__.project_configuration.automatic_checkpoint_naming)


def save_state_atomically(save_state: Any, *args: Any, **kwargs: Any) -> Path:
    """Accelerate writes in place, and deletes its oldest folders before it does."""
    accelerator = save_state.__self__
    project = accelerator.project_configuration
    call = inspect.signature(save_state).bind(*args, **kwargs)

    def write(target: Path, beside: Path | None = None) -> Path:
        with Patches() as patches, Twin(target, beside=beside) as twin:
            patches.replace(project, _compat.AUTOMATIC_NAMING, False)
            call.arguments["output_dir"] = str(twin.path)
            save_state(*call.args, **call.kwargs)
            twin.publish(alone=accelerator.num_processes == 1)
        return target

    if not names_its_folders(save_state):
        given = call.arguments.get("output_dir")
        return save_state(*args, **kwargs) if given is None else write(Path(given))
    target = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    accelerator.wait_for_everyone()
    expired = _expired(target.parent, project.total_limit)
    if target.exists() and target not in expired:
        with Patches() as patches:
            patches.replace(project, _compat.TOTAL_LIMIT, None)
            return save_state(*args, **kwargs)  # which raises
    accelerator.wait_for_everyone()
    # Accelerate takes every entry of `checkpoints` for one, so the twin is not in there.
    write(target, beside=Path(os.path.realpath(target)).parent.parent)
    accelerator.wait_for_everyone()
    for old in set(expired) - {target} if accelerator.is_main_process else ():
        with Owned.temporary(old.parent.parent) as dropped:
            dropped.take_in(old)
    return target


def _expired(folder: Path, limit: int | None) -> list[Path]:
    """The folders that Accelerate would delete ahead of a save: those with the lowest numbers."""
    if limit is None or not folder.is_dir():
        return []
    matches = filter(None, map(_AUTOMATIC_NAME.fullmatch, os.listdir(folder)))
    oldest_first = [folder / match[0] for match in sorted(matches, key=lambda m: int(m[1]))]
    return oldest_first[: max(len(oldest_first) + 1 - limit, 0)]
