"""One attempt on a state's leaves: keep the new ones, or go back to the old."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from lastgood.core import arguments
from lastgood.core.incident import BadTensor
from lastgood.detection.monitor import size_of
from lastgood.detection.spikes import BLOCK, StepStats
from lastgood.diagnosis.diagnoser import NoReplay
from lastgood.flax import roles
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.stats import StatsReader
from lastgood.flax.leaves import is_global, own_suspects, require_untraced
from lastgood.flax.replay.runner import JaxReplay, Pure
from lastgood.flax.roles import LeafRoles, Selector
from lastgood.flax.state import JaxState
from lastgood.flax.step import losses
from lastgood.runtime.incidents import Rejection, merged_tensors

log = logging.getLogger("lastgood")


class StepOptions(NamedTuple):
    """The keywords that `wrap` and `scan` share."""

    loss: losses.Loss
    params: Selector
    advance: tuple[str, ...]


def checked_options(loss: losses.Loss, params: Any, advance: Any) -> StepOptions:
    losses.check_argument(loss)
    if params is not None and not callable(params):
        params = arguments.patterns("params", params)
    return StepOptions(loss, params, arguments.patterns("advance", advance))


class JaxStepGuard:
    """What one guard's wrapped steps and compiled loops have in common."""

    def __init__(self, live: JaxState) -> None:
        self.live = live
        self.signals = live.run.signals
        self._warned = self._has_agreed = False
        self._next_poll = 0
        self.pending: Any = None  # the step whose verdict is late, if there is one
        self.scrap: list[Any] = []  # for `kernels.spared`

    def enter(self, tree: Any, first: bool) -> list[Any]:
        """Takes the state that a step is about to be given, and returns its leaves.

        `first` is set for a function's first call. Only later ones may change the state's leaves.
        """
        live, run = self.live, self.live.run
        leaves, structure = jax.tree.flatten(tree)
        require_untraced(leaves)
        if not run.started:
            live.start(tree)
        elif first or structure != live.layout.structure:
            layout = StateLayout(tree, run.rules)
            problem = live.layout.misfit(layout) or layout.misfit(live.layout)
            if problem and first:
                raise ValueError(
                    f"This step's state is not the one that the guard holds: {problem}. A guard "
                    "keeps one state, so give `restore` and every step all of it, and say where "
                    "it is with `state_argnums=`."
                )
            if structure != live.layout.structure:
                live.layout = layout
            if problem:
                live.leaves = leaves
                run.rebase()
        live.leaves = leaves
        if run.before_step():
            live.layout.check_as(leaves)
        return leaves

    def catch_up(self) -> None:
        if self.pending:
            self.pending.step.finish(self.pending)
        self.scrap = []

    def roles(self, options: StepOptions, several: bool) -> LeafRoles:
        tree = self.live.layout.structure.unflatten(self.live.leaves)
        found = roles.find(tree, several, options.params, options.advance)
        if not (found.weights or self._warned) and self.live.run.settings.policy.max_rollbacks:
            self._warned = True
            log.warning(
                "Cannot tell which leaves of the state are weights, so a rollback will not lower "
                "the step size. Pass `params=` with patterns for their names."
            )
        self.live.weigh(found.weights)
        return found

    def passed(self, gauge: StatsReader, batch: JaxBatch, squares: Any, sizes: StepStats) -> None:
        self.live.run.passed(batch, sizes, partial(gauge.norms, squares))

    def settle(self) -> None:
        self.live.cursor.attempt_ended()
        run = self.live.run
        # A check of global arrays is itself the step's collective. Clocks and signals can wait.
        if run.team.size > 1 and not self._has_agreed and run.step >= self._next_poll:
            self._next_poll = run.step + BLOCK
            run.agree({})
        self._has_agreed = False
        run.settle()

    def conclude(
        self,
        layout: StateLayout,
        new: list[Any],
        loss: Any,
        found: LeafRoles,
        batch: JaxBatch,
        pure: Pure,
        recover: Callable[[], None] | None = None,
    ) -> bool:
        """Judges the step from `live.leaves` to `new`, and leaves the state to go on with there.

        `recover` brings `live.leaves` back, if the step has donated them.
        """
        live, run = self.live, self.live.run
        old = live.leaves
        loss = None if run.rules.ignores("loss") else loss
        grown = layout is not live.layout and layout.names != live.layout.names
        scales = [s.collapsed(old, new) for s in found.scales if live.intact and not grown]
        squares, scales = layout.read(new, loss, scales)
        collapsed = any(np.any(scale) for scale in scales)

        bad: tuple[BadTensor, ...] = ()
        if flagged := math.isnan(sum(squares.tolist())):
            lost = own_suspects("loss", loss) if loss is not None and np.isnan(squares[-1]) else []
            bad = run.rules.judge(lost + layout.suspects(new, squares))
        gauge = live.gauge(layout)
        sizes, failed = gauge.sizes(squares), bool(bad or collapsed)
        several = run.team.size > 1
        shared = several and all(map(is_global, [*layout.arrays(new), *jax.tree.leaves(loss)]))
        if several and (flagged or not shared):
            ballot = run.agree(sizes, failed, size=size_of(gauge.norms(squares)))
            sizes, failed = sizes if shared else ballot.sizes, bool(ballot.bad)
            self._has_agreed = True
        alarm = None if failed else run.screen(sizes)
        if not (failed or alarm):
            live.layout, live.leaves = layout, new
            self.passed(gauge, batch, squares, sizes)
            if grown:
                run.rebase()
            return True

        own, bad = bad, merged_tensors(run.team.gather(bad))
        moved = {live.layout.names[i] for i in found.advancing} - {tensor.name for tensor in bad}
        if not live.intact and recover:
            recover()
        undone = live.intact and not run.rules.judge(live.suspects())
        remark = "the loss scale has collapsed" if collapsed else ""
        replay: JaxReplay | NoReplay = JaxReplay(pure, live, layout, batch, bad, found.advancing)
        if not bad:
            replay = NoReplay("the step drops its own bad gradients", "backward")
        elif several and not (shared and batch.is_shared):
            why = (
                "several processes can replay a step only if its state and batch are global arrays"
            )
            replay, batch = NoReplay(why, replay.phase), JaxBatch(batch.get, local=True)
        # A global loss is bad on every process, and says nothing of where that began.
        verdict = alarm or Rejection(own, remark=remark, own_loss=not is_global(loss))
        run.failed(verdict._replace(undone=undone), batch, replay)
        # Random streams move on, or the same bad draw would repeat for ever.
        latest = dict(zip(layout.names, new, strict=True))
        pairs = zip(live.layout.names, live.leaves, strict=True)
        live.leaves = [latest[name] if name in moved else leaf for name, leaf in pairs]
        return False
