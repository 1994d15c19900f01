"""The model, optimizers and `extra` of a hand-written loop, as parts and as a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lastgood.torch import _compat
from lastgood.torch.checkpoint import files
from lastgood.torch.state import TensorIndex, TrainingState


class LoopObjects:
    def __init__(self, model: Any, optimizer: Any, extra: Mapping[str, Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"`model` must be an nn.Module, not {type(model).__name__}. Put several in an "
                "nn.ModuleDict, or in `extra=`."
            )
        self._several = isinstance(optimizer, list | tuple)
        given = list(optimizer) if self._several else [optimizer]
        if not given or not all(isinstance(o, Optimizer) for o in given):
            raise TypeError(
                f"`optimizer` must be an optimizer, or a list of them, not {optimizer!r}."
            )
        if not isinstance(extra, Mapping | None):
            raise TypeError(f'`extra` must be a dict, such as {{"scheduler": s}}, not {extra!r}.')
        self.model = _compat.bare_model(model)
        self.extra = {name: _bare(value) for name, value in (extra or {}).items()}
        self.optimizers = [_bare(o) for o in given]
        scaler = _compat.fabric_scaler(given[0])
        if scaler is not None and not any(scaler is value for value in self.extra.values()):
            self.extra["fabric_scaler"] = scaler
        for name, value in self.extra.items():
            _require_storable(name, value)

        self._first = next(self.model.parameters(), torch.empty(0))
        self._sources = {name: v for name, v in self.extra.items() if _is_source(v)}
        values = list(self.extra.values())
        self.generators = [value for value in values if isinstance(value, torch.Generator)]
        modules = {
            name: value for name, value in self.extra.items() if isinstance(value, nn.Module)
        }
        schedulers = [value for value in values if _is_scheduler(value)]
        self.parts = TrainingState(
            {"": self.model, **modules},
            self.optimizers + [value for value in values if isinstance(value, Optimizer)],
            schedulers=schedulers,
            hand_stepped=schedulers,
            scalers=[v for v in values if isinstance(v, torch.amp.GradScaler) and v.is_enabled()],
            wrappers=[model, *(v for v in (extra or {}).values() if isinstance(v, nn.Module))],
        )

    @property
    def device(self) -> torch.device:
        if self._first.is_meta:
            self._first = next(self.model.parameters())
        return self._first.device

    def sources(self) -> dict[str, Any]:
        """The state of the loaders and generators."""
        return {name: _state_of(value) for name, value in self._sources.items()}

    def state_dict(self, sources: dict[str, Any]) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {
            "model": self.model.state_dict(),
            "optimizer": optimizers if self._several else optimizers[0],
            "extra": {
                n: sources[n] if n in sources else _state_of(v) for n, v in self.extra.items()
            },
            "params": [weight.detach() for weight in TensorIndex(self.parts).loose],
        }

    def misfit(self, saved: dict[str, Any]) -> str | None:
        """Looked for ahead of loading, so that a checkpoint which does not fit changes nothing."""
        if missing := [name for name in self.extra if name not in saved["extra"]]:
            return f"it has no extra {missing[0]!r}"
        states = (
            saved["optimizer"] if isinstance(saved["optimizer"], list) else [saved["optimizer"]]
        )
        theirs = [[len(group["params"]) for group in state["param_groups"]] for state in states]
        ours = [[len(group["params"]) for group in o.param_groups] for o in self.optimizers]
        for prefix, module in self.parts.modules.items():
            state, live = saved["extra"][prefix] if prefix else saved["model"], module.state_dict()
            if differing := sorted(state.keys() ^ live.keys()):
                return f"only one of the two has {differing[0]}"
            for name, weight in module.named_parameters():
                sized = name in state and not nn.parameter.is_lazy(weight)
                if sized and state[name].shape != weight.shape:
                    return f"{name} has shape {tuple(state[name].shape)}, not {tuple(weight.shape)}"
        if theirs != ours:
            return f"its optimizers' groups have {theirs} parameters, not {ours}"
        return None

    def load_state_dict(self, saved: dict[str, Any], rolling_back: bool) -> None:
        """A rollback leaves loaders, generators and counters where they are."""
        self.model.load_state_dict(saved["model"])
        states = (
            saved["optimizer"] if isinstance(saved["optimizer"], list) else [saved["optimizer"]]
        )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        for weight, value in zip(TensorIndex(self.parts).loose, saved["params"], strict=True):
            weight.detach().copy_(value)
        for name, value in self.extra.items():
            rewinds = isinstance(value, nn.Module | Optimizer | torch.amp.GradScaler)
            if rewinds or _is_scheduler(value) or not rolling_back:
                _load(value, saved["extra"][name])


def _bare(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return _compat.bare_model(value)
    # Fabric's and Accelerate's wrappers end in a call to the real optimizer's `step`.
    if isinstance(value, Optimizer) and type(value).__module__.startswith(
        ("lightning", "accelerate")
    ):
        return getattr(value, "optimizer", value)
    return value


def _is_scheduler(value: Any) -> bool:
    if isinstance(value, nn.Module | Optimizer):
        return False
    named = "schedul" in type(value).__name__.lower()
    return hasattr(value, "state_dict") and (named or hasattr(value, "optimizer"))


def _is_source(value: Any) -> bool:
    loader = isinstance(value, Iterable) and not isinstance(value, dict | nn.Module)
    return loader or isinstance(value, torch.Generator)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    return value.state_dict() if hasattr(value, "state_dict") else dict(value)


def _load(value: Any, state: Any) -> None:
    if isinstance(value, torch.Generator):
        value.set_state(state)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    else:
        value.update(state)


def _require_storable(name: object, value: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"The keys of `extra` must be names, not {name!r}.")
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (stateful or isinstance(value, dict | torch.Generator)):
        raise TypeError(
            f"`extra[{name!r}]` is a {type(value).__name__}, which cannot be resumed in place. It "
            "needs `state_dict` and `load_state_dict`; keep plain values in a dict."
        )
    # Asking a loader for its state would start it.
    if isinstance(value, dict) or _is_scheduler(value):
        try:
            refused = ", ".join(files.packed(_state_of(value))[1])
        except Exception as error:
            refused = f"something that cannot be saved ({error})"
        if refused:
            raise TypeError(
                f"`extra[{name!r}]` holds {refused}, so its checkpoints would not open under "
                "weights_only=True. Keep its state to tensors and plain values."
            )
