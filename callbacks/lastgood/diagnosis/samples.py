"""Turns the rows of a batch into the data set's own indices."""

from collections.abc import Sequence

from lastgood.core.batch import Draw
from lastgood.diagnosis.provenance import Array
from lastgood.diagnosis.rows import Rows

_CLEARLY_BETTER = 0.1  # the share of equal values by which a sample must beat the one in its place


def of_rows(draw: Draw | None, batch: Rows, rows: Sequence[int]) -> tuple[int, ...] | None:
    """The index that each of `rows` was loaded from. None if the loader does not tell."""
    if draw is None or not rows:
        return None
    if draw.is_one_item:
        return draw.indices
    if len(draw.indices) != batch.count:
        return None
    # A collate function may sort its samples.
    alone = draw.load_each()
    if alone is None:
        return tuple(draw.indices[row] for row in rows)
    samples = [list(arrays.values()) for arrays in alone]
    return tuple(draw.indices[_position(batch.parts(row), row, samples)] for row in rows)


def _position(parts: list[Array], row: int, samples: list[list[Array]]) -> int:
    scores = [_likeness(parts, sample) for sample in samples]
    best = max(range(len(scores)), key=scores.__getitem__)
    return best if scores[best] > scores[row] + _CLEARLY_BETTER else row


def _likeness(parts: list[Array], sample: list[Array]) -> float:
    """The share of a row's values that a sample has too, leaving padding aside."""
    equal = total = 0
    for part in parts:
        counts = [_compare(part, values) for values in sample if values.dtype == part.dtype]
        best = max(counts, key=lambda count: (count[0], count[1]), default=(0, 0))
        equal += best[0]
        total += best[1]
    return equal / max(total, 1)


def _compare(part: Array, values: Array) -> tuple[int, int]:
    """How many values agree, with padding at the end or at the start, and how many there are."""
    if values.ndim == part.ndim + 1 and 1 in values.shape[:2]:
        values = values.squeeze(values.shape.index(1))
    if values.ndim != part.ndim:
        return 0, 0
    sizes = list(map(min, part.shape, values.shape))
    counts = []
    for region in ([slice(0, n) for n in sizes], [slice(-n, None if n else 0) for n in sizes]):
        left = part[tuple(region)]
        right = values[tuple(region)]
        counts.append(int(((left == right) | ((left != left) & (right != right))).sum()))
    return max(counts), values.size
