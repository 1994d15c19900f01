"""Says where in the user's code an equation of a jaxpr comes from."""

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.extend.core import JaxprEqn

from lastgood.diagnosis import frames
from lastgood.diagnosis.frames import Frame
from lastgood.diagnosis.provenance import OpLocation
from lastgood.flax import _compat
from lastgood.flax.hook.update import check_update

_SITE = re.compile(r"lastgood_site_(\d+)")
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|jit)\(|\)")
_NOT_MODULES = {"", "rematted_computation", "checkpoint", "while", "body", "cond"}

# Numbered, because a traced function keeps the names of its scopes for as long as JAX caches it.
_sample_sites: list[tuple[str, Frame | None]] = []


class Scope(NamedTuple):
    """The equations around one, outermost first, and the iteration of the innermost loop."""

    equations: tuple[JaxprEqn, ...] = ()
    iteration: int | None = None

    def inside(self, equation: JaxprEqn, iteration: int | None = None) -> "Scope":
        innermost = self.iteration if iteration is None else iteration
        return Scope((*self.equations, equation), innermost)

    def names(self, equation: JaxprEqn) -> str:
        """The named scopes and the transformations around an equation."""
        return "/".join(map(_compat.name_stack, (*self.equations, equation)))

    def is_in_forward_pass(self, equation: JaxprEqn) -> bool:
        names = self.names(equation)
        return "jvp(" in names and "transpose(" not in names


class EquationLocator:
    """Locates the equations of one replay.

    Args:
        entry: The code that starts the step. Frames further out are not part of it.
        objects: The state's NNX objects, for the paths of their modules.
        hidden: The loss is finite.
    """

    def __init__(self, entry: CodeType, objects: Sequence[nnx.Pytree], hidden: bool) -> None:
        self._hidden = hidden
        self.saw_numpyro = False
        self._entry = entry
        self._keys: dict[Any, int] = {}
        self._modules = [
            (".".join(map(str, path)), getattr(type(node).__call__, "__code__", None))
            for root in objects
            for path, node in nnx.iter_graph(root)
            if isinstance(node, nnx.Module) and callable(node)
        ]

    def locate(self, equation: JaxprEqn, scope: Scope) -> OpLocation:
        stack = self._stack(equation, scope)
        names = scope.names(equation)
        user = frames.user_index(stack)
        if self._hidden and user is not None:
            user = _outside_custom_rule(stack, user)
        frame = None if user is None else stack[user]
        site = None
        function = _library_function(stack[:user])
        if sampled := _SITE.findall(names):
            site, statement = _sample_sites[int(sampled[-1])]
            frame = statement or frame
        self.saw_numpyro |= any(frames.package_of(f.code.co_filename) == "numpyro" for f in stack)
        return OpLocation(
            equation.primitive.name,
            frame,
            function,
            derivative="transpose(" in names and "rematted_computation" not in names,
            module=self._nnx_path(stack) or _linen_path(_SITE.sub("", names)),
            iteration=scope.iteration,
            site=site,
            library=frames.library_frame(stack[:user]),
        )

    def is_in_optimizer(self, equation: JaxprEqn, scope: Scope) -> bool:
        """Whether it is part of the hook, or of an update by Optax."""
        stack = self._stack(equation, scope)
        in_hook = any(frame.code is check_update.__code__ for frame in stack)
        return in_hook or any(name.startswith("update") for name in _in_optax(stack))

    def key(self, equation: JaxprEqn, scope: Scope) -> int:
        """The same each time that a loop, compiled or unrolled, passes through one place."""
        outer = tuple(map(id, scope.equations))
        if (outer, id(equation)) not in self._keys:
            stack = tuple(self._stack(equation, scope))
            key = equation.primitive, stack, scope.names(equation), str(equation.outvars[0].aval)
            self._keys[outer, id(equation)] = hash(key)
        return self._keys[outer, id(equation)]

    def _stack(self, equation: JaxprEqn, scope: Scope) -> list[Frame]:
        """From the inside out, as far as the step's entry."""
        stack: list[Frame] = []
        for outer in (equation, *reversed(scope.equations)):
            stack += takewhile(lambda frame: frame.code is not self._entry, frames_of(outer))
        return stack

    def _nnx_path(self, stack: list[Frame]) -> str | None:
        """NNX names no scopes. The class narrows it down, and then the names that callers use."""
        codes = {code for _, code in self._modules}
        calls = [i for i, frame in enumerate(stack) if frame.code in codes]
        if not calls:
            return None
        paths = [path for path, code in self._modules if code is stack[calls[0]].code]
        for name in (stack[i + 1].callee for i in calls if i + 1 < len(stack)):
            paths = [path for path in paths if name in path.split(".")] or paths
        return paths[0] or None if len(paths) == 1 else None


