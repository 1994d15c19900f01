"""Converts the guard's state to and from format 1, key by key.

No stored key is derived from a field's name, so the fields are free to change.
"""

import base64
import zlib
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, cast

import numpy as np

from lastgood.core.errors import check_format
from lastgood.core.policy import SpikeMode
from lastgood.detection.collapse import CollapseDetector
from lastgood.detection.finite import Signs
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.detection.spikes import SpikeDetector
from lastgood.recovery.escalation import EscalationState, Failure
from lastgood.recovery.retention import Ancestor
from lastgood.runtime.run_state import RunState
from lastgood.storage import schema
from lastgood.storage.schema import StoredEscalation, StoredGuard, StoredInfinities, StoredMonitor


def dump(run: RunState, run_name: str, ignore: tuple[str, ...]) -> StoredGuard:
    """Plain data, which opens without this package."""
    return {
        "format": schema.FORMAT,
        "run": run_name,
        "step": run.step,
        "progress": run.healthy_steps,
        "trend": _dump_monitor(run.monitor.copy()),
        "ladder": _dump_escalation(run.escalation),
        "counts": {
            "skip": run.counts["skip"],
            "rollback": run.counts["rollback"],
            "halt": run.counts["halt"],
            "refuse_save": run.counts["refuse_save"],
        },
        "lineage": [[a.number, a.healthy_steps, a.confirmed] for a in run.lineage],
        "infinities": _dump_infinities(run.checker.allowed_infinities or {}),
        "ignore": list(ignore),
        "settings": run.settings,
    }


def load(run: RunState, stored: StoredGuard) -> None:
    check_format(stored.get("format"), schema.FORMAT, "The guard's state in this checkpoint")
    run.step = stored["step"]
    run.healthy_steps = stored["progress"]
    run.monitor = load_monitor(stored, run.monitor.mode)
    run.escalation = _load_escalation(stored["ladder"])
    run.counts = defaultdict(int, cast(Any, stored["counts"]))
    run.lineage = [Ancestor(*ancestor) for ancestor in stored["lineage"]]
    run.checker.allowed_infinities = load_infinities(stored["infinities"])


def load_monitor(guard: StoredGuard, mode: SpikeMode) -> DivergenceMonitor:
    stored = deepcopy(guard["trend"])
    collapse = stored["collapse"]
    return DivergenceMonitor(
        mode,
        SpikeDetector(usual=stored["spikes"]["usual"], block=[*stored["spikes"]["block"]]),
        CollapseDetector(
            start_level=collapse["start"],
            best_level=collapse["best"],
            losses=collapse["losses"],
            levels=collapse["levels"],
            weight_norms=collapse["sizes"],
            doubtful_blocks=collapse["doubt"],
            bad_blocks=collapse["bad"],
            evidence=collapse["found"],
        ),
        block_losses=stored["losses"],
        block_steps=stored["steps"],
        from_zero=frozenset(stored.get("from_zero", ())),
    )


def load_infinities(stored: Mapping[str, StoredInfinities]) -> dict[str, Signs]:
    found = {}
    for name, entry in stored.items():
        raw = zlib.decompress(base64.b64decode(entry["signs"]))
        found[name] = np.frombuffer(raw, np.int8).reshape(entry["shape"])
    return found


def _dump_infinities(allowed: Mapping[str, Signs]) -> dict[str, StoredInfinities]:
    return {
        name: {
            "shape": list(signs.shape),
            "signs": base64.b64encode(zlib.compress(signs.tobytes())).decode(),
        }
        for name, signs in allowed.items()
    }


def _dump_monitor(monitor: DivergenceMonitor) -> StoredMonitor:
    collapse = monitor.collapse
    stored: StoredMonitor = {
        "spikes": {"usual": monitor.spikes.usual, "block": list(map(dict, monitor.spikes.block))},
        "collapse": {
            "start": collapse.start_level,
            "best": collapse.best_level,
            "losses": collapse.losses,
            "levels": collapse.levels,
            "sizes": collapse.weight_norms,
            "doubt": collapse.doubtful_blocks,
            "bad": collapse.bad_blocks,
            "found": collapse.evidence,
        },
        "losses": monitor.block_losses,
        "steps": monitor.block_steps,
    }
    if monitor.from_zero:
        stored["from_zero"] = sorted(monitor.from_zero)
    return stored


def _dump_escalation(state: EscalationState) -> StoredEscalation:
    stored: StoredEscalation = {
        "streak": state.consecutive_failures,
        "recent": [[f.step, f.bad_data, f.undone, f.kind] for f in state.recent_failures],
        "rollbacks": state.rollbacks,
        "healthy_since_rollback": state.healthy_since_rollback,
        "succeeded": state.has_succeeded,
        "lr_scale": state.lr_scale,
        "patience": state.recovery_steps,
        "raised": state.lr_was_raised,
    }
    if state.failed_updates:
        stored["failed_updates"] = list(state.failed_updates)
    return stored


def _load_escalation(stored: StoredEscalation) -> EscalationState:
    return EscalationState(
        consecutive_failures=stored["streak"],
        recent_failures=tuple(
            Failure(step, bad_data=bad_data, undone=undone, kind=kind[0] if kind else "nonfinite")
            for step, bad_data, undone, *kind in stored["recent"]
        ),
        rollbacks=stored["rollbacks"],
        healthy_since_rollback=stored["healthy_since_rollback"],
        has_succeeded=stored["succeeded"],
        lr_scale=stored["lr_scale"],
        recovery_steps=stored["patience"],
        lr_was_raised=stored["raised"],
        failed_updates=tuple(stored.get("failed_updates", ())),
    )
