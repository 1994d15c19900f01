"""Explains why an operation gave a bad value, from its name and its operands."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lastgood.core.incident import Phase

_NORMALISES = re.compile(r"(batch|layer|group|instance|rms)_?norm")


@dataclass(frozen=True)
class Evidence:
    """What was seen at the operation that made a bad value.

    Attributes:
        op: Its names: the user's function and the primitives.
        primitive: The primitive that ran. In a backward pass, this is part of the derivative.
        operands: Its operands' values at a bad element, where it works element by element.
        largest: The greatest finite magnitude among its operands.
        count: The size of its first operand.
        derivative: It is part of a derivative, and not of the function itself.
        constant: The bad value was written on purpose.
        empty: It is a maximum or the like over nothing.
        hidden: The value has reached only the gradients, through the backward pass.
        source: The text of its line, in the library if it is in one.
        unwritten: The operation only allocates, and the step reads that memory before any write.
        in_optimizer: It is a part of a framework's optimizer, which the user cannot change.
    """

    phase: Phase
    op: str
    primitive: str
    dtype: str
    nan: bool
    operands: tuple[float, ...] = ()
    largest: float = 0.0
    count: int = 1
    derivative: bool = False
    constant: bool = False
    empty: bool = False
    hidden: bool = False
    growth: str | None = None
    source: str = ""
    unwritten: bool = False
    in_optimizer: bool = False

    @property
    def name(self) -> str:
        """The function that the user knows it by."""
        return self.op.split()[0]

    def named(self, *words: str) -> bool:
        return any(re.search(rf"(?<![a-z]){word}(?![a-z])", self.op.lower()) for word in words)


class Fault(NamedTuple):
    """What happened, and the fix if that follows from it.

    Attributes:
        kind: "singular" if an argument is at a point that it should be kept from, and "overflow"
            if a value is too large. For those, an experiment may show a better fix.
    """

    what: str
    fix: str = ""
    kind: Literal["singular", "overflow", "other"] = "other"
    remark: str = ""


def explain(seen: Evidence) -> Fault:
    if seen.unwritten:
        return Fault(
            f"{seen.name} allocates memory here, and the step reads a part that is unwritten.",
            "Allocate it with zeros, or write all of it first.",
        )
    # A library function answers a bad argument with a NaN constant, which is no mask.
    if seen.constant and not (seen.nan and _in_function(seen)):
        value = "NaN" if seen.nan else "an infinity"
        return Fault(
            f"This operation takes {value} from a constant, or from a tensor made outside of the "
            "step.",
            "If that is a mask or a check of the support, let no target fall on it.",
        )
    if seen.empty:
        return Fault(
            f"{seen.name} is taken over nothing, or over masked values alone, which gives Inf.",
            "Leave out empty groups, or start the reduction from a finite value.",
        )
    if seen.growth:
        return Fault(f"{seen.growth}, and then overflowed {seen.dtype}.", kind="overflow")
    if fault := _in_update(seen) or _in_derivative(seen):
        return fault
    fault = _in_function(seen) or _in_arithmetic(seen)
    if seen.hidden:
        remark = "The loss hides this, but a gradient passes through masked values too."
        return fault._replace(remark=remark)
    return fault


def _in_update(seen: Evidence) -> Fault | None:
    if seen.phase != "update" or _NORMALISES.search(seen.op.lower()):
        return None
    if seen.dtype == "float16" and seen.primitive in ("addcdiv", "div", "rsqrt"):
        return Fault(
            "In float16 the optimizer's epsilon and small squared gradients round to 0, so it "
            "divides by zero.",
            "Keep the weights in float32 (mixed precision), or use eps=1e-4.",
        )
    if not seen.nan and seen.largest > 100 and 0 not in seen.operands[-1:]:
        return Fault(
            f"A finite value of {seen.largest:.2g} overflowed {seen.dtype} in the update, as a "
            "huge gradient does when it is squared.",
            "Clip the gradients.",
            "overflow",
        )
    if seen.in_optimizer:
        fault = _in_function(seen) or _in_arithmetic(seen)
        return Fault(f"{fault.what.removesuffix('.')}, within the optimizer.", kind=fault.kind)
    return None


def _in_derivative(seen: Evidence) -> Fault | None:
    # JAX works out a part of each derivative in the forward pass.
    early = seen.hidden and seen.primitive in ("div", "mul", "rsqrt", "integer_pow")
    early |= seen.hidden and seen.primitive == "pow" and seen.operands[:1] == (0,)
    at_zero = 0 in seen.operands
    overflow = not seen.nan and seen.largest > 1e4 and not at_zero
    if not (seen.derivative or early) or overflow:
        return None
    if seen.named("logsumexp", "logaddexp", "logcumsumexp"):
        return Fault(
            "Every term of this log-sum-exp is -Inf, so its derivative is 0/0.",
            "Use a large negative number in place of -Inf.",
        )
    if seen.named("acos", "arccos", "asin", "arcsin", "acosh", "arccosh", "atanh", "arctanh"):
        fix = "Clamp the argument to just inside its range."
        return Fault("Its slope is infinite at 1 and -1.", fix, "singular")
    if seen.named("eigh", "eig", "svd", "qr"):
        what = "Its derivative divides by the gaps between eigenvalues."
        return Fault(what, "Add jitter to part them.")
    if seen.named("atan2", "arctan2", "angle"):
        fix = "Add a small epsilon to one argument."
        return Fault("An angle has no derivative at the origin.", fix, "singular")
    if not at_zero or _NORMALISES.search(seen.op.lower()):
        return None
    if seen.named("sqrt", "rsqrt", "pow", "power"):
        fix = "Add a small epsilon to its argument."
        return Fault(f"{_root(seen)} has an infinite slope at 0.", fix, "singular")
    if seen.named("norm", "vector_norm", "std", "hypot", "cdist"):
        fix = "Write it as the square root of a sum of squares plus a small epsilon."
        return Fault(f"{seen.name} has an infinite slope at 0.", fix, "singular")
    if seen.named("log", "log2", "log10") and not seen.named("log1p"):
        what = "log has an infinite slope at 0, even in a masked branch."
        return Fault(what, "Clamp its argument first.", "singular")
    if seen.named("log1p"):
        what = "log1p has an infinite slope at -1, even in a masked branch."
        return Fault(what, "Clamp its argument first.", "singular")
    return None


def _root(seen: Evidence) -> str:
    """The function with the slope, where the user's own only calls it."""
    return next(name for name in ("sqrt", "rsqrt", "power", "pow") if seen.named(name))


