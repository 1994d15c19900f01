"""A donating step with no copy of its state on the device. A bad step is undone by replay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from lastgood.flax.checks import kernels
from lastgood.flax.leaves import from_host, to_host
from lastgood.flax.step.wrapped import Call, WrappedStep

_STEPS = 50  # between copies on the host


class LeanStep(WrappedStep):
    """Keeps a copy on the host, and the batches of the steps since.

    A state that is not the last step's own result, as after a skip, a change by the user or a step
    of another function, is copied anew. So is every state while the step size is backed off.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._base: list[Any] = []
        self._since: list[Call] = []
        self._result_leaves: list[Any] = []

    @property
    def _recycles(self) -> bool:
        return False

    def _spare(self, given: list[Any]) -> Any:
        live, last = self._attempts.live, self._result_leaves
        if self._calls > 2 and not self._donates:
            self._base, self._since, self._result_leaves = [], [], []
            return super()._spare(given)
        follows = len(last) == len(given) and all(a is b for a, b in zip(last, given, strict=True))
        if not follows or len(self._since) >= _STEPS or live.run.ladder.lr_scale != 1:
            self._base, self._since = [], []  # freed first, so that there are never two
            self._base = [to_host(leaf) for leaf in given]
        self._probes += 1
        live.leaves = kernels.spared(given, donated=False)
        return None

    def _backed_off(self, layout: Any, new: list[Any]) -> list[Any]:
        live = self._attempts.live
        scale = live.run.ladder.lr_scale
        if scale == 1 or live.intact or layout is not live.layout:
            return super()._backed_off(layout, new)
        new = list(new)
        for i in self._roles.weights:
            new[i] = kernels.backed_off([from_host(self._base[i])], [new[i]], [0], scale)[0]
        return new

    def _recovery(self, call: Call, kept: list[Any]) -> Callable[[], None] | None:
        if not self._base:
            return None
        earlier = list(self._since)
        self._since.append(call._replace(result=None, outcome=None))  # type: ignore[arg-type]
        self._result_leaves = kept
        return partial(self._recover, earlier, call, kept)

    def _recover(self, earlier: list[Call], failed: Call, spoilt: list[Any]) -> None:
        """The device has no room for the bad state as well, so that goes first."""
        self._result_leaves, outcome = [], failed.outcome
        others = [r for i, r in enumerate(outcome.results) if i not in outcome.positions.values()]
        moving = [spoilt[i] for i in self._roles.advancing]
        needed = set(map(id, jax.tree.leaves((others, moving, self._attempts.live.leaves))))
        for leaf in (*spoilt, *outcome.leaves):
            if isinstance(leaf, jax.Array) and id(leaf) not in needed:
                leaf.delete()
        leaves = [from_host(leaf) for leaf in self._base]
        for call in earlier:
            leaves, _ = self._again(call.args, call.kwargs, leaves, call.batch)
        self._attempts.live.leaves = leaves
