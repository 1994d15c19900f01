"""The line in the log that says, after a run's first step, how that run is guarded."""

import logging
from collections.abc import Iterator

from lastgood.core.options import GuardOptions
from lastgood.report import text
from lastgood.runtime.protocols import StateBackend
from lastgood.storage.folder import Folder

_NO_PROBES = (
    "probes, so only an unmistakable collapse is rolled back (the step cannot be run again, or "
    "has not exactly one loss)"
)

log = logging.getLogger("lastgood")


def announce(
    backend: StateBackend, root: Folder | None, step: int, options: GuardOptions, can_probe: bool
) -> None:
    """It is information, but a program that has set up no logging would show only warnings."""
    off = "; ".join(_protections_off(root, options, can_probe))
    log.log(
        logging.INFO if log.hasHandlers() or log.level else logging.WARNING,
        "lastgood guards %s, %s, and has %s. %s",
        text.counted(len(backend.shapes()), "tensor"),
        f"saves in {root}" if root else "saves nothing",
        f"resumed at step {step:,}" if step else "started afresh",
        f"Off: {off}." if off else "All protections are on.",
    )


def _protections_off(root: Folder | None, options: GuardOptions, can_probe: bool) -> Iterator[str]:
    policy = options.policy
    reasons = {
        "checkpoints (this is a dry run)": root is None,
        "periodic checkpoints (every_n_train_steps=0)": options.every_n_train_steps == 0,
        "skips (max_skips=0)": not policy.max_skips,
        "rollbacks (max_rollbacks=0)": not policy.max_rollbacks,
        f"acting on a divergence (spikes={policy.spikes!r})": policy.spikes in (False, "warn"),
        _NO_PROBES: policy.spikes is True and not can_probe,
        "diagnosis (diagnose=False)": not options.diagnose,
        "undoing an update that fails (low_memory=True)": options.low_memory,
        f"checks of {', '.join(options.ignore)} (ignore=)": options.ignore,
    }
    return (reason for reason, applies in reasons.items() if applies)
