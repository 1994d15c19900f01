"""Explains why an operation gave a bad value, from its name and its operands."""

import math
import re
from dataclasses import replace
from typing import Literal, NamedTuple

from lastgood.diagnosis.provenance import Cause, OpLocation
from lastgood.diagnosis.trail import Trail

_NORMALISES = re.compile(r"(batch|layer|group|instance|rms)_?norm")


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


def explain(trail: Trail, may_have_grown: bool = True) -> Fault:
    """Unless it `may_have_grown`, what looks like a loop around the culprit is none."""
    seen = trail.culprit
    at = seen.location
    if at is None:
        data = "The data that the step closes over" if seen.captured else "The batch"
        return Fault(
            f"{data} already holds {'NaN' if seen.nan else 'Inf'}, in {seen.input}: mend or drop "
            "these rows. If it marks missing values, replace it before any arithmetic, as 0 * NaN "
            "is still NaN."
        )
    if seen.parent and not seen.operands:
        seen = replace(seen, operands=(seen.parent.value,))
    if seen.unwritten:
        return Fault(
            f"{at.name} allocates memory here, and the step reads a part that is unwritten.",
            "Allocate it with zeros, or write all of it first.",
        )
    # A library function answers a bad argument with a NaN constant, which is no mask.
    if seen.constant and not (seen.nan and _in_function(seen, at)):
        value = "NaN" if seen.nan else "an infinity"
        return Fault(
            f"This operation takes {value} from a constant, or from a tensor made outside of the "
            "step.",
            "If that is a mask or a check of the support, let no target fall on it.",
        )
    if seen.empty:
        return Fault(
            f"{at.name} is taken over nothing, or over masked values alone, which gives Inf.",
            "Leave out empty groups, or start the reduction from a finite value.",
        )
    if may_have_grown and trail.growth:
        grown = f"{'Gradients' if at.derivative else 'Values'} here {trail.growth} iterations"
        return Fault(f"{grown}, and then overflowed {seen.dtype}.", kind="overflow")
    # A value of the forward pass may reach only the gradients, through the backward pass.
    hidden = trail.phase == "backward" and not (at.derivative or trail.lost)
    hidden &= any(link.backward for link in trail.cause.chain())
    in_update = trail.phase == "update" and _in_update(seen, at)
    if fault := in_update or _in_derivative(seen, at, hidden):
        return fault
    fault = _in_function(seen, at) or _in_arithmetic(seen, at)
    if hidden:
        remark = "The loss hides this, but a gradient passes through masked values too."
        return fault._replace(remark=remark)
    return fault


def _in_update(seen: Cause, at: OpLocation) -> Fault | None:
    if _NORMALISES.search(at.op.lower()):
        return None
    if seen.dtype == "float16" and at.primitive in ("addcdiv", "div", "rsqrt"):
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
    if at.function is not None:  # a framework's optimizer, which the user cannot change
        fault = _in_function(seen, at) or _in_arithmetic(seen, at)
        return Fault(f"{fault.what.removesuffix('.')}, within the optimizer.", kind=fault.kind)
    return None


def _in_derivative(seen: Cause, at: OpLocation, hidden: bool) -> Fault | None:
    # JAX works out a part of each derivative in the forward pass.
    early = hidden and at.primitive in ("div", "mul", "rsqrt", "integer_pow")
    early |= hidden and at.primitive == "pow" and seen.operands[:1] == (0,)
    at_zero = 0 in seen.operands
    overflow = not seen.nan and seen.largest > 1e4 and not at_zero
    if not (at.derivative or early) or overflow:
        return None
    if at.named("logsumexp", "logaddexp", "logcumsumexp"):
        return Fault(
            "Every term of this log-sum-exp is -Inf, so its derivative is 0/0.",
            "Use a large negative number in place of -Inf.",
        )
    if at.named("acos", "arccos", "asin", "arcsin", "acosh", "arccosh", "atanh", "arctanh"):
        fix = "Clamp the argument to just inside its range."
        return Fault("Its slope is infinite at 1 and -1.", fix, "singular")
    if at.named("eigh", "eig", "svd", "qr"):
        what = "Its derivative divides by the gaps between eigenvalues."
        return Fault(what, "Add jitter to part them.")
    if at.named("atan2", "arctan2", "angle"):
        fix = "Add a small epsilon to one argument."
        return Fault("An angle has no derivative at the origin.", fix, "singular")
    if not at_zero or _NORMALISES.search(at.op.lower()):
        return None
    # The function with the slope, where the user's own only calls it.
    if root := next(filter(at.named, ("sqrt", "rsqrt", "power", "pow")), None):
        fix = "Add a small epsilon to its argument."
        return Fault(f"{root} has an infinite slope at 0.", fix, "singular")
    if at.named("norm", "vector_norm", "std", "hypot", "cdist"):
        fix = "Write it as the square root of a sum of squares plus a small epsilon."
        return Fault(f"{at.name} has an infinite slope at 0.", fix, "singular")
    if at.named("log", "log2", "log10", "log1p"):
        name, pole = ("log1p", -1) if at.named("log1p") else ("log", 0)
        what = f"{name} has an infinite slope at {pole}, even in a masked branch."
        return Fault(what, "Clamp its argument first.", "singular")
    return None


