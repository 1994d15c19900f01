"""How much trouble a run may have before it is rolled back or halted."""

from dataclasses import dataclass
from typing import Literal, Self

from lastgood.core import arguments

SpikeMode = bool | Literal["eager", "warn"]


@dataclass(frozen=True)
class Policy:
    """When a guard escalates: it skips, then rolls back, then halts.

    Args:
        max_skips: Bad steps in a row that are skipped. One more starts a rollback.
        max_skip_rate: The share of the last 100 steps that may be bad before a rollback.
        max_rollbacks: Rollbacks without lasting progress before the run halts.
        lr_factor: What each rollback multiplies the weights' update by.
        spikes: Whether huge but finite steps, and a collapse of the loss, count as trouble. True
            acts on what a probe has shown, and "eager" on less. "warn" reports what True would act
            on, and leaves the run alone.
        snapshot_bytes: The host memory that snapshots may take. Larger ones go to disk. By default
            a quarter of the machine's memory, shared among its training processes.

    Raises:
        TypeError: An argument is not a number of the right kind.
        ValueError: An argument is out of range.

    Example:
        >>> from lastgood import Policy
        >>> Policy(max_skips=2, spikes="warn").max_rollbacks
        3
    """

    max_skips: int = 5
    max_skip_rate: float = 0.3
    max_rollbacks: int = 3
    lr_factor: float = 0.25
    spikes: SpikeMode = True
    snapshot_bytes: int | None = None

    def __post_init__(self) -> None:
        checked = {
            "max_skips": arguments.count("max_skips", self.max_skips),
            "max_skip_rate": arguments.fraction("max_skip_rate", self.max_skip_rate, zero=True),
            "max_rollbacks": arguments.count("max_rollbacks", self.max_rollbacks),
            "lr_factor": arguments.fraction("lr_factor", self.lr_factor, zero=False),
        }
        if self.snapshot_bytes is not None:
            checked["snapshot_bytes"] = arguments.count("snapshot_bytes", self.snapshot_bytes)
        if not isinstance(self.spikes, bool) and self.spikes not in ("eager", "warn"):
            raise ValueError(
                f'`spikes` must be True, False, "eager" or "warn", not {self.spikes!r}.'
            )
        # NumPy scalars from a sweep become plain numbers, which checkpoints can hold.
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def halt(cls) -> Self:
        """No skips and no rollbacks: stop at the first step that gives NaN or Inf.

        Example:
            >>> Policy.halt().max_skips
            0
        """
        return cls(max_skips=0, max_rollbacks=0, spikes=False)
