"""`JaxJudge`: judges a step's new leaves, and keeps them or goes back to the old ones."""

import functools
import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import is_not
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from lastgood.core.incident import BadTensor
from lastgood.core.options import GuardOptions
from lastgood.core.stats import LOSS, StepStats
from lastgood.detection import loss_scale
from lastgood.detection.finite import FiniteChecker, merge_ranks
from lastgood.diagnosis.diagnoser import NoReplay, Replay
from lastgood.flax import _compat, distributed, pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.check import DeviceCheck, Reading, Squares, StateLayout
from lastgood.flax.checkpoint import FlaxCheckpointIO
from lastgood.flax.codec import Codec
from lastgood.flax.extra import Extra
from lastgood.flax.infinities import KeptInfinities
from lastgood.flax.inventory import JaxInventory, digest
from lastgood.flax.leaves import Leaf, dtype_of, is_global, pick, require_untraced
from lastgood.flax.loop import LoopWork, RivalStates, UnseenParts
from lastgood.flax.loss import StepLoss
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay import raised
from lastgood.flax.replay.runner import JaxReplay
from lastgood.flax.replicas import Replicas
from lastgood.flax.rerun import JaxAttempt, JaxProbe, name_of_function, slope_along_update
from lastgood.flax.roles import LeafRoles, StepOptions, find_roles
from lastgood.flax.skips import PartialStep, SkipLedger, describe_skips, gradient_tensors, salvage
from lastgood.flax.undo import Undo
from lastgood.recovery.escalation import FailureKind
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus
from lastgood.runtime.verdict import StepPlan, Verdict
from lastgood.storage.folder import Folder

Outcome = Literal["kept", "rejected", "raised"]

_MAX_REPLAYED_UPDATES = 100
_JUMP = 4  # times a leaf's norm, in one step
_NO_LOSS = (
    "%s returns no loss, so only the size of its weights and gradients can show a divergence, and "
    "only a violent one is rolled back. Return the loss from the step, and if need be say where it "
    "is with `loss=`."
)

log = logging.getLogger("lastgood")


class LateVerdict(NamedTuple):
    """The way to judge and end a step that has returned, and whether its old state is at hand."""

    settle: Callable[[Callable[[], None]], bool]
    has_copy: bool


