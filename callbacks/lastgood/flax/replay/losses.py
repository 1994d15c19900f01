"""Finds the loss in a jaxpr of a step that does not say which of its results that is."""

import re
from collections import defaultdict

from jax.extend.core import Jaxpr, JaxprEqn, Var

from lastgood.diagnosis import frames
from lastgood.diagnosis.frames import Frame
from lastgood.flax import _compat

_PASS = re.compile(r"(jvp|transpose)\(")


def differentiated_values(jaxpr: Jaxpr) -> set[int]:
    """The ids of the scalars that a forward pass ends in: the loss, and any metrics beside it.

    A forward pass also saves values for the backward pass, and those lead nowhere else.
    """
    passes = {id(equation): _pass_of(equation) for equation in jaxpr.eqns}
    if "transpose" not in passes.values():
        return set()
    readers: dict[int, list[JaxprEqn]] = defaultdict(list)
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            readers[id(atom)].append(equation)
    backward_only = {key for key, name in passes.items() if name == "transpose"}
    ends = set()
    for equation in (eqn for eqn in reversed(jaxpr.eqns) if passes[id(eqn)] == "jvp"):
        saved = []
        for var in equation.outvars:
            others = [reader for reader in readers[id(var)] if id(reader) not in backward_only]
            saved.append(bool(readers[id(var)]) and not others)
            goes_on = any(passes[id(reader)] == "jvp" for reader in others)
            if _is_scalar(var) and not (saved[-1] or goes_on):
                ends.add(id(var))
        if all(saved):
            backward_only.add(id(equation))
    return ends or _result_of_last_call([e for e in jaxpr.eqns if passes[id(e)] == "jvp"])


def _result_of_last_call(forward: list[JaxprEqn]) -> set[int]:
    """For a loss that its own derivative reads, as that of a square root or `exp` does."""
    last = [equation for equation in forward if _caller(equation) == _caller(forward[-1])]
    scalars = [id(var) for equation in last for var in equation.outvars if _is_scalar(var)]
    return set(scalars[:1])


def _caller(equation: JaxprEqn) -> Frame | None:
    stack = [Frame(*frame) for frame in _compat.traced_frames(equation)]
    user = frames.user_index(stack)
    return None if user is None else stack[user]


def _is_scalar(var: Var) -> bool:
    return getattr(var.aval, "shape", None) == ()


def _pass_of(equation: JaxprEqn) -> str | None:
    """That of the outermost derivative, since a loss may itself hold one."""
    match = _PASS.search(_compat.name_stack(equation))
    return match[1] if match else None
