"""Finds all that some functions and objects can reach, and so change."""

import array
import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from enum import Enum
from itertools import chain, islice
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from lastgood.diagnosis import frames
from lastgood.runtime import _compat, fence, streams
from lastgood.runtime.capture import (
    Attributes,
    Bindings,
    Bytes,
    Cell,
    Entry,
    Globals,
    Items,
    Length,
    Values,
)

Roots = Sequence[tuple[str, object]]  # each with its name

ATOMS = frozenset([int, float, complex, str, bytes, bool, type(None)])
CONTAINERS = (dict, list, set, deque)

MAX_OBJECTS = 200_000
_MAX_FAR = 100_000  # objects
_MAX_FOLLOWED = 1000  # items of a container. In a longer one, all but the newest are far
_NEWEST = 4
_MAX_MODULE_DEPTH = 3  # of a dotted name
_MAX_COPIED = 2**18  # items of a container
_MAX_COPIED_FAR = 2**22

# What these are told is on its way to a screen, a file or a server, so it is left to repeat.
_REPORTERS = frozenset(
    [
        *("logging", "absl", "loguru", "structlog", "tqdm", "rich", "matplotlib", "clu"),
        *("tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune", "clearml"),
        *("aim", "swanlab", "trackio", "dvclive"),
    ]
)


class TooMuchState(Exception):
    """A walk has met more than `MAX_OBJECTS`."""


