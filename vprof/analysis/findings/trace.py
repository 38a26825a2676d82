"""Every rule about a trace, asked once."""

from vprof.analysis.findings import capture, speed
from vprof.analysis.findings.evidence import Evidence
from vprof.analysis.findings.finding import Finding


def trace_findings(evidence: Evidence) -> list[Finding]:
    findings = [rule(evidence) for rule in capture.RULES]
    phase = evidence.joined.main_phase
    if phase and phase.budget_ms:
        findings += [rule(evidence, phase) for rule in speed.RULES]
    return [finding for finding in findings if finding] + speed.stalls(evidence)