def frames_of(equation: JaxprEqn) -> list[Frame]:
    return [Frame(*frame) for frame in _compat.traced_frames(equation)]


def applies_update(equation: JaxprEqn) -> bool:
    """Whether it is the addition in `optax.apply_updates`."""
    return equation.primitive.name == "add" and "apply_updates" in _in_optax(frames_of(equation))


def _in_optax(stack: list[Frame]) -> list[str]:
    """The names of its functions among these."""
    return [f.code.co_name for f in stack if frames.package_of(f.code.co_filename) == "optax"]


@contextmanager
def naming_sample_sites() -> Iterator[None]:
    """NumPyro computes densities after the model has returned, where no frame shows the site."""
    from numpyro.primitives import Messenger

    class Namer(Messenger):  # type: ignore[misc]
        """Puts the methods of each sample site's distribution in a named scope."""

        def process_message(self, message: dict[str, Any]) -> None:
            if message["type"] != "sample":
                return
            entry = message["name"], frames.users_frame(frames.stack())
            if entry not in _sample_sites:
                _sample_sites.append(entry)
            scope = jax.named_scope(f"lastgood_site_{_sample_sites.index(entry)}")
            # On a copy, since the distribution may be a constant that outlives the trace.
            distribution = copy.copy(message["fn"])
            message["fn"] = distribution
            for method in ("log_prob", "sample_with_intermediates"):
                setattr(distribution, method, scope(getattr(distribution, method)))

    # The setting is part of JAX's cache key, so a jitted step is traced afresh, under the handler.
    with Namer(), jax.numpy_rank_promotion("warn"), warnings.catch_warnings(action="ignore"):
        yield


def _outside_custom_rule(stack: list[Frame], user: int) -> int:
    """For a hand-written derivative, the line to show is the one that calls the function."""
    for index in range(user, len(stack)):
        if stack[index].code.co_qualname in ("custom_jvp.__call__", "custom_vjp.__call__"):
            caller = frames.user_index(stack[index:])
            return user if caller is None else index + caller
    return user


def _library_function(stack: list[Frame]) -> str | None:
    """Where the user's line says little: the optimizer, layer or density at work inside it."""
    for frame in stack:
        package = frames.package_of(frame.code.co_filename)
        name = frame.code.co_qualname
        if package == "optax" and name.endswith(".update_fn"):
            return name.partition(".")[0]
        if package in ("flax", "equinox") and re.fullmatch(r"[A-Z]\w*\.__call__", name):
            return None if name.startswith(("Jit", "Module")) else name.partition(".")[0]
        if package == "numpyro" and name.endswith(".log_prob"):
            return "log_prob"
    return None


def _linen_path(names: str) -> str | None:
    """`transpose(jvp(Net))/jvp(Net)/enc` is `enc`: the root's name is no part of a path."""
    parts = [part for part in _TRANSFORM.sub("", names).split("/") if part not in _NOT_MODULES]
    # A block that is recomputed repeats the path up to it.
    start = max((i for i, part in enumerate(parts) if part == parts[0]), default=0)
    modules = [part.partition(".")[0] for part in parts[start + 1 :] if not part.startswith("eqx.")]
    return ".".join(dict.fromkeys(modules)) or None
