"""Finds the culprit among the causes behind a bad step, and gives its `Origin`."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from lastgood.core.incident import Origin, Phase
from lastgood.diagnosis.provenance import Cause

_TAKES_MASKS = re.compile("softmax|logsumexp|attention|cross_entropy")


class Trail(NamedTuple):
    """The causes that lead to a bad step.

    Attributes:
        cause: That of the bad loss, gradient or state.
        lost: An earlier NaN that brought `cause` about through a comparison.
    """

    cause: Cause
    phase: Phase
    lost: Cause | None = None

    @property
    def culprit(self) -> Cause:
        chain = (self.lost or self.cause).chain()
        return chain[-1] if _is_mask(chain) else chain[0]

    @property
    def growth(self) -> str | None:
        """How the culprit's results grew in a loop, if they did so until they overflowed."""
        culprit = self.culprit
        if culprit.constant or culprit.parent or 0 in culprit.operands:
            return None
        return culprit.location and describe_growth(culprit.location.history)

    def origin(self, hint: str | None = None) -> Origin:
        links = tuple(map(_link, [*(self.lost.chain() if self.lost else ()), *self.cause.chain()]))
        location = self.culprit.location
        if location is None:
            return Origin("input", hint=hint, chain=links)
        frame = location.frame
        library = location.library
        return Origin(
            self.phase,
            op=location.op,
            file=frame.code.co_filename if frame else None,
            line=frame.line if frame else None,
            source=frame.source if frame else None,
            module=location.module,
            iteration=location.iteration,
            site=location.site,
            hint=hint,
            chain=links,
            blame="memory" if self.culprit.unwritten else None,
            library_file=library.code.co_filename if library else None,
            library_line=library.line if library else None,
            library_source=library.source if library else None,
        )


def describe_growth(sizes: Sequence[float], least: float = 30.0) -> str | None:
    """How `sizes` grew, if they end at their peak after a rise by a factor of `least` or more."""
    if len(sizes) < 2 or not all(map(math.isfinite, sizes)) or sizes[-1] < max(sizes) / 10:
        return None
    start = min(range(len(sizes)), key=lambda i: (sizes[i] or math.inf, -i))
    if not sizes[-1] >= least * sizes[start] > 0:
        return None
    return f"grew from {sizes[start]:.2g} to {sizes[-1]:.2g} over {len(sizes) - start}"


def _is_mask(chain: list[Cause]) -> bool:
    """An infinity that is there on purpose is not at fault, but what turns it into NaN is."""
    first = chain[0]
    last = chain[-1].location
    if len(chain) == 1 or last is None:
        return False
    if first.constant and first.location:
        # No mask is written in a backward pass, or by arithmetic with +Inf.
        arithmetic = first.value > 0 and first.location.primitive in ("add", "sub", "mul", "div")
        return not (arithmetic or first.location.derivative)
    if first.empty and first.location:
        # A softmax takes the maximum of its masked scores only to subtract it from them.
        shifts = last.primitive == "sub" and chain[-1].operands[:2] == (-math.inf, -math.inf)
        return shifts or first.location.call == last.call
    is_still_low = first.value == -math.inf and math.inf not in chain[-1].operands
    return is_still_low and not last.derivative and bool(_TAKES_MASKS.search(last.op))


def _link(cause: Cause) -> str:
    value = "NaN" if cause.nan else "-Inf" if cause.value < 0 else "Inf"
    location = cause.location
    if location is None:
        return f"{value} in the {'data' if cause.captured else 'batch'}, in {cause.input}"
    how = "from a constant in" if cause.constant else "by"
    text = f"{value} {how} {'backward of ' * location.derivative}{location.op}"
    if cause.operands and not (cause.constant or cause.empty):
        text += " on " + " and ".join(f"{operand:.3g}" for operand in cause.operands[:3])
    return text + location.place.removeprefix(location.op)
