"""Incidents as text, for someone whose run just died."""

from collections.abc import Sequence

from lastgood.core.incident import BadTensor, Incident

_SHOWN = 3


def tensors(bad: Sequence[BadTensor]) -> str:
    named = ", ".join(f"{tensor.name} ({_counts(tensor)})" for tensor in bad[:_SHOWN])
    return named + (f" and {len(bad) - _SHOWN} more" if bad[_SHOWN:] else "")


def line(incident: Incident) -> str:
    """The incident on one line, for the log."""
    step = incident.step
    start = {
        "skip": f"Skipped step {step}",
        "rollback": f"Rolled back from step {step} to step {incident.restored_step}",
        "halt": f"Training halted at step {step}",
        "refuse_save": f"Refused a save after step {step}",
    }[incident.action]
    text = f"{start}: {incident.reason}."
    if incident.tensors:
        text += f" Bad: {tensors(incident.tensors)}."
    if incident.action == "rollback" and incident.lr_scale != 1:
        text += f" Updates are now multiplied by {incident.lr_scale:g}."
    return text


def halt(incident: Incident, saved: str, resume: str | None) -> str:
    """The message of `TrainingHalted`."""
    rows = {"bad": tensors(incident.tensors), "saved": saved, "resume": resume}
    headline = f"Training halted at step {incident.step}: {incident.reason}."
    return "\n".join([headline, *(f"  {key:<8} {text}" for key, text in rows.items() if text)])


def _counts(tensor: BadTensor) -> str:
    counts = {"NaN": tensor.nan_count, "Inf": tensor.inf_count}
    return ", ".join(f"{n} {kind}" if tensor.shape else kind for kind, n in counts.items() if n)
