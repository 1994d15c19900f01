"""What counts as corrupt: NaN, or an infinity that the run is not known to keep on purpose.

A framework's fast check finds suspects on the device. They are judged here, on the host.
"""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastgood.core.incident import BadTensor

# 1 for +Inf, -1 for -Inf, else 0, with a last axis over the real and imaginary parts.
Signs = NDArray[np.int8]


class ShardRegion(NamedTuple):
    """Where one shard lies in a tensor."""

    global_shape: tuple[int, ...]
    slices: tuple[slice, ...]


class Suspect(NamedTuple):
    """A host copy of a tensor or of a shard. `dtype` is the original's, which NumPy may lack."""

    name: str
    dtype: str
    values: NDArray[Any]
    shard: ShardRegion | None = None

    @property
    def region(self) -> ShardRegion:
        return self.shard or ShardRegion(self.values.shape, ())

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.values).any())


class FiniteChecker:
    """Judges suspects by one run's `ignore` patterns and allowed infinities.

    Attributes:
        allowed_infinities: By tensor name. None until the starting state has been seen.
    """

    def __init__(self, ignore: tuple[str, ...] = ()) -> None:
        self.allowed_infinities: dict[str, Signs] | None = None
        self._ignore = ignore
        self._ignored: dict[str, bool] = {}
        self._live_shapes: dict[str, tuple[int, ...]] = {}

    def ignores(self, name: str) -> bool:
        if name not in self._ignored:
            self._ignored[name] = any(fnmatchcase(name, pattern) for pattern in self._ignore)
        return self._ignored[name]

    def allowed_signs(self, name: str, shape: tuple[int, ...]) -> NDArray[np.int8] | None:
        """For a real tensor that may hold infinities: the sign of each, and 0 elsewhere."""
        signs = (self.allowed_infinities or {}).get(name)
        return signs[..., 0] if signs is not None and signs.shape == (*shape, 1) else None

    def allow_infinities(
        self,
        suspects: Iterable[Suspect],
        all_gather: Callable[[Any], Sequence[Any]] = lambda own: [own],
    ) -> None:
        """Allows these infinities, in every process's shards, beside those of the same shape."""
        each = ((suspect.name, suspect.region, _signs(suspect.values)) for suspect in suspects)
        own = [(name, region, signs) for name, region, signs in each if signs.any()]
        earlier = self.allowed_infinities or {}
        found: dict[str, Signs] = {}
        for of_one_rank in all_gather(own):
            for name, region, signs in of_one_rank:
                shape = (*region.global_shape, signs.shape[-1])
                if name not in found:
                    fits = name in earlier and earlier[name].shape == shape
                    found[name] = earlier[name].copy() if fits else np.zeros(shape, np.int8)
                np.copyto(found[name][(*region.slices, ...)], signs, where=signs != 0)
        self.allowed_infinities = earlier | found

    def is_resized_mask(self, suspect: Suspect) -> bool:
        """Whether it has been allowed infinities of the same signs, at another shape."""
        allowed = (self.allowed_infinities or {}).get(suspect.name)
        if allowed is None or allowed.shape[:-1] == suspect.region.global_shape:
            return False
        signs = _signs(suspect.values)
        is_known = ((signs != sign).all() or (allowed == sign).any() for sign in (1, -1))
        return not suspect.has_nan and all(is_known)

    def looks_deliberate(self, suspect: Suspect) -> bool:
        """For a tensor that is not trained, where nothing shows how its infinities were made.

        They are taken for deliberate in an additive mask, and in a tensor that is new or has a new
        shape. An overflow comes in a running value, which has been there before.
        """
        shape = suspect.region.global_shape
        is_new = bool(self._live_shapes) and self._live_shapes.get(suspect.name) != shape
        is_known = is_new or is_additive_mask(suspect.values) or self.is_resized_mask(suspect)
        return is_known and not suspect.has_nan

    def find_bad(self, suspects: Iterable[Suspect]) -> tuple[BadTensor, ...]:
        return _sum_shards(self._judge(suspect, [suspect.name]) for suspect in suspects)

    def note_live_shapes(self, shapes: Iterable[tuple[str, tuple[int, ...]]]) -> None:
        """Takes the names and shapes of the live state, for `find_bad_in_save`."""
        self._live_shapes.update(shapes)

    def find_bad_in_save(self, suspects: Iterable[Suspect]) -> tuple[BadTensor, ...]:
        """Judges a user's own checkpoint, where live tensors stand under other prefixes."""
        suspects = list(suspects)
        if self.allowed_infinities is None:
            # It is saved ahead of the first step, so this is the starting state.
            self.allow_infinities(suspects)
        found = []
        for suspect in suspects:
            aliases = self._aliases(suspect)
            bad = self._judge(suspect, [suspect.name, *aliases])
            # A scheduler's or a callback's scalar, such as a best score, may be infinite.
            if bad and (aliases or bad.shape or bad.nan_count):
                found.append(bad)
        return _sum_shards(found)

    def _judge(self, suspect: Suspect, names: list[str]) -> BadTensor | None:
        if any(self.ignores(name) for name in names):
            return None
        signs = _signs(suspect.values)
        region = suspect.region
        new_infinities = signs != 0
        for allowed in map((self.allowed_infinities or {}).get, names):
            if allowed is not None and allowed.shape == (*region.global_shape, signs.shape[-1]):
                new_infinities &= signs != allowed[region.slices]
        nan = np.isnan(suspect.values)
        nan_count = int(nan.sum())
        inf_count = int((new_infinities.any(-1) & ~nan).sum())
        if not (nan_count or inf_count):
            return None
        return BadTensor(suspect.name, region.global_shape, suspect.dtype, nan_count, inf_count)

    def _aliases(self, suspect: Suspect) -> list[str]:
        """The live tensors of that shape whose names share the longest ending with the suspect."""
        shape = suspect.region.global_shape
        alike = [name for name, live_shape in self._live_shapes.items() if live_shape == shape]
        parts = suspect.name.split(".")
        for start in range(len(parts)):
            ending = "." + ".".join(parts[start:])
            found = [name for name in alike if f".{name}".endswith(ending)]
            if found:
                return found
        return []


