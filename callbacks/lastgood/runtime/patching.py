"""The one way in which this package changes a framework's objects.

Each framework's `_compat.py` declares what may be patched, and `docs/patches.md` lists it all.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple, Self

from lastgood.core import extras

# Called in place of a patched method, with the original first and then the call's arguments.
Around = Callable[..., Any]

_ABSENT = object()


class PatchPoint(NamedTuple):
    """An attribute that may be patched, and the kind of object that has it."""

    owner: str
    attribute: str


def require_patch_points(declared: Mapping[str, object], owners: Iterable[object]) -> None:
    """Raises if the installed framework lacks something that is patched, now or later in the run.

    Args:
        declared: The names of a `_compat` module, among which are its patch points.
        owners: Objects, classes or modules. Each must have the points of its kind.
    """
    points = [value for value in declared.values() if isinstance(value, PatchPoint)]
    missing: dict[str, str] = {}
    for owner in owners:
        kinds = _kinds(owner)
        for point in points:
            if point.owner in kinds and not hasattr(owner, point.attribute):
                missing[".".join(point)] = kinds[point.owner]
    if missing:
        raise NotImplementedError(
            f"lastgood cannot guard a run with {extras.installed(missing.values())}, which lacks "
            f"what the guard must patch: {', '.join(missing)}. {extras.OTHER_VERSION}"
        )


def _kinds(owner: object) -> dict[str, str]:
    """The names by which a patch point may refer to `owner`, each with the module that has it."""
    if isinstance(owner, ModuleType):
        return {owner.__name__: owner.__name__}
    kind = owner if isinstance(owner, type) else type(owner)
    return {base.__name__: base.__module__ for base in kind.__mro__}


class Patches:
    """Patches on single objects, which `remove` or the end of a `with` block takes off together.

    A pickle or a deep copy of a patched object behaves as if unpatched, unless the patches are
    `lasting`. Those are never taken off, and a lasting wrapper replaces an earlier one.
    """

    def __init__(self, lasting: bool = False) -> None:
        self._lasting = lasting
        self._applied: dict[tuple[int, str], tuple[object, object, object]] = {}
        self._deferred: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def wrap(self, owner: object, point: PatchPoint, around: Around) -> None:
        """Makes calls to the method go to `around`, unless these patches already wrap it."""
        if (id(owner), point.attribute) in self._applied:
            return
        current = vars(owner).get(point.attribute)
        if self._lasting and isinstance(current, MethodWrapper) and current.lasting:
            current.around = around
        else:
            self.replace(owner, point, MethodWrapper(owner, point.attribute, around, self._lasting))

    def replace(self, owner: object, point: PatchPoint, value: object) -> None:
        """Gives the attribute another value."""
        previous = vars(owner).get(point.attribute, _ABSENT)
        self._applied.setdefault((id(owner), point.attribute), (owner, previous, value))
        setattr(owner, point.attribute, value)

    def defer(self, undo: Callable[[], None]) -> None:
        """Has `remove` call `undo` first, for a hook that must come off with these patches."""
        if undo not in self._deferred:
            self._deferred.append(undo)

    def remove(self) -> None:
        """A wrapper that somebody has wrapped in turn stays, and passes its calls through."""
        while self._deferred:
            self._deferred.pop()()
        while self._applied:
            (_, attribute), (owner, previous, value) = self._applied.popitem()
            if isinstance(value, MethodWrapper):
                value.around = None
                if vars(owner).get(attribute) is not value:
                    continue
            if previous is _ABSENT:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, previous)


class MethodWrapper:
    """Stands in for a bound method, with its name and attributes. Unlike a closure, it pickles."""

    def __init__(self, owner: object, name: str, around: Around, lasting: bool) -> None:
        original = getattr(owner, name)
        vars(self).update(getattr(original, "__dict__", ()))
        self.__wrapped__ = original
        self.__name__ = name
        self.around: Around | None = around
        self.lasting = lasting
        self._original = original
        self._inherited = None if name in vars(owner) else (owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self._original(*args, **kwargs)
        return self.around(self._original, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        original = self._original
        if self._inherited:
            # A bound method is unpickled by its name, which may lead back to this wrapper.
            owner, name = self._inherited
            original = functools.partial(getattr(type(owner), name), owner)
        around = self.around if self.lasting else None
        return dict(around=around, lasting=self.lasting, _original=original, _inherited=None)

    @property
    def __func__(self) -> Callable[..., Any]:
        """The function of a bound method, which an LR scheduler takes from `optimizer.step`."""

        @functools.wraps(getattr(self._original, "__func__", self._original))
        def function(owner: object, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        return function
