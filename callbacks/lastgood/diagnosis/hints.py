"""Puts a hint together from what was seen, and from the advice that an experiment bears out.

A hint's first sentence is the one to act on. The list of the experiments is kept apart from it.
"""

import math
import re

from lastgood.diagnosis import experiments, faults
from lastgood.diagnosis.experiments import Outcomes, Sighting, WeightPeak
from lastgood.diagnosis.faults import Fault
from lastgood.diagnosis.provenance import OpLocation
from lastgood.diagnosis.trail import Trail

_DIVERGED = "The run has diverged, as its values grew from step to step until they overflowed."
_SLOWER = "Lower the learning rate, lengthen the warm-up, or clip the gradients."
_MARGIN = re.compile(r"\d\.?e-\d|0\.0{3}|0\.9{3}|(?i:\b_?eps|_eps|clamp|clip|tiny)")
_CAP = re.compile(r"(clamp|clip)\(max=[1-9][\d.]*\)")  # keeps no margin


def has_margin(source: str) -> bool:
    """Whether a line of code has an epsilon or a clamp."""
    return bool(_MARGIN.search(_CAP.sub("", source.partition("#")[0])))


def hint(
    trail: Trail, outcomes: Outcomes, updates: int | None = None, diverged: bool = False
) -> str:
    """`updates` counts those made so far, if known."""
    seen = trail.culprit
    # After an overshoot, what looks like a loop is the optimizer's iterations.
    fault = faults.explain(trail, may_have_grown=not outcomes.overshot)
    weight = outcomes.weight
    if seen.location is None:
        sentences = [fault.what]
    elif diverged:
        sentences = [_advice(_DIVERGED, _SLOWER)]
    elif outcomes.overshot:
        sentences = [_of_overshoot(outcomes), fault.what]
    elif outcomes.zero_row:
        sentences = [_of_zero_row(outcomes.zero_row), fault.what]
    elif outcomes.lifted_rate:
        cause = "The learning rate is exactly zero, which this optimizer cannot take."
        sentences = [_advice(cause, "Start the warm-up just above it."), fault.what]
    elif outcomes.zero_moments:
        cause = "The optimizer's own state makes the update fail."
        sentences = [_advice(cause, "Start it afresh, or load a sound one."), fault.what]
    elif weight and weight.value == -math.inf and not seen.constant:
        sentences = [_advice(*fault[:2]), f"The -Inf comes from the weight {weight.name}."]
    elif weight:
        sentences = [_of_weight(weight, updates), *[fault.what] * (weight.value == 0)]
    else:
        sentences = [_advice(fault.what, _fix(fault, seen.location, seen.dtype, outcomes))]
        if outcomes.idle_weight:
            sentences.append(f"The gradient of {outcomes.idle_weight} is all zeros.")
    if outcomes.draw:
        draw = _draw(outcomes.draw.last, outcomes.draw_is_alone)
        if outcomes.without_rows:
            sentences.append(f"It also takes {draw}.")
        else:
            sentences[0] = f"After {draw}, {_in_lower_case(sentences[0])}"
    sentences.append(fault.remark)
    if trail.lost and (symptom := trail._replace(lost=None).culprit.location):
        sentences.append(
            f"That NaN is lost in a comparison, a mask or a loop's test, and {symptom.place} then "
            "fails, which it does not with a number in the NaN's place."
        )
    return " ".join(filter(None, sentences))


def tested(trail: Trail, outcomes: Outcomes) -> str | None:
    """The experiments' results, as one sentence."""
    seen = trail.culprit
    gap = experiments.margin(seen.dtype)
    results = {
        "with a number in that memory": seen.unwritten or None,
        "with NaN in it": False if seen.unwritten else None,
        "with small values in that weight": outcomes.weight and True,
        "with values in that vector": outcomes.zero_row and True,
        "with the optimizer's moments at zero": outcomes.zero_moments,
        "with a rate just above zero": outcomes.lifted_rate,
        "with a line search": outcomes.line_search,
        "with a tenth of the step size": outcomes.shorter_step,
        "with a step size of zero": outcomes.overshot and True,
        "with other random numbers": outcomes.redrawn,
        f"in {outcomes.wide_dtype}": outcomes.wider,
        f"with the argument kept {gap:g} off that point": outcomes.nudged,
        "without the rows named": outcomes.without_rows,
        "with the inputs scaled to 1": outcomes.scaled_inputs,
        "with half the weights": outcomes.halved_weights,
        f"from the weights of step {outcomes.snapshot_step}": outcomes.from_snapshot,
    }
    clauses = []
    for verb, wanted in (("is finite", True), ("still fails", False)):
        changes = [change for change, cured in results.items() if cured is wanted]
        if changes:
            clauses.append(f"{verb} {(', or ' if wanted else ', and ').join(changes)}")
    subject = "The step" if outcomes.step is None else f"At step {outcomes.step}, the step"
    return f"{subject} {'; it '.join(clauses)}." if clauses and seen.location else None


