"""The changes that a diagnosis tries on a PyTorch step: to its operations, or to its weights."""

import math
import pickle
import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastgood.diagnosis import experiments
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import Change, OptionChange, StateChange, WeightPeak
from lastgood.diagnosis.provenance import CallSite
from lastgood.runtime.capture import Capture
from lastgood.torch import _compat, rng
from lastgood.torch.capture.entries import Weights
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.ops import OpCall, OpMode, among, dtype_name, tensors_in
from lastgood.torch.state import TensorIndex
from lastgood.torch.window import TorchWindow

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TINY_RATE = 1e-8
# These count as random because they may apply dropout. Their results are no draws.
_ONLY_MAY_DRAW = ("attention", "rnn", "lstm", "gru")
_ON_HOST = (random.Random, np.random.RandomState, np.random.Generator)


def can_make(change: Change, index: TensorIndex, in_update: bool) -> bool:
    """As far as is known without a rerun. `in_update` says that the step has failed there."""
    if isinstance(change, experiments.Widen) and in_update:
        # An update in place stays as narrow as the weights.
        return not any(_is_narrower(weight.dtype, change.dtype) for weight in index.optimized)
    return not isinstance(change, OptionChange) or bool(_new_options(change, index))


class ChangedOps(OpMode):
    """A dispatch mode for a rerun with one change. `applied` says whether it could be made."""

    def __init__(self, change: Change, budget: Budget, window: TorchWindow) -> None:
        super().__init__()
        self.applied = isinstance(change, StateChange | OptionChange)
        self._change = change
        self._budget = budget
        self._window = window
        self._locator = OpLocator(window)

    def begin(self, index: TensorIndex, undo: ExitStack) -> None:
        """Is called with the state rewound, which it may change until `undo` is closed."""
        if isinstance(self._change, StateChange):
            change_state(self._change, index, undo)
        elif isinstance(self._change, OptionChange):
            for group, key, value in _new_options(self._change, index):
                undo.callback(group.__setitem__, key, group[key])
                group[key] = value
        elif isinstance(self._change, experiments.Redraw):
            reach = self._window.find_reach().objects.values()
            self._generators = [own for own in reach if type(own) in _ON_HOST]
            self._seeded = b""
            undo.callback(self._note_draws_on_host)

    def before_call(self, position: int) -> None:
        """Is called ahead of each of the step's calls, once its random state is set."""
        if not isinstance(self._change, experiments.Redraw):
            return
        self._note_draws_on_host()
        seed = 1000 * position + self._change.seed
        for own in (random, np.random, *self._generators):
            if isinstance(own, np.random.Generator):
                own.bit_generator.state = type(own.bit_generator)(seed).state
            else:
                own.seed(seed)  # type: ignore[attr-defined]
        self._seeded = _host_state(self._generators)

    def handle(self, call: OpCall) -> Any:
        self._budget.check()
        match self._change:
            case experiments.Widen(dtype):
                return self._run_wide(call, dtype)
            case experiments.Nudge(site) if self._is_part_of(site, call):
                return self._nudged(call).run()
            case experiments.FillNaN(site, value) if self._is_part_of(site, call):
                return self._fill_nan(call, value)
            case experiments.Redraw() if _is_draw(call):
                return self._redraw(call, self._change)
            case experiments.FillZeroRows() if _gives_activation(call):
                return self._fill_zero_rows(call, self._change)
        return call.run()

    def _run_wide(self, call: OpCall, dtype: str) -> Any:
        """Computes in `dtype` where the step, or autocast, asks for a narrower one."""
        # Autograd insists that a gradient has the dtype of its weight.
        in_backward = _compat.running_node() is not None and not torch.is_grad_enabled()
        if call.is_view or (in_backward and call.name == "to_copy"):
            return call.run()

        def widen(value: Any) -> Any:
            if not _is_narrower(value.dtype if isinstance(value, Tensor) else value, dtype):
                return value
            self.applied = True
            wide = getattr(torch, dtype)
            return value.to(wide) if isinstance(value, Tensor) else wide

        widened = call.with_arguments(map(widen, call.arguments()))
        result = widened.run()
        # What is written in place keeps its dtype.
        for original, wide in zip(call.written(), widened.written(), strict=True):
            if wide is not original:
                original.copy_(wide)
                result = original if result is wide else result
        return result

    def _is_part_of(self, site: CallSite, call: OpCall) -> bool:
        """Whether it computes for that call in the step, or for its derivative."""
        location = self._locator.locate(call.name)
        return location.call == site and not (call.is_view or "empty" in call.name)

    def _nudged(self, call: OpCall) -> OpCall:
        args = list(call.args)
        position = experiments.SINGULAR_OPERAND.get(call.name)
        whole = call.name == "pow" and isinstance(args[1], int | float) and args[1] in range(9)
        if position is None or whole:
            return call

        def nudge(operand: Any) -> Any:
            if not is_real(operand):
                return operand
            suspect = as_suspect("", operand)
            values = experiments.nudged(call.name, suspect.values, suspect.dtype)
            moved = torch.tensor(values).to(operand)
            self.applied |= not torch.equal(moved, operand)
            return operand.copy_(moved) if among(operand, call.written()) else moved

        operand = args[position]
        args[position] = list(map(nudge, operand)) if isinstance(operand, list) else nudge(operand)
        return OpCall(call.op, args, call.kwargs)

    def _fill_nan(self, call: OpCall, value: float) -> Any:
        result = call.run()
        for tensor in tensors_in([result, call.written()]):
            if is_real(tensor) and tensor.isnan().any():
                self.applied = True
                tensor.masked_fill_(tensor.isnan(), value)
        return result

    def _redraw(self, call: OpCall, change: experiments.Redraw) -> Any:
        """Replaces drawn numbers with later ones of the same stream."""
        spare = call.spare()
        result = call.run()
        drawn = tensors_in(result)
        locate = partial(self._locator.here, call.name)
        chosen = change.choose(drawn[0].shape, lambda at: drawn[0][at].item(), locate)
        if chosen.any():
            self.applied = True
            others = _draw_later(spare, drawn[0].device, change.seed + 1)
            for own, other in zip(drawn, others, strict=True):
                if own.shape == chosen.shape:
                    own.copy_(torch.where(torch.as_tensor(chosen, device=own.device), other, own))
        return result

    def _note_draws_on_host(self) -> None:
        self.applied |= self._seeded not in (b"", _host_state(self._generators))

    def _fill_zero_rows(self, call: OpCall, change: experiments.FillZeroRows) -> Any:
        result = call.run()
        for rows in filter(is_real, tensors_in(result)[:1]):
            values = rows.detach()
            if values.ndim > 1 and values.shape[-1] > 1 and (is_zero := ~values.any(-1)).any():
                size = values.float().square().mean().sqrt().item()
                locate = partial(self._locator.here, call.name)
                vector = change.filling(is_zero.numpy(force=True), values.shape[-1], size, locate)
                if vector is not None:
                    self.applied = True
                    values[is_zero] = torch.tensor(vector).to(values)
        return result


