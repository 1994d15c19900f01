"""Labels each NaN and Inf in a replayed step with the place where it was made.

Labels are per element, since a mask or a `where` leaves harmless bad values beside harmful ones.
No operation needs a rule of its own: to learn which results a cause reaches, the operation is run
again on harmless operands, with NaN in just that cause's elements.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastgood.diagnosis.frames import Frame

HARMLESS = 0.5  # inside the domain of nearly every function
_LARGEST_PROBE = 2**26  # elements; a larger operation is taken to pass its bad operands on
# Reductions that give an infinity where they have nothing to choose from.
_GROUPED_EXTREME = re.compile(r"scatter.(reduce|max|min)|(index|segment)_reduce|window_(max|min)")
_EXTREME = re.compile(r"(?<![a-z])a?(max|min)(?![a-z])|logsumexp")

Array = NDArray[Any]
Labels = Array | int  # a cause's number for each element, or one for all that are bad
Probe = Callable[[list[Array]], Sequence[Array]]


class CallSite(NamedTuple):
    """A call in the step, with all of its primitives. It is the same in each replay."""

    frame: Frame | None
    library: Frame | None
    module: str | None


class OpLocation(NamedTuple):
    """An operation in the step. For a derivative, all but `primitive` describe the forward one.

    Attributes:
        frame: The user's innermost frame.
        function: What that frame calls, where the source would not say it as well.
        forward: For a derivative, the primitive that it is the derivative of, if that is known.
        history: The greatest magnitudes that this location gave earlier in the step.
        library: The innermost frame of a library that `frame` calls, other than a framework.
        key: The same each time that a Python loop passes through it.
    """

    primitive: str
    frame: Frame | None = None
    function: str | None = None
    forward: str | None = None
    derivative: bool = False
    module: str | None = None
    iteration: int | None = None
    site: str | None = None
    history: tuple[float, ...] = ()
    library: Frame | None = None
    key: Any = None

    @property
    def call(self) -> CallSite:
        return CallSite(self.frame, self.library, self.module)

    @property
    def op(self) -> str:
        function = self.function or (self.frame and self.frame.callee)
        primitive = self.forward or self.primitive
        same = not function or function.lower().strip("_") == primitive.lower()
        return primitive if same else f"{function} ({primitive})"

    @property
    def name(self) -> str:
        """The function that the user knows it by."""
        return self.op.split()[0]

    def named(self, *words: str) -> bool:
        return bool(re.search(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", self.op.lower()))

    @property
    def source(self) -> str:
        """The text of its line, in the library if it is in one."""
        frame = self.library or self.frame
        return (frame and frame.source) or ""

    @property
    def place(self) -> str:
        """The operation, with its file and line."""
        frame = self.library or self.frame
        line = f" ({os.path.basename(frame.code.co_filename)}:{frame.line})" if frame else ""
        return self.op + line


@dataclass(eq=False)
class Cause:
    """Bad values of one kind that one operation made, or that one input held.

    Attributes:
        parent: For NaN that was made from an infinity, that infinity's cause.
        captured: Its input is data that the step closes over, and no part of the batch.
        constant: It was written on purpose, as a mask is.
        unwritten: It is what a replay has put into memory that the operation only allocates.
        backward: It has passed through a backward operation.
        empty: It is the infinity that a maximum or a minimum starts from, with nothing to beat it.
        operands: The operands' values at a bad element, where it works element by element.
        largest: The greatest finite magnitude among the operands.
        count: The size of the first operand.
        expected: The step tests for it, as for a missing label.
        earlier: For the cause of a failure, the other NaNs that the step had met by then.
    """

    location: OpLocation | None
    value: float
    dtype: str
    parent: "Cause | None" = None
    input: str | None = None
    captured: bool = False
    constant: bool = False
    unwritten: bool = False
    operands: tuple[float, ...] = ()
    largest: float = 0.0
    count: int = 1
    backward: bool = False
    empty: bool = False
    expected: bool = False
    earlier: tuple["Cause", ...] = ()

    @property
    def nan(self) -> bool:
        return self.value != self.value

    def chain(self) -> list["Cause"]:
        return [*(self.parent.chain() if self.parent else ()), self]


class Operation(NamedTuple):
    """An operation that gave a bad result. Only floating-point operands and results are listed.

    Attributes:
        labels: For each operand. None if it is finite, or has not been seen before.
        scalars: Its Python numbers.
        probe: Runs it again with NaN where each mask is set, and says which results are NaN.
    """

    location: OpLocation
    operands: Sequence[Array]
    labels: Sequence[Labels | None]
    scalars: Sequence[float]
    results: Sequence[Array]
    dtypes: Sequence[str]
    probe: Probe


class Provenance:
    """The causes of one replay's bad values. A label is an index into them."""

    def __init__(self) -> None:
        self._causes: list[Cause] = []

    def label_input(self, name: str, values: Array, captured: bool = False) -> Labels | None:
        return self._fresh(values, None, str(values.dtype), input=name, captured=captured)

    def label_unwritten(self, location: OpLocation, dtype: str) -> Labels:
        return self._add(Cause(location, math.nan, dtype, unwritten=True))

    def label_results(self, operation: Operation) -> list[Labels | None]:
        """The labels of the operation's results."""
        location = operation.location
        operands = operation.operands
        # A bad operand with no label comes from outside the step: a stored mask, or a literal.
        labels = [
            self._fresh(values, location, str(values.dtype), constant=True)
            if known is None
            else known
            for values, known in zip(operands, operation.labels, strict=True)
        ]
        bad = [~np.isfinite(values) for values in operands]
        present = {
            n for known, mask in zip(labels, bad, strict=True) for n in _numbers(known, mask)
        }
        found = [np.full(result.shape, -1, np.int32) for result in operation.results]
        waiting = [~np.isfinite(result) for result in operation.results]

        for number in sorted(present, key=self._rank):
            cause = self._causes[number]
            masks = [mask & (known == number) for known, mask in zip(labels, bad, strict=True)]
            reach = _reach(operation, masks)
            for i, result in enumerate(operation.results):
                taken = waiting[i] & reach[i]
                if cause.nan:
                    taken &= np.isnan(result)
                found[i][taken] = number
                waiting[i] = waiting[i] & ~taken
                cause.backward |= location.derivative and bool(taken.any())
                turned = taken & np.isnan(result)
                if not cause.nan and turned.any():
                    found[i][turned] = self._made(operation, i, turned, cause)
                if not cause.nan and cause.constant and _is_extreme(operation, result):
                    left = taken & ~turned
                    if left.any():
                        found[i][left] = self._made(operation, i, left, None)

        for i, result in enumerate(operation.results):
            for kind in (np.isnan(result), np.isinf(result)):
                made = waiting[i] & kind
                if made.any():
                    found[i][made] = self._made(operation, i, made, None)
        return [_compact(labels) for labels in found]

    def find_cause(self, sinks: Sequence[tuple[Array, Labels | None]]) -> Cause | None:
        """The first real cause among the bad elements of the loss, the gradients or the state."""
        numbers = {n for values, labels in sinks for n in _numbers(labels, ~np.isfinite(values))}
        causes = [self._causes[number] for number in sorted(numbers)]
        cause = next((c for c in causes if not c.constant), causes[0] if causes else None)
        if cause:
            cause.earlier = self._earlier_nans(cause)
        return cause

    def note_test(self, values: Array, labels: Labels | None) -> None:
        """Call when the step asks which of `values` are NaN."""
        for number in _numbers(labels, np.isnan(values)):
            self._causes[number].expected = True

    def _earlier_nans(self, cause: Cause) -> tuple[Cause, ...]:
        """One for each call or input. A NaN that marks a missing value is no accident."""
        root = cause.chain()[0]
        # A constant may have been written long before it was chosen.
        end = None if root.constant else self._causes.index(cause)
        own = {link.location.call for link in cause.chain() if link.location}
        found: dict[object, Cause] = {}
        for other in self._causes[:end]:
            key = other.location.call if other.location else other.input
            accident = not (other.constant or (other.expected and other.input))
            if other.nan and accident and key not in own and other.chain()[0] is not root:
                found.setdefault(key, other)
        return tuple(found.values())

    def _rank(self, number: int) -> tuple[bool, bool, int]:
        """Where several causes reach a result: NaN ahead of Inf, and accidents ahead of masks."""
        cause = self._causes[number]
        return not cause.nan, cause.constant, number if cause.nan or cause.constant else -number

    def _fresh(
        self, values: Array, location: OpLocation | None, dtype: str, **kind: Any
    ) -> Labels | None:
        labels = np.full(values.shape, -1, np.int32)
        for mask in (np.isnan(values), np.isinf(values)):
            if mask.any():
                labels[mask] = self._add(Cause(location, _real(values[mask][0]), dtype, **kind))
        return _compact(labels)

    def _made(self, operation: Operation, index: int, mask: Array, parent: Cause | None) -> int:
        result = operation.results[index]
        operands = operation.operands
        # +Inf stands for a mixture of both signs, since -Inf alone may be a mask.
        positive = mask & (result == math.inf)
        at = np.unravel_index((positive if positive.any() else mask).argmax(), mask.shape)
        seen = []
        for values in operands:
            if values.ndim in (0, mask.ndim) and all(
                n in (1, m) for n, m in zip(values.shape, mask.shape, strict=False)
            ):
                seen.append(_real(np.broadcast_to(values, mask.shape)[at]))
        finite = (np.abs(values[np.isfinite(values)]) for values in operands)
        value = _real(result[at])
        written = any(s == value or (s != s and value != value) for s in operation.scalars)
        # With finite operands, a maximum is finite unless there are none.
        empty = math.isinf(value) and parent is None and _is_extreme(operation, result)
        empty &= all(values.size == 0 for values in operands) or not all(
            np.isfinite(values).all() for values in operands
        )
        return self._add(
            Cause(
                operation.location,
                value,
                operation.dtypes[index],
                parent,
                constant=written and parent is None and not empty,
                empty=empty,
                operands=(*seen, *operation.scalars) if len(seen) == len(operands) else (),
                largest=max((float(values.max()) for values in finite if values.size), default=0),
                count=operands[0].size if operands else 1,
                backward=operation.location.derivative,
            )
        )

    def _add(self, cause: Cause) -> int:
        self._causes.append(cause)
        return len(self._causes) - 1


