"""What a run's helpers derive from the weights, and a rollback must take back with them.

Whatever else they hold moves on, such as a place in the data, a log or a clock.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from lastgood.torch import tree
from lastgood.torch.averages import AVERAGE, has_word
from lastgood.torch.state import TrainingState

# In the names of attributes: those that show that their owner judges scores, and the rest of that.
_JUDGES = frozenset(["best", "patience"])
_SCORES = _JUDGES | {"kth", "wait", "counter", "bad", "stale", "improvement", "min", "max", "stop"}
_PLACES = frozenset(["step", "steps", "batch", "batches", "epoch", "epochs"])


class _PartOfDict(NamedTuple):
    """Some items of a dict, with the methods of an object that has a state dict."""

    owner: dict[Any, Any]
    keys: Sequence[Any]

    def state_dict(self) -> dict[Any, Any]:
        return {key: self.owner[key] for key in self.keys}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        for key, item in state.items():
            self.owner[key] = item


def averages(state: TrainingState, weights: Sequence[Tensor]) -> list[Any]:
    """What holds a tensor for most of the weights, such as an EMA: helpers, and parts of dicts."""
    known = {id(owner) for owner, _ in state.ema}
    helpers = [own for own in state.helpers if id(own) not in known and is_average(own, weights)]
    dicts = [(name, own) for name, own in state.extra.items() if isinstance(own, dict)]
    parts = (_PartOfDict(own, averaged_keys(name, own, weights)) for name, own in dicts)
    return helpers + [part for part in parts if part.keys]


def is_average(helper: Any, weights: Sequence[Tensor]) -> bool:
    with suppress(Exception):  # it has no state dict, or none yet
        return _mirrors(helper.state_dict(), weights)
    return False


def averaged_keys(name: str, items: dict[Any, Any], weights: Sequence[Tensor]) -> list[Any]:
    """Those under which a dict keeps an average. A best model goes with its score, and stays."""

    def may_mirror(value: object) -> bool:
        """Anything much longer than a state dict is a log or a table, and slow to look through."""
        return isinstance(value, dict | list | tuple) and len(value) < 8 * len(weights) + 64

    if not may_mirror(items):
        return []
    if any(has_word(word, _JUDGES) for word in (name, *items) if isinstance(word, str)):
        items = {key: item for key, item in items.items() if has_word(f"{name} {key}", AVERAGE)}
    nested = [key for key, item in items.items() if may_mirror(item) and _mirrors(item, weights)]
    flat = {key: item for key, item in items.items() if isinstance(item, Tensor)}
    return [*nested, *flat] if _mirrors(flat, weights) else nested


def _mirrors(state: object, weights: Sequence[Tensor]) -> bool:
    """Whether it has a tensor of the same shape for most of the weights."""
    held = Counter(tensor.shape for _, tensor in tree.leaves(state, tree.is_tensor))
    return 2 * (held & Counter(weight.shape for weight in weights)).total() > len(weights)


def module_averages(helpers: Sequence[Any], model: nn.Module) -> list[tuple[object, str]]:
    """The parts of each average that keeps a copy of the model, as its owner and its attribute."""
    weights = list(model.parameters())
    own = set(map(id, weights))

    def is_copy(value: object) -> bool:
        is_other = isinstance(value, nn.Module) and not own >= {*map(id, value.parameters())}
        return is_other and is_average(value, weights)

    found: list[tuple[object, str]] = []
    for helper in helpers:
        attributes = vars(helper).items()
        copies = [name for name, value in attributes if is_copy(value)]
        if copies and is_average(helper, weights):
            numbers = [name for name, v in attributes if isinstance(v, int | float | Tensor)]
            found += [(helper, name) for name in (*copies, *numbers)]
    return found


def scores(state: TrainingState) -> list[tuple[object, str]]:
    """Each best score, count of patience or best checkpoint, as its owner and its attribute."""
    return [(helper, name) for helper in state.helpers for name in score_attributes(helper)]


def take_back(helper: object, load: Callable[[], object], weights: Sequence[Tensor]) -> None:
    """For a rollback to a checkpoint. `load` gives the helper all of its state from there."""
    if is_average(helper, weights):
        load()
    elif names := score_attributes(helper):
        others = {name: value for name, value in vars(helper).items() if name not in names}
        load()
        vars(helper).update(others)


def has_scores(helper: object) -> bool:
    return bool(score_attributes(helper))


def score_attributes(helper: object) -> Sequence[str]:
    attributes = getattr(helper, "__dict__", {})
    if attributes.get("monitor", "") is None:
        return ()  # a `ModelCheckpoint` that calls its newest file the best
    return [name for name in _score_names(tuple(attributes)) if _is_small(attributes[name])]


@functools.lru_cache(64)
def _score_names(names: tuple[str, ...]) -> list[str]:
    judges = any(has_word(name, _JUDGES) for name in names)
    return [
        name for name in names if judges and has_word(name, _SCORES) and not _counts_steps(name)
    ]


def _counts_steps(name: str) -> bool:
    return has_word(name, _PLACES) and not has_word(name, _JUDGES | {"bad"})


def _is_small(value: object) -> bool:
    """Whether it is made of scalars, as a table of scores is, and no kept model."""
    leaves = tree.leaves(value, lambda node: not isinstance(node, dict | list | tuple))
    plain = int | float | str | None
    return all(isinstance(leaf, plain) or getattr(leaf, "ndim", None) == 0 for _, leaf in leaves)