def _in_function(seen: Evidence) -> Fault | None:
    x = seen.operands[0] if seen.operands else None
    at = "" if x is None else f" of {x:.3g}"
    primitive = seen.primitive
    masked = seen.nan and -math.inf in seen.operands
    if seen.named("softmax", "logsumexp", "attention", "cross_entropy") and masked:
        return Fault(
            "Every score in a row is -Inf, as when a sequence is all padding.",
            "Leave one position unmasked, or mask with a large finite number.",
        )
    if primitive.startswith("nll_loss") and seen.nan:
        return Fault(
            "Every label is ignored or has no weight, so the mean is 0/0.",
            "Sum the loss and divide by a count clamped to 1, or leave out such steps.",
        )
    if seen.named("ctc"):
        return Fault(
            "An input is too short for its transcript, so no alignment exists.",
            "Drop such samples, or pass zero_infinity=True.",
        )
    if primitive == "gather" and seen.nan:
        what = "An index is out of range, which JAX answers with NaN."
        return Fault(what, "Check the ids and the labels.")
    if primitive in ("log", "log2", "log10", "log1p", "xlogy"):
        name, bound = ("log1p", "-1") if primitive == "log1p" else ("log", "zero")
        return Fault(
            f"The {name}{at} is {'NaN: it is out of the domain' if seen.nan else '-Inf'}.",
            f"Clamp its argument above {bound}, or work in log space (log_softmax, logsigmoid).",
            "singular",
        )
    if primitive in ("sqrt", "rsqrt"):
        fix = "Clamp its argument to a small positive number."
        return Fault(f"The {primitive}{at} is not finite.", fix, "singular")
    if primitive in ("acos", "asin", "atanh", "acosh", "erfinv", "erf_inv", "logit"):
        fix = "Clamp the argument to just inside it."
        return Fault(f"The {primitive}{at} is out of its domain.", fix, "singular")
    if primitive in ("exp", "exp2", "expm1", "sinh", "cosh"):
        return Fault(
            f"The {primitive}{at} overflows {seen.dtype}.",
            "Subtract the maximum first, clamp it, or use a stable form such as softplus, sigmoid "
            "or logsumexp.",
            "overflow",
        )
    if primitive == "pow" and seen.nan:
        fix = "Clamp the base at zero, or take its absolute value."
        return Fault(f"A fractional power{at} is NaN.", fix, "singular")
    if seen.named("cholesky", "inv", "solve", "logdet", "slogdet") and seen.largest < 1e15:
        what = "The matrix is singular, or not positive definite."
        return Fault(what, "Add jitter to its diagonal.")
    if seen.named("mean", "var", "std", "median") and seen.nan and seen.count <= 1:
        what = "The statistic is over too few elements."
        return Fault(what, "Skip it when the selection is empty.")
    return None


def _in_arithmetic(seen: Evidence) -> Fault:
    operands = seen.operands
    subject = f"The derivative of {seen.name}" if seen.derivative else seen.name
    if any(map(math.isinf, operands)):
        form = {"mul": "0 * Inf", "div": "Inf / Inf"}.get(seen.primitive, "Inf - Inf")
        fix = "Select with `where`, or use a large finite number in place of Inf."
        return Fault(f"{form} is NaN.", fix)
    if seen.primitive in ("div", "reciprocal") and 0 in operands:
        form = "0/0" if seen.nan else "A division by zero"
        if re.fullmatch(r"(true_)?div(ide)?_?|reciprocal_?", seen.name):
            fix = "Add an epsilon to the denominator, or clamp it."
            return Fault(f"{form} is not finite.", fix, "singular")
        fix = "Leave out inputs that are all zero, all equal or empty."
        return Fault(f"{subject} divides by zero for this input.", fix, "singular")
    if seen.primitive in ("pow", "integer_pow") and operands[:1] == (0,):
        what = "A negative power of 0 is Inf. The derivative of a small power has one too."
        return Fault(what, "Keep the base away from zero.", "singular")
    if operands == (0,):
        return Fault(f"{subject} is not finite at 0.", "Keep its argument above zero.", "singular")
    if not seen.nan or seen.largest > 1e15:
        what = "The gradient" if seen.derivative else "The result"
        return Fault(
            f"{what} overflowed {seen.dtype}, from operands up to {seen.largest:.3g}.",
            kind="overflow",
        )
    return Fault(f"{subject} gave NaN.")
