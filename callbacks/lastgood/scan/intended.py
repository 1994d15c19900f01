"""Tells values that are meant to be non-finite from damage.

A guard's checkpoint records the infinities that its run began with. Elsewhere, names and values
decide.

Healthy are -Inf in a tensor that is named as a mask, that has only a few other values, or that it
fills as a triangle; an infinite best, minimum, maximum or bound; a scalar of a scheduler, a
callback or a line search; and plain Python numbers outside of `params` and an optimizer's state.
Any infinity in a weight, a kernel, a 1-D bias or a moment is damage, and so is NaN in a tensor.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from lastgood.runtime.state_dict import load_infinities
from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Block, StoredTensor

_WRAPPERS = ("state_dict", "current_model_state", "model", "extra")

_FEW = 4  # distinct finite values in a mask

# Each of these matches a whole part of a dotted name, in snake case.
_WEIGHT = re.compile(
    r"(.*_)?(weights?|kernel|embeddings?|gamma|beta)(_[gv]|_orig|_[a-z]+_l\d.*)?"
    r"|[wb]\d*|scale|running_(mean|var)|mean|var"
)
_OPTIMIZER = re.compile(r"(.*_)?(opt|optim|optimizers?)(_.*|\d+)?|param_groups")
_MOMENT = re.compile(r"(max_)?exp_(avg|inf).*|momentum_buffer|square_avg|sum_of_squares")
_OPTAX_MOMENT = re.compile(r"mu|nu|trace|v|v_row|v_col")
_BOOKKEEPING = re.compile(
    r"callbacks?|.*schedul(e|er|ers)(_.*)?|sched|.*plateau.*|early_?stop.*|l_?bfgs.*|line_?search.*"
    r"|(.*_)?observer|hyper_?param(eter)?s|hparams|config|cfg|args"
    r"|best(_(metrics?|scores?|loss(es)?|results?|values?))?"
)
_RECORD = re.compile(
    r"(.*_)?(best|worst|worse|lowest|highest)(?!.*_(weights?|params?|bias|kernel|w)$)(_.*)?"
    r"|(min|max)_.*(loss|score|error|metric|reward|return)(es|s)?"
    r"|(.*_)?(min|max|minimum|maximum)(_(val|value|seen|norm|so_far)s?)?"
    r"|(decrease|curvature)_error"
)
_BOUND = re.compile(r"(.*_)?(low|high|lower|upper|bounds?|limits?|clip|clamp)")
_MASK = re.compile(r".*masks?(_(\d+|buffer|cache|matrix))?|.*(causal|alibi)(_bias)?|att\w*_bias")
_FILL = re.compile(r"(.*_)?(mask|masked|fill|pad)_(value|bias)|(.*_)?(inf|infinity|ninf)")


class ValueCounts:
    """A tensor's values by kind. `exempt` infinities were in the run's starting state too.

    Attributes:
        recorded: The infinities that the run began with, if a guard has made the checkpoint.
        is_recorded: This tensor's are among them, under its own name.
    """

    def __init__(self, tensor: StoredTensor, recorded: dict[str, Any] | None) -> None:
        self.finite = self.nan = self.positive = self.negative = self.exempt = 0
        self.recorded = recorded
        names = names_of(tensor)
        fitting = {k: v for k, v in (recorded or {}).items() if v["shape"] == [*tensor.shape, 1]}
        own = {name: fitting[name] for name in names if name in fitting}
        self.is_recorded = bool(own)
        # A shared module is recorded under one of its names, and an average under its original's.
        leaf = names[1].rpartition(".")[2]
        alike = {name: entry for name, entry in fitting.items() if name.rpartition(".")[2] == leaf}
        self._starting_signs = [signs[..., 0] for signs in load_infinities(own or alike).values()]

    @property
    def inf(self) -> int:
        return self.positive + self.negative

    def add(self, block: Block) -> None:
        if arrays.is_finite(block.values):
            self.finite += block.values.size
            return
        values = arrays.widened(block.values)
        nan = np.isnan(values)
        inf = np.isinf(values) & ~nan
        negative = inf & (values.real < 0)
        self.finite += int(np.isfinite(values).sum())
        self.nan += int(nan.sum())
        self.negative += int(negative.sum())
        self.positive += int((inf & ~negative).sum())
        # A view that overlaps itself many times over comes flat, and so matches no mask.
        if self._starting_signs and self._starting_signs[0].ndim == values.ndim:
            region = arrays.region(block.start, values.shape)
            signs = np.where(negative, -1, 1)
            same = np.any([start[region] == signs for start in self._starting_signs], axis=0)
            self.exempt += int((inf & same).sum())


def _finite_values(tensor: StoredTensor, most: int) -> set[Any] | None:
    """The distinct ones, or None if there are more than `most`."""
    found: set[Any] = set()
    for block in tensor.blocks():
        values = arrays.widened(block.values)
        found.update(np.unique(values[np.isfinite(values)])[: most + 1].tolist())
        if len(found) > most:
            return None
    return found


def names_of(tensor: StoredTensor) -> list[str]:
    """Its name in the checkpoint, and then the one that a guard's incidents give it."""
    keys = tensor.keys
    if len(keys) > 1 and keys[-1] == "value":  # NNX's
        keys = keys[:-1]
    inner = [".".join(keys[1:])] if len(keys) > 1 and keys[0] in _WRAPPERS else []
    loose = [f"optimizer.{tensor.name}"] if keys[:1] == ("params",) else []
    return [tensor.name, ".".join(keys), *inner, *loose]


