"""Works out how a batch is made of rows: stacked on an axis, listed one by one, or packed."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lastgood.core.batch import Arrays
from lastgood.diagnosis.provenance import Array

_POSITION = re.compile(r"(?<=\.)\d+(?=\.|$)")
_MOST_FIELDS = 5  # arrays of one shape in a sequence, beyond which they are taken for samples
_MOST_CHANNELS = 3


class SampleOrder(NamedTuple):
    """Stands in for a list of samples: the list of its own items at these positions."""

    positions: tuple[int, ...]


Substitutes = Mapping[str, Array | SampleOrder]


class Packed(NamedTuple):
    """An array that has the rows end to end on `axis`. `owners` gives each entry's row.

    Attributes:
        holds: "owners" for the row of each entry, "offsets" for where each row begins, and "nodes"
            for positions among the entries that `nodes` gives the rows of.
    """

    axis: int
    owners: Array
    holds: str = "values"
    nodes: Array | None = None


@dataclass(frozen=True)
class BatchLayout:
    """Where each row of a batch is. Arrays that are in none of these belong to no row.

    Attributes:
        stacked: The axis on which an array has one entry for each row.
        listed: For each list of samples, the row of each array in it.
    """

    count: int
    stacked: dict[str, int]
    listed: dict[str, dict[str, int]] = field(default_factory=dict)
    packed: dict[str, Packed] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.stacked, *self.packed, *(n for rows in self.listed.values() for n in rows)}

    def row(self, arrays: Arrays, row: int) -> list[Array]:
        """One row's part of each array, but for those that only say where the rows are."""
        parts = [arrays[name].take(row, axis) for name, axis in self.stacked.items()]
        parts += [arrays[n] for rows in self.listed.values() for n in rows if rows[n] == row]
        for name, packed in self.packed.items():
            if packed.holds == "values":
                parts.append(arrays[name].compress(packed.owners == row, packed.axis))
        return parts

    def take(self, arrays: Arrays, order: Sequence[int]) -> Substitutes:
        """What to substitute for a batch that has the rows `order`, which may repeat."""
        taken: dict[str, Array | SampleOrder] = {
            name: arrays[name].take(order, axis) for name, axis in self.stacked.items()
        }
        taken |= dict.fromkeys(self.listed, SampleOrder(tuple(order)))
        return taken | {n: _repacked(arrays[n], p, order) for n, p in self.packed.items()}


def find(arrays: Arrays, constant: Collection[str] = ()) -> BatchLayout:
    """The layout that accounts for most of the arrays. `constant` ones are alike in every batch."""
    varying = {name: values for name, values in arrays.items() if name not in constant}
    stacked = _stacked(varying)
    ranked = [(stacked, 1)]
    ranked += [(listed, 2 * _look_like_samples(listed, arrays)) for listed in _lists(arrays)]
    # Labels may add up to the size of another array by chance, but seldom explain every array.
    shaped = {name for name, values in varying.items() if values.ndim}
    ranked += [(p, 2 * evident) for p, evident in _packings(arrays) if evident or shaped <= p.names]

    def merit(entry: tuple[BatchLayout, int]) -> tuple[int, int, int]:
        layout, preference = entry
        return len(layout.names & varying.keys()), preference, layout.count

    return max(ranked, key=merit)[0]


def _stacked(batch: Arrays) -> BatchLayout:
    """Rows are on the first axis, unless the arrays agree only if some are time-major."""
    shapes = {name: values.shape for name, values in batch.items() if values.ndim}
    leading = Counter(shape[0] for shape in shapes.values())
    shared = [n for n in leading if all(n in shape[:2] for shape in shapes.values())]
    count = max(shared or leading, key=leading.__getitem__, default=0)
    axes = 2 if shared else 1
    return BatchLayout(count, {n: s.index(count) for n, s in shapes.items() if count in s[:axes]})


def _beside(arrays: Arrays, count: int, taken: Collection[str]) -> dict[str, int]:
    return {n: 0 for n, values in arrays.items() if n not in taken and values.shape[:1] == (count,)}


# Lists of samples.


def _lists(arrays: Arrays) -> list[BatchLayout]:
    """A layout for each length that a sequence of like items has."""
    sequences: dict[str, dict[str, int]] = defaultdict(dict)
    kinds: dict[str, dict[int, set[object]]] = defaultdict(lambda: defaultdict(set))
    for name, values in arrays.items():
        for match in _POSITION.finditer(name):
            sequence = name[: match.start() - 1]
            sequences[sequence][name] = int(match[0])
            inner = _POSITION.sub("", name[match.end() :])
            kinds[sequence][int(match[0])].add((inner, values.ndim, values.dtype))
    by_length: dict[int, dict[str, dict[str, int]]] = defaultdict(dict)
    for sequence in sorted(sequences, key=len):
        items = kinds[sequence]
        alike = all(items.get(position) == items.get(0) for position in range(len(items)))
        outer = by_length[len(items)]
        nested = any(sequence.startswith(f"{name}.") for name in outer)
        if alike and not nested and not sequence.endswith(".args"):
            outer[sequence] = sequences[sequence]
    layouts = []
    for count, listed in by_length.items():
        names = [name for rows in listed.values() for name in rows]
        layout = BatchLayout(count, _beside(arrays, count, set(names)), listed)
        # Two arrays by themselves are fields, such as inputs and a table.
        if listed and (count > 2 or len(layout.names) > count or _are_images(names, arrays)):
            layouts.append(layout)
    return layouts