class JaxJudge:
    """What one guard's wrapped steps and compiled loops share.

    For each step they call `begin` with its state, `judge` with what came of it, and `end_step`.
    The last two run with the run's signals held.

    Attributes:
        pending: Under `late=True`, the verdict on the last step, whichever function made it.
    """

    def __init__(self, root: Folder, options: GuardOptions, extra: Extra) -> None:
        comm = self.comm = distributed.current()
        if comm.world_size > 1 and root.path is None:
            raise NotImplementedError(
                f"Several JAX processes write one Orbax checkpoint together, which they cannot do "
                f"in {root}. Use a folder that all of them share, such as a mounted bucket."
            )
        checker = FiniteChecker(options.ignore)
        state = self.state = JaxInventory(checker, root.path, extra.entries)
        self.cursor = DataCursor(extra.generators)
        self.extra = extra
        self._replicas = Replicas(checker)
        self._checkpoint_io = FlaxCheckpointIO(
            state, self.cursor, extra, self._replicas, comm, lambda: self.loop_work.is_unfinished
        )
        run = self.run = Run(root, options, checker, comm, state, self._checkpoint_io)
        state.on_trace = run.journal.record_trace
        self.loop_work: LoopWork = LoopWork(run, state, self.cursor, extra, comm)
        self.skips = SkipLedger(run, state, options.policy)
        self.unseen = UnseenParts(state, comm, run.close)
        self.undo = Undo(state, comm, options.low_memory)
        self.pending: LateVerdict | None = None
        self._options = options
        self._warn_once = functools.cache(log.warning)
        self._inform_once = functools.cache(log.info)
        self._rivals = RivalStates(self._warn_once)
        self._infinities = KeptInfinities(state, comm)
        self._updaters: set[str] = set()
        self._step_names: Counter[str] = Counter()
        self._slopes: dict[str, float | None] = {}  # of guessed losses, by updater

    def name_step(self, fn: Callable[..., Any]) -> str:
        """A name that no other step of this guard has."""
        name = name_of_function(fn)
        self._step_names[name] += 1
        count = self._step_names[name]
        return name if count == 1 else f"{name} ({count})"

    def start(self, given: PyTree, source: Path | str | None = None) -> None:
        """Begins the run from a state, or resumes from a checkpoint that fits it, or from notes."""
        state = self.state
        tree = pytree.plain(given)
        layout = first_layout = StateLayout(tree, state.checker)
        leaves = jax.tree.leaves(tree)
        if all(dtype_of(leaf) is None for leaf in leaves):
            raise ValueError(
                "The state holds no arrays. It must be a pytree or an NNX object; if it is not "
                "the step's first argument, pass `state_argnums=`."
            )
        dtypes = dict(zip(layout.names, (str(dtype_of(leaf)) for leaf in leaves), strict=True))
        is_second = self.run.state.status is RunStatus.STARTED
        self._rivals.note_restore(layout.marker, leaves, state.leaves if is_second else None)
        self.extra.codec = Codec(given)
        if source:
            layout, leaves = self._checkpoint_io.load_for_resume(source, tree, self.run)
            layout.plan_check(leaves)
            self.skips.settle(layout, leaves)
        state.layout, state.first_layout = layout, first_layout
        state.objects = pytree.nnx_objects_by_path(given)
        state.leaves = state.held = leaves
        state.edited = set()
        state.first_dtypes = dtypes
        self.run.start()
        self.loop_work.start()

    def adopt_replicas(self, tree: PyTree) -> bool:
        """Takes a run's first state for the live one, if it is the restored one replicated."""
        state = self.state
        if self.run.state.status is not RunStatus.STARTED:
            return False
        layout = StateLayout(tree, state.checker)
        leaves = self._replicas.adopt(state.layout, layout, jax.tree.leaves(tree))
        if leaves:
            state.layout = layout
            state.leaves = state.held = leaves
            self.skips.replicate(self._replicas.count)
        return bool(leaves)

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
        known = state.leaves
        if first_call or structure != state.layout.structure:
            known = self._adopt_structure(tree, first_call)
        state.leaves = leaves
        edited = state.edited = {*compress(range(len(leaves)), map(is_not, known, leaves))}
        plan = self.run.plan()
        layout = state.layout
        if plan.first:
            layout.plan_check(leaves)
        if edited:
            self._rivals.note_step(layout.marker, known, leaves)
            if not (plan.first or edited.isdisjoint(state.stats_reader(layout).weight_positions)):
                self.run.collapses.note_edit()
        if plan.first or (edited and any(h.skipped in edited for h in layout.records.hooks)):
            self.skips.journal(layout, leaves)
        return plan

    def find_roles(
        self,
        options: StepOptions,
        split: Callable[[PyTree], list[PyTree]],
        names: Sequence[str] = (),
    ) -> LeafRoles:
        found = find_roles(self.state.tree(), split, options.params, options.advance, names)
        if self._options.policy.max_rollbacks > 0 and not found.weights:
            self._warn_once(
                "Cannot tell which leaves of the state are weights, so a rollback will not lower "
                "the step size. Pass `params=` with patterns for their names."
            )
        self.state.add_weights(found.weights)
        if not (self.run.state.step or self._updaters):
            self.run.snapshots.note_first_norms()
        return found

    def find_loss(self, step: str, options: StepOptions, arguments: Sequence[PyTree]) -> StepLoss:
        if self.state.checker.ignores("loss"):
            return StepLoss(step, None, [])
        return StepLoss(step, options.loss, arguments)

    def note_no_loss(self, step: str, options: StepOptions) -> None:
        """Says, once, what the guard cannot see of a step that gives it no loss."""
        if self._options.policy.spikes and not self.state.checker.ignores("loss"):
            say = self._warn_once if options.loss is not None else self._inform_once
            say(_NO_LOSS, step)

    def with_check_planned(self, attempt: JaxAttempt) -> JaxAttempt:
        """All leaves are read if the loop has replaced some, or if the weights' norms are due."""
        reads_all = self.state.edited or self.run.state.monitor.wants_weight_norms
        return attempt._replace(checked=None) if reads_all and attempt.checked else attempt

    def judge(self, attempt: JaxAttempt, check: DeviceCheck | None = None) -> Outcome:
        """Leaves the state to go on with as the live one.

        Args:
            check: That of the attempt, if it has been made already.

        Raises:
            BaseException: The step's own error, unless NaN or Inf has caused it.
        """
        error = attempt.error
        if error is None:
            try:
                reading = self._read(attempt, check)
            except Exception as on_the_device:
                error = on_the_device
            else:
                return self._judge_result(attempt, reading)
        if attempt.recover and self.comm.world_size == 1:  # others may be waiting inside the step
            _compat.forget_failed_effects()
            self._recover(attempt._replace(error=error))
        if not self._reject_error(attempt, error):
            raise error
        error.__traceback__ = None  # whose frames would keep the states alive until a collection
        return "raised"

    def catch_up(self, take_back: Callable[[], None] = lambda: None) -> bool:
        """Reads a verdict that is late. Says whether the state stands as the device chose it.

        Args:
            take_back: Undoes what the next step has done to NNX objects meanwhile.
        """
        pending, self.pending = self.pending, None
        return pending is None or pending.settle(take_back)

    def judge_remade(self, attempt: JaxAttempt) -> Outcome:
        """`judge`, for a late attempt whose results the next call has donated."""
        attempt = self.undo.remake_last(attempt)
        if attempt.leaves:
            return self.judge(attempt)
        lost = attempt._replace(
            leaves=self.state.leaves, roles=attempt.roles._replace(advancing=[])
        )
        return self._reject(lost, Verdict({}, "nonfinite", remark="as the device has flagged it"))

    def accept(
        self,
        attempt: JaxAttempt,
        squares: Squares,
        stats: StepStats | None = None,
        probes: bool = True,
    ) -> None:
        """Reports a healthy step. If it `probes`, the live leaves must be its result."""
        state = self.state
        self._updaters.add(attempt.updater)
        reader = state.stats_reader(state.layout, attempt.checked)
        stats = reader.stats(squares) if stats is None else stats
        state.note_accepted(reader.checked, squares)
        self.run.accept(
            Verdict(stats, updaters=(attempt.updater,)),
            attempt.batch,
            partial(self._probe, attempt, state.leaves, stats) if probes else None,
            partial(reader.weight_norms, squares),
        )

    def end_step(self, sources: dict[str, Any] | None = None, has_state: bool = True) -> None:
        """Ends a step, perhaps after the loop has moved on.

        Args:
            sources: The states of `extra` at that step.
            has_state: False if its result is no longer at hand. What is due then waits.
        """
        self.state.redo.end_step()
        self.cursor.end_attempt()
        self.extra.release_dicts()
        self.extra.sources = sources or self.extra.capture()
        if has_state:
            self.run.end_step()

    def note_own_save(self) -> None:
        """Lets a loop that loads this state by itself resume from here, in a single process."""
        run = self.run
        is_running = run.state.status is RunStatus.RUNNING and self.comm.world_size == 1
        if is_running and self.state.intact and not self.pending:
            notes = json.dumps(self._checkpoint_io.notes(run.state_dict()))
            run.gate.note_passed({"digest": digest(self.state.tree()), "notes": notes})

    def _adopt_structure(self, tree: PyTree, first_call: bool) -> list[Leaf]:
        """Returns the leaves that were live, in the order of the tree's, and None for a new one."""
        state = self.state
        layout = StateLayout(tree, state.checker)
        problem = state.layout.find_difference(layout)
        if problem and first_call:
            raise ValueError(
                f"This step's state is not the one that the guard holds: {problem}. A guard "
                "keeps one state, so give `restore` and every step all of it, and say where "
                "it is with `state_argnums=`."
            )
        known = layout.arrange(state.layout, state.leaves, [None] * len(layout.names))
        if layout.structure != state.layout.structure:
            state.layout = layout
        if problem:
            state.leaves = jax.tree.leaves(tree)
            state.edited = {i for i, leaf in enumerate(known) if leaf is None}
            self.run.snapshots.reset()
        return known

    def _read(self, attempt: JaxAttempt, check: DeviceCheck | None = None) -> Reading:
        """Waits for the device once. An error that the step has raised there comes out here."""
        state = self.state
        layout = attempt.layout
        old = layout.arrange(state.layout, state.leaves, attempt.leaves)
        scales = attempt.roles.loss_scales
        if scales and not (
            (attempt.recover or state.intact) and layout.names == state.layout.names
        ):
            scales = []
        positions = attempt.checked or layout.checked
        check = check or layout.check(old, attempt.leaves, attempt.loss, scales, positions)
        return layout.read(check, old, attempt.leaves, attempt.loss, scales)

    def _judge_result(self, attempt: JaxAttempt, reading: Reading) -> Outcome:
        state = self.state
        layout = attempt.layout
        if attempt.checked and self._has_jumped(attempt, reading.squares):
            attempt = attempt._replace(checked=None)
            reading = self._read(attempt)
        if reading.skips and not reading.flagged and self.skips.is_a_habit(reading.skips, layout):
            reading = reading._replace(skips=None)
        verdict, part = self._agree(attempt, reading)
        if (verdict.cause or verdict.on_trial) and attempt.recover and not self.undo.low_memory:
            self._recover(attempt)
            attempt = attempt._replace(recover=None)
            verdict, part = self._agree(attempt, reading)
        if (verdict.cause or verdict.on_trial) and self._infinities.may_explain(reading):
            attempt = self._infinities.allow(attempt, self._obstacle(attempt))
            reading = self._read(attempt)
            verdict, part = self._agree(attempt, reading)

        if verdict.cause:
            return self._reject(attempt, self._rejection(attempt, reading))
        if verdict.on_trial:
            rejection = self._rejection(attempt, reading)._replace(
                remark=part.remark if part else ""
            )
            self.run.reject(rejection, True, *self._replay(attempt, rejection, True), in_part=True)
            state.leaves = part.leaves if part else attempt.leaves
            state.note_accepted(layout.checked, layout.squares(state.leaves))
            self.skips.settle(layout, state.leaves)
            return "kept"
        alarm = self.run.judge(
            verdict, partial(self._probe, attempt, attempt.leaves, verdict.stats)
        )
        if alarm.cause and self._stands(alarm, attempt):
            return self._reject(attempt, alarm)
        has_grown = layout is not state.layout and layout.names != state.layout.names
        state.layout = layout
        state.leaves = attempt.leaves
        self.accept(attempt, reading.squares, verdict.stats)
        if reading.overflowed:
            self.skips.settle(layout, state.leaves)
        if has_grown:
            self.run.snapshots.reset()
        return "kept"

    def _has_jumped(self, attempt: JaxAttempt, squares: Squares) -> bool:
        """Whether one of the few weights that were read has grown so much that all should be."""
        before = self.state.last_squares()
        found = zip(attempt.checked or (), squares.tolist(), strict=False)
        jumped = (i for i, now in found if now > _JUMP**2 * before.get(i, math.inf))
        return any(i in attempt.roles.weights for i in jumped)

    def _agree(self, attempt: JaxAttempt, reading: Reading) -> tuple[Verdict, PartialStep | None]:
        """The verdict of all ranks. It is `on_trial` if some rank can keep a part of a bad step."""
        failed = reading.bad_loss or reading.bad_leaves or reading.skips or reading.scale_collapsed
        part = salvage(attempt, reading, self.state) if failed else None
        reader = self.state.stats_reader(attempt.layout, attempt.checked)
        stats = reader.stats(reading.squares)
        own = Verdict(stats, "nonfinite" if failed and not part else None, on_trial=bool(part))
        if self.comm.world_size == 1:
            return own, part
        # The check of global arrays was itself a collective, and gave every rank the same.
        all_global = self._is_global(attempt)
        if all_global and not reading.flagged:
            return own, part
        weight_norm = self.run.state.monitor.size_of(reader.weight_norms(reading.squares))
        agreed = self.run.agree(own._replace(weight_norm=weight_norm))
        return agreed._replace(stats=stats) if all_global else agreed, part

    def _is_global(self, attempt: JaxAttempt) -> bool:
        """Whether all that the step can have computed from its data is in global arrays."""
        checked = [*pick(attempt.leaves, attempt.layout.checked), attempt.loss]
        return all(
            is_global(leaf) for leaf in checked if leaf is not None and type(leaf) is not int
        )

    def _probe(self, attempt: JaxAttempt, leaves: list[Leaf], stats: StepStats) -> JaxProbe | None:
        """None unless one step lowers one loss, and there is room to run it again."""
        layout = self.state.layout
        if not self.undo.has_room or len(self._updaters) > 1 or layout.has_several_optimizers:
            return None
        if not (LOSS in stats and attempt.roles.weights and attempt.layout.names == layout.names):
            return None
        return JaxProbe(attempt, leaves, stats[LOSS])

    def _stands(self, alarm: Verdict, attempt: JaxAttempt) -> bool:
        """Whether a spike or a collapse is to be acted on."""
        if attempt.layout.records.member_shape(attempt.leaves):
            self._warn_once(
                "A member of the sweep may be diverging. A rollback would set the others back too, "
                "so only NaN and Inf are acted on."
            )
        elif alarm.cause == "collapse" and attempt.loss_is_guessed and not self._is_a_loss(attempt):
            self._warn_once(
                "The number that %s returns has risen, but nothing shows that it is a loss, so "
                "that is not taken for a collapse. Pass `loss=` to say where the loss is.",
                attempt.updater,
            )
        else:
            return True
        self.run.collapses.start_afresh()
        return False

    def _is_a_loss(self, attempt: JaxAttempt) -> bool:
        """An accuracy or a reward rises in a healthy run, just as the loss does in a collapse.

        The update goes down a loss's slope in the weights, and an accuracy has none. Where the
        slope is unknown, a loss is a number that has fallen before.
        """
        monitor = self.run.state.monitor
        if monitor.loss_has_fallen and not monitor.loss_is_far_above_start:
            return True
        if self._slopes.get(attempt.updater) is None:
            slopes = self.comm.all_gather(slope_along_update(attempt, attempt.leaves))
            self._slopes[attempt.updater] = None if None in slopes else sum(filter(None, slopes))
        slope = self._slopes[attempt.updater]
        return monitor.loss_has_fallen if slope is None else slope < 0

    def _rejection(self, attempt: JaxAttempt, reading: Reading) -> Verdict:
        gradients: tuple[BadTensor, ...] = ()
        remark = loss_scale.COLLAPSED if reading.scale_collapsed else ""
        if reading.skips:
            gradients = gradient_tensors(reading.skips, attempt.layout, attempt.leaves)
            sweep = attempt.layout.records.member_shape(attempt.leaves)
            remark = remark or describe_skips(reading.skips, sweep)
        # A global loss is bad on every process, and says nothing of where that began.
        tensors = reading.bad_loss + gradients + reading.bad_leaves
        return Verdict({}, "nonfinite", tensors, remark, local_loss=not is_global(attempt.loss))

    def _reject_error(self, attempt: JaxAttempt, error: BaseException) -> bool:
        """Makes this a bad step, if NaN, Inf or a divergence has caused `error`."""
        found = self.comm.world_size == 1 and raised.test(
            error, attempt, self.state, self.run.deaths
        )
        if found:
            described, leaves = found
            cause: FailureKind = "collapse" if described.diverged else "nonfinite"
            attempt = attempt._replace(
                layout=self.state.layout, leaves=leaves, loss=None, error=error
            )
            self._reject(attempt, Verdict({}, cause, remark=described.summary))
        return bool(found)

    def _recover(self, attempt: JaxAttempt) -> None:
        if attempt.recover and not self.state.intact:
            attempt.recover(attempt)

    def _reject(self, attempt: JaxAttempt, rejection: Verdict) -> Outcome:
        state = self.state
        bad = {tensor.name for tensor in merge_ranks(self.comm.all_gather(rejection.tensors))}
        advancing = {state.layout.names[i] for i in attempt.roles.advancing} - bad
        self._recover(attempt)
        batch, replay = self._replay(attempt, rejection)
        rejection = rejection._replace(updaters=(attempt.updater,))
        get_probe = partial(self._probe, attempt, state.leaves, rejection.stats)
        self.run.reject(rejection, state.intact, batch, replay, get_probe)

        # Random streams move on, or the same bad draw would repeat for ever.
        latest = dict(zip(attempt.layout.names, attempt.leaves, strict=True))
        pairs = zip(state.layout.names, state.leaves, strict=True)
        state.leaves = [latest[name] if name in advancing else leaf for name, leaf in pairs]
        self.skips.settle(state.layout, state.leaves)
        return "rejected"

    def _obstacle(self, attempt: JaxAttempt) -> str | None:
        """Why several processes cannot run the step again together, if they cannot."""
        if self.comm.world_size == 1 or (self._is_global(attempt) and attempt.batch.is_global):
            return None
        return "several processes can replay a step only if its state and batch are global arrays"

    def _replay(
        self, attempt: JaxAttempt, rejection: Verdict, in_part: bool = False
    ) -> tuple[JaxBatch, Replay | NoReplay]:
        state = self.state
        batch = attempt.batch
        bad = merge_ranks(self.comm.all_gather(rejection.tensors))
        replay = JaxReplay(attempt, state, self.comm, bad)
        replay.lends_state = attempt.donates and not self.undo.has_room and not in_part
        if rejection.remark == loss_scale.COLLAPSED and not bad:
            return batch, NoReplay("the step drops its own bad gradients", "backward")
        if not state.intact:
            return batch, NoReplay("the step has donated its state", replay.phase)
        if obstacle := self._obstacle(attempt):
            return JaxBatch(batch.get, local=True), NoReplay(obstacle, replay.phase)
        count_updates = attempt.layout.records.count_updates
        same = attempt.layout is state.layout
        if same and count_updates(state.leaves, attempt.leaves) > _MAX_REPLAYED_UPDATES:
            return batch, NoReplay("the step makes too many updates to replay", replay.phase)
        return batch, replay
