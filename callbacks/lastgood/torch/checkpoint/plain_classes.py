"""The classes that a resume admits besides those of `weights_only=True`: those that are only data.

Loading one runs none of its author's code, and imports nothing.
"""

import argparse
import dataclasses
import pathlib
import sys
import types
from collections.abc import Iterable
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any

import numpy as np
import torch

# What an array of numbers is pickled with.
_ARRAY_PARTS = (np.ndarray, np.dtype, np.empty(0).__reduce__()[0])
_NUMBER_TYPES = list(dict.fromkeys(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"))
_PATHS = (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_HOOKS = ("__post_init__", "__setstate__", "__new__", "__getattr__", "__del__")


def refused(names: Iterable[str]) -> list[str]:
    """Of the full names that `weights_only=True` would refuse, those that a resume does too."""
    return sorted(name for name in names if _find(name) is None)


def admitting(names: Iterable[str]) -> AbstractContextManager[None]:
    """A block in which `torch.load` takes the plain classes among these."""
    found: list[Any] = [(kind, name) for name in names if (kind := _find(name)) is not None]
    if any(kind is np.dtype for kind, _ in found):
        # The block would end by taking back what the user has allowed for good.
        found += set(_NUMBER_TYPES) - set(torch.serialization.get_safe_globals())
    return torch.serialization.safe_globals(found)


def _find(full_name: str) -> Any:
    module, _, name = full_name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_known = any(found is known for known in (*_ARRAY_PARTS, *_PATHS, *_NAMESPACES))
    return found if is_known or (isinstance(found, type) and _is_record(found)) else None


def _is_record(kind: type) -> bool:
    """Whether it is an enum, a named tuple or a dataclass, with nothing that loading would run."""
    own = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "enum", "typing")]
    if issubclass(kind, Enum):
        return not any("_missing_" in vars(base) for base in own)
    if issubclass(kind, tuple):
        return len(own) == 1 and "_fields" in vars(kind)
    if not dataclasses.is_dataclass(kind):
        return False
    # The code of an `__init__` that `dataclass` has made is in no file.
    is_generated = (
        getattr(getattr(kind.__init__, "__code__", None), "co_filename", "") == "<string>"
    )
    return is_generated and not any(hook in vars(base) for base in own for hook in _HOOKS)