def _is_extreme(operation: Operation, result: Array) -> bool:
    """Whether it takes a maximum or a minimum over groups of elements."""
    primitive = operation.location.primitive
    if operation.location.derivative or not operation.operands:
        return False
    reduces = all(values.size != result.size for values in operation.operands)
    return bool(_GROUPED_EXTREME.search(primitive) or (reduces and _EXTREME.search(primitive)))


def _reach(operation: Operation, masks: list[Array]) -> Sequence[Any]:
    if max(values.size for values in (*operation.operands, *operation.results)) <= _LARGEST_PROBE:
        try:
            return operation.probe(masks)
        except Exception:
            pass  # it refuses NaN, or harmless operands, as a factorization does
    return [True] * len(operation.results)


def _numbers(labels: Labels | None, bad: Array) -> list[int]:
    if labels is None or not bad.any():
        return []
    numbers = [labels] if isinstance(labels, int) else np.unique(labels[bad]).tolist()
    return [number for number in numbers if number >= 0]


def _compact(labels: Array) -> Labels | None:
    last = int(labels.max(initial=-1))
    if last < 0:
        return None
    return last if ((labels == last) | (labels < 0)).all() else labels


def _real(value: Any) -> float:
    return float(abs(value) if np.iscomplexobj(value) else value)
