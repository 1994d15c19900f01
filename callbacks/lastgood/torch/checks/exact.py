"""The slow and exact check: finds by name the tensors that hold NaN or Inf, whatever their kind."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.torch import _compat, dtensor, raw
from lastgood.torch.tree import NamedTensor

CHECKED_AS_IS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

log = logging.getLogger("lastgood")


class ExactResult(NamedTuple):
    """`overflowing` names the finite tensors whose norms overflow. `norms` has their peaks."""

    suspects: list[Suspect]
    norms: dict[str, float]
    overflowing: list[str]


class ExactCheck:
    """Reads tensors one by one. A tensor that cannot be read is reported once, and passed over."""

    def __init__(self, checker: FiniteChecker) -> None:
        self._checker = checker
        self._allowed: dict[str, tuple[Any, Tensor]] = {}
        self._unreadable: set[str] = set()

    @torch.no_grad()
    def check(self, tensors: Iterable[NamedTensor]) -> ExactResult:
        by_device: dict[torch.device, list[tuple[str, Tensor, Tensor]]] = {}
        for name, tensor in tensors:
            values = self.values(name, tensor)
            if values is not None:
                by_device.setdefault(values.device, []).append((name, tensor, values))

        result = ExactResult([], {}, [])
        for group in by_device.values():
            norms = torch.stack(self.norms([(name, values) for name, _, values in group])).tolist()
            for (name, tensor, values), norm in zip(group, norms, strict=True):
                if not math.isfinite(norm):
                    # A norm also overflows on finite values, such as a mask of finfo.min.
                    norm = peak(values).item()
                    if math.isfinite(norm):
                        result.overflowing.append(name)
                    else:
                        result.suspects.append(as_suspect(name, tensor))
                result.norms[name] = norm
        return result

    def values(self, name: str, tensor: Tensor) -> Tensor | None:
        """Dense, real values with allowed infinities zeroed, or None if they go unchecked."""
        if name in self._unreadable or self._checker.ignores(name):
            return None
        try:
            return self._values(name, tensor)
        except (RuntimeError, TypeError) as error:
            self._give_up(name, error)
            return None

    def norms(self, dense: Sequence[NamedTensor]) -> list[Tensor]:
        try:
            return _compat.foreach_norm([values for _, values in dense]) if dense else []
        except (RuntimeError, TypeError) as error:
            if len(dense) > 1:
                return [self.norms([entry])[0] for entry in dense]
            self._give_up(dense[0][0], error)
            return [torch.zeros((), device=dense[0][1].device)]

    def _values(self, name: str, tensor: Tensor) -> Tensor | None:
        whole = tensor
        tensor = raw.stored_values(dtensor.local(tensor))
        if tensor.dtype not in CHECKED_AS_IS:
            if tensor.is_complex():
                return torch.view_as_real(tensor.resolve_conj())
            if not tensor.is_floating_point():
                return None
            tensor = tensor.float()
        if tensor.is_meta:
            return None
        signs = self._checker.allowed_signs(name, raw.shape_of(whole))
        if signs is None:
            return tensor
        known, allowed = self._allowed.get(name, (None, tensor))
        fits = allowed.device == tensor.device and allowed.dtype == tensor.dtype
        if known is not signs.base or not fits:
            region = dtensor.region(whole)
            allowed = torch.tensor(signs[region.slices] if region else signs).to(tensor) * math.inf
            self._allowed[name] = signs.base, allowed
        return torch.where(tensor == allowed, 0, tensor)

    def _give_up(self, name: str, error: Exception) -> None:
        """A quantized weight, say, is a subclass that supports few operations."""
        self._unreadable.add(name)
        log.warning("Cannot read %s, so it goes unchecked: %.200r", name, error)


def peak(tensor: Tensor) -> Tensor:
    """The greatest magnitude, which no finite values can overflow."""
    low, high = torch.aminmax(tensor)
    return torch.maximum(-low, high)


def as_suspect(name: str, tensor: Tensor) -> Suspect:
    """A host copy of this rank's values, for a `FiniteChecker`."""
    values = raw.stored_values(dtensor.local(tensor).detach())
    wide = values.dtype in (torch.float64, torch.complex128)
    single = torch.complex64 if values.is_complex() else torch.float32
    # A copy, since a storage that NumPy has seen can never be resized again, as FSDP does.
    values = values.to("cpu", values.dtype if wide else single, copy=True)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Suspect(name, dtype, values.numpy(force=True), dtensor.region(tensor))
