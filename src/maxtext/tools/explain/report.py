"""Puts an explanation into words, for the terminal and the page, and into JSON."""

import math
import textwrap
from typing import Any

from maxtext.metrics.tables import aligned
from maxtext.tools.explain.diagnosis import Explanation
from maxtext.tools.explain.documents import Document
from maxtext.tools.explain.history import LOSS, RATE, WEIGHTS
from maxtext.tools.explain.outliers import FEWEST_STEPS, LEAST_LOSS_RISE
from maxtext.tools.inspect_data.batches import printable

PRINTED_DOCUMENTS, PRINTED_LAYERS, PRINTED_CHARACTERS = 5, 8, 160
VERDICTS = {
    "data": "the data caused the spike",
    "optimization": "the updates made the weights worse, as a learning rate that is too high does",
    "hardware": "not reproduced, so suspect the hardware",
    "changed_data": "not reproduced, as the data has changed",
    "changed_settings": "not reproduced, as it was trained with other settings",
    "no_spike": "no spike",
    "unknown": "the cause is unclear",
}


def heading(found: Explanation) -> str:
    return f"Step {found.history.step} of {found.history.run.name}: {VERDICTS[found.cause]}"


def summary(found: Explanation) -> list[tuple[str, str]]:
    """Returns the findings, each with a label."""
    rows = [("Loss", _loss(found)), ("Replay", _replay(found)), ("Cause", _cause(found)), ("Layers", _layers(found))]
    return [(label, finding) for label, finding in rows if finding]


def layer_rows(found: Explanation) -> list[list[str]]:
    """Returns the table of the layers that stood out, with its head."""
    rows = [
        [
            f"{each.layer:02} {each.metric}",
            str(each.began),
            f"{each.usual:.3g}",
            f"{each.peak:.3g}",
            str(each.peak_step),
        ]
        for each in found.high_layers
    ]
    return [["Layer", "Since step", "Usual", "Peak", "At step"], *rows]


def about(document: Document) -> tuple[str, str]:
    """Returns a document's figures, and where it is from."""
    figures = f"step {document.step}, loss {document.loss:.3f} over {document.targets:,} targets"
    source = "" if document.source == document.file else f"{document.source}: "
    return f"{figures}, excess {document.excess:,.1f}", source + ", ".join(
        filter(None, (document.file, document.place))
    )


def way_on(found: Explanation) -> str:
    """Says what the command that goes on does."""
    assert found.continuation
    _, checkpoint, skipped, phase = found.continuation
    start = f"checkpoint {checkpoint.name}" if checkpoint else "the run's start, as no checkpoint is early enough"
    without = f" without the batches of {_steps(skipped)}" if skipped else " without that phase" * (phase is not None)
    return f"To go on as a new run{without}, from {start}"


def text(found: Explanation) -> str:
    """Returns the report for a terminal."""
    lines = [heading(found), ""]
    for label, finding in summary(found):
        lines += textwrap.wrap(finding, 112, initial_indent=f"{label:8}", subsequent_indent=" " * 8)
    if found.high_layers:
        lines += ["", *aligned(layer_rows(found)[: PRINTED_LAYERS + 1])]
        if (more := len(found.high_layers) - PRINTED_LAYERS) > 0:
            lines.append(f"and {more} more")
    lines += ["", "The documents with the most excess loss:" if found.documents else "The step has no target."]
    for number, document in enumerate(found.documents[:PRINTED_DOCUMENTS], 1):
        figures, origin = about(document)
        excerpt = document.text[:PRINTED_CHARACTERS]
        lines += [f"{number}. {figures}", *(f"   {line}".replace("\n", "\\n") for line in (origin, f"| {excerpt}"))]
    if found.continuation:
        lines += ["", f"{way_on(found)}:", f"  {found.continuation.command}"]
    return printable("\n".join(lines))