def is_partly_masked(values: NDArray[Any]) -> bool:
    """Whether some are finite, and all others are -Inf."""
    finite = np.isfinite(values)
    return bool(finite.any() and (finite | (values == -np.inf)).all())


def is_additive_mask(values: NDArray[Any]) -> bool:
    """Whether it holds zeros and minus infinity, and nothing else."""
    zeros = values == 0
    return bool(zeros.any() and (zeros | (values == -np.inf)).all())


def merge_ranks(each: Sequence[tuple[BadTensor, ...]]) -> tuple[BadTensor, ...]:
    """Each bad tensor once, as the first rank that found it bad saw it. The loss comes first."""
    found: dict[str, BadTensor] = {}
    for tensors in each:
        for tensor in tensors:
            found.setdefault(tensor.name, tensor)
    return tuple(sorted(found.values(), key=lambda tensor: tensor.name != "loss"))


def _sum_shards(found: Iterable[BadTensor | None]) -> tuple[BadTensor, ...]:
    """Adds up the counts in the shards of each tensor."""
    total: dict[tuple[str, tuple[int, ...]], BadTensor] = {}
    for bad in filter(None, found):
        known = total.get((bad.name, bad.shape))
        if known:
            nan_count = known.nan_count + bad.nan_count
            inf_count = known.inf_count + bad.inf_count
            bad = BadTensor(bad.name, bad.shape, bad.dtype, nan_count, inf_count)
        total[bad.name, bad.shape] = bad
    return tuple(total.values())


def _signs(values: NDArray[Any]) -> Signs:
    parts = np.stack([values.real, values.imag] if np.iscomplexobj(values) else [values], -1)
    return np.isposinf(parts).astype(np.int8) - np.isneginf(parts).astype(np.int8)
