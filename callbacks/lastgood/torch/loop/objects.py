"""The model, optimizers and `extra` that a hand-written loop gives its guard."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lastgood.core.errors import CannotResume
from lastgood.core.options import check_extra
from lastgood.detection.finite import Suspect
from lastgood.storage.schema import TorchCheckpoint
from lastgood.torch import _compat, derived, tree, unsupported
from lastgood.torch.accelerated import Accumulation
from lastgood.torch.checkpoint import trial
from lastgood.torch.loop import stateful
from lastgood.torch.optimizers import shards_its_state, weights_of
from lastgood.torch.protect import nan_suspects
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.tree import KeyPath

_ACCELERATE_SCALER = "accelerate_scaler"  # which earlier releases did not find, and so did not save


class LoopObjects:
    """A guard's arguments: checked, unwrapped, and able to save and load their state.

    Attributes:
        state: Those of them that a step changes, and a rollback rewinds.
        data_sources: The loaders, samplers, streams and generators in `extra`.
        loop_state: What the loop itself may bring up to date in `extra`, between two steps.
        dicts: Those of that which are dicts, of any class that has no `state_dict` of its own.
        sums: The names of those that may hold a pass's sums: dicts, metrics and small objects.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        extra: Mapping[str, Any] | None,
    ) -> None:
        given = _as_list(optimizer)
        parts = [model, *given]
        unsupported.require_visible_update([*parts, *map(_compat.fabric_strategy, parts)])
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"`model` must be an nn.Module, not {type(model).__name__}. Put several in an "
                "nn.ModuleDict, or in `extra=`."
            )
        self._given_as_list = isinstance(optimizer, list | tuple)
        if not given or not all(isinstance(o, Optimizer) for o in given):
            raise TypeError(
                f"`optimizer` must be an optimizer, or a list of them, not {optimizer!r}."
            )
        extra = check_extra(extra, example='{"scheduler": s}')
        self.model = _compat.unwrap_model(model)
        self.optimizers = [_compat.unwrap_optimizer(o) for o in given]
        self.extra = {name: _unwrap(value) for name, value in extra.items()}
        self.accumulation = Accumulation([*given, *extra.values()])
        for name, scaler in (
            ("fabric_scaler", _compat.fabric_scaler(given[0])),
            (_ACCELERATE_SCALER, self.accumulation.scaler),
        ):
            if scaler is not None and not self.has(scaler):
                self.extra[name] = scaler
        for name, value in self.extra.items():
            stateful.require_storable(name, value)

        values = list(self.extra.values())
        modules = {name: v for name, v in self.extra.items() if isinstance(v, nn.Module)}
        schedulers = [value for value in values if stateful.is_scheduler(value)]
        helpers = [v for v in values if _is_plain_state(v) and not isinstance(v, dict)]
        self.state = TrainingState(
            {"": self.model, **modules},
            [*dict.fromkeys(v for v in (*self.optimizers, *values) if isinstance(v, Optimizer))],
            schedulers=schedulers,
            hand_stepped=schedulers,
            scalers=[v for v in values if isinstance(v, GradScaler) and v.is_enabled()],
            ema=derived.module_averages(helpers, self.model),
            wrappers=[model, *(v for v in extra.values() if isinstance(v, nn.Module))],
            extra={name: value for name, value in self.extra.items() if _is_plain_state(value)},
            helpers=helpers,
        )
        self._first_weight = next(self.model.parameters(), torch.empty(0))
        self.data_sources = {name: v for name, v in self.extra.items() if _is_data_source(v)}
        self.loop_state = {
            name: value
            for name, value in self.extra.items()
            if name not in self.data_sources and not isinstance(value, GradScaler)
        }
        self.dicts = {
            name: value
            for name, value in self.extra.items()
            if isinstance(value, dict) and not hasattr(value, "state_dict")
        }
        self.sums = [n for n, v in self.loop_state.items() if n in self.dicts or _may_be_a_sum(v)]
        at_start = self.states_of(self.state.extra)
        self._nan_at_start = {suspect.name for suspect in nan_suspects(at_start, scalars=True)}

    @property
    def device(self) -> torch.device:
        if self._first_weight.is_meta:
            self._first_weight = next(self.model.parameters())
        return self._first_weight.device

    def has(self, value: object) -> bool:
        """Whether that very object is in `extra`."""
        return any(value is own for own in self.extra.values())

    def data_source_states(self) -> dict[str, Any]:
        """The state of the loaders and generators in `extra`."""
        return {name: stateful.state_of(value) for name, value in self.data_sources.items()}

    def states_of(self, names: Iterable[str]) -> dict[str, Any]:
        """For a look that no save depends on, so a state that cannot be read now is left out."""
        states = {}
        for name in names:
            with suppress(Exception):
                states[name] = stateful.state_of(self.extra[name])
        return states

    def extra_states(self, names: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
        """For a save: the states that are `given`, and the live ones of the rest."""
        return {n: given[n] if n in given else stateful.state_of(self.extra[n]) for n in names}

    def state_dict(self, source_states: dict[str, Any]) -> TorchCheckpoint:
        """The live state, but with `source_states` for the loaders and generators.

        With an optimizer that shards its state, all ranks must make this call.
        """
        optimizers = [*map(stateful.state_of, self.optimizers)]
        return {
            "model": self.model.state_dict(),
            "optimizer": optimizers if self._given_as_list else optimizers[0],
            "extra": self.extra_states(self.extra, source_states),
            "params": [weight.detach() for weight in TensorIndex(self.state).loose],
        }

    def parts_by_rank(self, checkpoint: TorchCheckpoint) -> dict[KeyPath, Any]:
        """The parts of it in which ranks may differ: all but DDP's weights and their moments."""
        modules = (module for wrapper in self.state.wrappers for module in wrapper.modules())
        ddps = [module for module in modules if isinstance(module, DistributedDataParallel)]
        shared = {id(weight) for ddp in ddps for weight in ddp.parameters()}

        def is_shared(value: object) -> bool:
            is_replicated = isinstance(value, Optimizer) and shared >= {*map(id, weights_of(value))}
            return is_replicated or shards_its_state(value)

        parts: dict[KeyPath, Any] = {("params",): checkpoint["params"]}
        for prefix, module in self.state.modules.items():
            weights = module.named_parameters(remove_duplicate=False)
            alike = {name for name, weight in weights if id(weight) in shared}
            state = _of_module(checkpoint, prefix)
            place = ("extra", prefix) if prefix else ("model",)
            parts |= {(*place, key): value for key, value in state.items() if key not in alike}
        for index, state in enumerate(_as_list(checkpoint["optimizer"])):
            if not is_shared(self.optimizers[index]):
                parts[("optimizer", index) if self._given_as_list else ("optimizer",)] = state
        for name, value in self.extra.items():
            if not (name in self.state.modules or name in self.data_sources or is_shared(value)):
                parts["extra", name] = checkpoint["extra"][name]
        return parts

    def try_loading(self, saved: TorchCheckpoint) -> None:
        """Has a copy of each of the user's own objects load its state, where a copy is harmless."""
        for name, value in self.state.extra.items():
            if isinstance(value, dict) or not _is_small_and_apart(value):
                continue
            try:
                twin = copy.deepcopy(value)
            except Exception:
                continue
            try:
                stateful.load(twin, saved["extra"][name])
            except Exception as error:
                raise CannotResume(
                    f"`extra[{name!r}]` cannot load its own state: {error!r}. Its "
                    "`load_state_dict` must take what its `state_dict` gives."
                ) from error

    def extra_suspects(self, checkpoint: TorchCheckpoint) -> list[Suspect]:
        """What holds NaN in a checkpoint outside of the modules' and optimizers' tensors.

        A dict may keep a last loss or a score that is NaN, and an object may have begun with one.
        """
        found = []
        for name, state in checkpoint["extra"].items():
            value = self.extra[name]
            if name not in self.data_sources and not isinstance(value, nn.Module | Optimizer):
                found += nan_suspects({name: state}, scalars=not isinstance(value, dict))
        model = {
            key: v for key, v in checkpoint["model"].items() if key.endswith(_compat.EXTRA_STATE)
        }
        found += nan_suspects(model, scalars=False)
        return [suspect for suspect in found if suspect.name not in self._nan_at_start]

    def find_mismatch(self, saved: TorchCheckpoint, live: TorchCheckpoint | None) -> str | None:
        """The first way in which a checkpoint does not fit. `live` spares the state dicts."""
        missing = [name for name in self.extra if name not in (*saved["extra"], _ACCELERATE_SCALER)]
        if missing:
            return f"it has no extra {missing[0]!r}"
        for prefix, module in self.state.modules.items():
            state = _of_module(saved, prefix)
            now = _of_module(live, prefix) if live else module.state_dict()
            differing = sorted((state.keys() ^ now.keys()) - {stateful.SUMS})
            if differing:
                return f"only one of the two has {differing[0]}"
            for name, weight in module.named_parameters():
                sized = name in state and not nn.parameter.is_lazy(weight)
                if sized and state[name].shape != weight.shape:
                    return f"{name} has shape {tuple(state[name].shape)}, not {tuple(weight.shape)}"
        states = _as_list(saved["optimizer"])
        theirs = [[len(group["params"]) for group in state["param_groups"]] for state in states]
        ours = [[len(group["params"]) for group in o.param_groups] for o in self.optimizers]
        if theirs != ours:
            return f"its optimizers' groups have {theirs} parameters, not {ours}"
        return None

    def load_loop_state(self, saved: TorchCheckpoint) -> None:
        """Loads what there is of `extra`, and the optimizers' hyper-parameters."""
        for optimizer, state in zip(self.optimizers, _as_list(saved["optimizer"]), strict=True):
            for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=True):
                group.update(stored | {"params": group["params"]})
        for name in saved["extra"].keys() & self.extra.keys():
            stateful.load(self.extra[name], saved["extra"][name])

    def load_state_dict(self, saved: TorchCheckpoint, rolling_back: bool) -> None:
        """A rollback leaves loaders, generators, counters and metrics where they are."""
        self.model.load_state_dict(saved["model"])
        for optimizer, state in zip(self.optimizers, _as_list(saved["optimizer"]), strict=True):
            optimizer.load_state_dict(state)
        for weight, value in zip(TensorIndex(self.state).loose, saved["params"], strict=True):
            weight.detach().copy_(value)
        weights = [weight for own in self.optimizers for weight in weights_of(own)]
        for name, value in self.extra.items():
            if name not in saved["extra"]:
                continue
            state = saved["extra"][name]
            if rolling_back and isinstance(value, nn.Module):
                state.pop(stateful.SUMS, None)
            rewinds = isinstance(value, nn.Module | Optimizer | GradScaler)
            if rewinds or stateful.is_scheduler(value) or not rolling_back:
                stateful.load(value, state)
            elif name in self.dicts:
                keys = derived.averaged_keys(name, state, weights)
                stateful.load(value, {key: state[key] for key in keys})
            elif any(value is helper for helper in self.state.helpers):
                derived.take_back(value, partial(stateful.load, value, state), weights)


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _of_module(checkpoint: TorchCheckpoint, prefix: str) -> dict[str, Any]:
    return checkpoint["extra"][prefix] if prefix else checkpoint["model"]


