"""Turns the cause behind a bad step into an `Origin`."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from lastgood.core.incident import Origin, Phase
from lastgood.diagnosis import hints
from lastgood.diagnosis.provenance import Cause

_TAKES_MASKS = re.compile("softmax|logsumexp|attention|cross_entropy")


def from_cause(cause: Cause, phase: Phase) -> Origin:
    chain = cause.chain()
    culprit = chain[-1] if _is_mask(chain) else chain[0]
    links = tuple(map(_link, chain))
    location = culprit.location
    if location is None:
        return Origin("input", hint=hints.for_input(culprit.input or "", culprit.nan), chain=links)
    grown = None if culprit.constant or culprit.parent else growth(location.history)
    what = "Gradients" if location.derivative else "Values"
    evidence = hints.Evidence(
        phase,
        location.op,
        location.primitive,
        culprit.dtype,
        culprit.nan,
        culprit.operands or ((culprit.parent.value,) if culprit.parent else ()),
        culprit.largest,
        culprit.count,
        location.derivative,
        culprit.constant,
        None if not grown or 0 in culprit.operands else f"{what} here {grown} iterations",
    )
    frame = location.frame
    return Origin(
        phase,
        op=location.op,
        file=frame.code.co_filename if frame else None,
        line=frame.line if frame else None,
        source=frame.source if frame else None,
        module=location.module,
        iteration=location.iteration,
        site=location.site,
        hint=hints.for_operation(evidence),
        chain=links,
    )


def with_growth(found: Origin, grown: str | None) -> Origin:
    """In a run that has diverged, the operation that overflowed first is beside the point."""
    diverged = grown is not None and found.blame == "state"
    return replace(found, growth=grown, hint=hints.DIVERGED if diverged else found.hint)


def growth(sizes: Sequence[float], least: float = 30.0) -> str | None:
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
    return first.value == -math.inf and not last.derivative and bool(_TAKES_MASKS.search(last.op))


def _link(cause: Cause) -> str:
    value = "NaN" if cause.nan else "-Inf" if cause.value < 0 else "Inf"
    location = cause.location
    if location is None:
        return f"{value} in the batch, in {cause.input}"
    how = "from a constant in" if cause.constant else "by"
    text = f"{value} {how} {'backward of ' * location.derivative}{location.op}"
    if cause.operands and not cause.constant:
        text += " on " + " and ".join(f"{operand:.3g}" for operand in cause.operands[:3])
    if location.frame:
        text += f" ({os.path.basename(location.frame.code.co_filename)}:{location.frame.line})"
    return text
