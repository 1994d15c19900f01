"""Lets `flax.serialization` load what was saved before the hook was added."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flax import serialization

from lastgood.flax.hook.record import FIELD

StateDict = dict[str, Any]


def register(kind: type, fields_from: Callable[[StateDict], StateDict]) -> None:
    """`fields_from` turns a state dict with no record into one for the other fields of `kind`."""

    def load(target: Any, stored: StateDict) -> Any:
        if FIELD not in stored:
            stored = {**fields_from(stored), FIELD: _save(target)[FIELD]}
        fields = data_fields(target)
        unknown = sorted(stored.keys() - fields.keys())
        if unknown:
            raise ValueError(f"The state dict has {unknown}, and {kind.__name__} has not.")
        return dataclasses.replace(target, **serialization.from_state_dict(fields, stored))

    serialization.register_serialization_state(kind, _save, load, override=True)


def _save(state: Any) -> StateDict:
    return serialization.to_state_dict(data_fields(state))


def data_fields(state: Any) -> dict[str, Any]:
    """The fields of a Flax dataclass that are not static."""
    fields = (f for f in dataclasses.fields(state) if f.metadata.get("pytree_node", True))
    return {field.name: getattr(state, field.name) for field in fields}