def excuse(tensor: StoredTensor, counts: ValueCounts, names: Collection[str]) -> str | None:
    """What makes these values healthy, or None if they are damage.

    Args:
        names: Those of all the tensors in the checkpoint.
    """
    if not counts.nan and counts.exempt == counts.inf:
        return "there from the start"
    if counts.is_recorded:
        return None
    *above, leaf = parts = _parts(tensor.name)
    optimized = any(map(_OPTIMIZER.fullmatch, above))
    trained = "params" in above and not any(map(_BOOKKEEPING.fullmatch, above))
    if _is_moment(parts, optimized):
        return None
    if tensor.plain and not trained and not (counts.nan and optimized):
        return "a plain number"
    if tensor.size == 1 and tensor.keys[:1] == ("callbacks",):
        return "a callback's score"
    if counts.nan:
        return None
    if _MASK.fullmatch(leaf):
        return "a mask" if not counts.positive or _is_subtracted(tensor, counts) else None
    if _WEIGHT.fullmatch(leaf) or (leaf == "bias" and len(tensor.shape) < 2):
        return None
    if len(tensor.shape) < 2 or not counts.finite:
        if _RECORD.fullmatch(leaf):
            return "a best or extreme value"
        if _BOUND.fullmatch(leaf) and not trained:
            return "a bound"
    if tensor.size == 1:
        if _FILL.fullmatch(leaf):
            return "a mask's fill value"
        bookkeeping = any(map(_BOOKKEEPING.fullmatch, above)) and not trained
        return "bookkeeping" if bookkeeping or _is_line_search(tensor, names) else None
    # A guard would have recorded a mask, so there is then no need to guess.
    if counts.recorded is None and not optimized and _looks_like_a_mask(tensor, counts, trained):
        return "a mask"
    return None


def _parts(name: str) -> list[str]:
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    parts = [part.strip("_") for part in re.split(r"[./]", snake)]
    # NNX puts each array under `value`.
    return parts[:-1] if parts[1:] and parts[-1] in ("value", "raw_value") else parts


def _is_moment(parts: list[str], optimized: bool) -> bool:
    """Optax's moments take their weights' names, which so say nothing about them."""
    if any(map(_MOMENT.fullmatch, parts)):
        return True
    return optimized and any(map(_OPTAX_MOMENT.fullmatch, parts))


def _is_line_search(tensor: StoredTensor, names: Collection[str]) -> bool:
    """The state of Optax's L-BFGS starts with an infinite `value`, and only a sibling tells."""
    match = re.fullmatch(r"(.*?)value((?:\.value)?)", tensor.name)
    return match is not None and f"{match[1]}info.decrease_error{match[2]}" in names


def _is_subtracted(tensor: StoredTensor, counts: ValueCounts) -> bool:
    return not counts.negative and _finite_values(tensor, 1) == {0}


def _looks_like_a_mask(tensor: StoredTensor, counts: ValueCounts, trained: bool) -> bool:
    if counts.positive or not counts.finite:
        return False
    rows, columns = (0, 0, *tensor.shape)[-2:]
    # As many as lie above the diagonals: a causal mask, whatever position bias lies below.
    if rows == columns > 3 and 2 * rows * counts.negative == tensor.size * (rows - 1):
        return True
    if trained and counts.negative == 1:
        return False
    values = _finite_values(tensor, _FEW)
    if values is None or values == {0}:
        return values is not None
    # A tiny tensor has few values anyway, and a constant one may be a weight as initialised.
    return not trained and counts.negative > 1 and counts.finite >= 2 * len(values)
