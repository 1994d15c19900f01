"""The likely cause of a bad value, and the usual fix."""

import math
import re
from dataclasses import dataclass

from lastgood.core.incident import Phase

DIVERGED = (
    "The run has diverged: its values grew from step to step until they overflowed. Lower the "
    "learning rate, lengthen the warm-up, or clip the gradients."
)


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
    growth: str | None = None

    def named(self, *words: str) -> bool:
        return any(re.search(rf"(?<![a-z]){word}(?![a-z])", self.op.lower()) for word in words)


def for_input(name: str, nan: bool) -> str:
    return (
        f"The batch already holds {'NaN' if nan else 'Inf'}, in {name}. Mend or drop these rows; "
        "if it marks missing values, replace it before any arithmetic, as 0 * NaN is still NaN."
    )


def for_operation(seen: Evidence) -> str:
    # A library function answers a bad argument with a NaN constant, which is no mask.
    if seen.constant and not (seen.nan and _in_function(seen)):
        value = "NaN" if seen.nan else "an infinity"
        return (
            f"This operation takes {value} from a constant, or from a tensor made outside of the "
            "step. If that is a mask or a check of the support, let no target fall on it."
        )
    if seen.growth:
        return (
            f"{seen.growth}, and then overflowed {seen.dtype}. Shorten the sequence, normalise the "
            "recurrent state or the input, or start from smaller weights."
        )
    if hint := _in_update(seen) or _in_derivative(seen):
        return hint
    hint = _in_function(seen) or _in_arithmetic(seen)
    if seen.phase == "backward" and not seen.derivative:
        hint += " The loss hides this, but a gradient passes through masked values too."
    return hint


def _in_update(seen: Evidence) -> str | None:
    if seen.phase != "update" or seen.named("batch_norm", "batchnorm"):
        return None
    if seen.dtype == "float16" and seen.primitive in ("addcdiv", "div", "rsqrt"):
        return (
            "In float16 the optimizer's epsilon and small squared gradients round to 0, so it "
            "divides by zero. Keep the weights in float32 (mixed precision), or use eps=1e-4."
        )
    if not seen.nan and seen.largest > 100 and 0 not in seen.operands[-1:]:
        return (
            f"A finite value of {seen.largest:.2g} overflowed {seen.dtype} in the update, as a "
            "huge gradient does when it is squared. Clip the gradients, or scale the inputs."
        )
    return None


def _in_derivative(seen: Evidence) -> str | None:
    # JAX works out a part of each derivative in the forward pass.
    early = seen.phase == "backward" and seen.primitive in ("div", "mul", "rsqrt", "integer_pow")
    early |= seen.phase == "backward" and seen.primitive == "pow" and seen.operands[:1] == (0,)
    overflow = not seen.nan and seen.largest > 1e4 and 0 not in seen.operands
    if not (seen.derivative or early) or overflow:
        return None
    if seen.named("logsumexp", "logaddexp", "logcumsumexp"):
        return (
            "Every term of this log-sum-exp is -Inf, so its derivative is 0/0. Use a large "
            "negative number in place of -Inf."
        )
    if seen.named("acos", "arccos", "asin", "arcsin", "acosh", "arccosh", "atanh", "arctanh"):
        return "Its slope is infinite at 1 and -1. Clamp the argument to just inside its range."
    if seen.named("eigh", "eig", "svd", "qr"):
        return "Its derivative divides by the gaps between eigenvalues. Add jitter to part them."
    if seen.named("atan2", "arctan2", "angle"):
        return "An angle has no derivative at the origin. Add a small epsilon to one argument."
    if seen.named("sqrt", "rsqrt", "norm", "std", "hypot", "cdist", "pow", "power"):
        name = seen.op.split()[0]
        return f"{name} has an infinite slope at 0. Add a small epsilon to its argument."
    if seen.named("log", "log2", "log10") and 0 in seen.operands:
        return "log has an infinite slope at 0, even in a masked branch. Clamp its argument first."
    return None


def _in_function(seen: Evidence) -> str | None:
    x = seen.operands[0] if seen.operands else None
    at = "" if x is None else f" of {x:.3g}"
    primitive = seen.primitive
    if seen.named("softmax", "logsumexp", "attention", "cross_entropy") and _masked(seen):
        return (
            "Every score in a row is -Inf, as when a sequence is all padding. Leave one position "
            "unmasked, or mask with a large finite number."
        )
    if primitive.startswith("nll_loss") and seen.nan:
        return (
            "Every label is ignored or has no weight, so the mean is 0/0. Drop such batches, or "
            "sum the loss and divide by a count clamped to 1."
        )
    if seen.named("ctc"):
        return (
            "An input is too short for its transcript, so no alignment exists. Drop such samples, "
            "or pass zero_infinity=True."
        )
    if primitive == "gather" and seen.nan:
        return "An index is out of range, which JAX answers with NaN. Check the ids and the labels."
    if primitive in ("log", "log2", "log10", "log1p", "xlogy"):
        fix = "Clamp its argument above zero, or work in log space (log_softmax, logsigmoid)."
        return f"The log{at} is {'NaN: it is out of the domain' if seen.nan else '-Inf'}. {fix}"
    if primitive in ("sqrt", "rsqrt"):
        return f"The {primitive}{at} is not finite. Clamp its argument to a small positive number."
    if primitive in ("acos", "asin", "atanh", "acosh", "erfinv", "erf_inv", "logit"):
        return f"The {primitive}{at} is out of its domain. Clamp the argument to just inside it."
    if primitive in ("exp", "exp2", "expm1", "sinh", "cosh"):
        return (
            f"The {primitive}{at} overflows {seen.dtype}. Subtract the maximum first, clamp it, or "
            "use a stable form such as softplus, sigmoid or logsumexp."
        )
    if primitive == "pow" and seen.nan:
        return f"A fractional power{at} is NaN. Clamp the base at zero, or take its absolute value."
    if seen.named("cholesky", "inv", "solve", "logdet", "slogdet") and seen.largest < 1e15:
        return "The matrix is singular, or not positive definite. Add jitter to its diagonal."
    if seen.named("mean", "var", "std", "median") and seen.nan and seen.count <= 1:
        return "The statistic is over too few elements. Skip it when the selection is empty."
    return None


def _in_arithmetic(seen: Evidence) -> str:
    operands = seen.operands
    if any(map(math.isinf, operands)):
        form = {"mul": "0 * Inf", "div": "Inf / Inf"}.get(seen.primitive, "Inf - Inf")
        return f"{form} is NaN. Select with `where`, or use a large finite number in place of Inf."
    if seen.primitive in ("div", "reciprocal", "pow", "integer_pow") and 0 in operands:
        form = "0/0" if seen.nan else "A division by zero"
        return f"{form} is not finite. Add an epsilon to the denominator, or clamp it."
    if operands == (0,):
        return f"{seen.primitive} is not finite at 0. Keep its argument away from zero."
    if not seen.nan or seen.largest > 1e15:
        wider = "bfloat16 or float32" if seen.dtype == "float16" else "a lower learning rate"
        return (
            f"The result overflowed {seen.dtype}, from operands up to {seen.largest:.3g}. Scale "
            f"the inputs down, or use {wider}."
        )
    return "This operation gave NaN. Check that its operands are in its domain, and not empty."


def _masked(seen: Evidence) -> bool:
    return seen.nan and -math.inf in seen.operands
