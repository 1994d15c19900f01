"""What counts as corrupt: NaN, or an infinity that was not there when the run first began.

A framework's fast check finds suspects on the device. They are judged here, on the host.
"""

import base64
import zlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastgood.core.errors import CorruptState
from lastgood.core.incident import BadTensor
from lastgood.report import text
from lastgood.runtime.distributed import Communicator


class ShardRegion(NamedTuple):
    """Where one shard lies in a tensor."""

    whole: tuple[int, ...]
    place: tuple[slice, ...]


class Suspect(NamedTuple):
    """A host copy of a tensor or a part of one. `dtype` is the original's, which NumPy may lack."""

    name: str
    dtype: str
    values: NDArray[Any]
    part: ShardRegion | None = None

    @property
    def where(self) -> ShardRegion:
        return self.part or ShardRegion(self.values.shape, ())


class FiniteChecker:
    """The `ignore` patterns, and the exempt infinities of one run."""

    def __init__(self, ignore: tuple[str, ...]) -> None:
        self._ignore = ignore
        self._begun = False
        self._ignored: dict[str, bool] = {}
        self._signs: dict[str, NDArray[np.int8]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def ignores(self, name: str) -> bool:
        if name not in self._ignored:
            self._ignored[name] = any(fnmatchcase(name, pattern) for pattern in self._ignore)
        return self._ignored[name]

    def exempt(self, name: str, shape: tuple[int, ...]) -> NDArray[np.int8] | None:
        """For a real tensor with exempt elements: the sign of each, and 0 elsewhere."""
        signs = self._signs.get(name)
        return signs[..., 0] if signs is not None and signs.shape == (*shape, 1) else None

    def begin(self, suspects: Iterable[Suspect], team: Communicator | None = None) -> None:
        """Exempts the infinities of a starting state, in every process's part of it."""
        self._begun = True
        own = [(s.name, s.where, signs) for s in suspects if (signs := _signs(s.values)).any()]
        found: dict[str, NDArray[np.int8]] = {}
        for name, part, signs in (
            entry for each in (team or Communicator()).gather(own) for entry in each
        ):
            whole = found.setdefault(name, np.zeros((*part.whole, signs.shape[-1]), np.int8))
            whole[part.place] |= signs
        self._signs |= found

    def require_clean(self, suspects: Iterable[Suspect], what: str) -> None:
        if bad := self.judge(suspects):
            raise CorruptState(
                f"{what} is not finite: {text.tensors(bad)}. Start from finite weights, or name "
                "tensors that hold NaN on purpose in `ignore=`."
            )

    def judge(self, suspects: Iterable[Suspect]) -> tuple[BadTensor, ...]:
        return _summed(self._judge(suspect, [suspect.name]) for suspect in suspects)

    def know(self, tensors: Iterable[tuple[str, tuple[int, ...]]]) -> None:
        """Notes the names and shapes of the live state, for `judge_saved`."""
        self._shapes.update(tensors)

    def judge_saved(self, suspects: Iterable[Suspect]) -> tuple[BadTensor, ...]:
        """Judges a user's own checkpoint, where live tensors stand under other prefixes."""
        found, suspects = [], list(suspects)
        if not self._begun:
            self.begin(suspects)  # saved ahead of the first step, so this is the starting state
        for suspect in suspects:
            aliases = self._aliases(suspect)
            bad = self._judge(suspect, [suspect.name, *aliases])
            # A scheduler's or a callback's scalar, such as a best score, may be infinite.
            if bad and (aliases or bad.shape or bad.nan_count):
                found.append(bad)
        return _summed(found)

    def dump(self) -> dict[str, Any]:
        return {
            name: {
                "shape": list(signs.shape),
                "signs": base64.b64encode(zlib.compress(signs.tobytes())).decode(),
            }
            for name, signs in self._signs.items()
        }

    def load(self, stored: dict[str, Any]) -> None:
        self._signs, self._begun = {}, True
        for name, entry in stored.items():
            raw = zlib.decompress(base64.b64decode(entry["signs"]))
            self._signs[name] = np.frombuffer(raw, np.int8).reshape(entry["shape"])

    def _judge(self, suspect: Suspect, names: list[str]) -> BadTensor | None:
        if any(self.ignores(name) for name in names):
            return None
        signs = _signs(suspect.values)
        new, (whole, place) = signs != 0, suspect.where
        for allowed in (self._signs[name] for name in names if name in self._signs):
            if allowed.shape == (*whole, signs.shape[-1]):
                new &= signs != allowed[place]
        nan = np.isnan(suspect.values)
        counts = int(nan.sum()), int((new.any(-1) & ~nan).sum())
        if not any(counts):
            return None
        return BadTensor(suspect.name, whole, suspect.dtype, *counts)

    def _aliases(self, suspect: Suspect) -> list[str]:
        """The live tensors of that shape whose names share the longest ending with the suspect."""
        alike = [name for name, shape in self._shapes.items() if shape == suspect.where.whole]
        parts = suspect.name.split(".")
        for start in range(len(parts)):
            ending = "." + ".".join(parts[start:])
            if found := [name for name in alike if f".{name}".endswith(ending)]:
                return found
        return []


def _summed(found: Iterable[BadTensor | None]) -> tuple[BadTensor, ...]:
    """Adds up the counts in the parts of each tensor."""
    total: dict[tuple[str, tuple[int, ...]], BadTensor] = {}
    for bad in filter(None, found):
        if known := total.get((bad.name, bad.shape)):
            counts = known.nan_count + bad.nan_count, known.inf_count + bad.inf_count
            bad = BadTensor(bad.name, bad.shape, bad.dtype, *counts)
        total[bad.name, bad.shape] = bad
    return tuple(total.values())


def _signs(values: NDArray[Any]) -> NDArray[np.int8]:
    """1 for +Inf, -1 for -Inf, else 0, with a last axis over the real and imaginary parts."""
    parts = np.stack([values.real, values.imag] if np.iscomplexobj(values) else [values], -1)
    return np.isposinf(parts).astype(np.int8) - np.isneginf(parts).astype(np.int8)
