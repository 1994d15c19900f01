"""The arguments that all guards share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from lastgood.core import arguments
from lastgood.core.incident import Incident
from lastgood.core.policy import Policy

OnIncident = Callable[[Incident], object]


@dataclass(frozen=True)
class GuardOptions:
    """The checked arguments of a guard. `docs/api.md` says what each means."""

    policy: Policy
    diagnose: bool
    ignore: tuple[str, ...]
    every_n_train_steps: int | None
    keep: int
    on_incident: OnIncident | None
    low_memory: bool
    late: bool


def validate_options(
    policy: Policy | Mapping[str, Any] | None,
    diagnose: bool,
    ignore: Iterable[str],
    every_n_train_steps: int | None,
    keep: int,
    on_incident: OnIncident | None,
    low_memory: bool,
    late: bool = False,
) -> GuardOptions:
    if on_incident is not None and not callable(on_incident):
        raise TypeError(f"`on_incident` must be a function of an Incident, not {on_incident!r}.")
    if every_n_train_steps is not None:
        every_n_train_steps = arguments.count("every_n_train_steps", every_n_train_steps)
    return GuardOptions(
        _as_policy(policy),
        arguments.flag("diagnose", diagnose),
        arguments.patterns("ignore", ignore),
        every_n_train_steps,
        arguments.count("keep", keep, least=1),
        on_incident,
        arguments.flag("low_memory", low_memory),
        arguments.flag("late", late),
    )


def _as_policy(policy: object) -> Policy:
    if isinstance(policy, Policy | None):
        return policy or Policy()
    if not isinstance(policy, Mapping):
        raise TypeError(
            "`policy` must be a lastgood.Policy, such as Policy.halt(), or a mapping of its "
            f"arguments, not {policy!r}."
        )
    known = [field.name for field in fields(Policy)]
    for name in policy:
        if name not in known:
            raise TypeError(f"`policy` has no {name!r}. Its keys may be {', '.join(known)}.")
    return Policy(**policy)


def check_extra(extra: object, example: str) -> dict[str, Any]:
    """A guard's `extra`, as a dict of its own."""
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"`extra` must be a dict, such as {example}, not {extra!r}.")
    for name in extra or ():
        if not isinstance(name, str) or not name:
            raise TypeError(f"The keys of `extra` must be names, not {name!r}.")
    return dict(extra or {})
