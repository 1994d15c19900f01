"""`JaxStepGuard`: judges a step's new leaves, and keeps them or goes back to the old ones."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from lastgood.core.incident import BadTensor
from lastgood.core.options import GuardOptions
from lastgood.core.stats import StepStats, mean_norm
from lastgood.detection import loss_scale
from lastgood.detection.finite import FiniteChecker, merge_ranks
from lastgood.diagnosis.diagnoser import NoReplay, Replay
from lastgood.flax import distributed, roles
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checkpoint.checkpoint_io import FlaxCheckpointIO
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.stats import StatsReader
from lastgood.flax.leaves import Leaf, dtype_of, is_global, local_suspects, require_untraced
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay.runner import JaxReplay, PureStep
from lastgood.flax.roles import LeafRoles
from lastgood.flax.state import JaxState
from lastgood.flax.step.options import StepOptions
from lastgood.runtime.controller import Controller, RunStatus
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.protocols import Rejection, StepCheck, StepPlan
from lastgood.storage.folder import Folder

log = logging.getLogger("lastgood")


class StepResult(NamedTuple):
    """What one step made of the live leaves, and what a diagnosis needs to make it again.

    Attributes:
        layout: That of the new `leaves`. The state may have gained some.
        recover: Brings the old leaves back, if the step has donated them.
    """

    layout: StateLayout
    leaves: list[Leaf]
    loss: Leaf
    batch: JaxBatch
    run_again: PureStep
    recover: Callable[[], None] | None = None


class JaxStepGuard:
    """What one guard's wrapped steps and compiled loops share.

    For each step they call `begin` with its state, `judge` with its result, and then
    `checkpoint_boundary`. The last two run with the controller's signals held.

    Attributes:
        spare_buffers: The guard's own copy of an earlier state, which the next copy may write over.
    """

    def __init__(self, root: Folder, options: GuardOptions) -> None:
        self.comm = distributed.current()
        if self.comm.world_size > 1 and root.path is None:
            raise NotImplementedError(
                f"Several JAX processes write one Orbax checkpoint together, which they cannot do "
                f"in {root}. Use a folder that all of them share, such as a mounted bucket."
            )
        self.checker = FiniteChecker(options.ignore)
        self.state = JaxState(self.checker)
        self.cursor = DataCursor()
        self.spare_buffers: list[Leaf] = []
        self._checkpoint_io = FlaxCheckpointIO(self.state, self.cursor, self.comm)
        self.controller = Controller(
            root, options, self.checker, self.comm, self.state, self._checkpoint_io
        )
        self._warn_if_no_weights = options.policy.max_rollbacks > 0

    def start(self, tree: PyTree, entry: Path | None = None) -> None:
        """Begins the run from `tree`, or from the checkpoint `entry`, which must fit `tree`."""
        state = self.state
        layout = StateLayout(tree, self.checker)
        leaves = jax.tree.leaves(tree)
        if all(dtype_of(leaf) is None for leaf in leaves):
            raise ValueError(
                "The state holds no arrays. It must be a pytree or an NNX object; if it is not "
                "the step's first argument, pass `state_argnums=`."
            )
        dtypes = dict(zip(layout.names, (str(dtype_of(leaf)) for leaf in leaves), strict=True))
        if entry:
            leaves = self._checkpoint_io.load_for_resume(entry, layout, leaves, self.controller)
            layout.plan_check(leaves)
        state.layout = layout
        state.leaves = leaves
        state.first_dtypes = dtypes
        self.controller.start()
        # Only now are the allowed infinities of a fresh start known.
        layout.plan_check(leaves)

    def begin(self, tree: PyTree, first_call: bool) -> StepPlan:
        """Takes the state that a step is about to be given as the live one.

        At a function's `first_call` that must be the state that the guard holds. Later it may
        gain or lose leaves.
        """
        state = self.state
        leaves, structure = jax.tree.flatten(tree)
        require_untraced(leaves)
        if self.controller.status is RunStatus.NEW:
            self.start(tree)
        elif first_call or structure != state.layout.structure:
            self._adopt_structure(tree, first_call)
        state.leaves = leaves
        plan = self.controller.begin_step()
        if plan.first:
            state.layout.plan_check(leaves)
        return plan

    def find_roles(self, options: StepOptions, several_states: bool) -> LeafRoles:
        found = roles.find(self.state.tree(), several_states, options.params, options.advance)
        if self._warn_if_no_weights and not found.weights:
            self._warn_if_no_weights = False
            log.warning(
                "Cannot tell which leaves of the state are weights, so a rollback will not lower "
                "the step size. Pass `params=` with patterns for their names."
            )
        self.state.add_weights(found.weights)
        return found

    def checked_loss(self, loss: Leaf) -> Leaf:
        return None if self.checker.ignores("loss") else loss

    def judge(self, step: StepResult, leaf_roles: LeafRoles) -> bool:
        """Says whether the step was healthy, and leaves the state to go on with as the live one."""
        state = self.state
        layout = step.layout
        loss = self.checked_loss(step.loss)
        grown = layout is not state.layout and layout.names != state.layout.names
        flags = []
        if leaf_roles.loss_scales and state.intact and not grown:
            flags = [scale.collapsed(state.leaves, step.leaves) for scale in leaf_roles.loss_scales]
        squares, collapsed = layout.read(step.leaves, loss, flags)
        scale_collapsed = any(map(np.any, collapsed))

        bad: tuple[BadTensor, ...] = ()
        flagged = math.isnan(sum(squares.tolist()))
        if flagged:
            loss_is_bad = loss is not None and np.isnan(squares[-1])
            suspects = local_suspects("loss", loss) if loss_is_bad else []
            bad = self.checker.find_bad(suspects + layout.suspects(step.leaves, squares))
        reader = state.stats_reader(layout)
        stats: StepStats = reader.stats(squares)
        failed = bool(bad or scale_collapsed)
        all_global = False
        if self.comm.world_size > 1:
            all_global = all(map(is_global, [*layout.arrays(step.leaves), *jax.tree.leaves(loss)]))
            # The check of global arrays was itself a collective, and gave every rank the same.
            if flagged or not all_global:
                weight_norm = mean_norm(reader.weight_norms(squares))
                agreed = self.controller.all_reduce(StepCheck(stats, failed, False, weight_norm))
                stats = stats if all_global else agreed.stats
                failed = agreed.bad

        if failed:
            remark = loss_scale.COLLAPSED if scale_collapsed else ""
            # A global loss is bad on every process, and says nothing of where that began.
            rejection: Rejection | None = Rejection(
                bad, remark=remark, local_loss=not is_global(loss)
            )
        else:
            rejection = self.controller.judge(stats)
        if rejection:
            self._reject(step, leaf_roles, rejection, all_global)
            return False
        state.layout = layout
        state.leaves = step.leaves
        self.accept(step.batch, reader, squares, stats)
        if grown:
            self.controller.reset_snapshots()
        return True

    def accept(
        self, batch: JaxBatch, reader: StatsReader, squares: Squares, stats: StepStats
    ) -> None:
        """Reports a healthy step, whose result the live leaves already are."""
        self.controller.accept(batch, stats, partial(reader.weight_norms, squares))

    def checkpoint_boundary(self) -> None:
        self.cursor.end_attempt()
        self.controller.checkpoint_boundary()

    def _adopt_structure(self, tree: PyTree, first_call: bool) -> None:
        state = self.state
        layout = StateLayout(tree, self.checker)
        problem = state.layout.find_mismatch(layout) or layout.find_mismatch(state.layout)
        if problem and first_call:
            raise ValueError(
                f"This step's state is not the one that the guard holds: {problem}. A guard "
                "keeps one state, so give `restore` and every step all of it, and say where "
                "it is with `state_argnums=`."
            )
        if layout.structure != state.layout.structure:
            state.layout = layout
        if problem:
            state.leaves = jax.tree.leaves(tree)
            self.controller.reset_snapshots()

    def _reject(
        self, step: StepResult, leaf_roles: LeafRoles, rejection: Rejection, all_global: bool
    ) -> None:
        state = self.state
        bad = merge_ranks(self.comm.all_gather(rejection.tensors))
        advancing = {state.layout.names[i] for i in leaf_roles.advancing}
        advancing -= {tensor.name for tensor in bad}
        if not state.intact and step.recover:
            step.recover()

        batch = step.batch
        replay: Replay | NoReplay = JaxReplay(
            step.run_again, state, self.comm, step.layout, batch, bad, leaf_roles.advancing
        )
        if not bad:
            replay = NoReplay("the step drops its own bad gradients", "backward")
        elif self.comm.world_size > 1 and not (all_global and batch.is_global):
            why = (
                "several processes can replay a step only if its state and batch are global arrays"
            )
            replay = NoReplay(why, replay.phase)
            batch = JaxBatch(batch.get, local=True)
        self.controller.reject(rejection._replace(undone=state.intact), batch, replay)

        # Random streams move on, or the same bad draw would repeat for ever.
        latest = dict(zip(step.layout.names, step.leaves, strict=True))
        pairs = zip(state.layout.names, state.leaves, strict=True)
        state.leaves = [latest[name] if name in advancing else leaf for name, leaf in pairs]