def _in_function(seen: Cause, at: OpLocation) -> Fault | None:
    x = seen.operands[0] if seen.operands else None
    of = "" if x is None else f" of {x:.3g}"
    primitive = at.primitive
    masked = seen.nan and -math.inf in seen.operands
    if at.named("softmax", "logsumexp", "attention", "cross_entropy") and masked:
        return Fault(
            "Every score in a row is -Inf, as when a sequence is all padding.",
            "Leave one position unmasked, or mask with a large finite number.",
        )
    if primitive.startswith("nll_loss") and seen.nan:
        return Fault(
            "Every label is ignored or has no weight, so the mean is 0/0.",
            "Sum the loss and divide by a count clamped to 1, or leave out such steps.",
        )
    if at.named("ctc"):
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
            f"The {name}{of} is {'NaN: it is out of the domain' if seen.nan else '-Inf'}.",
            f"Clamp its argument above {bound}, or work in log space (log_softmax, logsigmoid).",
            "singular",
        )
    if primitive in ("sqrt", "rsqrt"):
        fix = "Clamp its argument to a small positive number."
        return Fault(f"The {primitive}{of} is not finite.", fix, "singular")
    if primitive in ("acos", "asin", "atanh", "acosh", "erfinv", "erf_inv", "logit"):
        fix = "Clamp the argument to just inside it."
        return Fault(f"The {primitive}{of} is out of its domain.", fix, "singular")
    if primitive in ("exp", "exp2", "expm1", "sinh", "cosh"):
        return Fault(
            f"The {primitive}{of} overflows {seen.dtype}.",
            "Subtract the maximum first, clamp it, or use a stable form such as softplus, sigmoid "
            "or logsumexp.",
            "overflow",
        )
    if primitive == "pow" and seen.nan:
        fix = "Clamp the base at zero, or take its absolute value."
        return Fault(f"A fractional power{of} is NaN.", fix, "singular")
    if at.named("cholesky", "inv", "solve", "logdet", "slogdet") and seen.largest < 1e15:
        what = "The matrix is singular, or not positive definite."
        return Fault(what, "Add jitter to its diagonal.")
    if at.named("mean", "var", "std", "median") and seen.nan and seen.count <= 1:
        what = "The statistic is over too few elements."
        return Fault(what, "Skip it when the selection is empty.")
    return None


def _in_arithmetic(seen: Cause, at: OpLocation) -> Fault:
    operands = seen.operands
    subject = f"The derivative of {at.name}" if at.derivative else at.name
    if any(map(math.isinf, operands)):
        form = {"mul": "0 * Inf", "div": "Inf / Inf"}.get(at.primitive, "Inf - Inf")
        fix = "Select with `where`, or use a large finite number in place of Inf."
        return Fault(f"{form} is NaN.", fix)
    if at.primitive in ("div", "reciprocal") and 0 in operands:
        form = "0/0" if seen.nan else "A division by zero"
        if re.fullmatch(r"(true_)?div(ide)?_?|reciprocal_?", at.name):
            fix = "Add an epsilon to the denominator, or clamp it."
            return Fault(f"{form} is not finite.", fix, "singular")
        fix = "Leave out inputs that are all zero, all equal or empty."
        return Fault(f"{subject} divides by zero for this input.", fix, "singular")
    if at.primitive in ("pow", "integer_pow") and operands[:1] == (0,):
        what = "A negative power of 0 is Inf. The derivative of a small power has one too."
        return Fault(what, "Keep the base away from zero.", "singular")
    if operands == (0,):
        return Fault(f"{subject} is not finite at 0.", "Keep its argument above zero.", "singular")
    if not seen.nan or seen.largest > 1e15:
        what = "The gradient" if at.derivative else "The result"
        return Fault(
            f"{what} overflowed {seen.dtype}, from operands up to {seen.largest:.3g}.",
            kind="overflow",
        )
    return Fault(f"{subject} gave NaN.")
