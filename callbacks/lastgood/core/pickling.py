"""A pickler for a failing batch, whose classes may never have been meant to be pickled."""

import inspect
import pickle
import sys
import traceback
from contextlib import suppress
from operator import attrgetter
from types import CellType, CodeType, FunctionType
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
    """The class or function of that name that the loading process has made, or can make.

    A function that nothing at hand refers to is made anew, without its closure's values.
    """
    namespace = vars(sys.modules.get(module, pickle))
    at_hand = [v for frame, _ in traceback.walk_stack(None) for v in frame.f_locals.values()]
    for found in (*at_hand, *namespace.values(), *reversed(_subclasses(object))):
        is_code = issubclass(type(found), type | FunctionType)
        if is_code and (getattr(found, "__module__", None), found.__qualname__) == (
            module,
            qualname,
        ):
            return found
    with suppress(AttributeError):
        outer = attrgetter(qualname.partition(".<locals>")[0])(sys.modules.get(module))
        for code in _codes_in(inspect.unwrap(outer).__code__):
            if code.co_qualname == qualname and code.co_flags & inspect.CO_NEWLOCALS:
                cells = tuple(CellType() for _ in code.co_freevars)
                return FunctionType(code, namespace, closure=cells)
    raise pickle.UnpicklingError(f"The batch needs {module}.{qualname}. Define that first.")


def _subclasses(base: type) -> list[type]:
    direct: list[type] = type.__subclasses__(base)
    return [found for kind in direct for found in (kind, *_subclasses(kind))]


def _codes_in(code: CodeType) -> list[CodeType]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [found for const in inner for found in (const, *_codes_in(const))]


def set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)
