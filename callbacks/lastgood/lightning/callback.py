"""The public callback. It passes Lightning's hooks on to a `GuardedFit`."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lastgood.core import arguments, settings
from lastgood.core.extras import missing_extra, warn_if_too_old
from lastgood.core.incident import Incident
from lastgood.core.options import validate_options
from lastgood.core.policy import Policy
from lastgood.lightning import default_folder, setups
from lastgood.lightning.fit_loop import GuardedFit
from lastgood.storage import runs
from lastgood.storage.folder import Folder
from lastgood.storage.schema import LIGHTNING_STATE_KEY


def _installed_callbacks() -> tuple[type, ...]:
    found = []
    errors = []
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(namespace).Callback)
        except ImportError as error:
            errors.append(error)
        else:
            warn_if_too_old(namespace.partition(".")[0])
    if not found:
        raise missing_extra("lightning", errors[0]) from errors[0]
    return tuple(dict.fromkeys(found))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as AnyCallback
    from lightning.pytorch import LightningModule, Trainer
else:

    class AnyCallback(*_installed_callbacks()):
        """A Trainer takes only instances of its own namespace's `Callback`."""


def _passed_on(method: Callable[..., None]) -> Any:
    """A hook that calls this method of the `GuardedFit`, once there is one."""

    def hook(
        self: "LastGood", trainer: "Trainer", pl_module: object, *args: Any, **kwargs: Any
    ) -> None:
        if self._fit:
            method(self._fit, *args, **kwargs)

    return hook


class LastGood(AnyCallback):
    """Checks every step of a Trainer's run, keeps its last finite state, and gates its saves.

    Args:
        dirpath: The folder for checkpoints and the incident journal. By default `lastgood` in the
            Trainer's `default_root_dir`, or a folder in there for each further logger version.
        policy: When to skip, roll back and halt: a `Policy`, or a mapping of its arguments.
        diagnose: Whether an incident may be traced to its origin.
        ignore: `fnmatch` patterns for tensors that may hold NaN or Inf.
        every_n_train_steps: Attempts between checkpoints. None: timed to cost under about 1% of
            the run. 0: no periodic ones.
        keep: How many checkpoints stay, besides the newest confirmed one.
        on_incident: Called with each `Incident` once it is journaled.
        low_memory: Keep no second copy of the state on the device, at a cost when a step fails.
        late: Under a fused optimizer, leave the veto to the device and read it at the next step.
        resume: Resume from the newest checkpoint in `dirpath`, if `fit` is given no `ckpt_path`.
        resume_lr: A new base learning rate for the first parameter group of a resumed run. The
            other groups and the schedule are scaled with it.

    Raises:
        TypeError, ValueError: An argument is wrong. The message names it.
        FolderInUse: From `fit`: another live run holds `dirpath`.
        OSError, ValueError: From `fit`: a trial in its first step shows that the run could not be
            resumed, or its last save has failed.
        TrainingHalted: From `fit`: the run was halted.

    Example:
        >>> import torch
        >>> from lightning.pytorch import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lastgood.lightning import LastGood
        >>> guard = LastGood("runs/a", resume=True)
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[guard], max_epochs=1, **quiet)
        >>> data = torch.utils.data.DataLoader([torch.ones(32), torch.full((32,), torch.nan)])
        >>> trainer.fit(BoringModel(), data)
        >>> guard.last_incident.action
        'skip'
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        policy: Policy | Mapping[str, Any] | None = None,
        diagnose: bool = True,
        ignore: Sequence[str] = (),
        every_n_train_steps: int | None = None,
        keep: int = 3,
        on_incident: Callable[[Incident], Any] | None = None,
        low_memory: bool = False,
        late: bool = False,
        resume: bool = False,
        resume_lr: float | None = None,
    ) -> None:
        self._options = validate_options(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident, low_memory, late
        )
        self._root = None if dirpath is None else runs.locate(dirpath)
        self._resume = arguments.flag("resume", resume)
        self._resume_lr = settings.check_rate("resume_lr", resume_lr)
        self._fit: GuardedFit | None = None

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._fit.guard.step if self._fit else 0

    @property
    def last_incident(self) -> Incident | None:
        """The last attempt's incident, from `on_train_batch_end` on. None if it was healthy."""
        return self._fit.guard.last_incident if self._fit else None

    @property
    def state_key(self) -> str:
        return LIGHTNING_STATE_KEY

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage != "fit":
            return
        if self._fit:
            self._fit.close()
        if self._fit and self._fit.trainer is trainer and self._fit.module is pl_module:
            self._fit.open()
        elif getattr(trainer, "fast_dev_run", False):
            # A dry run writes nothing, or it would become the folder's newest run.
            self._open(trainer, None)
        elif self._root:
            self._open(trainer, self._root)
        else:
            open_in = partial(self._open, trainer)
            default_folder.open_fit(trainer, open_in, self._resume, self._resume_lr is not None)

    def state_dict(self) -> dict[str, Any]:
        return self._fit.callback_state() if self._fit else {}

    on_fit_start = _passed_on(GuardedFit.on_fit_start)
    on_train_start = _passed_on(GuardedFit.on_train_start)
    on_train_batch_start = _passed_on(GuardedFit.on_train_batch_start)
    on_before_backward = _passed_on(GuardedFit.on_before_backward)
    on_validation_start = _passed_on(GuardedFit.on_validation_start)
    on_validation_end = _passed_on(GuardedFit.on_validation_end)
    on_train_epoch_end = _passed_on(GuardedFit.on_train_epoch_end)
    on_train_end = _passed_on(GuardedFit.on_train_end)
    on_exception = _passed_on(GuardedFit.on_exception)
    on_save_checkpoint = _passed_on(GuardedFit.on_save_checkpoint)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if self._fit and stage == "fit":
            self._fit.teardown()

    def _open(self, trainer: "Trainer", root: Folder | None) -> None:
        setups.require_supported(trainer, root)
        self._fit = GuardedFit(root, self._options, trainer, self, self._resume, self._resume_lr)
        self._fit.open()