def as_json(found: Explanation) -> dict[str, Any]:
    """Returns the report as JSON values. A number that is not finite is None."""
    history, evidence, onward = found.history, found.evidence, found.continuation
    content = {
        "reproduced": not evidence.difference,
        "cause": found.cause,
        "step": history.step,
        "spike_first_step": history.onset,
        "replayed_from_step": min(evidence.replayed),
        "logged_loss": history.logged.get(LOSS, {}).get(history.step),
        "replayed_loss": evidence.replayed[history.step].get(LOSS),
        "largest_gap": evidence.largest_gap,
        "first_difference": evidence.difference and dict([*evidence.difference._asdict().items()][:4]),
        "documents": [document._asdict() for document in found.documents],
        "layers": [each._asdict() for each in found.high_layers],
        "skipped_steps": list(onward.skipped) if onward else [],
        "command": onward and onward.command,
    }
    return _finite(content)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _steps(steps: range) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def _loss(found: Explanation) -> str:
    history = found.history
    if not (point := history.losses.get(history.step)):
        return "None, as the step has no target."
    value = f"{point.value:.3f}" if math.isfinite(point.value) else "The step was not finite"
    if history.onset is not None:
        usual = history.losses[history.onset].usual
        return f"{value}{f', after about {usual:.3f}' * math.isfinite(usual)}. The spike began at step {history.onset}."
    if math.isinf(point.limit):
        return f"{value}. It takes {FEWEST_STEPS} steps before it to tell a spike."
    high = [step for step, other in history.losses.items() if other.is_high]
    nearest = f" The nearest that does is step {min(high, key=lambda n: abs(n - history.step))}." if high else ""
    lowest, then = min((other.usual, step) for step, other in history.losses.items() if step <= history.step)
    if point.usual > lowest + LEAST_LOSS_RISE:
        nearest += f" But the loss has crept up from {lowest:.3f} at step {then}. Check the rate and the mixture."
    return f"{value}, after about {point.usual:.3f}. It does not stand out.{nearest}"


def _replay(found: Explanation) -> str:
    evidence = found.evidence
    first, difference = min(evidence.replayed), evidence.difference
    closely = (
        f"to within rounding (a relative gap of {evidence.largest_gap:.1e})" if evidence.largest_gap else "bit for bit"
    )
    agreeing = range(first, difference.step if difference else found.history.step + 1)
    agreed = f"{_steps(agreeing).capitalize()} came out as logged, {closely}. " if agreeing else ""
    if not difference:
        return agreed.strip()
    logged = f"{difference.logged:.9g}" if math.isfinite(difference.logged) else "not finite"
    parted = f"Step {difference.step} differs: {difference.metric} was {logged}, and is now {difference.replayed:.9g}."
    if found.cause in ("hardware", "changed_data", "changed_settings"):
        return agreed + parted
    return f"{agreed}{parted} That can be rounding that has grown. To be sure, replay on the job's own devices."


def _cause(found: Explanation) -> str:
    history, evidence, trial = found.history, found.evidence, found.evidence.trial
    if found.cause == "hardware":
        return (
            "The settings and the data's fingerprints are as they were, so a device has probably gone wrong, or else "
            "a file's contents have changed. Test the hosts, and go on from before the fault."
        )
    if found.cause == "changed_settings" and not evidence.changed_inputs:
        return (
            "The run was restarted with another schedule, and no checkpoint of that time is left to tell it. "
            "Only a replay from a --checkpoint after that restart can agree."
        )
    if found.cause in ("changed_data", "changed_settings"):
        changed = " and the ".join(sorted(evidence.changed_inputs)) or "count of a batch's targets"
        return (
            f"The replay differs from the run in the {changed}. Restore the run's files. If the run itself went on "
            "with the new ones, give a --checkpoint from then on."
        )
    if not trial or history.onset is None:
        return ""
    if not trial.ordinary:
        return "No ordinary step before the spike was replayed, which is needed to tell bad batches from bad weights."
    tried = (
        f"With the weights before step {history.onset}, its batch has a loss of {trial.ahead[history.onset]:.3f}, and "
        f"the ordinary batch of step {trial.ordinary[0]} has {trial.ordinary[1]:.3f}."
    )
    if found.cause == "data" and trial.phase is not None:
        return f"{tried} One of mixture_phases began at that step. If its data is meant to be harder, nothing is wrong."
    if found.cause == "data" and trial.endless:
        return f"{tried} All batches that were tried are as hard, so the data has changed for good. Check its mixture."
    if found.cause == "data":
        return f"{tried} So the weights were good, and the batches are at fault."
    if found.cause == "optimization":
        rates = history.logged.get(RATE, {})
        then, now = (rates.get(step, math.nan) for step in (trial.ordinary[0], history.onset - 1))
        rate = f"rose from {then:.3g} to {now:.3g}" if now > 1.1 * then else f"was {now:.3g}"
        return (
            f"{tried} So the weights had gone bad for any batch. The learning rate {rate}. Other batches may only "
            "delay this, so add a lower learning_rate to the command."
        )
    broken = not math.isfinite(evidence.replayed[history.onset].get(WEIGHTS, 0))
    return f"{tried} " + ("The gradient or the update was not finite." if broken else "The replay has no such spike.")


def _layers(found: Explanation) -> str:
    if found.high_layers:
        first, count = found.high_layers[0], len({each.layer for each in found.high_layers})
        return (
            f"{count} stood out. The first was layer {first.layer} at step {first.began}, whose {first.metric} went "
            f"from {first.usual:.3g} to {first.peak:.3g}."
        )
    if max(map(len, found.layer_curves.values()), default=0) <= FEWEST_STEPS:
        return "Too few steps before it were replayed to tell. An earlier --checkpoint has more."
    return "None stood out from the steps before."
