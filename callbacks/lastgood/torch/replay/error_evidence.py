"""The signs that NaN or Inf has made a step raise. An error's text is never one of them."""

import math

import numpy as np
import torch
from torch import Tensor

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.diagnosis import raised
from lastgood.torch import tree
from lastgood.torch.checks.exact import ExactCheck


def may_be_tested(error: BaseException) -> bool:
    return raised.may_be_tested(error) and not isinstance(error, torch.OutOfMemoryError)


def is_worth_testing(error: BaseException, saw_bad_values: bool) -> bool:
    """Whether there is cause to run the step again, which repeats its side effects."""
    if not may_be_tested(error):
        return False
    if saw_bad_values or (
        isinstance(error, RuntimeError | ValueError) and raised.came_from_a_call(error)
    ):
        return True
    values = [v for v in raised.local_values(error) if not _is_infinite_float(v)]
    return bool(_suspects({"local": values}) or bad_operands(error))


def bad_operands(error: BaseException) -> list[Suspect]:
    """The non-finite values that the failing statement names, if the error is about values.

    That is all the evidence there is for a step that cannot be replayed.
    """
    if not (isinstance(error, raised.ABOUT_VALUES) and may_be_tested(error)):
        return []
    # Two frames, since a library often raises from a small helper.
    return _suspects(raised.operands(error, depth=2))


def _suspects(values: dict[str, object]) -> list[Suspect]:
    found = tree.leaves(values, _is_number, plain_objects=False)
    tensors = [
        (tree.dotted(path), leaf if isinstance(leaf, Tensor) else torch.tensor(np.array(leaf)))
        for path, leaf in found
    ]
    return ExactCheck(FiniteChecker()).check(tensors).suspects


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind == "f"
    return isinstance(value, Tensor) or (isinstance(value, float) and not math.isfinite(value))


def _is_infinite_float(value: object) -> bool:
    """Frames of a framework hold many, such as the length of a stream."""
    return isinstance(value, float) and math.isinf(value)
