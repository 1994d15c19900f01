"""`Undo`: how the leaves from before a step outlast it, though the step donates them.

The plain way is a copy on the device. Two cases do without: leaves that the hook covers, and all
leaves under `low_memory=True`. After a skip by the hook, the step has returned those as they were.
After any other bad step, the steps since the last copy on the host are made again.
"""

import logging
import math
from functools import partial

import jax
import numpy as np

from lastgood.core.errors import CannotRerun
from lastgood.flax import _compat, room
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import copy_at_risk, from_host, scale_update, to_host
from lastgood.flax.check import StateLayout
from lastgood.flax.cover import Cover
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, is_deleted, is_on_gpu, pick, replaced
from lastgood.flax.pytree import PyTree
from lastgood.flax.redo import Redo
from lastgood.flax.rerun import JaxAttempt
from lastgood.flax.roles import LeafRoles
from lastgood.report import text
from lastgood.runtime.distributed import Communicator

_MAX_REDONE = 50  # steps between copies on the host, under `low_memory`
_FIRST_CALLS = 2  # after which a step has been compiled for good, and has peaked
_COPIED_CALLS = 500  # after steps were made again, since such bad steps tend to recur
# Of a sum of squares that steps have given again. A GPU's kernels add in any order.
_ROUNDING = 1e-5
_GPU_ROUNDING = 0.05

log = logging.getLogger("lastgood")


