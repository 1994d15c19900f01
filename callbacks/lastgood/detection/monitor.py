"""Follows the loss and the weights of healthy steps, and reports a divergence that stays finite."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

from lastgood.core.policy import SpikeMode
from lastgood.core.stats import LOSS, StepStats, WeightNorm, mean_norm
from lastgood.detection.collapse import CollapseDetector
from lastgood.detection.spikes import BLOCK, Spike, SpikeDetector

# Factors by which the weights have grown.
_GROWING = 1.1
_GROWN = 1.5

_ODD = 10  # times its usual level, for a loss
_REMEMBERED_BLOCKS = 30


@dataclass
class DivergenceMonitor:
    """Feeds the spike and collapse detectors. A rollback rewinds it with the weights.

    Attributes:
        mode: The policy's `spikes`. While that is off, the monitor finds no fault but still learns,
            for a resume that turns it on.
        from_zero: The matrices that began at zero, and so must swell.
        recent_norms: The weights' norms at the latest ends of blocks, each with its step.
        size: Their mean at the last of those, alike on all ranks. 0 until there is one.
    """

    mode: SpikeMode
    spikes: SpikeDetector = field(default_factory=SpikeDetector)
    collapse: CollapseDetector = field(default_factory=CollapseDetector)
    block_losses: list[float] = field(default_factory=list)
    block_steps: int = 0
    from_zero: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        eager = self.mode == "eager"
        self.spikes = replace(self.spikes, eager=eager)  # made anew, as its limits depend on that
        self.collapse.eager = eager
        self.recent_norms = deque[tuple[int, Sequence[WeightNorm]]](maxlen=_REMEMBERED_BLOCKS)
        self.size = 0.0

    def copy(self) -> Self:
        """One that has learnt the same, but has no `recent_norms` or `size` yet."""
        return deepcopy(replace(self))

    @property
    def doubtful_steps(self) -> int:
        """The latest healthy steps, over which the loss has been worse than it was.

        A little worse is noise, unless the weights are growing too.
        """
        collapse = self.collapse
        if not (self.mode and collapse.doubtful_blocks):
            return 0
        growing = collapse.growth(collapse.weight_norms[-1]) > _GROWING
        return collapse.doubtful_blocks * BLOCK if growing or collapse.bad_blocks else 0

    @property
    def is_diverging(self) -> bool:
        """Whether the loss has given back most of its gain, while the weights were growing."""
        collapse = self.collapse
        return bool(collapse.bad_blocks and self.mode and collapse.growth(self.size) > _GROWING)

    def has_swollen(self, norms: Sequence[WeightNorm]) -> bool:
        """Whether the weights have jumped in size since the last block, from a steady one."""
        collapse = self.collapse
        is_known = bool(self.mode and self.size) and len(collapse.weight_norms) > 1
        was_steady = is_known and collapse.growth(self.size, blocks=2) < _GROWN
        return was_steady and self.size_of(norms) > _GROWN * self.size

    @property
    def steps_until_limits(self) -> int | None:
        """The healthy steps until there are spike limits, if there are none yet."""
        waiting = self.mode and not self.collapse.weight_norms
        return BLOCK - self.block_steps if waiting else None

    @property
    def wants_weight_norms(self) -> bool:
        """Whether the next healthy step ends a block."""
        return self.block_steps == BLOCK - 1

    @property
    def spike_limits(self) -> Mapping[str, float]:
        return self.spikes.limits if self.mode else {}

    @property
    def collapsed(self) -> bool:
        return bool(self.mode and self.collapse.evidence)

    @property
    def loss_has_fallen(self) -> bool:
        """Whether it has been far below its start."""
        return self.collapse.has_learnt

    @property
    def is_poor(self) -> bool:
        """Whether the loss has not halved, or is well above its lowest level."""
        collapse = self.collapse
        level = collapse.levels[-1] if collapse.levels else -math.inf
        best = collapse.best_level
        return level > min(
            collapse.start_level - abs(collapse.start_level) / 2, best + 0.3 * abs(best)
        )

    @property
    def loss_is_far_above_start(self) -> bool:
        collapse = self.collapse
        gain = collapse.start_level - collapse.best_level
        return collapse.levels[-1] > collapse.start_level + gain / 2

    @property
    def suspicion(self) -> str | None:
        """What on the curve looks like a collapse that is not yet settled."""
        return self.collapse.suspicion if self.mode and not self.collapse.evidence else None

    @property
    def usual_loss(self) -> float:
        return self.spikes.usual.get(LOSS, 0.0)

    def note_first_norms(self, norms: Sequence[WeightNorm]) -> None:
        self.from_zero = frozenset(n.name for n in norms if n.ndim > 1 and n.value == 0)

    def size_of(self, norms: Sequence[WeightNorm]) -> float:
        """The `mean_norm` of the weights whose growth is evidence."""
        return mean_norm([norm for norm in norms if norm.name not in self.from_zero])

    def is_odd(self, stats: StepStats) -> bool:
        """Whether a step's loss is far above any that the run has held."""
        return stats.get(LOSS, 0.0) > _ODD * self.usual_loss > 0

    def confirm_collapse(self, evidence: str) -> None:
        self.collapse.evidence = evidence

    def take_as_normal(self) -> None:
        """Forgets how good the loss has been."""
        self.collapse = CollapseDetector(self.collapse.eager)

    def add_step(self, stats: StepStats) -> None:
        """Takes a healthy step. If `wants_weight_norms` was set, `end_block` must follow."""
        self.spikes.add_step(stats)
        if LOSS in stats:
            self.block_losses.append(stats[LOSS])
        self.block_steps += 1

    def end_block(
        self, step: int, norms: Sequence[WeightNorm], agreed_norm: float | None, wary: bool
    ) -> None:
        """Takes the weights' norms. `agreed_norm` is their mean over several processes."""
        self.recent_norms.append((step, norms))
        self.size = agreed_norm or self.size_of(norms)
        self.collapse.add_block(self.block_losses, self.size, wary)
        self.block_losses = []
        self.block_steps = 0

    def take_warning(self) -> str | None:
        """What looks like a divergence, in a run that shows no loss by which to be sure."""
        growth = self.collapse.take_sudden_growth()
        if not (growth and self.mode):
            return None
        return (
            f"the weights were steady, and have suddenly grown {growth:.3g}-fold. The run may be "
            "diverging, but without its loss that cannot be shown, so it is not rolled back"
        )

    def could_be_new_data(self, spike: Spike, norms: Sequence[WeightNorm]) -> bool:
        """Whether the spike is within reason, and the weights are much as they were."""
        return not spike.absurd and self.collapse.growth(self.size_of(norms)) < _GROWN
