"""Puts a hint together: what happened, the fix, and the experiments that bear it out."""

import math
import re

from lastgood.diagnosis import experiments, faults
from lastgood.diagnosis.experiments import Outcomes, WeightPeak
from lastgood.diagnosis.faults import Evidence, Fault

_DIVERGED = Fault(
    "The run has diverged: its values grew from step to step until they overflowed.",
    "Lower the learning rate, lengthen the warm-up, or clip the gradients.",
)
_MARGIN = re.compile(r"\d\.?e-\d|0\.0{3}|0\.9{3}|(?i:\b_?eps|_eps|clamp|clip|tiny)")


def has_margin(source: str) -> bool:
    """Whether a line of code has an epsilon or a clamp."""
    return bool(_MARGIN.search(source.partition("#")[0]))


def for_input(name: str, nan: bool, captured: bool) -> str:
    data = "The data that the step closes over" if captured else "The batch"
    return (
        f"{data} already holds {'NaN' if nan else 'Inf'}, in {name}. Mend or drop these rows; "
        "if it marks missing values, replace it before any arithmetic, as 0 * NaN is still NaN."
    )


def for_lost_nan(symptom: str) -> str:
    return (
        f"That NaN is lost in a comparison, a mask or a loop's test, and {symptom} then fails, "
        "which it does not with a number in the NaN's place."
    )


def for_operation(
    seen: Evidence, outcomes: Outcomes, updates: int | None, diverged: bool, sequel: str = ""
) -> str:
    """`updates` counts those made so far, if known. `sequel` says what the value has led to."""
    fault = faults.explain(seen)
    weight = outcomes.weight
    if diverged:
        sentences = [_DIVERGED.what, _DIVERGED.fix]
    elif weight and weight.value == -math.inf and not seen.constant:
        sentences = [fault.what, fault.fix, f"The -Inf comes from the weight {weight.name}."]
    elif weight:
        sentences = [fault.what] * (weight.value == 0) + [_blame(weight, updates)]
    else:
        sentences = [fault.what, _fix(fault, seen, outcomes)]
    return " ".join(filter(None, [*sentences, fault.remark, sequel, _tests(seen, outcomes)]))


def _blame(weight: WeightPeak, updates: int | None) -> str:
    if weight.value == 0:
        return f"The weight {weight.name} is all zeros. Start it from small random values."
    value = f"{weight.value:.3g}".replace("inf", "Inf")
    # An infinity that an update had made would have been refused.
    if updates and math.isfinite(weight.value):
        return f"The weight {weight.name} holds {value}. Check how it is initialised and updated."
    held = f"holds {value}" if updates is None else f"has held {value} from the start"
    return f"The weight {weight.name} {held}. Initialise it: memory left empty holds any number."


def _fix(fault: Fault, seen: Evidence, outcomes: Outcomes) -> str:
    if fault.kind == "singular":
        return _fix_singular(fault, seen, outcomes)
    if fault.kind != "overflow":
        return fault.fix
    if outcomes.wider:
        wider = "bfloat16 or float32" if seen.dtype == "float16" else outcomes.wide_dtype
        return f"Compute this part in {wider}."
    if outcomes.from_snapshot and not outcomes.without_rows:
        return "Training has made the values this large. Lower the learning rate, or add decay."
    return fault.fix


def _fix_singular(fault: Fault, seen: Evidence, outcomes: Outcomes) -> str:
    guarded = has_margin(seen.source)
    if outcomes.wider:
        lost = "the margin that this line keeps" if guarded else "small values and margins"
        narrow = seen.dtype if seen.dtype != outcomes.wide_dtype else "a narrower dtype"
        return f"Rounding to {narrow} loses {lost}. Compute this part in {outcomes.wide_dtype}."
    if outcomes.nudged is False:
        return "Find out why the argument gets there, since a margin here is not enough."
    if guarded:
        return (
            "The margin that this line keeps does not help: it must act on the argument of "
            f"{seen.name} itself, and survive rounding to {seen.dtype}."
        )
    if seen.dtype in experiments.NARROW:
        return f"{fault.fix} In {seen.dtype} the margin must be large, or it rounds away."
    return fault.fix


def _tests(seen: Evidence, outcomes: Outcomes) -> str:
    gap = experiments.margin(seen.dtype)
    results = {
        "with small values in that weight": outcomes.weight and True,
        f"in {outcomes.wide_dtype}": outcomes.wider,
        f"with the argument kept {gap:g} off that point": outcomes.nudged,
        "without the rows named": outcomes.without_rows,
        f"from the weights of step {outcomes.snapshot_step}": outcomes.from_snapshot,
    }
    clauses = []
    for verb, wanted in (("is finite", True), ("still fails", False)):
        changes = [change for change, cured in results.items() if cured is wanted]
        if changes:
            clauses.append(f"{verb} {(', or ' if wanted else ', and ').join(changes)}")
    when = "" if outcomes.step is None else f" at step {outcomes.step}"
    return f"Tested{when}: the step {'; it '.join(clauses)}." if clauses else ""
