"""Takes NaN out of Python state that is not guarded, such as a running baseline in a closure."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from lastgood.runtime.capture import Bindings, Capture, Items, Values
from lastgood.torch import raw


def newly_spoilt(earlier: Capture) -> tuple[Capture, list[str]]:
    """The part of a capture that holds NaN now, and its names.

    To restore it leaves all else as it is now, even other attributes of the same objects.
    """
    part = Capture()
    names: list[str] = []
    for entry, value in earlier.saved:
        if isinstance(entry, Bindings):
            now = entry.read()
            keys = [k for k in value if _has_nan(now.get(k)) and not _has_nan(value[k])]
            names += map(entry.name_of, keys)
            part.saved += [(entry, now | {key: value[key] for key in keys})] if keys else []
        elif isinstance(entry, Items | Values) and not entry.holds(value):
            held = entry.read() if isinstance(entry, Items) else [entry.owner]
            if any(map(_has_nan, held)):
                names.append(entry.name)
                part.saved.append((entry, value))
    return part, names


def _has_nan(value: Any) -> bool:
    if isinstance(value, Tensor):
        return raw.is_dense(value.detach()) and bool(value.isnan().any())
    if isinstance(value, np.ndarray | np.floating):
        return value.dtype.kind == "f" and bool(np.isnan(value).any())
    return isinstance(value, float) and math.isnan(value)
