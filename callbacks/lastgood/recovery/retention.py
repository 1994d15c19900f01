"""Which checkpoints stay."""

from collections.abc import Sequence
from typing import NamedTuple

from lastgood.recovery.snapshots import CONFIRM


class Ancestor(NamedTuple):
    """A checkpoint that the live state descends from."""

    number: int
    progress: int
    confirmed: bool = False


def confirm(lineage: Sequence[Ancestor], calm: int) -> list[Ancestor]:
    """`calm` is the progress up to which the loss gave no cause for doubt."""
    return [a._replace(confirmed=a.confirmed or calm - a.progress >= CONFIRM) for a in lineage]


def survivors(numbers: Sequence[int], lineage: Sequence[Ancestor], keep: int) -> set[int]:
    """At most `keep + 1` of `numbers`, which come newest first.

    Frequent saves would rotate every checkpoint away before it could be confirmed, so the one
    that is next in line for that also goes ahead of newer ones.
    """
    present = [a for a in lineage if a.number in numbers]
    confirmed = [a for a in present if a.confirmed][-1:]
    candidate = [a for a in present if all(a.progress > c.progress for c in confirmed)][:1]
    wanted = [*numbers[:1], *(a.number for a in confirmed + candidate), *numbers[1:keep]]
    return set(list(dict.fromkeys(wanted))[: keep + 1])
