"""Every rule about a trace, asked once."""

from dataclasses import replace

from vprof.analysis import thresholds
from vprof.analysis.findings import capture, speed
from vprof.analysis.findings.evidence import Evidence
from vprof.analysis.findings.finding import Finding
from vprof.phrases import counted


def trace_findings(evidence: Evidence) -> list[Finding]:
    findings = [rule(evidence) for rule in capture.RULES]
    phase = evidence.joined.main_phase
    if phase and phase.budget_ms:
        slow = [finding for rule in speed.RULES if (finding := rule(evidence, phase))]
        if phase.steady_steps < thresholds.FEW_STEPS:
            # The first steps under a profiler are its slowest.
            caution = f" That is from {counted(phase.steady_steps, 'step')} only: record more before you act."
            slow = [replace(finding, text=finding.text + caution) for finding in slow]
        findings += slow
    return [finding for finding in findings if finding] + speed.stalls(evidence)
