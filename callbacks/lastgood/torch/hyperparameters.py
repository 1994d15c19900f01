"""The hyper-parameters of optimizers and schedulers, which a resume takes from the checkpoint."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from lastgood.core import settings
from lastgood.core.settings import LR, Settings
from lastgood.report import text
from lastgood.runtime.distributed import Communicator
from lastgood.torch import _compat
from lastgood.torch.state import TrainingState

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # in a parameter group
# What a scheduler has found out, and was not configured with.
_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")


class Hyperparameters:
    """Says what a checkpoint overrides, and resumes with another learning rate if asked to.

    Args:
        advice: Gives the code that resumes with a learning rate.

    Attributes:
        in_force: Those that the run was configured with, before any schedule moved them.
    """

    def __init__(
        self,
        get_state: Callable[[], TrainingState],
        comm: Communicator,
        advice: Callable[[float], str],
    ) -> None:
        self.in_force: Settings = {}
        self._get_state = get_state
        self._comm = comm
        self._advice = advice
        self._given: Settings = {}
        self._has_new_rate = False

    def note_given(self) -> None:
        """Call while the optimizers are as the program has made them."""
        self._given = _read(self._get_state())
        self.in_force = self._given

    def after_resume(self, stored: Mapping[str, Any] | None, lr: float | None) -> None:
        """Call once a checkpoint is loaded. `stored` are its settings, if it has recorded any."""
        loaded = _read(self._get_state())
        self.in_force = {name: (stored or {}).get(name, value) for name, value in loaded.items()}
        # A schedule moves some of them, so only those count that were configured otherwise too.
        replaced = settings.changed(loaded, self._given)
        names = [name for name in settings.changed(self.in_force, self._given) if name in replaced]
        if lr is not None:
            self._set_rate(lr)
            names = [name for name in names if not _is_rate(name)]
        if names:
            rate = self._given.get(LR)
            advice = f" To resume with the new rate, use {self._advice(rate)}." if rate else ""
            self._comm.warn(
                "The checkpoint's hyper-parameters replace the program's: %s.%s",
                text.changes(self.in_force, self._given, names),
                advice if LR in names else "",
            )

    def after_rollback(self, stored: Mapping[str, Any] | None) -> None:
        """Call once a checkpoint is loaded, which may be from before the rate was changed."""
        state = self._get_state()
        old = (stored or (_read(state) if self._has_new_rate else {})).get(LR)
        if old and settings.differ(old, self.in_force.get(LR, old)):
            _scale_rates(state, old, self.in_force[LR])

    def _set_rate(self, lr: float) -> None:
        old = self.in_force.get(LR)
        if not old:
            raise ValueError(
                f"The run's first parameter group has a learning rate of {old}, so there is "
                f"nothing to scale to {lr}. Set the rates in your own code after the resume."
            )
        self._has_new_rate = True
        if settings.differ(old, lr):
            _scale_rates(self._get_state(), old, lr)
            self.in_force = {
                name: lr * (value / old) if _is_rate(name) else value
                for name, value in self.in_force.items()
            }
            self._comm.warn("Resuming with a learning rate of %g in place of %g.", lr, old)


def _read(state: TrainingState) -> Settings:
    found: Settings = {}
    for position, optimizer in enumerate(state.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            place = f" of optimizer {position}, group {index}" if position or index else ""
            options = {key: value for key, value in group.items() if key != "params"}
            options[LR] = options.pop("initial_lr", options.get(LR))
            # A one-cycle schedule is configured by its peak.
            options[LR] = options.pop("max_lr", options[LR])
            found |= _numbers({f"{key}{place}": value for key, value in options.items()})
    for position, scheduler in enumerate(map(_compat.unwrap_scheduler, state.schedulers)):
        place = f" of scheduler {position}" if position else " of the scheduler"
        found |= _numbers(
            {
                f"{key}{place}": value
                for key, value in getattr(scheduler, "__dict__", {}).items()
                if isinstance(value, Real) and not key.startswith("_") and key not in _PROGRESS
            }
        )
    return found


def _numbers(options: Mapping[str, Any]) -> Settings:
    """Those that are numbers or short lists of them, in Python's own types."""
    found: Settings = {}
    for name, value in options.items():
        if isinstance(value, tuple | list) and value and all(map(_is_number, value)):
            found[name] = [float(item) for item in value]
        elif _is_number(value):
            found[name] = value if type(value) in (int, bool) else float(value)
    return found


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point() and not value.is_meta
    return isinstance(value, Real)


def _is_rate(name: str) -> bool:
    return name.partition(" ")[0] in _RATES and "scheduler" not in name


def _scale_rates(state: TrainingState, old: float, new: float) -> None:
    """Every group's rate and its whole schedule change by one factor."""

    def scaled(rate: Any) -> Any:
        return new * (rate / old)

    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            for key in (key for key in _RATES if _is_number(group.get(key))):
                if isinstance(group[key], Tensor):
                    group[key].copy_(scaled(group[key]))
                else:
                    group[key] = scaled(group[key])
    for scheduler in state.schedulers:
        _compat.map_scheduler_rates(scheduler, scaled)
