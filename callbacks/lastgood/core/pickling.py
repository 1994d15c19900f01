"""A pickler for a failing batch, whose classes may never have been meant to be pickled."""

import gc
import pickle
from types import FunctionType
from typing import Any


class Pickler(pickle.Pickler):
    """Also takes local classes and functions, and objects that answer for any attribute."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            if "<" in value.__qualname__:
                return find_live, (value.__module__, value.__qualname__)
            return NotImplemented
        kind = type(value)
        if hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
            # Loading asks the still empty object for `__setstate__`, which may recurse for ever.
            reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            if isinstance(reduced, tuple) and reduced[2:] and isinstance(reduced[2], dict):
                return (*reduced, None, None)[:5] + (set_attributes,)  # noqa: RUF005
        return NotImplemented


def find_live(module: str, qualname: str) -> object:
    """The class or function of that name that the loading process has made."""
    for candidate in reversed(gc.get_objects()):
        if issubclass(type(candidate), type | FunctionType) and (
            getattr(candidate, "__module__", None) == module and candidate.__qualname__ == qualname
        ):
            return candidate
    raise pickle.UnpicklingError(f"The batch needs {module}.{qualname}. Define that first.")


def set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)