class Undo:
    """One guard's. Each wrapped step calls `keep` ahead of the user's function, and then `log`.

    Attributes:
        low_memory: No copy of the state is made on the device, and two are never there at once. It
            is set when one is needed and there is no room, and until a step's peak is known.
        has_room: For such a copy, as far as is known.
    """

    def __init__(self, state: JaxInventory, comm: Communicator, low_memory: bool) -> None:
        self.low_memory = low_memory
        self.has_room = not low_memory
        self._calls_to_measure = 0 if low_memory else _FIRST_CALLS
        self._state = state
        self._comm = comm
        self._redo = state.redo
        self._max_redone = _MAX_REDONE
        self._calls_to_copy: float = 0

    def keep(self, cover: Cover, roles: LeafRoles, may_donate: bool, backs_off: bool) -> list[int]:
        """Replaces the live leaves that the call may spoil by copies, but for those it returns."""
        self._calls_to_copy -= 1
        if self._calls_to_measure >= 0 and self.has_room:
            self._measure()
        try:
            return self._keep(cover, roles, may_donate, backs_off)
        except Exception as error:
            if not (self.gives_way(error) or (self.low_memory and room.is_out_of_memory(error))):
                raise
        self._redo.clear()
        return self._keep(cover, roles, may_donate, backs_off)

    def _keep(self, cover: Cover, roles: LeafRoles, may_donate: bool, backs_off: bool) -> list[int]:
        state = self._state
        given = state.leaves
        if not may_donate:
            self._redo.close()
            state.leaves = copy_at_risk(given, donated=False)
            return []
        spared, copied = cover.spared, cover.copied
        if self.low_memory:
            scales = (i for scale in roles.loss_scales for i in (scale.scale, scale.finite_steps))
            copied = [*state.layout.records.compared, *scales]
            spared = [*cover.spared, *(i for i in cover.copied if i not in copied)]
            is_due = backs_off or len(self._redo) >= self._max_redone
            if is_due or not self._redo.follow(given):
                self._redo.clear()  # first, so that there are never two
                self._redo.start([to_host(leaf) for leaf in given], state.nbytes())
        elif not (spared and self._may_spare(backs_off) and self._redo.follow(given)):
            if not self.has_room:
                self.do_without_copies("the device has no room for a copy beside the step")
                return self._keep(cover, roles, may_donate, backs_off)
            self._redo.close()
            spared, copied = [], [*cover.spared, *cover.copied]
        elif state.edited:
            copied = [*state.edited.union(copied)]
        leaves = copy_at_risk(given, donated=False)
        state.leaves = replaced(leaves, copied, copy_at_risk(pick(given, copied)))
        return spared

    def gives_way(self, error: BaseException | None) -> bool:
        """Whether a copy may be why `error` came, in which case no more are made.

        One of several processes could not change its ways alone.
        """
        may = room.is_out_of_memory(error) and not self.low_memory and self._comm.world_size == 1
        if may:
            _compat.forget_failed_effects()
            self.do_without_copies("the device has run out of memory")
        return may

    def do_without_copies(self, why: str) -> None:
        self.low_memory = True
        self.has_room = False
        self._comm.warn(text.LOW_MEMORY, why)

    def _measure(self) -> None:
        """Makes the first calls with no copy on a device that might lack the room, then looks."""
        has_room = self._comm.all_gather(room.has_room_for(self._state.leaves))
        is_unknown = all(own is None for own in has_room)
        self._calls_to_measure = -1 if is_unknown else self._calls_to_measure - 1
        self.low_memory = self._calls_to_measure >= 0
        self.has_room = self.low_memory or False not in has_room

    def _may_spare(self, backs_off: bool) -> bool:
        """A back-off needs the old weights."""
        return not (backs_off or self._calls_to_copy > 0 or self._state.refusal)

    def log(self, attempt: JaxAttempt, cover: Cover, others: PyTree) -> JaxAttempt:
        """Notes a call that has donated spared leaves. `others` are its results but the state."""
        leaves, structure = jax.tree.flatten(attempt.batch.get())
        kept = copy_at_risk(leaves, donated=False)  # the loop may refill its NumPy arrays
        redo = partial(attempt.window.step_again, JaxBatch(partial(structure.unflatten, kept)))
        self._redo.add(redo, kept, attempt.leaves)
        return attempt._replace(recover=partial(self._recover, redo, cover, others))

    def backed_off(
        self, layout: StateLayout, new: list[Leaf], weights: list[int], scale: float
    ) -> list[Leaf]:
        """A step's leaves, with the weights moved only `scale` of the way, if the old are known."""
        state = self._state
        if state.intact:
            if layout is not state.layout:
                weights = [layout.names.index(state.layout.names[i]) for i in weights]
            return scale_update(
                layout.arrange(state.layout, state.leaves, new), new, weights, scale
            )
        if layout is state.layout and self._redo.base and self.low_memory:
            new = list(new)
            for i in weights:  # from the copy on the host, a weight at a time
                (new[i],) = scale_update([from_host(self._redo.base[i])], [new[i]], [0], scale)
        return new

    def remake_last(self, attempt: JaxAttempt) -> JaxAttempt:
        """A late attempt whose results the next call has donated, with both its states back.

        It has no leaves if they could not be made again.
        """
        attempt = attempt._replace(leaves=[])
        if attempt.recover:
            attempt.recover(attempt)
        self._redo.clear()
        if not self._state.intact:
            return attempt._replace(recover=None)
        new, _ = attempt.window.step_again(attempt.batch, copy_at_risk(self._state.leaves))
        return attempt._replace(leaves=new, recover=None)

    def _recover(self, redo: Redo, cover: Cover, others: PyTree, attempt: JaxAttempt) -> None:
        """Brings back the leaves from before `attempt`, if it can show that it has."""
        state = self._state
        if not self._redo.go_back_to(redo):
            return
        leaves = self._as_the_hook_left_them(attempt, cover)
        if not all(self._comm.all_gather(leaves is not None)):
            if self.low_memory:
                _make_room(attempt, (others, state.leaves))
            leaves = self._made_again()
        if leaves is None:
            self._redo.clear()
        else:
            pairs = zip(state.leaves, leaves, strict=True)
            state.leaves = [new if is_deleted(own) else own for own, new in pairs]
            self._redo.leads_to(state.leaves)

    def _as_the_hook_left_them(self, attempt: JaxAttempt, cover: Cover) -> list[Leaf] | None:
        """The step's own results, if the hook has left out all its updates and nothing else moved.

        Where no trace has shown that, their norms must be the very same as before.
        """
        state = self._state
        layout = state.layout
        new = attempt.leaves
        if attempt.error or not new or attempt.layout.names != layout.names:
            return None
        own = {i for i, leaf in enumerate(state.leaves) if is_deleted(leaf)}
        if not (own.issubset(cover.spared) and layout.records.all_skipped(state.leaves, new)):
            return None
        if cover.checked is not None:
            return new
        known = state.last_squares()
        found = zip(layout.checked, np.asarray(layout.squares(new)).tolist(), strict=True)
        is_same = all(known.get(i) == squares for i, squares in found if i in own)
        return new if is_same and own.isdisjoint(state.edited) else None

    def _made_again(self) -> list[Leaf] | None:
        steps = len(self._redo)
        try:
            last, edited = self._redo.remake()
            if steps and not all(self._comm.all_gather(self._are_the_last_accepted(last))):
                raise CannotRerun("they gave another state than the first time")
        except Exception as error:
            self._max_redone = 0
            self._calls_to_copy = math.inf
            log.warning(
                "The last steps could not be run again to undo this one: %s. From now on the "
                "state is copied%s at every step.",
                error if isinstance(error, CannotRerun) else repr(error),
                " to the host" * self.low_memory,
            )
            return None
        self._calls_to_copy = max(self._calls_to_copy, _COPIED_CALLS if steps else 0)
        return edited

    def _are_the_last_accepted(self, leaves: list[Leaf]) -> bool:
        layout = self._state.layout
        known = self._state.last_squares()
        rounding = _GPU_ROUNDING if any(map(is_on_gpu, leaves)) else _ROUNDING
        found = zip(layout.checked, np.asarray(layout.squares(leaves)).tolist(), strict=True)
        return all(math.isclose(sum_, known.get(i, sum_), rel_tol=rounding) for i, sum_ in found)


def _make_room(attempt: JaxAttempt, needed: PyTree) -> None:
    """Deletes a bad step's leaves, but for those that move on and those that are `needed`."""
    advancing = attempt.leaves and pick(attempt.leaves, attempt.roles.advancing)
    kept = set(map(id, jax.tree.leaves((needed, advancing))))
    for leaf in attempt.leaves:
        if isinstance(leaf, jax.Array) and id(leaf) not in kept:
            leaf.delete()
