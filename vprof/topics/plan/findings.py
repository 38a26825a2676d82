"""A rate well below what a healthy deployment gives."""

from vprof.deployment import Origin
from vprof.finding import Finding, Kind
from vprof.phrases import capitalised, listed, milliseconds
from vprof.run.loaded import LoadedRun
from vprof.topics.plan.expected import expected_of
from vprof.topics.plan.gains import gain_to_health
from vprof.topics.plan.result import Cause
from vprof.topics.plan.words import healthy_words, measured_words
from vprof.topics.rate import FROM_THE_TRACE

_HEADINGS = {
    "confirmed": "The inputs show these causes of that gap:",
    "suspected": "The inputs point to these causes of that gap:",
    "possible": "The inputs neither show nor rule out these known causes:",
}
_ALL_OF_IT = 0.995


def below_expected(run: LoadedRun) -> Finding | None:
    expected = expected_of(run)
    if not (expected and expected.verdict == "well below" and (measured_ms := expected.measured_step_ms)):
        return None
    text = (
        f"The measured {measured_words(expected)} is well below what a healthy deployment gives: "
        f"{healthy_words(expected)}. The gap is {milliseconds(measured_ms - expected.step_ms)} a step."
    )
    lines: list[str] = []
    for status, heading in _HEADINGS.items():
        if causes := [cause for cause in expected.causes if cause.status == status]:
            lines.append(heading)
            for cause in causes:
                lines += _cause_lines(cause, told=lines)
    ruled_out: dict[str, list[str]] = {}
    for cause in expected.causes:
        if cause.status == "ruled out":
            ruled_out.setdefault(cause.because, []).append(cause.name)
    if ruled_out:
        lines.append(f"Ruled out: {'; '.join(f'{listed(names)}, as {why}' for why, names in ruled_out.items())}.")
    # What a trace or a log shows has a finding of its own, which comes first.
    is_told = expected.causes[0].status == "confirmed" and not run.deployment.is_from(Origin.FLAG, "link")
    kind: Kind = "note" if is_told or expected.measured_source == FROM_THE_TRACE else "slow"
    fix, gain = "\n".join(lines), gain_to_health(run)
    return Finding("below-expected", kind, text, fix, expected_gain_percent=gain, evidence=expected.to_dict())


def _cause_lines(cause: Cause, told: list[str]) -> list[str]:
    share = cause.explains_share or 0
    amount = "all of it" if share >= _ALL_OF_IT else f"{share:.0%} of it ({milliseconds(cause.explains_ms or 0)})"
    verb = "explains" if cause.status == "confirmed" else "could explain"
    sentence = " ".join(filter(None, [f"{capitalised(cause.name)} {verb} {amount}", cause.supposing]))
    opening = f"- {sentence}: {cause.because}." if cause.because else f"- {sentence}."
    if cause.remedy:
        return [f"{opening} {cause.remedy}"]
    if not cause.command:
        return [opening]
    if (command := f"    {cause.command}") in told:
        return [f"{opening} The check with {' '.join(cause.command.split()[:2])} tells this too."]
    return [f"{opening} Look for {cause.look_for}:", command]