def _is_narrower(dtype: object, wide: str) -> bool:
    size = getattr(torch, wide).itemsize
    return isinstance(dtype, torch.dtype) and dtype in _FLOATS and dtype.itemsize < size


def _is_draw(call: OpCall) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    return is_random and not any(word in call.name for word in _ONLY_MAY_DRAW)


def _draw_later(call: OpCall, device: torch.device, turn: int) -> list[Tensor]:
    """What it gives on that turn, if it is made again and again. The streams stay as they are."""
    generators = [value for value in call.arguments() if isinstance(value, torch.Generator)]
    state = rng.capture(device, generators)
    for _ in range(turn):
        result = call.run()
    rng.restore(state, device, generators)
    return tensors_in(result)


def _host_state(generators: list[Any]) -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), generators))


def _gives_activation(call: OpCall) -> bool:
    """Those are what weights or an embedding go into, in a forward pass."""
    is_forward = _compat.running_node() is None and torch.is_grad_enabled()
    has_weights = call.name == "embedding" or any(t.requires_grad for t in tensors_in(call.args))
    return is_forward and has_weights and not (call.is_view or call.name.endswith("_like"))


def weight_peaks(index: TensorIndex) -> list[WeightPeak]:
    """Of an untrained tensor, an infinity or a huge negative value may be a mask."""
    peaks = []
    for name, weight in (*index.weights(), *index.buffers()):
        if is_real(weight) and weight.numel():
            bounds = [bound.item() for bound in torch.aminmax(weight.detach())]
            if weight.requires_grad or 0 < bounds[1] < math.inf:
                peak = max(bounds, key=abs) if weight.requires_grad else bounds[1]
                peaks.append(WeightPeak(name, dtype_name(weight), peak))
    return peaks


def change_state(change: StateChange, index: TensorIndex, undo: ExitStack) -> None:
    """Changes the live weights or moments until `undo` is closed."""

    def saved(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        undo.callback(Capture([Weights(tensors, "host")]).restore)
        return tensors

    if isinstance(change, experiments.FromSnapshot):
        saved(index.trainable)
        change.state.trained.restore()
    elif isinstance(change, experiments.HalveWeights):
        for weight in saved(index.trainable):
            weight.data.div_(2)
    elif isinstance(change, experiments.ZeroMoments):
        for moment in saved(_moments(index)):
            moment.data.zero_()
    else:
        named = (*index.weights(), *index.buffers())
        for weight in saved([weight for name, weight in named if name in change.names]):
            values = experiments.reset(as_suspect("", weight).values, dtype_name(weight))
            weight.data.copy_(torch.tensor(values))


def _new_options(change: OptionChange, index: TensorIndex) -> list[tuple[dict[str, Any], str, Any]]:
    """Each of the optimizers' groups that a change applies to, with its key and its new value."""
    groups = [group for own in index.state.optimizers for group in own.param_groups]
    if isinstance(change, experiments.ShortenStep):
        return [(group, "lr", group["lr"] * change.factor) for group in groups]
    if isinstance(change, experiments.LiftRate):
        return [(group, "lr", group["lr"] + _TINY_RATE) for group in groups if group["lr"] == 0]
    key = "line_search_fn"
    return [(group, key, "strong_wolfe") for group in groups if group.get(key, "") is None]


def _moments(index: TensorIndex) -> list[Tensor]:
    states = (pair for optimizer in index.state.optimizers for pair in optimizer.state.items())
    return [
        value
        for weight, state in states
        for key, value in (state or {}).items()
        if key != "step" and is_real(value) and value.shape == weight.shape
    ]


def is_real(value: object) -> bool:
    """Whether it is an ordinary tensor of real floating-point numbers."""
    if type(value) not in (Tensor, torch.nn.Parameter) or not isinstance(value, Tensor):
        return False
    dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
    return dense and value.dtype in _FLOATS
