"""A dict of the loop's as it was when a batch was drawn, for a save ahead of that batch's step."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_ITEMS = 4096  # of a container or an array that is copied at each draw

# The `copy` of a subclass may lose its class.
_CONTAINERS = (dict, Counter, defaultdict, OrderedDict, list, set, np.ndarray)


def held(live: Any, copy_other: Callable[[Any], Any] = lambda item: item) -> Any:
    """A copy of a dict, and of what the loop may count in place within it.

    A long container, such as a log of every step, would take ever longer to copy, and is shared.
    For the same reason, a list's items are not looked into.

    Args:
        copy_other: Is given each value that is neither a standard container nor a NumPy array.
    """
    copy = live.copy()
    for key, item in live.items() if len(live) <= MAX_ITEMS else ():
        if type(item) not in _CONTAINERS:
            copy[key] = copy_other(item)
        elif (item.size if isinstance(item, np.ndarray) else len(item)) <= MAX_ITEMS:
            copy[key] = held(item, copy_other) if isinstance(item, dict) else item.copy()
    return copy