class Walk:
    """The entries that can be reached from some roots, with those of the nearest first.

    It follows attributes, containers, closures, and the globals that the user's functions name. It
    stops at libraries' globals, at locks and loggers, and at the guard itself. A framework derives
    its own, for its arrays and for the objects that it looks after by itself.

    Args:
        shared: The ids of objects that another thread uses too, and that have been seen to change.

    Attributes:
        entries: By the id of what changes.
        objects: All that it has met, by id.
        nearest: The entries of the roots themselves: their attributes, closures and globals.
        at_fence: The entries that hold something which a rerun must not use.
        far: The keys of those that only `go_far` has found.

    Raises:
        TooMuchState: The roots lead to too many objects.
    """

    def __init__(self, roots: Roots, shared: Container[int] = ()) -> None:
        self.entries: dict[int, Entry] = {}
        self.objects: dict[int, object] = {}
        self.nearest: list[Entry] = []
        self.at_fence: list[Entry] = []
        self.far: set[int] = set()
        self._data: list[tuple[str, Any]] = []  # the ways into what is far
        self._rows: list[Iterator[tuple[str, Any]]] = []
        self._is_far = False
        self._items = 0  # in all containers so far
        self._roots = {id(root) for _, root in roots}
        self.shared = shared
        self._pending: deque[tuple[str, Any]] = deque()
        for name, root in roots:
            self.visit(name, root)
        self.nearest = [entry for entry in self.entries.values() if isinstance(entry, Bindings)]
        while self._pending:
            self.visit(*self._pending.popleft())
            if len(self.objects) > MAX_OBJECTS:
                raise TooMuchState

    def go_far(self) -> None:
        """Adds what is most often data, but may be a table that the step keeps for each sample.

        That is what lies in data sets and in long containers, up to a limit. Of the arrays there,
        it takes only a data set's own.
        """
        near = set(self.entries)
        max_objects = len(self.objects) + _MAX_FAR
        max_items = self._items + _MAX_COPIED_FAR
        self._is_far = True
        for name, value in self._data:
            if self._items < max_items:
                self._enter_object(name, value)
        for _ in range(len(self._pending)):
            self.visit(*self._pending.popleft())
        with_arrays = set(self.entries)
        rows = chain.from_iterable(self._rows)  # which grow meanwhile
        while len(self.objects) < max_objects and self._items < max_items:
            found = self._pending.popleft() if self._pending else next(rows, None)
            if found is None:
                break
            self.visit(*found)
        for key in self.entries.keys() - with_arrays:
            if isinstance(self.entries[key], Values):
                del self.entries[key]
        self.far |= self.entries.keys() - near

    @functools.cached_property
    def has_company(self) -> bool:
        """Whether another thread is running code of the user's."""
        return bool(shared_with_threads())

    def visit(self, name: str, value: Any) -> None:
        if type(value) not in ATOMS and id(value) not in self.objects:
            self.objects[id(value)] = value
            self.enter(name, value)

    def enter(self, name: str, value: Any) -> None:
        """Adds an object's own entries, and leaves what it refers to for later."""
        kind = type(value)
        if entry := self.leaf_entry(name, value):
            self.entries[id(value)] = entry
        elif kind is FunctionType:
            self._enter_function(value)
        elif kind is MethodType:
            self.visit(name, value.__self__)
            self.visit(name, value.__func__)
        elif issubclass(kind, type):
            self._enter_class(value)
        elif self.is_data_set(value):
            if not (self._is_far or self.has_company):
                self._data.append((name, value))
        elif id(value) in self._roots or not (self.is_opaque(value) or self.is_fenced(value)):
            self._enter_object(name, value)

    def leaf_entry(self, name: str, value: Any) -> Entry | None:
        """That of an array or a random generator, which lead to nothing else."""
        kind = type(value)
        if issubclass(kind, np.ndarray) and not issubclass(kind, np.memmap):
            if value.dtype == object:
                self._rows.append((name, item) for item in value.flat)
            return Values(name, value) if value.flags.writeable and value.dtype != object else None
        if kind in (bytearray, array.array) and len(value) <= _MAX_COPIED_FAR:
            return Bytes(name, value)
        return None if kind is ModuleType else streams.of(name, value)

    def is_data_set(self, value: object) -> bool:
        """Whether it is one of the user's, which a loader's thread may be reading."""
        return False

    def is_opaque(self, value: object) -> bool:
        """Whether it is left alone, with all that lies behind it."""
        kind = type(value)
        if issubclass(kind, (ModuleType, Enum, np.ndarray, np.generic, *fence.NEVER_WALKED)):
            return True
        if kind in CONTAINERS:
            return False
        known = kind_of(kind)
        is_shared = not known.is_users and fence.holds_a_lock(attributes_of(value).values())
        return known.is_left_alone or is_shared

    def is_fenced(self, value: object) -> bool:
        """Whether a rerun must stop before it uses this."""
        kind = type(value)
        if kind in ATOMS or id(value) in self._roots or issubclass(kind, type | ModuleType):
            return False
        if kind in CONTAINERS or id(value) in self.shared:
            return id(value) in self.shared
        known = kind_of(kind)
        attributes = attributes_of(value).values()
        return not known.is_left_alone and (
            fence.is_consumed(value)
            or fence.owns_a_worker(attributes)
            or (known.is_users and fence.holds_a_lock(attributes) and self.has_company)
        )

    def add(self, entry: Bindings | Items, key: object) -> None:
        """Adds an entry that holds other objects, under the id of `key`."""
        self.entries[id(key)] = entry
        if isinstance(entry, Bindings):
            named = self._near(entry.name_of, entry.read().items())
        else:
            named = self._near(lambda i: f"{entry.name}.{i}", [*enumerate(entry.read())])
        self._follow(entry, named)

    def _near(
        self, name_of: Callable[[Any], str], items: Collection[tuple[Any, Any]]
    ) -> Iterator[tuple[str, Any]]:
        """The items of a container that are followed at once. It leaves the others to `go_far`."""

        def named(part: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
            return ((name_of(key), value) for key, value in part if type(value) not in ATOMS)

        self._items += len(items)
        start = len(items) - _NEWEST if len(items) > _MAX_FOLLOWED else 0
        if start:
            self._rows.append(named(islice(items, start)))
        return named(islice(items, start, None))

    def _follow(self, entry: Entry, named: Iterable[tuple[str, Any]]) -> None:
        at_fence = False
        for name, value in named:
            self._pending.append((name, value))
            at_fence = at_fence or self._leads_to_fence(value)
        if at_fence and not self._is_far:
            self.at_fence.append(entry)

    def _leads_to_fence(self, value: object) -> bool:
        return self.is_fenced(value) or any(map(self._leads_to_fence, fence.parts_of(value)))

    def _enter_object(self, name: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            base: Any = next(base for base in CONTAINERS if issubclass(kind, base))
            length = base.__len__(value)
            if length > (_MAX_COPIED_FAR if self._is_far else _MAX_COPIED):
                self.entries[id(value)] = Length(name, value)
                if not self._is_far:
                    self._data.append((name, value))
            else:
                if id(value) in self.entries:  # by its length, so far
                    self.far.add(id(value))
                self.add((Bindings if issubclass(kind, dict) else Items)(name, value), value)
            if kind in CONTAINERS:
                return
        elif issubclass(kind, tuple):
            self._pending += self._near(lambda i: f"{name}.{i}", [*enumerate(value)])
        elif kind is MappingProxyType:
            self._pending += self._near(lambda key: f"{name}.{key}", value.items())
        elif issubclass(kind, functools.partial):
            self.visit(name, value.func)
            self._pending += ((name, value.args), (name, value.keywords))
        else:
            self._pending += ((name, part) for part in fence.parts_of(value))
        attributes = attributes_of(value)
        if attributes is not _NO_ATTRIBUTES and id(attributes) not in self.objects:
            self.objects[id(attributes)] = attributes
            self.add(Bindings(name, attributes), attributes)
        if slots := kind_of(kind).slots:
            entry = Attributes(name, value, slots)
            self.add(entry, entry if id(value) in self.entries else value)
        self._pending += ((name, base) for base in kind.__mro__ if kind_of(base).is_users)

    def _enter_class(self, kind: type) -> None:
        if not kind_of(kind).is_users:
            return
        data = []
        for name, value in vars(kind).items():
            if isinstance(value, FunctionType | staticmethod | classmethod | property):
                self.visit(name, getattr(value, "__func__", getattr(value, "fget", value)))
            elif not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
                data.append(name)
        if data and not issubclass(kind, Enum):
            self.add(Attributes(kind.__name__, kind, data), kind)

    def _enter_function(self, function: FunctionType) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if frames.is_ours(code.co_filename):
            return
        wrapped = vars(function).get("__wrapped__")
        # A step function is the user's, though it may be installed.
        is_step = id(function) in self._roots
        if is_step and wrapped:
            self._roots.add(id(wrapped))
        if frames.package_of(code.co_filename) is not None and (wrapped or not is_step):
            # A library's decorator keeps the user's function in its closure.
            for name, cell in cells:
                for inner in Cell(name, cell).read().values():
                    if type(inner) in (FunctionType, MethodType):
                        self.visit(name, inner)
            self.visit(function.__name__, wrapped)
            return
        for name, cell in cells:
            if id(cell) not in self.entries:
                self.add(Cell(name, cell), cell)
        self.add(Bindings(function.__name__, vars(function)), vars(function))
        if function.__defaults__ or function.__kwdefaults__:
            defaults = ["__defaults__", "__kwdefaults__"]
            self.add(Attributes(function.__name__, function, defaults), function)
        self._enter_globals(function.__globals__, _names_in(code))

    def _enter_globals(
        self, namespace: dict[str, Any], names: Sequence[str], depth: int = 0
    ) -> None:
        """Also those of the user's other modules, as in `config.step += 1`."""
        entry = self.entries.setdefault(id(namespace), Globals(namespace))
        if not isinstance(entry, Globals):
            return
        new = [name for name in names if name not in entry.names and not name.startswith("__")]
        entry.names += new
        self._follow(entry, ((name, namespace[name]) for name in new if name in namespace))
        for value in map(namespace.get, names):
            is_users = type(value) is ModuleType and _is_users_file(vars(value).get("__file__"))
            if is_users and depth < _MAX_MODULE_DEPTH:
                self._enter_globals(vars(value), names, depth + 1)


_NO_ATTRIBUTES: dict[str, Any] = {}


def attributes_of(value: object) -> dict[str, Any]:
    """Its `__dict__`. None of its own code runs, which for a proxy may do anything."""
    base: Any = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return _NO_ATTRIBUTES
    return found if isinstance(found, dict) else _NO_ATTRIBUTES


class Kind(NamedTuple):
    """What a walk asks about a class.

    Attributes:
        packages: Those in which it and its bases are defined.
        is_left_alone: Its objects are loggers, or the guard's own.
    """

    packages: frozenset[str]
    is_users: bool
    is_left_alone: bool
    slots: list[str]


_kinds: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()


def kind_of(cls: type) -> Kind:
    kind = _kinds.get(cls)
    if kind is None:
        packages = frozenset(str(base.__module__).partition(".")[0] for base in cls.__mro__)
        # A notebook's classes are in a module that has no file, and a loaded script's in none.
        module = sys.modules.get(str(cls.__module__))
        is_loose = cls.__module__ == "__main__" or (module is None and "__dict__" in dir(cls))
        is_users = is_loose or _is_users_file(getattr(module, "__file__", None))
        slotted = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
        slots = [n for items in slotted for n, v in items if type(v) is MemberDescriptorType]
        is_left_alone = not packages.isdisjoint(("lastgood", *_REPORTERS))
        kind = _kinds[cls] = Kind(packages, is_users, is_left_alone, slots)
    return kind


def _is_users_file(filename: object) -> bool:
    return isinstance(filename, str) and frames.package_of(filename) is None


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that a function names, or the functions inside it do."""
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return tuple(dict.fromkeys([*code.co_names, *(name for names in inner for name in names)]))


def shared_with_threads() -> set[int]:
    """The ids of the objects that the user's code in other threads has at hand."""
    shared: set[int] = set()
    for frame in _compat.frames_of_other_threads():
        code = frame.f_code
        if frames.package_of(code.co_filename) is None and code.co_name != "<module>":
            shared.update(map(id, frame.f_locals.values()))
            shared.update(map(id, map(frame.f_globals.get, code.co_names)))
    return shared
