"""The line in the log that says, after a run's first step, how that run is guarded."""

import logging

from lastgood.report import text
from lastgood.runtime.context import RunContext

_NO_PROBES = (
    "probes, so only an unmistakable collapse is rolled back (the step cannot be run again, or "
    "has not exactly one loss)"
)

log = logging.getLogger("lastgood")


def announce(context: RunContext, can_probe: bool) -> None:
    """It is information, but a program that has set up no logging would show only warnings."""
    options, root, step = context.options, context.directory.root, context.state.step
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
    off = "; ".join(reason for reason, applies in reasons.items() if applies)
    log.log(
        logging.INFO if log.hasHandlers() or log.level else logging.WARNING,
        "lastgood guards %s, %s, and has %s. %s",
        text.counted(len(context.backend.shapes()), "tensor"),
        f"saves in {root}" if root else "saves nothing",
        f"resumed at step {step:,}" if step else "started afresh",
        f"Off: {off}." if off else "All protections are on.",
    )
