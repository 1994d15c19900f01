"""`JaxStepGuard`: judges a step's new leaves, and keeps them or goes back to the old ones."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import is_not
from pathlib import Path
from typing import Any

import jax

from lastgood.core.incident import BadTensor
from lastgood.core.options import GuardOptions
from lastgood.core.stats import LOSS, StepStats
from lastgood.detection import loss_scale
from lastgood.detection.finite import FiniteChecker, merge_ranks
from lastgood.diagnosis.diagnoser import NoReplay, Replay
from lastgood.diagnosis.raised import RaisedError
from lastgood.diagnosis.raised import describe as describe_error
from lastgood.flax import _compat, distributed, pytree, roles
from lastgood.flax.batch import JaxBatch
from lastgood.flax.between_steps import LoopWork
from lastgood.flax.checkpoint.checkpoint_io import FlaxCheckpointIO
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.stats import StatsReader
from lastgood.flax.extra import Extra, LoopPosition
from lastgood.flax.leaves import Leaf, dtype_of, is_global, pick, require_untraced
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay import raised
from lastgood.flax.replay.runner import JaxReplay
from lastgood.flax.roles import LeafRoles
from lastgood.flax.state import JaxState, digest
from lastgood.flax.step import members, reading, skips
from lastgood.flax.step.attempt import JaxAttempt, StepResult
from lastgood.flax.step.guessed_loss import GuessedLosses
from lastgood.flax.step.options import StepOptions
from lastgood.flax.step.probe import JaxProbe
from lastgood.flax.step.reading import Reading
from lastgood.flax.step.rivals import RivalStates
from lastgood.flax.step.skips import SkipLedger
from lastgood.flax.step.unseen import UnseenParts
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus
from lastgood.runtime.verdict import StepPlan, Verdict
from lastgood.storage.folder import Folder

_MAX_REPLAYED_UPDATES = 100

log = logging.getLogger("lastgood")


class JaxStepGuard:
    """What one guard's wrapped steps and compiled loops share.

    For each step they call `begin` with its state, then `read` and `judge` with its result or
    `reject_error` with its error, and then `checkpoint_boundary`. All but the first run with the
    run's signals held.

    Attributes:
        spare_buffers: The guard's own copy of an earlier state, which the next copy may write over.
    """

    def __init__(self, root: Folder, options: GuardOptions, extra: Extra) -> None:
        self.comm = distributed.current()
        if self.comm.world_size > 1 and root.path is None:
            raise NotImplementedError(
                f"Several JAX processes write one Orbax checkpoint together, which they cannot do "
                f"in {root}. Use a folder that all of them share, such as a mounted bucket."
            )
        self.checker = FiniteChecker(options.ignore)
        self.state = JaxState(self.checker, root.path)
        self.cursor = DataCursor()
        self.extra = extra
        self.spare_buffers: list[Leaf] = []
        self._checkpoint_io = FlaxCheckpointIO(
            self.state, self.cursor, extra, self.comm, lambda: self.loop_work.is_unfinished
        )
        self.run = Run(root, options, self.checker, self.comm, self.state, self._checkpoint_io)
        self.loop_work: LoopWork = LoopWork(self.run, self.cursor, extra, self.comm)
        self._warn_if_no_weights = options.policy.max_rollbacks > 0
        self._warn_of_sweep = True
        self._low_memory = options.low_memory
        self._updaters: set[str] = set()
        self.skips = SkipLedger(self.run, self.state, options.policy)
        self.unseen = UnseenParts(self.state, self.comm, self.run.close)
        self._rivals = RivalStates()
        self._guessed_losses = GuessedLosses(self.comm)
        self._step_names: Counter[str] = Counter()
        self._earlier_sources: dict[str, Any] | None = None

    def name_step(self, fn: Callable[..., Any]) -> str:
        """A name that no other step of this guard has."""
        name = getattr(getattr(fn, "func", fn), "__name__", "the step")
        self._step_names[name] += 1
        count = self._step_names[name]
        return name if count == 1 else f"{name} ({count})"

    def start(self, tree: PyTree, source: Path | str | None = None) -> None:
        """Begins the run from `tree`, or resumes from a checkpoint that fits it, or from notes."""
        state = self.state
        layout = StateLayout(tree, self.checker)
        leaves = jax.tree.leaves(tree)
        if all(dtype_of(leaf) is None for leaf in leaves):
            raise ValueError(
                "The state holds no arrays. It must be a pytree or an NNX object; if it is not "
                "the step's first argument, pass `state_argnums=`."
            )
        dtypes = dict(zip(layout.names, (str(dtype_of(leaf)) for leaf in leaves), strict=True))
        if self.run.state.status is RunStatus.STARTED:
            self._rivals.note_second_restore(layout.marker, state.leaves, leaves)
        self._rivals.note_restore(layout.marker, leaves)
        if source:
            leaves = self._checkpoint_io.load_for_resume(source, layout, leaves, self.run)
            layout.plan_check(leaves)
            self.skips.settle(layout, leaves)
        state.layout = layout
        state.leaves = leaves
        state.held = leaves
        state.first_dtypes = dtypes
        self.run.start()
        self.loop_work.start()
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
        if self.run.state.status is RunStatus.NEW:
            self.start(tree)
        elif first_call or structure != state.layout.structure:
            self._adopt_structure(tree, first_call)
        known = state.leaves
        state.leaves = leaves
        plan = self.run.plan()
        if plan.first:
            state.layout.plan_check(leaves)
        if len(known) == len(leaves):
            self._rivals.note_step(state.layout.marker, known, leaves)
            weights = () if plan.first else state.weight_positions()
            if any(map(is_not, pick(known, weights), pick(leaves, weights))):
                self.run.collapses.note_edit()
        hooks = state.layout.records.hooks
        seen = len(known) == len(leaves) and all(
            known[h.skipped] is leaves[h.skipped] for h in hooks
        )
        if plan.first or not seen:
            self.skips.journal(state.layout, leaves)
        return plan

    def find_roles(
        self,
        options: StepOptions,
        split: Callable[[PyTree], list[PyTree]],
        names: Sequence[str] = (),
    ) -> LeafRoles:
        found = roles.find(self.state.tree(), split, options.params, options.advance, names)
        if self._warn_if_no_weights and not found.weights:
            self._warn_if_no_weights = False
            log.warning(
                "Cannot tell which leaves of the state are weights, so a rollback will not lower "
                "the step size. Pass `params=` with patterns for their names."
            )
        self.state.add_weights(found.weights)
        if not (self.run.state.step or self._updaters):
            self.run.snapshots.note_first_norms()
        return found

    def checked_loss(self, loss: Leaf) -> Leaf:
        return None if self.checker.ignores("loss") else loss

    def read(self, step: StepResult) -> Reading:
        return reading.read(step, self.state, self.checked_loss(step.loss))

    def judge(self, step: StepResult, found: Reading) -> bool:
        """Leaves the state to go on with as the live one. False if that is not the step's own."""
        state = self.state
        layout = step.layout
        if found.skips and not found.flagged and self.skips.is_a_habit(found.skips, layout):
            found = found._replace(skips=None)
        failed = bool(found.bad_loss or found.bad_leaves or found.skips or found.scale_collapsed)
        part = members.salvage(step, found, state) if failed else None
        reader = state.stats_reader(layout)
        check = Verdict(
            reader.stats(found.squares),
            "nonfinite" if failed and not part else None,
            on_trial=bool(part),
        )
        all_global = False
        if self.comm.world_size > 1:
            arrays = [*layout.arrays(step.leaves), *jax.tree.leaves(self.checked_loss(step.loss))]
            all_global = all(map(is_global, arrays))
            # The check of global arrays was itself a collective, and gave every rank the same.
            if found.flagged or not all_global:
                weight_norm = self.run.state.monitor.size_of(reader.weight_norms(found.squares))
                agreed = self.run.agree(check._replace(weight_norm=weight_norm))
                check = agreed._replace(stats=check.stats) if all_global else agreed

        if check.cause:
            self._reject(step, self._rejection(step, found), all_global)
            return False
        if check.on_trial:
            rejection = self._rejection(step, found)._replace(remark=part.remark if part else "")
            self.run.reject(
                rejection, True, *self._replay(step, rejection, all_global), in_part=True
            )
            state.leaves = part.leaves if part else step.leaves
            self.skips.settle(layout, state.leaves)
            return True
        own_stats = reader.stats(found.squares)
        alarm = self.run.judge(check, partial(self._probe, step.attempt, step.leaves, own_stats))
        if alarm.cause and self._stands(alarm, step):
            self._reject(step, alarm, all_global, stats=own_stats)
            return False
        grown = reading.has_grown(step, state)
        state.layout = layout
        state.leaves = step.leaves
        self.accept(step.attempt, reader, found.squares, check.stats, own_stats)
        if found.overflowed:
            self.skips.settle(layout, state.leaves)
        if grown:
            self.run.snapshots.reset()
        return True

    def reject_error(self, error: BaseException, attempt: JaxAttempt) -> bool:
        """Makes this a bad step, if NaN or Inf has caused `error`. Otherwise it must be raised."""
        state = self.state
        # The other processes may be waiting for this one, inside the step.
        if self.comm.world_size > 1 or not raised.is_worth_testing(error, attempt.batch):
            return False
        if not state.intact and attempt.recover:
            attempt.recover()
        if not state.intact:
            return False
        _compat.forget_failed_effects()
        new = raised.finite_outcome(error, attempt.run_again, state.leaves, attempt.batch)
        if new is None and attempt.has_returned and raised.tests_a_bad_value(error):
            new = state.leaves
        if new is None:
            return False
        described = describe_error(error)
        leaves = new if len(new) == len(state.leaves) else state.leaves
        step = StepResult(attempt, state.layout, leaves, None)
        self._reject(step, Verdict({}, "nonfinite", remark=described.summary), False, described)
        return True

    def accept(
        self,
        attempt: JaxAttempt,
        reader: StatsReader,
        squares: Squares,
        stats: StepStats,
        own_stats: StepStats | None,
    ) -> None:
        """Reports a healthy step. It may be probed if this rank's `own_stats` are given.

        The live leaves must then be its result.
        """
        self._updaters.add(attempt.updater)
        get_probe = None
        if own_stats is not None:
            get_probe = partial(self._probe, attempt, self.state.leaves, own_stats)
        verdict = Verdict(stats, updaters=(attempt.updater,))
        self.run.accept(verdict, attempt.batch, get_probe, partial(reader.weight_norms, squares))

    def note_own_save(self) -> None:
        """Lets a loop that loads this state by itself resume from here, in a single process."""
        run = self.run
        is_running = run.state.status is RunStatus.RUNNING and self.comm.world_size == 1
        if is_running and self.state.intact:
            notes = self._checkpoint_io.notes_for_own_save(run.state_dict())
            run.gate.note_passed({"digest": digest(self.state.tree()), "notes": notes})

    def position(self) -> LoopPosition:
        return LoopPosition(self.cursor.position, self.extra.capture())

    @contextmanager
    def at(self, position: LoopPosition) -> Iterator[None]:
        """A block for an attempt that ends after the loop has drawn its next batch."""
        self._earlier_sources = position.sources
        try:
            with self.cursor.at(position.cursor):
                yield
        finally:
            self._earlier_sources = None

    def checkpoint_boundary(self) -> None:
        self.cursor.end_attempt()
        self.loop_work.after_step()
        self.extra.sources = self._earlier_sources or self.extra.capture()
        self.run.end_step()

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
            self.run.snapshots.reset()

    def _probe(self, attempt: JaxAttempt, leaves: list[Leaf], stats: StepStats) -> JaxProbe | None:
        """None unless one step lowers one loss, and there is room to run it again."""
        layout = self.state.layout
        if self._low_memory or len(self._updaters) > 1 or not attempt.roles.weights:
            return None
        if LOSS not in stats or len(leaves) != len(layout.names) or layout.has_several_optimizers:
            return None
        return JaxProbe(attempt, layout, leaves, stats[LOSS])

    def _stands(self, alarm: Verdict, step: StepResult) -> bool:
        """Whether a spike or a collapse is to be acted on."""
        if step.layout.records.member_shape(step.leaves):
            stands = False
            if self._warn_of_sweep:
                self._warn_of_sweep = False
                log.warning(
                    "A member of the sweep may be diverging: %s. A rollback would set the others "
                    "back too, so only NaN and Inf are acted on.",
                    alarm.remark,
                )
        elif alarm.cause == "collapse" and step.attempt.loss_is_guessed:
            has_fallen = self.run.state.monitor.loss_has_fallen
            stands = self._guessed_losses.is_borne_out(step, self.state.leaves, has_fallen)
        else:
            stands = True
        if not stands:
            self.run.collapses.start_afresh()
        return stands

    def _rejection(self, step: StepResult, found: Reading) -> Verdict:
        gradients: tuple[BadTensor, ...] = ()
        remark = loss_scale.COLLAPSED if found.scale_collapsed else ""
        if found.skips:
            gradients = skips.gradient_tensors(found.skips, step.layout, step.leaves)
            sweep = step.layout.records.member_shape(step.leaves)
            remark = remark or skips.describe(found.skips, sweep)
        # A global loss is bad on every process, and says nothing of where that began.
        tensors = found.bad_loss + gradients + found.bad_leaves
        return Verdict({}, "nonfinite", tensors, remark, local_loss=not is_global(step.loss))

    def _replay(
        self,
        step: StepResult,
        rejection: Verdict,
        all_global: bool,
        error: RaisedError | None = None,
    ) -> tuple[JaxBatch, Replay | NoReplay]:
        state = self.state
        attempt = step.attempt
        batch = attempt.batch
        bad = merge_ranks(self.comm.all_gather(rejection.tensors))
        records = step.layout.records
        state.step_objects = pytree.nnx_objects(attempt.states)
        replay = JaxReplay(
            attempt.run_again,
            state,
            self.comm,
            step.layout,
            batch,
            bad,
            attempt.roles.advancing,
            error,
        )
        if rejection.remark == loss_scale.COLLAPSED and not bad:
            return batch, NoReplay("the step drops its own bad gradients", "backward")
        if not state.intact:
            return batch, NoReplay("the step has donated its state", replay.phase)
        if self.comm.world_size > 1 and not (all_global and batch.is_global):
            why = (
                "several processes can replay a step only if its state and batch are global arrays"
            )
            return JaxBatch(batch.get, local=True), NoReplay(why, replay.phase)
        same = step.layout is state.layout
        if same and records.count_updates(state.leaves, step.leaves) > _MAX_REPLAYED_UPDATES:
            return batch, NoReplay("the step makes too many updates to replay", replay.phase)
        return batch, replay

    def _reject(
        self,
        step: StepResult,
        rejection: Verdict,
        all_global: bool,
        error: RaisedError | None = None,
        stats: StepStats | None = None,
    ) -> None:
        state = self.state
        attempt = step.attempt
        advancing = {state.layout.names[i] for i in attempt.roles.advancing}
        advancing -= {
            tensor.name for tensor in merge_ranks(self.comm.all_gather(rejection.tensors))
        }
        if not state.intact and attempt.recover:
            attempt.recover()
        batch, replay = self._replay(step, rejection, all_global, error)
        rejection = rejection._replace(updaters=(attempt.updater,))
        get_probe = partial(self._probe, attempt, state.leaves, stats or {})
        self.run.reject(rejection, state.intact, batch, replay, get_probe)

        # Random streams move on, or the same bad draw would repeat for ever.
        latest = dict(zip(step.layout.names, step.leaves, strict=True))
        pairs = zip(state.layout.names, state.leaves, strict=True)
        state.leaves = [latest[name] if name in advancing else leaf for name, leaf in pairs]
        self.skips.settle(state.layout, state.leaves)