def _unwrap(value: object) -> Any:
    if isinstance(value, nn.Module):
        return _compat.unwrap_model(value)
    return _compat.unwrap_optimizer(value) if isinstance(value, Optimizer) else value


def _is_data_source(value: object) -> bool:
    loader = isinstance(value, Iterable) and not isinstance(value, dict | nn.Module)
    return loader or isinstance(value, torch.Generator)


def _is_plain_state(value: object) -> bool:
    """Whether it is a dict, or an object such as a running normalizer."""
    if stateful.is_scheduler(value) or _is_data_source(value):
        return False
    others = nn.Module | Optimizer | GradScaler
    return isinstance(value, dict) or (hasattr(value, "__dict__") and not isinstance(value, others))


def _may_be_a_sum(value: object) -> bool:
    return stateful.is_metric(value) or (_is_plain_state(value) and _is_small_and_apart(value))


def _is_small_and_apart(value: object) -> bool:
    """Whether it holds only a few arrays and plain values, and so leads to no live object."""
    found = tree.leaves(vars(value), lambda node: not isinstance(node, dict | list | tuple))
    plain = torch.Tensor | np.ndarray | np.generic | int | float | str | None
    sizes = (
        getattr(leaf, "nbytes", 8) if isinstance(leaf, plain) else math.inf for _, leaf in found
    )
    return not hasattr(value, "__del__") and sum(sizes) < trial.KEPT_BYTES // 4