def _advice(what: str, fix: str) -> str:
    """Both in one sentence."""
    if not fix:
        return what
    return f"{what.removesuffix('.')}{';' if ': ' in what else ':'} {_in_lower_case(fix)}"


def _in_lower_case(sentence: str) -> str:
    """Unless it begins with a name, such as NaN or LayerNorm."""
    return re.sub(r"^(?!Inf)[A-Z](?=[a-z]* )", lambda letter: letter[0].lower(), sentence)


def _draw(found: Sighting | None, is_alone: bool) -> str:
    if found is None:
        return "a random draw from a generator of Python's or NumPy's"
    value = f" of {found.value:.6g}" if is_alone else ""
    return f"the random draw{value} by {found.location.place}"


def _of_overshoot(outcomes: Outcomes) -> str:
    fixes = {
        'pass line_search_fn="strong_wolfe" for a line search': outcomes.line_search,
        "lower its learning rate": outcomes.shorter_step,
    }
    what = f"The step began finite, and {outcomes.overshot} overshot in its inner iterations."
    fix = ", or ".join(fix for fix, cured in fixes.items() if cured)
    return _advice(what, fix and f"{fix}.")


def _of_zero_row(found: Sighting) -> str:
    location = found.location
    module = f", in {location.module}," if location.module else ""
    is_padding = location.primitive in ("embedding", "gather")
    fix = "Give that embedding, such as the padding's," if is_padding else "Give it"
    lead = _advice(
        f"{location.place}{module} gives a vector of zeros at {list(found.position)}.",
        f"{fix} ordinary values, or keep its position out of the loss.",
    )
    return f"{lead} Each norm multiplies a zero vector's gradient by 1/sqrt(eps)."


def _of_weight(weight: WeightPeak, updates: int | None) -> str:
    if weight.value == 0:
        return f"The weight {weight.name} is all zeros: start it from small random values."
    value = f"{weight.value:.3g}".replace("inf", "Inf")
    # An infinity that an update had made would have been refused.
    if updates and math.isfinite(weight.value):
        return f"The weight {weight.name} holds {value}: check how it is initialised and updated."
    held = f"holds {value}" if updates is None else f"has held {value} from the start"
    return f"The weight {weight.name} {held}: initialise it, as memory left empty holds any number."


def _fix(fault: Fault, at: OpLocation, dtype: str, outcomes: Outcomes) -> str:
    if fault.kind == "singular":
        return _fix_singular(fault, at, dtype, outcomes)
    if fault.kind != "overflow":
        return fault.fix
    if outcomes.wider:
        wider = "bfloat16 or float32" if dtype == "float16" else outcomes.wide_dtype
        return f"Compute this part in {wider}."
    if outcomes.from_snapshot and not outcomes.without_rows:
        return "Lower the learning rate, or add decay, since training has made the values so large."
    if outcomes.scaled_inputs:
        return "Scale the inputs down, or normalise them."
    return "Start from smaller weights." if outcomes.halved_weights else fault.fix


def _fix_singular(fault: Fault, at: OpLocation, dtype: str, outcomes: Outcomes) -> str:
    guarded = has_margin(at.source)
    if outcomes.wider:
        lost = "the margin that this line keeps" if guarded else "small values and margins"
        narrow = dtype if dtype != outcomes.wide_dtype else "a narrower dtype"
        return f"Compute this part in {outcomes.wide_dtype}. Rounding to {narrow} loses {lost}."
    if not fault.fix:
        return ""
    if outcomes.nudged is False:
        return "Find out why the argument gets there, since a margin here is not enough."
    if guarded:
        return (
            f"The margin that this line keeps must act on the argument of {at.name} itself, and "
            f"survive rounding to {dtype}."
        )
    if dtype in experiments.NARROW:
        return f"{fault.fix} In {dtype} the margin must be large, or it rounds away."
    return fault.fix