def _look_like_samples(layout: BatchLayout, arrays: Arrays) -> bool:
    """Whether to prefer a list to an axis that all of its arrays happen to have."""
    for rows in layout.listed.values():
        shapes = [arrays[name].shape for name in rows]
        ragged = len({shape[:1] for shape in shapes}) > 1
        records = len(rows) > layout.count
        many = layout.count > _MOST_FIELDS and (records or len(set(shapes)) == 1)
        # A few records of matrices with one length are micro-batches.
        vectors = records and max(map(len, shapes)) < 2
        if layout.count > 2 and (ragged or many or vectors):
            return True
        if _are_images(list(rows), arrays) or (layout.count > 2 and shapes[0][:1] == (1,)):
            return True
    return False


def _are_images(names: list[str], arrays: Arrays) -> bool:
    shapes = {arrays[name].shape for name in names}
    return len(shapes) > 1 and all(len(s) == 3 and s[0] in (1, _MOST_CHANNELS) for s in shapes)


# Rows that are packed end to end, as graphs and unpadded sequences are.


def _packings(arrays: Arrays) -> list[tuple[BatchLayout, bool]]:
    """A layout for each vector that could mark out rows, and whether it evidently does."""
    sizes = {len(values) for values in arrays.values() if values.ndim}
    found = []
    for name, values in arrays.items():
        if values.ndim != 1 or values.dtype.kind not in "iuf" or len(values) < 2:
            continue
        if not ((values >= 0) & (values <= max(sizes)) & (values == np.floor(values))).all():
            continue
        marks = values.astype(np.int64)
        ascending = bool((np.diff(marks) >= 0).all())
        if marks.sum() in sizes - {len(marks)}:
            found.append((_packed(arrays, marks, {}), False))
        if ascending and marks[0] == 0 and marks[-1] in sizes - {len(marks)} and len(marks) > 2:
            found.append((_packed(arrays, np.diff(marks), {}), False))
        if ascending and marks[0] < marks[-1]:
            # Sorted labels look the same, so the rows are counted by another array, or by the name.
            named = bool(re.search(r"\.(\w+_)?batch(_idx)?$", name))
            counts = {n for n in sizes - {len(marks)} if n > marks[-1]}
            counts |= {int(marks[-1]) + 1} if named else set()
            for count in sorted(counts - {1})[:2]:
                own = {name: Packed(0, marks, "owners")}
                found.append((_packed(arrays, np.bincount(marks, minlength=count), own), named))
    return found


def _packed(arrays: Arrays, lengths: Array, known: dict[str, Packed]) -> BatchLayout:
    count = len(lengths)
    nodes = np.repeat(np.arange(count), lengths)
    packed = dict(known)
    owners = {len(nodes): nodes}
    for name, values in arrays.items():
        edges = _edge_owners(values, nodes, count)
        if edges is not None:
            packed[name] = Packed(values.ndim - 1, edges, "nodes", nodes)
            owners.setdefault(len(edges), edges)
    for name, values in arrays.items():
        if name in packed or not values.ndim:
            continue
        for entries in owners.values():
            if values.shape == (count + 1,) and (values == _offsets(entries, count)).all():
                packed[name] = Packed(0, entries, "offsets")
            elif len(values) == len(entries) != count:
                same = values.shape == entries.shape and (values == entries).all()
                packed[name] = Packed(0, entries, "owners" if same else "values")
    return BatchLayout(count, _beside(arrays, count, packed), {}, packed)


def _edge_owners(values: Array, nodes: Array, count: int) -> Array | None:
    """For positions of nodes, in which no edge joins two rows and the rows are in order."""
    ends = values.shape[:-1] == (2,) or (
        values.ndim == 1 and len(values) not in (len(nodes), count, count + 1)
    )
    if not ends or values.dtype.kind not in "iu" or not values.size:
        return None
    if values.min() < 0 or values.max() >= len(nodes):
        return None
    rows = np.atleast_2d(nodes[values])
    return rows[0] if (rows == rows[0]).all() and (np.diff(rows[0]) >= 0).all() else None


def _offsets(owners: Array, count: int) -> Array:
    return np.searchsorted(owners, np.arange(count + 1))


def _repacked(values: Array, packed: Packed, order: Sequence[int]) -> Array:
    count = len(order)
    offsets = _offsets(packed.owners, count)
    owners = np.repeat(np.arange(count), np.diff(offsets)[order])
    if packed.holds == "owners":
        return owners.astype(values.dtype)
    if packed.holds == "offsets":
        return _offsets(owners, count).astype(values.dtype)
    entries = np.concatenate([np.arange(offsets[row], offsets[row + 1]) for row in order])
    taken = values.take(entries, packed.axis)
    if packed.nodes is None:
        return taken
    starts = _offsets(packed.nodes, count)
    lengths = np.diff(starts)[order]
    shifts = np.cumsum(lengths) - lengths - starts[list(order)]
    return (taken + shifts[owners]).astype(values.dtype)
