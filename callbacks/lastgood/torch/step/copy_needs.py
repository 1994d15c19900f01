"""Learns how much of the state has to be copied for a step to be undone."""

import logging
from collections.abc import Callable

from lastgood.torch.step.attempt import Attempt
from lastgood.torch.step.step_backup import CopyPolicy

_MAX_FIRST_COPY = 2**28  # bytes of a state that is copied until an update has been seen

log = logging.getLogger("lastgood")


class CopyNeeds:
    """One run's `CopyPolicy`. It grows stricter when a step shows that a veto is not enough.

    Attributes:
        has_updated: A healthy step has made an update.
    """

    def __init__(self, low_memory: bool, warn_once: Callable[[str], None]) -> None:
        self.has_updated = False
        self._policy = CopyPolicy.NEVER if low_memory else CopyPolicy.IF_RISKY
        self._warn_once = warn_once
        self._has_bypassed = False

    @property
    def updates_may_bypass(self) -> bool:
        """Whether the weights may move with no call to the guarded `optimizer.step`."""
        return self._has_bypassed or not self.has_updated

    def policy_for_step(self, state_nbytes: Callable[[], int]) -> CopyPolicy:
        """Until an update has been seen, nothing shows that updates pass through the patch."""
        policy = self._policy
        if self.has_updated or policy is CopyPolicy.NEVER or state_nbytes() > _MAX_FIRST_COPY:
            return policy
        return max(policy, CopyPolicy.BEFORE_FORWARD)

    def learn_from(self, attempt: Attempt) -> None:
        backup = attempt.backup
        if backup.copy_error:
            self._warn_once(
                f"Could not copy the state ahead of an update ({backup.copy_error}). If such an "
                "update fails, the run goes back to the newest snapshot."
            )
        if attempt.bypassed:
            self._has_bypassed = True
            remedy = "The state is copied ahead of each step, so that a bad one can be undone."
            if self._policy is CopyPolicy.NEVER:
                remedy = "With low_memory, a bad step costs a rollback, and no back-off reaches it."
            self._warn_once(
                f"The weights change with no call to the guarded optimizer.step(). {remedy}"
            )
        if attempt.bypassed or backup.weights.written_outside_updates():
            self._copy_at_least(CopyPolicy.BEFORE_FORWARD)
        # An optimizer that steps twice in an attempt can be vetoed after it has changed the state.
        if len(attempt.called) > 1:
            self._copy_at_least(CopyPolicy.ALWAYS)

    def note_failed_undo(self) -> None:
        stricter = self._policy >= CopyPolicy.ALWAYS
        self._copy_at_least(CopyPolicy.EVERYTHING if stricter else CopyPolicy.ALWAYS)

    def _copy_at_least(self, policy: CopyPolicy) -> None:
        if CopyPolicy.NEVER < self._policy < policy:
            log.info("From now on, the state is copied: %s.", policy.name)
            self._policy = policy
